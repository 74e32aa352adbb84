"""Log priors of the coordinates of weights, or of the logarithms of scales.

Each function sums over `x`, and overwrites `gradient`. Its `constants` are given the prior and
the block of weights, if there is one.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ppl_mlp.backends.native.arrays import Floats, Record, Table
from ppl_mlp.backends.native.elementary import log_t_centre, sigmoid, softplus
from ppl_mlp.backends.native.jit import inline, kernel, vectorised
from ppl_mlp.backends.native.simd import TILE, Tile, fill, load, store, total
from ppl_mlp.backends.native.table import KernelTable
from ppl_mlp.backends.native.vectors import rescale
from ppl_mlp.likelihoods import scale_priors
from ppl_mlp.models import priors
from ppl_mlp.models.layers import WeightBlock

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)

PRIORS = KernelTable("prior")


def _scale(prior: Any, block: WeightBlock) -> dict[str, float]:
    return {"scale": prior.scale_of(block)}


@PRIORS.fuses(priors.Normal, constants=_scale)
@PRIORS.fuses(priors.Hierarchical, priors.Horseshoe, constants=lambda *_: {"scale": 1.0})
@PRIORS.fuses(scale_priors.LogNormal, constants=lambda p, _: {"loc": p.loc, "scale": p.scale})
@vectorised
def _normal(prior: Record, x: Floats, gradient: Floats) -> float:
    loc, scale = np.float32(prior.loc), prior.scale
    pull, squares = np.float32(-1 / scale**2), 0.0
    for i in range(len(x)):
        gradient[i] = pull * (x[i] - loc)
        squares += np.float64(x[i] - loc) ** 2
    return -0.5 * squares / scale**2 - len(x) * (math.log(scale) + _LOG_SQRT_2PI)


@PRIORS.fuses(priors.Flat)
@vectorised
def _flat(prior: Record, x: Floats, gradient: Floats) -> float:
    for i in range(len(x)):
        gradient[i] = 0.0
    return 0.0


@PRIORS.fuses(priors.Laplace, constants=_scale)
@vectorised
def _laplace(prior: Record, x: Floats, gradient: Floats) -> float:
    scale = prior.scale
    rate, size = np.float32(1 / scale), 0.0
    for i in range(len(x)):
        gradient[i] = -rate * np.sign(x[i])
        size += abs(x[i])
    return -size / scale - len(x) * math.log(2 * scale)


@PRIORS.fuses(priors.StudentT, constants=lambda p, block: _scale(p, block) | {"df": p.df})
@vectorised
def _student_t(prior: Record, x: Floats, gradient: Floats) -> float:
    scale, df = prior.scale, prior.df
    width, spread = df * scale**2, 0.0
    for i in range(len(x)):
        square = np.float64(x[i]) ** 2
        gradient[i] = -(df + 1) * x[i] / (width + square)
        spread += math.log1p(square / width)
    return len(x) * (log_t_centre(df) - math.log(scale)) - 0.5 * (df + 1) * spread


@PRIORS.fuses(
    priors.ScaleMixture,
    constants=lambda p, _: {"pi": p.pi, "scale": p.scale1, "other_scale": p.scale2},
)
@kernel
def _scale_mixture(prior: Record, x: Floats, gradient: Floats) -> float:
    pi, scale1, scale2 = prior.pi, prior.scale, prior.other_scale
    first = math.log(pi / scale1), 1 / scale1**2
    second = math.log((1 - pi) / scale2), 1 / scale2**2
    slab, spike = (first, second) if first[1] < second[1] else (second, first)
    value, whole = len(x) * (slab[0] - _LOG_SQRT_2PI), len(x) - len(x) % TILE
    for at in range(0, whole, TILE):
        logs, gradients = _slab_and_spike(load(x, at), slab, spike)
        store(gradient, at, gradients)
        value += total(logs)
    for i in range(whole, len(x)):
        logs, gradients = _slab_and_spike(fill(x[i]), slab, spike)
        gradient[i] = total(gradients) / TILE
        value += total(logs) / TILE
    return value


@inline
def _slab_and_spike(x: Tile, slab: Sequence[float], spike: Sequence[float]) -> tuple[Tile, Tile]:
    """Each component is its log height and its precision. The slab's height is left out."""
    half_square, excess = 0.5 * x * x, spike[1] - slab[1]
    log_odds = (spike[0] - slab[0]) - half_square * excess
    return softplus(log_odds) - half_square * slab[1], x * (-slab[1] - sigmoid(log_odds) * excess)


@PRIORS.fuses(scale_priors.HalfNormal, constants=lambda p, _: {"loc": math.log(p.scale)})
@vectorised
def _log_half_normal(prior: Record, x: Floats, gradient: Floats) -> float:
    value = 0.0
    for i in range(len(x)):
        log_ratio = x[i] - prior.loc
        square = math.exp(2 * log_ratio)
        value += math.log(2) - _LOG_SQRT_2PI + log_ratio - 0.5 * square
        gradient[i] = 1 - square
    return value


@PRIORS.fuses(scale_priors.HalfCauchy, constants=lambda p, _: {"loc": math.log(p.scale)})
@vectorised
def _log_half_cauchy(prior: Record, x: Floats, gradient: Floats) -> float:
    value = 0.0
    for i in range(len(x)):
        log_ratio = x[i] - prior.loc
        square = math.exp(2 * log_ratio)
        value += math.log(2 / math.pi) + log_ratio - math.log1p(square)
        gradient[i] = (1 - square) / (1 + square)
    return value


_log_density = PRIORS.switch()


@vectorised
def log_prior(table: Table, position: Floats, gradient: Floats, weight: float) -> float:
    """Return `weight` times the log prior, and overwrite `gradient` with its gradient."""
    value = 0.0
    for index in range(len(table)):
        prior = table[index]
        start, stop = prior.start, prior.stop
        value += _log_density(prior.kind, prior, position[start:stop], gradient[start:stop])
    if weight != 1:
        rescale(gradient, weight)
    return weight * value
