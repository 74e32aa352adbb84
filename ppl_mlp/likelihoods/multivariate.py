"""A likelihood of several real targets whose noise is correlated."""

import math

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import pad

from ppl_mlp._internal.settings import settings
from ppl_mlp.encoding.targets import Targets
from ppl_mlp.likelihoods.base import NOISE, Likelihood, Parameter, Parameters, Reported
from ppl_mlp.likelihoods.continuous import LocationScale
from ppl_mlp.likelihoods.scale_priors import LogNormal
from ppl_mlp.rows.frames import Floats

PARTIAL_ODDS, CORRELATION = "partial_odds", "correlation"

_NEARLY_UNIFORM = LogNormal(0.0, 1.6)
"""A uniform correlation has logistic log odds, which this Gaussian matches around its centre."""


class UnrolledMultivariateNormal(dist.MultivariateNormal):
    """Solves its triangular system by forward substitution, which the compiled path can trace."""

    def log_prob(self, value: Tensor) -> Tensor:
        root, rest, terms = self.scale_tril, value - self.loc, []
        for i in range(size := self.event_shape[0]):
            z = rest[..., 0] / root[..., i, i]
            terms.append(-0.5 * z * z - root[..., i, i].log())
            if i + 1 < size:
                rest = rest[..., 1:] - z[..., None] * root[..., i + 1 :, i]
        return sum(terms[1:], terms[0]) - size * math.log(2 * math.pi) / 2

    def with_precision(self, precision: Tensor) -> "UnrolledMultivariateNormal":
        root = self.scale_tril * precision.to(self.loc).rsqrt()[:, None, None]
        return UnrolledMultivariateNormal(self.loc, scale_tril=root, validate_args=False)


@settings
class MultivariateGaussian(LocationScale):
    """Several targets have Gaussian noise, whose correlations are inferred.

    `noise` is each target's sd, as in `Gaussian`. The site ``partial_odds`` holds
    ``(1 + r) / (1 - r)`` for each canonical partial correlation ``r`` (Lewandowski, Kurowicka and
    Joe 2009). `Posterior.draws` also has each pair's ``correlation``, in the order (2, 1), (3, 1),
    (3, 2) and so on.
    """

    correlates_targets = True

    def resolve(self, targets: pd.DataFrame) -> Likelihood:
        if targets.shape[1] < 2:
            raise ValueError(
                "MultivariateGaussian takes two or more targets together, and got one. Give it "
                'all the columns of y, or use likelihood="gaussian".'
            )
        return LocationScale.resolve(self, targets)

    def parameters(self) -> dict[str, Parameter]:
        return {NOISE: self.noise, PARTIAL_ODDS: _NEARLY_UNIFORM}

    def size_of(self, site: str, outputs: int) -> int:
        return outputs * (outputs - 1) // 2 if site == PARTIAL_ODDS else outputs

    def derived(self, sites: Parameters, outputs: int) -> dict[str, Tensor]:
        root = _cholesky(sites[PARTIAL_ODDS], outputs)
        rows, columns = torch.tril_indices(outputs, outputs, -1)
        return {CORRELATION: (root @ root.mT)[..., rows, columns]}

    def reported(self, site: str, draws: Floats, encoding: Targets) -> Reported:
        if site != PARTIAL_ODDS:
            return Likelihood.reported(self, site, draws, encoding)
        names = encoding.columns
        found = self.derived({site: torch.from_numpy(draws)}, len(names))[CORRELATION].T.numpy()
        pairs = zip(*np.tril_indices(len(names), -1), found, strict=True)
        return ((f"correlation with {names[j]}", names[i], own) for i, j, own in pairs)

    def distribution(self, heads: Tensor, parameters: Parameters) -> dist.TorchDistribution:
        root = parameters[NOISE][..., None] * _cholesky(parameters[PARTIAL_ODDS], heads.shape[-1])
        return UnrolledMultivariateNormal(heads, scale_tril=root, validate_args=False)


def _cholesky(odds: Tensor, size: int) -> Tensor:
    """Return the Cholesky factor of the correlation matrix, from its partial correlations' odds."""
    partial, log_rest = (odds - 1) / (odds + 1), (4 * odds).log() / 2 - odds.log1p()
    rows = [pad(torch.ones_like(odds[..., :1]), (0, size - 1))]
    for i in range(1, size):
        own = slice(i * (i - 1) // 2, i * (i + 1) // 2)
        # Each entry takes its share of the row's unit length that the earlier ones have left.
        left = pad(log_rest[..., own].cumsum(-1), (1, 0)).exp()
        rows.append(pad(pad(partial[..., own], (0, 1), value=1.0) * left, (0, size - 1 - i)))
    return torch.stack(rows, dim=-2)
