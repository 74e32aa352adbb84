"""The twins of the optimisers' inner loops in `inference`, whose docstrings are their contract."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from ppl_mlp.backends.native import optimizer_loops
from ppl_mlp.backends.native.simd import TILE
from ppl_mlp.inference.noise import Masks, Normals
from ppl_mlp.inference.optim.batches import ALL_ROWS, Batches
from ppl_mlp.inference.optim.lbfgs import MEMORY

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
    shared, samples = (noise.seeds, rates, kl_weights, decays), noise.seeds.shape[1]
    target.each_chain_on(stream, len(rates), optimizer_loops.elbo_steps, own, shared, samples)
    return state, values[0]


def dropout_steps(
    target: NativeTarget,
    state: Tensor,
    masks: Masks,
    moving: Tensor,
    rates: Tensor,
    decays: tuple[float, float],
    stream: Batches,
) -> Any:
    if not target.compiles(stream):
        return NotImplemented
    state, values = state.clone(), rates.new_empty(1, len(rates))
    own = (state, state.new_zeros(1, 5, max(target.dim, len(masks.rates) + TILE)), values)
    shared = (masks.seeds, masks.sources, masks.rates, masks.gaussian, moving, rates, decays)
    target.each_chain_on(stream, len(rates), optimizer_loops.dropout_steps, own, shared)
    target.work.add(len(rates), 0)  # Each step also takes the prior's gradient alone.
    return state, values[0]


def ivon_steps(
    target: NativeTarget,
    state: Tensor,
    noise: Normals,
    schedule: Tensor,
    widest: Tensor,
    weight: float,
    stream: Batches,
) -> Any:
    if not target.compiles(stream, noise):
        return NotImplemented
    state, values = state.clone(), schedule.new_empty(1, len(schedule))
    own = (state, state.new_zeros(1, 3, target.dim + TILE), values)
    shared = (noise.seeds, schedule, widest[0], float(weight))
    target.each_chain_on(stream, len(schedule), optimizer_loops.ivon_steps, own, shared)
    return state, values[0]


def sgd_steps(
    target: NativeTarget, position: Tensor, rates: Tensor, count: int, gap: int, stream: Batches
) -> Any:
    if not target.compiles(stream):
        return NotImplemented
    iterates = position.new_empty(1, count, target.dim)
    own = (position[None].clone(), position.new_empty(1, target.dim), iterates)
    target.each_chain_on(stream, count * gap, optimizer_loops.sgd_steps, own, (rates, gap))
    return iterates[0]


def lbfgs_steps(target: NativeTarget, positions: Tensor, moving: Tensor, steps: int) -> Any:
    if not target.compiles(ALL_ROWS):
        return NotImplemented
    positions, (chains, dim) = positions.clone(), positions.shape
    work, pairs = positions.new_empty(chains, 4, dim), positions.new_empty(chains, MEMORY, 2, dim)
    numbers = positions.new_zeros(chains, 3, MEMORY).double()
    own = (positions, work, pairs, numbers)
    target.each_chain(optimizer_loops.lbfgs_steps, own, (moving, steps), steps)
    target.work.add(int(numbers[:, 2, 0].sum()), target.rows)
    return positions


IN_ANY_PRECISION: list[Any] = [adam_steps, sgd_steps, lbfgs_steps]
IN_SINGLE_PRECISION: list[Any] = [elbo_steps, dropout_steps, ivon_steps]
"""These make their random numbers in tiles."""
