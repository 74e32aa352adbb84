"""Where samplers and variational fits begin."""

import torch
from torch import Tensor

from ppl_mlp.inference import adam
from ppl_mlp.inference.quasi_newton import maximize_density
from ppl_mlp.progress import Progress
from ppl_mlp.target import NetworkProgram, Target

_LEARNING_RATE = 0.03
_QUASI_NEWTON_STEPS = 100


def warm_starts(
    target: Target, chains: int, steps: int, generator: torch.Generator, progress: Progress
) -> Tensor:
    """Independent starting points, each optimised for `steps` steps.

    The prior's own scales stay where they began, since their joint mode with the weights is
    degenerate.
    """
    position = target.initial(chains, generator)
    if steps == 0:
        return position
    if isinstance(target.program, NetworkProgram):
        moving = target.program.fitted_coordinates
        return adam.climb(target, position, moving, steps, _LEARNING_RATE, progress)[0]
    moving = _in_likelihood(target, position)
    position = adam.climb(target, position, moving, steps, _LEARNING_RATE, progress)[0]
    # A function's parameters may be in raw units, much farther away than Adam can walk.
    return torch.stack(
        [maximize_density(target, at, moving, _QUASI_NEWTON_STEPS) for at in position]
    )


def _in_likelihood(target: Target, position: Tensor) -> Tensor:
    """The coordinates on which the likelihood depends directly."""
    with_data, without = (target.value_and_grad(position, weight=w)[1] for w in (1.0, 0.0))
    return (with_data != without).any(0).nonzero()[:, 0]
