"""Running a tape. It is compiled once for each precision, whatever the model."""

from typing import Any

import numpy as np
from numba import uint64

from ppl_mlp.backends.compiled import elementwise
from ppl_mlp.backends.compiled.operations import Op
from ppl_mlp.backends.compiled.tape import Memory, Tape
from ppl_mlp.backends.fused.backprop import forward, inner_products
from ppl_mlp.backends.native.arrays import Doubles, Reals, Record, Table
from ppl_mlp.backends.native.calls import as_array
from ppl_mlp.backends.native.jit import entry, kernel
from ppl_mlp.backends.native.simd import TILE, fill, if_equal, load, store, total, widened


def log_density(
    context: Any, data: Any, tiles: int, at: Any, gradient: Any, prior_weight: float, weight: float
) -> float:
    """Compute ``prior_weight * log prior + weight * log likelihood``, as `native.calls` says."""
    tape, memory = context[0]
    dim, size = len(tape.results) - 1, tape.columns * TILE
    rows, (scalars, _, stack) = as_array(data, tiles * size), memory
    begin(tape, memory, as_array(at, dim), prior_weight, weight, tiles)
    for start in range(0, tiles, tape.tiles):
        count = min(tape.tiles, tiles - start)
        for tile in range(count):
            for i in range(0, size, TILE):
                store(stack, tile * tape.stride + i, load(rows, (start + tile) * size + i))
        run_block(tape, memory, count)
    run_scalars(tape.after, scalars)
    for i in range(dim):
        gradient[i] = scalars[uint64(tape.results[i])]
    return scalars[tape.results[dim]]


@entry
def prepare(instructions: Table, table: Doubles, rows: int) -> None:
    """Compute what depends on the data alone. `table` has a line of `rows` for each scalar."""
    for each in instructions:
        elementwise.over_lanes(table, each, 0, rows)


@kernel
def run_scalars(instructions: Table, scalars: Doubles) -> None:
    for each in instructions:
        steps = (each.a_step, each.b_step, each.c_step)
        elementwise.loop(scalars, each, each.out, (each.a, each.b, each.c), steps, each.count)


@kernel
def begin(
    tape: Tape, memory: Memory, position: Reals, prior_weight: float, weight: float, tiles: int
) -> None:
    """Compute the shared scalars, and copy them to where so many `tiles` of rows read them."""
    (scalars, weights, stack), dim = memory, len(position)
    for i in range(dim):
        scalars[i] = position[i]
    scalars[dim], scalars[dim + 1] = prior_weight, weight
    for i in range(tape.first_sum, tape.end_sum):
        scalars[i] = 0.0
    run_scalars(tape.before, scalars)
    for each in tape.weights:
        for i in range(each.count):
            weights[uint64(each.out + i)] = scalars[uint64(each.a + i * each.a_step)]
    for each in tape.broadcasts:
        for i in range(each.count):
            for tile in range(0, min(tiles, tape.tiles) * tape.stride, tape.stride):
                store(stack, tile + (each.out + i) * TILE, scalars[each.a + i * each.a_step])


@kernel
def run_block(tape: Tape, memory: Memory, tiles: int) -> None:
    """Run the first `tiles` of the stack, and add them to the sums. The last may be padded."""
    scalars, weights, stack = memory
    block, last = stack[: tiles * tape.stride], (tiles - 1) * tape.stride
    _run_rows(tape, weights, block)
    present = load(stack, last + (tape.columns - 1) * TILE)
    for each in tape.masks:
        for at in range(last + each.out * TILE, last + (each.out + each.count) * TILE, TILE):
            store(stack, at, if_equal(present, 0.0, 0.0, load(stack, at)))
    _add_sums(tape, scalars, block)


@kernel
def _run_rows(tape: Tape, weights: Reals, stack: Reals) -> None:
    """Run the rows' instructions on a block.

    LINEAR runs the layer numbered `a`. GATHER indexes the `count` weights at `b` by slot `a`.
    """
    for each in tape.rows:
        if each.op == Op.LINEAR:
            for tile in range(0, len(stack), tape.stride):
                forward(tape.layers[each.a : each.a + 1], tape.products, stack, tile, weights, 0)
        elif each.op == Op.GATHER:
            table = weights[each.b : each.b + each.count]
            for tile in range(0, len(stack), tape.stride):
                out, index = stack[tile + each.out * TILE :], stack[tile + each.a * TILE :]
                for lane in range(TILE):
                    known = 0 <= index[lane] < len(table)
                    out[lane] = table[uint64(index[lane])] if known else np.nan
        else:
            elementwise.on_rows(stack, tape.stride, each)


@kernel
def _add_sums(tape: Tape, scalars: Doubles, stack: Reals) -> None:
    """Add a block to the sums.

    OUTER sums the outer product of the `count` slots at `a` and the `c` slots at `b`. SCATTER adds
    slot `b` to the sum that slot `a` selects.
    """
    for each in tape.sums:
        if each.op == Op.SUM:
            _sum(stack, tape.stride, each, scalars)
        elif each.op == Op.OUTER:
            left, right = (each.a, each.count, each.a_step), (each.b, each.c, 1)
            tiles = len(stack) // tape.stride
            inner_products(stack, tiles, tape.stride, scalars, each.out, left, right)
        else:
            sums = scalars[each.out : each.out + each.count]
            for tile in range(0, len(stack), tape.stride):
                index, terms = stack[tile + each.a * TILE :], stack[tile + each.b * TILE :]
                for lane in range(TILE):
                    if 0 <= index[lane] < len(sums):
                        sums[uint64(index[lane])] += terms[lane]


@kernel
def _sum(stack: Reals, stride: int, each: Record, scalars: Doubles) -> None:
    """Sum a gradient's terms in the rows' precision within a block, and the value in double."""
    for i in range(each.count):
        slot, plain, precise = (each.a + i * each.a_step) * TILE, fill(0.0), widened(0.0)
        for tile in range(0, len(stack), stride):
            if each.single:
                plain += load(stack, tile + slot)
            else:
                precise += load(stack, tile + slot)
        scalars[each.out + i] += total(plain + precise)
