"""The posterior's mode."""

from typing import NamedTuple

import torch
from torch import Tensor

from ppl_mlp.inference import adam
from ppl_mlp.inference.curvature import Curvature
from ppl_mlp.inference.evidence import update_scales
from ppl_mlp.inference.quasi_newton import maximize
from ppl_mlp.inference.results import Approximation, Draws
from ppl_mlp.progress import Progress
from ppl_mlp.settings import Count, Positive, settings
from ppl_mlp.target import NetworkProgram, Target

_EVIDENCE_ROUNDS = 8
_FINAL_STEPS = 300
_LARGEST_FOR_NEWTON = 200


class Mode(NamedTuple):
    position: Tensor
    scales: str
    history: Tensor


@settings
class ModeSearch:
    """Adam, in rounds between updates of the scales, and then second-order steps."""

    steps: Count = 5000
    learning_rate: Positive = 0.03

    def _find_mode(self, target: Target, generator: torch.Generator, progress: Progress) -> Mode:
        program = target.program
        network = program if isinstance(program, NetworkProgram) else None
        position = target.initial(1, generator)
        if network is None or len(network.scale_coordinates) == 0:
            position, history = adam.climb(
                target, position, program.linear, self.steps, self.learning_rate, progress
            )
            return Mode(_settle(target, position[0]), "mode", history[0])

        steps, histories = max(1, self.steps // (_EVIDENCE_ROUNDS + 2)), []
        for stage in progress(range(_EVIDENCE_ROUNDS + 1), "optimising"):
            # The first round fits the noise too, so the evidence starts from a close fit and
            # prunes it. From a loose one it would explain the signal away as noise.
            moving = network.fitted_coordinates if stage == 0 else network.linear
            if stage > 0:
                position = update_scales(target, network, position[0], generator)[None]
            position, history = adam.climb(
                target,
                position,
                moving,
                2 * steps if stage == 0 else steps,
                self.learning_rate,
                Progress(enabled=False),
            )
            histories.append(history[0])
        return Mode(_settle(target, position[0]), "evidence", torch.cat(histories))


def _settle(target: Target, position: Tensor) -> Tensor:
    """L-BFGS, and for a small model Gauss-Newton steps, which ill conditioning cannot stall."""
    program = target.program

    def value_and_grad(at: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = target.value_and_grad(at[None])
        return value[0], gradient[0]

    position = maximize(value_and_grad, position, program.linear, _FINAL_STEPS)
    position = position.to(program.output_dtype)
    if len(program.linear) > _LARGEST_FOR_NEWTON:
        return position
    value, gradient = target.precise_value_and_grad(position)
    for _ in range(10):
        step = Curvature(target, position).solve(gradient[program.linear])
        trial = position.index_add(0, program.linear, step.to(position))
        reached, gradient = target.precise_value_and_grad(trial)
        if not reached > value + 1e-9:
            break
        position, value = trial, reached
    return position


@settings
class MAP(ModeSearch):
    """The maximum a posteriori point: one network, with no uncertainty about its weights.

    For an `MLP`, learned scales and noise are set by the evidence, and the weights are the mode
    given those. For a user's function it is the mode of the unconstrained density, Jacobians
    included, which is also the centre of `Laplace`.

    Args:
        steps: Full-batch Adam steps, in all.
        learning_rate: Adam's largest rate.
    """

    def run(
        self, target: Target, *, generator: torch.Generator, progress: Progress
    ) -> Approximation:
        mode = self._find_mode(target, generator, progress)
        return Draws(
            mode.position[None, None], kind="points", scales=mode.scales, history=mode.history
        )
