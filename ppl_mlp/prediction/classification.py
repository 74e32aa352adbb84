"""Predictions of class labels."""

from functools import cached_property
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributions import Bernoulli

from ppl_mlp.data.encoding import Floats, Labels
from ppl_mlp.prediction.base import Prediction


def class_probabilities(components: Any) -> Tensor:
    """Shape ``(draws, rows, classes)``."""
    if isinstance(components, Bernoulli):
        logits = components.logits.reshape(components.batch_shape[:2])
        return torch.stack([-logits, logits], dim=-1).sigmoid()
    return components.probs


def _entropy(probabilities: Tensor) -> Tensor:
    return torch.special.entr(probabilities).sum(-1)


class ClassPrediction(Prediction):
    """Class probabilities averaged over the posterior, and how unsure they are, in nats."""

    _targets: Labels

    @property
    def classes(self) -> NDArray[Any]:
        """The label of each column of `probs`."""
        return self._targets.classes.copy()

    @cached_property
    def probs(self) -> Floats:
        """Shape ``(rows, classes)``."""
        return self._gather(lambda components: class_probabilities(components).mean(0))

    @property
    def labels(self) -> NDArray[Any]:
        """The most probable label of each row."""
        return self.classes[self.probs.argmax(-1)]

    @property
    def entropy(self) -> Floats:
        """Of `probs`: all the uncertainty about a row's class."""
        return _entropy(torch.tensor(self.probs)).numpy()

    @property
    def mutual_information(self) -> Floats:
        """The part of `entropy` that comes from disagreement between draws."""
        within = self._gather(lambda components: _entropy(class_probabilities(components)).mean(0))
        return (self.entropy - within).clip(min=0)

    @property
    def function_draws(self) -> Floats:
        return self._gather(class_probabilities, rows_axis=1)
