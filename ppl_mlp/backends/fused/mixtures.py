"""Moments and quantiles of a mixture within one location-scale family, for a tile of rows.

This is only a fast path: `ObservationModel.cdf` and `quantile` define the results, and the tests
compare the two. `heads` holds each draw's location and then its log-noise head, which is
overwritten with its scale. Every row is solved on its own, so it does not depend on its neighbours.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy.special
from numpy.typing import ArrayLike

from ppl_mlp import likelihoods
from ppl_mlp.backends.native import elementary
from ppl_mlp.backends.native.arrays import Doubles, Floats, aligned_zeros
from ppl_mlp.backends.native.elementary import absolute, exp, maximum
from ppl_mlp.backends.native.jit import entry, inline
from ppl_mlp.backends.native.simd import TILE, Tile, fill, if_less, load, sqrt, store, total

NORMAL, STUDENT_T, GUMBEL, LOG_GAMMA = range(4)
"""The last two are the logarithms of a Weibull variable, and of a gamma variable of mean 1."""

AMOUNTS: dict[type, Any] = {
    likelihoods.Gamma: lambda own: (LOG_GAMMA, own.mean.log(), own.concentration.rsqrt()),
    likelihoods.LogNormal: lambda own: (NORMAL, own.loc, own.scale),
    likelihoods.Weibull: lambda own: (GUMBEL, own.log_scale, own.noise),
}
"""Each maps a distribution to the family, the location and the scale of its logarithm."""

SMALLEST_AMOUNT_TAIL, SMALLEST_AMOUNT_NOISE = 4e-3, 0.05
"""Below these, an amount's distribution function in single precision has too few digits."""

_NONE = np.zeros(0, np.float32)
_MOST_TERMS = 400
_MOST_STEPS, _FREE_STEPS = 100, 10
"""Newton's method can cycle, so after the free steps every other one bisects."""
_TOLERANCE = 1e-3
"""A last Newton step from within this share of the tail's probability is exact to rounding."""


class Noise(NamedTuple):
    family: int
    scales: Floats
    """The noise under each draw."""
    df: int = 0
    """A Student-t's degrees of freedom, which must be even."""
    bound: float = 0.0
    """The `bound` of a heteroscedastic likelihood, or 0 if the noise does not vary."""
    gain: float = 1.0
    ceiling: float = math.inf
    """A varying scale is at most this."""
    nodes: Floats = _NONE
    weights: Floats = _NONE
    """These are the quadrature rule of a warped target."""
    warp: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)
    """A warp's centre and spread, and the range in which it is logarithmic."""
    gamma: Floats = _NONE
    """For each draw of a log-gamma: its log density at 0, and where its CDF rounds to 1."""
    shares: Floats = _NONE
    """Unless the draws count equally, a tile for each with its weights, whose mean is 1."""


def packed_goals(levels: ArrayLike, low: ArrayLike, high: ArrayLike) -> Floats:
    """Pack each level with bounds on its quantile of the standard noise: one, or a tile of each."""
    found = aligned_zeros(np.shape(levels)[0], 3, TILE)
    for i, each in enumerate((levels, low, high)):
        found[:, i] = each if np.ndim(each) == 2 else np.asarray(each)[:, None]
    return found.ravel()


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
def _log_gamma(z: Tile, scale: float, log_height: float, most: float) -> tuple[Tile, Tile]:
    """The CDF is a power series, summed four terms to a division."""
    shape = fill(1 / (scale * scale))
    r = if_less(most, z * scale, most, z * scale)
    ratio, near = exp(r), if_less(absolute(r), 0.3, r, 0.0)
    growth = if_less(absolute(r), 0.3, elementary.expm1_near_zero(near), ratio - 1.0)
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
    return density * series / shape, density * scale


@inline
def _student_t(z: Tile, df: int, height: float) -> tuple[Tile, Tile]:
    """The CDF is a finite series. `height` is the density at 0."""
    root = 1.0 / sqrt(z * z * (1 / df) + 1.0)
    square, series, density = root * root, fill(1.0), root * height
    for k in range(df // 2 - 1, 0, -1):
        series = square * series * ((2 * k - 1) / (2 * k)) + 1.0
        density *= square
    return z * root * series * (0.5 / math.sqrt(df)) + 0.5, density * square


@inline
def _standard(noise: Noise, draw: int, z: Tile, height: float) -> tuple[Tile, Tile]:
    """Return the CDF and the density of the standard noise."""
    if noise.family == NORMAL:
        return elementary.normal_cdf(z), elementary.normal_density(z)
    if noise.family == STUDENT_T:
        return _student_t(z, noise.df, height)
    if noise.family == LOG_GAMMA:
        return _log_gamma(z, noise.scales[draw], noise.gamma[2 * draw], noise.gamma[2 * draw + 1])
    hazard = exp(if_less(z, 3.5, z, 3.5))
    return elementary.one_less_exp(hazard), hazard * exp(0.0 - hazard)


@inline
def _quantile(noise: Noise, heads: Floats, goal: Floats, shift: Tile) -> tuple[Tile, Tile]:
    """Run Newton's method inside the range of the draws' own quantiles, or else bisect it.

    It starts `shift` above the mean of those. Returns the result, and its own shift.
    """
    draws, df, level = len(noise.scales), noise.df, load(goal, 0)
    allowed = if_less(level, 0.5, level, 1.0 - level) * (_TOLERANCE * draws)
    height = math.exp(math.lgamma((df + 1) / 2) - math.lgamma(df / 2)) / math.sqrt(df * math.pi)
    low, high, value, done = fill(math.inf), fill(-math.inf), fill(0.0), fill(0.0)
    for at in range(0, 2 * TILE * draws, 2 * TILE):
        least = load(heads, at) + load(heads, at + TILE) * load(goal, TILE)
        most = load(heads, at) + load(heads, at + TILE) * load(goal, 2 * TILE)
        low, high = if_less(least, low, least, low), maximum(high, most)
        value += (least + most) * (0.5 / draws)
    centre, value = value, maximum(low, if_less(value + shift, high, value + shift, high))
    for step in range(_MOST_STEPS):
        miss = slope = fill(0.0)
        for draw in range(draws):
            precision = 1.0 / load(heads, (2 * draw + 1) * TILE)
            z = (value - load(heads, 2 * draw * TILE)) * precision
            cdf, density = _standard(noise, draw, z, height)
            share = load(noise.shares, draw * TILE) if len(noise.shares) else fill(1.0)
            miss, slope = miss + share * (cdf - level), slope + share * density * precision
        low, high = if_less(miss, 0.0, value, low), if_less(miss, 0.0, high, value)
        newton = value - miss / (slope + 1e-30)
        middle, close = (low + high) * 0.5, if_less(absolute(miss), allowed, 1, 0)
        inside = if_less(newton, low, 0.0, if_less(high, newton, 0.0, 1.0))
        if step >= _FREE_STEPS and step % 2 == 0:
            inside *= close
        moved = if_less(0.5, inside, newton, if_less(0.5, close, value, middle))
        done, value = maximum(done, close), if_less(0.5, done, value, moved)
        if total(done) == TILE:
            break
    return value, value - centre


@entry
def summarise(noise: Noise, heads: Floats, goals: Floats, moments: bool, out: Floats) -> None:
    """Fill `out` with tiles: the mean, its variance, the noise's variance, then each quantile.

    Quantiles stay warped. The moments are those of normal or Student-t noise.
    """
    draws = len(noise.scales)
    for draw in range(draws):
        at, scale = (2 * draw + 1) * TILE, fill(noise.scales[draw])
        if noise.bound:
            bent = elementary.tanh(load(heads, at) * (noise.gain / noise.bound))
            scale *= exp(bent * noise.bound)
            scale = if_less(noise.ceiling, scale, noise.ceiling, scale)
        store(heads, at, scale)
    shift = slope = fill(0.0)  # Each search starts on the line through the last two results.
    for i in range(len(goals) // (3 * TILE)):
        gap = load(goals, (3 * i + 1) * TILE) - load(goals, (3 * max(i - 1, 0) + 1) * TILE)
        value, reached = _quantile(noise, heads, goals[3 * i * TILE :], shift + slope * gap)
        store(out, (3 + i) * TILE, value)
        shift, slope = reached, if_less(1e-3, absolute(gap), (reached - shift) / gap, slope)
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


def amount_quantiles(kind: type, components: Any, levels: Any) -> Doubles:
    """Return ``(levels, rows)`` for `components` of shape ``(draws, rows)``, up to a tile.

    They are amounts, perhaps under a hurdle, and are solved through their logarithms.
    """
    base = getattr(components, "base", components)
    family, loc, scales = AMOUNTS[kind](base)
    (draws, rows), scales = loc.shape, scales[:, 0].numpy()
    padded, heads = np.arange(TILE) % rows, aligned_zeros(draws, 2, TILE)
    heads[:, 0], noise = loc.numpy()[:, padded], Noise(family, scales.astype(np.float32))
    within = np.asarray(levels)[:, None] * np.ones(TILE)  # These are levels among the amounts.
    if base is not components:
        kept = 1 / (1 + np.exp(components.logits.numpy()[:, padded])) + 1e-30
        noise = noise._replace(shares=(kept / kept.mean(0)).astype(np.float32).ravel())
        within = 1 - (1 - within) / kept.mean(0)
    goal = np.where(within > 0, within, 0.5)
    low = high = scipy.special.ndtri(goal) if family == NORMAL else np.log(-np.log1p(-goal))
    if family == LOG_GAMMA:  # Its standard quantiles depend on the draw, so they are bounded.
        shape, ends = scales**-2, np.array([scales.min(), scales.max()])[:, None, None]
        ends = np.log((scipy.special.gammaincinv(ends**-2, goal) * ends**2).clip(min=1e-300)) / ends
        low, high = ends.min(0) - 1, ends.max(0) + 1
        log_height = shape * (np.log(shape) - 1) - scipy.special.gammaln(shape)
        constants = np.column_stack([log_height, np.log1p(7 * scales + 17 / shape)])
        noise = noise._replace(gamma=constants.astype(np.float32).ravel())
    found, goals = aligned_zeros(3 + len(goal), TILE), packed_goals(goal, low, high)
    summarise(noise, heads.ravel(), goals, False, found.ravel())
    return (np.exp(found[3:], dtype=float) * (within > 0))[:, :rows]
