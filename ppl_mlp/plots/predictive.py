"""What a fit predicts along one input, or over two."""

import warnings
from collections.abc import Hashable
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ppl_mlp._internal.settings import unknown
from ppl_mlp.data.checks import as_frame, is_named, select
from ppl_mlp.data.columns import Categories, Number
from ppl_mlp.plots.style import MARKERS, axes, colour_of, colours, legend, literal, name_of
from ppl_mlp.posterior import Posterior
from ppl_mlp.prediction import ClassPrediction, RegressionPrediction, TaskPrediction

_ALONG, _ACROSS, _MOST_POINTS = 200, 60, 2000
"""These count the grid points of a band and of a surface's side, and the rows drawn.

They are heuristics that trade detail for time.
"""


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
    table = _table(posterior, X, y)
    (name,) = _inputs(posterior, None if along is None else [along], 1)
    grid = _grid(table[name], margin, _ALONG)
    columns = posterior._state.encoding.targets.columns
    if (output := columns[0] if output is None else output) not in columns:
        raise ValueError(unknown("output", output, columns))
    prediction, index = _predict_grid(posterior, table, {name: grid}), columns.index(output)
    if isinstance(prediction, TaskPrediction):
        prediction, index = prediction[output], 0
    if not isinstance(prediction, RegressionPrediction):
        raise ValueError("Bands are for regression. For classes, use surface or calibration.")
    function = prediction.function_draws.reshape(-1, _ALONG, prediction.mean.size // _ALONG)[
        ..., index
    ]
    noisy = [bound.reshape(_ALONG, -1)[:, index] for bound in prediction.interval(level)]
    inner = np.quantile(function, [(1 - level) / 2, (1 + level) / 2], axis=0)
    ax, colour = axes(ax), colour_of(posterior)
    for (low, high), alpha, what in ((noisy, 0.18, "with noise"), (inner, 0.42, "function")):
        ax.fill_between(
            grid, low, high, color=colour, alpha=alpha, lw=0, label=f"{what}, {level:.0%}"
        )
    ax.plot(grid, function.mean(0), color=colour)
    if y is not None:
        shown = _thinned(len(table))
        observed = select(y, columns, "y").iloc[shown, columns.index(output)].astype(float)
        ax.plot(table[name].iloc[shown], observed, "k.", markersize=3, alpha=0.6, rasterized=True)
    if grid.dtype.kind == "M":
        ax.tick_params(axis="x", labelrotation=30)
    held = ", other inputs held" * (table.shape[1] > 1)
    held += ", no offset" * posterior._state.encoding.rows.is_shifted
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
    table, names = _table(posterior, X, y), _inputs(posterior, along, 2)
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
        members = [] if y is None else shown[as_frame(y, "y").iloc[shown, 0].isin([label])]
        points = (table[name].iloc[members] for name in names)
        ax.plot(*points, MARKERS[i % 8], color=colour, ms=4, mec="w", mew=0.4, label=literal(label))
    ax.set(
        xlabel=_title(names[0], "input"), ylabel=_title(names[1], "input"), title=name_of(posterior)
    )
    return legend(ax)


def _table(posterior: Posterior, X: Any, y: Any) -> pd.DataFrame:
    inputs = posterior._state.encoding.inputs
    if y is not None and len(y) != len(X):
        raise ValueError(f"y has {len(y)} rows, but X has {len(X)}.")
    found = {name: column.reset_index(drop=True) for name, column in inputs.read(X).items()}
    table = pd.DataFrame(
        {n: c.dt.total_seconds() if c.dtype.kind == "m" else c for n, c in found.items()}
    )
    # Unnamed columns go by position, so those that the fit left out keep their places.
    return table if is_named(inputs.columns) else table.reindex(columns=list(inputs.columns))


def varying(posterior: Posterior) -> list[Hashable]:
    """Return the inputs that a plot can run along, numbers first."""
    used = posterior._state.encoding.inputs.used
    found = [name for name, encoder in used.items() if not isinstance(encoder, Categories)]
    return sorted(found, key=lambda name: not isinstance(used[name], Number))


def _inputs(posterior: Posterior, along: Any, count: int) -> list[Any]:
    choices = varying(posterior)
    names = list(choices if along is None else along)
    if len(set(names)) != count:
        listed = ", ".join(map(repr, choices[:12]))
        raise ValueError(
            f"This picture runs along {count} of the inputs; set `along` from: {listed}."
        )
    for name in set(names) - set(choices):
        raise ValueError(unknown("numeric input", name, choices))
    return names


def _grid(column: pd.Series, margin: float, points: int) -> Any:
    low, high = column.min(), column.max()
    if column.dtype.kind != "M":
        low, high = float(low), float(high)
    return pd.Series(
        [low + (high - low) * f for f in np.linspace(-margin, 1 + margin, points)]
    ).to_numpy()


def _typical(table: pd.DataFrame, varied: dict[Any, Any]) -> pd.DataFrame:
    def usual(column: pd.Series) -> Any:
        if column.dtype.kind in "iufM":
            return (
                column.dropna().sort_values().iloc[column.count() // 2]
                if column.count()
                else np.nan
            )
        return column.mode(dropna=False).iloc[0]

    return pd.DataFrame({name: usual(column) for name, column in table.items()} | varied)


def _predict_grid(posterior: Posterior, table: pd.DataFrame, varied: dict[Any, Any]) -> Any:
    """The grid goes beyond the training rows on purpose, so that needs no warning."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* lie far beyond the training rows")
        return posterior._state.predict_or_rate(_typical(table, varied))


def _thinned(rows: int) -> Any:
    return np.random.default_rng(0).permutation(rows)[:_MOST_POINTS]


def _title(name: Hashable, kind: str) -> str:
    return literal(name if isinstance(name, str) else f"{kind} {name}")
