"""Categories, as a gather of one level's weights for each row, and its scatter.

A category that is given by index adds its effects to a head. One-hot columns feed hidden units too.
The scratch's table has a row for each level, with its term in every unit that the inputs feed. Row
0 is for no level. Each row also holds an equal share of what the columns add at their low values.
"""

import numpy as np
from numba import uint64

from ppl_mlp.backends.fused.plan import Plan, Scratch
from ppl_mlp.backends.native.arrays import Floats
from ppl_mlp.backends.native.jit import inline, kernel
from ppl_mlp.backends.native.simd import LANES, TILE, add_register, fill, load, store, transpose


@inline
def _parts(plan: Plan, scratch: Scratch) -> tuple[int, Floats, Floats, Floats, Floats]:
    """Return a row's length, the table, its gradient, and room for a tile by row and by unit."""
    width = (len(plan.fed) + LANES - 1) // LANES * LANES
    size, table = width * (len(plan.levels) + 1), scratch.table
    room = table[2 * size :]
    return width, table[:size], table[size : 2 * size], room, room[TILE * width :]


@kernel
def fill_table(plan: Plan, scratch: Scratch) -> None:
    width, table, gradients, _, _ = _parts(plan, scratch)
    for i in range(len(gradients)):
        gradients[i] = 0.0
    for u in range(len(plan.fed)):
        weights, base = scratch.weights[plan.fed[u].offset :], 0.0
        for k in range(len(plan.levels)):
            level = plan.levels[k]
            base += level.low * weights[uint64(level.input)]
            table[uint64((k + 1) * width + u)] = level.height * weights[uint64(level.input)]
        table[u] = base / len(plan.gathered)
    for k in range(len(plan.levels)):
        for part in range(0, width, LANES):
            add_register(table, (k + 1) * width + part, table, part)


@kernel
def gather(plan: Plan, scratch: Scratch, tile: int) -> None:
    (width, table, _, rows, units), stack = _parts(plan, scratch), scratch.stack
    for at in range(0, TILE * width, TILE):
        store(rows, at, fill(0.0))
    for place in plan.gathered:
        indices = stack[tile + place * TILE :]
        for part in range(0, width, LANES):
            for lane in range(TILE):
                add_register(rows, lane * width + part, table, int(indices[lane]) * width + part)
    for part in range(0, width, LANES):
        for lane in range(0, TILE, LANES):
            transpose(units, part * TILE + lane, TILE, rows, lane * width + part, width)
    for u in range(len(plan.fed)):
        store(stack, tile + plan.fed[u].unit * TILE, load(units, u * TILE))


@kernel
def scatter(plan: Plan, scratch: Scratch, tile: int) -> None:
    (width, _, gradients, rows, units), stack = _parts(plan, scratch), scratch.stack
    for u in range(len(plan.fed)):
        store(units, u * TILE, load(stack, tile + (plan.fed[u].unit + plan.deltas) * TILE))
    for part in range(0, width, LANES):
        for lane in range(0, TILE, LANES):
            transpose(rows, lane * width + part, width, units, part * TILE + lane, TILE)
    for place in plan.gathered:
        indices = stack[tile + place * TILE :]
        for part in range(0, width, LANES):
            for lane in range(TILE):
                level = int(indices[lane])
                add_register(gradients, level * width + part, rows, lane * width + part)


@kernel
def add_table_gradients(plan: Plan, scratch: Scratch) -> None:
    width, _, by_level, _, _ = _parts(plan, scratch)
    for k in range(len(plan.levels)):  # Row 0 becomes the sum of all the rows.
        for part in range(0, width, LANES):
            add_register(by_level, part, by_level, (k + 1) * width + part)
    for u in range(len(plan.fed)):
        gradients = scratch.gradients[plan.fed[u].offset :]
        whole = by_level[u] / np.float32(len(plan.gathered))
        for k in range(len(plan.levels)):
            level, own = plan.levels[k], by_level[uint64((k + 1) * width + u)]
            gradients[uint64(level.input)] += level.height * own + level.low * whole


@inline
def look_up(plan: Plan, stack: Floats, tiles: int, table: Floats, backward: bool) -> None:
    """Add each row's effect in `table` to its head or, going `backward`, its delta to `table`."""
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
