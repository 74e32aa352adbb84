"""Quantiles of a mixture of Poisson or negative binomial counts, perhaps under a hurdle.

This is only a fast path: `ObservationModel.cdf` and `quantile` define the results, and each fit
compares the two. It adds up the probabilities from 0, so one pass serves every level.
"""

import math
from typing import Any

import numpy as np
import torch

from ppl_mlp import likelihoods
from ppl_mlp.backends.native.arrays import Doubles
from ppl_mlp.backends.native.jit import entry, vectorised

FAMILIES = likelihoods.Poisson, likelihoods.NegativeBinomial

SMALLEST_TAIL = 1e-7
"""Farther out, a sum of many probabilities has too few digits."""
_LARGEST_COUNT = 20_000
"""Beyond this, a search with SciPy's distribution function takes less time."""
_LEAST_LOG_MASS, _NEGLIGIBLE = -600.0, 1e-290
"""A smaller probability of 0 could underflow, and a smaller term would slow the arithmetic."""


@vectorised
def _advance(masses: Doubles, probs: Doubles, excess: Doubles, count: int) -> float:
    """Turn each draw's probability of ``count - 1`` into that of `count`, and return their sum."""
    inverse, total = 1 / count, 0.0
    for i in range(len(masses)):
        mass = masses[i] * (probs[i] + excess[i] * inverse)
        masses[i] = mass if mass > _NEGLIGIBLE else 0.0
        total += mass
    return total


@entry
def _solve(
    zeros: Doubles, masses: Doubles, probs: Doubles, excess: Doubles, goals: Doubles, found: Doubles
) -> None:
    """Find the least count at which each row's sum over the draws reaches each rising goal."""
    for row in range(len(zeros)):
        count, below = 0, zeros[row]
        for i in range(len(goals)):
            while below < goals[i] and count < _LARGEST_COUNT:
                count += 1
                below += _advance(masses[row], probs[row], excess[row], count)
            if not below >= goals[i]:
                return
            found[i, row] = count


def quantiles(components: Any, levels: Any) -> Doubles:
    """Return ``(levels, rows)`` for `components` of shape ``(draws, rows)``.

    The result holds NaN if a count is too large.
    """
    base = getattr(components, "base", components)
    if isinstance(base, torch.distributions.Poisson):
        excess = _by_row(base.rate)
        probs, log_zero = np.zeros(excess.shape), -excess
    else:
        count, odds = _by_row(base.total_count), np.exp(_by_row(base.logits))
        probs, log_zero = odds / (1 + odds), -count * np.log1p(odds)
        excess = (count - 1) * probs
    zeros = masses = np.exp(log_zero)
    if base is not components:
        rest = 1 / (1 + np.exp(_by_row(components.logits)))
        zeros, masses = 1 - rest, masses * rest / -np.expm1(log_zero)
    order, found = np.argsort(levels), np.full((len(levels), len(masses)), math.nan)
    if log_zero.min() > _LEAST_LOG_MASS:
        goals = masses.shape[1] * np.asarray(levels)[order]
        _solve(zeros.sum(1), masses, probs, excess, goals, found)
    return found[order.argsort()]


def _by_row(values: torch.Tensor) -> Doubles:
    return np.ascontiguousarray(values.numpy().T)
