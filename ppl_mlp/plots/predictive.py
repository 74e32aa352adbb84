"""What a fit predicts along one input, or over two."""

import warnings
from collections.abc import Hashable, Sequence
from itertools import islice
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import NDArray

from ppl_mlp._internal.batching import spaced
from ppl_mlp._internal.settings import unknown
from ppl_mlp._internal.warning import DataWarning, public, warn
from ppl_mlp.encoding.columns import Categories, Number
from ppl_mlp.encoding.inputs import Encoding, Inputs
from ppl_mlp.plots.style import MARKERS, Fits, axes, colours, legend, literal, name_of, styled
from ppl_mlp.posterior import Posterior
from ppl_mlp.prediction import ClassPrediction, Prediction, RegressionPrediction, TaskPrediction
from ppl_mlp.prediction.base import tails
from ppl_mlp.rows import SHIFTS, Rows
from ppl_mlp.rows.alignment import refuse_reordered
from ppl_mlp.rows.frames import Floats, Mask, as_frame, is_named, select

_ALONG, _ACROSS, _MOST_POINTS = 200, 60, 2000
"""The grid points of a band and of a surface's side, and the rows drawn: detail against time."""
_MARGIN, _MOST_GRADES = 0.1, 12
"""The default margin. Whole numbers that span at most 12 are taken for grades, and get none."""


@public
def bands(
    posterior: Fits,
    X: Any,
    y: Any = None,
    *,
    along: Hashable | None = None,
    output: Hashable | None = None,
    level: float = 0.9,
    draws: int = 0,
    margin: float | None = None,
    censored: Any = None,
    offset: Any = None,
    exposure: Any = None,
    trials: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the mean, the function's credible band, and the wider predictive band.

    Args:
        posterior: One fit, or ``{label: posterior}``. Several get no predictive bands.
        X, y: Rows to show. Categories and two-valued inputs are held at their commonest
            combination, and only its rows are drawn. Other numbers are held at their median there,
            so the rows may still scatter beyond the band.
        along: The input to vary. It may be left out if there is only one. A category, or a number
            with two values, gets points and intervals.
        output: The target to show, if there are several.
        draws: The number of draws of the function to plot, for each fit.
        margin: How far to go beyond the rows, as a share of their range. By default it is 0.1, as
            far as such values seem possible: counts stay whole, and amounts do not pass 0.
        censored, offset, exposure, trials: As in `fit`; a column that it named is read again.
            Censored rows are marked, and rows are adjusted to an offset of 0, one unit of exposure
            or one trial.
    """
    if not (each := list(styled(posterior))):
        raise ValueError("Got no fits; give at least one.")
    if isinstance(draws, bool) or not isinstance(draws, int | np.integer) or draws < 0:
        raise ValueError(f"Got draws={draws!r}; expected a whole number from 0.")
    encoding = each[0].posterior._of_table.encoding
    table, inputs = _table(encoding.inputs, X, y), encoding.inputs
    is_category = isinstance(inputs.used.get(along), Categories)
    (name,) = [along] if is_category else _along(inputs, None if along is None else [along], 1)
    as_points = is_category or (table[name].nunique() == 2 and table[name].dtype.kind != "M")
    grid = _levels(table[name]) if as_points else _possible_grid(table[name], margin)
    columns = encoding.targets.columns
    if (output := columns[0] if output is None else output) not in columns:
        raise ValueError(unknown("output", output, columns))
    group, which = _commonest_group(inputs, table, name)
    predictions = [_of_output(own.posterior, table[group], {name: grid}, output) for own in each]
    ax, places = axes(ax), np.arange(len(grid)) if as_points else grid
    palette = [own.color for own in each]
    palette = palette if len(set(palette)) == len(each) else [*islice(colours(), len(each))]
    for i, (prediction, index) in enumerate(predictions):
        label, colour = each[i].label, palette[i]
        function = np.atleast_3d(prediction.function_draws)[..., index]
        inner = np.quantile(function, tails(level), axis=0)
        shown: Any = [(inner, 0.42, "function") if len(each) == 1 else (inner, 0.25, label)]
        if len(each) == 1 and "trials" not in encoding.rows.columns:  # One trial gives no band.
            noisy = [bound.reshape(len(grid), -1)[:, index] for bound in prediction.interval(level)]
            shown.insert(0, (noisy, 0.18, "with noise"))
        beside = places + 0.4 * ((i + 0.5) / len(each) - 0.5) if as_points else places
        for (low, high), alpha, what in shown:
            style: Any = {"color": colour, "alpha": alpha, "label": f"{what}, {level:.0%}"}
            if len(each) > 1 and len(function) == 1:  # A point estimate has only its mean.
                style["label"] = what
            if as_points:
                ax.bar(beside, high - low, 0.4 / len(each), low, **style)
            else:
                ax.fill_between(grid, low, high, lw=float(len(each) > 1), **style)
        ax.plot(beside, function.mean(0), "o" if as_points else "-", color=colour, zorder=3)
        for values in function[spaced(len(function), draws).numpy()] if draws else ():
            ax.plot(beside, values, "_" if as_points else "-", color=colour, lw=0.6, alpha=0.8)
    at = table[name].to_numpy()
    if as_points:
        codes = pd.Index(grid).get_indexer(pd.Index(at))
        jitter = np.random.default_rng(0).uniform(-0.15, 0.15, len(at))
        at = np.where(codes < 0, np.nan, codes) + jitter
        ax.use_sticky_edges = False
        ticks = [literal(f"{v:.4g}" if isinstance(v, float) else v, 14) for v in grid]
        ax.set_xticks(places, ticks)
    if y is not None:
        given = {"censored": censored, "offset": offset, "exposure": exposure, "trials": trials}
        refuse_reordered(X, **given)
        rows = encoding.rows.values(encoding.read(X, optional=True, **given))
        observed = select(y, columns, "y").iloc[:, columns.index(output)].to_numpy(np.float64)
        _draw_rows(ax, encoding, at[group], observed[group], rows.take(group), which)
    if as_points:  # Make room for the legend.
        ax.set_ylim(top=ax.get_ylim()[1] + 0.3 * np.ptp(ax.get_ylim()))
    if grid.dtype.kind == "M":
        ax.tick_params(axis="x", labelrotation=30)
    held = ", other inputs held" if len(inputs.used) > 1 else ""
    held += ", offset 0 or exposure 1" if encoding.rows.is_shifted else ""
    held += ", one trial" if "trials" in encoding.rows.columns else ""
    if encoding.rows.weight_type == "precision":
        held += f", weight {encoding.rows.weight_unit:.3g}"
    ax.set(xlabel=_title(name, "input") + held, ylabel=_title(output, "target"))
    ax.set_title(each[0].label if len(each) == 1 else "")
    ax.set(xlim=(-0.5, len(grid) - 0.5) if as_points else grid[[0, -1]])
    return legend(ax)


def _of_output(
    posterior: Posterior, table: pd.DataFrame, varied: dict[Hashable, NDArray], output: Hashable
) -> tuple[RegressionPrediction, int]:
    """Predict on a grid, and say which of the prediction's columns is that of `output`."""
    prediction = _predict_grid(posterior, table, varied)
    index = posterior._of_table.encoding.targets.columns.index(output)
    if isinstance(prediction, TaskPrediction):
        prediction, index = prediction[output], 0
    if not isinstance(prediction, RegressionPrediction):
        raise ValueError("Bands are for regression. For classes, use surface or calibration.")
    return prediction, index


def _commonest_group(inputs: Inputs, table: pd.DataFrame, along: Hashable) -> tuple[Mask, str]:
    """Mark the rows with the commonest combination of labels, and describe them if others exist."""
    grouping = [
        name
        for name, encoder in inputs.used.items()
        if name != along and (isinstance(encoder, Categories) or table[name].nunique() == 2)
    ]
    if not grouping:
        return np.ones(len(table), bool), ""
    codes = table.groupby(grouping, dropna=False, sort=False, observed=True).ngroup().to_numpy()
    group = codes == np.bincount(codes).argmax()
    values = ", ".join(f"{name} {table[name][group].iloc[0]}" for name in grouping)
    return group, "" if group.all() else f"{group.sum():,} of {len(group):,} rows: {values}"


def _draw_rows(
    ax: Axes, encoding: Encoding, at: NDArray, observed: Floats, rows: Rows, which: str
) -> None:
    has_trials = "trials" in encoding.rows.columns
    if (encoding.rows.is_shifted and rows.offset is None) or (has_trials and rows.trials is None):
        message = "The rows are not drawn, since the bands are for one unit. Pass their offset=, "
        warn(f"{message}exposure= or trials=, as in the fit.", DataWarning)
        return
    if "censored" in encoding.rows.columns and rows.censored is None:
        message = "Censored rows are drawn as if they were observed. To mark them, pass censored=."
        warn(message, DataWarning)
    if rows.trials is not None:  # A share cannot be moved along the logit, since it may be 0 or 1.
        observed = observed / rows.trials
    elif rows.offset is not None:
        has_log_link = encoding.targets.is_amount
        observed = observed * np.exp(-rows.offset) if has_log_link else observed - rows.offset
    shown = _thinned(len(at))
    sides = np.zeros(len(shown)) if rows.censored is None else rows.censored[shown]
    marks = (0, ".", literal(which, 48)), (1, "^", "censored: higher"), (-1, "v", "censored: lower")
    style: Any = {"color": "k", "markersize": 3, "alpha": 0.6, "rasterized": True}
    for side, marker, label in marks:
        if len(own := shown[sides == side]) or not side:
            hollow: Any = {"fillstyle": "none", "markeredgewidth": 0.5} if side else {}
            ax.plot(at[own], observed[own], marker, label=label, **style, **hollow)


@public
def surface(
    posterior: Posterior,
    X: Any,
    y: Any = None,
    *,
    along: tuple[Hashable, Hashable] | None = None,
    shade: Literal["mutual_information", "entropy"] = "mutual_information",
    margin: float = 0.25,
    ax: Axes | None = None,
) -> Axes:
    """Plot the most probable class over two inputs, shaded by the fit's uncertainty.

    Args:
        X, y, along, margin: As in `bands`, for two inputs.
        shade: Dark marks epistemic uncertainty or, with ``"entropy"``, total uncertainty.
    """
    if shade not in ("mutual_information", "entropy"):
        raise ValueError(unknown("shade", shade, ["mutual_information", "entropy"]))
    inputs = posterior._of_table.encoding.inputs
    table, names = _table(inputs, X, y), _along(inputs, along, 2)
    mesh = np.meshgrid(*(_grid(table[name], margin, _ACROSS) for name in names))
    prediction = _predict_grid(posterior, table, dict(zip(names, map(np.ravel, mesh), strict=True)))
    if not isinstance(prediction, ClassPrediction):
        raise ValueError("A decision surface needs the probabilities of classes. Use bands.")
    ax, probs = axes(ax), prediction.probs.reshape(_ACROSS, _ACROSS, -1)
    doubt = getattr(prediction, shade).reshape(_ACROSS, _ACROSS)
    image = ax.pcolormesh(*mesh, doubt, cmap="Greys", shading="gouraud", rasterized=True)
    image.set_clim(0, 1.3 * np.log(probs.shape[2]))
    ax.figure.colorbar(image, ax=ax, label=f"{shade.replace('_', ' ')}, nats")
    shown = _thinned(len(table))
    for i, (label, colour) in enumerate(zip(prediction.classes, colours(), strict=False)):
        lead = probs[..., i] - np.delete(probs, i, axis=2).max(2)
        if lead.max() > 0:
            ax.contourf(*mesh, lead, [0, 2], colors=[colour], alpha=0.12)
        if lead.max() > 0 > lead.min():
            ax.contour(*mesh, lead, [0], colors="k", linewidths=0.7)
        members = shown[:0] if y is None else shown[as_frame(y, "y").iloc[shown, 0].isin([label])]
        points = (table[name].iloc[members] for name in names)
        ax.plot(*points, MARKERS[i % 8], color=colour, ms=4, mec="w", mew=0.4, label=literal(label))
    xlabel, ylabel = (_title(name, "input") for name in names)
    ax.set(xlabel=xlabel, ylabel=ylabel, title=name_of(posterior))
    return legend(ax)


def _table(inputs: Inputs, X: Any, y: Any) -> pd.DataFrame:
    if y is not None and len(y) != len(X):
        raise ValueError(f"y has {len(y)} rows, but X has {len(X)}.")
    refuse_reordered(X, y=y)
    found = {name: column.reset_index(drop=True) for name, column in inputs.read(X).items()}
    table = pd.DataFrame(
        {n: c.dt.total_seconds() if c.dtype.kind == "m" else c for n, c in found.items()}
    )
    # Unnamed columns go by position, so those that the fit left out keep their places.
    return table if is_named(inputs.columns) else table.reindex(columns=list(inputs.columns))


def varying(inputs: Inputs) -> list[Hashable]:
    """Return the inputs that a plot can run along, numbers first."""
    found = [name for name, encoder in inputs.used.items() if not isinstance(encoder, Categories)]
    return sorted(found, key=lambda name: not isinstance(inputs.used[name], Number))


def _along(inputs: Inputs, along: Sequence[Hashable] | None, count: int) -> list[Hashable]:
    choices = varying(inputs)
    names = list(choices if along is None else along)
    if len(set(names)) != count:
        listed = ", ".join(map(repr, choices[:12]))
        raise ValueError(
            f"This picture runs along {count} of the inputs; set `along` from: {listed}."
        )
    for name in set(names) - set(choices):
        raise ValueError(unknown("numeric input", name, choices))
    return names


def _grid(column: pd.Series, margin: float, points: int) -> NDArray:
    low, high = column.min(), column.max()
    if column.dtype.kind != "M":
        low, high = float(low), float(high)
    shares = np.linspace(-margin, 1 + margin, points)
    return pd.Series([low + (high - low) * share for share in shares]).to_numpy()


def _possible_grid(column: pd.Series, margin: float | None) -> NDArray:
    """Without a `margin`, keep to what the values suggest: amounts, shares, counts or grades."""
    if margin is not None or column.dtype.kind == "M":
        return _grid(column, _MARGIN if margin is None else margin, _ALONG)
    values = column.dropna().astype(float)
    low, high, is_whole = values.min(), values.max(), (values % 1 == 0).all()
    reach = 0 if is_whole and high - low <= _MOST_GRADES else _MARGIN * (high - low)
    first = max(low - reach, 0 if low >= 0 else -np.inf)
    whole = 1 if high <= 1 else 100 if high <= 100 else np.inf  # A share, or a percentage.
    last = min(high + reach, whole if low >= 0 else np.inf)
    if low > 0 and first == 0:  # Nothing shows that 0 itself is possible.
        first = low
    grid = np.linspace(first, last, _ALONG)
    return np.unique(grid.round()) if is_whole else grid


def _levels(column: pd.Series) -> NDArray:
    """Return the commonest values of a column, in order."""
    counts = column.value_counts()
    found = counts[counts > 0].index[:_MOST_GRADES]
    key = (lambda values: values.astype(str)) if found.dtype == object else None
    return np.array(found.sort_values(key=key))


def _typical(column: pd.Series) -> object:
    """Return the median of a column of numbers or dates, and the commonest value of any other."""
    if column.dtype.kind not in "iufM":
        return column.mode(dropna=False).iloc[0]
    return column.dropna().sort_values().iloc[column.count() // 2] if column.count() else np.nan


def _predict_grid(
    posterior: Posterior, table: pd.DataFrame, varied: dict[Hashable, NDArray]
) -> Prediction:
    """Predict with the `varied` columns on their grid, and the others at typical values."""
    rows = pd.DataFrame({name: _typical(column) for name, column in table.items()} | varied)
    for option, name in posterior._of_table.encoding.rows.named.items():
        if option in SHIFTS and name in rows:  # It holds a place among unnamed columns.
            rows[name] = float(option == "exposure")
    with warnings.catch_warnings():  # The grid goes beyond the training rows on purpose.
        warnings.filterwarnings("ignore", ".* lie far beyond the training rows")
        return posterior._of_table.predict_or_rate(rows)


def _thinned(rows: int) -> NDArray[np.intp]:
    return np.random.default_rng(0).permutation(rows)[:_MOST_POINTS]


def _title(name: Hashable, kind: str) -> str:
    return literal(name if isinstance(name, str) else f"{kind} {name}")
