"""Scores of a prediction on held-out rows, and distances between two predictions."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.stats

from ppl_mlp.data.checks import Floats, select
from ppl_mlp.prediction import (
    ClassPrediction,
    MarginPrediction,
    MultiLabelPrediction,
    RegressionPrediction,
    TaskPrediction,
)

LEVEL = 0.9
"""Coverage is reported for central intervals of this probability."""

_SAMPLES = 1000
"""CRPS and distances use this many samples a row: a heuristic that trades noise for time."""
_BINS = 10
"""The calibration error uses this many equal bins: a heuristic that trades bias for noise."""


def standard_error(values: Floats, weight: Any = None) -> float:
    """Return the standard error of a mean, or of a weighted mean, over independent `values`."""
    if weight is not None:
        values = (values - np.average(values, weights=weight)) * weight / weight.mean()
    return float(values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else np.nan


def held_out_scores(prediction: Any, y: pd.DataFrame) -> dict[str, float]:
    """Compute the scores that suit the prediction. A task's are named like ``rmse[COLUMN]``."""
    weight = None if prediction._batch.weight is None else prediction._batch.weight.numpy()
    match prediction:
        case TaskPrediction():
            y = select(y, list(prediction), "y")
            found: dict[str, float] = {}
            for i, column in enumerate(prediction):
                if (present := y.iloc[:, i].notna().to_numpy()).any():
                    task = prediction[column]._of_rows(present)
                    found |= _of_task(column, held_out_scores(task, y.iloc[present, [i]]))
            return found
        case MarginPrediction():
            return {"accuracy": _mean(prediction.labels == y.iloc[:, 0].to_numpy(), weight)}
        case ClassPrediction():
            return class_scores(prediction.probs, prediction._targets.shares(y), weight)
        case MultiLabelPrediction():
            each = None if weight is None else weight.repeat(len(prediction.classes))
            return class_scores(
                _pairs(prediction.probs), _pairs(prediction._targets.encode(y)), each
            )
    y, censored = select(y, prediction._targets.columns, "y"), prediction._batch.censored
    if censored is not None and censored.any():
        return {}  # Errors are unknown in censored rows, and the other rows are no fair sample.
    return regression_scores(prediction, y, weight)


def _mean(values: Any, weight: Any) -> float:
    """Average `values` over everything, with a `weight` for each row."""
    return float(np.mean(np.average(values, axis=0, weights=weight)))


def _effective_rows(rows: int, weight: Any) -> int:
    """Return Kish's effective sample size."""
    return rows if weight is None else round(weight.sum() ** 2 / np.square(weight).sum())


def _of_task(column: Any, figures: dict[str, float]) -> dict[str, float]:
    return {f"{name}[{column}]": value for name, value in figures.items()}


def _pairs(probs: Floats) -> Floats:
    """Treat each label of each row as a choice between two classes: ``(rows * labels, 2)``."""
    return np.stack([1 - probs.ravel(), probs.ravel()], axis=1)


def regression_scores(
    prediction: RegressionPrediction, y: pd.DataFrame, weight: Any = None
) -> dict[str, float]:
    """Compute the RMSE, CRPS and coverage, each over all rows and outputs.

    ``overconfidence_p`` is the chance of so low a coverage if the intervals were right.
    """
    mean = prediction.mean
    truth = y.to_numpy(float).reshape(mean.shape)
    low, high = prediction.interval(LEVEL)
    coverage, rows = (
        _mean((low <= truth) & (truth <= high), weight),
        _effective_rows(len(y), weight),
    )
    return {
        "rmse": _mean((mean - truth) ** 2, weight) ** 0.5,
        "crps": crps(prediction.sample(_SAMPLES), truth, weight),
        "coverage": coverage,
        "overconfidence_p": float(scipy.stats.binom.cdf(round(coverage * rows), rows, LEVEL)),
    }


def crps(samples: Floats, truth: Floats, weight: Any = None) -> float:
    """Estimate ``E|X - y| - E|X - X'| / 2`` without bias, from samples on the first axis."""
    n = len(samples)
    pairs = np.tensordot(2 * np.arange(n) - n + 1, np.sort(samples, axis=0), axes=1) / (n * (n - 1))
    return _mean(np.abs(samples - truth).mean(0) - pairs, weight)


def class_scores(probs: Floats, truth: Floats, weight: Any = None) -> dict[str, float]:
    """Compute accuracy, the Brier score summed over classes, and the top label's ECE.

    ``overconfidence_p`` is the chance of so many mistakes if the probabilities were right.
    """
    confidence, right = probs.max(1), truth[np.arange(len(truth)), probs.argmax(1)]
    bins = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
    shares = np.full(len(truth), 1 / len(truth)) if weight is None else weight / weight.sum()
    mistakes, allowed = (
        _effective_rows(len(truth), weight) * shares @ (1 - v) for v in (right, confidence)
    )
    return {
        "accuracy": _mean(probs.argmax(1) == truth.argmax(1), weight),
        "brier": _mean(((probs - truth) ** 2).sum(1), weight),
        "ece": float(np.abs(np.bincount(bins, shares * (confidence - right))).sum()),
        "overconfidence_p": float(scipy.stats.poisson.sf(round(mistakes, 6) - 1, allowed + 1e-12)),
    }


def distances(prediction: Any, reference: Any) -> dict[str, float]:
    """Measure how two predictions of the same rows differ, on average over the rows.

    ``distance`` is the 1-Wasserstein distance, in the target's units, or the total variation.
    ``spread`` is the median ratio of epistemic sds.
    """
    if isinstance(prediction, TaskPrediction):
        each = (_of_task(c, distances(prediction[c], reference[c])) for c in prediction)
        return {name: value for figures in each for name, value in figures.items()}
    if not isinstance(prediction, RegressionPrediction):
        found = {"agreement": float((prediction.labels == reference.labels).mean())}
        if not isinstance(prediction, MarginPrediction):
            gaps = np.abs(prediction.probs - reference.probs)
            exclusive = isinstance(prediction, ClassPrediction)
            found["distance"] = float(0.5 * gaps.sum(1).mean() if exclusive else gaps.mean())
    else:
        a, b = (
            np.sort(p.sample(_SAMPLES, seed), axis=0)
            for seed, p in enumerate((prediction, reference))
        )
        found = {"distance": float(np.abs(a - b).mean())}
    return found | spreads(prediction, reference, "spread")


def spreads(prediction: Any, reference: Any, name: str) -> dict[str, float]:
    """Return the median ratio of two predictions' epistemic sds, as `name`, for each task."""
    if isinstance(prediction, TaskPrediction):
        each = (_of_task(c, spreads(prediction[c], reference[c], name)) for c in prediction)
        return {key: value for figures in each for key, value in figures.items()}
    if isinstance(prediction, RegressionPrediction):
        ours, theirs = prediction.epistemic_std, reference.epistemic_std
    else:
        ours, theirs = (np.sqrt(p.function_draws.var(0).sum(-1)) for p in (prediction, reference))
    return {name: float(np.median(ours / np.maximum(theirs, 1e-300)))}
