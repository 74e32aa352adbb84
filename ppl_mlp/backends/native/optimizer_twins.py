"""The twins of the optimisers' inner loops in `inference`, whose docstrings are their contract."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from ppl_mlp.backends.native import optimizer_loops
from ppl_mlp.backends.native.simd import TILE
from ppl_mlp.inference.noise import Normals
from ppl_mlp.inference.optim.batches import ALL_ROWS, Batches

if TYPE_CHECKING:
    from ppl_mlp.backends.native.target import NativeTarget


def adam_steps(
    target: NativeTarget,
    state: Tensor,
    moving: Tensor,
    rates: Tensor,
    decays: tuple[float, float],
    stream: Batches = ALL_ROWS,
) -> Any:
    if not target.compiles(stream):
        return NotImplemented
    state, values = state.clone(), rates.new_empty(len(state), len(rates))
    own = (state, state.new_empty(len(state), target.dim), values)
    shared = (moving, rates, decays)
    target.each_chain_on(stream, len(rates), optimizer_loops.adam_steps, own, shared)
    target.gradient_evaluations += values.numel()
    return state, values


def elbo_steps(
    target: NativeTarget,
    state: Tensor,
    noise: Normals,
    rates: Tensor,
    kl_weights: Tensor,
    decays: tuple[float, float],
    stream: Batches = ALL_ROWS,
) -> Any:
    if not target.compiles(stream, noise):
        return NotImplemented
    state, values = state.clone(), rates.new_empty(1, len(rates))
    own = (state, state.new_zeros(1, 7, 2 * target.dim + TILE), values)
    shared = (noise.seeds, rates, kl_weights, decays)
    target.each_chain_on(stream, len(rates), optimizer_loops.elbo_steps, own, shared)
    target.gradient_evaluations += noise.seeds.numel()
    return state, values[0]


IN_ANY_PRECISION: list[Any] = [adam_steps]
IN_SINGLE_PRECISION: list[Any] = [elbo_steps]
"""These make their random numbers in tiles."""
