"""The gamma function, and the gamma distribution's density and tails, for a tile of rows."""

import math

import numpy as np

from ppl_mlp.backends.native.elementary import absolute, exp, log
from ppl_mlp.backends.native.jit import inline
from ppl_mlp.backends.native.simd import Tile, fill, if_equal, if_less, total
from ppl_mlp.likelihoods.tails import LOG_NODES, LOG_WEIGHTS

_NODES, _WEIGHTS = np.exp(LOG_NODES), np.exp(LOG_WEIGHTS)


@inline
def log_gamma_rest(x: Tile) -> tuple[Tile, Tile]:
    """Return ``lgamma(x) - x * log(x) + x`` and its derivative, which both stay small.

    Stirling's series serves from 4 on. A smaller positive `x` is first raised by 4.
    """
    low = if_less(x, 4.0, x, 1.0)
    z = if_less(x, 4.0, x + 4.0, x)
    log_z, w = log(z), 1.0 / z
    s = if_less(z, 1e6, w * w, 0.0)
    value = ((s * (1 / 1260) - 1 / 360) * s + 1 / 12) * w + 0.5 * (math.log(2 * math.pi) - log_z)
    slope = ((s * (-1 / 252) + 1 / 120) * s - 1 / 12) * s - 0.5 * w
    outer, inner, gap = low * (low + 3.0), (low + 1.0) * (low + 2.0), log(z / low)
    lowered = low * gap + 4.0 * (log_z - 1.0) - log(outer * inner)
    lowered_slope = gap - (low + low + 3.0) * (outer + inner) / (outer * inner)
    return value + if_less(x, 4.0, lowered, 0.0), slope + if_less(x, 4.0, lowered_slope, 0.0)


@inline
def _excess(r: Tile) -> Tile:
    """Return ``exp(r) - 1 - r``. It stays positive where `exp` clamps `r`."""
    series = r * r * (((r * (1 / 120) + 1 / 24) * r + 1 / 6) * r + 0.5)
    return if_less(absolute(r), 0.1, series, absolute(exp(r) - 1.0 - r))


@inline
def misfit(
    r: Tile, side: Tile, shape: float, height: float, rise: float
) -> tuple[Tile, Tile, Tile]:
    """Score the logarithm `r` of a gamma variable of mean 1, or the tail on its `side`.

    Returns minus the slope by `r`, minus the score, and the slope by the log noise. A density
    leaves out its log `height` at 0, whose slope is `rise`. A tail is integrated downhill from `r`,
    by the rule of `likelihoods.tails`.
    """
    excess = _excess(r)
    pull, drop = if_less(r, -20.0, -1.0, excess + r) * shape, excess * shape
    if total(absolute(side)) == 0:
        return pull, drop, drop + drop
    downhill, curvature = if_less(r, 0.0, -1.0, 1.0), exp(r) * shape
    reach = 1.0 / (absolute(pull) + math.sqrt(shape))
    area = moment = fill(0.0)
    for k in range(len(_NODES)):
        step = downhill * reach * _NODES[k]
        fall = curvature * _excess(if_less(absolute(step), 1e-12, 0.0, step)) + pull * step
        weight = exp(0.0 - fall) * _WEIGHTS[k]
        area += if_less(fall, 50.0, weight, 0.0)
        moment += if_less(fall, 50.0, weight * fall, 0.0)
    far = log(area * reach) + height - drop
    mass = if_less(far, -50.0, 0.0, if_less(far, -1e-6, exp(far), 1 - 1e-6))
    factor = if_equal(downhill, side, 1.0, mass / (mass - 1.0))
    tail = if_equal(downhill, side, far, log(1.0 - mass))
    return (
        if_equal(side, 0.0, pull, factor * downhill / (area * reach)),
        if_equal(side, 0.0, drop, 0.0 - tail),
        if_equal(side, 0.0, drop + drop, factor * (2.0 * (drop + moment / area) + rise)),
    )
