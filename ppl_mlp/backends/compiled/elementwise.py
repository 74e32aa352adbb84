"""Running one elementwise instruction: on tiles where it can, and else as a plain loop."""

from typing import Any

import numpy as np
from numba import uint64

from ppl_mlp.backends.compiled import unbounded
from ppl_mlp.backends.compiled.operations import Op, scalar, tiled
from ppl_mlp.backends.native.arrays import Reals, Record
from ppl_mlp.backends.native.jit import inline, kernel
from ppl_mlp.backends.native.simd import TILE, fill, if_less, load, store, total, widened

_Three = tuple[int, int, int]
_LONG = 16
"""Runs of arithmetic from this length on are worth a vectorised loop."""


@kernel
def on_rows(stack: Reals, stride: int, each: Record) -> None:
    """The cheapest operations get loops of their own, with no choice inside."""
    is_single = stack.itemsize == 4 or each.single != 0
    if each.op == Op.MUL:
        _on_tiles(Op.MUL.value, stack, stride, each)
    elif each.op == Op.ADD:
        _on_tiles(Op.ADD.value, stack, stride, each)
    elif each.op == Op.SUB:
        _on_tiles(Op.SUB.value, stack, stride, each)
    elif each.op == Op.FMA:
        _on_tiles(Op.FMA.value, stack, stride, each)
    elif each.op == Op.WHERE:
        _on_tiles(Op.WHERE.value, stack, stride, each)
    elif each.op == Op.DIV:
        _on_tiles(Op.DIV.value, stack, stride, each)
    elif each.op == Op.MAXIMUM:
        _on_tiles(Op.MAXIMUM.value, stack, stride, each)
    elif each.op == Op.MINIMUM:
        _on_tiles(Op.MINIMUM.value, stack, stride, each)
    elif each.op == Op.LESS:
        _on_tiles(Op.LESS.value, stack, stride, each)
    elif each.op == Op.LESS_EQUAL:
        _on_tiles(Op.LESS_EQUAL.value, stack, stride, each)
    elif each.op == Op.EQUAL:
        _on_tiles(Op.EQUAL.value, stack, stride, each)
    elif each.op == Op.COPY:
        _on_tiles(Op.COPY.value, stack, stride, each)
    elif each.op == Op.EXP:
        _on_tiles(Op.EXP.value, stack, stride, each)
    elif each.op == Op.LOG:
        _on_tiles(Op.LOG.value, stack, stride, each)
    elif each.op == Op.LOG1P:
        _on_tiles(Op.LOG1P.value, stack, stride, each)
    elif each.op < Op.LGAMMA.value or (is_single and Op.GELU.value <= each.op < Op.POW.value):
        _on_tiles(each.op, stack, stride, each)
    elif each.op >= Op.GELU.value or not _gamma_on_tiles(stack, stride, each):
        for tile in range(0, len(stack), stride):
            over_lanes(stack, each, tile, TILE)


@inline
def _on_tiles(op: int, stack: Reals, stride: int, each: Record) -> None:
    size, rounds = len(stack), each.single != 0
    for i in range(each.count):
        out, a = (each.out + i) * TILE, (each.a + i * each.a_step) * TILE
        b, c = (each.b + i * each.b_step) * TILE, (each.c + i * each.c_step) * TILE
        tile = 0
        while tile < size:  # A `range` with this step would cost a division.
            found = tiled(op, load(stack, tile + a), load(stack, tile + b), load(stack, tile + c))
            store(stack, tile + out, found)
            tile += stride
        if rounds and stack.itemsize == 8:
            for tile in range(0, size, stride):
                store(stack, tile + out, fill(load(stack, tile + out)))


@kernel
def _gamma_on_tiles(stack: Reals, stride: int, each: Record) -> bool:
    """Compute lgamma or digamma, and return whether every number was within their range."""
    outside = fill(0.0)
    for i in range(each.count):
        for tile in range(0, len(stack), stride):
            x = widened(load(stack, tile + (each.a + i * each.a_step) * TILE))
            outside += if_less(1e-300, x, if_less(x, unbounded.GAMMA_LIMIT, 0.0, 1.0), 1.0)
            found = unbounded.lgamma(x) if each.op == Op.LGAMMA else unbounded.digamma(x)
            store(stack, tile + (each.out + i) * TILE, fill(found) if each.single else found)
    return total(outside) == 0


@kernel
def over_lanes(memory: Reals, each: Record, start: int, lanes: int) -> None:
    """Run an instruction on the slots that begin at `start`, each of `lanes` numbers."""
    step: Any = np.int64(1)
    for i in range(each.count):
        a, b, c = each.a + i * each.a_step, each.b + i * each.b_step, each.c + i * each.c_step
        starts = (start + a * lanes, start + b * lanes, start + c * lanes)
        loop(memory, each, start + (each.out + i) * lanes, starts, (step, step, step), lanes)


@inline
def loop(memory: Reals, each: Record, out: int, starts: _Three, steps: _Three, count: int) -> None:
    if count >= _LONG and each.op <= Op.MUL.value and steps[0] == 1 and 0 <= steps[1] <= 1:
        runs = memory[out : out + count], memory[starts[0] :], memory[starts[1] :]
        _arithmetic(each.op, *runs, steps[1] == 0, each.single != 0)
    else:
        op, single = each.op, each.single != 0
        for i in range(count):
            a = np.float64(memory[uint64(starts[0] + i * steps[0])])
            b = np.float64(memory[uint64(starts[1] + i * steps[1])])
            c = np.float64(memory[uint64(starts[2] + i * steps[2])])
            result = scalar(op, a, b, c)
            memory[uint64(out + i)] = np.float64(np.float32(result)) if single else result


@kernel
def _arithmetic(op: int, out: Reals, a: Reals, b: Reals, shared: bool, single: bool) -> None:
    """Add, subtract or multiply contiguous runs. This loop is vectorised."""
    sign, first = -1.0 if op == Op.SUB else 1.0, b[0]
    if shared:
        for i in range(len(out)):
            result = a[i] * first if op == Op.MUL else a[i] + sign * first
            out[i] = np.float64(np.float32(result)) if single else result
    else:
        for i in range(len(out)):
            result = a[i] * b[i] if op == Op.MUL else a[i] + sign * b[i]
            out[i] = np.float64(np.float32(result)) if single else result
