"""What a fit predicts along one input, or over two."""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import NDArray

from ppl_mlp._internal.settings import unknown
from ppl_mlp.data.alignment import warn_if_reordered
from ppl_mlp.data.checks import as_frame, is_named, select
from ppl_mlp.data.columns import Categories, Number
from ppl_mlp.data.encoding import Inputs
from ppl_mlp.plots.style import MARKERS, axes, colour_of, colours, legend, literal, name_of
from ppl_mlp.posterior import Posterior
from ppl_mlp.prediction import ClassPrediction, Prediction, RegressionPrediction, TaskPrediction
from ppl_mlp.prediction.base import tails

_ALONG, _ACROSS, _MOST_POINTS = 200, 60, 2000
"""The grid points of a band and of a surface's side, and the rows drawn: detail against time."""


def bands(
    posterior: Posterior,
    X: Any,
    y: Any = None,
    *,
    along: Hashable | None = None,
    output: Hashable | None = None,
    level: float = 0.9,
    margin: float = 0.1,
    ax: Axes | None = None,
) -> Axes:
    """Plot the mean, the function's credible band, and the wider predictive band.

    Args:
        X, y: Rows to show. Inputs other than `along` are held at their median or commonest value,
            so the rows may then scatter beyond the band.
        along: The input to vary. It may be left out if there is only one.
        output: The target to show, if there are several.
        margin: How far to go beyond the rows, as a share of their range.
    """
    encoding = posterior._of_table.encoding
    table = _table(encoding.inputs, X, y)
    (name,) = _along(encoding.inputs, None if along is None else [along], 1)
    grid = _grid(table[name], margin, _ALONG)
    columns = encoding.targets.columns
    if (output := columns[0] if output is None else output) not in columns:
        raise ValueError(unknown("output", output, columns))
    prediction, index = _predict_grid(posterior, table, {name: grid}), columns.index(output)
    if isinstance(prediction, TaskPrediction):
        prediction, index = prediction[output], 0
    if not isinstance(prediction, RegressionPrediction):
        raise ValueError("Bands are for regression. For classes, use surface or calibration.")
    function = np.atleast_3d(prediction.function_draws)[..., index]
    noisy = [bound.reshape(_ALONG, -1)[:, index] for bound in prediction.interval(level)]
    inner = np.quantile(function, tails(level), axis=0)
    ax, colour = axes(ax), colour_of(posterior)
    for (low, high), alpha, what in ((noisy, 0.18, "with noise"), (inner, 0.42, "function")):
        label = f"{what}, {level:.0%}"
        ax.fill_between(grid, low, high, color=colour, alpha=alpha, lw=0, label=label)
    ax.plot(grid, function.mean(0), color=colour)
    if y is not None:
        shown = _thinned(len(table))
        observed = select(y, columns, "y").iloc[shown, columns.index(output)].astype(float)
        ax.plot(table[name].iloc[shown], observed, "k.", markersize=3, alpha=0.6, rasterized=True)
    if grid.dtype.kind == "M":
        ax.tick_params(axis="x", labelrotation=30)
    held = ", other inputs held" if table.shape[1] > 1 else ""
    held += ", offset 0 or exposure 1" if encoding.rows.is_shifted else ""
    ax.set(xlabel=_title(name, "input") + held, ylabel=_title(output, "target"))
    ax.set(title=name_of(posterior), xlim=(grid[0], grid[-1]))
    return legend(ax)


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
    warn_if_reordered(X, y=y)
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
    with warnings.catch_warnings():  # The grid goes beyond the training rows on purpose.
        warnings.filterwarnings("ignore", ".* lie far beyond the training rows")
        return posterior._of_table.predict_or_rate(rows)


def _thinned(rows: int) -> NDArray[np.intp]:
    return np.random.default_rng(0).permutation(rows)[:_MOST_POINTS]


def _title(name: Hashable, kind: str) -> str:
    return literal(name if isinstance(name, str) else f"{kind} {name}")
