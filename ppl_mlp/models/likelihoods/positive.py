"""Likelihoods of positive amounts, such as wages, claims and durations."""

from dataclasses import field, replace
from typing import ClassVar

import numpy as np
import pandas as pd
import pyro.distributions as dist
from torch import Tensor
from torch.distributions import Distribution, constraints

from ppl_mlp._internal.settings import settings
from ppl_mlp.data.rows import RowValues, mean_and_sd
from ppl_mlp.data.targets import Positives, Targets
from ppl_mlp.models import scale_priors
from ppl_mlp.models.distributions import PreciseGamma
from ppl_mlp.models.likelihoods.base import Likelihood, Parameter, Parameters
from ppl_mlp.models.likelihoods.continuous import NOISE
from ppl_mlp.models.likelihoods.options import FixedOrLearned, PerOutput


@settings
class LogLink(Likelihood):
    """Models a positive target around ``baseline * exp(spread * f(x))``, with relative noise.

    `fit` standardises on the log scale: it sets `baseline` to the targets' geometric mean, and
    `spread` to the sd of their logarithms if that is below 1. A prior on `noise` applies to
    ``noise / spread``.
    """

    noise: FixedOrLearned = field(default=scale_priors.LogNormal(-1.0, 1.5), kw_only=False)
    baseline: PerOutput = None
    spread: PerOutput = None

    _per_output: ClassVar[tuple[str, ...]] = ("noise", "baseline", "spread")

    def parameters(self) -> dict[str, Parameter]:
        if isinstance(self.noise, scale_priors.ScalePrior):
            return {NOISE: self.noise}
        return {NOISE: (np.asarray(self.noise) / np.asarray(self.spread or 1.0)).tolist()}

    def encoding(
        self, targets: pd.DataFrame, standardize: bool, rows: RowValues = RowValues()
    ) -> tuple[Likelihood, Targets]:
        encoding = Positives.learn(targets)
        logs = np.log(encoding.encode(targets))
        if not standardize:
            return self, encoding
        offset = 0 if rows.offset is None else rows.offset[:, None]
        mean, sd = mean_and_sd(logs - offset, rows.weight)
        spread = self.spread or tuple(np.where(sd > 1e-6, sd.clip(max=1), 1.0))
        return replace(self, baseline=self.baseline or tuple(np.exp(mean)), spread=spread), encoding

    def output_unit(self, encoding: Targets) -> float:
        return float(np.ravel(self.spread or 1.0)[0])

    def support(self, distribution: Distribution) -> constraints.Constraint:
        return constraints.positive

    def response(self, y: Tensor) -> Tensor:
        return (y / y.new_tensor(self.baseline or 1.0)).log() / y.new_tensor(self.spread or 1.0)

    def _log_centre_and_noise(self, heads: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        spread, baseline = (heads.new_tensor(each or 1.0) for each in (self.spread, self.baseline))
        return (baseline.log() + spread * heads).squeeze(-1), (spread * noise).squeeze(-1)


@settings
class LogNormal(LogLink):
    """The target's logarithm is Gaussian, with sd `noise`. The network gives the median.

    Predictions are of the target itself, so `mean` is its arithmetic mean. See `LogLink`.
    """

    def distribution(self, heads: Tensor, parameters: Parameters) -> dist.TorchDistribution:
        return dist.LogNormal(*self._log_centre_and_noise(heads, parameters[NOISE]))


@settings
class Gamma(LogLink):
    """The target is gamma distributed, and the network gives its mean. See `LogLink`.

    `noise` is the coefficient of variation, so the gamma's shape is ``1 / noise**2``.
    """

    def distribution(self, heads: Tensor, parameters: Parameters) -> dist.TorchDistribution:
        log_mean, noise = self._log_centre_and_noise(heads.double(), parameters[NOISE].double())
        return PreciseGamma(noise**-2, noise**-2 * (-log_mean).exp())
