"""What a fit says of a column: its effect on the mean prediction, and how much it matters."""

import math
import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import torch

from ppl_mlp._internal.settings import unknown
from ppl_mlp.data.checks import Floats
from ppl_mlp.data.columns import Categories
from ppl_mlp.data.rows import SHIFTS
from ppl_mlp.data.tables.values import DataWarning
from ppl_mlp.data.targets import Labels
from ppl_mlp.prediction import Prediction, TaskPrediction
from ppl_mlp.prediction.base import tails
from ppl_mlp.prediction.state import FitState

_MOST_VALUES, _MOST_LEVELS = 15, 30
"""The default numbers of values and of levels in an effect. Each costs a prediction of all rows."""
_DRAWS, _PERMUTED_ROWS, _MOST_PERMUTATIONS = 200, 2000, 10
"""Importance permutes a column until it has scored this many rows. These trade noise for time."""


def functions(prediction: Prediction, *, averaged: bool = False) -> dict[Hashable, Floats]:
    """Map each output or class to its ``(draws, rows)`` means or probabilities, or their averages.

    Of two classes, only the second is given.
    """
    if isinstance(prediction, TaskPrediction):
        each = {task: functions(prediction[task], averaged=averaged) for task in prediction}
        return {
            task if len(own) == 1 else f"{task}: {name}": values
            for task, own in each.items()
            for name, values in own.items()
        }
    if averaged:  # A few rows at a time, so that memory stays bounded.
        parts = (prediction._of_rows(np.arange(s.start, s.stop)) for s in prediction._parts)
        draws = sum(part.function_draws.sum(1, keepdims=True) for part in parts) / len(prediction)
    else:
        draws = prediction.function_draws
    targets = prediction._targets
    names = list(targets.classes if isinstance(targets, Labels) else targets.columns)
    found = dict(zip(names, np.moveaxis(np.atleast_3d(draws), 2, 0), strict=True))
    return {names[1]: found[names[1]]} if isinstance(targets, Labels) and len(names) == 2 else found


def mean_at(state: FitState, column: Hashable, value: Any, X: Any) -> pd.DataFrame:
    """Average each draw's prediction over `X`, with `column` set to `value`: draws by outputs."""
    table = state.encoding.inputs.table(X).copy()
    _check_column(state, column)
    encoder = state.encoding.inputs.used.get(column)
    if isinstance(encoder, Categories) and encoder.unseen(pd.Series([value])).any():
        raise ValueError(unknown(f"level of {column!r}", value, encoder.levels[:_MOST_LEVELS]))
    table[column] = value
    found = functions(state.predict_or_rate(table), averaged=True)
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


def effect(state: FitState, column: Hashable, X: Any, values: Any, level: float) -> pd.DataFrame:
    _check_column(state, column)
    values = _usual_values(state, column, X) if values is None else values
    if np.ndim(values) != 1 or not len(values):
        raise ValueError(f"Got values={values!r}; expected a list of values of {column!r}.")
    each = [_summary(mean_at(state, column, value, X), level) for value in values]
    found = pd.concat(each, keys=range(len(each)))
    index = pd.Index(values, name=column)
    if len(each[0]) == 1:
        return found.set_axis(index)
    return found.set_axis(pd.MultiIndex.from_product([index, each[0].index.rename("output")]))


def differences(state: FitState, column: Hashable, a: object, b: object, X: Any) -> pd.DataFrame:
    return mean_at(state, column, b, X) - mean_at(state, column, a, X)


def contrast(
    state: FitState, column: Hashable, a: object, b: object, X: Any, level: float
) -> pd.Series | pd.DataFrame:
    draws = differences(state, column, a, b, X)
    found = _summary(draws, level).assign(p_positive=(draws > 0).mean())
    if len(found) == 1:
        return found.iloc[0].rename(f"{column}: {b} - {a}")
    return found.rename_axis("output")


def _summary(draws: pd.DataFrame, level: float) -> pd.DataFrame:
    lower, upper = draws.quantile(tails(level)).to_numpy()
    return pd.DataFrame({"mean": draws.mean(), "lower": lower, "upper": upper})


def _usual_values(state: FitState, column: Hashable, X: Any) -> list[object]:
    """Return a category's commonest levels, or else the column's values or some quantiles."""
    inputs = state.encoding.inputs
    cells = (inputs.read(X) if column in inputs.used else inputs.table(X))[column].dropna()
    if isinstance(encoder := inputs.used.get(column), Categories):
        cells = cells[encoder.unseen(cells) == 0]
        cells = cells[cells.isin(cells.value_counts().index[:_MOST_LEVELS])]
    elif cells.nunique() > _MOST_VALUES:
        cells = cells.quantile(np.linspace(0.02, 0.98, _MOST_VALUES), interpolation="nearest")
    mixed = isinstance(encoder, Categories) and cells.dtype == object  # These sort as text.
    return cells.drop_duplicates().sort_values(key=lambda c: c.astype(str) if mixed else c).tolist()


def importance(state: FitState, X: Any, y: Any, **given: Any) -> pd.DataFrame:
    """Measure permutation importance (Breiman 2001) by the log predictive density."""
    inputs, table = state.encoding.inputs, state.encoding.inputs.table(X)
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
    losses = pd.DataFrame(
        {c: intact - np.mean([scores(c, o) for o in orders], axis=0) for c in inputs.used}
    )
    found = pd.DataFrame({"importance": losses.mean(), "se": losses.sem()})
    return found.sort_values("importance", ascending=False, kind="stable")
