"""How far the training rows reach, so that predictions beyond them can be marked."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ppl_mlp.data.checks import Floats, Mask
from ppl_mlp.data.weighted import as_counts

_MOST_JOINT_COLUMNS, _ROWS_PER_COLUMN = 200, 10
"""With more columns or fewer rows, the covariance is too poorly known to judge a row by."""
_FLOOR = 1e-4
"""Added to the variances, in squared ranges, so that rounding off an exact relation is inside."""


@dataclass(frozen=True, eq=False)
class Extent:
    """Each encoded column's range, and the ellipsoid that just holds the training rows.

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

    @classmethod
    def of(cls, values: Floats, indicators: Mask, wild: Mask, weight: Floats | None = None) -> Self:
        """Measure the encoded rows `values` before scaling, apart from those with `wild` cells."""
        counts, usual = as_counts(weight, len(values)), ~wild.any(1)
        if 0 < counts[~usual].sum() < counts.sum() / 2:
            values, counts = values[usual], counts[usual]
        low = np.where(indicators, -np.inf, values.min(0))
        high = np.where(indicators, np.inf, values.max(0))
        centre, joint = counts @ values / counts.sum(), ~indicators & (high > low)
        if not 2 <= joint.sum() <= min(_MOST_JOINT_COLUMNS, counts.sum() / _ROWS_PER_COLUMN):
            return cls(low, high, centre, None)
        widths = (high - low)[joint]
        scaled = (values - centre)[:, joint] / widths
        variances, vectors = np.linalg.eigh(scaled.T * counts @ scaled / counts.sum())
        vectors /= np.sqrt(variances + _FLOOR)
        axes = np.zeros((len(low), len(widths)))
        axes[joint] = vectors / widths[:, None] / np.linalg.norm(scaled @ vectors, axis=1).max()
        return cls(low, high, centre, axes)

    def outside(self, values: Floats) -> Mask:
        """Mark the rows that lie beyond a column's range, or beyond the ellipsoid."""
        beyond: Any = ((values < self.low) | (values > self.high)).any(1)
        if self.axes is not None:
            beyond |= np.linalg.norm((values - self.centre) @ self.axes, axis=1) > 1 + 1e-9
        return beyond

    def far(self, values: Floats) -> Mask:
        """Mark the cells that lie beyond their column's range by over half its width."""
        margin = np.where(self.high > self.low, (self.high - self.low) / 2, np.inf)
        return (values < self.low - margin) | (values > self.high + margin)
