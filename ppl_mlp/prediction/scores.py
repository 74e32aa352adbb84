"""Scores of a prediction on held-out rows, and distances between two predictions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import scipy  # It imports each subpackage when that is first used.
from numpy.typing import ArrayLike

from ppl_mlp._internal.batching import chunks, spaced
from ppl_mlp.prediction import (
    ClassPrediction,
    MarginPrediction,
    MultiLabelPrediction,
    Prediction,
    RegressionPrediction,
    TaskPrediction,
)
from ppl_mlp.rows.frames import Floats, select

Task = str | None
"""A task is named by its column. None stands for all the targets, under one likelihood."""

LEVEL = 0.9
"""Coverage is reported for central intervals of this probability."""

_SAMPLES = 1000
"""CRPS and distances use this many samples a row: a heuristic that trades noise for time."""
_BINS = 10
"""The calibration error uses this many equal bins: a heuristic that trades bias for noise."""
_MOST_RANKED = 5000
"""Concordance compares every pair of rows, so it uses at most this many."""


def standard_error(values: Floats, weight: Floats | None = None) -> float:
    """Return the standard error of a mean, or of a weighted mean, over independent `values`."""
    if weight is not None:
        values = (values - np.average(values, weights=weight)) * weight / weight.mean()
    return float(values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else np.nan


def tasks_of(prediction: Prediction) -> dict[Task, Prediction]:
    if isinstance(prediction, TaskPrediction):
        return {str(column): prediction[column] for column in prediction}
    return {None: prediction}


def known_rows(
    prediction: Prediction, y: pd.DataFrame
) -> Iterator[tuple[Task, Prediction, pd.DataFrame]]:
    """Yield each task, with its prediction and its targets at the rows where `y` has them."""
    y = select(y, prediction._targets.columns, "y")
    if not isinstance(prediction, TaskPrediction):
        yield None, prediction, y
        return
    for i, (task, own) in enumerate(tasks_of(prediction).items()):
        if (present := y.iloc[:, i].notna().to_numpy()).any():
            yield task, own._of_rows(present), y.iloc[present, [i]]


def held_out_scores(prediction: Prediction, y: pd.DataFrame) -> dict[str, float]:
    """Compute the scores that suit one task's prediction."""
    batch = prediction._batch
    weight = None if batch.weight is None else batch.weight.numpy()
    match prediction:
        case MarginPrediction():
            return {"accuracy": _mean(prediction.labels == y.iloc[:, 0].to_numpy(), weight)}
        case ClassPrediction():
            probs, truth = choices(prediction, y)
            return class_scores(probs, truth, weight) | ranking_scores(probs, truth, weight)
        case MultiLabelPrediction():
            each = None if weight is None else weight.repeat(len(prediction.classes))
            return class_scores(*choices(prediction, y), each)
        case RegressionPrediction() if batch.censored is None or not batch.censored.any():
            return regression_scores(prediction, y, weight)
    return {}  # Errors are unknown in censored rows, and the other rows are no fair sample.


def _mean(values: ArrayLike, weight: Floats | None) -> float:
    """Average `values` over everything, with a `weight` for each row."""
    return float(np.mean(np.average(np.asarray(values), axis=0, weights=weight)))


def _effective_rows(rows: int, weight: Floats | None) -> int:
    """Return Kish's effective sample size."""
    return rows if weight is None else round(weight.sum() ** 2 / np.square(weight).sum())


def concordance(prediction: Prediction, y: pd.DataFrame) -> float | None:
    """Return Harrell's C: of the pairs whose order is known, the share that is predicted right.

    Rows are ranked by their median, which depends less on the unobserved tail than a mean does. A
    tie counts as half, and a pair by the product of its weights. Without censoring it is None.
    """
    if prediction._batch.censored is None or not isinstance(prediction, RegressionPrediction):
        return None
    rows = spaced(len(y), _MOST_RANKED).numpy()
    some, time = prediction._of_rows(rows), y.to_numpy(float)[rows, 0]
    side, median = np.asarray(some._batch.censored), some.quantile(0.5)
    weight = np.ones(len(rows)) if some._batch.weight is None else some._batch.weight.numpy()
    right = total = 0.0
    for part in chunks(len(rows), len(rows)):
        is_earlier = (time[part, None] < time) | ((time[part, None] == time) & (side > 0))
        pairs = (is_earlier & (side[part, None] <= 0) & (side >= 0)) * weight[part, None] * weight
        right += (pairs * (1 + np.sign(median - median[part, None])) / 2).sum()
        total += pairs.sum()
    return float(right / total) if total else np.nan


def choices(
    prediction: ClassPrediction | MultiLabelPrediction, y: pd.DataFrame
) -> tuple[Floats, Floats]:
    """Return the predicted and the true share of each class, as ``(choices, classes)``.

    Where labels may occur together, each label of each row is a choice between two classes.
    """
    if isinstance(prediction, ClassPrediction):
        return prediction.probs, prediction._targets.shares(y)
    probs, truth = prediction.probs.ravel(), prediction._targets.encode(y).ravel()
    return np.column_stack([1 - probs, probs]), np.column_stack([1 - truth, truth])


def regression_scores(
    prediction: RegressionPrediction, y: pd.DataFrame, weight: Floats | None = None
) -> dict[str, float]:
    """Compute the RMSE, CRPS and coverage, each over all rows and outputs.

    ``overconfidence_p`` is the chance of so low a coverage if the intervals were right.
    """
    mean = prediction.mean
    truth = y.to_numpy(float).reshape(mean.shape)
    low, high = prediction.interval(LEVEL)
    coverage = _mean((low <= truth) & (truth <= high), weight)
    rows = _effective_rows(len(y), weight)
    return {
        "rmse": _mean((mean - truth) ** 2, weight) ** 0.5,
        "crps": crps(prediction.sample(_SAMPLES), truth, weight),
        "coverage": coverage,
        "overconfidence_p": float(scipy.stats.binom.cdf(round(coverage * rows), rows, LEVEL)),
    }


def crps(samples: Floats, truth: Floats, weight: Floats | None = None) -> float:
    """Estimate ``E|X - y| - E|X - X'| / 2`` without bias, from samples on the first axis."""
    n = len(samples)
    pairs = np.tensordot(2 * np.arange(n) - n + 1, np.sort(samples, axis=0), axes=1) / (n * (n - 1))
    return _mean(np.abs(samples - truth).mean(0) - pairs, weight)


def class_scores(probs: Floats, truth: Floats, weight: Floats | None = None) -> dict[str, float]:
    """Compute accuracy, the Brier score summed over classes, and the top label's ECE.

    ``overconfidence_p`` is the chance of so many mistakes if the probabilities were right.
    """
    confidence, right = probs.max(1), truth[np.arange(len(truth)), probs.argmax(1)]
    bins = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
    shares = np.full(len(truth), 1 / len(truth)) if weight is None else weight / weight.sum()
    counts = _effective_rows(len(truth), weight) * shares
    mistakes, allowed = counts @ (1 - right), counts @ (1 - confidence)
    return {
        "accuracy": _mean(probs.argmax(1) == truth.argmax(1), weight),
        "brier": _mean(((probs - truth) ** 2).sum(1), weight),
        "ece": float(np.abs(np.bincount(bins, shares * (confidence - right))).sum()),
        "overconfidence_p": float(scipy.stats.poisson.sf(round(mistakes, 6) - 1, allowed + 1e-12)),
    }


def ranking_scores(probs: Floats, truth: Floats, weight: Floats | None = None) -> dict[str, float]:
    """Score how well the second of two classes is ranked first. Rows of one class give NaN."""
    from sklearn import metrics  # It takes most of a second to import.

    if probs.shape[1] != 2:
        return {}
    scores = {"auc": metrics.roc_auc_score, "average_precision": metrics.average_precision_score}
    # A row counts for each class by its share, which serves soft labels too.
    shares = truth if weight is None else truth * weight[:, None]
    rows, classes = shares.nonzero()
    if not shares.any(0).all():
        return dict.fromkeys(scores, np.nan)
    given, weights = (classes, probs[rows, 1]), shares[rows, classes]
    return {name: float(score(*given, sample_weight=weights)) for name, score in scores.items()}


def distances(prediction: Any, reference: Any) -> dict[str, float]:
    """Measure how two predictions of one task differ, on average over the rows.

    ``distance`` is the 1-Wasserstein distance, in the target's units, or the total variation.
    """
    found: dict[str, float] = {}
    if isinstance(prediction, RegressionPrediction):
        ours, theirs = prediction.sample(_SAMPLES, 0), reference.sample(_SAMPLES, 1)
        return {"distance": float(np.abs(np.sort(ours, 0) - np.sort(theirs, 0)).mean())}
    if not isinstance(prediction, MarginPrediction):
        gaps = np.abs(prediction.probs - reference.probs)
        exclusive = isinstance(prediction, ClassPrediction)
        found["distance"] = float(0.5 * gaps.sum(1).mean() if exclusive else gaps.mean())
    return found | {"agreement": float((prediction.labels == reference.labels).mean())}
