"""Splitting rows for testing, validation and cross-validation."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ppl_mlp.rows.weighted import Indices

Permute = Callable[[int], Indices]
"""Returns a random permutation of ``range(n)``."""


@dataclass(frozen=True, eq=False)
class Splitter:
    """A splitter applies the same rules to every split of one table.

    Attributes:
        rows: The number of rows.
        shuffle: With False, held-out rows follow the training rows, which keeps time order.
        groups: A label for each row. Rows of one group stay on one side of a split.
        classes: A label for each row. Shuffled rows without groups are stratified by it.
    """

    rows: int
    shuffle: bool = True
    groups: Any = None
    classes: Any = None

    def holdout(self, fraction: float, permute: Permute) -> tuple[Indices, Indices]:
        """Return the indices of the training rows, and of about `fraction` of the rows."""
        order = permute if self.shuffle else np.arange
        held = np.zeros(self.rows, dtype=bool)
        if self.groups is not None:
            units = self._units()
            last_first = order(units.max() + 1)[::-1]
            sizes = np.cumsum(np.bincount(units)[last_first])
            count = min(np.abs(sizes - fraction * self.rows).argmin() + 1, len(sizes) - 1)
            held = np.isin(units, last_first[:count])
        elif (strata := self._strata()) is not None:
            for members in (np.flatnonzero(strata == k) for k in range(strata.max() + 1)):
                count = min(round(fraction * len(members)), len(members) - 1)
                held[members[permute(len(members))[:count]]] = True
        else:
            train, test = np.split(order(self.rows), [self.rows - round(fraction * self.rows)])
            return train, test
        return np.flatnonzero(~held), np.flatnonzero(held)

    def folds(self, count: int, random: int | Permute) -> list[tuple[Indices, Indices]]:
        """Return the training and held-out indices of each fold.

        Args:
            random: A seed for scikit-learn's stratified folds, or a permutation, by which the
                rows or groups are dealt to the folds in turn.

        Without `shuffle`, each fold is trained on the rows before it.
        """
        from sklearn import model_selection  # Importing it takes a second.

        units, strata = self._units(), self._strata()
        size, least = units.max() + 1, count + (not self.shuffle)
        if size < least:
            kind = "rows" if self.groups is None else "groups"
            raise ValueError(
                f"{count} folds need {least} {kind}, and there are {size}. Lower `folds`."
            )
        if not self.shuffle:
            splitter = model_selection.TimeSeriesSplit(count)
        elif callable(random):
            splitter = model_selection.PredefinedSplit(random(size) % count)
        else:
            folding = model_selection.KFold if strata is None else model_selection.StratifiedKFold
            splitter = folding(count, shuffle=True, random_state=random)
        with warnings.catch_warnings(action="ignore"):  # A class may have fewer rows than folds.
            parts = list(splitter.split(np.arange(size), strata))
        return [
            (np.flatnonzero(np.isin(units, train)), np.flatnonzero(np.isin(units, held)))
            for train, held in parts
        ]

    def _units(self) -> Indices:
        """Number what is split whole, each row or each group, in order of first appearance."""
        return np.arange(self.rows) if self.groups is None else codes(self.groups)

    def _strata(self) -> Indices | None:
        stratified = self.classes is not None and self.groups is None and self.shuffle
        return codes(self.classes) if stratified else None


def codes(labels: Any) -> Indices:
    """Number the distinct labels in order of first appearance. Missing labels count as one."""
    return pd.factorize(pd.Series(labels), use_na_sentinel=False)[0]
