"""Likelihoods of class labels."""

# mypy: disable-error-code="override"
from collections.abc import Hashable
from dataclasses import field, replace
from typing import Annotated, Any, ClassVar

import pandas as pd
import pydantic
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, kl_divergence
from torch.nn.functional import logsigmoid, one_hot, pad

from ppl_mlp._internal.requirements import Unmet
from ppl_mlp._internal.settings import Auto, Positive, settings
from ppl_mlp.encoding.targets import Indicators, Labels, ScoredLabels, SoftLabels, Targets
from ppl_mlp.likelihoods.base import (
    OUTPUT,
    Encoded,
    Likelihood,
    OrPrior,
    Parameter,
    Parameters,
    Plain,
    Reported,
)
from ppl_mlp.likelihoods.distributions import Shape, SoftCategorical, Unchecked
from ppl_mlp.likelihoods.scale_priors import LogNormal, ScalePrior
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats, is_ordered

_Label = str | bool | int | float | pd.Interval | pd.Period
_Labels = Annotated[tuple[_Label, ...], pydantic.Field(min_length=2)]
_Count = Annotated[int, pydantic.Field(ge=2)]


@settings
class Bernoulli(Likelihood):
    """Models two classes. The output is the logit of the one that sorts last, or is ordered last.

    Several columns of 0 and 1 are labels that a row may have at once (multi-label). Fractions
    between 0 and 1 are soft targets, scored by their cross-entropy.
    """

    link_name, is_binary = "logit", True

    def distribution(self, heads: Tensor, parameters: Parameters) -> dist.TorchDistribution:
        return dist.Bernoulli(logits=heads.squeeze(-1), validate_args=False)

    def support(self, distribution: Distribution) -> constraints.Constraint:
        return constraints.unit_interval

    def encoding(self, targets: pd.DataFrame, standardize: bool, rows: Rows = Rows()) -> Encoded:
        if targets.shape[1] > 1:
            return self, Indicators.learn(targets)
        y = targets.iloc[:, 0]
        soft = y.dtype.kind == "f" and y.between(0, 1).all() and not y.isin([0, 1]).all()
        return self, (SoftLabels if soft else Labels).learn(targets, 2)

    def response(self, y: Tensor) -> Tensor:
        return 4 * (y - 0.5)  # The logit, linearised at a probability of one half.


@settings
class AmongClasses(Likelihood):
    """A row belongs to one of `classes`."""

    classes: Annotated[_Count | _Labels | Auto, Plain] = field(default="auto", kw_only=False)

    @property
    def count(self) -> int:
        return self.classes if isinstance(self.classes, int) else len(self.classes)

    @property
    def is_resolved(self) -> bool:
        return self.classes != "auto"

    def with_classes(self, labels: tuple[Any, ...]) -> Likelihood:
        return replace(self, classes=labels)

    def resolve(self, targets: pd.DataFrame) -> Likelihood:
        if self.is_resolved:
            return self
        columns = targets.shape[1]
        return replace(self, classes=columns if columns > 1 else len(Labels.learn(targets).classes))


@settings
class Categorical(AmongClasses):
    """Models one of several classes, through a softmax.

    `classes` is their number or their labels. Give it when the training rows may lack a class.
    A target with one column of probabilities for each class is soft, and is scored by its
    cross-entropy.
    """

    link_name = "logit"

    def heads(self, outputs: int) -> dict[str, int]:
        return {OUTPUT: self.count}

    def distribution(self, heads: Tensor, parameters: Parameters) -> dist.TorchDistribution:
        return dist.Categorical(logits=heads)

    def predictors(self, encoding: Targets, in_task: bool) -> dict[Hashable, Floats]:
        """Only the differences between logits are identified, so the first class is the origin."""
        (_, first), *rest = Likelihood.predictors(self, encoding, in_task).items()
        return {name: weights - first for name, weights in rest}

    def for_outputs(self, outputs: int) -> Likelihood:
        return Shares(outputs) if outputs > 1 else self

    def encoding(self, targets: pd.DataFrame, standardize: bool, rows: Rows = Rows()) -> Encoded:
        return self, (SoftLabels if targets.shape[1] > 1 else Labels).learn(targets, self.classes)

    def response(self, y: Tensor) -> Tensor:
        shares = y if y.shape[1] > 1 else one_hot(y[:, 0].long(), self.count).to(y)
        return self.count * shares - 1


@settings
class Shares(Categorical):
    """Replaces `Categorical` for soft labels, which have one column for each class."""

    def distribution(self, heads: Tensor, parameters: Parameters) -> dist.TorchDistribution:
        return SoftCategorical(logits=heads)

    def support(self, distribution: Distribution) -> constraints.Constraint:
        return constraints.unit_interval


class Margins(Unchecked):
    """The hinge pseudo-likelihood of a class index, given ``(..., units)`` `margins`."""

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
        """Return the class with the highest score, since there is no noise to draw."""
        return self.scores.argmax(-1).expand(self._extended_shape(sample_shape))


@settings
class Hinge(AmongClasses):
    """Uses the support vector machine's loss, as ``exp(-penalty * max(0, 1 - t * f))``.

    ``t`` is 1 for a row's class and -1 otherwise. Two classes take one output ``f``; more take
    one each, against the rest. This is a pseudo-likelihood: it does not sum to one over the
    classes, so a prediction has `scores` and `labels` but no probabilities.
    """

    penalty: Positive = 1.0

    is_generative = False
    unmet: ClassVar[Unmet] = {
        "curvature": "the hinge is piecewise linear. Use a sampler or SVI, or "
        'likelihood="categorical".'
    }

    def heads(self, outputs: int) -> dict[str, int]:
        return {OUTPUT: self.count if self.count > 2 else 1}

    def distribution(self, heads: Tensor, parameters: Parameters) -> dist.TorchDistribution:
        return Margins(heads, self.penalty)

    def encoding(self, targets: pd.DataFrame, standardize: bool, rows: Rows = Rows()) -> Encoded:
        return self, ScoredLabels.learn(targets, self.classes)

    def function(self, distribution: Margins) -> Tensor:
        return distribution.scores

    def has_noise(self, distribution: Distribution) -> bool:
        return False

    def measure(self, distribution: Distribution) -> str:
        return f"hinge {self.penalty:g}"

    def divergence(self, p: Margins, q: Margins) -> Tensor:
        """The hinge has no curvature, so the logistic loss of the same slope stands in."""
        logistic = (dist.Bernoulli(logits=2 * self.penalty * each.margins) for each in (p, q))
        return kl_divergence(*logistic).sum(-1)

    def response(self, y: Tensor) -> Tensor:
        return Margins.signs(y[:, 0], self.heads(1)[OUTPUT])


@settings
class Ordinal(AmongClasses):
    """Models ordered classes, by proportional odds: ``P(y <= k) = sigmoid(cut[k] - f(x))``.

    `classes` lists them from lowest to highest. If it is left out, they are an ordered
    categorical's, or else the sorted numbers. The cuts are centred on 0, and the gap between two of
    them is ``4 / len(classes)`` times a site ``gap1``, ``gap2``, ... whose prior is `gaps`.
    """

    gaps: Annotated[ScalePrior, OrPrior] = LogNormal(0.0, 1.5)

    link_name, is_ordered = "logit", True

    def resolve(self, targets: pd.DataFrame) -> Likelihood:
        if targets.shape[1] > 1:
            raise ValueError(f"y has {targets.shape[1]} columns; ordered classes go in one column.")
        if self.is_resolved:
            return self
        return replace(self, classes=len(self._labels(targets).classes))

    def parameters(self) -> dict[str, Parameter]:
        return {f"gap{k}": self.gaps for k in range(1, self.count - 1)}

    def reported(self, site: str, draws: Floats, encoding: Targets) -> Reported:
        return Likelihood.reported(self, site, draws * 4 / self.count, encoding)

    def distribution(self, heads: Tensor, parameters: Parameters) -> dist.TorchDistribution:
        if not parameters:
            return dist.Categorical(logits=torch.cat([0 * heads, heads], dim=-1))
        gaps = torch.cat(list(parameters.values()), dim=-1) * (4 / self.count)
        cuts = pad(gaps.cumsum(-1), (1, 0)) - gaps.sum(-1, keepdim=True) / 2
        # Without cancellation: sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)).
        below, above = pad(logsigmoid(cuts - heads), (0, 1)), pad(logsigmoid(heads - cuts), (1, 0))
        return dist.Categorical(logits=below + above + pad((-(-gaps).expm1()).log(), (1, 1)))

    def encoding(self, targets: pd.DataFrame, standardize: bool, rows: Rows = Rows()) -> Encoded:
        return self, self._labels(targets)

    def _labels(self, targets: pd.DataFrame) -> Labels:
        column = targets.iloc[:, 0]
        if isinstance(self.classes, tuple):
            return Labels.learn(targets, self.classes)
        if is_ordered(column):
            return Labels.learn(targets, column.cat.categories.tolist())
        labels = Labels.learn(targets, self.count if self.is_resolved else None)
        if len(labels.classes) > 2 and pd.Index(labels.classes.tolist()).dtype.kind not in "iuf":
            raise ValueError(
                f"The labels {labels.classes.tolist()} have no known order. Make y an ordered "
                "categorical, or list them from the lowest in Ordinal(classes=...)."
            )
        return labels

    def response(self, y: Tensor) -> Tensor:
        return 4 * ((y + 0.5) / self.count - 0.5)
