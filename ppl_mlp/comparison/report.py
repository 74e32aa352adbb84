"""A comparison as one HTML page that needs no other file."""

import base64
import io
import platform
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from ppl_mlp import plots
from ppl_mlp._internal.pages import page
from ppl_mlp.comparison.table import printed
from ppl_mlp.data.checks import Examples
from ppl_mlp.data.tables.values import DataWarning
from ppl_mlp.plots.effects import bars
from ppl_mlp.plots.predictive import varying
from ppl_mlp.plots.style import literal
from ppl_mlp.posterior import Posterior

_PACKAGES = ("ppl-mlp", "torch", "pyro-ppl", "numba", "numpy", "pandas", "arviz")
_MOST_FITS_PICTURED = 6
"""Only the best fits get plots of their own. The cap is a heuristic for the page's length."""
_MOST_COLUMNS, _MOST_EFFECTS, _EFFECT_ROWS, _IMPORTANCE_ROWS = 15, 3, 100, 500
"""These heuristics cap the time that importance and effects take."""
_STANDING = {
    "good": "Passed their checks",
    "unchecked": "No fault found, but not checked",
    "rough": "Usable, with rough uncertainty",
    "too narrow": "Too sure of itself",
    "unreliable": "Not to be trusted",
    "failed": "Failed",
}

Picture = tuple[str, Callable[..., Any]]
"""A picture is a caption and a function that draws on `ax`."""


def report(study: Any) -> str:
    verdicts, columns = study.table["verdict"], study._split.examples.targets.columns
    targets = ", ".join(name for name in columns if isinstance(name, str))
    figures = []
    for caption, draw in _pictures(study) if study.posteriors else ():
        with suppress(ValueError):  # Each plot refuses the fits that it does not apply to.
            figures.append((caption, _svg(draw)))
    return page(
        "report",
        title=f"Inference methods compared on {targets or 'held-out rows'}",
        recommendation=study._recommendation,
        opening=study._opening,
        standing=[
            f"{words}: {', '.join(labels)}."
            for verdict, words in _STANDING.items()
            if (labels := verdicts.index[verdicts == verdict].tolist())
        ],
        cells=printed(study.table),
        figures=figures,
        remarks=study._remarks,
        settings=_settings(study),
    )


def _pictures(study: Any) -> Iterator[Picture]:
    fits = {
        label: study.posteriors[label] for label in study.table.index if label in study.posteriors
    }
    rows = " of the first split" * bool(study.runs["split"].max())
    yield (
        "Quality against time. A bar that reaches the line is within noise of the best; a hollow "
        "marker is too narrow or unreliable.",
        partial(plots.tradeoff, study),
    )
    yield (
        f"Calibration on the test rows{rows}. Below the line, a fit is too sure of itself.",
        partial(plots.calibration, fits, *study._split.testing[:2]),
    )
    best = next(iter(fits))
    ranking = _importance(fits[best], study._split.testing)
    along = [name for name in ranking.index if name in varying(fits[best])]
    if len(ranking) > 1:
        yield (
            f"The columns that {best} relies on, by the test rows{rows}.",
            _titled(best, partial(bars, fits[best], ranking[:_MOST_COLUMNS])),
        )
    some = study._split.training.inputs
    some = some.iloc[:: -(-len(some) // _EFFECT_ROWS)]
    for column in ranking.index[:_MOST_EFFECTS] if len(ranking) > 1 else ():
        yield (
            f"The mean prediction of {best} over {len(some)} training rows, with {column} set to "
            "each value.",
            _titled(best, partial(plots.effect, fits[best], column, some)),
        )
    for label in list(fits)[:_MOST_FITS_PICTURED]:
        shown = (fits[label], *study._split.training[:2])
        yield (
            f"{label} and the training rows{rows}. The dark band is epistemic uncertainty; the "
            "light one adds the noise.",
            _titled(label, partial(plots.bands, *shown, along=next(iter(along), None))),
        )
        yield (
            f"{label} and the training rows{rows}, with any other inputs held. Dark is where its "
            "draws disagree.",
            _titled(label, partial(plots.surface, *shown, along=tuple(along[:2]))),
        )

    for label in list(fits)[:_MOST_FITS_PICTURED]:
        yield (
            f"The chains of {label} at its worst-mixed prediction. Mixed chains overlap.",
            partial(plots.traces, fits[label]),
        )


def _importance(posterior: Posterior, test: Examples) -> pd.DataFrame:
    test = test.take(slice(None, None, -(-len(test.inputs) // _IMPORTANCE_ROWS)))
    given: Any = {name: values for name, values in test.extras.items() if name != "groups"}
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        return posterior.importance(test.inputs, test.targets, **given)


def _titled(label: str, draw: Callable[..., Any]) -> Callable[..., Any]:
    return lambda ax: draw(ax=ax).set_title(literal(label))


def _svg(draw: Callable[..., Any]) -> str:
    """Render a base64 SVG. Its text is left to the browser, which has fonts for more scripts."""
    file, style = io.BytesIO(), {"svg.fonttype": "none", "text.usetex": False}
    with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        figure = Figure((5.2, 3.5), layout="constrained")
        draw(ax=figure.add_subplot())
        figure.savefig(file, format="svg", dpi=150, metadata={"Date": None})
    return base64.b64encode(file.getvalue()).decode()


def _settings(study: Any) -> Mapping[str, str]:
    asked = {name: _brief(value) for name, value in study._asked.items() if value is not None}
    models = {
        label.rpartition("/")[0]: _brief(fit.model) for label, fit in study.posteriors.items()
    }
    methods = study.runs.drop_duplicates("label")[["label", "method"]].to_numpy()
    versions = [f"Python {platform.python_version()}", *(f"{p} {version(p)}" for p in _PACKAGES)]
    return {
        "Data": study._account,
        "Model": "\n".join(dict.fromkeys(models.values())),
        "Methods": "\n".join(f"{label}: {method}" for label, method in methods),
        "Options": ", ".join(f"{name}={value}" for name, value in asked.items()),
        "Versions": ", ".join([*versions, platform.machine()]),
    }


def _brief(value: Any) -> str:
    if hasattr(value, "__len__") and not isinstance(value, str):
        return "(as given)"
    return getattr(value, "__qualname__", None) or repr(value)
