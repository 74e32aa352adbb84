"""Predictions of class labels."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributions import Bernoulli

from ppl_mlp.data.checks import Floats
from ppl_mlp.data.targets import Indicators, Labels
from ppl_mlp.prediction.base import Prediction, tails


def class_probabilities(components: Any) -> Tensor:
    """Return each draw's class probabilities, as ``(draws, rows, classes)``."""
    if isinstance(components, Bernoulli):
        logits = components.logits.reshape(components.batch_shape[:2])
        return torch.stack([-logits, logits], dim=-1).sigmoid()
    return components.probs


def _entropy(probabilities: Tensor) -> Tensor:
    return torch.special.entr(probabilities).sum(-1)


def _by_class(prefix: str, classes: NDArray[Any], values: Floats) -> dict[str, Floats]:
    return {f"{prefix}_{label}": column for label, column in zip(classes, values.T, strict=True)}


def _interval(prediction: Prediction, probabilities: Any, level: float) -> tuple[Floats, Floats]:
    levels = tails(level)
    low, high = prediction._gather(
        lambda components: torch.from_numpy(
            np.quantile(probabilities(components).numpy(), levels, axis=0)
        ),
        rows_axis=1,
    )
    return low, high


def _bounds(prediction: Any, level: float) -> dict[str, Floats]:
    low, high = prediction.interval(level)
    return _by_class("lower", prediction.classes, low) | _by_class(
        "upper", prediction.classes, high
    )


class ClassPrediction(Prediction):
    """Gives class probabilities averaged over the posterior, and their uncertainty in nats."""

    _targets: Labels

    @property
    def classes(self) -> NDArray[Any]:
        """Return the label of each column of `probs`."""
        return self._targets.classes.copy()

    @cached_property
    def probs(self) -> Floats:
        """Return the posterior predictive class probabilities, as ``(rows, classes)``."""
        return self._gather(lambda components: class_probabilities(components).mean(0))

    @property
    def labels(self) -> NDArray[Any]:
        """Return the most probable label of each row."""
        return self.classes[self.probs.argmax(-1)]

    @property
    def entropy(self) -> Floats:
        """Return the entropy of `probs`, which is the total uncertainty about each row's class."""
        return _entropy(torch.tensor(self.probs)).numpy()

    @property
    def mutual_information(self) -> Floats:
        """Return the epistemic uncertainty: `entropy` less the mean of the draws' entropies."""
        within = self._gather(lambda components: _entropy(class_probabilities(components)).mean(0))
        return (self.entropy - within).clip(min=0)

    @property
    def function_draws(self) -> Floats:
        return self._gather(class_probabilities, rows_axis=1)

    def _summaries(self, level: float) -> dict[str, Any]:
        doubt = {"entropy": self.entropy, "mutual_information": self.mutual_information}
        found = {"label": self.labels, **_by_class("p", self.classes, self.probs), **doubt}
        return found | _bounds(self, level)

    def interval(self, level: float = 0.9) -> tuple[Floats, Floats]:
        """Return the central credible interval of each probability, shaped as `probs` is."""
        return _interval(self, class_probabilities, level)


class MultiLabelPrediction(Prediction):
    """Predicts labels that may occur together. Summaries are ``(rows, labels)``, entropies nats."""

    _targets: Indicators

    @property
    def classes(self) -> NDArray[Any]:
        """Return the name of each label's column."""
        return pd.Index(self._targets.columns).to_numpy()

    @cached_property
    def probs(self) -> Floats:
        """Return the probability that each row has each label."""
        return self._gather(lambda components: components.mean.mean(0))

    @property
    def labels(self) -> NDArray[Any]:
        """Return 1 where a label is more likely than not, and 0 elsewhere."""
        return (self.probs > 0.5).astype(int)

    @property
    def entropy(self) -> Floats:
        probs = torch.tensor(self.probs)
        return _entropy(torch.stack([probs, 1 - probs], dim=-1)).numpy()

    @property
    def mutual_information(self) -> Floats:
        """Return the epistemic uncertainty: `entropy` less the mean of the draws' entropies."""
        within = self._gather(lambda components: components.entropy().mean(0))
        return (self.entropy - within).clip(min=0)

    @property
    def function_draws(self) -> Floats:
        return self._gather(lambda components: components.mean, rows_axis=1)

    def _summaries(self, level: float) -> dict[str, Any]:
        return _by_class("p", self.classes, self.probs) | _bounds(self, level)

    def interval(self, level: float = 0.9) -> tuple[Floats, Floats]:
        """Return the central credible interval of each probability, shaped as `probs` is."""
        return _interval(self, lambda components: components.mean, level)


def _scores(margins: Any) -> Tensor:
    return margins.scores


class MarginPrediction(Prediction):
    """Predicts under the hinge pseudo-likelihood, whose scores are not probabilities.

    The scores only rank the classes.

    `log_prob` is the log of the mean pseudo-likelihood, and compares with nothing else.
    """

    _targets: Labels

    @property
    def classes(self) -> NDArray[Any]:
        """Return the label of each column of `scores`."""
        return self._targets.classes.copy()

    @cached_property
    def scores(self) -> Floats:
        """Return each class's posterior mean margin, as ``(rows, classes)``."""
        return self._gather(lambda components: _scores(components).mean(0))

    @property
    def labels(self) -> NDArray[Any]:
        """Return the label with the highest score in each row."""
        return self.classes[self.scores.argmax(-1)]

    @property
    def function_draws(self) -> Floats:
        return self._gather(_scores, rows_axis=1)

    def _summaries(self, level: float) -> dict[str, Any]:
        return {"label": self.labels, **_by_class("score", self.classes, self.scores)}

    @property
    def probs(self) -> Floats:
        raise AttributeError(
            "The hinge is a pseudo-likelihood, and gives no probabilities. Read `scores` and "
            '`labels`, or fit with likelihood="categorical".'
        )
