"""One fit's row in a comparison."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from ppl_mlp.analysis import scores
from ppl_mlp.analysis.loo import psis_loo
from ppl_mlp.data.encoding import Floats
from ppl_mlp.inference.method import Method
from ppl_mlp.inference.results import Draws
from ppl_mlp.posterior import Posterior
from ppl_mlp.prediction import ClassPrediction, Prediction, RegressionPrediction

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


def score(label: str, posterior: Posterior, X: pd.DataFrame, y: pd.DataFrame) -> Entry:
    record, diagnosis = posterior._record, posterior.diagnose()
    prediction = posterior.predict(X)
    log_probs = prediction.log_prob(y)
    if np.isnan(log_probs).any():
        raise RuntimeError("The predictions are not numbers. " + " ".join(diagnosis.findings))
    support = record.components(record.x[:1]).support
    figures = {
        "lpd": float(log_probs.mean()),
        "lpd_se": scores.standard_error(log_probs),
        "measure": "mass" if support is not None and support.is_discrete else "density",
        **_held_out_scores(prediction, y, record.encoding.targets.columns),
        **psis_loo(record)._asdict(),
        **{name: getattr(diagnosis, name) for name in ("r_hat", "r_hat_worst", "ess", "ess_worst")},
        "seconds": posterior.seconds,
        "gradient": posterior.gradient_path,
        "scales": record.approximation.scales,
        "kl_weight": record.approximation.kl_weight,
        "draws": record.draws,
    }
    return Entry(label, posterior.method, posterior, log_probs=log_probs, figures=figures)


def _held_out_scores(prediction: Prediction, y: pd.DataFrame, columns: Any) -> dict[str, float]:
    if isinstance(prediction, ClassPrediction):
        return scores.class_scores(prediction, y)
    assert isinstance(prediction, RegressionPrediction)
    return scores.regression_scores(prediction, y[list(columns)] if set(columns) <= set(y) else y)


def add_distances(entries: Iterable[Entry], reference: Entry, X: pd.DataFrame) -> None:
    """The reference's own row gets the distance between two halves of its chains."""
    reference.is_reference = True
    if reference.posterior is None:
        return
    X, record = X.iloc[:: -(-len(X) // _MOST_DISTANCE_ROWS)], reference.posterior._record
    theirs = record.predict(X)
    for entry in entries:
        if entry.posterior is not None and entry is not reference:
            entry.figures |= scores.distances(entry.posterior.predict(X), theirs)
    if record.draws > 1:
        halves = record.positions[None].tensor_split(2, dim=1)
        first, second = (replace(record, approximation=Draws(half)).predict(X) for half in halves)
        reference.figures |= scores.distances(first, second)
