"""Quantiles of a mixture of gamma, log-normal or Weibull amounts, perhaps under a hurdle.

This is only a fast path: `ObservationModel.cdf` and `quantile` define the results, and each fit
compares the two. It works on logarithms, where each draw has a location for each row and one shape.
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
    maximum,
    normal_cdf,
    normal_density,
)
from ppl_mlp.backends.native.jit import entry, inline
from ppl_mlp.backends.native.simd import TILE, Tile, fill, if_less, load, store, total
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
def _gamma(r: Tile, shape: float, log_height: float) -> tuple[Tile, Tile]:
    """Return the CDF and density of the logarithm `r` of a gamma variable of mean 1.

    The CDF is a power series. `log_height` is the log density at 0.
    """
    most = math.log1p(7 / math.sqrt(shape) + 17 / shape)  # Beyond this, the CDF rounds to 1.
    r = if_less(most, r, most, r)
    ratio, is_near = exp(r), if_less(absolute(r), 0.3, 1.0, 0.0)
    growth = if_less(0.5, is_near, expm1_near_zero(r * is_near), ratio - 1.0)
    density, term, series = exp((r - growth) * shape + log_height), fill(1.0), fill(1.0)
    for k in range(1, _MOST_TERMS, 4):
        for j in range(k, k + 4):
            term *= ratio * (shape / (shape + j))
            series += term
        term = if_less(term, series * 2e-8, 0.0, term)
        if total(term) == 0:
            break
    return density * series * (1 / shape), density


@inline
def _distribution(family: int, r: Tile, noise: float, log_height: float) -> tuple[Tile, Tile]:
    """Return the CDF and the density of a log amount that lies `r` above its location."""
    if family == GAMMA:
        return _gamma(r, 1 / noise**2, log_height)
    z = r * (1 / noise)
    if family == LOG_NORMAL:
        return normal_cdf(z), normal_density(z) * (1 / noise)
    hazard = exp(if_less(z, 3.5, z, 3.5))
    return one_less_exp(hazard), hazard * exp(0.0 - hazard) * (1 / noise)


@entry
def _solve(family: int, draws: Doubles, locs: Floats, shares: Floats, state: Floats) -> None:
    """Run Newton's method inside a bracket, or else bisect it, for one tile of rows.

    `draws` pairs each noise with its log height. `state` holds tiles of the start, which becomes
    the result, the bracket's two ends, and the level that the sum by `shares` must reach.
    """
    value, low, high = load(state, 0), load(state, TILE), load(state, 2 * TILE)
    level, done = load(state, 3 * TILE), fill(0.0)
    tolerance = if_less(level, 0.5, level, 1.0 - level) * _TOLERANCE
    for step in range(_MOST_STEPS):
        mass, lost, slope = fill(0.0), fill(0.0), fill(0.0)
        for i in range(len(draws)):
            r, share = value - load(locs, i * TILE), load(shares, i * TILE)
            cdf, density = _distribution(family, r, draws[i, 0], draws[i, 1])
            term = share * cdf - lost  # This is Kahan's summation.
            whole = mass + term
            mass, lost, slope = whole, (whole - mass) - term, slope + share * density
        miss = mass - level
        low, high = if_less(miss, 0.0, value, low), if_less(miss, 0.0, high, value)
        newton, close = value - miss / (slope + 1e-30), if_less(absolute(miss), tolerance, 1, 0)
        inside = if_less(newton, low, 0.0, if_less(high, newton, 0.0, 1.0))
        if step >= _FREE_STEPS and step % 2 == 0:
            inside *= close
        moved = if_less(0.5, inside, newton, if_less(0.5, close, value, (low + high) * 0.5))
        done, value = maximum(done, close), if_less(0.5, done, value, moved)
        if total(done) == TILE:
            break
    store(state, 0, value)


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
    """Return ``(levels, rows)`` for `components` of shape ``(draws, rows)``, up to a tile."""
    has_hurdle = hasattr(components, "logits")
    loc, noise = _location_and_noise(family, components.base if has_hurdle else components)
    loc, noise, rows = loc.numpy(), noise[:, 0].numpy(), loc.shape[1]
    kept = (-components.logits).sigmoid().numpy() + 1e-30 if has_hurdle else np.ones(loc.shape)
    # The padding repeats the last row, and sums run down each row's own column.
    loc, kept = (np.pad(each, ((0, 0), (0, TILE - rows)), "edge") for each in (loc, kept))
    centre, above_zero = loc.mean(0), kept.mean(0)
    locs, shares, state = (aligned_zeros(count, TILE) for count in (len(loc), len(loc), 4))
    locs[:], shares[:] = loc - centre, kept / kept.sum(0)
    shape, extremes = noise**-2, (noise.min(), np.median(noise), noise.max())
    draws = np.column_stack([noise, shape * (np.log(shape) - 1) - scipy.special.gammaln(shape)])
    lowest, highest, found = locs.min(0) - 1, locs.max(0) + 1, np.zeros((len(levels), TILE))
    for i, level in enumerate(levels):
        within = 1 - (1 - level) / above_zero  # This is the level among the amounts above 0.
        state[3] = reached = np.where(within > 0, within, 0.5)
        own = np.array([_standard(family, each, reached) for each in extremes])
        state[:3] = own[1], lowest + own.min(0), highest + own.max(0)
        _solve(family, draws, locs.ravel(), shares.ravel(), state.ravel())
        found[i] = np.exp(centre + state[0]) * (within > 0)
    return found[:, :rows]
