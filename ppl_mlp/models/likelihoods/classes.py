"""Likelihoods of class labels."""

from collections.abc import Mapping
from dataclasses import field
from typing import Annotated, Literal

import pydantic
import pyro.distributions as dist
from torch import Tensor
from torch.nn.functional import one_hot

from ppl_mlp.models.distributions import Margins, SoftCategorical
from ppl_mlp.models.likelihoods.base import OUTPUT, Likelihood, Plain
from ppl_mlp.settings import Positive, settings


@settings
class Bernoulli(Likelihood):
    """Two classes. The output is the logit of the one that sorts last.

    Several columns of 0 and 1 are labels that a row may have at once (multi-label). Fractions
    between 0 and 1 are soft targets, scored by their cross-entropy.
    """

    def distribution(
        self, heads: Tensor, parameters: Mapping[str, Tensor]
    ) -> dist.TorchDistribution:
        return dist.Bernoulli(logits=heads.squeeze(-1), validate_args=False)

    def response(self, y: Tensor) -> Tensor:
        return 4 * (y - 0.5)  # Newton's first step from even odds.


@settings
class AmongClasses(Likelihood):
    """A row belongs to one of `classes`."""

    classes: Annotated[
        Annotated[int, pydantic.Field(ge=2)]
        | Annotated[tuple[str | bool | int | float, ...], pydantic.Field(min_length=2)]
        | Literal["auto"],
        Plain,
    ] = field(default="auto", kw_only=False)

    @property
    def count(self) -> int:
        return self.classes if isinstance(self.classes, int) else len(self.classes)


@settings
class Categorical(AmongClasses):
    """One of several classes, through a softmax.

    `classes` is their number or their labels. Give it when the training rows may lack a class.
    A target with one column of probabilities for each class is soft, and is scored by its
    cross-entropy.
    """

    def heads(self, outputs: int) -> dict[str, int]:
        return {OUTPUT: self.count}

    def distribution(
        self, heads: Tensor, parameters: Mapping[str, Tensor]
    ) -> dist.TorchDistribution:
        return dist.Categorical(logits=heads)

    def response(self, y: Tensor) -> Tensor:
        shares = y if y.shape[1] > 1 else one_hot(y[:, 0].long(), self.count).to(y)
        return self.count * shares - 1


@settings
class Shares(Categorical):
    """What `Categorical` is for a target of one column for each class."""

    def distribution(
        self, heads: Tensor, parameters: Mapping[str, Tensor]
    ) -> dist.TorchDistribution:
        return SoftCategorical(logits=heads)


@settings
class Hinge(AmongClasses):
    """The support vector machine's loss, as the factor ``exp(-penalty * max(0, 1 - t * f))``.

    ``t`` is 1 for a row's class and -1 otherwise. Two classes take one output ``f``; more take
    one each, against the rest. This is a pseudo-likelihood: it does not sum to one over the
    classes, so a prediction has `scores` and `labels` but no probabilities.
    """

    penalty: Positive = 1.0

    def heads(self, outputs: int) -> dict[str, int]:
        return {OUTPUT: self.count if self.count > 2 else 1}

    def distribution(
        self, heads: Tensor, parameters: Mapping[str, Tensor]
    ) -> dist.TorchDistribution:
        return Margins(heads, self.penalty)

    def response(self, y: Tensor) -> Tensor:
        return Margins.signs(y[:, 0], self.heads(1)[OUTPUT])
