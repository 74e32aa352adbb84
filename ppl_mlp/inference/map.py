"""The posterior's mode."""

from typing import NamedTuple

import torch
from torch import Tensor

from ppl_mlp.inference import adam
from ppl_mlp.inference.curvature import Curvature
from ppl_mlp.inference.evidence import EvidenceSearch
from ppl_mlp.inference.quasi_newton import maximize_density
from ppl_mlp.inference.results import Approximation, Draws
from ppl_mlp.progress import Progress
from ppl_mlp.settings import Count, Positive, settings
from ppl_mlp.target import NetworkProgram, Target

_FINAL_STEPS = 1000
_LARGEST_FOR_NEWTON = 200


class Modes(NamedTuple):
    positions: Tensor
    scales: str
    history: Tensor
    """The mean log density at each Adam step."""


@settings
class ModeSearch:
    """Adam, in rounds between updates of the scales, and then second-order steps."""

    steps: Count = 1000
    learning_rate: Positive = 0.01

    def _find_modes(
        self, target: Target, count: int, generator: torch.Generator, progress: Progress
    ) -> Modes:
        program, positions = target.program, target.initial(count, generator)
        if isinstance(program, NetworkProgram) and len(program.scale_coordinates):
            search = EvidenceSearch(target, program, self.steps, self.learning_rate, generator)
            positions, history = search.run(positions, progress)
            scales = "evidence"
        else:
            positions, history = adam.climb(
                target, positions, program.linear, self.steps, self.learning_rate, progress
            )
            scales = "mode"
        settled = [_settle(target, position) for position in progress(positions, "settling")]
        return Modes(torch.stack(settled), scales, history.mean(0))


def _settle(target: Target, position: Tensor) -> Tensor:
    """L-BFGS, and for a small model Gauss-Newton steps, which ill conditioning cannot stall."""
    program = target.program
    position = maximize_density(target, position, program.linear, _FINAL_STEPS)
    position = position.to(program.output_dtype)
    if len(program.linear) > _LARGEST_FOR_NEWTON:
        return position
    value, gradient = target.precise_value_and_grad(position)
    for _ in range(10):
        step = Curvature(target, position).solve(gradient[program.linear])
        for length in (1.0, 0.25, 0.05):
            trial = position.index_add(0, program.linear, length * step.to(position))
            reached, slope = target.precise_value_and_grad(trial)
            if reached > value + 1e-6:
                position, value, gradient = trial, reached, slope
                break
        else:
            break
    return position


@settings
class MAP(ModeSearch):
    """The maximum a posteriori point: one network, with no uncertainty about its weights.

    For an `MLP`, learned scales and noise are set by the evidence, and the weights are the mode
    given those. For a user's function it is the mode of the unconstrained density, Jacobians
    included, which is also the centre of `Laplace`.

    Args:
        steps: Full-batch Adam steps, and half as many after each update of the scales.
        learning_rate: Adam's largest rate.
    """

    def run(
        self, target: Target, *, generator: torch.Generator, progress: Progress
    ) -> Approximation:
        mode = self._find_modes(target, 1, generator, progress)
        return Draws(mode.positions[None], kind="points", scales=mode.scales, history=mode.history)
