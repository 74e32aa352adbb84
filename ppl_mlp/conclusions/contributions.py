"""Shapley values of the posterior mean prediction, against a background of rows.

A walk turns a background row into the row to explain, one column at a time, and credits each column
with its step (Strumbelj and Kononenko 2014). Every order is also walked in reverse, which is exact
for interactions of two columns. Each walk takes a few of the draws, so that together they use many.
"""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from ppl_mlp._internal.batching import chunks
from ppl_mlp._internal.warning import silenced
from ppl_mlp.conclusions.effects import check_precisions, weighted_rows
from ppl_mlp.conclusions.quantities import Quantity, check_tail
from ppl_mlp.encoding.columns import Categories
from ppl_mlp.findings import show
from ppl_mlp.inference.results import Draws, Linearized
from ppl_mlp.prediction import Prediction
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats
from ppl_mlp.rows.weighted import Indices

_STEPS, _FEWEST_WALKS, _MOST_WALKS = 800, 32, 300
"""A row's walks take about this many steps each way. These trade noise for time."""
_DRAWS, _MOST_BACKGROUND = 4, 4000
"""The draws behind one walk, and the background rows that walks may start from."""


def contributions(
    state: FitState, X: Any, background: Any, seed: int, weights: Any, quantity: Quantity
) -> pd.DataFrame:
    table = state.encoding.inputs.table(X)
    state.encoding.inputs.select(table)  # This refuses rows that have no columns.
    others, counts = weighted_rows(state, background, weights)
    ours, theirs = state.predict_or_rate(table), state.predict_or_rate(others)
    game, random = _Game(state, quantity, table, others), np.random.default_rng(seed)
    show(*check_precisions(state, quantity, table), *check_tail(state, quantity, theirs, counts))
    ends, starts = _means(quantity, ours), _means(quantity, theirs).to_numpy()
    shares, by_value = counts / counts.sum(), np.argsort(starts[:, 0], kind="stable")
    pool, pool_shares = _representatives(by_value, shares[by_value], _MOST_BACKGROUND)
    count = int(np.clip(_STEPS // len(game.columns), _FEWEST_WALKS, _MOST_WALKS))
    chosen, chosen_shares = _representatives(np.arange(len(pool)), pool_shares, count)
    repeats, rows = math.ceil(count / len(chosen)), np.arange(len(table))
    found: Any = 0.0
    for start, share in zip(pool[chosen] + len(table), chosen_shares, strict=True):
        for _ in range(repeats):
            found += share / repeats * game.walk(np.full_like(rows, start), rows, random)
    if len(chosen) < len(pool):
        # A control variate: how the chosen rows differ from the pool, as seen from a middle row.
        middle = np.full_like(pool, pool[len(pool) // 2])
        steps = game.walk(pool + len(table), middle + len(table), random)
        found += np.tensordot(pool_shares, steps, 1) - np.tensordot(chosen_shares, steps[chosen], 1)
    # The Monte Carlo error of a row's total is shared out by size, so an idle column stays at 0.
    gaps, sizes = ends.to_numpy() - shares @ starts - found.sum(1), np.abs(found) + 1e-300
    found += gaps[:, None] * (sizes / sizes.sum(1, keepdims=True))
    each = {
        name: pd.DataFrame(found[..., i], table.index, game.columns) for i, name in enumerate(ends)
    }
    return pd.concat(each, axis=1, names=["output", None]) if len(each) > 1 else each.popitem()[1]


def _means(quantity: Quantity, prediction: Prediction) -> pd.DataFrame:
    """Average over the draws, into a table of rows by outputs."""
    parts = (prediction._of_rows(np.arange(p.start, p.stop)) for p in prediction._parts)
    means = ({k: draws.mean(0) for k, draws in quantity.by_row(p).items()} for p in parts)
    return pd.concat(map(pd.DataFrame, means))


def _representatives(rows: Indices, shares: Floats, most: int) -> tuple[Indices, Floats]:
    """Return the rows and their shares or, of more than `most`, a systematic sample."""
    if len(rows) <= most:
        return rows, shares
    places = np.searchsorted(shares.cumsum(), (np.arange(most) + 0.5) / most)
    return rows[places], np.full(most, 1 / most)


class _Game:
    """Predicts mixtures of two rows. The background's rows are numbered after those to explain."""

    def __init__(
        self, state: FitState, quantity: Quantity, table: pd.DataFrame, background: pd.DataFrame
    ) -> None:
        inputs, options = state.encoding.inputs, state.encoding.rows
        both = table, background
        shifts = {k: name for k, name in options.named.items() if k in options.neutral}
        for name in shifts.values():
            if (name in table.columns) != (name in background.columns):
                raise ValueError(
                    f"Only one of X and background has the column {name!r}. Give it to both, or "
                    "to neither for one trial or unit of exposure."
                )
        shifts = {option: name for option, name in shifts.items() if name in table.columns}
        self.columns = [c for c in inputs.columns if c in inputs.used or c in shifts.values()]
        with silenced():  # Predicting has raised their warnings.
            self._values = np.vstack([inputs.unscaled(each) for each in both])
            self._unseen = np.vstack([inputs.unseen(each) for each in both])
            self._row = state.predict_or_rate(table[:1])._batch
        named: Any = dict.fromkeys(shifts)
        given = (state.encoding.read(each, **named).options(shifts) for each in both)
        self._shifts = pd.concat(map(pd.DataFrame, given))
        place: dict[Hashable, int] = {name: i for i, name in enumerate(self.columns)}
        self._of_values = np.zeros(self._values.shape[1], int)
        for name, span in inputs.spans.items():
            self._of_values[span] = place[name]
        self._of_unseen = [place[k] for k, e in inputs.used.items() if isinstance(e, Categories)]
        self._of_shifts = [place[name] for name in shifts.values()]
        if isinstance(found := state.approximation, Linearized):  # Each row would cost a Jacobian.
            state = replace(state, approximation=Draws(found.mean[None, None]))
        self._state, self._quantity = state, quantity

    def walk(self, starts: Indices, ends: Indices, random: np.random.Generator) -> Floats:
        """Return each column's step in one order and its reverse: ``(rows, columns, outputs)``."""
        count, state, inputs = len(self.columns), self._state, self._state.encoding.inputs
        draws = torch.from_numpy(random.permutation(state.draws)[:_DRAWS])
        rank = random.permutation(count)
        moved = rank < np.arange(count + 1)[:, None]
        moved = np.vstack([moved, ~moved])

        def mixed(values: NDArray[Any], columns: Any, part: slice) -> NDArray[Any]:
            end, start = values[ends[part], None], values[starts[part], None]
            found = np.where(moved[:, columns], end, start)
            return found.reshape(len(found) * len(moved), -1)

        steps = []
        for part in chunks(len(ends), len(moved) * len(self._of_values)):
            x = torch.from_numpy(inputs.scaled(mixed(self._values, self._of_values, part)))
            batch: Rows = self._row.take(torch.zeros(len(x), dtype=torch.long))
            batch = batch._replace(x=x, unseen=None)
            if self._unseen.any() and inputs.categories:
                unseen = mixed(self._unseen, self._of_unseen, part)
                batch = batch._replace(unseen=torch.from_numpy(unseen))
            if self._of_shifts:
                shifts = mixed(self._shifts.to_numpy(float), self._of_shifts, part)
                fields = (state.encoding.rows.option(str(name)).field for name in self._shifts)
                given = state.encoding.rows.encode(Rows(**dict(zip(fields, shifts.T, strict=True))))
                batch = Rows(*(a if b is None else b for a, b in zip(batch, given, strict=True)))
            values = _means(self._quantity, state.predict_encoded(batch)._of_draws(draws))
            changes = np.diff(values.to_numpy().reshape(-1, 2, count + 1, values.shape[1]), axis=2)
            steps.append((changes[:, 0] - changes[:, 1])[:, rank] / 2)
        return np.concatenate(steps)
