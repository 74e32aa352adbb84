"""Moments and quantiles of a mixture of normals or of Student-t's, for a tile of rows.

This is only a fast path: `ObservationModel.cdf` and `quantile` define the results, and the tests
compare the two. `heads` holds each draw's location and then its log-noise head, which is
overwritten with its scale. Every row is solved on its own, so it does not depend on its neighbours.
"""

import math
from typing import NamedTuple

import numpy as np

from ppl_mlp.backends.native.arrays import Floats
from ppl_mlp.backends.native.elementary import (
    absolute,
    exp,
    maximum,
    normal_cdf,
    normal_density,
    tanh,
)
from ppl_mlp.backends.native.jit import entry, inline
from ppl_mlp.backends.native.simd import TILE, Tile, fill, if_less, load, sqrt, store, total

_MOST_STEPS, _FREE_STEPS = 100, 10
"""Newton's method can cycle, so after the free steps every other one bisects."""
_TOLERANCE = 2e-4
"""A last Newton step from within this share of the tail's probability is exact to rounding."""


class Noise(NamedTuple):
    df: int
    """The degrees of freedom: an even number, or 0 for Gaussian noise."""
    bound: float
    """The `bound` of a heteroscedastic likelihood, or 0 if the noise does not vary."""
    ceiling: float
    """A varying scale is at most this."""
    scales: Floats
    """The noise under each draw."""
    nodes: Floats
    weights: Floats
    """These are the quadrature rule of a warped target. They are empty otherwise."""
    warp: tuple[float, float, float, float]
    """A warp's centre and spread, and the range in which it is logarithmic."""


@inline
def _add(sums: tuple[Tile, Tile], term: Tile) -> tuple[Tile, Tile]:
    """Add by Kahan's method: `sums` holds the sum and what rounding has lost from it."""
    term -= sums[1]
    whole = sums[0] + term
    return whole, (whole - sums[0]) - term


@inline
def _amount(noise: Noise, z: Tile) -> Tile:
    """Undo the warp, as `Warp.amount` does."""
    centre, spread, low, high = noise.warp
    log = z * spread + centre
    inside = if_less(log, low, low, if_less(high, log, high, log))
    return exp(inside) * (log - inside + 1.0)


@inline
def _component(noise: Noise, loc: Tile, scale: Tile) -> tuple[Tile, Tile]:
    """Return one draw's mean and variance."""
    if len(noise.nodes) == 0:
        return loc, scale * scale * (noise.df / (noise.df - 2) if noise.df else 1.0)
    median, first, second = _amount(noise, loc), fill(0.0), fill(0.0)
    for k in range(len(noise.nodes)):
        gap = _amount(noise, loc + scale * noise.nodes[k]) - median
        first += gap * noise.weights[k]
        second += gap * gap * noise.weights[k]
    return median + first, second - first * first


@inline
def _distribution(z: Tile, df: int, height: float) -> tuple[Tile, Tile]:
    """Return the CDF and the density of the standard noise. `height` is the density at 0."""
    if df == 0:
        return normal_cdf(z), normal_density(z)
    root = 1.0 / sqrt(z * z * (1 / df) + 1.0)
    square, series, density = root * root, fill(1.0), root * height
    for k in range(df // 2 - 1, 0, -1):
        series = square * series * ((2 * k - 1) / (2 * k)) + 1.0
        density *= square
    return z * root * series * (0.5 / math.sqrt(df)) + 0.5, density * square


@inline
def _quantile(
    noise: Noise, heads: Floats, level: float, standard: float, shift: Tile
) -> tuple[Tile, Tile]:
    """Run Newton's method inside the range of the draws' own quantiles, or else bisect it.

    It starts `shift` above the mean of those. Returns the result, and its own shift.
    """
    draws, df = len(noise.scales), noise.df
    side, tail = (1.0, level) if level < 0.5 else (-1.0, 1 - level)
    height = math.exp(math.lgamma((df + 1) / 2) - math.lgamma(df / 2)) / math.sqrt(df * math.pi)
    low, high, value, done = fill(math.inf), fill(-math.inf), fill(0.0), fill(0.0)
    for at in range(0, 2 * TILE * draws, 2 * TILE):
        own = load(heads, at) + load(heads, at + TILE) * standard
        low, high = if_less(own, low, own, low), maximum(high, own)
        value += own * (1 / draws)
    centre, value = value, maximum(low, if_less(value + shift, high, value + shift, high))
    for step in range(_MOST_STEPS):
        mass, slope = (fill(0.0), fill(0.0)), fill(0.0)
        for at in range(0, 2 * TILE * draws, 2 * TILE):
            precision = 1.0 / load(heads, at + TILE)
            cdf, density = _distribution((value - load(heads, at)) * precision * side, df, height)
            mass, slope = _add(mass, cdf), slope + density * precision
        miss = (mass[0] - tail * draws) * side
        low, high = if_less(miss, 0.0, value, low), if_less(miss, 0.0, high, value)
        newton = value - miss / (slope + 1e-30)
        middle, close = (low + high) * 0.5, if_less(absolute(miss), _TOLERANCE * tail * draws, 1, 0)
        inside = if_less(newton, low, 0.0, if_less(high, newton, 0.0, 1.0))
        if step >= _FREE_STEPS and step % 2 == 0:
            inside *= close
        moved = if_less(0.5, inside, newton, if_less(0.5, close, value, middle))
        done, value = maximum(done, close), if_less(0.5, done, value, moved)
        if total(done) == TILE:
            break
    return value, value - centre


@entry
def summarise(noise: Noise, heads: Floats, levels: np.ndarray, moments: bool, out: Floats) -> None:
    """Fill `out` with tiles: the mean, its variance, the noise's variance, then each quantile.

    `levels` pairs each level with its quantile of the standard noise. Quantiles stay warped.
    """
    draws = len(noise.scales)
    for draw in range(draws):
        at, scale = (2 * draw + 1) * TILE, fill(noise.scales[draw])
        if noise.bound:
            scale *= exp(tanh(load(heads, at) * (1 / noise.bound)) * noise.bound)
            scale = if_less(noise.ceiling, scale, noise.ceiling, scale)
        store(heads, at, scale)
    shift = slope = fill(0.0)  # Each search starts on the line through the last two results.
    for i in range(len(levels)):
        gap = levels[i, 1] - levels[max(i - 1, 0), 1]
        value, reached = _quantile(noise, heads, levels[i, 0], levels[i, 1], shift + slope * gap)
        store(out, (3 + i) * TILE, value)
        shift, slope = reached, (reached - shift) * (1 / gap) if abs(gap) > 1e-3 else slope
    if not moments:
        return
    means = squares = variances = fill(0.0), fill(0.0)
    for at in range(0, 2 * TILE * draws, 2 * TILE):
        mean, variance = _component(noise, load(heads, at), load(heads, at + TILE))
        means, variances = _add(means, mean), _add(variances, variance)
        store(heads, at, mean)
    centre = means[0] * (1 / draws)
    for at in range(0, 2 * TILE * draws, 2 * TILE):
        gap = load(heads, at) - centre
        squares = _add(squares, gap * gap)
    store(out, 0, centre)
    store(out, TILE, squares[0] * (1 / draws))
    store(out, 2 * TILE, variances[0] * (1 / draws))
