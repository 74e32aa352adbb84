"""The mean of a target that is capped, ``E min(Y, cap)``. Of a time, it is the restricted mean."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Gamma, LogNormal, Normal
from torch.special import gammainc, gammaincc, ndtr

from ppl_mlp.models.cdfs import is_discrete, is_users
from ppl_mlp.models.distributions import PreciseWeibull
from ppl_mlp.models.moments import variance

_NODES, _REACH = 32, 1e4
"""The quadrature has so many nodes on each side of the centre, and reaches so many sds from it."""
_NEGLIGIBLE = 1e-10
"""A sum over counts stops where no survival probability is larger."""


def capped_mean(likelihood: Any, distribution: Distribution, cap: Tensor) -> Tensor:
    """Use a formula for the usual distributions of times, and else integrate the CDF."""
    if not is_users(likelihood.cdf) and (found := _exact(distribution, cap)) is not None:
        return found
    low = float(torch.as_tensor(_lower_bound(likelihood, distribution)).min())
    if is_discrete(distribution) and low > -math.inf:
        return _summed(likelihood, distribution, cap, low)
    return _integrated(likelihood, distribution, cap, low)


def _lower_bound(likelihood: Any, distribution: Distribution) -> Tensor | float:
    return getattr(likelihood.support(distribution), "lower_bound", -math.inf)


def _exact(of: Distribution, cap: Tensor) -> Tensor | None:
    positive, rest = cap.clamp(min=1e-300), cap.clamp(max=0)
    match of:
        case Normal():
            z = (cap - of.loc) / of.scale
            return cap - of.scale * (z * ndtr(z) + (-z * z / 2).exp() / math.sqrt(2 * math.pi))
        case LogNormal():
            z = (positive.log() - of.loc) / of.scale
            below = (of.loc + of.scale**2 / 2 + torch.special.log_ndtr(z - of.scale)).exp()
            return below + positive * ndtr(-z) + rest
        case Gamma():
            shape, scaled = of.concentration, of.rate * positive
            return (
                of.mean * gammainc(shape + 1, scaled) + positive * gammaincc(shape, scaled) + rest
            )
        case PreciseWeibull():
            return of.mean * gammainc(of.noise, of.log_hazard(positive).exp()) + rest
    return None


def _summed(likelihood: Any, of: Distribution, cap: Tensor, low: float) -> Tensor:
    """Add up the survival function, which is constant between whole numbers."""
    total = cap.clamp(max=low) + torch.zeros_like(likelihood.function(of))
    for count in range(int(low), math.ceil(cap.max())):
        survival = 1 - likelihood.cdf(of, torch.full_like(cap, count))
        total += survival * (cap - count).clamp(0, 1)
        if survival.max() < _NEGLIGIBLE:
            break
    return total


def _integrated(likelihood: Any, of: Distribution, cap: Tensor, low: float) -> Tensor:
    """Return ``centre + (survival's integral up to cap) - (the CDF's integral up to centre)``.

    The Gauss-Legendre nodes are spaced geometrically from each distribution's own centre, so a
    narrow one is resolved as well as a long tail is.
    """
    mean = likelihood.function(of)
    centre = mean.minimum(cap)
    sd = variance(of).sqrt().nan_to_num(1.0, 1.0)
    unit = sd.minimum(centre - low).clamp(min=1e-12)
    total, rule = centre.clone(), np.polynomial.legendre.leggauss(_NODES)
    for side, length in ((1, cap - centre), (-1, (centre - low).clamp(min=0))):
        span = (length.minimum(_REACH * sd) / unit).log1p()
        for node, weight in zip(*rule, strict=True):
            stretch = (span * (node + 1) / 2).exp()
            below = likelihood.cdf(of, centre + side * unit * (stretch - 1))
            total += (float(side > 0) - below) * unit * stretch * span * (weight / 2)
    return total
