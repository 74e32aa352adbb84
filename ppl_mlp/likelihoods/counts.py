"""Likelihoods of counts."""

# mypy: disable-error-code="override"
from dataclasses import field, replace
from typing import ClassVar

import numpy as np
import pyro.distributions as dist
from torch import Tensor

from ppl_mlp._internal.settings import Positive, settings
from ppl_mlp.encoding.targets import Counts
from ppl_mlp.likelihoods.base import FixedOrLearned, Likelihood, Parameter, Parameters, PerOutput
from ppl_mlp.likelihoods.positive import limited
from ppl_mlp.likelihoods.scale_priors import LogNormal
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats
from ppl_mlp.rows.weighted import mean_and_sd

CONCENTRATION = "concentration"


# In single precision, the log factorial of a count in the thousands is off by 0.01.


class PrecisePoisson(dist.Poisson):
    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(value.double())


class PreciseNegativeBinomial(dist.NegativeBinomial):
    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(value.double())


@settings
class Counting(Likelihood):
    """Models a count whose mean is ``baseline * exp(f(x))``.

    Above `high`, if that is given, the mean grows linearly with ``f(x)``.
    """

    baseline: PerOutput = None
    high: Positive | None = None

    link_name, encoder, is_count, has_odds = "log", Counts, True, False
    _per_output: ClassVar[tuple[str, ...]] = ("baseline", "concentration")

    def centred(self, y: Floats, rows: Rows) -> Likelihood:
        exposure = 1.0 if rows.offset is None else mean_and_sd(np.exp(rows.offset), rows.weight)[0]
        means = mean_and_sd(y, rows.weight)[0].clip(min=0.5 / len(y)) / exposure
        return replace(self, baseline=self.baseline or tuple(means))

    def _log_mean(self, heads: Tensor) -> Tensor:
        heads = heads.double()
        return limited(heads + heads.new_tensor(self.baseline or 1.0).log(), self.high)

    def response(self, y: Tensor) -> Tensor:
        return ((y + 0.5) / y.new_tensor(self.baseline or 1.0)).log()


@settings
class Poisson(Counting):
    """Models counts whose variance equals their mean, ``baseline * exp(f(x))``.

    If `baseline` is None it is the training rows' mean count, or 1 with ``standardize=False``.
    """

    def distribution(self, heads: Tensor, parameters: Parameters) -> dist.TorchDistribution:
        return PrecisePoisson(self._log_mean(heads).exp().squeeze(-1))


@settings
class NegativeBinomial(Counting):
    """Models overdispersed counts, whose variance is ``mean + mean**2 / concentration``.

    A number fixes `concentration`, and a prior infers it. The mean is as in `Poisson`.
    """

    concentration: FixedOrLearned = field(default=LogNormal(2.0, 2.0), kw_only=False)

    short_name = "negative binomial"

    def parameters(self) -> dict[str, Parameter]:
        return {CONCENTRATION: self.concentration}

    def distribution(self, heads: Tensor, parameters: Parameters) -> dist.TorchDistribution:
        log_mean, count = self._log_mean(heads), parameters[CONCENTRATION].double()
        logits = log_mean - count.log()
        return PreciseNegativeBinomial(count.squeeze(-1), logits=logits.squeeze(-1))

    def divergence(self, p: dist.NegativeBinomial, q: dist.NegativeBinomial) -> Tensor:
        """The mean is orthogonal to the concentration, which a network's curvature leaves out."""
        return 0.5 * p.total_count * p.logits.sigmoid() * (q.mean / p.mean).log() ** 2
