"""L-BFGS with a backtracking line search (Nocedal and Wright 2006, algorithms 7.4 and 3.1).

It refines a point that is already near a smooth mode. SciPy's, in `quasi_newton`, also takes bounds
and can lengthen a step, but on a small table an iteration of it costs fifty gradients.
"""

from collections import deque

import torch
from torch import Tensor

from ppl_mlp.density import Target, inner_loop

MEMORY, TRIES = 10, 12
"""The pairs that are remembered, as in SciPy, and the step sizes that a line search tries."""
SHRINKAGE, LEAST_GAIN = 0.25, 1e-4
"""The backtracking factor, and the constant of Armijo's condition for a sufficient gain."""


@inner_loop
def lbfgs_steps(target: Target, positions: Tensor, moving: Tensor, steps: int) -> Tensor:
    """Climb from each position, where `moving` is 1, for `steps` steps or until none gains."""
    return torch.stack([_climb(target, position, moving, steps) for position in positions])


def _climb(target: Target, position: Tensor, moving: Tensor, steps: int) -> Tensor:
    value, gradient = target.one_value_and_grad(position)
    gradient = gradient * moving
    pairs: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=MEMORY)
    scale = 1 / gradient.norm()
    for _ in range(steps):
        step, shares = gradient, []
        for moved, change, curvature in reversed(pairs):
            shares.append(moved @ step / curvature)
            step = step - shares[-1] * change
        step = scale * step
        for (moved, change, curvature), share in zip(pairs, reversed(shares), strict=True):
            step = step + (share - change @ step / curvature) * moved
        for _ in range(TRIES):
            reached, slope = target.one_value_and_grad(position + step)
            if reached > value + LEAST_GAIN * (gradient @ step).abs():
                break
            step = SHRINKAGE * step
        else:
            break
        change = gradient - slope * moving
        position, value, gradient = position + step, reached, slope * moving
        if (curvature := step @ change) > 0:
            pairs.append((step, change, curvature))
            scale = curvature / (change @ change)
    return position
