"""Instructions as plain loops: on shared scalars, and on rows in double precision."""

from typing import Any

import numpy as np
from numba import uint64

from ppl_mlp.backends.compiled.operations import Op, scalar
from ppl_mlp.backends.native.arrays import Doubles, Reals, Record, Table
from ppl_mlp.backends.native.jit import inline, kernel, vectorised
from ppl_mlp.backends.native.simd import TILE

_Three = tuple[int, int, int]
_LONG = 16
"""Runs of arithmetic from this length on are worth a vectorised loop."""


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


@inline
def run(memory: Reals, each: Record, out: int, starts: _Three, steps: _Three, count: int) -> None:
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
def over_lanes(memory: Reals, each: Record, start: int, lanes: int) -> None:
    """Run an instruction on the slots that begin at `start`, each of `lanes` numbers."""
    step: Any = np.int64(1)
    for i in range(each.count):
        a, b, c = each.a + i * each.a_step, each.b + i * each.b_step, each.c + i * each.c_step
        starts = (start + a * lanes, start + b * lanes, start + c * lanes)
        run(memory, each, start + (each.out + i) * lanes, starts, (step, step, step), lanes)


@kernel
def elementwise(stack: Doubles, stride: int, each: Record) -> None:
    for tile in range(0, len(stack), stride):
        over_lanes(stack, each, tile, TILE)


@vectorised
def linear(stack: Doubles, stride: int, layer: Table, products: Table, weights: Doubles) -> None:
    for tile in range(0, len(stack), stride):
        for unit in range(layer[0].units):
            out = stack[tile + (layer[0].first + unit) * TILE :]
            for lane in range(TILE):
                out[lane] = 0.0
            for product in products[layer[0].incoming : layer[0].outgoing]:
                first = product.offset + unit * product.per_unit
                for k in range(product.terms):
                    weight = weights[first + k * product.per_term]
                    source = stack[tile + (product.source + k) * TILE :]
                    for lane in range(TILE):
                        out[lane] += weight * source[lane]


@vectorised
def sum_slots(stack: Reals, stride: int, each: Record, scalars: Doubles) -> None:
    for i in range(each.count):
        found = 0.0
        for tile in range(0, len(stack), stride):
            slot = stack[tile + (each.a + i * each.a_step) * TILE :]
            for lane in range(TILE):
                found += slot[lane]
        scalars[each.out + i] += found


@vectorised
def outer(stack: Doubles, stride: int, each: Record, scalars: Doubles) -> None:
    for i in range(each.count):
        for j in range(each.c):
            found = 0.0
            for tile in range(0, len(stack), stride):
                a, b = stack[tile + (each.a + i) * TILE :], stack[tile + (each.b + j) * TILE :]
                for lane in range(TILE):
                    found += a[lane] * b[lane]
            scalars[each.out + i * each.a_step + j] += found


@inline
def fill_slot(stack: Doubles, at: int, value: float) -> None:
    for lane in range(at, at + TILE):
        stack[uint64(lane)] = value


@inline
def copy_slot(stack: Doubles, at: int, data: Doubles, source: int) -> None:
    for lane in range(TILE):
        stack[uint64(at + lane)] = data[uint64(source + lane)]


@inline
def mask_slot(stack: Doubles, at: int, weight: int) -> None:
    for lane in range(TILE):
        if stack[weight + lane] == 0:
            stack[at + lane] = 0.0
