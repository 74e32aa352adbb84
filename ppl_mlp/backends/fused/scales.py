"""The learned scales that turn a position into weights, and the way back for gradients."""

import math

import numpy as np
from numba import uint64

from ppl_mlp.backends.fused.plan import ABSENT, Plan, Scratch
from ppl_mlp.backends.native.arrays import Floats, Record
from ppl_mlp.backends.native.jit import inline, vectorised
from ppl_mlp.backends.native.vectors import add_scaled, copy


@inline
def _unit_scale(plan: Plan, block: Record, column: int) -> int:
    index = column if block.shared == ABSENT else plan.scale_of[uint64(block.shared + column)]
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
                    own[uint64(column)] = factor
                filled = block.fan_in
                while filled < len(own):  # Doubling makes the copies long enough to vectorise.
                    copy(own[filled : 2 * filled], own)
                    filled *= 2
    for i in range(len(plan.signs)):
        if not math.isnan(plan.signs[i]):
            factors[i] *= plan.signs[i] if position[i] >= 0 else -plan.signs[i]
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
            units = block.units
            while units > 1:  # Add the last half of the units to the first.
                half, units = units // 2, units - units // 2
                add_scaled(by_log[: half * block.fan_in], 1.0, by_log[units * block.fan_in :])
            factors, slab = scratch.factors[block.offset :], np.float32(block.slab_precision)
            last, run, whole = _unit_scale(plan, block, 0), np.float32(0), np.float32(0)
            for column in range(block.fan_in):
                if _unit_scale(plan, block, column) != last:
                    gradient[uint64(last)] += run
                    last, run = _unit_scale(plan, block, column), np.float32(0)
                free = by_log[column] * (np.float32(1) - slab * factors[column] * factors[column])
                run, whole = run + free, whole + free
            gradient[last] += run
            gradient[block.scale] += whole
