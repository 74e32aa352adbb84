"""Log priors. Each law sums over `x`, and overwrites `slope` with its gradient."""

import math
from typing import Any

import numpy as np

from ppl_mlp.fused import plan
from ppl_mlp.fused.elementary import sigmoid, softplus
from ppl_mlp.fused.jit import inline, kernel, vectorised
from ppl_mlp.fused.plan import Floats, Table
from ppl_mlp.fused.simd import TILE, Tile, fill, load, store, total
from ppl_mlp.fused.special import log_t_centre
from ppl_mlp.fused.vectors import rescale

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


@vectorised
def log_prior(priors: Table, position: Floats, gradient: Floats, weight: float) -> float:
    """`weight` times the log prior. Overwrites `gradient` with its gradient."""
    value = 0.0
    for index in range(len(priors)):
        law = priors[index]
        x, slope = position[law.start : law.stop], gradient[law.start : law.stop]
        if law.kind == plan.NORMAL:
            value += _normal(law, x, slope)
        elif law.kind == plan.LAPLACE:
            value += _laplace(law, x, slope)
        elif law.kind == plan.STUDENT_T:
            value += _student_t(law, x, slope)
        elif law.kind == plan.TWO_GAUSSIANS:
            value += _two_gaussians(law, x, slope)
        elif law.kind == plan.FLAT:
            for i in range(len(x)):
                slope[i] = 0.0
        else:
            value += _log_of_half(law, x, slope)
    if weight != 1:
        rescale(gradient, weight)
    return weight * value


@vectorised
def _normal(law: Any, x: Floats, slope: Floats) -> float:
    loc, pull = np.float32(law.loc), np.float32(-1 / law.scale**2)
    squares = 0.0
    for i in range(len(x)):
        slope[i] = pull * (x[i] - loc)
        squares += np.float64(x[i] - loc) ** 2
    return -0.5 * squares / law.scale**2 - len(x) * (math.log(law.scale) + _LOG_SQRT_2PI)


@vectorised
def _laplace(law: Any, x: Floats, slope: Floats) -> float:
    rate, size = np.float32(1 / law.scale), 0.0
    for i in range(len(x)):
        slope[i] = -rate * np.sign(x[i])
        size += abs(x[i])
    return -size / law.scale - len(x) * math.log(2 * law.scale)


@vectorised
def _student_t(law: Any, x: Floats, slope: Floats) -> float:
    df, width, spread = law.form, law.form * law.scale**2, 0.0
    for i in range(len(x)):
        square = np.float64(x[i]) ** 2
        slope[i] = -(df + 1) * x[i] / (width + square)
        spread += math.log1p(square / width)
    return len(x) * (log_t_centre(df) - math.log(law.scale)) - 0.5 * (df + 1) * spread


@kernel
def _two_gaussians(law: Any, x: Floats, slope: Floats) -> float:
    first = (math.log(law.form / law.scale), law.scale**-2)
    second = (math.log((1 - law.form) / law.second_scale), law.second_scale**-2)
    slab, spike = (first, second) if first[1] < second[1] else (second, first)
    value, whole = len(x) * (slab[0] - _LOG_SQRT_2PI), len(x) - len(x) % TILE
    for at in range(0, whole, TILE):
        logs, slopes = _slab_and_spike(load(x, at), slab, spike)
        store(slope, at, slopes)
        value += total(logs)
    for i in range(whole, len(x)):
        logs, slopes = _slab_and_spike(fill(x[i]), slab, spike)
        slope[i] = total(slopes) / TILE
        value += total(logs) / TILE
    return value


@inline
def _slab_and_spike(x: Tile, slab: Any, spike: Any) -> tuple[Tile, Tile]:
    """Each component is its log height and its precision. The slab's height is left out."""
    half_square, excess = 0.5 * x * x, spike[1] - slab[1]
    log_odds = (spike[0] - slab[0]) - half_square * excess
    return softplus(log_odds) - half_square * slab[1], x * (-slab[1] - sigmoid(log_odds) * excess)


@vectorised
def _log_of_half(law: Any, x: Floats, slope: Floats) -> float:
    """Of the logarithm of a half-normal or half-Cauchy variable."""
    value = 0.0
    for i in range(len(x)):
        log_ratio = x[i] - math.log(law.scale)
        square = math.exp(2 * log_ratio)
        if law.kind == plan.LOG_HALF_NORMAL:
            value += math.log(2) - _LOG_SQRT_2PI + log_ratio - 0.5 * square
            slope[i] = 1 - square
        else:
            value += math.log(2 / math.pi) + log_ratio - math.log1p(square)
            slope[i] = (1 - square) / (1 + square)
    return value
