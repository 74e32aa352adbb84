"""How a fit went: its chains in function space, and its optimiser's curve."""

from typing import Any, Literal

import numpy as np
import pandas as pd
import scipy.stats
from matplotlib.axes import Axes

from ppl_mlp._internal.settings import unknown
from ppl_mlp.diagnostics import arviz_compat
from ppl_mlp.diagnostics.parameters import by_parameter, scalars
from ppl_mlp.diagnostics.probes import AT_DATA, AWAY, in_units, probe
from ppl_mlp.plots.style import Fits, axes, colour_of, colours, legend, literal, name_of, styled
from ppl_mlp.posterior import Posterior
from ppl_mlp.rows.frames import Floats

_BINS, _MOST_POINTS = 12, 400
"""These heuristic counts, of rank bins and of points on a curve, trade detail for legibility."""


def traces(posterior: Posterior, *, quantity: str = AT_DATA, ax: Axes | None = None) -> Axes:
    """Plot each chain's trace. Chains that have mixed overlap, and show no trend.

    Args:
        quantity: A row of the diagnosis's table. Of its predictions, the worst mixed is shown.
            For a fit with `data` it is a site, and by default any.
    """
    values, what, title = _worst(posterior, quantity)
    ax = axes(ax)
    for chain, colour in zip(values, colours(), strict=False):
        ax.plot(chain, color=colour, linewidth=0.6, alpha=0.8, rasterized=True)
    ax.set(xlabel="draw", ylabel=what, title=title)
    return ax


def ranks(posterior: Posterior, *, quantity: str = AT_DATA, ax: Axes | None = None) -> Axes:
    """Plot each chain's rank histogram (Vehtari et al. 2021). Mixed chains are flat.

    Args:
        quantity: As in `traces`.
    """
    values, _, title = _worst(posterior, quantity)
    shares = (scipy.stats.rankdata(values).reshape(values.shape) - 0.5) / values.size
    ax, edges = axes(ax), np.linspace(0, 1, _BINS + 1)
    counts = np.array([np.histogram(chain, edges)[0] for chain in shares])
    unit = 0.9 / max(counts.max(), 2 * counts.mean())
    for chain, heights in enumerate(counts * unit):
        ax.stairs(chain + heights, edges, baseline=chain, fill=True, color=colour_of(posterior))
        ax.axhline(chain + counts.mean() * unit, color="k", linewidth=0.6, linestyle="--")
    ax.set(xlabel="rank among all draws", ylabel="chain", yticks=range(len(values)), title=title)
    return ax


def _worst(posterior: Posterior, quantity: str) -> tuple[Floats, str, str]:
    """Return the traces, their name and a title."""
    state = posterior._state
    if state.approximation.kind != "chains":
        raise ValueError(f"{name_of(posterior)} has no chains. Plot its `training` instead.")
    if state.approximation.shape[1] < 4:
        raise ValueError(f"{name_of(posterior)} has too few draws in a chain to compare them.")
    if not state.program.predicts:
        r_hats = by_parameter(state).get("r_hat", pd.Series())
        if quantity != AT_DATA and quantity not in state.program.sites:
            raise ValueError(unknown("quantity", quantity, state.program.sites))
        worst: Any = (r_hats if quantity == AT_DATA else r_hats.loc[[quantity]]).idxmax()
        values = scalars(state)[worst].to_numpy().reshape(state.approximation.shape)
        return values, literal(worst[1]), f"{name_of(posterior)}: R-hat {r_hats[worst]:.3f}"
    if not state.data.rows:
        raise ValueError("A loaded fit lacks the training rows that chains are compared on.")
    found = probe(state).traces
    if quantity not in found:
        raise ValueError(unknown("quantity", quantity, found))
    r_hat = np.nan_to_num(arviz_compat.r_hat_and_ess(found[quantity].numpy())[0])
    worst = int(r_hat.argmax())
    values, what, name = in_units(state, quantity, worst, found[quantity][worst].numpy())
    where = {AT_DATA: "\nat a training row", AWAY: "\naway from the data"}.get(quantity, "")
    title = f"{name_of(posterior)}: R-hat {r_hat[worst]:.2f}"
    return values, f"{what} of {literal(name, 24)}{where}", title


def training(
    fits: Fits, *, curve: Literal["objective", "validation"] = "objective", ax: Axes | None = None
) -> Axes:
    """Plot a column of each fit's `history`. Higher is better; a dot marks the best validation."""
    found = [
        (each, each.posterior.history[curve].dropna().loc[1:])
        for each in styled(fits)
        if each.posterior.history is not None and curve in each.posterior.history
    ]
    if not found:
        raise ValueError(
            f"No fit has a curve named {curve!r}. Optimisers record an 'objective', and with "
            "early_stopping=True a 'validation' curve."
        )
    ax = axes(ax)
    for each, values in found:
        # Single steps are kept at the start, where the curve moves fast, and averaged later.
        blocks = (np.log(values.index) * _MOST_POINTS / 10).astype(int)
        shown = values.reset_index().groupby(blocks).mean()
        ax.plot(*shown.to_numpy().T, color=each.color, linestyle=each.linestyle, label=each.label)
        if curve == "validation":
            ax.plot(values.nlargest(1), "o", color=each.color)
    names = {"objective": "log density or ELBO", "validation": "validation log likelihood of a row"}
    ax.set(xlabel="step", xscale="log", ylabel=names[curve])
    return legend(ax)
