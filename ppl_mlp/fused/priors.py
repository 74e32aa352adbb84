"""Log priors, and the learned scales that turn a position into weights."""

import math

import numpy as np
from numba import uint64

from ppl_mlp.fused.jit import vectorised
from ppl_mlp.fused.plan import ABSENT, LOG_HALF_NORMAL, NORMAL, Floats, Scratch, Table

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


@vectorised
def log_prior(priors: Table, position: Floats, gradient: Floats, weight: float) -> float:
    """`weight` times the log prior. Overwrites `gradient` with its gradient."""
    value = 0.0
    for index in range(len(priors)):
        prior = priors[index]
        x, slope = position[prior.start : prior.stop], gradient[prior.start : prior.stop]
        if prior.kind == NORMAL:
            loc, pull = np.float32(prior.loc), np.float32(-weight / prior.scale**2)
            squares = 0.0
            for i in range(len(x)):
                slope[i] = pull * (x[i] - loc)
                squares += np.float64(x[i] - loc) ** 2
            value -= 0.5 * squares / prior.scale**2
            value -= len(x) * (math.log(prior.scale) + _LOG_SQRT_2PI)
            continue
        for i in range(len(x)):
            log_ratio = x[i] - math.log(prior.scale)
            square = math.exp(2 * log_ratio)
            if prior.kind == LOG_HALF_NORMAL:
                value += math.log(2) - _LOG_SQRT_2PI + log_ratio - 0.5 * square
                slope[i] = weight * (1 - square)
            else:
                value += math.log(2 / math.pi) + log_ratio - math.log1p(square)
                slope[i] = weight * (1 - square) / (1 + square)
    return weight * value


@vectorised
def scale_weights(links: Table, position: Floats, weights: Floats, factors: Floats) -> None:
    """Fill `weights`, and `factors` with each weight's multiplier."""
    for i in range(len(position)):
        factors[i] = 1.0
    for index in range(len(links)):
        link = links[index]
        if link.scale != ABSENT:
            block = factors[link.offset : link.offset + link.units * link.fan_in]
            scale = np.float32(link.multiplier * math.exp(position[link.scale]))
            for i in range(len(block)):
                block[i] = scale
            if link.relevance != ABSENT:
                for column in range(link.fan_in):
                    factor = scale * math.exp(position[link.relevance + column])
                    for i in range(column, len(block), link.fan_in):
                        block[uint64(i)] = factor
    for i in range(len(position)):
        weights[i] = position[i] * factors[i]


@vectorised
def add_slopes(links: Table, scratch: Scratch, gradient: Floats, weight: float) -> None:
    """Carry the likelihood's gradient by the weights back to the position."""
    slopes, times = scratch.slopes, np.float32(weight)
    for i in range(len(gradient)):
        gradient[i] += times * slopes[i] * scratch.factors[i]
        slopes[i] *= times * scratch.weights[i]
    for index in range(len(links)):
        link = links[index]
        if link.scale != ABSENT:
            by_log = slopes[link.offset : link.offset + link.units * link.fan_in]
            whole = np.float32(0)
            for i in range(len(by_log)):
                whole += by_log[i]
            gradient[link.scale] += whole
            if link.relevance != ABSENT:
                for column in range(link.fan_in):
                    part = np.float32(0)
                    for i in range(column, len(by_log), link.fan_in):
                        part += by_log[uint64(i)]
                    gradient[link.relevance + column] += part
