"""The training and test rows of each of a comparison's splits."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import pydantic

from ppl_mlp.data.checks import Examples
from ppl_mlp.data.splits import cross_validation, holdout
from ppl_mlp.data.targets import Labels, Numbers, SoftLabels
from ppl_mlp.models.likelihoods import AmongClasses
from ppl_mlp.models.mlp import MLP
from ppl_mlp.problem import Problem, examples_for
from ppl_mlp.settings import Count, settings
from ppl_mlp.target.program import Model


@dataclass(frozen=True, eq=False)
class Split:
    """Rows are cut when asked for, so that many splits do not hold many copies of the data."""

    examples: Examples
    train: Any
    test: Any
    """Indices into `examples`, or other examples."""
    seed: int

    @property
    def training(self) -> Examples:
        return self.examples.take(self.train)

    @property
    def testing(self) -> Examples:
        return self.test if isinstance(self.test, Examples) else self.examples.take(self.test)

    @property
    def sizes(self) -> tuple[int, int]:
        return len(self.train), len(
            self.test.inputs if isinstance(self.test, Examples) else self.test
        )


@settings
class Splitting:
    """`compare` describes the options."""

    test: Any
    groups: Any
    folds: Annotated[int, pydantic.Field(ge=2)] | None
    repeats: Count
    shuffle: bool

    def splits(self, whole: Problem, X: Any, y: Any, seed: int) -> list[Split]:
        examples, kept = examples_for(whole.model, X, y)
        rows, seeds = len(examples.inputs), [(seed + i) % 2**32 for i in range(self.repeats)]
        if self.given_test:
            if self.groups is not None or self.folds is not None:
                raise ValueError("Got test rows, so `groups` and `folds` have nothing to split.")
            testing = examples_for(whole.model, *self.test)[0]
            return [Split(examples, np.arange(rows), testing, each) for each in seeds]
        if not (isinstance(self.test, float) and 0 < self.test < 1):
            raise ValueError(
                f"Got test={self.test!r}; expected a fraction such as 0.2, or (X_test, y_test)."
            )
        if self.groups is not None and np.shape(self.groups) != kept.shape:
            raise ValueError(
                f"groups has shape {np.shape(self.groups)}; expected one label a row: {kept.shape}."
            )
        options: Any = {
            "shuffle": self.shuffle,
            "groups": None if self.groups is None else np.asarray(self.groups)[kept],
            "classes": examples.targets.iloc[:, 0] if _labels(whole) else None,
        }
        if self.folds is None:
            return [Split(examples, *holdout(rows, self.test, s, **options), s) for s in seeds]
        folds = ((cross_validation(rows, self.folds, each, **options), each) for each in seeds)
        return [Split(examples, *pair, each) for pairs, each in folds for pair in pairs]

    @property
    def given_test(self) -> bool:
        return isinstance(self.test, tuple | list) and len(self.test) == 2

    @property
    def repeats_one_split(self) -> bool:
        return self.folds is None and (self.given_test or not self.shuffle)


def _labels(problem: Problem) -> Labels | None:
    code = problem.encoding.targets
    return code if isinstance(code, Labels) and not isinstance(code, SoftLabels) else None


def for_every_split(model: Model, whole: Problem) -> Model:
    """With the task and the classes of the whole table, which a split's rows may not show."""
    if not isinstance(model, MLP) or not isinstance(whole.model, MLP):
        return model
    likelihood, labels = whole.model.likelihood, _labels(whole)
    if labels is None:
        measured = model.likelihood == "auto" and type(whole.encoding.targets) is Numbers
        return replace(model, likelihood="regression") if measured else model
    classes = labels.classes.tolist()
    if isinstance(likelihood, AmongClasses) and all(
        isinstance(c, str | int | float) for c in classes
    ):
        likelihood = replace(likelihood, classes=tuple(classes))
    return replace(model, likelihood=likelihood)
