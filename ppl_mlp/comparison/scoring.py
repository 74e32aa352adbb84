"""One fit's row in a comparison."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ppl_mlp.analysis import scores
from ppl_mlp.analysis.loo import psis_loo
from ppl_mlp.data.checks import Floats
from ppl_mlp.inference.method import Method
from ppl_mlp.inference.results import Draws
from ppl_mlp.models.distributions import Joint, Margins
from ppl_mlp.posterior import Posterior
from ppl_mlp.prediction import Prediction
from ppl_mlp.record import Record
from ppl_mlp.tables.values import DataWarning

_MOST_DISTANCE_ROWS = 1000


@dataclass
class Entry:
    label: str
    method: Method
    posterior: Posterior | None = None
    error: str | None = None
    log_probs: Floats = field(default_factory=lambda: np.empty(0))
    """Of each test row."""
    figures: dict[str, Any] = field(default_factory=dict)
    is_reference: bool = False
    file: Path | None = None
    reused: bool = False


def score(label: str, posterior: Posterior, X: pd.DataFrame, y: pd.DataFrame) -> Entry:
    record, diagnosis = posterior._record, posterior.diagnose()
    prediction = _predict(record, X)
    log_probs = prediction.log_prob(y)
    if np.isnan(log_probs).any():
        raise RuntimeError("The predictions are not numbers. " + " ".join(diagnosis.findings))
    figures = {
        "lpd": float(log_probs.mean()),
        "lpd_se": scores.standard_error(log_probs),
        "measure": _measure(record.components(record.x[:1])),
        **scores.held_out_scores(prediction, y),
        **psis_loo(record)._asdict(),
        **{name: getattr(diagnosis, name) for name in ("r_hat", "r_hat_worst", "ess", "ess_worst")},
        "seconds": posterior.seconds,
        "gradient": posterior.gradient_path,
        "scales": record.approximation.scales,
        "kl_weight": record.approximation.kl_weight,
        "draws": record.draws,
    }
    return Entry(label, posterior.method, posterior, log_probs=log_probs, figures=figures)


def _predict(record: Record, X: pd.DataFrame) -> Prediction:
    """A split leaves some rare categories to the test rows, through no fault of the data."""
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        return record.predict(X)


def _measure(components: Any) -> str:
    """What kind of number `lpd` is. Only those of one kind compare."""
    if isinstance(components, Joint):
        return ", ".join(map(_measure, components.parts))
    if isinstance(components, Margins):
        return f"hinge {components.penalty:g}"
    return (
        "mass" if components.support is not None and components.support.is_discrete else "density"
    )


def add_distances(entries: Iterable[Entry], reference: Entry, X: pd.DataFrame) -> None:
    """The reference's own row gets the distance between two halves of its chains."""
    reference.is_reference = True
    if reference.posterior is None:
        return
    X, record = X.iloc[:: -(-len(X) // _MOST_DISTANCE_ROWS)], reference.posterior._record
    theirs = _predict(record, X)
    for entry in entries:
        if entry.posterior is not None and entry is not reference:
            entry.figures |= scores.distances(_predict(entry.posterior._record, X), theirs)
    if record.draws > 1:
        halves = record.positions[None].tensor_split(2, dim=1)
        first, second = (_predict(replace(record, approximation=Draws(half)), X) for half in halves)
        reference.figures |= scores.distances(first, second)
