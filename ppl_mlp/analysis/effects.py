"""What a fit says of a column: its effect on the mean prediction, and how much it matters."""

import math
import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import torch

from ppl_mlp._internal.settings import unknown
from ppl_mlp.data.alignment import warn_if_reordered
from ppl_mlp.data.checks import Floats
from ppl_mlp.data.columns import Categories
from ppl_mlp.data.labels import label_counts
from ppl_mlp.data.rows import SHIFTS, RowValues, scalar
from ppl_mlp.data.tables.values import DataWarning
from ppl_mlp.data.targets import Labels
from ppl_mlp.data.weighted import as_counts, ranked
from ppl_mlp.prediction import Prediction, TaskPrediction
from ppl_mlp.prediction.base import tails
from ppl_mlp.prediction.state import FitState

_MOST_VALUES, _MOST_LEVELS = 15, 30
"""The default numbers of values and of levels in an effect. Each costs a prediction of all rows."""
_DRAWS, _PERMUTED_ROWS, _MOST_PERMUTATIONS = 200, 2000, 10
"""Importance permutes a column until it has scored this many rows. These trade noise for time."""


def functions(prediction: Prediction, *, shares: Floats | None = None) -> dict[Hashable, Floats]:
    """Map each output or class to its ``(draws, rows)`` means or probabilities, or their averages.

    Rows are averaged if their `shares` are given. Of two classes, only the second is returned.
    """
    if isinstance(prediction, TaskPrediction):
        each = {task: functions(prediction[task], shares=shares) for task in prediction}
        return {
            task if len(own) == 1 else f"{task}: {name}": values
            for task, own in each.items()
            for name, values in own.items()
        }
    if shares is not None:  # A few rows at a time, so that memory stays bounded.
        parts = (np.arange(part.start, part.stop) for part in prediction._parts)
        draws: Any = sum(
            np.einsum("dr...,r->d...", prediction._of_rows(rows).function_draws, shares[rows])
            for rows in parts
        )
        draws = draws[:, None]
    else:
        draws = prediction.function_draws
    targets = prediction._targets
    names = list(targets.classes if isinstance(targets, Labels) else targets.columns)
    found = dict(zip(names, np.moveaxis(np.atleast_3d(draws), 2, 0), strict=True))
    return {names[1]: found[names[1]]} if isinstance(targets, Labels) and len(names) == 2 else found


def _weighted_rows(state: FitState, X: Any, weights: Any) -> tuple[pd.DataFrame, Floats]:
    """Return the rows of `X` that count, and how many rows each stands for."""
    warn_if_reordered(X, weights=weights)
    inputs, options = state.encoding.inputs, state.encoding.rows
    table, named = inputs.table(X), options.named.get("weights")
    if weights is None and (named is None or named not in table.columns):
        if named is not None and len(table) > 1:
            warnings.warn(
                f"The fit took its weights from the column {named!r}, which X lacks, so these rows "
                "count equally. Pass weights= for them, or weights=1.0 to confirm this.",
                DataWarning,
                stacklevel=4,
            )
        return table, np.ones(len(table))
    given = options.read(table, {"weights": weights}, inputs.parse_options, inputs.used)
    weight = RowValues.of(given).weight
    if not weight.any():
        raise ValueError("All the weights are zero; give some rows a positive weight.")
    return table[weight > 0], as_counts(weight[weight > 0], len(table))


def _mean_at(
    state: FitState, column: Hashable, value: Any, table: pd.DataFrame, counts: Floats
) -> pd.DataFrame:
    """Average each draw's prediction, with `column` set to `value`: draws by outputs."""
    table, column, value = table.copy(), scalar(column), scalar(value)
    _check_column(state, column)
    encoder = state.encoding.inputs.used.get(column)
    if isinstance(encoder, Categories) and encoder.unseen(pd.Series([value])).any():
        raise ValueError(unknown(f"level of {column!r}", value, encoder.levels[:_MOST_LEVELS]))
    table[column] = value
    found = functions(state.predict_or_rate(table), shares=counts / counts.sum())
    return pd.DataFrame({name: values[:, 0] for name, values in found.items()})


def _check_column(state: FitState, column: Hashable) -> None:
    inputs, named = state.encoding.inputs, state.encoding.rows.named
    shifts = [named[option] for option in SHIFTS if option in named]
    if column not in inputs.used and column not in shifts:
        if column in inputs.left_out:
            raise ValueError(
                f"The fit left {column!r} out as {inputs.left_out[column]}, so it has no effect."
            )
        raise ValueError(unknown("column", column, inputs.used))


def effect(
    state: FitState, column: Hashable, X: Any, values: Any, level: float, weights: Any = None
) -> pd.DataFrame:
    _check_column(state, column := scalar(column))
    rows = _weighted_rows(state, X, weights)
    values = _usual_values(state, column, *rows) if values is None else values
    if np.ndim(values) != 1 or not len(values):
        raise ValueError(f"Got values={values!r}; expected a list of values of {column!r}.")
    values = (
        values
        if hasattr(values, "dtype") and not torch.is_tensor(values)
        else [*map(scalar, values)]
    )
    each = [_summary(_mean_at(state, column, value, *rows), level) for value in values]
    found = pd.concat(each, keys=range(len(each)))
    index = pd.Index(values, name=column)
    if len(each[0]) == 1:
        return found.set_axis(index)
    return found.set_axis(pd.MultiIndex.from_product([index, each[0].index.rename("output")]))


def differences(
    state: FitState, column: Hashable, a: object, b: object, X: Any, weights: Any = None
) -> pd.DataFrame:
    rows = _weighted_rows(state, X, weights)
    return _mean_at(state, column, b, *rows) - _mean_at(state, column, a, *rows)


def contrast(
    state: FitState,
    column: Hashable,
    a: object,
    b: object,
    X: Any,
    level: float,
    weights: Any = None,
) -> pd.Series | pd.DataFrame:
    draws = differences(state, column, a, b, X, weights)
    found = _summary(draws, level).assign(p_positive=(draws > 0).mean())
    if len(found) == 1:
        return found.iloc[0].rename(f"{scalar(column)}: {scalar(b)} - {scalar(a)}")
    return found.rename_axis("output")


def _summary(draws: pd.DataFrame, level: float) -> pd.DataFrame:
    lower, upper = draws.quantile(tails(level)).to_numpy()
    return pd.DataFrame({"mean": draws.mean(), "lower": lower, "upper": upper})


def _usual_values(
    state: FitState, column: Hashable, table: pd.DataFrame, counts: Floats
) -> list[object]:
    """Return a category's commonest levels, or else the column's values or some quantiles."""
    inputs = state.encoding.inputs
    cells = (inputs.read(table) if column in inputs.used else table)[column]
    cells, counts = cells.dropna(), counts[cells.notna().to_numpy()]
    if isinstance(encoder := inputs.used.get(column), Categories):
        known = encoder.unseen(cells) == 0
        totals = label_counts(cells[known], counts[known])
        cells = cells[cells.isin(sorted(totals, key=lambda level: -totals[level])[:_MOST_LEVELS])]
    elif cells.nunique() > _MOST_VALUES:
        ranks = (np.linspace(0.02, 0.98, _MOST_VALUES) * (counts.sum() - 1)).round()
        cells = cells.iloc[ranked(cells.rank().to_numpy(float), ranks, counts)]
    mixed = isinstance(encoder, Categories) and cells.dtype == object  # These sort as text.
    return cells.drop_duplicates().sort_values(key=lambda c: c.astype(str) if mixed else c).tolist()


def importance(state: FitState, X: Any, y: Any, **given: Any) -> pd.DataFrame:
    """Measure permutation importance (Breiman 2001) by the log predictive density."""
    warn_if_reordered(X, y=y, **given)
    inputs, table = state.encoding.inputs, state.encoding.inputs.table(X)
    inputs.select(table)  # This refuses rows that have no columns to permute.
    if "weights" not in state.encoding.rows.named and given["weights"] is None:
        del given["weights"]  # Without weights of their own, the rows count equally.
    batch = state.predict(table, **given)._batch
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        values = inputs.unscaled(table)
    draws = torch.linspace(0, state.draws - 1, min(state.draws, _DRAWS)).long()
    weight = 1.0 if batch.weight is None else (batch.weight / batch.weight.mean()).numpy()
    count = min(_MOST_PERMUTATIONS, math.ceil(_PERMUTED_ROWS / len(table)))
    random = np.random.default_rng(0)
    orders = [random.permutation(len(table)) for _ in range(count)]
    categories = [name for name, encoder in inputs.used.items() if isinstance(encoder, Categories)]

    def scores(column: Hashable, order: np.ndarray) -> Floats:
        shuffled, span, unseen = values.copy(), inputs.spans[column], batch.unseen
        shuffled[:, span] = values[order][:, span]
        if unseen is not None and column in categories:
            unseen = unseen.clone()
            unseen[:, categories.index(column)] = unseen[order, categories.index(column)]
        rows = batch._replace(x=torch.from_numpy(inputs.scaled(shuffled)), unseen=unseen)
        return weight * state.predict_encoded(rows)._of_draws(draws).log_prob(y)

    intact = scores(next(iter(inputs.used)), np.arange(len(table)))
    shuffled = {c: np.mean([scores(c, o) for o in orders], axis=0) for c in inputs.used}
    losses = pd.DataFrame(shuffled).rsub(intact, axis=0)
    found = pd.DataFrame({"importance": losses.mean(), "se": losses.sem()})
    return found.sort_values("importance", ascending=False, kind="stable")
