"""A block of Hamiltonian transitions, whose step sizes may adapt to their acceptance rates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_mlp.density import State

Transition = Callable[[State, Tensor, Tensor, Tensor], tuple[State, Any]]
"""Maps a state, momentum, stride and uniforms to the next state and a named tuple of statistics."""


class StepSizes(NamedTuple):
    """Transition ``t`` of a block has the step size ``planned[:, t] * exp(gains[t] * surplus)``.

    The surplus is the sum of ``acceptance_rate - goal`` over the block's earlier transitions.
    """

    planned: Tensor
    """The shape is ``(chains, transitions)``."""
    gains: Tensor
    goal: float

    @classmethod
    def fixed(cls, step_size: Tensor, count: int) -> "StepSizes":
        return cls(step_size[:, None].expand(-1, count), step_size.new_zeros(count), 0.0)


class Block(NamedTuple):
    """The inputs of some consecutive transitions."""

    scale: Tensor
    step_sizes: StepSizes
    momenta: Tensor
    """The shape is ``(chains, transitions, dim)``."""


def in_turn(
    transition: Transition, state: State, block: Block, uniforms: Tensor
) -> tuple[State, Any]:
    """Make the transitions of a `block`, whose `uniforms` are ``(chains, transitions, ...)``.

    Returns every state and its statistics, with the same two leading axes.
    """
    scale, (planned, gains, goal), momenta = block
    states, infos = [], []
    surplus = torch.zeros_like(state.log_density)
    for t, gain in enumerate(gains):
        stride = (planned[:, t] * (gain * surplus).exp())[:, None].to(scale) * scale
        state, info = transition(state, momenta[:, t], stride, uniforms[:, t])
        surplus = surplus + (info.acceptance_rate - goal)
        states.append(state)
        infos.append(info)
    return _stacked(states), _stacked(infos)


def _stacked(tuples: list[Any]) -> Any:
    return tuples[0]._make(torch.stack(field, dim=1) for field in zip(*tuples, strict=True))
