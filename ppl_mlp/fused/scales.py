"""The learned scales that turn a position into weights, and the way back for gradients."""

import math

import numpy as np
from numba import uint64

from ppl_mlp.fused.jit import vectorised
from ppl_mlp.fused.plan import ABSENT, Floats, Scratch, Table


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
                    if link.slab_precision > 0:
                        factor /= math.sqrt(1 + link.slab_precision * factor * factor)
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
            if link.relevance == ABSENT:
                whole = np.float32(0)
                for i in range(len(by_log)):
                    whole += by_log[i]
                gradient[link.scale] += whole
                continue
            for column in range(link.fan_in):
                part = np.float32(0)
                for i in range(column, len(by_log), link.fan_in):
                    part += by_log[uint64(i)]
                free = part * (1 - link.slab_precision * scratch.factors[link.offset + column] ** 2)
                gradient[link.relevance + column] += free
                gradient[link.scale] += free
