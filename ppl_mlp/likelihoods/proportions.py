"""Likelihoods of successes out of trials, and of shares between 0 and 1."""

# mypy: disable-error-code="override"
from dataclasses import field, replace
from typing import Any, ClassVar

import numpy as np
import pyro.distributions as dist
import torch
from scipy.special import betainc
from torch import Tensor
from torch.distributions import Distribution, constraints
from torch.nn.functional import logsigmoid

from ppl_mlp._internal.settings import settings
from ppl_mlp.encoding.targets import Counts, Proportions, Targets
from ppl_mlp.likelihoods.base import FixedOrLearned, Likelihood, Parameter, Parameters, PerOutput
from ppl_mlp.likelihoods.cdfs import by_scipy
from ppl_mlp.likelihoods.counts import CONCENTRATION
from ppl_mlp.likelihoods.scale_priors import LogNormal
from ppl_mlp.likelihoods.tails import beta_tail
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats
from ppl_mlp.rows.weighted import mean_and_sd


@settings
class LogitLink(Likelihood):
    """Models a mean share whose odds are ``baseline * exp(f(x))``.

    If `baseline` is None it is the training rows' odds, or 1 with ``standardize=False``.
    """

    baseline: PerOutput = None

    link_name = "logit"
    _per_output: ClassVar[tuple[str, ...]] = ("baseline", "concentration")

    def centred(self, y: Floats, rows: Rows) -> Likelihood:
        offset = 0.0 if rows.offset is None else mean_and_sd(rows.offset, rows.weight)[0]
        return replace(self, baseline=self.baseline or tuple(self._odds(y, rows) / np.exp(offset)))

    def _odds(self, y: Floats, rows: Rows) -> Floats:
        mean = mean_and_sd(y, rows.weight)[0]
        return mean / (1 - mean)

    def _logits(self, heads: Tensor) -> Tensor:
        heads = heads.double()
        return (heads + heads.new_tensor(self.baseline or 1.0).log()).squeeze(-1)

    def response(self, y: Tensor) -> Tensor:
        return y.logit(eps=0.02) - y.new_tensor(self.baseline or 1.0).log()


class PreciseBinomial(dist.Binomial):
    def log_prob(self, value: Tensor) -> Tensor:
        successes, trials = value.double(), self.total_count
        failures = trials - successes
        ways = (trials + 1).lgamma() - (successes + 1).lgamma() - (failures + 1).lgamma()
        return ways + successes * logsigmoid(self.logits) + failures * logsigmoid(-self.logits)

    def log_tail(self, value: Tensor, side: Tensor) -> Tensor:
        return beta_tail(value.double() + 1, self.total_count - value, self.logits, -side)


@settings
class Binomial(LogitLink):
    """The target counts successes out of `fit`'s `trials`, and the network gives their log odds.

    If `baseline` is None it is the training rows' odds, or 1 with ``standardize=False``.
    """

    encoder, takes_trials = Counts, True

    def check_rows(self, rows: Rows, targets: Targets) -> None:
        Likelihood.check_rows(self, rows, targets)
        y = rows.y.reshape(rows.rows, -1)
        if rows.trials is None:
            if (y > 1).any():
                raise ValueError(
                    f"y holds {y[y > 1][0]:g} successes, but no trials were given. Pass trials=, "
                    "as an array or the name of a column of X."
                )
        elif (over := y.amax(1) > rows.trials).any():
            raise ValueError(
                f"y holds {y[over][0].max():g} successes out of {rows.trials[over][0]:g} trials; "
                "expected at most the trials, which count the successes and the failures together."
            )
        elif rows.censored is not None and ((rows.censored > 0) & (rows.y == rows.trials)).any():
            raise ValueError("A target equals its trials, so it cannot be censored above.")

    def for_rows(self, distribution: PreciseBinomial, rows: Rows, row_dims: int) -> Distribution:
        if rows.trials is not None:
            trials = rows.trials.to(logits := distribution.logits)[(..., *[None] * row_dims)]
            distribution = PreciseBinomial(trials, logits=logits, validate_args=False)
        return Likelihood.for_rows(self, distribution, rows, row_dims)

    def _odds(self, y: Floats, rows: Rows) -> Floats:
        trials = 1.0 if rows.trials is None else mean_and_sd(rows.trials, rows.weight)[0]
        successes, least = mean_and_sd(y, rows.weight)[0], 0.5 / len(y)
        return successes.clip(min=least) / (trials - successes).clip(min=least)

    def distribution(self, heads: Tensor, parameters: Parameters) -> dist.TorchDistribution:
        """Return the distribution of one trial, to which `for_rows` gives each row's number."""
        logits = self._logits(heads)
        return PreciseBinomial(logits.new_ones(()), logits=logits, validate_args=False)

    def support(self, distribution: Distribution) -> constraints.Constraint:
        return constraints.nonnegative_integer

    def divergence(self, p: PreciseBinomial, q: PreciseBinomial) -> Tensor:
        information = p.total_count * p.logits.sigmoid() * (-p.logits).sigmoid()
        return 0.5 * information * (q.logits - p.logits) ** 2

    def cdf(self, distribution: PreciseBinomial, value: Tensor) -> Tensor:
        trials, count = distribution.total_count, value.floor()
        failure = (-distribution.logits).sigmoid()
        inside = by_scipy(betainc, (trials - count).clamp(min=1), count.clamp(min=0) + 1, failure)
        return inside.masked_fill(count >= trials, 1.0).masked_fill(count < 0, 0.0)


class PreciseBeta(dist.Beta):
    def log_prob(self, value: Tensor) -> Tensor:
        a, b, value = self.concentration1, self.concentration0, value.double()
        log_beta = a.lgamma() + b.lgamma() - (a + b).lgamma()
        return (a - 1) * value.log() + (b - 1) * (-value).log1p() - log_beta

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Stay strictly between 0 and 1, in single precision too."""
        single = torch.finfo(torch.float32)
        return super().sample(sample_shape).clamp(single.tiny, 1 - single.eps)

    def log_tail(self, value: Tensor, side: Tensor) -> Tensor:
        logit = value.double().log() - (-value.double()).log1p()
        return beta_tail(self.concentration1, self.concentration0, logit, side)


@settings
class Beta(LogitLink):
    """The target is a share strictly between 0 and 1, and the network gives the logit of its mean.

    Its variance is ``mean * (1 - mean) / (1 + concentration)`` (Ferrari and Cribari-Neto 2004). A
    number fixes `concentration`, and a prior infers it. `baseline` is as in `Binomial`.
    """

    concentration: FixedOrLearned = field(default=LogNormal(2.0, 2.0), kw_only=False)

    encoder = Proportions

    def parameters(self) -> dict[str, Parameter]:
        return {CONCENTRATION: self.concentration}

    def distribution(self, heads: Tensor, parameters: Parameters) -> dist.TorchDistribution:
        logits, total = self._logits(heads), parameters[CONCENTRATION].double().squeeze(-1)
        shapes = total * logits.sigmoid(), total * (-logits).sigmoid()
        return PreciseBeta(*shapes, validate_args=False)

    def cdf(self, distribution: PreciseBeta, value: Tensor) -> Tensor:
        shapes = distribution.concentration1, distribution.concentration0
        return by_scipy(betainc, *shapes, value.clamp(0, 1))

    def quantile(self, distribution: PreciseBeta, level: float) -> Tensor:
        return LogitLink.quantile(self, distribution, level).clamp(0, 1)
