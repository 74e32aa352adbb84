"""Instructions on rows in single precision, through the fused kernel's tiles and products."""

from ppl_mlp.backends.compiled import double
from ppl_mlp.backends.compiled.operations import Op, tiled
from ppl_mlp.backends.fused.backprop import forward, inner_products
from ppl_mlp.backends.native.arrays import Doubles, Floats, Record, Table
from ppl_mlp.backends.native.jit import inline, kernel
from ppl_mlp.backends.native.simd import TILE, fill, if_equal, load, store, total


@inline
def _run(op: int, stack: Floats, stride: int, each: Record) -> None:
    out, count, a, b, c = each.out * TILE, each.count, each.a * TILE, each.b * TILE, each.c * TILE
    a_step, b_step, c_step = each.a_step * TILE, each.b_step * TILE, each.c_step * TILE
    for tile in range(0, len(stack), stride):
        for i in range(count):
            first, second = load(stack, tile + a + i * a_step), load(stack, tile + b + i * b_step)
            third = load(stack, tile + c + i * c_step)
            store(stack, tile + out + i * TILE, tiled(op, first, second, third))


@kernel
def elementwise(stack: Floats, stride: int, each: Record) -> None:
    """The cheapest operations get loops of their own, with no choice inside."""
    if each.op == Op.MUL:
        _run(Op.MUL.value, stack, stride, each)
    elif each.op == Op.ADD:
        _run(Op.ADD.value, stack, stride, each)
    elif each.op == Op.FMA:
        _run(Op.FMA.value, stack, stride, each)
    elif each.op < Op.POW.value:
        _run(each.op, stack, stride, each)
    else:
        for tile in range(0, len(stack), stride):
            double.over_lanes(stack, each, tile, TILE)


@kernel
def linear(stack: Floats, stride: int, layer: Table, products: Table, weights: Floats) -> None:
    for tile in range(0, len(stack), stride):
        forward(layer, products, stack, tile, weights, 0)


@kernel
def sum_slots(stack: Floats, stride: int, each: Record, scalars: Doubles) -> None:
    """Sum a gradient's terms in single precision within a block, and the log density in double."""
    if not each.single:
        double.sum_slots(stack, stride, each, scalars)
        return
    for i in range(each.count):
        sums = fill(0.0)
        for tile in range(0, len(stack), stride):
            sums += load(stack, tile + (each.a + i * each.a_step) * TILE)
        scalars[each.out + i] += total(sums)


@kernel
def outer(stack: Floats, stride: int, each: Record, scalars: Doubles) -> None:
    """Sum over rows the outer product of the `count` slots at `a` and the `c` slots at `b`."""
    few, many = (each.a, each.count, each.a_step), (each.b, each.c, 1)
    if each.count > each.c:
        few, many = many, few
    inner_products(stack, len(stack) // stride, stride, scalars, each.out, few, many)


@inline
def fill_slot(stack: Floats, at: int, value: float) -> None:
    store(stack, at, fill(value))


@inline
def copy_slot(stack: Floats, at: int, data: Floats, source: int) -> None:
    store(stack, at, load(data, source))


@inline
def mask_slot(stack: Floats, at: int, weight: int) -> None:
    store(stack, at, if_equal(load(stack, weight), 0.0, 0.0, load(stack, at)))
