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
from ppl_mlp.inference.variational.natural import MOMENTUM, ivon_steps

_MEMORIES = 20
"""By default the precision forgets its past this many times over a run, so it can change by a
factor of up to ``exp(20)``. A longer memory makes it less noisy.
"""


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
