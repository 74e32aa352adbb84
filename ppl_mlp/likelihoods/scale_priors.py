"""Priors over a positive number, such as the sd of the noise."""

from abc import ABC, abstractmethod
from dataclasses import field, fields
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from ppl_mlp._internal.settings import Positive, Registry, settings


class ScalePrior(ABC):
    """A scale prior is a distribution on the positive half-line."""

    @abstractmethod
    def distribution(self, like: Tensor) -> dist.TorchDistribution:
        """Return the scalar Pyro distribution, in the dtype of `like`."""


@settings
class LogNormal(ScalePrior):
    """The logarithm is Gaussian, with mean `loc` and sd `scale`."""

    loc: float = field(default=0.0, kw_only=False)
    scale: Positive = field(default=1.0, kw_only=False)

    def distribution(self, like: Tensor) -> dist.TorchDistribution:
        return dist.LogNormal(like.new_tensor(self.loc), like.new_tensor(self.scale))


@settings
class HalfNormal(ScalePrior):
    """The value is the absolute value of a zero-mean Gaussian with sd `scale`."""

    scale: Positive = field(default=1.0, kw_only=False)

    def distribution(self, like: Tensor) -> dist.TorchDistribution:
        return dist.HalfNormal(like.new_tensor(self.scale))


@settings
class HalfCauchy(ScalePrior):
    """The value is the absolute value of a Cauchy variable; `scale` is its median."""

    scale: Positive = field(default=1.0, kw_only=False)

    def distribution(self, like: Tensor) -> dist.TorchDistribution:
        return dist.HalfCauchy(like.new_tensor(self.scale))


SCALE_PRIORS: Registry[ScalePrior] = Registry(
    "scale prior",
    ScalePrior,
    {"log_normal": LogNormal, "half_normal": HalfNormal, "half_cauchy": HalfCauchy},
)


def parse_scale_prior(value: Any) -> ScalePrior:
    """Parse as `SCALE_PRIORS.parse` does, but also take Pyro's distributions of those names."""
    cls: Any
    for cls in SCALE_PRIORS.classes.values():
        if isinstance(value, getattr(torch.distributions, cls.__name__)):
            return cls(*(float(getattr(value, option.name)) for option in fields(cls)))
    return SCALE_PRIORS.parse(value)
