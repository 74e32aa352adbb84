"""The additive effects of categories that are given by index: a gather, and its scatter."""

from numba import uint64

from ppl_mlp.backends.fused.plan import Plan
from ppl_mlp.backends.native.arrays import Floats
from ppl_mlp.backends.native.jit import inline
from ppl_mlp.backends.native.simd import TILE


@inline
def _exchange(plan: Plan, stack: Floats, tiles: int, table: Floats, backward: bool) -> None:
    for block in plan.lookups:
        first = block.delta if backward else block.delta - plan.deltas
        for tile in range(0, tiles * plan.stride, plan.stride):
            indices = stack[tile + block.source * TILE :]
            for unit in range(block.units):
                effects = table[block.offset + unit * block.fan_in :]
                head = stack[tile + (first + unit) * TILE :]
                for lane in range(TILE):
                    if indices[lane] >= 0 and backward:
                        effects[uint64(indices[lane])] += head[lane]
                    elif indices[lane] >= 0:
                        head[lane] += effects[uint64(indices[lane])]


@inline
def add_effects(plan: Plan, stack: Floats, tiles: int, weights: Floats) -> None:
    _exchange(plan, stack, tiles, weights, False)


@inline
def add_effect_gradients(plan: Plan, stack: Floats, tiles: int, gradients: Floats) -> None:
    _exchange(plan, stack, tiles, gradients, True)
