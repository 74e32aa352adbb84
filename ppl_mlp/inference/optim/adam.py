"""Adam (Kingma and Ba 2015), which maximises the log density of a batch of chains at once."""

import math

import torch
from torch import Tensor

from ppl_mlp.density import Target, inner_loop
from ppl_mlp.inference.noise import Masks
from ppl_mlp.inference.optim.batches import ALL_ROWS, Batches
from ppl_mlp.inference.optim.config import OptimizerConfig, OptimizeResult

DECAYS = (0.9, 0.99)
"""Adam's betas. The first is the paper's. The second is a heuristic, below the paper's 0.999: it
forgets large early gradients in about 100 steps, for a noisier second moment.
"""


def start(parameters: Tensor) -> Tensor:
    """Stack `parameters` and two zeroed moments into Adam's state, ``(chains, 3, dim)``."""
    return torch.stack([parameters, *torch.zeros(2, *parameters.shape).to(parameters)], dim=1)


def schedule(steps: int, learning_rate: float) -> Tensor:
    """Return each step's learning rate: a cosine decay to zero, times Adam's bias correction."""
    step = torch.arange(1, steps + 1, dtype=torch.float64)
    correction = (1 - DECAYS[1] ** step).sqrt() / (1 - DECAYS[0] ** step)
    cosine = torch.cos(0.5 * math.pi * (step - 1) / steps) ** 2
    return learning_rate * cosine * correction


def update(state: Tensor, gradient: Tensor, rate: float, decays: tuple[float, float]) -> None:
    """Take one ascent step in place. `gradient` is overwritten; non-finite entries count as 0."""
    parameters, mean, square = state.unbind(1)
    gradient.nan_to_num_(0.0, 0.0, 0.0)
    mean.lerp_(gradient, 1 - decays[0])
    square.lerp_(gradient.square_(), 1 - decays[1])
    parameters.addcdiv_(mean, torch.sqrt(square, out=gradient).add_(1e-8), value=rate)


@inner_loop
def adam_steps(
    target: Target,
    state: Tensor,
    moving: Tensor,
    rates: Tensor,
    decays: tuple[float, float],
    stream: Batches = ALL_ROWS,
) -> tuple[Tensor, Tensor]:
    """Take one step for each rate, in the coordinates where `moving` is 1.

    Returns the new state, and the log density before each step as ``(chains, steps)``.
    """
    state, values = state.clone(), []
    for rate, rows in zip(rates.tolist(), stream, strict=False):
        value, gradient = target.value_and_grad(state[:, 0], rows=rows)
        update(state, gradient.mul_(moving), rate, decays)
        values.append(value)
    return state, torch.stack(values, dim=1)


@inner_loop
def dropout_steps(
    target: Target,
    state: Tensor,
    masks: Masks,
    moving: Tensor,
    rates: Tensor,
    decays: tuple[float, float],
    stream: Batches,
) -> tuple[Tensor, Tensor]:
    """Do as `adam_steps` does for one chain, whose likelihood sees the position times a mask.

    All the rows of a step share its mask. The expected objective is that of a mask for each row.
    """
    state, values = state.clone(), []
    for mask, rate, rows in zip(masks, rates.tolist(), stream, strict=False):
        fit, gradient = target.value_and_grad(state[:, 0] * mask, rows=rows, prior_weight=0.0)
        log_prior, by_prior = target.prior_value_and_grad(state[:, 0])
        update(state, by_prior.addcmul_(gradient, mask).mul_(moving), rate, decays)
        values.append(fit + log_prior)
    return state, torch.cat(values)


def adam(config: OptimizerConfig, positions: Tensor) -> OptimizeResult:
    state, mask, history, steps = start(positions), config.mask(positions), [], 0
    stream = config.batches()
    blocks = schedule(config.steps, config.learning_rate or 0.0).split(config.block_length)
    for rates in config.progress(blocks, "optimising"):
        state, values = adam_steps(config.target, state, mask, rates, DECAYS, stream)
        history.append(values[0])
        steps += len(rates)
        if config.stops(state[:, 0], steps):
            break
    return OptimizeResult(state[:, 0].clone(), torch.cat(history))
