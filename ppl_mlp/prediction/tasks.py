"""Predictions of several tasks, and the kind of prediction that each kind of target gets."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.distributions import Distribution

from ppl_mlp._internal.settings import unknown
from ppl_mlp.data.batch import Batch
from ppl_mlp.data.checks import Floats
from ppl_mlp.data.targets import Indicators, Labels, ScoredLabels, Targets, TaskColumns
from ppl_mlp.models.observation import ObservationModel
from ppl_mlp.prediction.base import Mixture, Prediction
from ppl_mlp.prediction.classification import (
    ClassPrediction,
    MarginPrediction,
    MultiLabelPrediction,
)
from ppl_mlp.prediction.regression import RegressionPrediction


def prediction_of(mixture: Mixture, batch: Batch, targets: Targets) -> Prediction:
    match targets:
        case TaskColumns():
            return TaskPrediction(mixture, batch, targets)
        case ScoredLabels():
            return MarginPrediction(mixture, batch, targets)
        case Labels():
            return ClassPrediction(mixture, batch, targets)
        case Indicators():
            return MultiLabelPrediction(mixture, batch, targets)
    return RegressionPrediction(mixture, batch, targets)


class TaskPrediction(Prediction):
    """Predicts several tasks, of which ``prediction[column]`` selects one.

    `function_draws` and `sample` are dicts by column.

    `log_prob` is joint over the targets that a row has.
    """

    _targets: TaskColumns

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._tasks)

    def __getitem__(self, column: Hashable) -> Any:
        if column not in self._tasks:
            raise KeyError(unknown("task", column, self._tasks))
        return self._tasks[column]

    @property
    def function_draws(self) -> dict[Hashable, Floats]:
        return {column: task.function_draws for column, task in self._tasks.items()}

    def _summaries(self, level: float) -> dict[str, Any]:
        each = {column: task._summaries(level) for column, task in self._tasks.items()}
        return {f"{c}_{name}": values for c in each for name, values in each[c].items()}

    @cached_property
    def _tasks(self) -> dict[Hashable, Prediction]:
        pairs = zip(self._targets.columns, self._targets.parts, strict=True)
        return {
            column: prediction_of(_OneTask(self._mixture, i), self._batch, part)._indexed(
                self._index
            )
            for i, (column, part) in enumerate(pairs)
        }


@dataclass(frozen=True)
class _OneTask:
    whole: Any
    index: int

    @property
    def draws(self) -> int:
        return self.whole.draws

    @property
    def columns(self) -> int:
        return self.whole.columns

    @property
    def budget(self) -> int:
        return self.whole.budget

    @property
    def likelihood(self) -> ObservationModel:
        return self.whole.likelihood.likelihoods[self.index]

    def components(self, batch: Batch, draws: Tensor | None = None) -> Distribution:
        return self.whole.components(batch, draws).parts[self.index]
