"""The twins of the full-batch samplers' inner loops, whose docstrings are their contract."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ppl_mlp.backends.native import hamiltonian_loops, isokinetic_loop
from ppl_mlp.density import State
from ppl_mlp.inference.mcmc.nuts_tree import NUTSInfo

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
    target.each_chain(hamiltonian_loops.leapfrog, (point, value, stride), (steps,), steps)
    target.gradient_evaluations += len(point) * steps
    return _state(point, value), point[:, 2]


def nuts_tree(
    target: NativeTarget,
    state: State,
    momentum: Tensor,
    stride: Tensor,
    doublings: Tensor,
    leaves: Tensor,
    divergence: float,
) -> tuple[State, NUTSInfo]:
    point, value = _point(state, momentum)
    points = point[:, None].repeat(1, hamiltonian_loops.POINTS, 1, 1)
    spans = point.new_empty(len(point), doublings.shape[1] + 2, 3, target.dim)
    results = value.new_empty(len(point), 6)
    own = (points, value, spans, results, stride, doublings, leaves)
    target.each_chain(hamiltonian_loops.nuts_tree, own, (divergence,), target.tree_size)
    steps, depth, accepted, diverged, unfinished, energy = results.unbind(1)
    target.gradient_evaluations += (taken := int(steps.sum()))
    target.tree_size = taken / len(point)
    accepted, steps, depth = accepted / steps, steps.long(), depth.long()
    info = NUTSInfo(accepted, diverged > 0, energy, steps, depth, unfinished > 0)
    return _state(points[:, 0], value), info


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
    target.each_chain(isokinetic_loop.isokinetic_steps, own, (period, divergence), steps)
    target.gradient_evaluations += errors.numel()
    return _state(point, value), point[:, 2], errors


TWINS: list[Any] = [leapfrog, nuts_tree, isokinetic_steps]
