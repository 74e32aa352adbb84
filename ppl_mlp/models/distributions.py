"""The few distributions that Pyro lacks."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints
from torch.nn.functional import logsigmoid

from ppl_mlp.models.cdfs import is_discrete

Shape = torch.Size | list[int] | tuple[int, ...]

_REDRAWS = 100


class Unchecked(dist.TorchDistribution):
    """Skips torch's validation, since settings and encodings have checked the inputs."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support: constraints.Constraint = constraints.real

    def __init__(self, batch_shape: Sequence[int], event_shape: Sequence[int] = ()) -> None:
        super().__init__(torch.Size(batch_shape), torch.Size(event_shape), validate_args=False)


class TwoGaussians(Unchecked):
    """This is a mixture of two zero-mean Gaussians, for each element of `like`."""

    def __init__(self, pi: float, scales: tuple[float, float], like: Tensor) -> None:
        super().__init__(like.shape)
        self.pi, self.scales, self._like = pi, scales, like

    def log_joint(self, value: Tensor) -> list[Tensor]:
        """Return ``log p(value, component)`` for each of the two components."""
        return [
            math.log(share / (scale * math.sqrt(2 * math.pi))) - 0.5 * (value / scale) ** 2
            for share, scale in zip((self.pi, 1 - self.pi), self.scales, strict=True)
        ]

    def log_prob(self, value: Tensor) -> Tensor:
        return torch.logaddexp(*self.log_joint(value))

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        like = self._like.expand(self._extended_shape(sample_shape))
        return torch.randn_like(like) * torch.where(torch.rand_like(like) < self.pi, *self.scales)


class Margins(Unchecked):
    """This is the hinge pseudo-likelihood of a class index, given ``(..., units)`` `margins`."""

    def __init__(self, margins: Tensor, penalty: float) -> None:
        super().__init__(margins.shape[:-1])
        self.margins, self.penalty = margins, penalty

    @staticmethod
    def signs(labels: Tensor, units: int) -> Tensor:
        """Return 1 for each label's unit and -1 for the rest. A single unit stands for class 1."""
        own = torch.arange(units, device=labels.device) + (units == 1)
        return 2 * (labels[..., None] == own).to(labels.dtype) - 1

    @property
    def scores(self) -> Tensor:
        """Return one score for each class, as ``(..., classes)``."""
        margins = self.margins
        return margins if margins.shape[-1] > 1 else torch.cat([-margins, margins], dim=-1)

    def log_prob(self, value: Tensor) -> Tensor:
        signs = self.signs(value, self.margins.shape[-1])
        return -self.penalty * (1 - signs * self.margins).relu().sum(-1)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """There is no noise to draw: this is the class with the highest score."""
        return self.scores.argmax(-1).expand(self._extended_shape(sample_shape))


class Joint(Unchecked):
    """Joins independent scalar `parts` in a vector. A NaN is missing, and adds 0 to `log_prob`."""

    def __init__(self, parts: Sequence[Distribution]) -> None:
        super().__init__(parts[0].batch_shape, (len(parts),))
        self.parts = parts

    def log_prob(self, value: Tensor) -> Tensor:
        terms = [
            torch.where(y.isnan(), 0.0, part.log_prob(y.nan_to_num(0.0)))
            for part, y in zip(self.parts, value.unbind(-1), strict=True)
        ]
        return sum(terms[1:], terms[0])

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return torch.stack([part.sample(sample_shape).double() for part in self.parts], dim=-1)


class SoftCategorical(dist.OneHotCategorical):
    """Scores a vector of class probabilities by its cross-entropy."""

    def log_prob(self, value: Tensor) -> Tensor:
        return (value * self.logits).sum(-1)


# In single precision, the log factorial of a count in the thousands is off by 0.01.


class PrecisePoisson(dist.Poisson):
    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(value.double())


class PreciseNegativeBinomial(dist.NegativeBinomial):
    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(value.double())


class PreciseGamma(dist.Gamma):
    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(value.double())

    def with_precision(self, precision: Tensor) -> "PreciseGamma":
        return PreciseGamma(self.concentration * precision, self.rate * precision, False)


class PreciseBinomial(dist.Binomial):
    def log_prob(self, value: Tensor) -> Tensor:
        successes, trials = value.double(), self.total_count
        failures = trials - successes
        ways = (trials + 1).lgamma() - (successes + 1).lgamma() - (failures + 1).lgamma()
        return ways + successes * logsigmoid(self.logits) + failures * logsigmoid(-self.logits)


class PreciseBeta(dist.Beta):
    def log_prob(self, value: Tensor) -> Tensor:
        a, b, value = self.concentration1, self.concentration0, value.double()
        log_beta = a.lgamma() + b.lgamma() - (a + b).lgamma()
        return (a - 1) * value.log() + (b - 1) * (-value).log1p() - log_beta

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Stay strictly between 0 and 1, in single precision too."""
        single = torch.finfo(torch.float32)
        return super().sample(sample_shape).clamp(single.tiny, 1 - single.eps)


class UnrolledMultivariateNormal(dist.MultivariateNormal):
    """Solves its triangular system by forward substitution, which the compiled path can trace."""

    def log_prob(self, value: Tensor) -> Tensor:
        root, rest, terms = self.scale_tril, value - self.loc, []
        for i in range(size := self.event_shape[0]):
            z = rest[..., 0] / root[..., i, i]
            terms.append(-0.5 * z * z - root[..., i, i].log())
            if i + 1 < size:
                rest = rest[..., 1:] - z[..., None] * root[..., i + 1 :, i]
        return sum(terms[1:], terms[0]) - size * math.log(2 * math.pi) / 2

    def with_precision(self, precision: Tensor) -> "UnrolledMultivariateNormal":
        root = self.scale_tril * precision.to(self.loc).rsqrt()[:, None, None]
        return UnrolledMultivariateNormal(self.loc, scale_tril=root, validate_args=False)


class PreciseWeibull(Unchecked):
    """This Weibull distribution works with logarithms throughout. Its shape is ``1 / noise``."""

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
