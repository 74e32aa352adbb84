"""Wild cells: the few values that would set a whole column's scale."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ppl_mlp.data.checks import Floats, Mask
from ppl_mlp.data.weighted import as_counts, median, nanstd, ranked
from ppl_mlp.data.wording import listed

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


def pulled_in(values: Floats, fences: Floats) -> Floats:
    """Compress what lies beyond each column's `fences`: its lowest and highest value, and its sd.

    The map is the identity between them, smooth and increasing. It grows as log log beyond, so
    that a million sd become three.
    """
    low, high, sd = fences
    near = values.clip(low, high)
    excess = (values - near) / sd
    return near + sd * np.sign(excess) * np.log1p(np.log1p(np.abs(excess)))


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


def describe_wild(wild: Mask, values: Floats, rows: pd.Index, columns: Sequence[object]) -> str:
    """Name the first few wild cells by their row and column."""
    cells = np.argwhere(wild)
    named = [f"{values[i, j]:g} in row {rows[i]} of column {columns[j]!r}" for i, j in cells]
    return listed(named, 4)
