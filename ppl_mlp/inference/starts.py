"""Where samplers and variational fits begin."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_mlp.inference.adam import adam
from ppl_mlp.inference.batches import Stepping
from ppl_mlp.inference.climbing import Climb
from ppl_mlp.inference.quasi_newton import lbfgs
from ppl_mlp.progress import Progress
from ppl_mlp.target import NetworkProgram, Target


class Closeness(NamedTuple):
    """How closely a network starts to fit, through the scales that it is held at."""

    log_scale: float
    log_noise: float
    """Relative to the target's sd."""


RIGID, STIFF = Closeness(-2.0, 0.0), Closeness(-1.0, 0.0)
LOOSE, CLOSE = Closeness(0.0, -1.0), Closeness(0.5, -2.5)

_LEARNING_RATE = 0.02
_QUASI_NEWTON_STEPS = 100


def warm_starts(
    target: Target,
    chains: int,
    steps: int,
    generator: torch.Generator,
    progress: Progress,
    closeness: Closeness = LOOSE,
    batch_size: int | None = None,
) -> Tensor:
    """Independent starting points, each optimised for `steps` steps.

    The prior's own scales stay where they began, since their joint mode with the weights is
    degenerate. So does a network's noise: optimised, it would shrink onto the training rows.
    """
    position = target.initial(chains, generator)
    if steps == 0 or target.resumed:
        return position
    _, rate, batch_size = Stepping(steps=steps)._budget(target, steps, _LEARNING_RATE, batch_size)
    climb = Climb(target, target.program.linear, steps, generator, progress, rate, batch_size)
    if isinstance(target.program, NetworkProgram):
        return adam(climb, target.program.with_scales(position, target.y, *closeness)).positions
    moving = _in_likelihood(target, position)
    position = adam(replace(climb, moving=moving), position).positions
    # A function's parameters may be in raw units, much farther away than Adam can walk.
    return lbfgs(Climb(target, moving, _QUASI_NEWTON_STEPS, generator), position)[0]


def _in_likelihood(target: Target, position: Tensor) -> Tensor:
    """The coordinates on which the likelihood depends directly."""
    with_data, without = (target.value_and_grad(position, weight=w)[1] for w in (1.0, 0.0))
    return (with_data != without).any(0).nonzero()[:, 0]
