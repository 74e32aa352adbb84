"""Wild cells: the few values that would set a whole column's scale."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ppl_mlp.data.checks import Floats, Mask
from ppl_mlp.data.wording import listed

_FEW = 0.1
"""The largest share of a column that can be wild."""
_FEWEST_VALUES = 10
_FENCE = 8.0
"""In multiples of the largest ordinary deviation. For a Gaussian column, that is about 13 sd."""
_INFLATION = 3.0
"""Far values that widen the sd by less do no harm, and are usual in a log-normal column."""


def wild_cells(values: Floats) -> Mask:
    """Mark the cells of ``(rows, columns)`` that are far from the rest and dominate their sd."""
    wild = np.zeros(values.shape, dtype=bool)
    for column in range(values.shape[1]):
        wild[:, column] = _wild(values[:, column])
    return wild


def _wild(column: Floats) -> Any:
    present = column[~np.isnan(column)]
    if len(present) < _FEWEST_VALUES:
        return False
    # Ties at the median are left out, or a column of mostly zeros would have no spread.
    deviations = np.abs(column - np.median(present))
    spread = deviations[deviations > 0]
    if len(spread) < _FEWEST_VALUES // 2:
        return False
    ordinary = len(spread) - max(2, int(_FEW * len(spread))) - 1
    far = deviations > _FENCE * np.partition(spread, ordinary)[ordinary]
    with np.errstate(over="ignore"):
        return far.any() and far & (present.std() > _INFLATION * np.nanstd(column[~far]))


def without_wild(values: Floats) -> Floats:
    """Return ``(rows, columns)`` with NaN in place of the wild cells."""
    return np.where(wild_cells(values), np.nan, values)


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
    def find(cls, inputs: Floats, indicators: Mask, targets: pd.DataFrame) -> Self:
        """Search the numeric targets, and the `inputs` that are not `indicators`."""
        y = np.full(targets.shape, np.nan)
        for i, (_, column) in enumerate(targets.items()):
            if column.dtype.kind in "iuf":
                y[:, i] = column.to_numpy(float, na_value=np.nan)
        in_x, in_y = wild_cells(inputs) & ~indicators, wild_cells(y)
        both = in_x.any(1, keepdims=True) & in_y.any(1, keepdims=True)
        return cls(*(mask & ~(mask & both).any(0) for mask in (in_x, in_y)))


def describe_wild(wild: Mask, values: Floats, rows: pd.Index, columns: Sequence[object]) -> str:
    """Name the first few wild cells by their row and column."""
    cells = np.argwhere(wild)
    named = [f"{values[i, j]:g} in row {rows[i]} of column {columns[j]!r}" for i, j in cells]
    return listed(named, 4)
