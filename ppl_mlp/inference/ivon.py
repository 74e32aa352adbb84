"""Improved variational online Newton (IVON)."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.settings import Auto, Fraction, known, settings
from ppl_mlp.density import Target, inner_loop
from ppl_mlp.inference import defaults
from ppl_mlp.inference.curvature.gauss_newton import least_precision
from ppl_mlp.inference.method import draw_seed
from ppl_mlp.inference.noise import normals
from ppl_mlp.inference.optim.batches import Batches
from ppl_mlp.inference.results import MeanField
from ppl_mlp.inference.variational.elbo import GAUSSIAN_ENTROPY
from ppl_mlp.inference.variational.mean_field import MeanFieldMethod

_MEMORIES = 20
"""By default the precision forgets its past this many times over a run, so it can change by a
factor of up to ``exp(20)``. A longer memory makes it less noisy.
"""
MOMENTUM = 0.9
LONGEST_STEP = 1.0
"""A Newton step is clipped to this many sds, before the learning rate multiplies it."""


@settings
class IVON(MeanFieldMethod):
    """Fits independent Gaussians by natural gradients (Shen et al. 2024).

    It maximises the same ELBO as `SVI`. Each coordinate's precision is a running estimate of the
    Hessian's diagonal, from the same gradient that moves the mean, and is also its preconditioner.
    The model's own prior takes the place of the paper's weight decay. As there, it bounds a
    network's precisions from below: their noisy estimates would otherwise wander towards 0.

    Args:
        steps, epochs: The length, in either unit. ``"auto"`` is 6,000 steps, and more on
            minibatches, as in `MAP`.
        learning_rate: The first share of a Newton step; it falls to zero along a cosine.
        hessian_decay: The paper's beta_2. ``"auto"`` or None rises from ``1 - 40 / steps`` to 1
            as the learning rate falls, which averages the noise out of the last estimate.
        kl_weight: As in `SVI`. The paper's effective sample size is the rows over this.
        batch_size, warm_start, initial_sd, draws, trials, reuse_noise: As in `SVI`.
    """

    hessian_decay: Fraction | Auto | None = "auto"

    _defaults = defaults.ivon

    def _schedule(self, steps: int) -> Tensor:
        step = torch.arange(steps, dtype=torch.float64)
        cosine = torch.cos(0.5 * math.pi * step / steps) ** 2
        decay = (1 - 2 * cosine * _MEMORIES / steps).clamp(min=0.9)
        if given := known(self.hessian_decay):
            decay.fill_(given)
        return torch.stack([self._rate * cosine, decay, 1 / (1 - MOMENTUM ** (step + 1))], dim=1)

    def _fit(
        self,
        target: Target,
        kl_weight: float,
        parameters: Tensor,
        generator: torch.Generator,
        progress: Progress,
    ) -> MeanField:
        (steps, size), reuse = self.budget(target.rows), known(self.reuse_noise)
        mean, rho = parameters.chunk(2)
        state = torch.stack([mean, softplus(rho), torch.zeros_like(mean)])[None]
        stream, values = Batches(target.rows, size, generator), []
        for block in progress(self._schedule(steps).split(100), "fitting"):
            noise = normals(target, len(block), 1, generator, reuse=reuse)
            widest = least_precision(target.program, state[:, 0]).rsqrt()
            entropy = state[0, 1].log().sum()
            state, more = ivon_steps(target, state, noise, block, widest, 1 / kl_weight, stream)
            values.append(more + entropy)
        mean, sd = state[0, 0], state[0, 1].clone()
        found = self._found(mean, sd, kl_weight, known(self.draws), draw_seed(generator))
        history = kl_weight * (torch.cat(values) + target.dim * GAUSSIAN_ENTROPY)
        return replace(found, history=history)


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
