"""One cycle of stochastic-gradient Hamiltonian dynamics."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_mlp.density import State, Target
from ppl_mlp.inference.noise import normals
from ppl_mlp.inference.optim.batches import Batches

_STEPS_BETWEEN_READINGS = 10
"""The steps between readings of the kinetic temperature. It changes over about 1 / friction steps,
which is 20 by default.
"""


class SGHMCInfo(NamedTuple):
    """The statistics of one cycle."""

    squared_gradient: Tensor
    """The squared gradient averaged over the cycle's steps, as ``(chains, dim)``."""
    stable: Tensor
    """This is False for each chain that diverged, and whose cycle was undone."""


def sghmc_cycle(
    target: Target,
    state: State,
    stride: Tensor,
    *,
    steps: int,
    friction: float,
    stream: Batches,
    generator: torch.Generator,
    reuse_noise: bool,
) -> tuple[State, SGHMCInfo]:
    """Take BAOAB steps whose size falls from `stride` to zero along a cosine."""
    position, squares = state.position.clone(), torch.zeros_like(stride)
    momentum = torch.randn(position.shape, generator=generator).to(position)
    kept, temperatures = 1 - friction, []
    noises = normals(target, steps, len(position), generator, reuse=reuse_noise)
    for step, noise in enumerate(noises):
        size = math.cos(0.5 * math.pi * step / steps) ** 2
        value, gradient = target.value_and_grad(position, rows=next(stream))
        squares.addcmul_(gradient, gradient, value=1 / steps)
        momentum.addcmul_(stride, gradient, value=size * (1 if step else 0.5))
        position.addcmul_(stride, momentum, value=size / 2)
        momentum.mul_(kept).add_(noise, alpha=math.sqrt(1 - kept**2))
        position.addcmul_(stride, momentum, value=size / 2)
        if (steps - 1 - step) % _STEPS_BETWEEN_READINGS == 0:
            temperatures.append(momentum.square().mean(1))
    # The right temperature is 1. A chain that blew up midway has cooled by the cycle's end.
    # The bound is a heuristic, looser in few dimensions, where a reading's variance is 2 / dim.
    cool = torch.stack(temperatures).amax(0) < 5 + 100 / target.dim
    stable = cool & value.isfinite() & squares.sum(1).isfinite()
    squares = squares.where(stable[:, None], state.gradient.square())
    return State(position, value, gradient).where(stable, state), SGHMCInfo(squares, stable)
