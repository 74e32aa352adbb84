"""Wild cells: the few values that would set a whole column's scale."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from torch import Tensor

from ppl_mlp._internal.warning import DataWarning, warn
from ppl_mlp._internal.wording import listed
from ppl_mlp.encoding.targets import Targets
from ppl_mlp.rows.frames import Floats, Mask
from ppl_mlp.rows.weighted import as_counts, median, nanmean, nanstd, ranked

_FEW = 0.1
"""The largest share of a column that can be wild."""
_FEWEST_VALUES = 10
_FENCE = 8.0
"""In multiples of the largest ordinary deviation. For a Gaussian column, that is about 13 sd."""
_INFLATION = 3.0
"""Far values that widen the sd by less do no harm, and are usual in a log-normal column."""


def wild_cells(values: Floats, weight: Floats | None = None) -> Mask:
    """Mark the cells of ``(rows, columns)`` that are far from the rest and dominate their sd."""
    wild = np.zeros(values.shape, dtype=bool)
    counts = as_counts(weight, len(values))
    for column in range(values.shape[1]):
        wild[:, column] = _wild(np.ascontiguousarray(values[:, column]), counts)
    return wild


def _wild(column: Floats, counts: Floats) -> Any:
    present = ~np.isnan(column)
    if counts[present].sum() < _FEWEST_VALUES:
        return False
    # Ties at the median are left out, or a column of mostly zeros would have no spread.
    deviations = np.abs(column - median(column[present], counts[present]))
    spread, repeats = deviations[deviations > 0], counts[deviations > 0]
    if (total := repeats.sum()) < _FEWEST_VALUES // 2:
        return False
    ordinary = total - max(2, int(_FEW * total)) - 1
    far = deviations > _FENCE * spread[ranked(spread, ordinary, repeats)]
    if not far.any():
        return False
    with np.errstate(over="ignore"):
        whole, rest = nanstd(np.column_stack([column, np.where(far, np.nan, column)]), counts)
    return far & (whole > _INFLATION * rest)


def without_wild(values: Floats, weight: Floats | None = None) -> Floats:
    """Return ``(rows, columns)`` with NaN in place of the wild cells."""
    return np.where(wild_cells(values, weight), np.nan, values)


def usual_mean(values: Floats, weight: Floats | None) -> Floats:
    """Return each column's mean, over the cells that are neither missing nor wild."""
    return nanmean(without_wild(values, weight), weight)


def pulled_in(values: Tensor, fences: Floats) -> Tensor:
    """Compress what lies beyond each column's `fences`: its lowest and highest value, and its sd.

    The map is the identity between them, smooth and increasing. It grows as log log beyond, so
    that a million sd become three.
    """
    low, high, sd = values.new_tensor(fences)
    near = values.maximum(low).minimum(high)
    excess = (values - near) / sd
    return near + sd * excess.sign() * excess.abs().log1p().log1p()


class WildCells(NamedTuple):
    """Masks over the encoded inputs and over the targets.

    A row that is extreme in both an input and a target is no slip, but a large case of a real
    relation. Its columns are left alone, since pulling the input in would bend that relation.
    """

    inputs: Mask
    targets: Mask

    @classmethod
    def find(
        cls, inputs: Floats, indicators: Mask, targets: pd.DataFrame, weight: Floats | None = None
    ) -> Self:
        """Search the numeric targets, and the `inputs` that are not `indicators`."""
        y = np.full(targets.shape, np.nan)
        for i, (_, column) in enumerate(targets.items()):
            if column.dtype.kind in "iuf":
                y[:, i] = column.to_numpy(float, na_value=np.nan)
        in_x, in_y = wild_cells(inputs, weight) & ~indicators, wild_cells(y, weight)
        both = in_x.any(1, keepdims=True) & in_y.any(1, keepdims=True)
        return cls(*(mask & ~(mask & both).any(0) for mask in (in_x, in_y)))

    def among_numbers(self, encoding: Targets, y: pd.DataFrame, weight: Floats | None) -> Self:
        """A class label is never wild, and a count or an amount only if its logarithm is too."""
        cells = self.targets.copy()
        for i in np.flatnonzero(cells.any(0)).tolist():
            part, _ = encoding.by_column[list(encoding.columns).index(y.columns[i])]
            if part.is_amount:
                values = y.iloc[:, [i]].to_numpy(float, na_value=np.nan)
                logs = np.log(np.where(values > 0, values, np.nan))
                cells[:, i] &= wild_cells(logs, weight)[:, 0]
            cells[:, i] &= not part.is_labels
        return self._replace(targets=cells)

    def with_medians(self, y: pd.DataFrame, weight: Floats | None) -> pd.DataFrame:
        """Return the targets to learn a scale from, with the median in place of wild cells."""
        y = y.copy()
        for i in map(int, np.flatnonzero(self.targets.any(0))):
            column = y.iloc[:, i]
            values = column.to_numpy(float, na_value=np.nan)
            counts = as_counts(weight, len(values)) * ~np.isnan(values)
            middle = column.iloc[ranked(values, (counts.sum() - 1) // 2, counts)]
            y.isetitem(i, column.mask(self.targets[:, i], middle).to_numpy())
        return y

    def warn(
        self, x: Floats, names: Sequence[object], y: pd.DataFrame, *, is_pulled_in: bool
    ) -> None:
        remedy = "If they are mistakes, correct them or make them NaN."
        if self.inputs.any():
            cells = _describe(self.inputs, x, y.index, names)
            effect = "are pulled in towards the others" if is_pulled_in else "may distort the fit"
            told = f"X holds values far from the rest of their column: {cells}. They {effect}."
            warn(f"{told} {remedy}", DataWarning)
        if self.targets.any():
            values = y.apply(pd.to_numeric, errors="coerce").to_numpy(float, na_value=np.nan)
            cells = _describe(self.targets, values, y.index, y.columns.tolist())
            warn(
                f"y holds values far from the rest: {cells}. Only heavy-tailed noise, as under "
                f'likelihood="student_t", keeps them from distorting the fit. {remedy}',
                DataWarning,
            )


def _describe(wild: Mask, values: Floats, rows: pd.Index, columns: Sequence[object]) -> str:
    """Name the first few wild cells by their row and column."""
    cells = np.argwhere(wild)
    named = [f"{values[i, j]:g} in row {rows[i]} of column {columns[j]!r}" for i, j in cells]
    return listed(named, 4)
