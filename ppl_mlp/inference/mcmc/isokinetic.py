"""Dynamics at constant speed, whose positions follow the target (Robnik et al. 2023)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ppl_mlp.density import State, Target, inner_loop


def turn(velocity: Tensor, force: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
    """The exact velocity after `time` under a constant force, and the kinetic energy gained."""
    force, direction = force.double(), normalize(velocity.double())
    norm, freedom = force.norm(dim=1, keepdim=True) + 1e-30, force.shape[1] - 1
    cosine = (force * direction).sum(1, keepdim=True) / norm
    rapidity = time[:, None] * norm / freedom
    decay = torch.exp(-rapidity)
    total = 1 + cosine + (1 - cosine) * decay**2
    pull = (1 - decay) * (1 + decay + cosine * (1 - decay)) / norm
    turned = (2 * decay * direction + pull * force) / total
    return turned.to(velocity), freedom * (rapidity + torch.log(0.5 * total))[:, 0]


@inner_loop
def isokinetic_steps(
    target: Target,
    state: State,
    velocity: Tensor,
    scale: Tensor,
    step_size: Tensor,
    kicks: Tensor,
    steps: int,
    period: int,
    divergence: float,
) -> tuple[State, Tensor, Tensor]:
    """Leapfrog steps, every `period`-th of which adds one of `kicks` to the velocity.

    The kick comes in the middle of the drift. That order (BAOAB; Leimkuhler and Matthews 2013)
    samples a Gaussian's positions nearly without bias at any stable step size, which matters in
    a network's few very stiff directions.

    A step whose energy error reaches `divergence` is undone, and the chain turns back. Returns
    the state, the velocity, and the ``(chains, steps)`` energy errors, NaN for steps undone.
    """
    half, errors = 0.5 * step_size, []
    half_stride = half[:, None].to(scale) * scale
    for step in range(steps):
        heading, first = turn(velocity, scale * state.gradient, half)
        midway = state.position.addcmul(half_stride, heading)
        if step % period == 0:
            heading = normalize(heading + kicks[:, step // period])
        moved = target.state(midway.addcmul(half_stride, heading))
        heading, second = turn(heading, scale * moved.gradient, half)
        error = first + second - (moved.log_density - state.log_density)
        sound = error.abs() < divergence
        state = moved.where(sound, state)
        velocity = torch.where(sound[:, None], heading, -velocity)
        errors.append(torch.where(sound, error, torch.nan))
    return state, velocity, torch.stack(errors, dim=1)


class MCLMCState(NamedTuple):
    """Chains at one moment, with their unit velocities ``(chains, dim)``."""

    point: State
    velocity: Tensor


class MCLMCParameters(NamedTuple):
    """Each chain's tuning. Lengths are in coordinates divided by `scale`."""

    step_size: Tensor
    length: Tensor
    """The distance over which the velocity decorrelates."""
    scale: Tensor
    """The diagonal preconditioner, as ``(chains, dim)``."""


class MCLMCInfo(NamedTuple):
    """What happened in one block of steps. Each field is ``(chains,)``."""

    energy_variance: Tensor
    """The mean squared energy error of a step, per dimension."""
    steps_undone: Tensor
    unstable_share: Tensor
    """The share of steps whose energy error is far beyond what a tuned step size gives."""


def mclmc_step(
    target: Target,
    state: MCLMCState,
    parameters: MCLMCParameters,
    steps: int,
    generator: torch.Generator,
) -> tuple[MCLMCState, MCLMCInfo]:
    """Take a block of `steps` steps, with partial refreshment of the velocity."""
    (chains, dim), (step_size, length, scale) = state.velocity.shape, parameters
    memory = (length / step_size).clamp(min=1)
    # A few larger kicks decorrelate as well as one in every step, for fewer random numbers.
    count = math.ceil(steps / max(1, int(memory.median() / 8)))
    size = (torch.expm1(2 * steps / count / memory) / dim).sqrt().to(scale)
    kicks = torch.randn((chains, count, dim), generator=generator, dtype=scale.dtype)
    kicks *= size[:, None, None]
    period, divergence = math.ceil(steps / count), 10 * math.sqrt(dim)
    point, velocity, errors = isokinetic_steps(
        target, *state, scale, step_size, kicks, steps, period, divergence
    )
    squares = errors.square()
    # An error of 2 nats, or in many dimensions 10 sds of a step at the default energy variance.
    unstable = ~(squares < 4 + 0.01 * dim)
    info = MCLMCInfo(squares.nanmean(1) / dim, errors.isnan().sum(1), unstable.sum(1) / steps)
    return MCLMCState(point, velocity), info
