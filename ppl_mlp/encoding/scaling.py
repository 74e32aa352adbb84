"""Bringing inputs to the scale that a network's priors expect."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppl_mlp.encoding.outliers import pulled_in
from ppl_mlp.rows.frames import Floats, Mask
from ppl_mlp.rows.weighted import as_counts, mean_and_sd, median, nanstd

_ORDINARY = 3.0
"""Squashing is linear within this many robust sds of the median.

It is a heuristic: a lower value tames outliers more, and distorts more ordinary values.
"""
_LONG_TAIL, _VAST_TAIL = 15.0, 300.0
"""These limits on a column's reach, in robust sds, were set on validation rows."""
_MOST_GRADES = 20
_INDICATOR_SCALE = 0.5
"""Indicators are divided by the sd of a Bernoulli(0.5).

Divided by its own sd, a rare category would become a huge input.
"""
_WHITENING_FLOOR = 1e-4
"""Whitening treats smaller variances as this one, which caps its gain at 100.

It is a heuristic: such directions are mostly rounding, and should not reach unit variance.
"""


@dataclass(frozen=True, eq=False)
class Scaling:
    """Pulls in wild cells, squashes, standardises and whitens, in that order."""

    loc: Floats
    scale: Floats
    ordinary: Floats | None = None
    """If inputs are squashed, this holds their medians and robust sds, as ``(2, columns)``.

    A column with an sd of 0 is left as it is.
    """
    whitener: Floats | None = None
    fences: Floats | None = None
    """If some cells were wild, this holds the argument of `pulled_in`, as ``(3, columns)``."""

    @classmethod
    def learn(
        cls,
        values: Floats,
        indicators: Mask,
        wild: Mask,
        weight: Floats | None = None,
        *,
        standardize: bool,
        whiten: bool,
        squash: bool,
        most_reach: Floats | float = np.inf,
    ) -> Self:
        """Fit the scaling to `values`. `indicators` marks one-hot and missingness columns.

        Without `squash`, a column is still squashed if its reach exceeds its `most_reach`.
        """
        if not standardize and (whiten or squash):
            raise ValueError("whiten and squash rescale the inputs; they need standardize=True.")
        if not standardize:
            return cls(np.zeros(values.shape[1]), np.ones(values.shape[1]))
        fences = _fences(values, wild, weight) if wild.any() else None
        values = values if fences is None else pulled_in(torch.tensor(values), fences).numpy()
        ordinary = _ordinary(values, indicators, weight, squash, most_reach)
        if ordinary is not None:
            values = _squashed(torch.tensor(values.copy()), ordinary).numpy()
        loc, sd = mean_and_sd(values, weight)
        scale = np.where(np.ptp(values, axis=0) > 0, sd, 1.0)
        scale[indicators] = _INDICATOR_SCALE
        whitener = _whitener((values - loc) / scale, weight) if whiten else None
        return cls(loc, scale, ordinary, whitener, fences)

    @property
    def rescales(self) -> bool:
        return bool(self.loc.any() or (self.scale != 1).any())

    @property
    def options(self) -> dict[str, Any]:
        """Return the options of `learn` that gave this scaling."""
        found = {"standardize": self.rescales, "whiten": self.whitener is not None}
        return found | {"squash": (self.ordinary is not None and self.ordinary[1].all()) or None}

    def apply(self, values: Tensor) -> Tensor:
        values = values if self.fences is None else pulled_in(values, self.fences)
        values = values if self.ordinary is None else _squashed(values, self.ordinary)
        scaled = (values - values.new_tensor(self.loc)) / values.new_tensor(self.scale)
        return scaled if self.whitener is None else scaled @ values.new_tensor(self.whitener)


def _fences(values: Floats, wild: Mask, weight: Floats | None) -> Floats:
    """Fence each column that has wild cells at the range of its other cells."""
    rest = np.where(wild, np.nan, values)
    found = [np.nanmin(rest, 0), np.nanmax(rest, 0), nanstd(rest, weight)]
    return np.where(wild.any(0), found, [[-np.inf], [np.inf], [1.0]])


class _Spread(NamedTuple):
    median: float
    sd: float
    reach: float
    """The farthest value's distance from the median, in robust sds."""


def _robust_spread(column: Floats, counts: Floats) -> _Spread:
    middle = median(column, counts)
    # Ties at the median are left out, or a column of mostly zeros would have no spread.
    deviations, off = np.abs(column - middle), column != middle
    sd = 1.4826 * (median(deviations[off], counts[off]) if off.any() else 1)
    return _Spread(middle, sd, deviations.max() / sd)


def reach_limit(targets: pd.DataFrame, weight: Floats | None) -> float:
    """Return the reach, in robust sds, beyond which an input is squashed.

    A measurement may follow an input far along its tail, and one with long tails of both signs has
    no logarithm to follow it by. Classes and grades cannot.
    """
    columns = targets.select_dtypes("number").to_numpy(float, na_value=np.nan).T
    measured = [np.nan_to_num(y) for y in columns if len(np.unique(y)) > _MOST_GRADES]
    counts = as_counts(weight, len(targets))
    if any(y.min() < 0 and _robust_spread(y, counts).reach > _LONG_TAIL for y in measured):
        return np.inf
    return _VAST_TAIL if measured else _LONG_TAIL


def _ordinary(
    values: Floats,
    indicators: Mask,
    weight: Floats | None,
    squash: bool,
    most_reach: Floats | float,
) -> Floats | None:
    """Return `Scaling.ordinary`. Medians are slow, so none is taken of an indicator."""
    if not squash and np.isinf(most_reach).all():
        return None
    counts = as_counts(weight, len(values))
    spreads = [
        _Spread(0.0, 1.0, 0.0) if is_indicator else _robust_spread(column, counts)
        for column, is_indicator in zip(values.T, indicators, strict=True)
    ]
    medians, sds, reaches = np.transpose(spreads)
    is_squashed = np.logical_or(squash, reaches > most_reach)
    return np.stack([medians, np.where(is_squashed, sds, 0.0)]) if is_squashed.any() else None


def _squashed(values: Tensor, ordinary: Floats) -> Tensor:
    """Take robust z-scores, and compress their tails logarithmically, smoothly and in order."""
    middle, spread = values.new_tensor(ordinary)
    z = (values - middle) / spread.where(spread > 0, 1.0)
    near = z.clamp(-_ORDINARY, _ORDINARY)
    return (near + z.sign() * (z - near).abs().log1p()).where(spread > 0, values)


def _whitener(standardized: Floats, weight: Floats | None) -> Floats:
    """Return the ZCA whitening matrix, ``covariance**-0.5``, which changes each column least."""
    if weight is not None:
        standardized = standardized * np.sqrt(weight / weight.mean())[:, None]
    variances, axes = np.linalg.eigh(standardized.T @ standardized / len(standardized))
    gains = np.where(variances > 1e-12, variances.clip(min=_WHITENING_FLOOR) ** -0.5, 1.0)
    return (axes * gains) @ axes.T
