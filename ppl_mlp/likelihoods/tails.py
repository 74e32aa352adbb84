"""Log tail probabilities that stay accurate far out, with a gradient in every parameter.

Throughout, `side` is 1 for ``P(Y > value)`` and -1 for ``P(Y <= value)``, and may differ by row.
No function branches on a tensor's values, so that the compiled path can trace them all.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, Uniform, biject_to, constraints
from torch.distributions import TransformedDistribution as Transformed
from torch.nn.functional import logsigmoid

from ppl_mlp.likelihoods.cdfs import Cdf, cdf, is_discrete, is_users, split_by_support

LogDensity = Callable[[Tensor], Tensor]

# The exp-sinh rule for a half-line (Takahasi and Mori 1974). It gives about six digits.
_STEP = 0.16
_GRID = _STEP * np.arange(-19, 19)
LOG_NODES = math.pi / 2 * np.sinh(_GRID)
LOG_WEIGHTS = LOG_NODES + np.log(_STEP * math.pi / 2 * np.cosh(_GRID))
_LOG_DISTANCES = np.arange(-15.0, 19.0, 3.0)
"""A density is probed at these distances, to find the scale on which it decays."""
_TERMS = 32
"""A count's tail adds up this many probabilities, and takes the rest as a geometric series."""


def log_tail(distribution: Distribution, value: Tensor, side: Tensor) -> Tensor:
    """Return the log probability of the tail on `side` of `value`, which may be any number."""
    inner, below, above = split_by_support(distribution, value)
    try:
        found = _known_tail(distribution, inner, side)
    except NotImplementedError:
        found = log_tail_from(cdf, distribution, inner, side)
    is_empty = torch.where(side > 0, above, below)
    return found.where(~(below | above), 0.0).where(~is_empty, -math.inf)


def _known_tail(distribution: Distribution, value: Tensor, side: Tensor) -> Tensor:
    """Return the tail by a formula, at a value inside the support."""
    if hasattr(distribution, "log_tail"):
        return distribution.log_tail(value, side)
    match None if is_users(distribution.cdf) else distribution:
        case distributions.Normal() | distributions.MultivariateNormal():
            return log_ndtr(side * (distribution.mean - value) / distribution.stddev)
        case distributions.Laplace(loc=loc, scale=scale):
            z = side * (value - loc) / scale
            return torch.where(z > 0, -z - math.log(2), (-z.clamp(max=0).exp() / 2).log1p())
        case distributions.Exponential(rate=rate):
            return torch.where(side > 0, -rate * value, log1mexp(-rate * value))
        case distributions.Gumbel(loc=loc, scale=scale):
            z = (value - loc) / scale
            upper = torch.where(z > 30, -z, log1mexp(-(-z.clamp(-30, 30)).exp()))
            return torch.where(side > 0, upper, -(-z.where(side < 0, 0.0)).exp())
        case distributions.Cauchy(loc=loc, scale=scale):
            z = side * (value - loc) / scale
            angle = torch.where(z > 1, (1 / z.clamp(min=1)).atan(), math.pi / 2 - z.atan())
            return (angle / math.pi).log()
        case distributions.HalfCauchy(scale=scale):
            return (torch.where(side > 0, scale / value, value / scale).atan() * 2 / math.pi).log()
        case distributions.HalfNormal(scale=scale):
            z = value / scale
            return torch.where(side > 0, log_ndtr(-z) + math.log(2), (z / 2**0.5).erf().log())
        case distributions.StudentT(df=df, loc=loc, scale=scale):
            return _student_t_tail(df, (value - loc) / scale, side)
        case distributions.Gamma(concentration=shape, rate=rate):
            return _gamma_tail(shape, rate * value, side)
        case distributions.Poisson(rate=rate):
            return _gamma_tail((value + 1).to(rate), rate, -side)
        case distributions.NegativeBinomial(total_count=count, logits=logits):
            return beta_tail((value + 1).to(logits), count, logits, -side)
        case distributions.MixtureSameFamily(event_shape=()) as mixture:
            each = log_tail(mixture.component_distribution, value[..., None], side[..., None])
            return (each + mixture.mixture_distribution.logits).logsumexp(-1)
        case Transformed(base_dist=base, transforms=transforms) if not is_discrete(base):
            if isinstance(base, Uniform):  # It would round the far tails away.
                raise NotImplementedError
            for transform in reversed(transforms):
                value, side = transform.inv(value), side * transform.sign
            return log_tail(base, value, side)
    raise NotImplementedError


def log_tail_from(cdf: Cdf, distribution: Distribution, value: Tensor, side: Tensor) -> Tensor:
    """Return a tail from `cdf`, or from the density where `cdf` has too few digits left."""
    below = cdf(distribution, value)
    mass, limits = torch.where(side > 0, 1 - below, below), torch.finfo(below.dtype)
    inner, before, after = split_by_support(distribution, value)
    add_up = _summed_tail if is_discrete(distribution) else _integrated_tail
    far = add_up(distribution, inner + torch.zeros_like(mass), side).to(mass)
    small = limits.eps**0.4  # Below this, rounding takes over a third of the digits of `mass`.
    agrees = (mass < small) & ((far.exp() - mass).abs() < small / 100) & ~(before | after)
    found = torch.where(agrees, far, mass.clamp(min=limits.tiny).log())
    return found.where((mass > 0) | ~(before | after), -math.inf)


def _integrated_tail(distribution: Distribution, value: Tensor, side: Tensor) -> Tensor:
    """Integrate any density outwards from `value`, on its unconstrained scale."""
    is_bounded = any(hasattr(distribution.support, end) for end in ("lower_bound", "upper_bound"))
    transform = biject_to(distribution.support if is_bounded else constraints.real)
    start, side = transform.inv(value), side * transform.sign

    def log_density(u: Tensor) -> Tensor:
        return distribution.log_prob(x := transform(u)) + transform.log_abs_det_jacobian(u, x)

    safe, log_distances = _guarded(log_density, start), _leading(_LOG_DISTANCES, start)
    # Distance times density peaks near the scale of decay.
    log_area = (log_distances + safe(start + side * log_distances.exp())).amax(0)
    reach = (log_area + 1 - log_density(start)).clamp(-20, 20).exp()
    return _quadrature(safe, start, side, reach.detach())


def _summed_tail(distribution: Distribution, value: Tensor, side: Tensor) -> Tensor:
    counts = value + (side > 0).to(value) + side * _leading(np.arange(_TERMS), value)
    inside = (distribution.support or constraints.real).check(counts)
    terms = distribution.log_prob(counts.where(inside, value)).where(inside, -1e30)
    rest = terms[-1] - log1mexp((terms[-1] - terms[-2]).clamp(max=-1e-9))
    return torch.logaddexp(terms[:-1].logsumexp(0), rest)


def _guarded(log_density: LogDensity, start: Tensor) -> LogDensity:
    """Give no mass to points at which `log_density` overflows, and keep its gradient finite."""

    def guarded(points: Tensor) -> Tensor:
        usable = log_density(points).abs() < 1e3 + 2 * log_density(start).abs()
        return log_density(points.where(usable, start)).where(usable, -1e30)

    return guarded


def _student_t_tail(df: Tensor, z: Tensor, side: Tensor) -> Tensor:
    log_density = distributions.StudentT(df, validate_args=False).log_prob
    slope = (df + 1) * z / (df + z * z)
    # Far out the density is a power law, which decays over a distance in proportion to z.
    width = (2 / (1 + 1 / (1 + z * z))).maximum(z.abs() / 50)
    return _unimodal_tail(log_density, z, slope, width, side)


def _gamma_tail(shape: Tensor, x: Tensor, side: Tensor) -> Tensor:
    """Integrate over the logarithm of a standard gamma variable."""

    def log_density(v: Tensor) -> Tensor:
        return shape * v.clamp(max=60) - v.clamp(max=60).exp() - shape.lgamma()

    return _unimodal_tail(log_density, x.log(), x - shape, shape.rsqrt(), side)


def beta_tail(a: Tensor, b: Tensor, logit: Tensor, side: Tensor) -> Tensor:
    """Integrate over the logit of a beta variable."""

    def log_density(v: Tensor) -> Tensor:
        return a * logsigmoid(v) + b * logsigmoid(-v) + ((a + b).lgamma() - a.lgamma() - b.lgamma())

    slope = (a + b) * logit.sigmoid() - a
    return _unimodal_tail(log_density, logit, slope, (1 / a + 1 / b).sqrt(), side)


def _unimodal_tail(
    log_density: LogDensity, start: Tensor, slope: Tensor, width: Tensor, side: Tensor
) -> Tensor:
    """Integrate downhill from `start`, where the log density falls at `slope`, over its `width`."""
    downhill = 1 - 2 * (slope < 0).to(slope)
    far = _quadrature(log_density, start, downhill, (1 / (1 / width + slope.abs())).detach())
    return torch.where(downhill == side, far, (-far.exp().clamp(max=1 - 1e-6)).log1p())


def _quadrature(log_density: LogDensity, start: Tensor, side: Tensor, reach: Tensor) -> Tensor:
    """Return the log integral on `side` of `start`, of a density that decays over about `reach`."""
    nodes, log_weights = _leading(np.exp(LOG_NODES), reach), _leading(LOG_WEIGHTS, reach)
    return (log_weights + log_density(start + side * reach * nodes)).logsumexp(0) + reach.log()


def _leading(values: np.ndarray, like: Tensor) -> Tensor:
    """Put `values` on a new first axis, so that they broadcast against `like`."""
    return like.new_tensor(values).view(-1, *[1] * like.dim())


def log1mexp(x: Tensor) -> Tensor:
    """Return ``log(1 - exp(x))``. It stays finite, with its gradient, as `x` rises to 0."""
    return (-x.clamp(max=-torch.finfo(x.dtype).tiny).expm1()).log()


def log_ndtr(x: Tensor) -> Tensor:
    """Return the standard normal's log CDF. Torch's own has no rule for `vmap`."""
    low, s = x.clamp(max=-10), x.clamp(max=-10) ** -2
    series = (s * (s * (s * (105 * s - 15) + 3) - 1)).log1p() - (-low * (2 * math.pi) ** 0.5).log()
    central = ((-x.clamp(min=-10) / 2**0.5).erfc() / 2).log()
    return torch.where(x < -10, series - low * low / 2, central)  # Below -10, erfc underflows.
