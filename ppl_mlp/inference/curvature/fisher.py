"""The Fisher information of y's distribution in a program's outputs."""

import torch
from torch import Tensor

from ppl_mlp._internal.handlers import isolated, unvalidated
from ppl_mlp.density.program import Program
from ppl_mlp.rows import Rows

_SAMPLES = 256
"""The draws per row of a Monte Carlo estimate. A heuristic: for Gaussian scores, the relative error
of a diagonal entry is ``sqrt(2 / 256)``, or 9%.
"""


def row_information(program: Program, outputs: Tensor, batch: Rows, columns: int) -> Tensor:
    """Return the unweighted `information` of each row of `batch`, whether censored or not."""
    if batch.censored is None:
        return information(program, outputs, columns, batch)
    # Under censoring the other rows are no fair sample either, so all get the observed information.
    # Its matrix need not be definite, so only the positive part of its diagonal is kept.
    with torch.enable_grad():
        shift, rows = torch.zeros_like(outputs, requires_grad=True), batch.to(outputs)
        fits = program.log_likelihoods((outputs + shift)[None], rows._replace(weight=None))
        observed = -_hessians(fits, shift, columns, outputs.requires_grad).diagonal(dim1=1, dim2=2)
        return observed.clamp(min=0).diag_embed()


def row_scores(program: Program, outputs: Tensor, batch: Rows, columns: int) -> Tensor:
    """Return the gradient of each row's unweighted log likelihood, as ``(rows, columns)``."""
    with torch.enable_grad():
        outputs = outputs.detach().requires_grad_()
        total = program.log_likelihoods(outputs[None], batch._replace(weight=None)).sum()
        return torch.autograd.grad(total, outputs)[0][:, :columns]


def information(
    program: Program, outputs: Tensor, columns: int, batch: Rows | None = None
) -> Tensor:
    """Return the Fisher information in the first `columns` of `outputs`.

    It has shape ``(rows, columns, columns)``. It is the Hessian of the KL divergence from each
    row's distribution to a shifted copy of it, and is differentiable if that divergence has a
    closed form.
    """
    batch = Rows(outputs) if batch is None else batch
    with torch.enable_grad(), unvalidated():
        shift = torch.zeros_like(outputs, requires_grad=True)
        here, there = (program.distribution_at(each, batch) for each in (outputs, outputs + shift))
        try:
            divergence = program.likelihood.divergence(here, there)
        except NotImplementedError:
            return _sampled(program, outputs, columns, batch)
        if not divergence.requires_grad:  # Torch overlooks parameters that are in equal transforms.
            return _sampled(program, outputs, columns, batch)
        return _hessians(divergence, shift, columns, outputs.requires_grad)


def _hessians(by_row: Tensor, at: Tensor, columns: int, differentiable: bool) -> Tensor:
    """Return each row's Hessian in its first `columns` of `at`, one backward pass a column."""
    (gradient,) = torch.autograd.grad(by_row.sum(), at, create_graph=True)
    rows = [
        torch.autograd.grad(each.sum(), at, retain_graph=True, create_graph=differentiable)[0]
        for each in gradient.T[:columns]
    ]
    return torch.stack(rows, dim=1)[..., :columns]


def _sampled(program: Program, outputs: Tensor, columns: int, batch: Rows) -> Tensor:
    """Estimate the information as the mean outer product of scores, when the KL is unknown."""
    copies = (outputs + torch.zeros_like(outputs, requires_grad=True)).expand(_SAMPLES, -1, -1)
    distribution = program.distribution_at(copies, batch)
    with isolated(0):
        simulated = distribution.sample()
    log_prob = distribution.log_prob(simulated).reshape(*copies.shape[:2], -1).sum(-1)
    (scores,) = torch.autograd.grad(log_prob.sum(), copies, create_graph=outputs.requires_grad)
    if outputs.requires_grad:
        # A factor of 1 whose gradient is the score accounts for how the simulated targets move.
        scores = scores * ((log_prob - log_prob.detach()) / 2).exp()[..., None]
    scores = scores[..., :columns]
    return torch.einsum("sri,srj->rij", scores, scores) / _SAMPLES
