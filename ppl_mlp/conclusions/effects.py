"""What a fit says of a column: its effect on the mean prediction, and how much it matters."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from ppl_mlp._internal.batching import spaced
from ppl_mlp._internal.settings import unknown
from ppl_mlp._internal.warning import silenced
from ppl_mlp.conclusions.quantities import Quantity, check_tail
from ppl_mlp.encoding.columns import Categories, Number
from ppl_mlp.encoding.labels import label_counts
from ppl_mlp.findings import Finding, show
from ppl_mlp.models.mlp import MLP
from ppl_mlp.prediction.base import tails
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows import SHIFTS
from ppl_mlp.rows.alignment import refuse_reordered
from ppl_mlp.rows.frames import Floats, scalar
from ppl_mlp.rows.weighted import as_counts, ranked

_MOST_VALUES, _MOST_LEVELS = 15, 30
"""The default numbers of values and of levels in an effect. Each costs a prediction of all rows."""
_DRAWS, _PERMUTED_ROWS, _MOST_PERMUTATIONS = 200, 2000, 10
"""Importance permutes a column until it has scored this many rows. These trade noise for time."""
_STEP = 5e-4
"""A slope's step, as a share of the column's range. Single precision leaves it four digits."""
_HEAP, _FEWEST_HEAPED = 0.2, 10
"""A column is heaped if one value has more than this share and number of rows: a heuristic."""
_OVERWHELMING = 5.0
"""A learned scale shrinks an effect of z sds by about 1 / z sds, which is negligible from 5."""
_MANY_LEVELS = 10
"""From so many, a category's levels are taken for a sample of groups, such as subjects."""

SCALES = {
    "difference": "{b} - {a}",
    "ratio": "{b} / {a}",
    "odds_ratio": "odds at {b} / odds at {a}",
}
"""Each scale of a contrast, and how its result is named."""


def weighted_rows(state: FitState, X: Any, weights: Any) -> tuple[pd.DataFrame, Floats]:
    """Return the rows of `X` that count, and how many rows each stands for."""
    refuse_reordered(X, weights=weights)
    inputs, options = state.encoding.inputs, state.encoding.rows
    table, named = inputs.table(X), options.named.get("weights")
    named = None if options.weight_type == "precision" else named  # Precisions count no rows.
    if weights is None and (named is None or named not in table.columns):
        had_counts = "weights" in options.columns and options.weight_type != "precision"
        is_own = named is not None or len(table) == options.rows_given
        lacking = "weights" if had_counts and is_own else None
        if "trials" in options.columns and options.columns["trials"] not in table.columns:
            lacking = "trials"
        if lacking and len(table) > 1:
            raise ValueError(
                f"The fit had {lacking}, which X lacks, so its rows may stand for unlike numbers "
                "of cases. Pass those numbers as weights=, or weights=1.0 to count rows equally."
            )
        return table, np.ones(len(table))
    counting = replace(options, weight_type="frequency")
    weight = counting.read(table, {"weights": weights}, inputs.parse_options, inputs.used).weight
    if not weight.any():
        raise ValueError("All the weights are zero; give some rows a positive weight.")
    return table[weight > 0], as_counts(weight[weight > 0], len(table))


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
    state: FitState,
    column: Hashable,
    X: Any,
    values: Any,
    level: float,
    weights: Any,
    quantity: Quantity,
) -> pd.DataFrame:
    _check_column(state, column := scalar(column))
    rows = weighted_rows(state, X, weights)
    values = _usual_values(state, column, *rows) if values is None else values
    if np.ndim(values) != 1 or not len(values):
        raise ValueError(f"Got values={values!r}; expected a list of values of {column!r}.")
    if torch.is_tensor(values) or not hasattr(values, "dtype"):
        values = [scalar(each) for each in values]
    each = [_summary(draws, level) for draws in means_at(state, column, values, *rows, quantity)]
    found = pd.concat(each, keys=range(len(each)))
    index = pd.Index(values, name=column)
    if len(each[0]) == 1:
        return found.set_axis(index)
    return found.set_axis(pd.MultiIndex.from_product([index, each[0].index.rename("output")]))


def means_at(
    state: FitState,
    column: Hashable,
    values: Any,
    table: pd.DataFrame,
    counts: Floats,
    quantity: Quantity,
) -> list[pd.DataFrame]:
    """Average the `quantity` over the rows at each of `values`, into draws by outputs."""
    found, tail = [], list[Finding]()
    show(*check_precisions(state, quantity, table))
    _check_column(state, column := scalar(column))
    encoder = state.encoding.inputs.used.get(column)
    for value in map(scalar, values):
        if isinstance(encoder, Categories) and encoder.unseen(pd.Series([value])).any():
            raise ValueError(unknown(f"level of {column!r}", value, encoder.levels[:_MOST_LEVELS]))
        moved = table.copy()
        moved[column] = value
        prediction = state.predict_or_rate(moved)
        found.append(quantity.averaged(prediction, counts))
        tail = tail or list(check_tail(state, quantity, prediction, counts))
    show(*tail)
    return found


def check_precisions(state: FitState, quantity: Quantity, table: pd.DataFrame) -> Iterator[Finding]:
    options = state.encoding.rows
    is_known = options.weight_type != "precision" or options.named.get("weights") in table.columns
    if quantity.threshold is not None and not is_known:
        yield Finding.fault("precisions_absent", option=quantity.option, weight=options.weight_unit)


def pair_of_means(
    state: FitState,
    column: Hashable,
    pair: tuple[object, object],
    X: Any,
    weights: Any,
    quantity: Quantity,
    scale: str,
) -> list[pd.DataFrame]:
    """Return what a contrast compares. For an odds ratio, successes become shares of the trials."""
    table, counts = weighted_rows(state, X, weights)
    found = means_at(state, column, pair, table, counts, quantity)
    if scale != "odds_ratio" or quantity.threshold is not None:
        return found
    if (trials := state.predict_or_rate(table)._batch.trials) is not None:
        return [each / np.average(trials.numpy(), weights=counts) for each in found]
    if not state.likelihood.has_odds:
        raise ValueError(
            'scale="odds_ratio" needs probabilities, and this fit predicts a count or an amount. '
            'Use scale="ratio", or above=0 for the odds of any at all.'
        )
    return found


def compared(first: pd.DataFrame, second: pd.DataFrame, scale: str) -> pd.DataFrame:
    """Return each draw's `second` against its `first`, on one of the `SCALES`."""
    if scale == "difference":
        return second - first
    low, high = (f(np.array([first, second])) for f in (np.min, np.max))
    if low <= 0 or (scale == "odds_ratio" and high >= 1):
        expected = "positive means" if scale == "ratio" else "probabilities between 0 and 1"
        raise ValueError(
            f'scale="{scale}" needs {expected}, but the draws run from {low:.3g} to {high:.3g}. '
            'Use scale="difference", or above=t to compare the probabilities of exceeding t.'
        )
    return second / first * ((1 - first) / (1 - second) if scale == "odds_ratio" else 1)


def no_change(scale: str) -> float:
    """Return the value that a contrast has where the column has no effect."""
    if scale not in SCALES:
        raise ValueError(unknown("scale", scale, SCALES))
    return float(scale != "difference")


def contrast(
    state: FitState,
    column: Hashable,
    pair: tuple[object, object],
    X: Any,
    level: float,
    weights: Any,
    quantity: Quantity,
    scale: str,
) -> pd.Series | pd.DataFrame:
    null, column, (a, b) = no_change(scale), scalar(column), map(scalar, pair)
    first, second = pair_of_means(state, column, pair, X, weights, quantity, scale)
    name = f"{column}: {SCALES[scale].format(a=a, b=b)}"
    found = _against(compared(first, second, scale), null, level, name)
    show(*_check_shrinkage(state, column, second - first))
    return found


def slope(
    state: FitState, column: Hashable, X: Any, level: float, weights: Any, quantity: Quantity
) -> pd.Series | pd.DataFrame:
    """Average the derivative, by central differences, over the rows that have a value."""
    _check_column(state, column := scalar(column))
    inputs, extent = state.encoding.inputs, state.extent
    if not isinstance(encoder := inputs.used.get(column), Number):
        raise ValueError(
            f"A slope needs an input that is a number, and {column!r} is not one. Use `contrast` "
            "to compare two of its values."
        )
    table, counts = weighted_rows(state, X, weights)
    show(*check_precisions(state, quantity, table))
    if not (known := inputs.read(table)[column].notna().to_numpy()).any():
        raise ValueError(f"{column!r} is missing in every row of X; give rows that have a value.")
    table, counts, i = table[known], counts[known], inputs.spans[column][0]
    cells, ends = inputs.unscaled(table)[:, i], []
    step = _STEP * ((extent and extent.high[i] - extent.low[i]) or inputs.scaling.scale[i])
    for sign in (-1, 1):
        moved = table.copy()
        moved[column] = encoder.as_given(cells + sign * step)
        ends.append(quantity.averaged(prediction := state.predict_or_rate(moved), counts))
    draws = (ends[1] - ends[0]) / (2 * step)
    name = f"{column}: slope per second" if encoder.is_duration else f"{column}: slope"
    found = _against(draws, 0.0, level, name)
    show(*check_tail(state, quantity, prediction, counts))
    show(*_check_shrinkage(state, column, draws), *_check_heaping(state, column, cells))
    return found


def _against(draws: pd.DataFrame, null: float, level: float, name: str) -> pd.Series | pd.DataFrame:
    found = _summary(draws, level).assign(p_positive=(draws > null).mean())
    return found.iloc[0].rename(name) if len(found) == 1 else found.rename_axis("output")


def _check_heaping(state: FitState, column: Hashable, cells: Floats) -> Iterator[Finding]:
    model, (values, counts) = state.program.model, np.unique(cells, return_counts=True)
    can_bend = isinstance(model, MLP) and model.hidden and column not in model.linear
    if can_bend and len(values) > 1 and counts.max() > max(_HEAP * len(cells), _FEWEST_HEAPED):
        share, value = counts.max() / len(cells), values[counts.argmax()]
        yield Finding.fault("heaped_column", column=column, share=share, value=value)


def _check_shrinkage(state: FitState, column: Hashable, changes: pd.DataFrame) -> Iterator[Finding]:
    model, network = state.program.model, state.program.network
    if not (isinstance(model, MLP) and network and network.learns_prior):
        return
    if column in model.linear or column not in state.encoding.inputs.used:
        return
    is_clear = changes.mean().abs() > _OVERWHELMING * changes.std()
    # Classes share one effect, which may leave some of them as they were.
    if not (is_clear.any() if state.encoding.targets.is_labels else is_clear.all()):
        others = {k: own for k, own in state.encoding.inputs.used.items() if k != column}
        groups = [k for k, own in others.items() if len(getattr(own, "levels", ())) >= _MANY_LEVELS]
        if model.hidden and groups:
            yield Finding.fault("shrunk_among_groups", column=column, group=groups[0])
        else:
            is_monotone = column in dict(model.monotone)
            yield Finding.fault("shrunk_effect", column=column, is_monotone=is_monotone)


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
    refuse_reordered(X, y=y, **given)
    inputs, table = state.encoding.inputs, state.encoding.inputs.table(X)
    inputs.select(table)  # This refuses rows that have no columns to permute.
    if "weights" not in state.encoding.rows.named and given["weights"] is None:
        del given["weights"]  # Without weights of their own, the rows count equally.
    batch = state.predict(table, **given)._batch
    with silenced():
        values = inputs.unscaled(table)
    draws = spaced(state.draws, _DRAWS)
    weight = np.ones(len(table)) if batch.weight is None else batch.weight.numpy()
    if state.program.is_weighted:
        own = state.program.row_weights(batch.x, state.encoding.targets.encode(y))
        weight = weight * own.numpy()
    weight = weight / weight.mean()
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
        log_probs = state.predict_encoded(rows)._of_draws(draws).log_prob(y)
        return weight * np.where(weight, log_probs, 0)

    intact = scores(next(iter(inputs.used)), np.arange(len(table)))
    shuffled = {c: np.mean([scores(c, o) for o in orders], axis=0) for c in inputs.used}
    losses = pd.DataFrame(shuffled).rsub(intact, axis=0)
    found = pd.DataFrame({"importance": losses.mean(), "se": losses.sem()})
    return found.sort_values("importance", ascending=False, kind="stable")
