"""Likelihoods of positive amounts, such as wages, claims and durations, and their log link."""

# mypy: disable-error-code="override"
import math
from dataclasses import field, replace
from typing import ClassVar

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ppl_mlp._internal.settings import Positive, settings
from ppl_mlp.encoding.targets import Positives, Targets
from ppl_mlp.likelihoods import scale_priors
from ppl_mlp.likelihoods.base import (
    NOISE,
    FixedOrLearned,
    Likelihood,
    Parameter,
    Parameters,
    PerOutput,
    Reported,
)
from ppl_mlp.likelihoods.distributions import Shape, Unchecked
from ppl_mlp.likelihoods.tails import log1mexp
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats
from ppl_mlp.rows.weighted import mean_and_sd

_INVERSE_SHAPE = "inverse_shape"
_LOG_SPAN = 40.0
"""The link is exact over this range of logarithms, which is a factor of 2e17."""


def log_range(high: float | None) -> tuple[float, float]:
    """Return the logarithms between which the link is exact."""
    return (-math.inf, math.inf) if high is None else (math.log(high) - _LOG_SPAN, math.log(high))


def limited(log_mean: Tensor, high: float | None) -> Tensor:
    """Make a mean linear above `high`, and a reciprocal far below, so that none overflows."""
    if high is None:
        return log_mean
    inside = log_mean.clamp(*log_range(high))
    return inside + (log_mean - inside).relu().log1p() - (inside - log_mean).relu().log1p()


@settings
class LogLink(Likelihood):
    """Models a positive target around ``baseline * exp(spread * f(x))``, with relative noise.

    `fit` standardises on the log scale: it sets `baseline` to the targets' geometric mean, and
    `spread` to the sd of their logarithms if that is below 1. A prior on `noise` applies to
    ``noise / spread``. Above `high`, if that is given, the centre grows linearly with ``f(x)``.
    """

    noise: FixedOrLearned = field(default=scale_priors.LogNormal(-1.0, 1.5), kw_only=False)
    baseline: PerOutput = None
    spread: PerOutput = None
    high: Positive | None = None

    link_name, encoder = "log", Positives
    _per_output: ClassVar[tuple[str, ...]] = ("noise", "baseline", "spread")

    def parameters(self) -> dict[str, Parameter]:
        if isinstance(self.noise, scale_priors.ScalePrior):
            return {NOISE: self.noise}
        return {NOISE: (np.asarray(self.noise) / np.asarray(self.spread or 1.0)).tolist()}

    def centred(self, y: Floats, rows: Rows) -> Likelihood:
        offset = 0 if rows.offset is None else rows.offset[:, None]
        mean, sd = mean_and_sd(np.log(y) - offset, rows.weight)
        spread = self.spread or tuple(np.where(sd > 1e-6, sd.clip(max=1), 1.0))
        return replace(self, baseline=self.baseline or tuple(np.exp(mean)), spread=spread)

    def link_units(self, encoding: Targets | None) -> Floats:
        return np.ravel(self.spread or 1.0)

    def reported(self, site: str, draws: Floats, encoding: Targets) -> Reported:
        return Likelihood.reported(self, NOISE, draws, encoding)

    def support(self, distribution: Distribution) -> constraints.Constraint:
        return constraints.positive

    def response(self, y: Tensor) -> Tensor:
        return (y / y.new_tensor(self.baseline or 1.0)).log() / y.new_tensor(self.spread or 1.0)

    def _log_centre_and_noise(self, heads: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        spread, baseline = (heads.new_tensor(each or 1.0) for each in (self.spread, self.baseline))
        log_centre = limited(baseline.log() + spread * heads, self.high)
        return log_centre.squeeze(-1), (spread * noise).squeeze(-1)


@settings
class LogNormal(LogLink):
    """The target's logarithm is Gaussian, with sd `noise`. The network gives the median.

    Predictions are of the target itself, so `mean` is its arithmetic mean. See `LogLink`.
    """

    short_name = "log-normal"

    def distribution(self, heads: Tensor, parameters: Parameters) -> dist.TorchDistribution:
        return dist.LogNormal(*self._log_centre_and_noise(heads, parameters[NOISE]))


class PreciseGamma(dist.Gamma):
    """Scores positive values in double precision, and without `xlogy`, which is slow to trace."""

    def log_prob(self, value: Tensor) -> Tensor:
        shape, rate, value = self.concentration, self.rate, value.double()
        return shape * rate.log() + (shape - 1) * value.log() - rate * value - shape.lgamma()

    def with_precision(self, precision: Tensor) -> "PreciseGamma":
        return PreciseGamma(self.concentration * precision, self.rate * precision, False)


@settings
class Gamma(LogLink):
    """The target is gamma distributed, and the network gives its mean. See `LogLink`.

    `noise` is the coefficient of variation, so the gamma's shape is ``1 / noise**2``.
    """

    short_name = "gamma"

    def distribution(self, heads: Tensor, parameters: Parameters) -> dist.TorchDistribution:
        log_mean, noise = self._log_centre_and_noise(heads.double(), parameters[NOISE].double())
        return PreciseGamma(noise**-2, noise**-2 * (-log_mean).exp())


class PreciseWeibull(Unchecked):
    """A Weibull distribution that works with logarithms throughout. Its shape is ``1 / noise``."""

    support = constraints.positive

    def __init__(self, log_scale: Tensor, noise: Tensor) -> None:
        super().__init__(np.broadcast_shapes(log_scale.shape, noise.shape))
        self.log_scale, self.noise = log_scale, noise

    def log_hazard(self, value: Tensor) -> Tensor:
        """Return the logarithm of the cumulative hazard up to `value`."""
        return (value.double().log() - self.log_scale) / self.noise

    def log_prob(self, value: Tensor) -> Tensor:
        z = self.log_hazard(value)
        return z - z.exp() - self.noise.log() - value.double().log()

    def cdf(self, value: Tensor) -> Tensor:
        return -(-self.log_hazard(value).exp()).expm1()

    def log_tail(self, value: Tensor, side: Tensor) -> Tensor:
        log_survival = -self.log_hazard(value).exp()
        return torch.where(side > 0, log_survival, log1mexp(log_survival))

    def capped_mean(self, cap: Tensor) -> Tensor:
        return self.mean * torch.special.gammainc(self.noise, self.log_hazard(cap).exp())

    @property
    def mean(self) -> Tensor:
        return (self.log_scale + (1 + self.noise).lgamma()).exp()

    @property
    def variance(self) -> Tensor:
        log_ratio = (1 + 2 * self.noise).lgamma() - 2 * (1 + self.noise).lgamma()
        return self.mean**2 * log_ratio.expm1()

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        hazard = self.log_scale.new_empty(self._extended_shape(sample_shape)).exponential_()
        return (self.log_scale + self.noise * hazard.log()).exp().detach()


@settings
class Weibull(LogLink):
    """The target is a Weibull time, and the network gives its scale. See `LogLink`.

    The Weibull's shape is ``1 / noise``, so a `noise` of 1 is a constant hazard, and less is one
    that rises with time. This is the accelerated failure time model.
    """

    noise: FixedOrLearned = field(default=scale_priors.LogNormal(0.0, 1.5), kw_only=False)

    def parameters(self) -> dict[str, Parameter]:
        # Methods hold a site called `NOISE` low while they start. Here that would overflow, since
        # the log density falls exponentially. Any other site starts at its prior's centre.
        return {_INVERSE_SHAPE: LogLink.parameters(self)[NOISE]}

    def distribution(self, heads: Tensor, parameters: Parameters) -> dist.TorchDistribution:
        noise = parameters[_INVERSE_SHAPE].double()
        return PreciseWeibull(*self._log_centre_and_noise(heads.double(), noise))

    def divergence(self, p: PreciseWeibull, q: PreciseWeibull) -> Tensor:
        """Return the Kullback-Leibler divergence of the logarithms, which are Gumbel variables."""
        ratio, shift = p.noise / q.noise, (p.log_scale - q.log_scale) / q.noise
        hazard = (shift + (1 + ratio).lgamma()).exp()
        return hazard - 1 - shift - ratio.log() + np.euler_gamma * (ratio - 1)
