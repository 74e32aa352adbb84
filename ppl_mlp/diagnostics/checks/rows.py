"""The training rows that the predictive checks look at, in the order of time."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch

from ppl_mlp.encoding.columns import Dates
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats, Mask
from ppl_mlp.rows.weighted import Indices, merged, row_codes

_MOST_ROWS, _STRETCHES = 2000, 40
"""A longer table is sampled in stretches of consecutive rows, which keep any serial correlation."""


@dataclass(frozen=True, eq=False)
class CheckedRows:
    """Some training rows. One with a frequency weight of 3 appears three times, if it fits.

    Attributes:
        batch: The rows as the model sees them.
        places: Each one's position among the training rows.
        weight: Each one's share of its training row's weight.
        inputs: A code for each one's inputs, which is equal where they repeat.
        agreement: Among the pairs of training rows that have each one's inputs, the share whose
            targets are identical. It is NaN if the inputs do not repeat.
        repetition: The total weight of the training rows, over the number of distinct inputs.
        time: The encoded input that is a date or that rises or falls throughout, if there is one.
        dated: Whether that is a date. The rows are then in its order.
        is_sorted: Whether the table was sorted by a target, which shows as a serial correlation.
    """

    batch: Rows
    places: Indices
    weight: Floats
    inputs: Indices
    agreement: Floats
    repetition: float
    time: int | None
    dated: bool
    is_sorted: bool

    @classmethod
    def of(cls, state: FitState) -> Self:
        data = state.data
        x = torch.column_stack([data.x, *data.conditions])
        inputs = row_codes(x.numpy())
        weight = np.ones(data.rows) if data.weight is None else data.weight.double().numpy()
        time, dated, places = _time_order(state)
        places = places[state.counting()[places].numpy()]
        if len(places) > _MOST_ROWS:
            length = _MOST_ROWS // _STRETCHES
            starts = np.linspace(0, len(places) - length, _STRETCHES).astype(int)
            places = places[(starts[:, None] + np.arange(length)).ravel()]
        copies = weight if state.encoding.rows.weight_type == "frequency" else np.ones(data.rows)
        room = min(1.0, _MOST_ROWS / copies[places].sum())
        counts = np.floor(room * copies[places] + 1e-6).clip(min=1).astype(int)
        places, shares = places.repeat(counts), (weight[places] / counts).repeat(counts)
        batch = data.take(torch.from_numpy(places))
        agreement = _agreement(inputs, data.y.numpy(), copies)[inputs[places]]
        repetition = copies.sum() / (inputs.max() + 1)
        is_sorted = any(_is_sorted(y, inputs) for y in data.y.numpy().reshape(data.rows, -1).T)
        ordering = time, dated, is_sorted
        return cls(batch, places, shares, inputs[places], agreement, repetition, *ordering)

    @property
    def censored(self) -> Floats:
        side = self.batch.censored
        return np.zeros(len(self.places)) if side is None else side.double().numpy()

    def take(self, kept: Mask) -> Self:
        by_row = "places", "weight", "inputs", "agreement"
        fields = {name: getattr(self, name)[kept] for name in by_row}
        return replace(self, batch=self.batch.take(torch.from_numpy(kept)), **fields)


def _agreement(inputs: Indices, y: Floats, weight: Floats) -> Floats:
    first, copies = merged(row_codes(inputs[:, None].astype(float), y), weight)
    counts, squares = np.bincount(inputs, weight), np.bincount(inputs[first], copies**2)
    pairs = np.where(counts >= 2, counts**2 - counts, np.nan)
    return ((squares - counts) / pairs).clip(min=0)


def _time_order(state: FitState) -> tuple[int | None, bool, Indices]:
    """Return the input that is time, whether it is a date, and the rows in its order."""
    inputs, x = state.encoding.inputs, state.data.x.double().numpy()
    if inputs.frozen:  # No column of a module's features is time.
        return None, False, np.arange(len(x))
    if (whitener := inputs.scaling.whitener) is not None:
        x = np.linalg.solve(whitener, x.T).T.round(5)
    for name, encoder in inputs.used.items():
        if isinstance(encoder, Dates):
            column = inputs.spans[name][0]
            return column, True, x[:, column].argsort(kind="stable")
    steps = np.diff(x[:_MOST_ROWS, : len(inputs.indicators)], axis=0)
    moves = (steps != 0).sum(0)
    monotone = np.flatnonzero((np.abs(np.sign(steps).sum(0)) == moves) & (moves > len(steps) / 20))
    return int(monotone[0]) if len(monotone) else None, False, np.arange(len(x))


def _is_sorted(y: Floats, inputs: Indices) -> bool:
    """Say whether a few values come in even runs, or nearly all changes go one way.

    A table that is sorted by every column has them go one way only within runs of equal `inputs`.
    """
    y, inputs = y[~np.isnan(y)], inputs[~np.isnan(y)]
    moves = np.sign(np.diff(y))
    count, within = np.count_nonzero(moves), moves[(np.diff(inputs) == 0) & (moves != 0)]
    is_sorted_within = len(within) > count / 5 and abs(within.mean()) > 0.8
    return bool(abs(moves.sum()) > 0.8 * count or is_sorted_within or _has_even_runs(y))


def _has_even_runs(y: Floats) -> bool:
    """Say whether each of a few values comes in runs of about one length, as in stratified folds.

    Runs that are due to serial correlation have roughly geometric lengths, which vary far more.
    """
    starts = np.flatnonzero(np.diff(y, prepend=np.nan))
    lengths = np.diff(starts, append=len(y))
    if len(starts) >= len(y) / 2:
        return False
    by_row = pd.Series(lengths.repeat(lengths))
    return bool(((by_row / by_row.groupby(y).transform("median") - 1).abs() < 0.3).mean() > 0.75)
