"""One fit's row in a comparison."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from ppl_mlp._internal.warning import silenced
from ppl_mlp.adapters.base import Problem
from ppl_mlp.comparison.baselines import Baseline
from ppl_mlp.comparison.figures import Figures, Scores
from ppl_mlp.comparison.losses import row_losses
from ppl_mlp.diagnostics import joint_loo
from ppl_mlp.diagnostics.equivalence import Discrepancy
from ppl_mlp.diagnostics.loo import psis_loo
from ppl_mlp.findings import Finding
from ppl_mlp.inference.method import Method
from ppl_mlp.posterior import Posterior
from ppl_mlp.prediction import Prediction, prediction_of, scores
from ppl_mlp.prediction.neighbours import joint_gain
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats

Region = tuple[scores.Task, str]
"""A task, and the rows or the site at which fits are compared, in words."""


@dataclass(eq=False)
class Entry:
    label: str
    method: Method | Baseline
    posterior: Posterior | None = None
    """A baseline, or a method that failed, has none."""
    error: str | None = None
    log_probs: Floats = field(default_factory=lambda: np.empty(0))
    """The log predictive density of each test row."""
    losses: dict[str, Floats] = field(default_factory=dict)
    """If there are baselines, each test row's part in the other scores, by name."""
    figures: Figures = field(default_factory=Figures)
    model: str = ""
    """The label of its model, if there are several."""
    is_reference: bool = False
    reference: "Entry | None" = None
    """The entry that `discrepancies` and `figures.distances` were measured from."""
    measured: list["Entry"] = field(default_factory=list)
    """For a reference, the entries that were measured from it."""
    discrepancies: dict[Region, Discrepancy] = field(default_factory=dict)
    file: Path | None = None
    reused: bool = False

    @property
    def faults(self) -> list[Finding]:
        """Return what the fit's own diagnosis holds against its method."""
        found = self.posterior.diagnose().faults if self.posterior else []
        return [each for each in found if each.scope == "method"]

    @property
    def tempering(self) -> str | None:
        return self.posterior._state.approximation.tempering if self.posterior else None


def score(label: str, posterior: Posterior, test: Rows) -> Entry:
    """Score a fit on the `test` rows or, for one with `data`, by leaving out each observation."""
    state = posterior._state
    if state.program.predicts:
        prediction = predicted(state, test)
        log_probs, figures = _held_out(prediction, test.y, posterior.diagnose().findings)
        targets = torch.from_numpy(state.encoding.targets.encode(test.y))
        figures.joint_lpd += joint_gain(state, prediction._batch._replace(y=targets))
        figures.loo, figures.pareto_k, figures.high_k = psis_loo(state)
    else:
        log_probs, figures = np.empty(0), Figures(loo=math.nan)
        if (found := joint_loo.psis_loo(state)) is not None:
            figures.loo, figures.pareto_k, figures.high_k = found.summary()
            log_probs = log_probs if math.isnan(figures.loo) else found.by_row
    _add_own_figures(figures, posterior)
    return Entry(label, posterior.method, posterior, log_probs=log_probs, figures=figures)


def _add_own_figures(figures: Figures, posterior: Posterior) -> None:
    """Add what the fit says of itself."""
    state, diagnosis = posterior._state, posterior.diagnose()
    figures.r_hat, figures.r_hat_worst = _or_nan(diagnosis.r_hat), _or_nan(diagnosis.r_hat_worst)
    figures.ess, figures.ess_worst = _or_nan(diagnosis.ess), _or_nan(diagnosis.ess_worst)
    figures.seconds, figures.gradient = posterior.seconds, posterior.gradient_path
    figures.scales, figures.draws = state.approximation.scales, state.draws
    figures.gradients = posterior._passes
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
            entry.losses = row_losses(predicted(entry.posterior._of_table, test), test.y)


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


def predicted(state: FitState, test: Rows) -> Prediction:
    """Predict without warnings: a split may leave a rare category to the test rows alone."""
    with silenced():
        return state.predict_rows(test)


def thinned(rows: Rows, most: int) -> Rows:
    return rows.take(slice(None, None, math.ceil(rows.rows / most)))
