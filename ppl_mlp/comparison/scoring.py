"""One fit's row in a comparison."""

import math
import time
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ppl_mlp.analysis import scores
from ppl_mlp.analysis.joint import far_rows, joint_gain
from ppl_mlp.analysis.loo import psis_loo
from ppl_mlp.comparison.baselines import Baseline
from ppl_mlp.data.batch import Batch
from ppl_mlp.data.checks import Examples, Floats
from ppl_mlp.data.tables.values import DataWarning
from ppl_mlp.data.targets import with_probabilities
from ppl_mlp.fitting.problem import Problem
from ppl_mlp.inference.results import Draws
from ppl_mlp.posterior import Posterior
from ppl_mlp.prediction import Prediction, prediction_of
from ppl_mlp.prediction.state import FitState

_MOST_DISTANCE_ROWS = 1000
"""Distances use at most this many test rows: a heuristic that trades precision for time."""


@dataclass
class Entry:
    label: str
    method: Any
    """A method, or a `Baseline`, which leaves no `posterior`."""
    posterior: Posterior | None = None
    error: str | None = None
    log_probs: Floats = field(default_factory=lambda: np.empty(0))
    """This holds the log predictive density of each test row."""
    figures: dict[str, Any] = field(default_factory=dict)
    is_reference: bool = False
    file: Path | None = None
    reused: bool = False


def score(label: str, posterior: Posterior, test: Examples) -> Entry:
    state, diagnosis = posterior._state, posterior.diagnose()
    prediction, y = _predict(state, test), test.targets
    log_probs, figures = _held_out(prediction, y, diagnosis.findings)
    targets = torch.from_numpy(state.encoding.targets.encode(y))
    figures |= {
        "joint_lpd": figures["lpd"] + joint_gain(state, prediction._batch._replace(y=targets)),
        **psis_loo(state)._asdict(),
        **{name: getattr(diagnosis, name) for name in ("r_hat", "r_hat_worst", "ess", "ess_worst")},
        "seconds": posterior.seconds,
        "gradient": posterior.gradient_path,
        "scales": state.approximation.scales,
        "kl_weight": state.approximation.kl_weight,
        "temperature": state.approximation.temperature,
        "draws": state.draws,
    }
    if posterior.log_evidence is not None:
        error = math.nan if posterior.log_evidence_se is None else posterior.log_evidence_se
        figures |= {"log_evidence": posterior.log_evidence, "log_evidence_se": error}
    return Entry(label, posterior.method, posterior, log_probs=log_probs, figures=figures)


def score_baseline(
    label: str, baseline: Baseline, problem: Problem, seed: int, test: Examples
) -> Entry:
    started = time.perf_counter()
    fitted = baseline.fit(problem, seed)
    seconds = time.perf_counter() - started
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        x = torch.from_numpy(problem.encoding.inputs.encode(test.inputs))
    batch = Batch(x, **problem.encoding.per_row(test.extras))
    prediction = prediction_of(fitted, batch, with_probabilities(problem.encoding.targets))
    log_probs, figures = _held_out(prediction, test.targets)
    figures |= {"joint_lpd": figures["lpd"], "seconds": seconds}
    return Entry(label, baseline, log_probs=log_probs, figures=figures)


def _held_out(
    prediction: Prediction, y: pd.DataFrame, findings: Sequence[str] = ()
) -> tuple[Floats, dict[str, Any]]:
    log_probs, mixture = prediction.log_prob(y), prediction._mixture
    weight = None if prediction._batch.weight is None else prediction._batch.weight.numpy()
    if np.isnan(log_probs).any():
        raise RuntimeError("The predictions are not numbers. " + " ".join(findings))
    return log_probs, {
        "lpd": float(np.average(log_probs, weights=weight)),
        "lpd_se": scores.standard_error(log_probs, weight),
        "measure": mixture.likelihood.measure(mixture.components(prediction._batch.take(slice(1)))),
        **scores.held_out_scores(prediction, y),
    }


def _predict(state: FitState, test: Examples) -> Prediction:
    """A split leaves some rare categories to the test rows, through no fault of the data."""
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        given: Any = {name: values for name, values in test.extras.items() if name != "groups"}
        return state.predict(test.inputs, **given)


def add_distances(entries: Iterable[Entry], reference: Entry, test: Examples) -> None:
    """Add each entry's distance from the `reference` on the `test` rows to its figures.

    The reference's own row gets the distance between two halves of its chains.
    """
    reference.is_reference = True
    if reference.posterior is None:
        return
    test = test.take(slice(None, None, -(-len(test.inputs) // _MOST_DISTANCE_ROWS)))
    state = reference.posterior._state
    far = far_rows(state)

    def distances(ours: FitState, theirs: FitState) -> dict[str, float]:
        away = scores.spreads(ours.predict_encoded(far), theirs.predict_encoded(far), "spread_far")
        return scores.distances(_predict(ours, test), _predict(theirs, test)) | away

    for entry in entries:
        if entry.posterior is not None and entry is not reference:
            entry.figures |= distances(entry.posterior._state, state)
    if state.draws > 1:
        halves = state.positions[None].tensor_split(2, dim=1)
        reference.figures |= distances(*(replace(state, approximation=Draws(h)) for h in halves))
