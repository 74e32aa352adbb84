"""Leave-one-out cross-validation by Pareto-smoothed importance sampling, where it is valid."""

import math
from typing import NamedTuple

import numpy as np
import scipy.special
import torch

from ppl_mlp._internal.batching import chunks
from ppl_mlp.density import Target
from ppl_mlp.diagnostics import arviz_compat
from ppl_mlp.inference.results import Approximation
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows.frames import Floats

MOST_HIGH = 0.1
"""With a larger share of rows above `highest_k`, the estimate says little. It is a heuristic."""

MOST_ROWS = 2000
"""The estimate averages at most this many rows: a heuristic that trades precision for time."""
_MOST_ROWS_TO_CORRECT = 50_000
"""This is a heuristic cap on time, since ``log p - log q`` reads every row under every draw."""
_FEWEST_DRAWS = 100
"""Fewer draws leave too short a tail to fit. This heuristic floor leaves a tail of 20 draws."""


class Loo(NamedTuple):
    loo: float = np.nan
    """The mean log predictive density of a left-out training row, in the user's units."""
    pareto_k: float = np.nan
    """The largest Pareto k over the rows."""
    high_k: float = np.nan
    """The share of rows whose k is above `highest_k`."""


class Pointwise(NamedTuple):
    by_row: Floats
    """The log predictive density of each row, had it been left out."""
    k: Floats
    approximation: Approximation

    def summary(self, weight: Floats | None = None) -> Loo:
        high = float((self.k > highest_k(math.prod(self.approximation.shape))).mean())
        is_usable = self.approximation.kind == "chains" or high <= MOST_HIGH
        loo = float(np.average(self.by_row, weights=weight)) if is_usable else np.nan
        return Loo(loo, float(self.k.max()), high)


def applies(approximation: Approximation) -> bool:
    return not approximation.is_tempered and math.prod(approximation.shape) >= _FEWEST_DRAWS


def highest_k(draws: int) -> float:
    """Return the Pareto k above which PSIS is unreliable (Vehtari et al. 2024), as ArviZ does."""
    return min(1 - 1 / math.log10(draws), 0.7)


def psis_loo(state: FitState) -> Loo:
    """Estimate PSIS-LOO (Vehtari, Gelman and Gabry 2017), or NaN where it does not apply.

    A too narrow approximation gets a flattering estimate with a clean k, so its weights carry
    ``log p - log q`` (Magnusson et al. 2019), and its estimate is withheld if they fail.
    """
    approximation = state.approximation
    chains, log_q = approximation.kind == "chains", approximation.log_q()
    unweighted = state.data._replace(weight=None)
    scales = state.program.weighted(approximation.typical()[0], unweighted).weight
    if (
        not applies(approximation)
        or state.program.needs_all_rows
        or (scales is not None and not ((scales == 0) | (scales == 1)).all())
        or state.encoding.targets.is_pseudo
        or (not chains and (log_q is None or state.data.rows > _MOST_ROWS_TO_CORRECT))
    ):
        return Loo()
    batch = state.unmasked(MOST_ROWS)
    pointwise = state.log_likelihoods(batch._replace(weight=None), linearize=False).T.numpy()
    # A weight counts copies of a row, and one copy is left out.
    weight = np.ones(batch.rows) if batch.weight is None else batch.weight.numpy()
    log_ratios = -pointwise * weight.clip(max=state.encoding.rows.one_observation)[:, None]
    if log_q is not None and not chains:
        log_ratios = log_ratios + (_log_joint(state) - log_q.flatten()).numpy()
    found = smoothed(pointwise, log_ratios, approximation)
    return Loo() if found is None else found.summary(weight)


def smoothed(
    pointwise: Floats, log_ratios: Floats, approximation: Approximation
) -> Pointwise | None:
    """Reweight the ``(rows, draws)`` log likelihoods, unless a ratio is not finite."""
    if not np.isfinite(log_ratios).all():
        return None
    # A row that every draw predicts alike needs no smoothing, and has no tail to fit.
    tail_range = np.ptp(np.sort(log_ratios, axis=1)[:, -_FEWEST_DRAWS // 5 :], axis=1)
    log_weights, k = scipy.special.log_softmax(log_ratios, axis=1), np.zeros(len(log_ratios))
    if (varied := tail_range > 1e-9).any():
        r_eff = 1.0
        if approximation.kind == "chains":
            r_eff = arviz_compat.relative_efficiency(pointwise.reshape(-1, *approximation.shape))
        found = arviz_compat.smoothed_log_weights(log_ratios[varied], r_eff)
        log_weights[varied], k[varied] = found
    # Ratios that span hundreds of nats underflow in the fit of the tail, which then looks light.
    k[np.isnan(k) | ~(tail_range < 100) | np.isnan(log_weights).any(1)] = np.inf
    return Pointwise(scipy.special.logsumexp(log_weights + pointwise, axis=1), k, approximation)


def _log_joint(state: FitState) -> torch.Tensor:
    """Return each draw's log joint density, up to a constant, as ``(draws,)``."""
    total = Target(state.program, state.data).log_prior(state.positions)
    for part in chunks(state.data.rows, state.draws):
        total = total + state.log_likelihoods(state.weighted.take(part), linearize=False).sum(1)
    return total.detach()
