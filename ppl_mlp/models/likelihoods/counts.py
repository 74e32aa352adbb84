"""Likelihoods of counts."""

from collections.abc import Mapping
from dataclasses import field
from typing import Annotated

import pyro.distributions as dist
from torch import Tensor

from ppl_mlp.models.distributions import PreciseNegativeBinomial, PrecisePoisson
from ppl_mlp.models.likelihoods.base import FixedOrLearned, Likelihood, Plain
from ppl_mlp.models.scale_priors import LogNormal, ScalePrior
from ppl_mlp.settings import Positive, settings

CONCENTRATION = "concentration"


@settings
class Counting(Likelihood):
    """A count whose mean is ``baseline * exp(f(x))``."""

    baseline: Annotated[Positive | tuple[Positive, ...] | None, Plain] = None

    def _log_mean(self, heads: Tensor) -> Tensor:
        heads = heads.double()
        return heads + heads.new_tensor(self.baseline or 1.0).log()

    def response(self, y: Tensor) -> Tensor:
        return ((y + 0.5) / y.new_tensor(self.baseline or 1.0)).log()


@settings
class Poisson(Counting):
    """Counts whose variance equals their mean, ``baseline * exp(f(x))``.

    If `baseline` is None it is the training rows' mean count, or 1 with ``standardize=False``.
    """

    def distribution(
        self, heads: Tensor, parameters: Mapping[str, Tensor]
    ) -> dist.TorchDistribution:
        return PrecisePoisson(self._log_mean(heads).exp().squeeze(-1))


@settings
class NegativeBinomial(Counting):
    """Overdispersed counts: their variance is ``mean + mean**2 / concentration``.

    A number fixes `concentration`, and a prior infers it. The mean is as in `Poisson`.
    """

    concentration: FixedOrLearned = field(default=LogNormal(2.0, 2.0), kw_only=False)

    def priors(self) -> dict[str, ScalePrior]:
        learned = self.concentration
        return {CONCENTRATION: learned} if isinstance(learned, ScalePrior) else {}

    def distribution(
        self, heads: Tensor, parameters: Mapping[str, Tensor]
    ) -> dist.TorchDistribution:
        log_mean = self._log_mean(heads)
        if CONCENTRATION in parameters:
            count = parameters[CONCENTRATION].double()
        else:
            count = log_mean.new_tensor(self.concentration)
        return PreciseNegativeBinomial(
            count.squeeze(-1), logits=(log_mean - count.log()).squeeze(-1)
        )
