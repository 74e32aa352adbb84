"""A fit's survival curves, against the rows' own."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ppl_mlp._internal.batching import spaced
from ppl_mlp._internal.settings import unknown
from ppl_mlp._internal.warning import public
from ppl_mlp.conclusions.quantities import Quantity
from ppl_mlp.diagnostics.checks.censoring import kaplan_meier
from ppl_mlp.plots.style import axes, colour_of, colours, legend, literal, name_of
from ppl_mlp.posterior import Posterior
from ppl_mlp.prediction import Prediction, RegressionPrediction
from ppl_mlp.prediction.base import tails
from ppl_mlp.rows.alignment import refuse_reordered
from ppl_mlp.rows.frames import Floats, as_numbers, select

_TIMES, _DRAWS, _MOST_GROUPS = 50, 200, 8
"""The points and the draws of a curve trade detail for time. Each group needs its own colour."""


@public
def survival(
    posterior: Posterior,
    X: Any,
    y: Any,
    *,
    by: Hashable | None = None,
    level: float = 0.9,
    censored: Any = None,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the predicted survival curve, averaged over the rows, and their Kaplan-Meier estimate.

    Args:
        by: A column of `X`. Each of its values gets both curves, from the rows that have it. So
            this checks the fit; for the column's effect, use `effect` with ``above=t``.
        censored, weights, offset, exposure: As in `fit`. A column that it named is read again.
    """
    state, ends = posterior._of_table, tails(level)
    given = {"censored": censored, "weights": weights, "offset": offset, "exposure": exposure}
    refuse_reordered(X, y=y, **given)
    prediction = state.predict(X, **given)
    if not isinstance(prediction, RegressionPrediction) or len(prediction._targets.columns) > 1:
        raise ValueError("A survival curve needs a fit of one numeric target, such as a time.")
    times = as_numbers(select(y, prediction._targets.columns, "y"), "y")[:, 0]
    if len(times) != len(prediction):
        raise ValueError(f"y has {len(times)} rows, but X has {len(prediction)}.")
    rows = prediction._batch
    side = np.zeros(len(times)) if rows.censored is None else rows.censored.numpy()
    weight = np.ones(len(times)) if rows.weight is None else rows.weight.numpy()
    if (side < 0).any():
        raise ValueError("Some rows are censored from below (-1); Kaplan-Meier takes only 0 and 1.")
    groups, ax = _groups(state.encoding.inputs.table(X), by, weight > 0), axes(ax)
    start, palette = min(0.0, times.min()), [colour_of(posterior)] if by is None else colours()
    for (label, own), colour in zip(groups.items(), palette, strict=False):
        grid = np.linspace(start, times[own].max(), _TIMES)
        curves = _curves(prediction._of_rows(own), grid, weight[own])
        ax.fill_between(grid, *np.quantile(curves, ends, axis=0), color=colour, alpha=0.3, lw=0)
        ax.plot(grid, curves.mean(0), color=colour, label=label)
        at, left = kaplan_meier(times[own], side[own] == 0, weight[own])
        ax.step([start, *at], [1, *left], where="post", color=colour, linestyle="--", linewidth=1)
    ax.plot([], [], "k--", linewidth=1, label="Kaplan-Meier")
    target = prediction._targets.columns[0]
    ax.set(xlabel=literal(target) if isinstance(target, str) else "time", title=name_of(posterior))
    ax.set(ylabel=f"survival, {level:.0%} interval", ylim=(0, 1.02), xlim=(start, times.max()))
    return legend(ax)


def _groups(table: pd.DataFrame, by: Hashable | None, counted: Any) -> dict[str, Any]:
    """Map each group's label to the positions of its rows."""
    if by is None:
        return {"predicted": np.flatnonzero(counted)}
    if by not in table.columns:
        raise ValueError(unknown("column", by, table.columns))
    codes, values = pd.factorize(table[by], sort=True, use_na_sentinel=False)
    if len(values) > _MOST_GROUPS:
        raise ValueError(
            f"{by!r} has {len(values)} values; expected at most {_MOST_GROUPS}. Add a column that "
            "groups them to X, as pd.cut does, and pass that as `by`."
        )
    found = {
        f"{literal(by, 20)}: {literal(value, 30)}": np.flatnonzero(counted & (codes == i))
        for i, value in enumerate(values)
    }
    return {label: rows for label, rows in found.items() if len(rows)}


def _curves(prediction: Prediction, times: Floats, weight: Floats) -> Floats:
    """Return the rows' mean survival under some of the draws, as ``(draws, times)``."""
    thinned, found = prediction._of_draws(spaced(prediction._mixture.draws, _DRAWS)), []
    for part in thinned._parts:  # A part keeps its distributions, so the network runs once.
        some = thinned._of_rows(np.arange(part.start, part.stop))
        each = (Quantity(above=time).by_row(some).popitem()[1] for time in times)
        found.append(np.column_stack([survival @ weight[part] for survival in each]))
    return np.sum(found, axis=0) / weight.sum()
