"""Quantiles of an equally weighted mixture, by inverting its distribution function."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ppl_mlp.likelihoods.cdfs import is_discrete, overridable

Tail = Callable[[Tensor], Tensor]

_MOST_STEPS = 300
"""This heuristic cap is generous: even with every other step bisecting, it allows 140 halvings."""
_SECANT_STEPS = 8
"""A smooth mixture converges in about five. Later, every other step bisects, which cannot fail."""


class Bracket(NamedTuple):
    """The state of a search for quantiles. All but `steps` have one value for each element."""

    value: Tensor
    low: Tensor
    high: Tensor
    last: Tensor
    last_miss: Tensor
    mass: Tensor
    reach: Tensor
    found: Tensor
    steps: Tensor


@overridable
def iterate(step: Callable[[Bracket], Bracket], search: Bracket, most: int) -> Bracket:
    for _ in range(most):
        if (search := step(search)).found.all():
            break
    return search


def mixture_quantile(tail: Tail, side: int, mixture: Distribution, level: float) -> Tensor:
    """Find the least value at which a mixture's CDF reaches `level`.

    `tail` is that CDF if `side` is -1, and the survival function if it is 1. The secant method runs
    on its probit, which is a straight line for a Gaussian, inside a bracket that only shrinks.
    """
    mean, sd = _moments(mixture)
    if mixture.support not in (constraints.positive, constraints.nonnegative):
        return _solve(tail, side, mean, sd, level, is_discrete(mixture))
    # A skewed amount is nearer to Gaussian on the log scale.
    variance = (sd / mean).square().log1p().nan_to_num(1.0, 1.0)
    centre = mean.log().nan_to_num(0.0, 0.0, 0.0) - variance / 2
    return _solve(lambda log: tail(log.exp()), side, centre, variance.sqrt(), level, False).exp()


def _solve(tail: Tail, side: int, mean: Tensor, sd: Tensor, level: float, discrete: bool) -> Tensor:
    goal, wanted = torch.special.ndtri(mean.new_tensor(level)), 1 - level if side > 0 else level
    value = mean + goal * sd
    if discrete:  # A count is skewed, much as a gamma variable of the same moments is.
        ratio = (sd / mean.clamp(min=1e-9)).clamp(max=2) / 3
        skewed = mean * (1 - ratio**2 + goal * ratio).clamp(min=0) ** 3  # Wilson and Hilferty 1931.
        value = skewed.where(mean > 0, value).round()

    def step(search: Bracket) -> Bracket:
        value, low, high, last, last_miss, mass, reach, found, steps = search
        # SciPy's functions return at once on a NaN, so elements that are solved cost little.
        mass = mass.where(found, tail(value.where(~found, torch.nan)))
        excess = side * (wanted - mass)
        low, high = value.where(excess < 0, low), value.where(excess >= 0, high)
        if discrete:
            found = high - low <= 1
        else:
            close = excess.abs() < 1e-8 * min(level, 1 - level)
            high = value.where(close, high)
            found = close | (high - low <= 1e-10 * value.abs() + 1e-20 * sd)
        found = found | mass.isnan()
        miss = -side * torch.special.ndtri(mass) - goal
        slope = ((miss - last_miss) / (value - last)).where(steps > 0, 1 / sd)
        proposal = value - miss / slope
        floor, ceiling = low.maximum(value - reach), high.minimum(value + reach)
        inside = (floor <= proposal) & (proposal <= ceiling) & slope.isfinite()
        inside = inside & ((steps < _SECANT_STEPS) | (steps % 2 == 0))
        outwards = torch.where(low.isinf(), floor, ceiling)
        bisected = ((low + high) / 2).where((high - low).isfinite(), outwards)
        proposal = proposal.where(inside, bisected)
        if discrete:
            proposal = proposal.ceil().maximum(low + 1).minimum(high - 1)
        moved = value.where(found, proposal)
        return Bracket(moved, low, high, value, miss, mass, 4 * reach, found, steps + 1)

    far, unknown = torch.full_like(mean, torch.inf), torch.full_like(mean, torch.nan)
    found, steps = torch.zeros_like(mean, dtype=torch.bool), torch.tensor(0)
    start = Bracket(value, -far, far, unknown, unknown, unknown, 4 * sd + discrete, found, steps)
    end = iterate(step, start, _MOST_STEPS)
    return end.high.where(~end.mass.isnan(), torch.nan)


def _moments(mixture: Distribution) -> tuple[Tensor, Tensor]:
    """Return the mixture's mean and sd, with 0 and 1 for components that have none."""
    try:
        means, variances = mixture.mean.nan_to_num(0, 0, 0), mixture.variance.nan_to_num(1, 1)
    except NotImplementedError:
        means = variances = torch.ones(mixture.batch_shape, dtype=torch.float64)
    variance = variances.mean(0) + (means - means.mean(0)).square().mean(0)
    return means.mean(0), variance.sqrt() + 1e-12
