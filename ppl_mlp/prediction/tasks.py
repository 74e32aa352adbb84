"""Predictions of several tasks, and the kind of prediction that each kind of target gets."""

from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property
from typing import Any

from ppl_mlp._internal.settings import unknown
from ppl_mlp.encoding.targets import Targets
from ppl_mlp.prediction.base import Columns, Mixture, PartOfMixture, Prediction
from ppl_mlp.prediction.classification import (
    ClassPrediction,
    MarginPrediction,
    MultiLabelPrediction,
)
from ppl_mlp.prediction.regression import RegressionPrediction
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats


def prediction_of(mixture: Mixture, batch: Rows, targets: Targets) -> Prediction:
    if targets.has_tasks:
        return TaskPrediction(mixture, batch, targets)
    if targets.is_labels:
        return (MarginPrediction if targets.is_pseudo else ClassPrediction)(mixture, batch, targets)
    kind = RegressionPrediction if targets.is_numeric else MultiLabelPrediction
    return kind(mixture, batch, targets)


class TaskPrediction(Prediction):
    """Predicts several tasks, of which ``prediction[column]`` selects one.

    `function_draws`, `sample` and `cdf` give dicts by column. `log_prob` is joint over the targets
    that a row has.
    """

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._tasks)

    def __getitem__(self, column: Hashable) -> Any:
        if column not in self._tasks:
            raise KeyError(unknown("task", column, self._tasks))
        return self._tasks[column]

    @property
    def function_draws(self) -> dict[Hashable, Floats]:
        return {column: task.function_draws for column, task in self._tasks.items()}

    def cdf(self, values: Any) -> dict[Hashable, Floats]:
        """Return each task's own CDF. A dict of values by column selects some of the tasks."""
        if not isinstance(values, Mapping):
            values = dict(zip(self, (v for _, v in self._by_row(values).items()), strict=True))
        return {column: self[column].cdf(own) for column, own in values.items()}

    def _decode(self, values: Any) -> dict[Hashable, Any]:
        return {column: self[column]._decode(values[..., i]) for i, column in enumerate(self)}

    def _summaries(self, level: float) -> Columns:
        each = {column: task._summaries(level) for column, task in self._tasks.items()}
        return {f"{c}_{name}": values for c in each for name, values in each[c].items()}

    @cached_property
    def _tasks(self) -> dict[Hashable, Prediction]:
        tasks = {}
        for i, part in enumerate(self._targets.parts):
            task = prediction_of(PartOfMixture(self._mixture, None, i), self._batch, part)
            tasks[self._targets.columns[i]] = task._indexed(self._index)
        return tasks
