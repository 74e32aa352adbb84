"""The training and test rows of each of a comparison's splits."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import numpy as np
import pydantic

from ppl_mlp._internal.settings import Count, settings
from ppl_mlp._internal.warning import silenced
from ppl_mlp.adapters.base import Problem
from ppl_mlp.adapters.table import encoded, held_out
from ppl_mlp.rows import Rows
from ppl_mlp.rows.alignment import is_pair
from ppl_mlp.rows.splits import Indices, Splitter
from ppl_mlp.rows.weighted import are_counts, row_codes


@dataclass(frozen=True, eq=False)
class Split:
    """Holds one split, whose rows are cut on demand so that splits do not copy the data."""

    rows: Rows
    train: Indices | None
    """Indices into `rows`, or None for all of them."""
    test: Indices | Rows
    """Indices too, or separate test rows."""
    seed: int
    of_counts: bool = False
    """Whether the weights on both sides count the observations of a frequency table."""

    @property
    def training(self) -> Rows:
        return self.rows.take(self.train)

    @property
    def testing(self) -> Rows:
        return self.test if isinstance(self.test, Rows) else self.rows.take(self.test)

    def as_counted_by(self, problems: Iterable[Problem]) -> Self:
        """Weight the test rows as the models' own scales do, and leave out those that they mask."""
        if not (weighted := [problem for problem in problems if problem.program.is_weighted]):
            return self
        rows = self.testing
        with silenced():
            each = [
                p.program.row_weights(*encoded(p.program, p.encoding, rows)[:2]) for p in weighted
            ]
        own = np.unique(each, axis=0).prod(0) * (1.0 if rows.weight is None else rows.weight)
        if np.count_nonzero(own) < 2:
            raise ValueError(
                "The model masks a target in nearly every test row, so there is nothing to score. "
                "Give complete rows as test=(X, y)."
            )
        return replace(self, test=rows._replace(weight=own).take(own > 0))

    @property
    def sizes(self) -> tuple[int, int]:
        sides = self.training, self.testing
        train, test = (int(each.weight.sum()) if self.of_counts else each.rows for each in sides)
        return train, test


@settings
class Splitting:
    """Holds the options for splitting rows, which `compare` describes."""

    test: Any
    folds: Annotated[int, pydantic.Field(ge=2)] | None
    repeats: Count
    shuffle: bool

    def splits(self, whole: Problem, seed: int) -> list[Split]:
        rows, seeds = whole.given, [(seed + i) % 2**32 for i in range(self.repeats)]
        if not whole.program.predicts:  # Nothing can be held out.
            return [Split(rows, None, rows, seed)]
        if self.given_test:
            if self.folds is not None:
                raise ValueError("Got test rows, so `folds` has nothing to split.")
            testing = held_out(whole.adapter, whole.encoding, self.test, "test")
            of_counts = is_frequency_table(whole) and testing.weight is not None
            return [Split(rows, None, testing, each, of_counts) for each in seeds]
        if not (isinstance(self.test, float) and 0 < self.test < 1):
            raise ValueError(
                f"Got test={self.test!r}; expected a fraction such as 0.2, or (X_test, y_test)."
            )
        if self.shuffle and rows.group is None and is_frequency_table(whole):
            return [split for each in seeds for split in self._of_counts(rows, each)]
        targets = whole.encoding.targets
        classes = rows.y.iloc[:, 0] if targets.is_labels and not targets.is_soft else None
        splitter = Splitter(rows.rows, self.shuffle, rows.group, classes)
        return [Split(rows, *pair, s) for s in seeds for pair in self._cut(splitter, s)]

    def _of_counts(self, rows: Rows, seed: int) -> Iterator[Split]:
        """Deal each cell's observations to the two sides, as if its row had been repeated."""
        random, counts = np.random.default_rng(seed), rows.weight.round().astype(np.int64)
        left = counts
        for share in 1 / np.arange(self.folds, 0, -1) if self.folds else [self.test]:
            held = random.binomial(left, share)
            left = left - held
            if min(np.count_nonzero(held), np.count_nonzero(counts - held)) < 2:
                raise ValueError(f"The weights count {counts.sum()} rows, too few to split so.")
            train, test = (rows._replace(weight=n.astype(float)) for n in (counts - held, held))
            yield Split(train, np.flatnonzero(train.weight), test.take(held > 0), seed, True)

    def _cut(self, splitter: Splitter, seed: int) -> list[tuple[Indices, Indices]]:
        if self.folds is not None:
            least = 2 * (self.folds + (not self.shuffle))
            if splitter.groups is None and splitter.rows < least:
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
                f"rows{'' if splitter.groups is None else ' and groups'}."
            )
        return [(np.sort(train), np.sort(test))]

    @property
    def given_test(self) -> bool:
        return is_pair(self.test)

    @property
    def repeats_one_split(self) -> bool:
        return self.folds is None and (self.given_test or not self.shuffle)


def is_frequency_table(whole: Problem) -> bool:
    """Tell whether frequencies count the cells of a table whose inputs and targets both recur."""
    data = whole.data
    if data.weight is None or whole.encoding.rows.weight_type != "frequency":
        return False
    x, y = data.x.flatten(1).numpy(), data.y.reshape(data.rows, -1).numpy()
    inputs, targets = (row_codes(each).max() + 1 for each in (x, y))
    is_counted = are_counts(whole.given.weight) and data.weight.mean() >= 2
    return bool(is_counted and max(inputs, targets) <= 0.75 * data.rows)
