"""Predictions of class labels."""

from abc import abstractmethod
from functools import cached_property
from typing import cast

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution

from ppl_mlp.encoding.targets import Labels
from ppl_mlp.prediction.base import Columns, Prediction, tails
from ppl_mlp.rows.frames import Floats


def class_probabilities(components: Distribution) -> Tensor:
    """Return each draw's class probabilities, as ``(draws, rows, classes)``."""
    if isinstance(components, Bernoulli):
        logits = components.logits.reshape(components.batch_shape[:2])
        return torch.stack([-logits, logits], dim=-1).sigmoid()
    return cast(Categorical, components).probs


class _ByClass(Prediction):
    """Each draw gives a probability or a score for every class."""

    def _of_draw(self, components: Distribution) -> Tensor:
        """Return those probabilities or scores, as ``(draws, rows, classes)``."""
        return self._mixture.likelihood.function(components)

    @property
    def classes(self) -> np.ndarray:
        """Return the label of each column of `probs` or `scores`."""
        targets = self._targets
        return targets.classes.copy() if targets.is_labels else pd.Index(targets.columns).to_numpy()

    @property
    def labels(self) -> np.ndarray:
        """Return the label with the highest probability or score in each row."""
        return self.classes[self._mean.argmax(-1)]

    @property
    def function_draws(self) -> Floats:
        return self._gather(self._of_draw, rows_axis=1)

    @cached_property
    def _mean(self) -> Floats:
        return self._gather(lambda components: self._of_draw(components).mean(0))

    def _columns(self, prefix: str, values: Floats) -> Columns:
        return {f"{prefix}_{c}": column for c, column in zip(self.classes, values.T, strict=True)}


class _Probabilities(_ByClass):
    @abstractmethod
    def _entropy(self, probabilities: Tensor) -> Tensor: ...

    @property
    def probs(self) -> Floats:
        """Return the posterior predictive probabilities, as ``(rows, classes)``."""
        return self._mean

    @property
    def entropy(self) -> Floats:
        """Return the entropy of `probs`, which is the total uncertainty about each row."""
        return self._entropy(torch.tensor(self.probs)).numpy()

    @property
    def mutual_information(self) -> Floats:
        """Return the epistemic uncertainty: `entropy` less the mean of the draws' entropies."""
        within = self._gather(lambda components: self._entropy(self._of_draw(components)).mean(0))
        return (self.entropy - within).clip(min=0)

    def interval(self, level: float = 0.9) -> tuple[Floats, Floats]:
        """Return the central credible interval of each probability, shaped as `probs` is."""

        def bounds(components: Distribution) -> Tensor:
            return torch.from_numpy(np.quantile(self._of_draw(components).numpy(), tails(level), 0))

        low, high = self._gather(bounds, rows_axis=1)
        return low, high

    def _bounds(self, level: float) -> Columns:
        low, high = self.interval(level)
        return self._columns("lower", low) | self._columns("upper", high)


class ClassPrediction(_Probabilities):
    """Gives class probabilities averaged over the posterior, and their uncertainty in nats."""

    _targets: Labels

    def _of_draw(self, components: Distribution) -> Tensor:
        return class_probabilities(components)

    def _entropy(self, probabilities: Tensor) -> Tensor:
        return torch.special.entr(probabilities).sum(-1)

    def cdf(self, values: ArrayLike) -> Floats:
        """Return the probability of an ordered class up to `values`, which are labels.

        If the classes are rising numbers, a value may be any number.
        """
        if not self._mixture.likelihood.is_ordered:
            return super().cdf(values)
        frame, classes = self._by_row(values), pd.Index(self.classes.tolist())
        are_numbers = classes.dtype.kind in "iuf" and frame.dtypes.iloc[0].kind in "iuf"
        if are_numbers and classes.is_monotonic_increasing:
            included = classes.to_numpy() <= frame.to_numpy()
        else:
            included = np.arange(len(classes)) <= self._targets.encode(frame)
        return (self.probs * included).sum(1).clip(max=1)

    def _summaries(self, level: float) -> Columns:
        doubt = {"entropy": self.entropy, "mutual_information": self.mutual_information}
        return {"label": self.labels} | self._columns("p", self.probs) | doubt | self._bounds(level)


class MultiLabelPrediction(_Probabilities):
    """Predicts labels that may occur together. Summaries are ``(rows, labels)``, entropies nats."""

    def _entropy(self, probabilities: Tensor) -> Tensor:
        return torch.special.entr(probabilities) + torch.special.entr(1 - probabilities)

    @property
    def labels(self) -> np.ndarray:
        """Return 1 where a label is more likely than not, and 0 elsewhere."""
        return (self.probs > 0.5).astype(int)

    def _summaries(self, level: float) -> Columns:
        return self._columns("p", self.probs) | self._bounds(level)


class MarginPrediction(_ByClass):
    """Predicts under the hinge pseudo-likelihood, whose scores only rank the classes.

    `log_prob` is the log of the mean pseudo-likelihood, and compares with nothing else.
    """

    @property
    def scores(self) -> Floats:
        """Return each class's posterior mean margin, as ``(rows, classes)``."""
        return self._mean

    def _summaries(self, level: float) -> Columns:
        return {"label": self.labels} | self._columns("score", self.scores)

    @property
    def probs(self) -> Floats:
        raise AttributeError(
            "The hinge is a pseudo-likelihood, and gives no probabilities. Read `scores` and "
            '`labels`, or fit with likelihood="categorical".'
        )
