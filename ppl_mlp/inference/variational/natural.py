"""IVON's natural-gradient steps on the ELBO (Shen et al. 2024)."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ppl_mlp.density import Target, inner_loop
from ppl_mlp.inference.optim.batches import Batches

MOMENTUM = 0.9
LONGEST_STEP = 1.0
"""A Newton step is clipped to this many sds, before the learning rate multiplies it."""


@inner_loop
def ivon_steps(
    target: Target,
    state: Tensor,
    noise: Iterable[Tensor],
    schedule: Tensor,
    widest: Tensor,
    weight: float,
    stream: Batches,
) -> tuple[Tensor, Tensor]:
    """Take a step for each row of `schedule`. Return the state, and each step's log density.

    `state` stacks the mean, the sd and the momentum, as ``(1, 3, dim)``. A row of `schedule` holds
    the learning rate, the precision's decay and the momentum's bias correction. No sd grows beyond
    `widest`, and `weight` multiplies the log likelihood.
    """
    state, values = state.clone(), []
    mean, sd, momentum = state.unbind(1)
    for eps, (rate, decay, correction), rows in zip(noise, schedule.tolist(), stream, strict=False):
        value, gradient = target.value_and_grad(mean.addcmul(sd, eps), rows=rows, weight=weight)
        momentum.lerp_(gradient.nan_to_num_(0.0, 0.0, 0.0), 1 - MOMENTUM)
        _update_sd(sd, gradient.mul_(eps), decay)
        sd.clamp_(max=widest)
        newton = (momentum * sd).mul_(correction)
        mean.addcmul_(newton.clamp_(-LONGEST_STEP, LONGEST_STEP), sd, value=rate)
        values.append(value[0])
    return state, torch.stack(values)


def _update_sd(sd: Tensor, gradient_times_noise: Tensor, decay: float) -> None:
    """Multiply the precision by ``1 + d + d**2 / 2``, which is positive, in place.

    ``d`` is ``1 - decay`` times the estimated Hessian's relative excess over the precision.
    `gradient_times_noise` is overwritten too.
    """
    d = gradient_times_noise.mul_(sd).add_(1).mul_(decay - 1).clamp_(-1, 1)
    sd.mul_(d.add_(1).square_().add_(1).mul_(0.5).rsqrt_())
