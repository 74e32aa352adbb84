"""How far the training rows reach, so that predictions beyond them can be marked.

In a wide table, nearly every new row sets a record in some column. So each bound is widened until
few training rows would have passed it, had they been left out (as in jackknife prediction).
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import ndtri

from ppl_mlp._internal.warning import DataWarning, warn
from ppl_mlp.rows.frames import Floats, Mask
from ppl_mlp.rows.weighted import as_counts, row_codes

_CHANCE = 0.005
"""An ordinary row passes each of four bounds this often: three kinds of tail, and the ellipsoid."""
_FEWEST_ROWS = 20
"""Fewer distinct rows are usually the levels of a design, so their ranges stand as they are."""
_FEWEST_VARYING = 5
"""A column is nearly constant if fewer rows differ from its median, as in a blank pixel."""
_LONG_TAIL = 1.6
"""A tail is long if it reaches this many times as far as a Gaussian's with the same quartiles."""
_TAIL_SCORES = 10
"""A quantile too high to observe is extrapolated from this many of the largest scores."""
_FAR = 3.0
"""A value is far beyond its range at this many margins, and at least half the range's width."""
_MOST_JOINT_COLUMNS, _MOST_JOINT_ROWS, _MOST_STORED = 1000, 4000, 200 * 200
"""These cap the ellipsoid's cost. Beyond 200 columns, only its shortest axes are stored."""
_FLOOR = 1e-7
"""Added to the variances, in squared ranges, so that rounding off an exact relation is inside."""


@dataclass(frozen=True, eq=False)
class Extent:
    """Each encoded column's range, and an ellipsoid that holds the training rows.

    The ellipsoid catches a row whose values are each usual, but never occur together.
    """

    low: Floats
    high: Floats
    """Both are in the user's units, and infinite for a column of indicators."""
    centre: Floats
    axes: Floats | None
    """``(x - centre) @ axes`` has a norm of at most 1 for every training row."""
    targets: tuple[float, float] | None = None
    """A single numeric target's lowest and highest value, which a suggestion must improve on."""
    margins: Floats | None = None
    """How far below `low` and above `high` an ordinary new value may lie, as ``(2, columns)``."""

    @classmethod
    def of(cls, values: Floats, indicators: Mask, wild: Mask, weight: Floats | None = None) -> Self:
        """Measure the encoded rows `values` before scaling, apart from those with `wild` cells."""
        counts, usual = as_counts(weight, len(values)), ~wild.any(1)
        if 0 < counts[~usual].sum() < counts.sum() / 2:
            values = values[usual]
        # A row is left out together with its copies, so weights and repeats play no part.
        distinct = np.unique(row_codes(values), return_index=True)[1]
        values = values[distinct] if len(distinct) < len(values) else values
        low = np.where(indicators, -np.inf, values.min(0))
        high = np.where(indicators, np.inf, values.max(0))
        some = values[:: math.ceil(len(values) / _MOST_JOINT_ROWS)]
        median, centre = np.median(some, axis=0), some.mean(0)
        varies = (some != median).sum(0) >= min(_FEWEST_VARYING, len(some) / 2)
        margins = None
        if len(values) >= _FEWEST_ROWS:
            margins = _margins(values, some, median, ~indicators, varies)
        axes = _axes(values, some, np.where(varies & ~indicators, high - low, 0))
        return cls(low, high, centre, axes, margins=margins)

    def outside(self, values: Floats) -> Mask:
        """Mark the rows that lie beyond a column's range and margin, or beyond the ellipsoid."""
        beyond: Any = self._beyond(values, 1.0, 0.0).any(1)
        if self.axes is not None:
            beyond |= np.linalg.norm((values - self.centre) @ self.axes, axis=1) > 1 + 1e-9
        return beyond

    def far(self, values: Floats) -> Mask:
        """Mark the cells that lie so far beyond their column's range as to deserve a warning."""
        half = np.where(self.high > self.low, (self.high - self.low) / 2, np.inf)
        return self._beyond(values, _FAR, half)

    def warn_if_far(self, values: Floats, rows: Any, columns: Sequence[Hashable]) -> None:
        if (far := self.far(values)).any():
            row, column = np.argwhere(far)[0]
            warn(
                f"{far.any(1).sum():,} of the {len(far):,} rows to predict lie far beyond the "
                f"training rows. In row {rows[row]}, column {columns[column]!r} is "
                f"{values[row, column]:g}, where training ran from {self.low[column]:g} to "
                f"{self.high[column]:g}. Such predictions rest on the prior, not the data; "
                "`prediction.outside` marks them.",
                DataWarning,
            )

    def _beyond(self, values: Floats, times: float, least: Floats | float) -> Mask:
        margins = np.zeros((2, 1)) if self.margins is None else self.margins
        below, above = np.maximum(times * margins, least)
        return (values < self.low - below) | (values > self.high + above)


def _margins(values: Floats, some: Floats, median: Floats, numeric: Mask, varies: Mask) -> Floats:
    """Give each tail of each column a margin, in proportion to its reach from the median.

    A tail's most extreme row is scored by how far it passes the others. Short tails, long ones and
    nearly constant columns are calibrated apart, so that wild columns do not excuse tame ones.
    """
    rows, columns = values.shape
    ends = np.stack([values.min(0), values.max(0)])
    holders, next_ends = np.empty((2, columns), int), ends.copy()
    for side, (extreme, initial) in enumerate([(np.min, np.inf), (np.max, -np.inf)]):
        holders[side] = (values == ends[side]).argmax(0)
        others = np.arange(rows)[:, None] != holders[side]
        next_ends[side] = extreme(values, 0, where=others, initial=initial)
    reach, next_reach = np.abs(ends - median), np.abs(next_ends - median)
    gaps = np.abs(ends - next_ends)
    sd = np.ptp(np.quantile(some, [0.25, 0.75], axis=0), axis=0) / (2 * ndtri(0.75))
    is_long = next_reach > _LONG_TAIL * sd * ndtri(1 - 2 / rows)
    is_blank = ~varies | (next_reach == 0)
    # A nearly constant column says little of its own scale, so it borrows the others'.
    widths = (ends[1] - ends[0])[numeric & varies]
    least = np.where(is_blank, np.median(widths) if len(widths) else 1.0, 0.0)
    reach, next_reach = np.maximum(reach, least), np.maximum(next_reach, least)
    margins = np.zeros((2, columns))
    for kind in (is_blank, ~is_blank & is_long, ~is_blank & ~is_long):
        scores, scored = np.zeros(rows), kind & numeric & (gaps > 0)
        np.maximum.at(scores, holders[scored], gaps[scored] / next_reach[scored])
        margins[kind] = _upper_quantile(scores) * reach[kind]
    return margins


def _axes(values: Floats, some: Floats, widths: Floats) -> Floats | None:
    """Fit the ellipsoid to `some` of the rows, over the columns whose width is not 0."""
    joint, rows, centre = widths > 0, len(some), some.mean(0)
    # With nearly as many columns as rows, chance relations cannot be told from real ones.
    if not 2 <= joint.sum() <= min(_MOST_JOINT_COLUMNS, 0.75 * rows):
        return None
    kept = _MOST_STORED // joint.sum()
    scaled = (some - centre)[:, joint] / widths[joint]
    variances, vectors = np.linalg.eigh(scaled.T @ scaled / rows)
    vectors /= np.sqrt(variances + _FLOOR)
    # This is each row's Mahalanobis distance from the other rows, by Sherman and Morrison.
    squares = np.square(scaled @ vectors).sum(1)
    left_out = np.sqrt(squares * rows / (rows - 1 - squares).clip(min=1e-12))
    axes = np.zeros((len(widths), min(kept, len(vectors))))
    axes[joint] = vectors[:, :kept] / widths[joint, None]
    farthest = np.linalg.norm((values - centre) @ axes, axis=1).max()
    return axes / max(farthest, _upper_quantile(left_out))


def _upper_quantile(scores: Floats) -> float:
    """Estimate the score that a share `_CHANCE` of new rows exceed, under a Pareto tail.

    This is Weissman's estimator, for one plus the score.
    """
    logs, expected = np.log1p(np.sort(scores)[::-1]), _CHANCE * len(scores)
    count = min(int((scores > 0).sum()), max(_TAIL_SCORES, math.ceil(expected)), len(logs) - 1)
    if count == 0:
        return 0.0
    slope = logs[:count].mean() - logs[count]
    return float(np.expm1(logs[count] + slope * max(0.0, math.log(count / expected))))
