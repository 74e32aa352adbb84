"""Adam (Kingma and Ba 2015), climbing a batch of chains at once."""

import math

import torch
from torch import Tensor

from ppl_mlp.progress import Progress
from ppl_mlp.target import Target, inner_loop

DECAYS = (0.9, 0.99)
STEPS_PER_CALL = 100


def start(parameters: Tensor) -> Tensor:
    """Adam's state: the parameters and two running moments, on a new second axis."""
    return torch.stack([parameters, *torch.zeros(2, *parameters.shape).to(parameters)], dim=1)


def schedule(steps: int, learning_rate: float) -> tuple[Tensor, ...]:
    """Rates that fall to zero along a cosine, bias correction included, in blocks."""
    step = torch.arange(1, steps + 1, dtype=torch.float64)
    correction = (1 - DECAYS[1] ** step).sqrt() / (1 - DECAYS[0] ** step)
    cosine = torch.cos(0.5 * math.pi * (step - 1) / steps) ** 2
    return (learning_rate * cosine * correction).split(STEPS_PER_CALL)


def update(state: Tensor, gradient: Tensor, rate: float, decays: tuple[float, float]) -> None:
    """One step uphill, in place. A coordinate whose gradient is not finite gets none."""
    parameters, mean, square = state.unbind(1)
    gradient = gradient.nan_to_num(0.0, 0.0, 0.0)
    mean.lerp_(gradient, 1 - decays[0])
    square.lerp_(gradient * gradient, 1 - decays[1])
    parameters.addcdiv_(mean, square.sqrt().add_(1e-8), value=rate)


@inner_loop
def adam_steps(
    target: Target, state: Tensor, moving: Tensor, rates: Tensor, decays: tuple[float, float]
) -> tuple[Tensor, Tensor]:
    """One step for each rate, in the coordinates where `moving` is 1.

    Returns the new state and the log density before each step, as ``(chains, steps)``.
    """
    state, values = state.clone(), []
    for rate in rates.tolist():
        value, gradient = target.value_and_grad(state[:, 0])
        update(state, gradient * moving, rate, decays)
        values.append(value)
    return state, torch.stack(values, dim=1)


def climb(
    target: Target,
    position: Tensor,
    moving: Tensor,
    steps: int,
    learning_rate: float,
    progress: Progress,
) -> tuple[Tensor, Tensor]:
    """Optimise the coordinates listed in `moving`. Returns the positions and their history."""
    mask = position.new_zeros(target.dim).index_fill(0, moving, 1.0)
    state, history = start(position), []
    for rates in progress(schedule(steps, learning_rate), "optimising"):
        state, values = adam_steps(target, state, mask, rates, DECAYS)
        history.append(values)
    return state[:, 0].clone(), torch.cat(history, dim=1)
