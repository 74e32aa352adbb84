"""The mean, variance and capped mean of any distribution that can be sampled.

Where torch has no formula, a density on the line is integrated. Unlike a sample's moments, the
result moves smoothly from draw to draw, so it adds no noise to the epistemic sd or to R-hat.
"""

import math
from weakref import WeakKeyDictionary

import numpy as np
import torch
from pyro.distributions import ProjectedNormal
from torch import Tensor
from torch.distributions import (
    Distribution,
    Gamma,
    LogNormal,
    Normal,
    TransformedDistribution,
    VonMises,
    biject_to,
)
from torch.distributions.transforms import ComposeTransform, Transform
from torch.special import gammainc, gammaincc, ndtr

from ppl_mlp._internal.batching import chunks
from ppl_mlp._internal.handlers import isolated, unvalidated
from ppl_mlp.likelihoods.cdfs import Cdf, is_discrete

_STEP, _END = 1 / 6, 8.0
"""The trapezoid rule takes 97 nodes at ``sinh(t)`` scales from the centre, out to 1,490 scales."""
_PILOT = 16
"""The samples that centre and scale the nodes. Only their order of magnitude matters."""
_TOLERANCE = 0.01
"""The share of the mass that the nodes may miss, and of a moment that the end nodes may give."""
_SAMPLES = 1024
"""What cannot be integrated is sampled, which leaves an error of 1/32 sd in each draw's mean."""
_NODES, _REACH = 32, 1e4
"""A capped mean takes 32 nodes on each side of the centre, out to 10,000 sds."""
_NEGLIGIBLE = 1e-10
"""A sum over counts stops where no survival probability is larger."""

_ESTIMATES: WeakKeyDictionary[Distribution, tuple[Tensor, Tensor]] = WeakKeyDictionary()


def mean(distribution: Distribution) -> Tensor:
    if isinstance(distribution, ProjectedNormal):  # Its own `mean` is only a direction.
        return _estimates(distribution)[0]
    try:
        return distribution.mean
    except NotImplementedError:
        return _estimates(distribution)[0]


def variance(distribution: Distribution) -> Tensor:
    if isinstance(distribution, VonMises):
        # This is the squared circular sd. Torch's circular variance is not in squared radians.
        return -2 * (-distribution.variance).log1p()
    try:
        return distribution.variance
    except NotImplementedError:
        return _estimates(distribution)[1]


def sample(distribution: Distribution, count: int) -> Tensor:
    """Return `count` samples along a new first axis, even if a user's class ignores that shape."""
    found = distribution.sample(torch.Size([count]))
    if found.dim() > len(distribution.batch_shape + distribution.event_shape):
        return found
    return torch.stack([found, *(distribution.sample() for _ in range(count - 1))])


def _estimates(distribution: Distribution) -> tuple[Tensor, Tensor]:
    if distribution not in _ESTIMATES:
        with isolated(0), unvalidated(), torch.no_grad():
            try:
                first, second, missed = _integrated(distribution)
            except NotImplementedError:
                first, second = _sampled(distribution)
            else:
                if missed.any():
                    others = _sampled(distribution)
                    first, second = others[0].where(missed, first), others[1].where(missed, second)
        _ESTIMATES[distribution] = first, second
    return _ESTIMATES[distribution]


def _integrated(distribution: Distribution) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean, the variance, and a mask of where the nodes missed some of the mass.

    A transformed distribution is integrated over its base, whose support is known exactly. Where
    its tails are too heavy for a mean, the image of the base's location stands in.
    """
    base = distribution
    transforms: list[Transform] = []
    while isinstance(base, TransformedDistribution):
        transforms = [*base.transforms, *transforms]
        base = base.base_dist
    if distribution.event_shape or is_discrete(base):
        raise NotImplementedError
    to_base, to_value = biject_to(base.support), ComposeTransform(transforms)
    pilot = to_base.inv(sample(base, _PILOT)).sort(0).values
    centre, scale = pilot[_PILOT // 2], (pilot[-3] - pilot[2]) / 2
    origin = to_value(to_base(centre))

    def sums(grid: Tensor) -> Tensor:
        t = grid.to(centre).view(-1, *[1] * centre.dim())
        point = to_base(free := centre + scale * t.sinh())
        log_density = base.log_prob(point) + to_base.log_abs_det_jacobian(free, point)
        weight = log_density.exp().nan_to_num(0, 0) * _STEP * scale * t.cosh()
        gap = (to_value(point) - origin).where(weight > 0, 0.0)
        terms = weight, weight * gap, weight * gap.abs(), weight * gap * gap
        return torch.stack([term.sum(0) for term in terms])

    grid = torch.arange(-_END, _END + _STEP / 2, _STEP, dtype=torch.float64)
    totals = sum(sums(grid[part]) for part in chunks(len(grid), 4 * centre.numel()))
    mass, first, _, second = totals = torch.as_tensor(totals)
    diverges = ~(sums(grid[[0, -1]]) <= _TOLERANCE * totals) | totals.isinf()
    location = to_value(base.loc) if hasattr(base, "loc") else math.nan
    return (
        (origin + first / mass).where(~diverges[2], location),
        (second / mass - (first / mass).square()).where(~diverges[3], math.inf),
        (mass - 1).abs() > _TOLERANCE,
    )


def _sampled(distribution: Distribution) -> tuple[Tensor, Tensor]:
    origin = distribution.sample().double()
    first, second = torch.zeros_like(origin), torch.zeros_like(origin)
    for part in chunks(_SAMPLES, origin.numel()):
        gaps = sample(distribution, part.stop - part.start) - origin
        first, second = first + gaps.sum(0), second + gaps.square().sum(0)
    return origin + first / _SAMPLES, (second - first.square() / _SAMPLES) / (_SAMPLES - 1)


def capped_mean(of: Distribution, cap: Tensor) -> Tensor | None:
    """Return ``E min(Y, cap)`` by a formula for the usual distributions of times, or else None."""
    positive, rest = cap.clamp(min=1e-300), cap.clamp(max=0)
    if hasattr(of, "capped_mean"):
        return of.capped_mean(positive) + rest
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
            below = of.mean * gammainc(shape + 1, scaled)
            return below + positive * gammaincc(shape, scaled) + rest
    return None


def capped_sum(cdf: Cdf, of: Distribution, mean: Tensor, cap: Tensor, low: float) -> Tensor:
    """Add up the survival function from `low`. It is constant between whole numbers."""
    total = cap.clamp(max=low) + torch.zeros_like(mean)
    for count in range(int(low), math.ceil(cap.max())):
        survival = 1 - cdf(of, torch.full_like(cap, count))
        total += survival * (cap - count).clamp(0, 1)
        if survival.max() < _NEGLIGIBLE:
            break
    return total


def capped_integral(cdf: Cdf, of: Distribution, mean: Tensor, cap: Tensor, low: float) -> Tensor:
    """Return ``centre + (survival's integral up to cap) - (the CDF's integral up to centre)``.

    The Gauss-Legendre nodes are spaced geometrically from each distribution's own centre, so a
    narrow one is resolved as well as a long tail is.
    """
    centre = mean.minimum(cap)
    sd = variance(of).sqrt().nan_to_num(1.0, 1.0)
    unit = sd.minimum(centre - low).clamp(min=1e-12)
    total, rule = centre.clone(), np.polynomial.legendre.leggauss(_NODES)
    for side, length in ((1, cap - centre), (-1, (centre - low).clamp(min=0))):
        span = (length.minimum(_REACH * sd) / unit).log1p()
        for node, weight in zip(*rule, strict=True):
            stretch = (span * (node + 1) / 2).exp()
            below = cdf(of, centre + side * unit * (stretch - 1))
            total += (float(side > 0) - below) * unit * stretch * span * (weight / 2)
    return total
