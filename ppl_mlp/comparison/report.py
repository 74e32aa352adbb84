"""A comparison as one HTML page that needs no other file."""

import base64
import io
import platform
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import version
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ppl_mlp import plots
from ppl_mlp._internal.pages import page
from ppl_mlp._internal.warning import silenced
from ppl_mlp.comparison.ranks import Ranking
from ppl_mlp.comparison.reference import AWAY, NEAR
from ppl_mlp.comparison.result import Comparison, WriteUp
from ppl_mlp.comparison.scoring import thinned
from ppl_mlp.diagnostics.equivalence import SHIFT, SPREAD, Discrepancy
from ppl_mlp.diagnostics.parameters import scalars
from ppl_mlp.plots.effects import bars
from ppl_mlp.plots.model_checks import height_for
from ppl_mlp.plots.parameters import marginals
from ppl_mlp.plots.predictive import varying
from ppl_mlp.plots.quality import fidelity, mean_ranks
from ppl_mlp.plots.style import literal
from ppl_mlp.posterior import Posterior
from ppl_mlp.rows import FOR_SCORES

_PACKAGES = ("ppl-mlp", "torch", "pyro-ppl", "numba", "numpy", "pandas", "arviz")
_MOST_FITS_PICTURED = 6
"""Only the best fits get plots of their own. The cap is a heuristic for the page's length."""
_MOST_PARAMETERS = 8
_MOST_COLUMNS, _MOST_EFFECTS, _EFFECT_ROWS, _IMPORTANCE_ROWS = 15, 3, 100, 500
"""These heuristics cap the time that importance and effects take."""

Draw = Callable[..., Axes]
"""Draws on the axes that it is given as `ax`."""
Picture = tuple[str, Draw, str | None]
"""A caption, how to draw the picture, and any title to replace the plot's own."""


def report(study: Comparison) -> str:
    write_up = study._write_up
    fits = {k: study.posteriors[k] for k in study.table.index if k in study.posteriors}
    if (rows := write_up.split.rows).x is None:
        subject, pictures = "one model's data", _pictures_of_parameters(study, fits)
    else:
        names = ", ".join(name for name in rows.y.columns if isinstance(name, str))
        subject, pictures = names or "held-out rows", _pictures(study, fits)
    drawn = []
    caption = (
        f"Each method against the reference, with 90% intervals for the Monte Carlo error. It is "
        f"good if all of them lie in the shaded tolerance: {SHIFT} sd and {SPREAD - 1:.0%}. Of "
        "several tasks, the worst is shown."
    )
    leading: Picture = caption, partial(fidelity, _discrepancies(write_up)), None
    for caption, draw, title in (leading, *pictures) if fits else ():
        with suppress(ValueError):  # Each plot refuses the fits that it does not apply to.
            drawn.append((caption, _drawn(draw, title), getattr(draw, "func", None)))
    _share_axes([ax for _, ax, plot in drawn if plot is plots.bands])
    return page(
        "report",
        **vars(write_up),
        title=f"Inference methods compared on {subject}",
        lead=[(caption, _svg(ax)) for caption, ax, plot in drawn if plot is fidelity],
        figures=[(caption, _svg(ax)) for caption, ax, plot in drawn if plot is not fidelity],
        settings=_settings(study),
    )


def benchmark_report(benchmark: Any, tables: Sequence[pd.DataFrame]) -> str:
    ranking: Ranking = benchmark._ranking
    caption = (
        "Each method's rank on each table, and its mean. Two methods whose bars do not overlap "
        "differ by Nemenyi's test, if Friedman's shows any difference."
    )
    ranks = partial(mean_ranks, ranking.ranks, ranking.critical_difference)
    pictures = [(caption, ranks), ("Mean rank against time.", partial(plots.tradeoff, benchmark))]
    figures = [(text, _svg(_drawn(draw, None))) for text, draw in pictures if ranking.ranks.size]
    lines = benchmark.summary.splitlines()
    settings = _settings(next(iter(benchmark.studies.values())))
    shared = {name: settings[name] for name in ("Methods as given", "Options", "Versions")}
    title = f"Inference methods compared on {len(benchmark.studies)} tables"
    return page(
        "benchmark", title=title, lines=lines, figures=figures, tables=tables, settings=shared
    )


def _discrepancies(write_up: WriteUp) -> dict[str, dict[str, Discrepancy]]:
    """Keep each fit's worst discrepancy near the data and away."""
    found: dict[str, dict[str, Discrepancy]] = {}
    for entry in write_up.ranked:
        each = sorted(
            entry.discrepancies.items(), key=lambda p: max(p[1].in_tolerances(0).values())
        )
        label = entry.label + " (reference)" * entry.is_reference
        for (_, where), own in each:
            found.setdefault(label, {})[where if where in (NEAR, AWAY) else "the worst site"] = own
    return found


def _pictures_of_parameters(study: Comparison, fits: Mapping[str, Posterior]) -> Iterator[Picture]:
    names = scalars(next(iter(fits.values()))._state).columns.to_frame(index=False)
    # Each site's first value comes before any site's second.
    order = names.groupby("site").cumcount().argsort(kind="stable")
    usable = {k: fit for k, fit in fits.items() if study.table["verdict"][k] != "unreliable"}
    left_out = " Unreliable fits are left out." if 0 < len(usable) < len(fits) else ""
    for name in names["parameter"][order][:_MOST_PARAMETERS]:
        caption = f"The posterior of {name}: each fit's median, and its 50% and 90% intervals."
        yield caption + left_out, partial(marginals, usable or fits, name), None
    for label, fit in list(fits.items())[:_MOST_FITS_PICTURED]:
        caption = f"The chains of {label} at its worst-mixed parameter. Mixed chains overlap."
        yield caption, partial(plots.traces, fit), None


def _pictures(study: Comparison, fits: Mapping[str, Posterior]) -> Iterator[Picture]:
    split, chosen = study._write_up.split, study._write_up.chosen
    rows = "rows of the first split" if study.runs["split"].max() else "rows"
    caption = (
        "Quality against time. Bars are two paired standard errors; a hollow "
        "marker is a method that is not shown to give the posterior."
    )
    yield caption, partial(plots.tradeoff, study), None
    caption = f"Calibration on the test {rows}. A well calibrated fit follows the line."
    yield caption, partial(plots.calibration, fits, *split.testing[:2]), None

    best = fits[label := chosen if chosen and chosen in fits else next(iter(fits))]
    inputs = best._of_table.encoding.inputs
    if not inputs.used:  # Images and sequences have no columns to picture.
        return
    test, some = thinned(split.testing, _IMPORTANCE_ROWS), thinned(split.training, _EFFECT_ROWS)
    with silenced():
        ranking = best.importance(test.x, test.y, **test.options(FOR_SCORES))
    if len(ranking) > 1:
        caption = f"The columns that {label} relies on, by the test {rows}."
        yield caption, partial(bars, best, ranking[:_MOST_COLUMNS]), label
        mean = f"The mean prediction of {label} over {len(some.x)} training rows"
        for column in ranking.index[:_MOST_EFFECTS]:
            draw = partial(plots.effect, best, column, some.x, weights=some.weight)
            yield f"{mean}, with {column} set to each value.", draw, label

    along = [name for name in ranking.index if name in varying(inputs)]
    marks = split.training.options(("censored", "offset", "exposure", "trials"))
    pictured = list(fits.items())[:_MOST_FITS_PICTURED]
    for label, fit in pictured:
        shown = f"{label} and the training {rows}"
        caption = f"{shown}. The dark band is epistemic uncertainty; the light one adds the noise."
        if fit._state.draws == 1:
            caption = f"{shown}. A single point has no epistemic uncertainty, so the band is noise."
        draw = partial(
            plots.bands, fit, *split.training[:2], along=next(iter(along), None), **marks
        )
        yield caption, draw, label
        caption = f"{shown}, with any other inputs held. Dark is where its draws disagree."
        draw = partial(plots.surface, fit, *split.training[:2], along=tuple(along[:2]))
        yield caption, draw, label
    for label in study.models["fit"].dropna():
        caption = (
            f"The model's predictive checks, by {label}, on the training {rows}. A cross beyond "
            "its bar is a feature of the rows that the model does not reproduce."
        )
        yield caption, partial(plots.checks, fits[label]), label
    for label, fit in pictured:
        caption = f"The chains of {label} at its worst-mixed prediction. Mixed chains overlap."
        yield caption, partial(plots.traces, fit), None


@contextmanager
def _plain_text() -> Iterator[None]:
    """Leave the text to the browser, which has fonts for more scripts."""
    style: Any = {"svg.fonttype": "none", "text.usetex": False}
    with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore"):
        yield


@_plain_text()
def _drawn(draw: Draw, title: str | None) -> Axes:
    figure = Figure((5.2, 3.5), layout="constrained")
    ax = draw(ax=figure.add_subplot())
    # A picture with many rows, such as that of the checks, gets more height.
    figure.set_figheight(max(3.5, height_for(len(ax.get_yticks())) if ax.yaxis_inverted() else 0))
    if title is not None:
        ax.set_title(literal(title))
    return ax


def _share_axes(pictures: Sequence[Axes]) -> None:
    """Give the fits' bands one scale, so that their widths compare. They have the same rows."""
    limits = [limit for ax in pictures for limit in ax.get_ylim()]
    for ax in pictures:
        ax.set_ylim(min(limits), max(limits))


@_plain_text()
def _svg(ax: Any) -> str:
    ax.figure.savefig(file := io.BytesIO(), format="svg", dpi=150, metadata={"Date": None})
    return base64.b64encode(file.getvalue()).decode()


def _settings(study: Comparison) -> Mapping[str, str]:
    asked = {k: _brief(value) for k, value in study._write_up.asked.items() if value is not None}
    models = {k.rpartition("/")[0]: _brief(fit.model) for k, fit in study.posteriors.items()}
    methods = study.runs.drop_duplicates("label")[["label", "method"]].to_numpy()
    ran = [f"{k}: {fit.resolved_method or fit.method!r}" for k, fit in study.posteriors.items()]
    versions = [f"Python {platform.python_version()}", *(f"{p} {version(p)}" for p in _PACKAGES)]
    return {
        "Data": study._write_up.account,
        "Model": "\n".join(dict.fromkeys(models.values())),
        "Methods as given": "\n".join(f"{label}: {method}" for label, method in methods),
        "Methods as they ran": "\n".join(ran),
        "Options": ", ".join(f"{name}={value}" for name, value in asked.items()),
        "Versions": ", ".join([*versions, platform.machine()]),
    }


def _brief(value: object) -> str:
    if hasattr(value, "__len__") and not isinstance(value, str):
        return "(as given)"
    return getattr(value, "__qualname__", None) or repr(value)
