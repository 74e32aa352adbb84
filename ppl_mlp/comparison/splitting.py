"""The training and test rows of each of a comparison's splits."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import pydantic
from numpy.typing import NDArray

from ppl_mlp._internal.settings import Count, settings
from ppl_mlp.data.checks import Examples
from ppl_mlp.data.splits import Splitter
from ppl_mlp.data.targets import Indicators, Labels, Numbers, SoftLabels, TaskColumns
from ppl_mlp.density.program import Model
from ppl_mlp.fitting.problem import Problem, examples_for, given_rows
from ppl_mlp.models.likelihoods import OPEN, AmongClasses, Tasks
from ppl_mlp.models.likelihoods.support import Support
from ppl_mlp.models.network import Network
from ppl_mlp.models.resolved import NeuralModel

Rows = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Split:
    """Holds one split, whose rows are cut on demand so that splits do not copy the data."""

    examples: Examples
    train: Rows
    test: Rows | Examples
    """This holds indices into `examples`, or separate test examples."""
    seed: int

    @property
    def training(self) -> Examples:
        return self.examples.take(self.train)

    @property
    def testing(self) -> Examples:
        return self.test if isinstance(self.test, Examples) else self.examples.take(self.test)

    @property
    def sizes(self) -> tuple[int, int]:
        test = self.test.inputs if isinstance(self.test, Examples) else self.test
        return len(self.train), len(test)


@settings
class Splitting:
    """Holds the options for splitting rows, which `compare` describes."""

    test: Any
    groups: Any
    folds: Annotated[int, pydantic.Field(ge=2)] | None
    repeats: Count
    shuffle: bool

    def splits(self, whole: Problem, X: Any, y: Any, seed: int, **rows: Any) -> list[Split]:
        examples, _ = examples_for(whole.model, X, y, groups=self.groups, **rows)
        count, seeds = len(examples.inputs), [(seed + i) % 2**32 for i in range(self.repeats)]
        if self.given_test:
            if self.folds is not None:
                raise ValueError("Got test rows, so `folds` has nothing to split.")
            testing = given_rows(whole, self.test, "test")
            return [Split(examples, np.arange(count), testing, each) for each in seeds]
        if not (isinstance(self.test, float) and 0 < self.test < 1):
            raise ValueError(
                f"Got test={self.test!r}; expected a fraction such as 0.2, or (X_test, y_test)."
            )
        classes = examples.targets.iloc[:, 0] if _labels(whole) else None
        splitter = Splitter(count, self.shuffle, examples.extras.get("groups"), classes)
        return [Split(examples, *pair, s) for s in seeds for pair in self._cut(splitter, s)]

    def _cut(self, splitter: Splitter, seed: int) -> list[tuple[Rows, Rows]]:
        if self.folds is not None:
            least = 2 * (self.folds + (not self.shuffle))
            if self.groups is None and splitter.rows < least:
                raise ValueError(
                    f"{self.folds} folds need {least} rows, and there are {splitter.rows}. "
                    "Lower `folds`."
                )
            return splitter.folds(self.folds, seed)
        train, test = splitter.holdout(self.test, np.random.default_rng(seed).permutation)
        if min(len(train), len(test)) < 2:
            raise ValueError(
                f"Holding out {self.test:g} of {splitter.rows} rows leaves {len(test)} to test on "
                f"and {len(train)} to train on; each needs at least 2. Change `test`, or add "
                f"rows{'' if self.groups is None else ' and groups'}."
            )
        return [(np.sort(train), np.sort(test))]

    @property
    def given_test(self) -> bool:
        return isinstance(self.test, tuple | list) and len(self.test) == 2

    @property
    def repeats_one_split(self) -> bool:
        return self.folds is None and (self.given_test or not self.shuffle)


def _labels(problem: Problem) -> Labels | None:
    code = problem.encoding.targets
    return code if isinstance(code, Labels) and not isinstance(code, SoftLabels) else None


def _for_numbers(given: Any, whole: Problem) -> Any:
    """Leave each split to choose its likelihood, among those that allow every row's target."""
    code, chosen, values = whole.encoding.targets, whole.program.likelihood, whole.targets
    if isinstance(chosen, Tasks) and isinstance(code, TaskColumns):
        each = []
        for column, part in zip(code.columns, code.parts, strict=True):
            own = given[column] if isinstance(given, Tasks) else given
            is_open = own in OPEN and isinstance(part, Numbers)
            each.append(
                Support.of(values[column].dropna().to_numpy(float)).name if is_open else own
            )
        return replace(chosen, likelihoods=tuple(each))
    if given not in OPEN or not isinstance(code, Numbers) or isinstance(code, Indicators):
        return given
    return Support.of(values.to_numpy(float)).name


def for_every_split(model: Any, whole: Problem) -> Model:
    """Fix the task, classes and support from the whole table, since a split may not show them."""
    if not isinstance(whole.model, NeuralModel):
        return model
    if isinstance(prepared := whole.program.model, Network) and prepared.pretrained:
        model = replace(model, module=prepared.module)  # It remembers every row's features.
    likelihood, labels = whole.model.likelihood, _labels(whole)
    if labels is None:
        return replace(model, likelihood=_for_numbers(model.likelihood, whole))
    classes = tuple(labels.classes.tolist())
    plain = all(isinstance(label, str | int | float) for label in classes)
    if plain and isinstance(likelihood, AmongClasses):
        likelihood = replace(likelihood, classes=classes)
    return replace(model, likelihood=likelihood)
