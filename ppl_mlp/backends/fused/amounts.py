"""Quantiles of a mixture of gamma, log-normal or Weibull amounts, perhaps under a hurdle.

This is only a fast path: `ObservationModel.cdf` and `quantile` define the results, and each fit
compares the two. It works on logarithms, where each draw has a location for each row and one shape.
A tile holds draws, so each row and level takes only the steps that it needs.
"""

import math
from typing import Any

import numpy as np
import scipy.special

from ppl_mlp.backends.fused.links import one_less_exp
from ppl_mlp.backends.native.arrays import Doubles, Floats, aligned_zeros
from ppl_mlp.backends.native.elementary import (
    absolute,
    exp,
    expm1_near_zero,
    normal_cdf,
    normal_density,
)
from ppl_mlp.backends.native.jit import entry, inline, kernel
from ppl_mlp.backends.native.simd import TILE, Tile, fill, if_less, load, total
from ppl_mlp.models import likelihoods

GAMMA, LOG_NORMAL, WEIBULL = range(3)
FAMILIES = {
    likelihoods.Gamma: GAMMA,
    likelihoods.LogNormal: LOG_NORMAL,
    likelihoods.Weibull: WEIBULL,
}

SMALLEST_TAIL, SMALLEST_NOISE = 4e-3, 0.05
"""Beyond these, a distribution function in single precision has too few digits."""
_MOST_STEPS, _FREE_STEPS, _MOST_TERMS = 60, 10, 400
_TOLERANCE = 1e-3
"""A last Newton step from within this share of the tail's probability is exact to rounding."""


@inline
def _gamma(r: Tile, shape: Tile, log_height: Tile, most: Tile) -> tuple[Tile, Tile]:
    """Return the CDF and density of the logarithm `r` of a gamma variable of mean 1.

    The CDF is a power series, summed four terms to a division. `log_height` is the log density at
    0, and beyond `most` the CDF rounds to 1.
    """
    r = if_less(most, r, most, r)
    ratio, near = exp(r), if_less(absolute(r), 0.3, r, 0.0)
    growth = if_less(absolute(r), 0.3, expm1_near_zero(near), ratio - 1.0)
    density, term, series = exp((r - growth) * shape + log_height), fill(1.0), fill(1.0)
    x = if_less(ratio, 1e-8, 1e-8, ratio) * shape
    square = x * x
    for k in range(1, _MOST_TERMS, 4):
        last = shape + (k + 3)
        two = last * (shape + (k + 2))
        three = two * (shape + (k + 1))
        term = term * x / (three * (shape + k))
        series += term * (((x + last) * x + two) * x + three)
        term *= square * x
        term = if_less(term, series * 2e-8, 0.0, term)
        if total(term) == 0:
            break
    return density * series / shape, density


@inline
def _distribution(family: int, r: Tile, draws: Floats, at: int) -> tuple[Tile, Tile]:
    """Return the CDF and the density of a log amount that lies `r` above its location."""
    precision = load(draws[0], at)
    if family == GAMMA:
        return _gamma(r, precision * precision, load(draws[1], at), load(draws[2], at))
    z = r * precision
    if family == LOG_NORMAL:
        return normal_cdf(z), normal_density(z) * precision
    hazard = exp(if_less(z, 3.5, z, 3.5))
    return one_less_exp(hazard), hazard * exp(0.0 - hazard) * precision


@kernel
def _quantile(
    family: int,
    draws: Floats,
    locs: Floats,
    shares: Floats,
    level: float,
    value: float,
    low: float,
    high: float,
) -> float:
    """Run Newton's method from `value`, inside a bracket, or else bisect it, for one row."""
    for step in range(_MOST_STEPS):
        miss, slopes = -level, fill(0.0)
        for at in range(0, len(locs), TILE):
            cdf, density = _distribution(family, value - load(locs, at), draws, at)
            miss += total(load(shares, at) * cdf)
            slopes += load(shares, at) * density
        low, high = (value, high) if miss < 0 else (low, value)
        newton = value - miss / (total(slopes) + 1e-30)
        if abs(miss) < _TOLERANCE * min(level, 1 - level):
            return newton if low <= newton <= high else value
        is_free = step < _FREE_STEPS or step % 2 == 1
        value = newton if is_free and low <= newton <= high else (low + high) / 2
    return value


@entry
def _solve(
    family: int,
    draws: Floats,
    locs: Floats,
    shares: Floats,
    levels: Doubles,
    brackets: Doubles,
    found: Doubles,
) -> None:
    """Turn `found` from a typical draw's quantiles into the mixture's, row by row.

    `draws` holds each draw's inverse noise, and the last two arguments of `_gamma`. A level of 0
    is skipped. Each search starts on the line through the last two results.
    """
    for row in range(len(found)):
        (low, high), own, value, slope = brackets[row], 0.0, 0.0, 1.0
        is_first = True
        for i in range(found.shape[1]):
            if levels[row, i] > 0:
                gap = found[row, i] - own
                start = min(max(value + slope * gap, low), high)
                reached = _quantile(
                    family, draws, locs[row], shares[row], levels[row, i], start, low, high
                )
                if not is_first and abs(gap) > 1e-3:
                    slope = (reached - value) / gap
                own, value, found[row, i], is_first = found[row, i], reached, reached, False


def _standard(family: int, noise: float, levels: Doubles) -> Doubles:
    """Return quantiles of the log amount, less its location."""
    if family == GAMMA:
        return np.log((scipy.special.gammaincinv(noise**-2, levels) * noise**2).clip(min=1e-300))
    z = scipy.special.ndtri(levels) if family == LOG_NORMAL else np.log(-np.log1p(-levels))
    return noise * z


def _location_and_noise(family: int, amounts: Any) -> tuple[Any, Any]:
    if family == GAMMA:
        return amounts.mean.log(), amounts.concentration.rsqrt()
    return (
        (amounts.loc, amounts.scale) if family == LOG_NORMAL else (amounts.log_scale, amounts.noise)
    )


def quantiles(family: int, components: Any, levels: Any) -> Doubles:
    """Return ``(levels, rows)`` for `components` of shape ``(draws, rows)``."""
    has_hurdle = hasattr(components, "logits")
    loc, noise = _location_and_noise(family, components.base if has_hurdle else components)
    loc, noise = loc.T.contiguous().numpy(), noise[:, 0].numpy()
    kept = np.ones(loc.shape)
    if has_hurdle:
        kept = 1 / (1 + np.exp(np.ascontiguousarray(components.logits.numpy().T))) + 1e-30
    centre, above_zero = loc.mean(1, keepdims=True), kept.mean(1, keepdims=True)
    # The draws are padded to whole tiles, with a share of 0.
    count, padded = len(noise), math.ceil(len(noise) / TILE) * TILE
    locs, shares = aligned_zeros(len(loc), padded), aligned_zeros(len(loc), padded)
    locs[:, :count], shares[:, :count] = loc - centre, kept / (count * above_zero)
    draws, shape = aligned_zeros(3, padded), np.resize(noise, padded) ** -2
    draws[0], draws[1] = shape**0.5, shape * (np.log(shape) - 1) - scipy.special.gammaln(shape)
    draws[2] = np.log1p(7 / shape**0.5 + 17 / shape)
    within = 1 - (1 - np.asarray(levels)) / above_zero  # These are levels among the amounts.
    reached = np.where(within > 0, within, 0.5)
    ends = np.column_stack([reached.min(1), reached.max(1)])
    ends = np.hstack([_standard(family, each, ends) for each in (noise.min(), noise.max())])
    brackets = np.column_stack([locs.min(1) + ends.min(1) - 1, locs.max(1) + ends.max(1) + 1])
    found = _standard(family, float(np.median(noise)), reached)
    _solve(family, draws, locs, shares, within, brackets, found)
    return (np.exp(centre + found) * (within > 0)).T
