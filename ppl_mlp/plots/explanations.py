"""A fit's coefficients, and what each column adds to a row's prediction."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ppl_mlp._internal.settings import unknown
from ppl_mlp._internal.warning import public
from ppl_mlp.analysis.coefficients import tabulated, terms
from ppl_mlp.analysis.quantities import Quantity
from ppl_mlp.plots.effects import describe
from ppl_mlp.plots.style import axes, colour_of, encoding_of, literal, name_of
from ppl_mlp.posterior import Posterior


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
    ax.axvline(0, color="k", linewidth=0.7)
    ax.set_yticks(places, labels)
    xlabel = f"coefficient on the link's scale, {level:.0%} interval"
    ax.set(xlabel=xlabel, ylim=(len(found) - 0.5, -0.5), title=name_of(posterior))
    return ax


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
    what = describe(posterior, Quantity(options.get("above"), options.get("cap")))
    if found.columns.nlevels > 1:
        outputs = found.columns.unique(0)
        if (output := outputs[0] if output is None else output) not in outputs:
            raise ValueError(unknown("output", output, outputs))
        found, what = found[output], f"{what} of {literal(output, 16)}"
    names = found.abs().mean().sort_values(ascending=False, kind="stable").index[:most]
    inputs, ax = encoding_of(posterior).inputs, axes(ax)
    cells = dict(inputs.table(X).items()) | inputs.read(X)
    labels = [literal(name, 26) for name in names]
    if len(found) == 1:
        ax.barh(range(len(names)), found[names].iloc[0], color=colour_of(posterior))
        values = [cells[name].iloc[0] for name in names]
        texts = [f"{each:.4g}" if isinstance(each, float) else each for each in values]
        labels = [f"{k} = {literal(text, 14)}" for k, text in zip(labels, texts, strict=True)]
    else:
        _points(ax, found[names], cells)
    ax.axvline(0, color="k", linewidth=0.7)
    ax.set_yticks(range(len(names)), labels)
    ax.set(xlabel=f"contribution to {what}", ylim=(len(names) - 0.5, -0.5))
    ax.set(title=name_of(posterior))
    return ax


def _points(ax: Axes, found: pd.DataFrame, cells: dict[Hashable, pd.Series]) -> None:
    """Draw labels and missing cells in grey, since they have no rank."""
    ranks = np.array(
        [
            (own.rank() - own.rank().min()) / (np.ptp(own.rank().dropna().tolist() or [0]) or 1)
            if (own := cells[name]).dtype.kind in "biufmM"
            else np.full(len(found), np.nan)
            for name in found
        ],
        float,
    )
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
