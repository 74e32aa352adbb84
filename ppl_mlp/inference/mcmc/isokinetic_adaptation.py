"""Tuning MCLMC's step size, preconditioner and decorrelation length."""

import math

import torch

from ppl_mlp.density import State
from ppl_mlp.inference.mcmc.adaptation import RunningVariance
from ppl_mlp.inference.mcmc.isokinetic import MCLMCInfo, MCLMCParameters

_LENGTHS_PER_RADIUS = 4.0
"""Robnik et al. 2023 start from one radius of the typical set. This was raised by trial."""
_BACK_OFF, _RECOVERY = 0.8, 1.02
"""The step size's factors after a block with and without an undone step. Set by trial."""


def initial_parameters(state: State) -> MCLMCParameters:
    """Return a cautious step size, and the length that suits a standard normal."""
    step_size = torch.full_like(state.log_density, 0.01)
    length = torch.full_like(step_size, math.sqrt(state.position.shape[1]))
    return MCLMCParameters(step_size, length, torch.ones_like(state.position))


def adapt_step_size(
    parameters: MCLMCParameters, info: MCLMCInfo, goal: float, gain: float
) -> MCLMCParameters:
    """Move towards an energy variance of `goal`, which grows as the step size to the sixth."""
    change = (goal / info.energy_variance.nan_to_num(math.inf)).pow(1 / 6).clamp(0.3, 2) ** gain
    change = torch.where(info.steps_undone > 0, change.clamp(max=_BACK_OFF), change)
    return parameters._replace(step_size=parameters.step_size * change)


def adapt_preconditioner(parameters: MCLMCParameters, visited: RunningVariance) -> MCLMCParameters:
    """Set the scales, and the decorrelation length from the radius of what was visited."""
    (step_size, length, old), (positions, gradients) = parameters, visited.variances()
    scale = visited.scale(old)
    old_force, new_force = ((gradients * s**2).sum(1).sqrt() for s in (old, scale))
    radius = (positions / scale**2).sum(1).sqrt()
    moved = (radius > 0) & (new_force > 0)
    return MCLMCParameters(
        torch.where(moved, step_size * old_force / new_force, step_size),
        torch.where(moved, _LENGTHS_PER_RADIUS * radius, length),
        scale,
    )


def back_off(
    parameters: MCLMCParameters, info: MCLMCInfo, tuned: MCLMCParameters
) -> MCLMCParameters:
    """Shorten the steps of a chain that had to undo some, and let it recover up to `tuned`.

    A chain in a region too stiff for its step would otherwise turn back for ever.
    """
    change = torch.where(info.steps_undone > 0, _BACK_OFF, _RECOVERY)
    return parameters._replace(step_size=tuned.step_size.minimum(parameters.step_size * change))
