"""A likelihood for targets with many exact zeros."""

# mypy: disable-error-code="override"
import math
from collections.abc import Hashable
from dataclasses import field, replace
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import pydantic
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints, kl_divergence
from torch.nn.functional import logsigmoid

from ppl_mlp._internal.settings import Positive, Registry, settings
from ppl_mlp.encoding.targets import Amounts, Counts, Targets
from ppl_mlp.likelihoods.base import OUTPUT, Encoded, Likelihood, Parameters, Reported, Wrapper
from ppl_mlp.likelihoods.cdfs import is_discrete
from ppl_mlp.likelihoods.counts import Counting, NegativeBinomial, Poisson
from ppl_mlp.likelihoods.distributions import Shape, Unchecked
from ppl_mlp.likelihoods.positive import Gamma, LogLink, LogNormal, Weibull
from ppl_mlp.likelihoods.tails import log1mexp
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats

ZERO_HEAD, SIZE_HEAD = "zero", "size"

LARGEST_LOG_EVENTS = 40.0
"""The logarithm of the expected number of events is kept within this of 0, against overflow."""
_REDRAWS = 100
_FEWEST_ZEROS = 1e-3
"""The share of zeros is taken to be at least this, so that the rate of events is finite."""

_AMOUNTS: dict[str, type[Likelihood]] = {
    "gamma": Gamma,
    "log_normal": LogNormal,
    "weibull": Weibull,
}
_COUNTS: dict[str, type[Likelihood]] = {"poisson": Poisson, "negative_binomial": NegativeBinomial}
_BASES: Registry[Likelihood] = Registry("base of a hurdle", Counting | LogLink, _AMOUNTS | _COUNTS)
_Base = Annotated[Any, pydantic.BeforeValidator(_BASES.parse)]


class ZeroHurdle(Unchecked):
    """Gives 0 with the probability that `logits` say, and else a value of `base` other than 0."""

    def __init__(self, logits: Tensor, base: Any) -> None:
        super().__init__(np.broadcast_shapes(logits.shape, base.batch_shape))
        self.logits, self.base, self.truncated = logits, base, is_discrete(base)
        self.support = base.support if self.truncated else constraints.nonnegative

    @cached_property
    def log_kept(self) -> Tensor:
        """Return the log of the probability that `base` is not 0."""
        zero = self.logits.new_zeros(())
        return (-self.base.log_prob(zero).expm1()).log() if self.truncated else zero

    def log_prob(self, value: Tensor) -> Tensor:
        above = self.base.log_prob(value.where(value > 0, 1.0)) - self.log_kept
        return torch.where(value > 0, logsigmoid(-self.logits) + above, logsigmoid(self.logits))

    def moments_above_zero(self) -> tuple[Tensor, Tensor]:
        """Return the first two raw moments of a value that is not 0."""
        mean, kept = self.base.mean, self.log_kept.exp()
        return mean / kept, (self.base.variance + mean**2) / kept

    @property
    def mean(self) -> Tensor:
        return (-self.logits).sigmoid() * self.moments_above_zero()[0]

    @property
    def variance(self) -> Tensor:
        return (-self.logits).sigmoid() * self.moments_above_zero()[1] - self.mean**2

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """Redraw the zeros of a truncated count. Where they persist, 1 is almost certain."""
        values = self.base.sample(sample_shape)
        for _ in range(_REDRAWS if self.truncated else 0):
            if not (values == 0).any():
                break
            values = values.where(values > 0, self.base.sample(sample_shape))
        values = values.clamp(min=1) if self.truncated else values
        return values * (torch.rand_like(values) > self.logits.sigmoid())


@settings
class Hurdle(Wrapper):
    """A second head gives the logit of an exact zero, and `base` models the other values.

    `base` is a positive likelihood, or one of counts, which is then truncated at zero. An offset
    moves `base` alone.

    ``link="poisson"`` suits a total over an exposure, such as a policy's claims (Thorson 2018).
    The first head gives the expected number of events, ``n = rate * exp(f(x))``, and takes the
    offset. The second gives their size, through a positive `base`. A zero then has probability
    ``exp(-n)``, and the mean is proportional to `n`, and so to the exposure. If `rate` is None it
    follows the training rows' share of zeros, or is 1 with ``standardize=False``.
    """

    base: _Base = field(default=Gamma(), kw_only=False)
    link: Literal["logit", "poisson"] = "logit"
    rate: Positive | None = field(default=None, repr=False)

    link_name, has_odds = "log", False

    def __post_init__(self) -> None:
        if self.link == "poisson" and self.base.is_count:
            raise ValueError(
                f'Got link="poisson" with the base {type(self.base).__name__}; expected one of '
                f'amounts: {", ".join(_AMOUNTS)}. For counts, use likelihood="negative_binomial".'
            )

    @property
    def short_name(self) -> str:
        return f"zeros plus {self.base.short_name}"

    @property
    def description(self) -> str:
        falls = " that falls with the exposure" if self.link == "poisson" else ""
        return f"a hurdle, with a chance of exactly 0{falls}, and {self.base.short_name} above 0"

    def heads(self, outputs: int) -> dict[str, int]:
        return {OUTPUT: outputs, ZERO_HEAD if self.link == "logit" else SIZE_HEAD: outputs}

    def head_signs(self, outputs: int) -> dict[str, int | None]:
        return {head: -1 if head == ZERO_HEAD else 1 for head in self.heads(outputs)}

    def distribution(self, heads: Tensor, parameters: Parameters) -> dist.TorchDistribution:
        own, logits = heads.chunk(2, dim=-1)
        if self.link == "poisson":
            log_events, size = own + math.log(self.rate or 1.0), logits
            logits, log_events_if_any = _events(log_events)
            own = size + log_events_if_any / self._spread
        return ZeroHurdle(logits.squeeze(-1), self.base.distribution(own, parameters))

    @property
    def _spread(self) -> float:
        return float(np.ravel(getattr(self.base, "spread", None) or 1.0)[0])

    def encoding(self, targets: pd.DataFrame, standardize: bool, rows: Rows = Rows()) -> Encoded:
        encoding = (Counts if self.base.is_count else Amounts).learn(targets)
        if not (above := encoding.encode(targets)[:, 0] > 0).any():
            raise ValueError("y is 0 in every row; a hurdle needs some positive values.")
        rate = self.rate
        if self.link == "poisson" and standardize:
            offset = np.zeros(len(above)) if rows.offset is None else rows.offset
            zeros = max(np.average(~above, weights=rows.weight), _FEWEST_ZEROS)
            rate = rate or -math.log(zeros) / np.average(np.exp(offset), weights=rows.weight)
            rows = rows._replace(offset=_events(torch.tensor(offset + math.log(rate)))[1].numpy())
        base, _ = self.base.encoding(targets[above], standardize, rows.take(above))
        return replace(self, base=base, rate=rate), encoding

    def link_units(self, encoding: Targets) -> Floats:
        return np.ones(1) if self.link == "poisson" else self.base.link_units(encoding)

    def predictors(self, encoding: Targets, in_task: bool) -> dict[Hashable, Floats]:
        head, unit = (ZERO_HEAD, 1.0) if self.link == "logit" else (SIZE_HEAD, self._spread)
        found = Likelihood.predictors(self, encoding, in_task)
        found[f"{encoding.columns[0]}: {head}"] = np.array([0, unit])
        return found

    def reported(self, site: str, draws: Floats, encoding: Targets) -> Reported:
        return self.base.reported(site, draws, encoding)

    def response(self, y: Tensor) -> Tensor:
        if self.link == "poisson":
            return (((y > 0).to(y) + 0.5) / (self.rate or 1.0)).log()
        return self.base.response(y).where(y > 0, 0.0)

    def measure(self, distribution: ZeroHurdle) -> str:
        return "mass" if distribution.truncated else "mass at 0, density above"

    def divergence(self, p: ZeroHurdle, q: ZeroHurdle) -> Tensor:
        """A truncated count's information in its natural parameter is its variance."""
        zeros = kl_divergence(*(dist.Bernoulli(logits=each.logits) for each in (p, q)))
        if not p.truncated:
            return zeros + (-p.logits).sigmoid() * self.base.divergence(p.base, q.base)
        here, there = (b.logits if hasattr(b, "logits") else b.rate.log() for b in (p.base, q.base))
        first, second = p.moments_above_zero()
        return zeros + (-p.logits).sigmoid() * (second - first**2) * (there - here) ** 2 / 2

    def cdf(self, distribution: ZeroHurdle, value: Tensor) -> Tensor:
        above = (1 - self.base.cdf(distribution.base, value)) / distribution.log_kept.exp()
        return (1 - (-distribution.logits).sigmoid() * above.clamp(max=1)) * (value >= 0)

    def _log_tail(self, distribution: ZeroHurdle, value: Tensor, side: Tensor) -> Tensor:
        log_zero, log_rest = logsigmoid(distribution.logits), logsigmoid(-distribution.logits)
        past_zero = value >= 1 if distribution.truncated else value > 0
        tail = self.base.log_tail(distribution.base, value.where(past_zero, 1.0), side)
        if distribution.truncated:  # The base's own zeros leave its lower tail.
            log_own_zero = distribution.base.log_prob(value.new_zeros(()))
            tail = tail.where(side > 0, tail + log1mexp(log_own_zero - tail))
        tail = tail + log_rest - distribution.log_kept
        upper = tail.where(past_zero, log_rest).where(value >= 0, 0.0)
        lower = torch.logaddexp(log_zero, tail).where(past_zero, log_zero)
        return torch.where(side > 0, upper, lower.where(value >= 0, -torch.inf))

    def quantile(self, distribution: ZeroHurdle, level: float) -> Tensor:
        if distribution.truncated:
            return super().quantile(distribution, level)
        at_zero = distribution.logits.sigmoid().mean(0) >= level
        return self._quantile(distribution, level, distribution.base, at_zero).where(~at_zero, 0.0)


def _events(log_mean: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logit that a Poisson count is 0, and the logarithm of its mean if it is not."""
    log_mean = log_mean.clamp(-LARGEST_LOG_EVENTS, LARGEST_LOG_EVENTS)
    log_any = log1mexp(-log_mean.exp())
    return -log_mean.exp() - log_any, log_mean - log_any
