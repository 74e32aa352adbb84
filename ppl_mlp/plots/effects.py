"""What a fit says of a column."""

from collections.abc import Hashable
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ppl_mlp._internal.warning import public
from ppl_mlp.analysis.effects import compared, no_change, pair_of_means
from ppl_mlp.analysis.quantities import Quantity
from ppl_mlp.data.columns import Categories
from ppl_mlp.plots.style import axes, colour_of, colours, encoding_of, legend, literal, name_of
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
    is_category = isinstance(encoding_of(posterior).inputs.used.get(column), Categories)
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
    ylabel = f"{describe(posterior, Quantity(above, cap))}, {level:.0%} interval"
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
    xlabel = f"{kind} {describe(posterior, quantity)}, for {change}"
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


def describe(posterior: Posterior, quantity: Quantity) -> str:
    """Name the `quantity` for an axis."""
    targets = encoding_of(posterior).targets
    named = len(targets.columns) == 1 and isinstance(targets.columns[0], str)
    target = literal(targets.columns[0], 16) if named else "target"
    if (at := quantity.threshold) is not None:
        at = f"{at:g}" if isinstance(at, float) else literal(at, 24)
        return f"mean {target} up to {at}" if quantity.above is None else f"P({target} > {at})"
    if targets.is_labels:
        classes = targets.classes
        return f"P({literal(classes[1], 16)})" if len(classes) == 2 else "probability"
    return f"mean {target}" if named else "mean prediction"
