"""Mean-field variational inference: Bayes by backprop."""

import math
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

import pydantic
import torch
from torch import Tensor
from torch.nn.functional import softplus

from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.settings import Count, settings
from ppl_mlp.density import Target
from ppl_mlp.inference.method import draw_seed
from ppl_mlp.inference.optim import adam
from ppl_mlp.inference.optim.batches import batches, normals
from ppl_mlp.inference.optim.stopping import STOPPED_EARLY, EarlyStopping
from ppl_mlp.inference.results import Approximation, MeanField, draws_for, scheme_for
from ppl_mlp.inference.variational.elbo import (
    Estimator,
    elbo_and_gradient,
    elbo_steps,
    local_elbo_and_gradient,
    minibatch_steps,
)
from ppl_mlp.inference.variational.mean_field import MeanFieldMethod

_STEPS, _LEARNING_RATE, _LARGEST_FULL_BATCH = 20_000, 0.003, 4096
"""The defaults unless the network is wide. Heuristics that trade convergence for time."""
_VALIDATION_DRAWS = 8
"""The draws behind each validation check. A heuristic that trades a noisier score for time."""


@settings
class SVI(MeanFieldMethod):
    """Fits independent Gaussians ``w = mu + softplus(rho) * eps`` (Blundell et al. 2015).

    Adam maximises ``E[log likelihood] - kl_weight * KL(q, prior)``. Learned scales and noise get
    Gaussians too, on their logarithms.

    Args:
        steps, epochs: The length, in either unit. ``"auto"`` is 20,000 steps.
        learning_rate: Adam's first rate; it falls to zero along a cosine.
        batch_size: Rows in a step. ``"auto"`` takes up to 4,096, and None takes all.
        samples: Draws of the weights in a step.
        local: Use local reparameterisation, which draws each row's pre-activations rather than
            the weights. A step is then less noisy, but costlier.
        kl_weight: Below 1, the posterior is tempered: narrower than Bayes' rule gives.
            ``"auto"`` is 1, unless validation rows show that a network then underfits. With
            more weights than rows, the ELBO's best mean-field fit can be a constant.
        kl_schedule: How an epoch's KL is shared among its M minibatches: evenly, or
            ``2**(M - i) / (2**M - 1)`` to minibatch i.
        kl_warmup: The share of the steps over which the KL weight rises from 0.
        warm_start: Adam steps towards the mode that set the first `mu`. 0 starts at random.
        initial_sd: The first ``softplus(rho)``.
        early_stopping, patience: As in `MAP`, with a check after each epoch or 100 steps.
            Given ``validation=(X, y)``, the checks are recorded even without it.
        draws: The number of draws behind a prediction. ``"auto"`` is 1,000, or 100 if large.
    """

    samples: Count = 1
    local: bool = False
    kl_schedule: Literal["uniform", "geometric"] = "uniform"
    kl_warmup: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.0
    early_stopping: bool = False
    patience: Count = 20

    def run(
        self, target: Target, *, generator: torch.Generator, progress: Progress
    ) -> Approximation:
        if self.local:
            target.program.network("SVI(local=True)", "Leave `local` out for this model.")
        if not self.early_stopping and target.holdout.given is None:
            return self._fit(target, *self._begin(target, generator, progress), generator, progress)
        with target.validating(generator) as (training, validation):
            begun = self._begin(training, generator, progress)
            return self._fit(training, *begun, generator, progress, validation)

    def _kl_shares(self, steps: int, epoch: int) -> Tensor:
        """Return each step's multiplier of the KL weight. After warm-up, an epoch's mean is 1."""
        step = torch.arange(steps, dtype=torch.float64)
        shares = ((step + 1) / max(1.0, self.kl_warmup * steps)).clamp(max=1)
        if self.kl_schedule == "geometric":
            shares *= epoch * 0.5 ** (step % epoch + 1) / (1 - 0.5**epoch)
        return shares

    def _fit(
        self,
        target: Target,
        kl_weight: float,
        parameters: Tensor,
        generator: torch.Generator,
        progress: Progress,
        validation: Target | None = None,
    ) -> MeanField:
        steps, rate, size = self._budget(target, _STEPS, _LEARNING_RATE, _LARGEST_FULL_BATCH)
        epoch, stream, seed = (
            target.rows // size,
            batches(target.rows, size, generator),
            draw_seed(generator),
        )
        weights = kl_weight * self._kl_shares(steps, epoch)
        estimator: Estimator = (
            partial(local_elbo_and_gradient, generator) if self.local else elbo_and_gradient
        )
        whole = size == target.rows and not self.local and not target.program.wide

        def found(parameters: Tensor, draws: int) -> MeanField:
            mu, rho = parameters.chunk(2)
            return MeanField(
                mean=mu.clone(),
                sd=softplus(rho),
                draws=draws,
                scheme=scheme_for(draws, target.dim, target.dim),
                seed=seed,
                scales="fitted",
                kl_weight=kl_weight,
            )

        patience = self.patience if self.early_stopping else math.inf
        callback = validation and EarlyStopping(
            validation, parameters, patience, lambda at: found(at, _VALIDATION_DRAWS).sample()[0]
        )
        state, history, schedule = adam.start(parameters[None]), [], adam.schedule(steps, rate)
        for block in progress(torch.arange(steps).split(epoch * math.ceil(100 / epoch)), "fitting"):
            for part in block.split(100):
                noise = normals(target, len(part), self.samples, generator)
                arguments = (target, state, noise, schedule[part], weights[part], adam.DECAYS)
                state, values = (
                    elbo_steps(*arguments)
                    if whole
                    else minibatch_steps(*arguments, stream, estimator)
                )
                history.append(values)
            if callback and callback(state[:, 0], int(block[-1]) + 1):
                break
        best = callback.best if callback and self.early_stopping else state[0, 0]
        return replace(
            found(best, draws_for(self.draws, 1000, target.dim)),
            history=torch.cat(history),
            validation_history=torch.tensor(callback.history).double() if callback else None,
            notes=(STOPPED_EARLY,) * self.early_stopping,
        )
