"""Quick distribution functions, for quantiles and for `Prediction.cdf`.

They take any value. They need not be differentiable, and may round a far tail to 0 or 1, which the
functions in `tails` do not.
"""

import math
from collections.abc import Callable

import pyro.distributions
import scipy.special
import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

Cdf = Callable[[Distribution, Tensor], Tensor]

overridable = torch.overrides.wrap_torch_function(lambda *arguments: arguments)
"""Marks a function that is no fixed sequence of tensor operations, for `to_onnx` to replace."""

_LARGEST_SUMMED = 120
"""Up to this count, adding up the probabilities takes less time than SciPy's function."""


_PLAINLY_TRANSFORMED = (
    distributions.TransformedDistribution,
    pyro.distributions.TransformedDistribution,
)


class NoCdfError(ValueError):
    """The distribution has no CDF. Predictions then fall back on samples, but censoring cannot."""

    def __init__(self, distribution: Distribution) -> None:
        super().__init__(
            f"{type(distribution).__name__} has no distribution function, which `censored` needs. "
            "Give a Likelihood a `cdf` made of torch operations."
        )


def cdf(distribution: Distribution, value: Tensor) -> Tensor:
    match None if is_users(distribution.cdf) else distribution:
        case distributions.Normal() | distributions.MultivariateNormal():
            return torch.special.ndtr((value - distribution.mean) / distribution.stddev)
        case distributions.StudentT(df=df, loc=loc, scale=scale):
            return _student_t(df, (value - loc) / scale)
        case distributions.Poisson(rate=rate):
            return by_scipy(scipy.special.pdtr, value.clamp(min=0), rate) * (value >= 0)
        case distributions.NegativeBinomial(total_count=count, logits=logits):
            return negative_binomial(count, logits, value)
        case distributions.MixtureSameFamily(event_shape=()) as mixture:
            each = cdf(mixture.component_distribution, value[..., None])
            return (each * mixture.mixture_distribution.probs).sum(-1)
        case distributions.TransformedDistribution() as own if type(own) in _PLAINLY_TRANSFORMED:
            return _transformed(own, value)
    if type(distribution).cdf is Distribution.cdf:
        raise NoCdfError(distribution)
    # The search for quantiles marks solved elements with NaN, on which torch's gamma CDF is slow.
    inner, below, above = split_by_support(distribution, value.where(~value.isnan(), -math.inf))
    try:
        found = distribution.cdf(inner).clamp(0, 1)
    except NotImplementedError:
        raise NoCdfError(distribution) from None
    return found.where(~(below | above), above.to(found))


def is_users(method: Callable[..., object]) -> bool:
    """Return whether a user wrote `method`, so that its base class's formula may not hold."""
    return method.__module__.partition(".")[0] not in ("torch", "pyro", "ppl_mlp")


def is_discrete(distribution: Distribution) -> bool:
    return bool(distribution.support and distribution.support.is_discrete)


def inner_value(distribution: Distribution) -> Tensor | float:
    """Return a value inside the support, at which the density and its gradient are finite."""
    low = getattr(distribution.support, "lower_bound", None)
    high = getattr(distribution.support, "upper_bound", None)
    if low is None:
        return 0.0 if high is None else high - 1
    return low if is_discrete(distribution) else low + 1 if high is None else (low + high) / 2


def split_by_support(distribution: Distribution, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return a stand-in for `value` inside the support, and masks of where the CDF is 0 and 1."""
    low = getattr(distribution.support, "lower_bound", -math.inf)
    high = getattr(distribution.support, "upper_bound", math.inf)
    if is_discrete(distribution):
        value, low = value.floor(), low - 1
    below, above = value <= low, value >= high
    return value.where(~(below | above), inner_value(distribution)), below, above


def _transformed(distribution: distributions.TransformedDistribution, value: Tensor) -> Tensor:
    """Torch takes the last codomain for the support, and may give NaN outside the true one."""
    base, sign = distribution.base_dist, value.new_ones(())
    for transform in reversed(distribution.transforms):
        try:
            sign = sign * transform.sign
        except NotImplementedError:  # It is not monotone.
            raise NoCdfError(distribution) from None
        low = getattr(transform.codomain, "lower_bound", -math.inf)
        high = getattr(transform.codomain, "upper_bound", math.inf)
        value = transform.inv(value.clamp(min=low).clamp(max=high))
    if is_discrete(base):  # Rounding in the inverse could move a value across a step.
        raise NoCdfError(distribution)
    found = cdf(base, value)
    return torch.where(sign > 0, found, 1 - found)


@overridable
def by_scipy(function: Callable[..., object], *arguments: Tensor) -> Tensor:
    return torch.as_tensor(function(*(argument.numpy(force=True) for argument in arguments)))


def _student_t(df: Tensor, z: Tensor) -> Tensor:
    """For one even `df` the CDF is a finite series, many times faster than SciPy's function."""
    only = float(df.max()) if df.numel() else 2.0
    if only not in range(2, 31, 2) or (df != only).any():
        return by_scipy(scipy.special.stdtr, df, z)
    cos_squared = only / (only + z * z)
    series: Tensor | float = 1.0
    for k in range(int(only) // 2 - 1, 0, -1):
        series = 1 + (2 * k - 1) / (2 * k) * cos_squared * series
    return (0.5 + 0.5 * z * (cos_squared / only).sqrt() * series).clamp(0, 1)


@overridable
def negative_binomial(count: Tensor, logits: Tensor, value: Tensor) -> Tensor:
    """`count` and `logits` are ``(draws, ...)``, and `value` is the same for every draw."""
    value = value.floor().expand(logits.shape[1:])
    found, large = torch.zeros_like(logits), value > _LARGEST_SUMMED
    failure = (-logits[:, large]).sigmoid()
    found[:, large] = by_scipy(scipy.special.betainc, count[:, large], value[large] + 1, failure)
    small = (value >= 0) & ~large
    found[:, small] = _summed(count[:, small].T, logits[:, small].T, value[small]).T
    return found


def _summed(count: Tensor, logits: Tensor, value: Tensor) -> Tensor:
    """Add up the probabilities of 0 to `value`, finding each from the one before.

    The rows are sorted by `value`, so that those which need more terms are always the first.
    """
    value, order = value.sort(descending=True)
    count, logits = count[order], logits[order]
    probs, term = logits.sigmoid(), (count * torch.nn.functional.logsigmoid(-logits)).exp()
    total, start = term.clone(), (count - 1) * probs
    for k in range(1, int(value[0]) + 1 if len(value) else 0):
        rows = int((value >= k).sum())
        total[:rows] += term[:rows].mul_(probs[:rows].add(start[:rows], alpha=1 / k))
    return total[order.argsort()]
