"""Scores of a prediction on held-out rows, and distances between two predictions."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.stats

from ppl_mlp.data.encoding import Floats
from ppl_mlp.prediction import ClassPrediction, RegressionPrediction

LEVEL = 0.9
"""Of the intervals whose coverage is reported."""

_SAMPLES = 1000
_BINS = 10


def standard_error(values: Floats) -> float:
    return float(values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else np.nan


def regression_scores(prediction: RegressionPrediction, y: pd.DataFrame) -> dict[str, float]:
    """RMSE, CRPS and coverage, each over all rows and outputs.

    ``overconfidence_p`` is the chance of so low a coverage if the intervals were right.
    """
    mean = prediction.mean
    truth = y.to_numpy(float).reshape(mean.shape)
    low, high = prediction.interval(LEVEL)
    coverage = float(((low <= truth) & (truth <= high)).mean())
    return {
        "rmse": float(np.sqrt(np.mean((mean - truth) ** 2))),
        "crps": crps(prediction.sample(_SAMPLES), truth),
        "coverage": coverage,
        "overconfidence_p": float(scipy.stats.binom.cdf(round(coverage * len(y)), len(y), LEVEL)),
    }


def crps(samples: Floats, truth: Floats) -> float:
    """``E|X - y| - E|X - X'| / 2``, estimated without bias from samples on the first axis."""
    n = len(samples)
    pairs = np.tensordot(2 * np.arange(n) - n + 1, np.sort(samples, axis=0), axes=1) / (n * (n - 1))
    return float(np.mean(np.abs(samples - truth).mean(0) - pairs))


def class_scores(prediction: ClassPrediction, y: pd.DataFrame) -> dict[str, float]:
    """Accuracy, the Brier score summed over classes, and the top label's calibration error.

    ``overconfidence_p`` is the chance of so many mistakes if the probabilities were right.
    """
    probs = prediction.probs
    truth = y.to_numpy(object) == prediction.classes.astype(object)
    confidence, right = probs.max(1), truth[np.arange(len(y)), probs.argmax(1)]
    bins = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
    return {
        "accuracy": float(right.mean()),
        "brier": float(((probs - truth) ** 2).sum(1).mean()),
        "ece": float(np.abs(np.bincount(bins, confidence - right)).sum() / len(y)),
        "overconfidence_p": float(
            scipy.stats.poisson.sf((~right).sum() - 1, (1 - confidence).sum() + 1e-12)
        ),
    }


def distances(prediction: Any, reference: Any) -> dict[str, float]:
    """Of two predictions of the same rows, averaged over those.

    ``distance`` is the 1-Wasserstein distance, in the target's units, or the total variation.
    ``spread`` is the median ratio of epistemic sds.
    """
    if isinstance(prediction, ClassPrediction):
        ours, theirs = (np.sqrt(p.function_draws.var(0).sum(-1)) for p in (prediction, reference))
        found = {
            "distance": float(0.5 * np.abs(prediction.probs - reference.probs).sum(1).mean()),
            "agreement": float((prediction.labels == reference.labels).mean()),
        }
    else:
        ours, theirs = prediction.epistemic_std, reference.epistemic_std
        a, b = (
            np.sort(p.sample(_SAMPLES, seed), axis=0)
            for seed, p in enumerate((prediction, reference))
        )
        found = {"distance": float(np.abs(a - b).mean())}
    return found | {"spread": float(np.median(ours / np.maximum(theirs, 1e-300)))}
