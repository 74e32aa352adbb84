"""Improved variational online Newton (IVON)."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.settings import Auto, Fraction, known, settings
from ppl_mlp.density import Target
from ppl_mlp.inference import defaults
from ppl_mlp.inference.curvature.gauss_newton import least_precision
from ppl_mlp.inference.method import draw_seed
from ppl_mlp.inference.noise import normals
from ppl_mlp.inference.optim.batches import Batches
from ppl_mlp.inference.results import MeanField
from ppl_mlp.inference.variational.elbo import GAUSSIAN_ENTROPY
from ppl_mlp.inference.variational.mean_field import MeanFieldMethod

_MOMENTUM = 0.9
_MEMORIES = 20
"""By default the precision forgets its past this many times over a run, so it can change by a
factor of up to ``exp(20)``. A longer memory makes it less noisy.
"""
_LONGEST_STEP = 1.0
"""A Newton step is clipped to this many sds, before the learning rate multiplies it."""


@settings
class IVON(MeanFieldMethod):
    """Fits independent Gaussians by natural gradients (Shen et al. 2024).

    It maximises the same ELBO as `SVI`. Each coordinate's precision is a running estimate of the
    Hessian's diagonal, from the same gradient that moves the mean, and is also its preconditioner.
    The model's own prior takes the place of the paper's weight decay. As there, it bounds a
    network's precisions from below: their noisy estimates would otherwise wander towards 0.

    Args:
        steps, epochs: The length, in either unit. ``"auto"`` is 6,000 steps.
        learning_rate: The first share of a Newton step; it falls to zero along a cosine.
        hessian_decay: The paper's beta_2. ``"auto"`` or None rises from ``1 - 40 / steps`` to 1
            as the learning rate falls, which averages the noise out of the last estimate.
        kl_weight: As in `SVI`. The paper's effective sample size is the rows over this.
        batch_size, warm_start, initial_sd, draws, trials, reuse_noise: As in `SVI`.
    """

    hessian_decay: Fraction | Auto | None = "auto"

    _defaults = defaults.ivon

    def _decay(self, cosine: float, steps: int) -> float:
        return known(self.hessian_decay) or max(0.9, 1 - 2 * cosine * _MEMORIES / steps)

    def _fit(
        self,
        target: Target,
        kl_weight: float,
        parameters: Tensor,
        generator: torch.Generator,
        progress: Progress,
    ) -> MeanField:
        (steps, size), rate, reuse = self.budget(target.rows), self._rate, known(self.reuse_noise)
        mean, rho = parameters[None].clone().chunk(2, dim=1)
        sd, momentum = softplus(rho), torch.zeros_like(mean)
        stream, values = Batches(target.rows, size, generator), []
        for block in progress(torch.arange(steps).split(100), "fitting"):
            noises, entropy = normals(target, len(block), 1, generator, reuse=reuse), sd.log().sum()
            widest = least_precision(target.program, mean).rsqrt()
            for step, noise in zip(block.tolist(), noises, strict=True):
                value, gradient = target.value_and_grad(
                    mean.addcmul(sd, noise), rows=next(stream), weight=1 / kl_weight
                )
                momentum.lerp_(gradient.nan_to_num_(0.0, 0.0, 0.0), 1 - _MOMENTUM)
                cosine = math.cos(0.5 * math.pi * step / steps) ** 2
                _update_sd(sd, gradient.mul_(noise), self._decay(cosine, steps))
                sd.clamp_(max=widest)
                newton = (momentum * sd).div_(1 - _MOMENTUM ** (step + 1))
                mean.addcmul_(newton.clamp_(-_LONGEST_STEP, _LONGEST_STEP), sd, value=rate * cosine)
                values.append(value[0] + entropy)
        found = self._found(mean[0], sd[0], kl_weight, known(self.draws), draw_seed(generator))
        history = kl_weight * (torch.stack(values) + target.dim * GAUSSIAN_ENTROPY)
        return replace(found, history=history)


def _update_sd(sd: Tensor, gradient_times_noise: Tensor, decay: float) -> None:
    """Multiply the precision by ``1 + d + d**2 / 2``, which is positive, in place.

    ``d`` is ``1 - decay`` times the estimated Hessian's relative excess over the precision.
    `gradient_times_noise` is overwritten too.
    """
    d = gradient_times_noise.mul_(sd).add_(1).mul_(decay - 1).clamp_(-1, 1)
    sd.mul_(d.add_(1).square_().add_(1).mul_(0.5).rsqrt_())
