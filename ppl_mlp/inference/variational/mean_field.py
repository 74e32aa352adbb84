"""What the mean-field methods share: where they start, and whether they temper."""

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated

import pydantic
import torch
from torch import Tensor

from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.settings import Auto, Count, CountOrZero, Positive, known, settings
from ppl_mlp.density import Target
from ppl_mlp.findings import Finding
from ppl_mlp.inference.noise import draw_seeds
from ppl_mlp.inference.optim.batches import GradientMethod, IndependentBatches
from ppl_mlp.inference.optim.starts import CLOSE, LOOSE, InitScales, warm_starts
from ppl_mlp.inference.optim.stopping import held_out
from ppl_mlp.inference.results import MeanField, scheme_for
from ppl_mlp.inference.traits import Traits
from ppl_mlp.inference.variational.elbo import residual

_CLEAR_GAIN = 0.15
"""The gain, in nats per validation row, that a tempered fit must exceed, as it must its standard
error. A heuristic that favours the untempered posterior.
"""
_CONVERGED = 0.04
"""The largest `residual` of a converged fit: a typical mean is a fifth of an sd from its best."""
_PROBES = 32, 4
"""The minibatches that estimate the residual, and the pairs of draws on each."""


@settings
class MeanFieldMethod(GradientMethod):
    """Fits an independent Gaussian to each coordinate. See `SVI` for the options."""

    kl_weight: Positive | Auto = "auto"
    warm_start: CountOrZero = 1000
    initial_sd: Annotated[float, pydantic.Field(gt=0, le=10)] = 0.01
    draws: Count | Auto = "auto"
    trials: tuple[Positive, ...] | Auto = "auto"
    reuse_noise: bool | Auto = "auto"

    def _run(self, target: Target, generator: torch.Generator, progress: Progress) -> MeanField:
        found = self._fit(target, *self._begin(target, generator, progress), generator, progress)
        return self._checked(target, found, generator)

    def _checked(self, target: Target, found: MeanField, generator: torch.Generator) -> MeanField:
        """Add a finding if the ELBO clearly still has a slope.

        Its history cannot tell, since that flattens as the learning rate falls to zero. A wide
        network is exempt: it is trained for a budget, and its sds are not expected to settle.
        """
        if Traits.of(target).wide:
            return found
        steps, size = self.budget(target.rows)
        stream = IndependentBatches(target.rows, size, generator)
        seeds = draw_seeds(generator, *_PROBES)
        square, error = residual(target, found.mean, found.sd, found.kl_weight, stream, seeds)
        if not square - 3 * error > _CONVERGED:
            return found
        more = max(4 * steps, 20_000)
        finding = Finding.fault("not_converged", steps=steps, slope=square**0.5, more=more)
        return replace(found, findings=(finding,))

    @abstractmethod
    def _fit(
        self,
        target: Target,
        kl_weight: float,
        parameters: Tensor,
        generator: torch.Generator,
        progress: Progress,
    ) -> MeanField:
        """Maximise the ELBO from `parameters`, which are as `_parameters` returns them."""

    def _begin(
        self, target: Target, generator: torch.Generator, progress: Progress
    ) -> tuple[float, Tensor]:
        """Return the KL weight and the initial variational parameters."""
        given = None if self.kl_weight == "auto" else self.kl_weight
        if target.resumed and target.start is not None:
            return given or 1.0, self._parameters(target.initial(1, generator)[0], target.start.sd)
        trial = self._try_tempering(target, generator, progress) if self.trials else None
        if trial and given in (None, trial.kl_weight):
            # Going on from the validated fit keeps to its optimum; a new start may find another.
            return trial.kl_weight, self._parameters(trial.mean)
        return given or 1.0, self._warm(target, generator, progress, LOOSE)

    def _found(
        self, mean: Tensor, sd: Tensor, kl_weight: float, draws: int, seed: int
    ) -> MeanField:
        return MeanField(
            mean=mean.clone(),
            sd=sd,
            draws=draws,
            scheme=scheme_for(draws, len(mean), len(mean)),
            seed=seed,
            scales="fitted",
            kl_weight=kl_weight,
            chosen={"kl_weight": kl_weight},
        )

    def _warm(
        self, target: Target, generator: torch.Generator, progress: Progress, scales: InitScales
    ) -> Tensor:
        (mode,) = warm_starts(target, 1, self.warm_start, generator, progress, scales)
        return self._parameters(mode)

    def _parameters(self, mu: Tensor, sd: Tensor | None = None) -> Tensor:
        """Concatenate `mu` and ``rho = softplus^-1(sd)``. A pruned weight gets `initial_sd`."""
        fresh = torch.full_like(mu, self.initial_sd)
        sd = fresh if sd is None else sd.to(mu).where(sd.to(mu) > 0, fresh)
        return torch.cat([mu, sd + torch.log(-torch.expm1(-sd))])

    def _try_tempering(
        self, target: Target, generator: torch.Generator, progress: Progress
    ) -> MeanField | None:
        """Return the best tempered fit on validation rows, if it clearly beats the untempered."""
        fits, scores = [], []
        with target.validating(generator) as (training, validation):
            for number, weight in enumerate((1.0, *known(self.trials))):
                start = self._warm(training, generator, progress, LOOSE if number < 2 else CLOSE)
                fits.append(self._fit(training, weight, start, generator, progress))
                scores.append(held_out(validation, fits[-1].sample()[0]))
        best = int(torch.stack(scores).mean(1).nan_to_num(-torch.inf).argmax())
        gain = scores[best] - scores[0]
        return fits[best] if gain.mean() > max(_CLEAR_GAIN, gain.std() / len(gain) ** 0.5) else None
