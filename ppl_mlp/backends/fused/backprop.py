"""The network's matrix products, tiled over registers. `plan` describes the stack.

`tile` is where one tile of rows begins in the stack. The forward and backward passes finish a
tile while it is in the first-level cache; weight gradients then sum over a block of tiles.
"""

from numba import uint64

from ppl_mlp.backends.fused.activations import activate
from ppl_mlp.backends.fused.plan import OWN_PASS, RELU, TANH, Plan
from ppl_mlp.backends.native import simd
from ppl_mlp.backends.native.arrays import Floats, Reals, Record, Table
from ppl_mlp.backends.native.elementary import maximum, tanh, tanh_slope
from ppl_mlp.backends.native.jit import inline, kernel
from ppl_mlp.backends.native.simd import TILE, Tile, fill, fill_from, load, load_parts, store

Units = tuple[int, int, int]
"""Consecutive units: the first, their number, and the step between their gradients."""


@inline
def _finish(stack: Reals, at: int, value: Tile, activation: int, deltas: int) -> None:
    """Store a unit's activation if `deltas` is 0, and else its delta, `deltas` units later."""
    if deltas == 0:
        if activation == TANH:
            value = tanh(value)
        elif activation == RELU:
            value = maximum(value, fill(0.0))
    elif activation == OWN_PASS:
        value *= load(stack, at + deltas * TILE)
    elif activation == TANH:
        value *= tanh_slope(load(stack, at))
    else:
        value = simd.if_less(0.0, load(stack, at), value, 0.0)
    store(stack, at + deltas * TILE, value)


@inline
def _weighted_sum(stack: Reals, tile: int, weights: Reals, product: Record, unit: int) -> Tile:
    """Return a product for one unit. Four partial sums hide the latency of each addition."""
    at, step = product.offset + unit * product.per_unit, product.per_term
    source, a = tile + product.source * TILE, fill(0.0)
    b = c = d = a
    for _ in range(product.terms >> 2):
        simd.keep_rolled()
        a += load(stack, source) * fill_from(weights, at)
        b += load(stack, source + TILE) * fill_from(weights, at + step)
        c += load(stack, source + 2 * TILE) * fill_from(weights, at + 2 * step)
        d += load(stack, source + 3 * TILE) * fill_from(weights, at + 3 * step)
        at, source = at + 4 * step, source + 4 * TILE
    for k in range(product.terms & 3):
        a += load(stack, source + k * TILE) * fill_from(weights, at + k * step)
    return (a + b) + (c + d)


@inline
def _sweep(
    stack: Reals, tile: int, weights: Reals, layer: Record, products: Table, deltas: int
) -> None:
    """Sum `products` into every unit of a layer, four units at a time."""
    units, activation = layer.units, layer.activation
    first, seeded = tile + layer.first * TILE, layer.seeded and deltas == 0
    for unit in range(0, units - 3, 4):
        a = b = c = d = fill(0.0)
        if seeded:
            a, b = load(stack, first + unit * TILE), load(stack, first + (unit + 1) * TILE)
            c, d = load(stack, first + (unit + 2) * TILE), load(stack, first + (unit + 3) * TILE)
        for p in range(len(products)):
            product = products[p]
            step = product.per_unit
            at, source = product.offset + unit * step, tile + product.source * TILE
            for _ in range(product.terms):
                simd.keep_rolled()
                x = load(stack, source)
                a += x * fill_from(weights, at)
                b += x * fill_from(weights, at + step)
                c += x * fill_from(weights, at + 2 * step)
                d += x * fill_from(weights, at + 3 * step)
                at += product.per_term
                source += TILE
        _finish(stack, first + unit * TILE, a, activation, deltas)
        _finish(stack, first + (unit + 1) * TILE, b, activation, deltas)
        _finish(stack, first + (unit + 2) * TILE, c, activation, deltas)
        _finish(stack, first + (unit + 3) * TILE, d, activation, deltas)
    for unit in range(units - units % 4, units):
        a = load(stack, first + unit * TILE) if seeded else fill(0.0)
        for p in range(len(products)):
            a += _weighted_sum(stack, tile, weights, products[p], unit)
        _finish(stack, first + unit * TILE, a, activation, deltas)


@kernel
def forward(
    layers: Table, products: Table, stack: Reals, tile: int, weights: Reals, deltas: int
) -> None:
    for index in range(len(layers)):
        layer = layers[index]
        _sweep(stack, tile, weights, layer, products[layer.incoming : layer.outgoing], 0)
        if layer.activation == OWN_PASS:
            activate(stack, tile, layer, deltas)


@kernel
def backward(
    layers: Table, products: Table, stack: Reals, tile: int, weights: Reals, deltas: int
) -> None:
    """Compute the hidden layers' deltas from the heads'."""
    for index in range(len(layers) - 1, -1, -1):
        layer = layers[index]
        if layer.end > layer.outgoing and deltas > 0:
            _sweep(stack, tile, weights, layer, products[layer.outgoing : layer.end], deltas)


@inline
def _add_sums(gradients: Reals, at: int, step: int, count: int, products: Tile) -> None:
    sums = simd.part_sums(products)
    for part in range(simd.PARTS):
        if part < count:
            gradients[uint64(at + part * step)] += sums[part]


@kernel
def inner_products(
    stack: Reals, tiles: int, stride: int, gradients: Reals, offset: int, left: Units, right: Units
) -> None:
    """Add the inner product of each unit of `left` with each of `right` to `gradients`.

    The longer run goes `PARTS` units at a time, one to a register; a read past its end is dropped.
    """
    few, many = (right, left) if left[1] > right[1] else (left, right)
    first, units, step = few
    for j in range(0, many[1], simd.PARTS):
        across, count = (many[0] + j) * TILE, many[1] - j
        for i in range(0, units - 3, 4):
            a = b = c = d = fill(0.0)
            for t in range(tiles):
                simd.keep_rolled()
                for part in range(simd.PARTS):
                    lane = t * stride + part * simd.LANES
                    x = load_parts(stack, lane + across, TILE)
                    unit = lane + (first + i) * TILE
                    a += x * load_parts(stack, unit, 0)
                    b += x * load_parts(stack, unit + TILE, 0)
                    c += x * load_parts(stack, unit + 2 * TILE, 0)
                    d += x * load_parts(stack, unit + 3 * TILE, 0)
            at = offset + i * step + j * many[2]
            _add_sums(gradients, at, many[2], count, a)
            _add_sums(gradients, at + step, many[2], count, b)
            _add_sums(gradients, at + 2 * step, many[2], count, c)
            _add_sums(gradients, at + 3 * step, many[2], count, d)
    for i in range(units - units % 4, units):
        _with_one_unit(stack, tiles, stride, gradients, offset + i * step, first + i, many)


@inline
def _with_one_unit(
    stack: Reals, tiles: int, stride: int, gradients: Reals, offset: int, one: int, many: Units
) -> None:
    """Do as `inner_products` does for `one` unit, such as a bias, with four of `many` at a time."""
    first, units, step = many
    for j in range(0, units, 4):
        last = units - 1 - j  # A unit beyond the last reads that one again, and is dropped.
        second, third, fourth = min(1, last) * TILE, min(2, last) * TILE, min(3, last) * TILE
        a = b = c = d = fill(0.0)
        for t in range(tiles):
            simd.keep_rolled()
            x, unit = load(stack, t * stride + one * TILE), t * stride + (first + j) * TILE
            a += x * load(stack, unit)
            b += x * load(stack, unit + second)
            c += x * load(stack, unit + third)
            d += x * load(stack, unit + fourth)
        sums = simd.total(a), simd.total(b), simd.total(c), simd.total(d)
        for k in range(min(4, last + 1)):
            gradients[uint64(offset + (j + k) * step)] += sums[k]


@inline
def add_weight_gradients(plan: Plan, stack: Reals, tiles: int, gradients: Floats) -> None:
    for panel in plan.panels:
        inputs = (panel.source, panel.columns, 1)
        deltas = (panel.delta, panel.units, panel.per_unit)
        inner_products(stack, tiles, plan.stride, gradients, panel.offset, inputs, deltas)
