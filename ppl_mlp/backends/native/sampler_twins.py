"""The twins of the samplers' inner loops in `inference`, whose docstrings are their contract."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ppl_mlp.backends.native import sampler_loops
from ppl_mlp.backends.native.simd import TILE
from ppl_mlp.density import State
from ppl_mlp.inference.hmc import HMCInfo
from ppl_mlp.inference.mcmc.nuts_tree import NUTSInfo
from ppl_mlp.inference.mcmc.sghmc_cycle import Damping
from ppl_mlp.inference.mcmc.transitions import Block
from ppl_mlp.inference.noise import Normals
from ppl_mlp.inference.optim.batches import Batches

if TYPE_CHECKING:
    from ppl_mlp.backends.native.target import NativeTarget


def _point(state: State, momentum: Tensor) -> tuple[Tensor, Tensor]:
    point = torch.stack([state.position, state.gradient, momentum], dim=1)
    return point, state.log_density[:, None].clone()


def _state(point: Tensor, value: Tensor) -> State:
    return State(point[:, 0].clone(), value[:, 0], point[:, 1])


def leapfrog(
    target: NativeTarget, state: State, momentum: Tensor, stride: Tensor, steps: int
) -> tuple[State, Tensor]:
    point, value = _point(state, momentum)
    target.each_chain(sampler_loops.leapfrog, (point, value, stride), (steps,), steps)
    target.work.add(len(point) * steps, target.rows)
    return _state(point, value), point[:, 2]


def _block(state: State, count: int, statistics: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return room for `count` states after `state`, for their records, and for a stride."""
    chains, dim = state.position.shape
    visited = state.position.new_empty(chains, count + 1, 2, dim)
    records = state.log_density.new_empty(chains, count + 1, statistics + 1)
    visited[:, 0, 0], records[:, 0, 0], visited[:, 0, 1] = state
    return visited, records, visited.new_empty(chains, dim)


def _visited(visited: Tensor, records: Tensor) -> State:
    """Return the states after the first. Positions are copied, so that draws hold no gradients."""
    return State(visited[:, 1:, 0].clone(), records[:, 1:, 0], visited[:, 1:, 1])


def hmc_transitions(
    target: NativeTarget,
    state: State,
    block: Block,
    uniforms: Tensor,
    steps: int,
    divergence: float,
) -> tuple[State, HMCInfo]:
    scale, (planned, gains, goal), momenta = block
    chains, count, dim = momenta.shape
    visited, records, stride = _block(state, count, len(HMCInfo._fields))
    own = (visited, records, stride, scale, planned, momenta, uniforms)
    point, shared = visited.new_empty(chains, 3, dim), (gains, goal, steps, divergence)
    target.each_chain(sampler_loops.hmc_transitions, (*own, point), shared, count * steps)
    target.work.add(chains * count * steps, target.rows)
    acceptance, diverged, energy = records[:, 1:, 1:].unbind(2)
    return _visited(visited, records), HMCInfo(acceptance, diverged > 0, energy)


def nuts_transitions(
    target: NativeTarget, state: State, block: Block, uniforms: Tensor, divergence: float
) -> tuple[State, NUTSInfo]:
    scale, (planned, gains, goal), momenta = block
    chains, count, dim = momenta.shape
    visited, records, stride = _block(state, count, len(NUTSInfo._fields))
    ends, stack = visited.new_empty(chains, 2, 3, dim), uniforms.shape[2] + 1
    trees = visited.new_empty(chains, stack, sampler_loops.SUBTREE_VECTORS, dim)
    numbers = records.new_empty(chains, stack, sampler_loops.SUBTREE_NUMBERS)
    own = (visited, records, stride, scale, planned, momenta, uniforms, ends, trees, numbers)
    shared, gradients = (gains, goal, divergence), count * target.tree_size
    target.each_chain(sampler_loops.nuts_transitions, own, shared, gradients)
    acceptance, diverged, energy, steps, depth, unfinished = records[:, 1:, 1:].unbind(2)
    target.work.add(taken := int(steps.sum()), target.rows)
    target.tree_size = taken / steps.numel()
    info = NUTSInfo(acceptance, diverged > 0, energy, steps.long(), depth.long(), unfinished > 0)
    return _visited(visited, records), info


def isokinetic_steps(
    target: NativeTarget,
    state: State,
    velocity: Tensor,
    scale: Tensor,
    step_size: Tensor,
    kicks: Tensor,
    steps: int,
    period: int,
    divergence: float,
) -> tuple[State, Tensor, Tensor]:
    point, value = _point(state, velocity)
    errors = value.new_empty(len(point), steps)
    own = (point, torch.empty_like(point), value, errors, scale, step_size, kicks)
    target.each_chain(sampler_loops.isokinetic_steps, own, (period, divergence), steps)
    target.work.add(errors.numel(), target.rows)
    return _state(point, value), point[:, 2], errors


def langevin_steps(
    target: NativeTarget,
    packed: Tensor,
    stride: Tensor,
    extra_variance: Tensor,
    noises: Normals,
    sizes: Tensor,
    damping: Damping,
    stream: Batches,
) -> Any:
    if not target.compiles(stream, noises):
        return NotImplemented
    packed, (values, temperatures) = packed.clone(), sizes.new_empty(2, len(packed), len(sizes))
    work = packed.new_zeros(len(packed), target.dim + TILE - 1)
    own = (packed, stride, extra_variance, work, values, temperatures, noises.seeds.T[..., None])
    shared = (sizes, damping.kept(stride), float(damping.lookahead))
    target.each_chain_on(stream, len(sizes), sampler_loops.langevin_steps, own, shared)
    return packed, values[:, -1], temperatures.amax(1)


FULL_BATCH: list[Any] = [leapfrog, hmc_transitions, nuts_transitions, isokinetic_steps]
