"""A fit's conclusions: each column's effect, coefficient, importance and contributions."""

from collections.abc import Hashable
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ppl_mlp._internal.settings import unknown
from ppl_mlp._internal.warning import public
from ppl_mlp.conclusions.coefficients import tabulated, terms
from ppl_mlp.conclusions.effects import compared, no_change, pair_of_means
from ppl_mlp.conclusions.quantities import Quantity
from ppl_mlp.encoding.columns import Categories
from ppl_mlp.plots.style import axes, colour_of, colours, label_rows, legend, literal, name_of
from ppl_mlp.posterior import Posterior


@public
def effect(
    posterior: Posterior,
    column: Hashable,
    X: Any,
    *,
    values: Any = None,
    level: float = 0.9,
    weights: Any = None,
    above: Any = None,
    cap: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot `Posterior.effect`: a band for a number, and intervals for the levels of a category."""
    options = {"weights": weights, "above": above, "cap": cap}
    found, ax = posterior.effect(column, X, values=values, level=level, **options), axes(ax)
    several = isinstance(found.index, pd.MultiIndex)
    curves: dict[Hashable, pd.DataFrame] = {"": found}
    if several:
        curves = {name: rows.droplevel(1) for name, rows in found.groupby(level=1, sort=False)}
    is_category = isinstance(posterior._of_table.encoding.inputs.used.get(column), Categories)
    palette = colours() if several else [colour_of(posterior)]
    for i, ((name, curve), colour) in enumerate(zip(curves.items(), palette, strict=False)):
        at, label = curve.index, literal(name)
        if is_category or at.dtype == bool:
            places = np.arange(len(at)) + 0.5 * ((i + 0.5) / len(curves) - 0.5)
            ax.vlines(places, curve["lower"], curve["upper"], color=colour)
            ax.plot(places, curve["mean"], "o", color=colour, label=label)
            crowded = len(at) * max(len(str(each)) for each in at) > 40
            ticks = [literal(each, 14) for each in at]
            ax.set_xticks(range(len(at)), ticks, rotation=90 if crowded else 0)
            ax.set_xlim(-0.5, len(at) - 0.5)
        else:
            ax.fill_between(at, curve["lower"], curve["upper"], color=colour, alpha=0.3, lw=0)
            ax.plot(at, curve["mean"], color=colour, label=label)
            ax.tick_params(axis="x", labelrotation=30 if at.dtype.kind == "M" else 0)
    ylabel = f"{_describe(posterior, Quantity(above, cap))}, {level:.0%} interval"
    ax.set(xlabel=literal(column), ylabel=ylabel, title=name_of(posterior))
    return legend(ax) if several else ax


@public
def contrast(
    posterior: Posterior,
    column: Hashable,
    a: object,
    b: object,
    X: Any,
    *,
    weights: Any = None,
    scale: Literal["difference", "ratio", "odds_ratio"] = "difference",
    above: Any = None,
    cap: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the posterior of `Posterior.contrast`, against 0 or, for a ratio, 1."""
    state, quantity, null = posterior._of_table, Quantity(above, cap), no_change(scale)
    first, second = pair_of_means(state, column, (a, b), X, weights, quantity, scale)
    draws, ax = compared(first, second, scale), axes(ax)
    several = draws.shape[1] > 1
    palette = colours() if several else [colour_of(posterior)]
    for (name, values), colour in zip(draws.items(), palette, strict=False):
        share = f"{'above 1' if null else 'positive'} in {(values > null).mean():.0%} of draws"
        label = f"{literal(name)}: {share}" if several else share
        ax.hist(values, 40, color=colour, alpha=0.6, label=label)
    ax.axvline(null, color="k", linewidth=0.7)
    change = f"{literal(column, 20)} from {literal(a, 14)} to {literal(b, 14)}"
    kind = f"{scale.replace('_', ' ')} of" if null else "change in"
    xlabel = f"{kind} {_describe(posterior, quantity)}, for {change}"
    ax.set(xlabel=xlabel, ylabel="draws", title=name_of(posterior))
    return legend(ax)


@public
def importance(
    posterior: Posterior, X: Any, y: Any, *, most: int = 15, ax: Axes | None = None, **rows: Any
) -> Axes:
    """Plot the `most` important columns by `Posterior.importance`, which `rows` are passed to."""
    return bars(posterior, posterior.importance(X, y, **rows)[:most], ax)


def bars(posterior: Posterior, found: pd.DataFrame, ax: Axes | None) -> Axes:
    found, ax = found[::-1], axes(ax)
    places = range(len(found))
    ax.barh(places, found["importance"], xerr=2 * found["se"], color=colour_of(posterior))
    ax.set_yticks(places, [literal(name, 26) for name in found.index])
    ax.set(xlabel="log density lost when permuted, ± 2 se", title=name_of(posterior))
    return ax


def coefficients(posterior: Posterior, *, level: float = 0.9, ax: Axes | None = None) -> Axes:
    """Plot the linear terms and the categories' sds of `Posterior.coefficients`, against 0."""
    shown = [term for term in terms(posterior._of_table) if term.kind != "likelihood"]
    if not shown:
        raise ValueError("This fit has no coefficient to plot. Fit MLP(linear=[...]).")
    found, ax, colour = tabulated(shown, level), axes(ax), colour_of(posterior)
    labels = [
        literal(term.name, 26)
        + (f" [{literal(term.output, 16)}]" if found.index.nlevels > 1 else "")
        + (", sd between levels" if term.kind == "category" else "")
        for term in shown
    ]
    places = np.arange(len(found))
    ax.hlines(places, found["lower"], found["upper"], color=colour)
    ax.plot(found["mean"], places, "o", color=colour)
    xlabel = f"coefficient on the link's scale, {level:.0%} interval"
    return _against_zero(ax, posterior, labels, xlabel)


@public
def contributions(
    posterior: Posterior,
    X: Any,
    background: Any,
    *,
    output: Hashable | None = None,
    most: int = 15,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Plot the `most` largest of `Posterior.contributions`, which `options` are passed to.

    One row gets bars. Several get a point each, coloured by the rank of a number's value.

    Args:
        output: The target or class to show, if there are several. By default it is the first.
    """
    found: Any = posterior.contributions(X, background, **options)
    what = _describe(posterior, Quantity(options.get("above"), options.get("cap")))
    if found.columns.nlevels > 1:
        outputs = found.columns.unique(0)
        if (output := outputs[0] if output is None else output) not in outputs:
            raise ValueError(unknown("output", output, outputs))
        found, what = found[output], f"{what} of {literal(output, 16)}"
    names = found.abs().mean().sort_values(ascending=False, kind="stable").index[:most]
    inputs, ax = posterior._of_table.encoding.inputs, axes(ax)
    cells = dict(inputs.table(X).items()) | inputs.read(X)
    labels = [literal(name, 26) for name in names]
    if len(found) == 1:
        ax.barh(range(len(names)), found[names].iloc[0], color=colour_of(posterior))
        values = [cells[name].iloc[0] for name in names]
        texts = [f"{each:.4g}" if isinstance(each, float) else each for each in values]
        labels = [f"{k} = {literal(text, 14)}" for k, text in zip(labels, texts, strict=True)]
    else:
        _points(ax, found[names], cells)
    return _against_zero(ax, posterior, labels, f"contribution to {what}")


def _against_zero(ax: Axes, posterior: Posterior, labels: list[str], xlabel: str) -> Axes:
    ax.axvline(0, color="k", linewidth=0.7)
    ax.set(xlabel=xlabel, title=name_of(posterior))
    return label_rows(ax, labels)


def _points(ax: Axes, found: pd.DataFrame, cells: dict[Hashable, pd.Series]) -> None:
    """Draw labels and missing cells in grey, since they have no rank."""
    ranks = np.full(found.T.shape, np.nan)
    for i, name in enumerate(found):
        if cells[name].dtype.kind in "biufmM":
            rank = pd.Series(cells[name].rank().to_numpy(float, na_value=np.nan))
            ranks[i] = (rank - rank.min()) / (rank.max() - rank.min() or 1)
    values, is_ranked = found.to_numpy().T, ~np.isnan(ranks)
    jitter = np.random.default_rng(0).uniform(-0.3, 0.3, values.shape)
    places = np.arange(len(values))[:, None] + jitter
    style: Any = {"s": 9, "linewidths": 0, "rasterized": True}
    ax.scatter(values[~is_ranked], places[~is_ranked], color="#999999", **style)
    if is_ranked.any():
        points = ax.scatter(values[is_ranked], places[is_ranked], c=ranks[is_ranked], **style)
        points.set(cmap="viridis", clim=(0, 1))
        bar = ax.figure.colorbar(points, ax=ax, label="the column's value")
        bar.set_ticks([0, 1], labels=["low", "high"])


def _describe(posterior: Posterior, quantity: Quantity) -> str:
    """Name the `quantity` for an axis."""
    targets = posterior._of_table.encoding.targets
    named = len(targets.columns) == 1 and isinstance(targets.columns[0], str)
    target = literal(targets.columns[0], 16) if named else "target"
    if (at := quantity.threshold) is not None:
        at = f"{at:g}" if isinstance(at, float) else literal(at, 24)
        return f"mean {target} up to {at}" if quantity.above is None else f"P({target} > {at})"
    if targets.is_labels:
        classes = targets.classes
        return f"P({literal(classes[1], 16)})" if len(classes) == 2 else "probability"
    return f"mean {target}" if named else "mean prediction"
