"""Mean-field variational inference: Bayes by backprop."""

import math
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

import pydantic
import torch
from torch import Tensor
from torch.nn.functional import softplus

from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.settings import Count, known, settings
from ppl_mlp.density import Target
from ppl_mlp.density.networks.weights import of_mlp
from ppl_mlp.inference import defaults
from ppl_mlp.inference.method import draw_seed
from ppl_mlp.inference.noise import normals
from ppl_mlp.inference.optim import adam
from ppl_mlp.inference.optim.batches import Batches
from ppl_mlp.inference.optim.stopping import STOPPED_EARLY, EarlyStopping
from ppl_mlp.inference.results import MeanField
from ppl_mlp.inference.variational.elbo import elbo_steps, local_elbo_and_gradient
from ppl_mlp.inference.variational.mean_field import MeanFieldMethod

_VALIDATION_DRAWS = 8
"""The draws behind each validation check. A heuristic that trades a noisier score for time."""


@settings
class SVI(MeanFieldMethod):
    """Fits independent Gaussians ``w = mu + softplus(rho) * eps`` (Blundell et al. 2015).

    Adam maximises ``E[log likelihood] - kl_weight * KL(q, prior)``. Learned scales and noise get
    Gaussians too, on their logarithms.

    Args:
        steps, epochs: The length, in either unit. ``"auto"`` is 20,000 steps, or as few as 6,000
            for hidden layers on many rows. Minibatches take more, as in `MAP`.
        learning_rate: Adam's first rate; it falls to zero along a cosine.
        batch_size: Rows in a step. ``"auto"`` is as in `MAP`, but at most 4,096. None takes all.
        samples: Draws of the weights in a step.
        local: Use local reparameterisation, which draws each row's pre-activations rather than
            the weights. A step is then less noisy, but costlier.
        kl_weight: Below 1, the posterior is tempered: narrower than Bayes' rule gives.
            ``"auto"`` is 1, unless validation rows show that a network then underfits. With
            more weights than rows, the ELBO's best mean-field fit can be a constant.
        trials: The KL weights that are tried against 1 on validation rows: the first from a smooth
            start, and the rest from one that fits the rows closely. The fit goes on
            from a clear winner.
        kl_schedule: How an epoch's KL is shared among its M minibatches: evenly, or
            ``2**(M - i) / (2**M - 1)`` to minibatch i.
        kl_warmup: The share of the steps over which the KL weight rises from 0.
        warm_start: Adam steps towards the mode that set the first `mu`. 0 starts at random.
        initial_sd: The first ``softplus(rho)``.
        early_stopping, patience: As in `MAP`, with a check after each epoch or 100 steps.
            Given ``validation=(X, y)``, the checks are recorded even without it.
        draws: The number of draws behind a prediction. ``"auto"`` is 1,000, or 100 if large.
        reuse_noise: Cut the steps' random numbers from one long draw, which saves a wide network
            most of its time.
    """

    samples: Count = 1
    local: bool = False
    kl_schedule: Literal["uniform", "geometric"] = "uniform"
    kl_warmup: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.0
    early_stopping: bool = False
    patience: Count = 20

    _defaults = defaults.svi

    def _run(self, target: Target, generator: torch.Generator, progress: Progress) -> MeanField:
        self._estimator(target, generator)  # So that a refusal comes before any work.
        if not self.early_stopping and target.holdout.given is None:
            return MeanFieldMethod._run(self, target, generator, progress)
        with target.validating(generator) as (training, validation):
            begun = self._begin(training, generator, progress)
            found = self._fit(training, *begun, generator, progress, validation)
            return found if self.early_stopping else self._checked(training, found, generator)

    def _estimator(self, target: Target, generator: torch.Generator) -> dict[str, Any]:
        """Return the option that gives `elbo_steps` another estimator, if one is needed."""
        if not self.local:
            return {}
        remedy = "Leave `local` out for this model."
        network = of_mlp(target.program.network, "SVI(local=True)", remedy)
        return {"estimator": partial(local_elbo_and_gradient, network, generator)}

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
        steps, size = self.budget(target.rows)
        epoch, stream = target.rows // size, Batches(target.rows, size, generator)
        seed, weights = draw_seed(generator), kl_weight * self._kl_shares(steps, epoch)
        estimator, reuse = self._estimator(target, generator), known(self.reuse_noise)

        def found(parameters: Tensor, draws: int) -> MeanField:
            mu, rho = parameters.chunk(2)
            return self._found(mu, softplus(rho), kl_weight, draws, seed)

        patience = self.patience if self.early_stopping else math.inf
        callback = validation and EarlyStopping(
            validation, parameters, patience, lambda at: found(at, _VALIDATION_DRAWS).sample()[0]
        )
        state, history = adam.start(parameters[None]), []
        schedule = adam.schedule(steps, self._rate)
        # Each block has a fixed cost, but reused noise takes memory for each step in it.
        length = 100 if reuse else 500
        between_checks = epoch * math.ceil(100 / epoch) if callback else length
        for block in progress(torch.arange(steps).split(between_checks), "fitting"):
            for part in block.split(length):
                noise = normals(target, len(part), self.samples, generator, reuse=reuse)
                arguments = (target, state, noise, schedule[part], weights[part], adam.DECAYS)
                state, values = elbo_steps(*arguments, stream, **estimator)
                history.append(values)
            if callback and callback(state[:, 0], int(block[-1]) + 1):
                break
        best = callback.best if callback and self.early_stopping else state[0, 0]
        return replace(
            found(best, known(self.draws)),
            history=torch.cat(history),
            validation_history=torch.tensor(callback.history).double() if callback else None,
            notes=(STOPPED_EARLY,) if self.early_stopping else (),
        )
