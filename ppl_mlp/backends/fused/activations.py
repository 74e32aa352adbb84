"""Activations of a layer in the stack.

`backprop` applies tanh and ReLU while the pre-activations are still in registers. Doing that for
every activation would copy each of them into every unrolled loop, so the others take a pass of
their own, which also leaves each unit's derivative in the place of its delta.
"""

from ppl_mlp.backends.fused.plan import RELU, TANH
from ppl_mlp.backends.native.arrays import Floats, Record
from ppl_mlp.backends.native.elementary import exp, normal_cdf, normal_density, sigmoid, softplus
from ppl_mlp.backends.native.jit import inline, kernel
from ppl_mlp.backends.native.simd import TILE, Tile, load, store
from ppl_mlp.backends.native.table import KernelTable

IN_REGISTERS = {"tanh": TANH, "relu": RELU}
ACTIVATIONS = KernelTable("activation")
"""Each function takes a tile of pre-activations, and returns the values and the derivatives."""


@ACTIVATIONS.fuses("sigmoid")
@inline
def _sigmoid(x: Tile) -> tuple[Tile, Tile]:
    value = sigmoid(x)
    return value, value * (1.0 - value)


@ACTIVATIONS.fuses("softplus")
@inline
def _softplus(x: Tile) -> tuple[Tile, Tile]:
    value = softplus(x)
    return value, 1.0 - exp(0.0 - value)


@ACTIVATIONS.fuses("silu")
@inline
def _silu(x: Tile) -> tuple[Tile, Tile]:
    gate = sigmoid(x)
    return x * gate, gate * (1.0 + x * (1.0 - gate))


@ACTIVATIONS.fuses("gelu")
@inline
def _gelu(x: Tile) -> tuple[Tile, Tile]:
    gate = normal_cdf(x)
    return x * gate, gate + x * normal_density(x)


_apply = ACTIVATIONS.switch()


@kernel
def activate(stack: Floats, tile: int, layer: Record, deltas: int) -> None:
    for unit in range(layer.first, layer.first + layer.units):
        value, derivative = _apply(layer.function, load(stack, tile + unit * TILE))
        store(stack, tile + unit * TILE, value)
        store(stack, tile + (unit + deltas) * TILE, derivative)
