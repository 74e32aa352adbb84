"""Whether the model could have produced the rows that it was fitted to."""

import textwrap

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.text import Annotation

from ppl_mlp._internal.pages import check_cells
from ppl_mlp.plots.style import axes, colour_of, literal
from ppl_mlp.posterior import Posterior
from ppl_mlp.rows.frames import Floats

_EDGE = 2.0
"""An observed value beyond this many allowed gaps is drawn here, at the end of the axis."""
_MOST_ROWS = 30
"""Of more checks, those nearest to failing are drawn. It is a heuristic for legibility."""
_LINE = 34
"""A check's name is wrapped at so many characters."""
_FAILED = "#B2182B"


def checks(posterior: Posterior, *, ax: Axes | None = None) -> Axes:
    """Plot each predictive check: its allowed range, and the expected and the observed value.

    Each row is scaled so that the expected value is at 0 and the bounds are at -1 and 1. The bar
    of a one-sided check runs off the axis. A check that failed has a cross, and says so.
    """
    if not isinstance(posterior, Posterior):
        raise ValueError(f"Got a {type(posterior).__name__}; expected one Posterior.")
    table = posterior.diagnose().checks
    if table.empty:
        raise ValueError(
            "This fit has no predictive checks. They need at least 10 rows, and a posterior whose "
            "likelihood can be sampled. If it was saved before release 0.3.0, fit it again."
        )
    summary = f"{table['passed'].sum()} of {len(table)} checks passed"
    if len(table) > _MOST_ROWS:
        closeness = np.where(table["passed"], np.abs(_scaled(table, "observed")), np.inf)
        table = table.iloc[np.sort(np.argsort(-closeness, kind="stable")[:_MOST_ROWS])]
        summary += f"; the worst {_MOST_ROWS} are shown"
    is_new, ax = ax is None, axes(ax)
    if is_new:
        ax.figure.set_size_inches(6.5, height_for(len(table)))  # type: ignore[union-attr]
    rows, passed = np.arange(len(table)), table["passed"].to_numpy()
    lower, upper, observed = (_scaled(table, name) for name in ("lower", "upper", "observed"))
    end = 1.12 * _EDGE
    lower, upper = np.where(lower > -_EDGE, lower, -end), np.where(upper < _EDGE, upper, end)
    ax.barh(rows, upper - lower, 0.55, lower, color="0.86")
    ax.axvline(0, color="0.3", linewidth=0.7)
    ax.plot(observed[passed], rows[passed], "o", color=colour_of(posterior), ms=5)
    ax.plot(observed[~passed], rows[~passed], "X", color=_FAILED, ms=9)
    ax.set_yticks(rows, [_wrapped(name) for name in table.index], fontsize=7.5, linespacing=0.95)
    ax.set_xticks([-1, 0, 1], ["lowest\nto pass", "expected", "highest\nto pass"], fontsize=7)
    ax.set(xlim=(-end, end), ylim=(len(table) - 0.4, -0.6))
    ax.set_xlabel(summary, fontsize="small")
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    cells = check_cells(table)
    for row, name in enumerate(ax.get_yticklabels()):
        text = f"{cells['observed'].iloc[row]} ({cells['expected'].iloc[row]})"
        note = _beside(ax, text if passed[row] else f"{text}\nFAILED", row)
        if not passed[row]:
            for each in (name, note):
                each.set(color=_FAILED, fontweight="bold")
    _beside(ax, "observed\n(expected)", -0.6).set(va="bottom", style="italic")
    return ax


def height_for(rows: int) -> float:
    """Return the inches that so many checks need."""
    return 1.3 + 0.27 * rows


def _scaled(table: pd.DataFrame, column: str) -> Floats:
    """Express a column's gap from the expected value in allowed gaps on that side."""
    gap = (table[column] - table["expected"]).to_numpy()
    below, above = table["expected"] - table["lower"], table["upper"] - table["expected"]
    own, other = np.where(gap < 0, below, above), np.where(gap < 0, above, below)
    # The open side of a one-sided check borrows the other side's scale.
    allowed = np.where(np.isfinite(own), own, np.where(np.isfinite(other), other, 1.0))
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.nan_to_num(gap / allowed).clip(-_EDGE, _EDGE)


def _wrapped(name: object) -> str:
    """Wrap a name to two lines. A long target's name gives way to what is checked."""
    target, colon, rest = str(name).rpartition(": ")
    target = target if len(target) <= 18 else f"{target[:10]}…{target[-7:]}"
    text = f"{target}{colon}{rest}"
    lines = textwrap.wrap(text, max(_LINE, len(text) // 2 + 6), max_lines=2, placeholder="…")
    return "\n".join(literal(line, 2 * _LINE) for line in lines)


def _beside(ax: Axes, text: str, row: float) -> Annotation:
    """Write to the right of the axes."""
    place = ("axes fraction", "data")
    return ax.annotate(
        text, (1, row), (8, 0), place, "offset points", va="center", fontsize=7.5, linespacing=0.95
    )
