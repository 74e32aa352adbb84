"""How good fits are on held-out rows."""

import itertools
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ppl_mlp._internal.settings import unknown
from ppl_mlp._internal.warning import public
from ppl_mlp.diagnostics.equivalence import SHIFT, SPREAD, Discrepancy
from ppl_mlp.plots.style import (
    MARKERS,
    Fits,
    axes,
    colour_of,
    label_rows,
    legend,
    literal,
    name_of,
    styled,
)
from ppl_mlp.posterior import Posterior
from ppl_mlp.prediction import (
    ClassPrediction,
    MarginPrediction,
    RegressionPrediction,
    TaskPrediction,
)
from ppl_mlp.prediction.scores import choices
from ppl_mlp.rows.alignment import refuse_reordered
from ppl_mlp.rows.frames import Floats, select

_SAMPLES, _MOST_ROWS = 400, 5000
"""These heuristic counts, of samples a row and of rows, trade a curve's noise for time."""
_COSTS = ("seconds", "gradients", "draws")
_TITLES = {
    "rank": "mean rank; 1 is best",
    "lpd": "held-out log density",
    "gradients": "gradients, in passes over the rows",
}
_ROWS_OF_A_BIN, _VARIANCE_OF_A_BIN = 30, 5
"""Of two classes, a bin expects at least the second number of the rarer one's rows."""
_SHIFTS, _RATIOS = (0.0, 1.2), (0.2, 5.0)
"""The axes of `fidelity`. A figure beyond them is an arrowhead at their edge."""


@public
def calibration(
    fits: Fits, X: Any, y: Any, *, output: Hashable | None = None, ax: Axes | None = None
) -> Axes:
    """Plot nominal against observed frequencies on held-out rows.

    For regression it shows how often central intervals hold the target, and for three or more
    classes how often the likeliest is right; a curve below the diagonal is then overconfident. For
    two classes it shows how often the second occurs, against its probability. Each bin then holds
    an equal share of the outcomes' variance, which resolves a rare class. Rows count by the column
    of weights that the fit named.

    Args:
        output: The task to show, if there are several.
    """
    refuse_reordered(X, y=y)
    curves = [(each, *_curve(each.posterior, X, y, output)) for each in styled(fits)]
    ax = axes(ax)
    for each, promised, found, (xlabel, ylabel) in curves:
        ax.plot(promised, found, ".", color=each.color, linestyle=each.linestyle, label=each.label)
        ax.set(xlabel=xlabel, ylabel=ylabel)
    shown = np.concatenate([np.r_[promised, found] for _, promised, found, _ in curves])
    ends = [shown.min(), shown.max()]
    ax.plot(ends, ends, color="k", linewidth=0.7, zorder=0)
    return legend(ax)


def _curve(
    posterior: Posterior, X: Any, y: Any, output: Hashable
) -> tuple[Floats, Floats, tuple[str, str]]:
    """Return the promised and the observed frequencies, and the labels of their axes."""
    encoding = posterior._of_table.encoding
    if "censored" in encoding.rows.columns:
        raise ValueError("Calibration needs each row's true target, which censored rows lack.")
    prediction: Any = posterior.predict(X)
    y = select(y, encoding.targets.columns, "y")
    if len(y) != len(prediction):
        raise ValueError(f"y has {len(y)} rows, but X has {len(prediction)}.")
    if isinstance(prediction, TaskPrediction):
        output = next(iter(prediction)) if output is None else output
        prediction, y = prediction[output], y.iloc[:, [list(prediction).index(output)]]
    weight = encoding.read(X, optional=True, weights=None).weight
    weight = np.ones(len(y)) if weight is None else weight / encoding.rows.weight_unit
    rows = np.flatnonzero(y.notna().all(axis="columns") & (weight > 0))
    rows = rows[:: -(-len(rows) // _MOST_ROWS)]
    prediction, y, weight = prediction._of_rows(rows), y.iloc[rows], weight[rows]
    if isinstance(prediction, MarginPrediction):
        raise ValueError("The hinge gives no probabilities, so it has no calibration.")
    if isinstance(prediction, RegressionPrediction):
        samples = prediction.sample(_SAMPLES)
        truth = y.to_numpy(float).reshape(prediction.mean.shape)
        # A count may equal some of its samples, so ties are broken at random.
        ties = np.random.default_rng(0).random(truth.shape) * (samples == truth).mean(0)
        needed = np.abs(2 * ((samples < truth).mean(0) + ties) - 1)
        levels = np.linspace(0.05, 0.95, 10)
        inside = (needed.reshape(len(rows), -1, 1) <= levels).mean(1)
        covered = np.average(inside, axis=0, weights=weight)
        return levels, covered, ("level of the interval", "share of targets inside")
    probs, truth = choices(prediction, y)
    confidence, right = probs.max(1), truth[np.arange(len(truth)), probs.argmax(1)]
    titles = "probability of the likeliest class", "share that is right"
    weight = weight.repeat(len(right) // len(rows))  # Several labels a row are several choices.
    sizes, fewest = weight / _ROWS_OF_A_BIN, 2
    if isinstance(prediction, ClassPrediction) and probs.shape[1] == 2:
        confidence, right, name = probs[:, 1], truth[:, 1], literal(prediction.classes[1], 24)
        titles = f"probability of {name}", f"share that is {name}"
        sizes, fewest = weight * probs.prod(1) / _VARIANCE_OF_A_BIN, 3
    # Equal probabilities share a bin, or the order of the rows would show in the curve.
    _, codes = np.unique(confidence.round(9), return_inverse=True)
    sizes = np.bincount(codes, sizes) + 1e-12
    count = np.clip(np.floor(sizes.sum() + 1e-6), fewest, 10)
    places = np.floor(count * (sizes.cumsum() - sizes / 2) / sizes.sum())
    bins = np.unique(places, return_inverse=True)[1][codes]
    total, promised, found = (np.bincount(bins, weight * each) for each in (1, confidence, right))
    return promised / total, found / total, titles


def tradeoff(
    comparison: Any, *, x: str = "seconds", y: str = "lpd", ax: Axes | None = None
) -> Axes:
    """Plot two columns of a `Comparison`'s table, or a `Benchmark`'s, against each other.

    A line joins the settings of one method. Bars are two standard errors, which for ``lpd`` are of
    the paired difference from the best. A hollow marker is a method whose verdict is not good.
    For a benchmark, ``lpd`` stands for the mean rank by it.
    """
    if not hasattr(comparison, "table"):
        raise ValueError(f"Got a {type(comparison).__name__}; expected what `compare` returns.")
    numbers = comparison.table.select_dtypes("number")
    y = "rank" if y == "lpd" and "rank" in numbers else y
    for name in (name for name in (x, y) if name not in numbers):
        raise ValueError(unknown("numeric column", name, numbers.columns))
    table = comparison.table[np.isfinite(numbers[x] + numbers[y])].sort_values(x)
    if table.empty:
        raise ValueError(f"No row of the table has both {x!r} and {y!r}.")
    studies = comparison.studies.values() if hasattr(comparison, "studies") else [comparison]
    fits = {label: fit for each in studies for label, fit in each.posteriors.items()}
    models = {e.label: e.model for each in studies for e in each._write_up.ranked}
    groups: dict[object, list[str]] = {}
    for label in table.index:
        method = (models[label], name_of(fits[label])) if label in fits else label
        groups.setdefault(method, []).append(label)
    ax, markers, crosses = axes(ax), itertools.cycle(MARKERS), itertools.cycle("x+1")
    errors = [table.get(f"{k}_diff_se", table.get(f"{k}_se", 0 * table[k])) for k in (x, y)]
    for labels in groups.values():
        colour = colour_of(fits[labels[0]]) if labels[0] in fits else "k"
        own, (across, up) = table.loc[labels], (2 * each[labels].fillna(0) for each in errors)
        ax.errorbar(own[x], own[y], up, across, color=colour, linewidth=1, elinewidth=0.6)
        for label, row in own.iterrows():
            face = colour if row.get("verdict") == "good" or row.get("faithful") == 1 else "w"
            marker = next(markers if label in fits else crosses)
            ax.plot(row[x], row[y], marker, color=colour, mfc=face, label=literal(label, 24))
    for name, axis, side in ((x, ax.xaxis, "x"), (y, ax.yaxis, "y")):
        axis.set_label_text(literal(_TITLES.get(name, name)))
        if name in _COSTS and (least := table[name].min()) > 0:
            ax.set(**{f"{side}scale": "log", f"{side}lim": (least / 3, table[name].max() * 3)})
            axis.set_major_formatter("{x:,g}")
            axis.set_minor_formatter("")
    ax.yaxis.set_inverted(y == "rank")
    ax.legend(fontsize="small", frameon=False, loc="upper left", bbox_to_anchor=(1.0, 1.0))
    return ax


def mean_ranks(ranks: pd.DataFrame, critical_difference: float, *, ax: Axes | None = None) -> Axes:
    """Plot ``(tables, methods)`` of `ranks`, and their means in bars of the critical difference."""
    ax, places = axes(ax), np.arange(ranks.shape[1])
    dodged = places + np.linspace(-0.3, 0.3, len(ranks))[:, None]
    ax.plot(ranks.to_numpy(), dodged, ".", color="0.75")
    half = critical_difference / 2 if np.isfinite(critical_difference) else None
    ax.errorbar(ranks.mean(), places, xerr=half, fmt="o", color="#0072B2", zorder=3)
    ax.set(xlabel="rank by held-out log density; 1 is best", xticks=places + 1)
    return label_rows(ax, [literal(label, 24) for label in ranks.columns])


def fidelity(found: Mapping[str, Mapping[str, Discrepancy]], *, ax: Axes | None = None) -> Axes:
    """Plot each label's shift and ratio of sds in each region, against their tolerances."""
    if not found:
        raise ValueError("There is no reference to measure the fits against.")
    ax = axes(ax)
    ax.set_axis_off()
    shifts, spreads = (ax.inset_axes((left, 0.0, 0.47, 1.0)) for left in (0.0, 0.53))
    shifts.axvspan(0, SHIFT, color="#009E73", alpha=0.15, lw=0)
    spreads.axvspan(1 / SPREAD, SPREAD, color="#009E73", alpha=0.15, lw=0)
    regions = list(dict.fromkeys(where for own in found.values() for where in own))
    handles = {}
    for row, own in enumerate(found.values()):
        for where, (shift, spread, _) in own.items():
            side, ends = sorted(regions, reverse=True).index(where), np.array([-1, 0, 1])
            at, colour = row + 0.24 * (side - (len(regions) - 1) / 2), ("#0072B2", "#D55E00")[side]
            sizes = np.sqrt(np.maximum(0, shift.value + ends * shift.margin))
            ratios = np.exp(spread.value + ends * spread.margin)
            style: Any = {"color": colour, "ms": 4, "clip_on": False, "zorder": 3}
            for panel, values, limits in ((shifts, sizes, _SHIFTS), (spreads, ratios, _RATIOS)):
                panel.plot(values[::2], [at, at], color=colour, lw=1.2)
                shown = values[1].clip(*limits)
                marker = "<" if values[1] < shown else ">" if values[1] > shown else "os"[side]
                panel.plot(shown, at, marker, **style)
            handles[where] = Line2D([], [], marker="os"[side], ls="", **style)
    label_rows(axes(shifts), [literal(label, 24) for label in found])
    label_rows(axes(spreads), [""] * len(found))
    shifts.set(xlabel="shift of the mean, in sds", xlim=_SHIFTS)
    spreads.set(xlabel="ratio of sds", xscale="log", xlim=_RATIOS)
    spreads.set_xticks([0.25, 0.5, 1, 2, 4], ["0.25", "0.5", "1", "2", "4"])
    spreads.minorticks_off()
    place: Any = {"loc": "lower center", "bbox_to_anchor": (0.5, 1.0), "ncols": 2, "frameon": False}
    ax.legend(handles.values(), handles.keys(), fontsize="small", **place)
    return ax
