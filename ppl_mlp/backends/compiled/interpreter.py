"""Running a tape. It is compiled once for each precision, whatever the model."""

from typing import Any

import numpy as np
from numba import uint64

from ppl_mlp.backends.compiled import double, single
from ppl_mlp.backends.compiled.operations import Op
from ppl_mlp.backends.compiled.tape import Tape
from ppl_mlp.backends.native.arrays import Doubles, Reals, Table
from ppl_mlp.backends.native.calls import as_array
from ppl_mlp.backends.native.jit import by_precision, entry, kernel
from ppl_mlp.backends.native.simd import TILE

_elementwise = by_precision(single.elementwise, double.elementwise)
_linear = by_precision(single.linear, double.linear)
_sum = by_precision(single.sum_slots, double.sum_slots)
_fill = by_precision(single.fill_slot, double.fill_slot)
_copy = by_precision(single.copy_slot, double.copy_slot)
_mask = by_precision(single.mask_slot, double.mask_slot)
_outer = by_precision(single.outer, double.outer)


def log_density(
    context: Any, data: Any, tiles: int, at: Any, gradient: Any, prior_weight: float, weight: float
) -> float:
    """Compute ``prior_weight * log prior + weight * log likelihood``, as `native.calls` says."""
    tape, (scalars, weights, stack) = context[0]
    dim, size = len(tape.results) - 1, tape.columns * TILE
    rows = as_array(data, tiles * size)
    for i in range(dim):
        scalars[i] = at[i]
    scalars[dim], scalars[dim + 1] = prior_weight, weight
    for i in range(tape.first_sum, tape.end_sum):
        scalars[i] = 0.0
    _run_scalars(tape.before, scalars)
    _share(tape, scalars, weights, stack, min(tiles, tape.tiles))
    for start in range(0, tiles, tape.tiles):
        count = min(tape.tiles, tiles - start)
        block = stack[: count * tape.stride]
        for tile in range(count):
            for i in range(0, size, TILE):
                _copy(block, tile * tape.stride + i, rows, (start + tile) * size + i)
        _run_rows(tape, weights, block)
        if start + count == tiles:
            _mask_padding(tape, block[(count - 1) * tape.stride :])
        _add_sums(tape, scalars, block)
    _run_scalars(tape.after, scalars)
    for i in range(dim):
        gradient[i] = scalars[uint64(tape.results[i])]
    return scalars[tape.results[dim]]


@entry
def prepare(instructions: Table, table: Doubles, rows: int) -> None:
    """Compute what depends on the data alone. `table` has a line of `rows` for each scalar."""
    for each in instructions:
        double.over_lanes(table, each, 0, rows)


@kernel
def _run_scalars(instructions: Table, scalars: Doubles) -> None:
    for each in instructions:
        steps = (each.a_step, each.b_step, each.c_step)
        double.run(scalars, each, each.out, (each.a, each.b, each.c), steps, each.count)


@kernel
def _share(tape: Tape, scalars: Doubles, weights: Reals, stack: Reals, tiles: int) -> None:
    for each in tape.weights:
        for i in range(each.count):
            weights[uint64(each.out + i)] = scalars[uint64(each.a + i * each.a_step)]
    for each in tape.broadcasts:
        for i in range(each.count):
            for tile in range(0, tiles * tape.stride, tape.stride):
                _fill(stack, tile + (each.out + i) * TILE, scalars[each.a + i * each.a_step])


@kernel
def _run_rows(tape: Tape, weights: Reals, stack: Reals) -> None:
    """Run the rows' instructions on a block.

    LINEAR runs the layer numbered `a`. GATHER indexes the `count` weights at `b` by slot `a`.
    """
    for each in tape.rows:
        if each.op == Op.LINEAR:
            _linear(stack, tape.stride, tape.layers[each.a : each.a + 1], tape.products, weights)
        elif each.op == Op.GATHER:
            table = weights[each.b : each.b + each.count]
            for tile in range(0, len(stack), tape.stride):
                out, index = stack[tile + each.out * TILE :], stack[tile + each.a * TILE :]
                for lane in range(TILE):
                    known = 0 <= index[lane] < len(table)
                    out[lane] = table[uint64(index[lane])] if known else np.nan
        else:
            _elementwise(stack, tape.stride, each)


@kernel
def _mask_padding(tape: Tape, tile: Reals) -> None:
    for each in tape.masks:
        for slot in range(each.out, each.out + each.count):
            _mask(tile, slot * TILE, (tape.columns - 1) * TILE)


@kernel
def _add_sums(tape: Tape, scalars: Doubles, stack: Reals) -> None:
    """Add a block to the sums. SCATTER adds slot `b` to the sum that slot `a` selects."""
    for each in tape.sums:
        if each.op == Op.SUM:
            _sum(stack, tape.stride, each, scalars)
        elif each.op == Op.OUTER:
            _outer(stack, tape.stride, each, scalars)
        else:
            sums = scalars[each.out : each.out + each.count]
            for tile in range(0, len(stack), tape.stride):
                index, terms = stack[tile + each.a * TILE :], stack[tile + each.b * TILE :]
                for lane in range(TILE):
                    if 0 <= index[lane] < len(sums):
                        sums[uint64(index[lane])] += terms[lane]
