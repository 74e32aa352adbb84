"""Sigmoid and softplus, each as a pass of its own over a layer.

`backprop` applies tanh and ReLU while the sums are still in registers. Doing that for every
activation would copy each of them into every unrolled loop.
"""

from typing import Any

from ppl_mlp.fused.elementary import exp, sigmoid, softplus
from ppl_mlp.fused.jit import kernel
from ppl_mlp.fused.plan import SIGMOID, Floats
from ppl_mlp.fused.simd import TILE, load, store


@kernel
def activate(stack: Floats, tile: int, layer: Any) -> None:
    for unit in range(layer.first, layer.first + layer.units):
        x = load(stack, tile + unit * TILE)
        store(stack, tile + unit * TILE, sigmoid(x) if layer.activation == SIGMOID else softplus(x))


@kernel
def apply_slopes(stack: Floats, tile: int, layer: Any, deltas: int) -> None:
    """Multiply each delta by the activation's slope, which follows from its value."""
    for unit in range(layer.first, layer.first + layer.units):
        value, at = load(stack, tile + unit * TILE), tile + (unit + deltas) * TILE
        slope = value * (1.0 - value) if layer.activation == SIGMOID else 1.0 - exp(0.0 - value)
        store(stack, at, load(stack, at) * slope)
