"""The training rows that the predictive checks look at, in the order of time."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from ppl_mlp.data.batch import Batch
from ppl_mlp.data.checks import Floats
from ppl_mlp.data.columns import Dates
from ppl_mlp.data.repeats import Indices, merged, row_codes
from ppl_mlp.prediction.state import FitState

Mask = NDArray[np.bool_]

_MOST_ROWS, _STRETCHES = 2000, 40
"""A longer table is sampled in stretches of consecutive rows, which keep any serial correlation."""


@dataclass(frozen=True, eq=False)
class Rows:
    """Some training rows. One whose weight is 3 appears three times, as far as there is room.

    Attributes:
        batch: The rows as the model sees them.
        places: Each one's position among the training rows.
        weight: What each one counts for.
        inputs: A code for each one's inputs, which is equal where they repeat.
        copies: The total weight of the training rows that have each one's inputs and targets.
        time: The encoded input that is a date or that rises from row to row, if there is one.
    """

    batch: Batch
    places: Indices
    weight: Floats
    inputs: Indices
    copies: Floats
    time: int | None
    is_dated: bool

    @classmethod
    def of(cls, state: FitState) -> Self:
        data = state.data
        x = data.x if data.offset is None else torch.cat([data.x, data.offset[:, None]], dim=1)
        inputs = row_codes(x.numpy())
        codes = row_codes(inputs[:, None].astype(float), data.y.numpy())
        weight = np.ones(data.rows) if data.weight is None else data.weight.double().numpy()
        copies = merged(codes, weight)[1][codes]
        time, is_dated, order = _time_order(state)
        places = order[state.counting()[order].numpy()]
        if len(places) > _MOST_ROWS:
            length = _MOST_ROWS // _STRETCHES
            starts = np.linspace(0, len(places) - length, _STRETCHES).astype(int)
            places = places[(starts[:, None] + np.arange(length)).ravel()]
        room = min(1.0, _MOST_ROWS / weight[places].sum())
        counts = np.floor(room * weight[places] + 1e-6).clip(min=1).astype(int)
        places, shares = places.repeat(counts), (weight[places] / counts).repeat(counts)
        batch = data.take(torch.from_numpy(places))
        return cls(batch, places, shares, inputs[places], copies[places], time, is_dated)

    @property
    def censored(self) -> Floats:
        side = self.batch.censored
        return np.zeros(len(self.places)) if side is None else side.double().numpy()

    def take(self, kept: Mask) -> Self:
        fields = {
            name: getattr(self, name)[kept] for name in ("places", "weight", "inputs", "copies")
        }
        return replace(self, batch=self.batch.take(torch.from_numpy(kept)), **fields)


def _time_order(state: FitState) -> tuple[int | None, bool, Indices]:
    """Return the input that is time, whether it is a date, and the rows in its order."""
    inputs, x = state.encoding.inputs, state.data.x.double().numpy()
    if (whitener := inputs.scaling.whitener) is not None:
        x = np.linalg.solve(whitener, x.T).T.round(5)
    for name, encoder in inputs.used.items():
        if isinstance(encoder, Dates):
            column = inputs.spans[name][0]
            return column, True, x[:, column].argsort(kind="stable")
    steps = np.diff(x[:_MOST_ROWS], axis=0)
    rising = np.flatnonzero((steps >= 0).all(0) & ((steps > 0).sum(0) > len(steps) / 20))
    return int(rising[0]) if len(rising) else None, False, np.arange(len(x))
