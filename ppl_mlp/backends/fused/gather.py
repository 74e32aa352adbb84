"""Products with one-hot columns, as a gather of one level's weights for each row, and its scatter.

The scratch's table has a row for each level, with its term in every unit that the inputs feed. Row
0 is for no level. Each row also holds an equal share of what the columns add at their low values.
"""

import numpy as np
from numba import uint64

from ppl_mlp.backends.fused.plan import Plan, Scratch
from ppl_mlp.backends.native.arrays import Floats
from ppl_mlp.backends.native.jit import inline, kernel
from ppl_mlp.backends.native.simd import LANES, TILE, add_register


@inline
def _parts(plan: Plan, scratch: Scratch) -> tuple[int, Floats, Floats, Floats]:
    """Return the length of a row, the table, its gradient, and room for a tile of rows."""
    width = (len(plan.fed) + LANES - 1) // LANES * LANES
    size, table = width * (len(plan.levels) + 1), scratch.table
    return width, table[:size], table[size : 2 * size], table[2 * size :]


@kernel
def fill_table(plan: Plan, scratch: Scratch) -> None:
    width, table, gradients, _ = _parts(plan, scratch)
    for i in range(len(gradients)):
        gradients[i] = 0.0
    for u in range(len(plan.fed)):
        weights, base = scratch.weights[plan.fed[u].offset :], 0.0
        for k in range(len(plan.levels)):
            level = plan.levels[k]
            base += level.low * weights[level.input]
        table[u] = base = base / len(plan.gathered)
        for k in range(len(plan.levels)):
            level = plan.levels[k]
            table[(k + 1) * width + u] = base + level.height * weights[level.input]


@kernel
def gather(plan: Plan, scratch: Scratch, tile: int) -> None:
    (width, table, _, rows), stack = _parts(plan, scratch), scratch.stack
    for i in range(TILE * width):
        rows[i] = 0.0
    for place in plan.gathered:
        indices = stack[tile + place * TILE :]
        for part in range(0, width, LANES):
            for lane in range(TILE):
                add_register(rows, lane * width + part, table, int(indices[lane]) * width + part)
    for u in range(len(plan.fed)):
        unit = stack[tile + plan.fed[u].unit * TILE :]
        for lane in range(TILE):
            unit[lane] = rows[uint64(lane * width + u)]


@kernel
def scatter(plan: Plan, scratch: Scratch, tile: int) -> None:
    (width, _, gradients, rows), stack = _parts(plan, scratch), scratch.stack
    for u in range(len(plan.fed)):
        delta = stack[tile + (plan.fed[u].unit + plan.deltas) * TILE :]
        for lane in range(TILE):
            rows[uint64(lane * width + u)] = delta[lane]
    for place in plan.gathered:
        indices = stack[tile + place * TILE :]
        for part in range(0, width, LANES):
            for lane in range(TILE):
                level = int(indices[lane])
                add_register(gradients, level * width + part, rows, lane * width + part)


@kernel
def add_table_gradients(plan: Plan, scratch: Scratch) -> None:
    width, _, by_level, _ = _parts(plan, scratch)
    for u in range(len(plan.fed)):
        gradients, whole = scratch.gradients[plan.fed[u].offset :], np.float32(0)
        for k in range(len(plan.levels) + 1):
            whole += by_level[k * width + u]
        whole /= len(plan.gathered)
        for k in range(len(plan.levels)):
            level = plan.levels[k]
            own = by_level[(k + 1) * width + u]
            gradients[level.input] += level.height * own + level.low * whole
