"""What every likelihood is, and the types of their options."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import pydantic
import pyro.distributions as dist
from torch import Tensor

from ppl_mlp.models.layers import OUTPUT
from ppl_mlp.models.scale_priors import ScalePrior, parse_scale_prior
from ppl_mlp.settings import Positive


def _plain(value: Any) -> Any:
    """Arrays, tensors and Series as Python's own numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _numbers_or_prior(value: Any) -> Any:
    value = _plain(value)
    if value is None or isinstance(value, int | float | list | tuple):
        return value
    return parse_scale_prior(value)


Plain = pydantic.BeforeValidator(_plain)
OrPrior = pydantic.BeforeValidator(_numbers_or_prior)
FixedOrLearned = Annotated[Positive | tuple[Positive, ...] | ScalePrior, OrPrior]
"""One number, one for each output, or a prior."""


class Task(NamedTuple):
    """Some target columns under one likelihood."""

    likelihood: "Likelihood"
    columns: range
    prefix: str
    """Of the names of its heads and sites."""


class Likelihood(ABC):
    """The distribution of `outputs` target columns, given the network's heads."""

    def tasks(self, outputs: int) -> list[Task]:
        return [Task(self, range(outputs), "")]

    def heads(self, outputs: int) -> dict[str, int]:
        """The names and sizes of the linear layers that this likelihood reads."""
        return {OUTPUT: outputs}

    def priors(self) -> dict[str, ScalePrior]:
        """The priors of its own positive parameters, by site. Each column of a task has one."""
        return {}

    @abstractmethod
    def distribution(
        self, heads: Tensor, parameters: Mapping[str, Tensor]
    ) -> dist.TorchDistribution:
        """From `heads` of shape ``(..., rows, units)``.

        Its values have the shape ``(..., rows)`` for one output and ``(..., rows, outputs)``
        for more.
        """

    def response(self, y: Tensor) -> Tensor:
        """Targets ``(rows, outputs)`` on the scale of the head `OUTPUT`, for a linear fit."""
        return y


def role(name: str) -> str:
    """The name of a head or site, less its task's prefix."""
    return name.rpartition(".")[2]
