"""The learned scales that turn a position into weights, and the way back for gradients."""

import math

import numpy as np

from ppl_mlp.backends.fused.plan import ABSENT, Plan, Scratch
from ppl_mlp.backends.native.arrays import Floats, Record
from ppl_mlp.backends.native.jit import inline, vectorised
from ppl_mlp.backends.native.vectors import add_scaled, copy


@inline
def _unit_scale(plan: Plan, block: Record, column: int) -> int:
    index = column if block.shared == ABSENT else plan.scale_of[block.shared + column]
    return block.relevance + index


@vectorised
def scale_weights(plan: Plan, position: Floats, weights: Floats, factors: Floats) -> None:
    """Fill `weights`, and `factors` with each weight's multiplier."""
    for i in range(len(position)):
        factors[i] = 1.0
    for block in plan.blocks:
        if block.scale != ABSENT:
            own = factors[block.offset : block.offset + block.units * block.fan_in]
            scale = np.float32(block.multiplier * math.exp(position[block.scale]))
            for i in range(len(own)):
                own[i] = scale
            if block.relevance != ABSENT:
                last, factor = ABSENT, 0.0
                for column in range(block.fan_in):
                    if _unit_scale(plan, block, column) != last:
                        last = _unit_scale(plan, block, column)
                        factor = math.exp(position[last]) * float(scale)
                        if block.slab_precision > 0:
                            factor /= math.sqrt(1 + block.slab_precision * factor * factor)
                    own[column] = factor
                for unit in range(1, block.units):
                    copy(own[unit * block.fan_in : (unit + 1) * block.fan_in], own)
    for i in range(len(position)):
        weights[i] = position[i] * factors[i]


@vectorised
def add_gradients(plan: Plan, scratch: Scratch, gradient: Floats, weight: float) -> None:
    """Carry the likelihood's gradient by the weights back to the position."""
    gradients, times = scratch.gradients, np.float32(weight)
    for i in range(len(gradient)):
        gradient[i] += times * gradients[i] * scratch.factors[i]
        gradients[i] *= times * scratch.weights[i]
    for block in plan.blocks:
        if block.scale != ABSENT:
            by_log = gradients[block.offset : block.offset + block.units * block.fan_in]
            if block.relevance == ABSENT:
                whole = np.float32(0)
                for i in range(len(by_log)):
                    whole += by_log[i]
                gradient[block.scale] += whole
                continue
            for unit in range(1, block.units):
                add_scaled(by_log[: block.fan_in], 1.0, by_log[unit * block.fan_in :])
            for column in range(block.fan_in):
                factor = scratch.factors[block.offset + column]
                free = by_log[column] * (1 - block.slab_precision * factor**2)
                gradient[_unit_scale(plan, block, column)] += free
                gradient[block.scale] += free
