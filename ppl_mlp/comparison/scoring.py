"""One fit's row in a comparison."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from ppl_mlp._internal.warning import silenced
from ppl_mlp.adapters.base import Problem
from ppl_mlp.comparison.baselines import Baseline
from ppl_mlp.comparison.figures import Distances, Figures, Scores
from ppl_mlp.comparison.losses import row_losses
from ppl_mlp.diagnostics.loo import psis_loo
from ppl_mlp.findings import Verdict
from ppl_mlp.inference.method import Method
from ppl_mlp.inference.results import Draws
from ppl_mlp.posterior import Posterior
from ppl_mlp.prediction import Prediction, prediction_of, scores
from ppl_mlp.prediction.neighbours import far_rows, joint_gain
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats

_MOST_DISTANCE_ROWS = 1000
"""Distances use at most this many test rows: a heuristic that trades precision for time."""


@dataclass
class Entry:
    label: str
    method: Method | Baseline
    posterior: Posterior | None = None
    """A baseline, or a method that failed, has none."""
    error: str | None = None
    log_probs: Floats = field(default_factory=lambda: np.empty(0))
    """This holds the log predictive density of each test row."""
    losses: dict[str, Floats] = field(default_factory=dict)
    """If there are baselines, this holds each test row's part in the other scores, by name."""
    figures: Figures = field(default_factory=Figures)
    is_reference: bool = False
    reference: "Entry | None" = None
    """This is the other entry that `figures.distances` were measured from."""
    file: Path | None = None
    reused: bool = False

    @property
    def diagnosed(self) -> Verdict:
        """Return the verdict of the fit's own diagnosis."""
        return "unchecked" if self.posterior is None else self.posterior.diagnose().verdict

    @property
    def is_tempered(self) -> bool:
        return self.posterior is not None and self.posterior._state.approximation.is_tempered


def score(label: str, posterior: Posterior, test: Rows) -> Entry:
    state, diagnosis = posterior._of_table, posterior.diagnose()
    prediction = _predict(state, test)
    log_probs, figures = _held_out(prediction, test.y, diagnosis.findings)
    targets = torch.from_numpy(state.encoding.targets.encode(test.y))
    figures.joint_lpd += joint_gain(state, prediction._batch._replace(y=targets))
    figures.loo, figures.pareto_k, figures.high_k = psis_loo(state)
    add_own_figures(figures, posterior)
    return Entry(label, posterior.method, posterior, log_probs=log_probs, figures=figures)


def add_own_figures(figures: Figures, posterior: Posterior) -> None:
    """Add what the fit says of itself."""
    state, diagnosis = posterior._state, posterior.diagnose()
    figures.r_hat, figures.r_hat_worst = _or_nan(diagnosis.r_hat), _or_nan(diagnosis.r_hat_worst)
    figures.ess, figures.ess_worst = _or_nan(diagnosis.ess), _or_nan(diagnosis.ess_worst)
    figures.seconds, figures.gradient = posterior.seconds, posterior.gradient_path
    figures.scales, figures.draws = state.approximation.scales, state.draws
    figures.kl_weight = state.approximation.kl_weight
    figures.temperature = state.approximation.temperature
    if posterior.log_evidence is not None:
        figures.log_evidence = posterior.log_evidence
        figures.log_evidence_se = _or_nan(posterior.log_evidence_se)


def _or_nan(value: float | None) -> float:
    """Replace None by NaN, so that the table has the column even if no row has the figure."""
    return math.nan if value is None else value


def score_baseline(
    label: str, baseline: Baseline, problem: Problem, seed: int, test: Rows
) -> Entry:
    started = time.perf_counter()
    fitted = baseline.fit(problem, seed)
    seconds = time.perf_counter() - started
    with silenced():
        batch = problem.encoding.encode(test)
    prediction = prediction_of(fitted, batch, problem.encoding.targets.with_probabilities())
    log_probs, figures = _held_out(prediction, test.y)
    figures.seconds, losses = seconds, row_losses(prediction, test.y)
    return Entry(label, baseline, log_probs=log_probs, losses=losses, figures=figures)


def add_losses(entries: Iterable[Entry], test: Rows) -> None:
    for entry in entries:
        if entry.posterior is not None:
            entry.losses = row_losses(_predict(entry.posterior._of_table, test), test.y)


def _held_out(
    prediction: Prediction, y: pd.DataFrame, findings: Sequence[str] = ()
) -> tuple[Floats, Figures]:
    """Score the test rows. The joint log density starts as that of independent rows."""
    log_probs, mixture, batch = prediction.log_prob(y), prediction._mixture, prediction._batch
    if np.isnan(log_probs).any():
        raise RuntimeError("The predictions are not numbers. " + " ".join(findings))
    weight = None if batch.weight is None else batch.weight.numpy()
    lpd = float(np.average(log_probs, weights=weight))
    figures = Figures(lpd=lpd, lpd_se=scores.standard_error(log_probs, weight), joint_lpd=lpd)
    figures.measure = mixture.likelihood.measure(mixture.components(batch.take(slice(1))))
    for task, own, targets in scores.known_rows(prediction, y):
        figures.scores[task] = Scores(**scores.held_out_scores(own, targets))
        figures.scores[task].concordance = scores.concordance(own, targets)
    return log_probs, figures


def _predict(state: FitState, test: Rows) -> Prediction:
    """Predict without warnings: a split may leave a rare category to the test rows alone."""
    with silenced():
        return state.predict_rows(test)


def thinned(rows: Rows, most: int) -> Rows:
    return rows.take(slice(None, None, math.ceil(rows.rows / most)))


def add_distances(entries: Iterable[Entry], reference: Entry, test: Rows) -> None:
    """Add each entry's distance from the `reference` on the `test` rows to its figures.

    The reference's own row gets the distance between two halves of its chains.
    """
    reference.is_reference = True
    if reference.posterior is None:
        return
    test, state = thinned(test, _MOST_DISTANCE_ROWS), reference.posterior._of_table
    far = far_rows(state)

    def distances(*pair: FitState) -> dict[scores.Task, Distances]:
        ours, theirs = (scores.tasks_of(_predict(each, test)) for each in pair)
        ours_far, theirs_far = (scores.tasks_of(each.predict_encoded(far)) for each in pair)
        return {
            task: Distances(
                **scores.distances(ours[task], theirs[task]),
                spread_far=scores.spread(ours_far[task], theirs_far[task]),
            )
            for task in ours
        }

    for entry in entries:
        if entry.posterior is not None and entry is not reference:
            entry.figures.distances = distances(entry.posterior._of_table, state)
            entry.reference = reference
    if state.draws > 1:
        halves = state.positions[None].tensor_split(2, dim=1)
        reference.figures.distances = distances(
            *(replace(state, approximation=Draws(h)) for h in halves)
        )
