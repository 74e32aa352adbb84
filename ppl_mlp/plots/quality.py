"""How good fits are on held-out rows."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ppl_mlp._internal.warning import public
from ppl_mlp.diagnostics.equivalence import SHIFT, SPREAD, Discrepancy
from ppl_mlp.plots.style import MARKERS, Fits, axes, encoding_of, legend, literal, styled
from ppl_mlp.posterior import Posterior
from ppl_mlp.prediction import MarginPrediction, RegressionPrediction, TaskPrediction
from ppl_mlp.prediction.scores import choices
from ppl_mlp.rows.alignment import refuse_reordered
from ppl_mlp.rows.frames import Floats, select

_SAMPLES, _MOST_ROWS = 400, 5000
"""These heuristic counts, of samples a row and of rows, trade a curve's noise for time."""
_SHIFTS, _RATIOS = (0.0, 1.2), (0.2, 5.0)
"""The axes of `fidelity`. A figure beyond them is an arrowhead at their edge."""


@public
def calibration(
    fits: Fits, X: Any, y: Any, *, output: Hashable | None = None, ax: Axes | None = None
) -> Axes:
    """Plot nominal against observed frequencies on held-out rows.

    A curve below the diagonal is overconfident.

    For regression it shows how often central intervals hold the target, and for classes how often
    the likeliest one is right, in bins of equally many rows. Rows count by the column of weights
    that the fit named.

    Args:
        output: The task to show, if there are several.
    """
    refuse_reordered(X, y=y)
    curves = [(each, *_curve(each.posterior, X, y, output)) for each in styled(fits)]
    ax = axes(ax)
    for each, promised, found, (xlabel, ylabel) in curves:
        ax.plot(promised, found, ".", color=each.color, linestyle=each.linestyle, label=each.label)
        ax.set(xlabel=xlabel, ylabel=ylabel)
    lowest = min(0.5, *(min(promised.min(), found.min()) for _, promised, found, _ in curves))
    ax.plot([lowest, 1], [lowest, 1], color="k", linewidth=0.7, zorder=0)
    return legend(ax)


def _curve(
    posterior: Posterior, X: Any, y: Any, output: Hashable
) -> tuple[Floats, Floats, tuple[str, str]]:
    """Return the promised and the observed frequencies, and the labels of their axes."""
    encoding = encoding_of(posterior)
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
    weight = np.ones(len(y)) if weight is None else weight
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
    bins = np.array_split(confidence.argsort(), np.clip(len(right) // 30, 2, 10))
    weight = weight.repeat(len(right) // len(rows))  # Several labels a row are several choices.
    promised, found = (
        np.array([np.average(values[b], weights=weight[b]) for b in bins if len(b)])
        for values in (confidence, right)
    )
    return promised, found, ("probability of the likeliest class", "share that is right")


def tradeoff(comparison: Any, *, ax: Axes | None = None) -> Axes:
    """Plot a `Comparison`'s held-out log density against seconds. Up and left is better.

    Bars are two paired standard errors of the difference from the best, which is the line.
    A hollow marker is a method whose verdict is not good.
    """
    if not hasattr(comparison, "table"):
        raise ValueError(f"Got a {type(comparison).__name__}; expected what `compare` returns.")
    table, ax = comparison.table.dropna(subset="lpd"), axes(ax)
    fits = {label: fit for label, fit in comparison.posteriors.items() if label in table.index}
    for label in table.index.difference(list(fits)):  # These are the baselines.
        marker = "x" if label == "linear" else "+"
        ax.plot(*table.loc[label, ["seconds", "lpd"]], marker, color="k", label=label)
    for i, (label, each) in enumerate(zip(fits, styled(fits), strict=True)):
        seconds, lpd, error = table.loc[label, ["seconds", "lpd", "lpd_diff_se"]]
        face = "w" if table.loc[label, "verdict"] != "good" else each.color
        ax.errorbar(seconds, lpd, 2 * error, color=each.color, linewidth=1)
        ax.plot(seconds, lpd, MARKERS[i % 8], color=each.color, mfc=face, label=each.label)
    ax.axhline(table["lpd"].max(), color="k", linewidth=0.5, linestyle="--", zorder=0)
    ax.set(xscale="log", xlabel="seconds", ylabel="held-out log density")
    ax.set_xlim(table["seconds"].min() / 3, table["seconds"].max() * 3)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.tick_params(axis="x", which="minor", labelbottom=False)
    return legend(ax)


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
            for panel, values, (low, high) in (
                (shifts, sizes, _SHIFTS),
                (spreads, ratios, _RATIOS),
            ):
                panel.plot(values[::2], [at, at], color=colour, lw=1.2)
                marker = "<" if values[1] < low else ">" if values[1] > high else "os"[side]
                style: Any = {"color": colour, "ms": 4, "clip_on": False, "zorder": 3}
                panel.plot(values[1].clip(low, high), at, marker, **style)
            handles[where] = Line2D([], [], marker="os"[side], ls="", **style)
    for panel, names in ((shifts, [literal(label, 24) for label in found]), (spreads, [])):
        axes(panel).set_yticks(range(len(found)), names or [""] * len(found))
        panel.set_ylim(len(found) - 0.5, -0.5)
    shifts.set(xlabel="shift of the mean, in sds", xlim=_SHIFTS)
    spreads.set(xlabel="ratio of sds", xscale="log", xlim=_RATIOS)
    spreads.set_xticks([0.25, 0.5, 1, 2, 4], ["0.25", "0.5", "1", "2", "4"])
    spreads.minorticks_off()
    place: Any = {"loc": "lower center", "bbox_to_anchor": (0.5, 1.0), "ncols": 2, "frameon": False}
    ax.legend(handles.values(), handles.keys(), fontsize="small", **place)
    return ax
