"""Gradient descent on the negative log density, full-batch or stochastic."""

import torch
from torch import Tensor

from ppl_mlp.density import Target, inner_loop
from ppl_mlp.inference.curvature.spectrum import largest_eigenvalue
from ppl_mlp.inference.optim.batches import Batches
from ppl_mlp.inference.optim.config import OptimizerConfig, one_at_a_time
from ppl_mlp.inference.traits import lasso_rates

_ROWS_FOR_CURVATURE = 2000
"""The most rows used to estimate lambda_max. A heuristic that trades accuracy for time."""


@one_at_a_time
def descend(config: OptimizerConfig, position: Tensor) -> tuple[Tensor, list[float]]:
    """Take steps of ``learning_rate * tau / (t + tau)`` times the mean gradient per row.

    The default learning rate is 1 / lambda_max. It is re-estimated at steps 8, 16, 32 and so on,
    since the curvature grows as a network trains. A Laplace prior is applied by soft thresholding,
    as in proximal gradient descent.
    """
    target, mask, stream = config.target, config.mask(position), config.batches()
    kinks = lasso_rates(target.program) * mask
    rate, history = config.learning_rate or 0.0, []
    for step in range(config.steps):
        if config.learning_rate is None and (step == 0 or (step >= 8 and step.bit_count() == 1)):
            rate = _stable_rate(config, position)
        value, gradient = target.value_and_grad(position[None], rows=next(stream))
        history.append(float(value))
        if not value.isfinite():
            break
        size = rate / (1 + step / config.tau) / target.rows
        moved = position + size * (gradient[0] * mask + kinks * position.sign())
        position = moved.sign() * (moved.abs() - size * kinks).clamp(min=0)
        if (step + 1) % config.block_length == 0 and config.stops(position[None], step + 1):
            return position, history
    first = history[0]
    if not (position.isfinite().all() and history[-1] >= first - abs(first) - target.rows):
        raise RuntimeError(
            f"Gradient steps diverged at a learning rate of {rate:.3g}. They are stable only below "
            '2 / lambda_max: lower `learning_rate`, leave it "auto", or use optimizer="adam".'
        )
    return position, history


def _stable_rate(config: OptimizerConfig, position: Tensor) -> float:
    """Return 1 / lambda_max of a minibatch, whose curvature tends to exceed the full data's."""
    order = torch.randperm(config.target.rows, generator=config.generator)
    rows = order[: min(config.batch_size or len(order), _ROWS_FOR_CURVATURE)]
    # A piecewise linear density has next to no curvature, and would get no limit.
    return 1 / max(largest_eigenvalue(config.target, position, config.moving, rows), 1.0)


@inner_loop
def sgd_steps(
    target: Target, position: Tensor, rates: Tensor, count: int, gap: int, stream: Batches
) -> Tensor:
    """Return `count` iterates of SGD, `gap` steps apart. `rates` multiply the whole gradient."""
    position, iterates = position.clone(), position.new_empty(count, len(position))
    for iterate in iterates:
        for _ in range(gap):
            position.addcmul_(rates, target.value_and_grad(position[None], rows=next(stream))[1][0])
        iterate.copy_(position)
    return iterates
