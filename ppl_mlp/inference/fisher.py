"""The Fisher information of y's distribution in a program's outputs."""

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from ppl_mlp.handlers import isolated, unvalidated
from ppl_mlp.models.distributions import Joint, Margins, PreciseNegativeBinomial
from ppl_mlp.target.program import Program

_SAMPLES = 256


def information(program: Program, outputs: Tensor, columns: int) -> Tensor:
    """In the first `columns` of `outputs`: ``(rows, columns, columns)``, and differentiable.

    It is the Hessian of the divergence from each row's distribution to a shifted copy of it.
    """
    with torch.enable_grad(), unvalidated():
        shift = torch.zeros_like(outputs, requires_grad=True)
        here = program.distribution(outputs)
        try:
            divergence = _divergence(here, program.distribution(outputs + shift))
        except NotImplementedError:
            return _sampled(program, outputs, columns)
        (slope,) = torch.autograd.grad(divergence.sum(), shift, create_graph=True)
        rows = [
            torch.autograd.grad(
                slope[:, i].sum(), shift, retain_graph=True, create_graph=outputs.requires_grad
            )[0]
            for i in range(columns)
        ]
    return torch.stack(rows, dim=1)[..., :columns]


def _divergence(p: Distribution, q: Distribution) -> Tensor:
    """KL(p, q), or a quadratic that agrees with it to second order."""
    if isinstance(p, distributions.StudentT) and isinstance(q, distributions.StudentT):
        df, moved = p.df, q.df - p.df
        shift, stretch = (q.loc - p.loc) / p.scale, (q.scale / p.scale).log()
        trigammas = torch.polygamma(1, df / 2) - torch.polygamma(1, (df + 1) / 2)
        by_df = trigammas / 4 - (df + 5) / (2 * df * (df + 1) * (df + 3))
        mixed = (df + 1) * shift**2 + 2 * df * stretch**2 - 4 * stretch * moved / (df + 1)
        return 0.5 * (mixed / (df + 3) + by_df * moved**2)
    if isinstance(p, distributions.Laplace) and isinstance(q, distributions.Laplace):
        return 0.5 * (((q.loc - p.loc) / p.scale) ** 2 + (q.scale / p.scale).log() ** 2)
    if isinstance(p, PreciseNegativeBinomial) and isinstance(q, PreciseNegativeBinomial):
        # The mean is orthogonal to the concentration, which a network's curvature leaves out.
        return 0.5 * p.total_count * p.logits.sigmoid() * (q.mean / p.mean).log() ** 2
    if isinstance(p, Margins) and isinstance(q, Margins):
        # The hinge has no curvature. The logistic loss of the same slope stands in.
        p, q = (distributions.Bernoulli(logits=2 * d.penalty * d.margins) for d in (p, q))
        return distributions.kl_divergence(p, q).sum(-1)
    if isinstance(p, Joint) and isinstance(q, Joint):
        return torch.stack(list(map(_divergence, p.parts, q.parts))).sum(0)
    return distributions.kl_divergence(p, q)


def _sampled(program: Program, outputs: Tensor, columns: int) -> Tensor:
    """For a family with no known divergence: the mean outer product of simulated scores."""
    copies = outputs.detach().expand(_SAMPLES, -1, -1).clone().requires_grad_()
    distribution = program.distribution(copies)
    with isolated(0):
        simulated = distribution.sample()
    scores = torch.autograd.grad(distribution.log_prob(simulated).sum(), copies)[0][..., :columns]
    return torch.einsum("sri,srj->rij", scores, scores) / _SAMPLES
