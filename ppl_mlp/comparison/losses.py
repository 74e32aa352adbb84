"""Each test row's part in a score, so that two predictions can be compared row by row."""

import numpy as np
import pandas as pd

from ppl_mlp.comparison.figures import suffix
from ppl_mlp.prediction import (
    ClassPrediction,
    MultiLabelPrediction,
    Prediction,
    RegressionPrediction,
    scores,
)
from ppl_mlp.rows.frames import Floats

_SAMPLES = 1000
"""A row's CRPS uses as many samples as the table's does."""


def row_losses(prediction: Prediction, y: pd.DataFrame) -> dict[str, Floats]:
    """Map each score's name to its loss in each row. A row that lacks the target loses nothing."""
    found = {}
    for task, own, targets in scores.known_rows(prediction, y.reset_index(drop=True)):
        for name, values in _of_a_task(own, targets).items():
            by_row = found[name + suffix(task)] = np.zeros(len(y))
            by_row[targets.index] = values.reshape(len(targets), -1).mean(1)
    return found


def _of_a_task(prediction: Prediction, y: pd.DataFrame) -> dict[str, Floats]:
    censored = prediction._batch.censored
    match prediction:
        case ClassPrediction() | MultiLabelPrediction():
            probs, truth = scores.choices(prediction, y)
            mistakes = probs.argmax(1) != truth.argmax(1)
            return {"accuracy": mistakes, "Brier score": np.square(probs - truth).sum(1)}
        case RegressionPrediction() if censored is None or not censored.any():
            truth = y.to_numpy(float).reshape(prediction.mean.shape)
            samples = prediction.sample(_SAMPLES)
            crps = [scores.crps(samples[:, i, None], truth[i, None]) for i in range(len(y))]
            return {"RMSE": np.square(prediction.mean - truth), "CRPS": np.array(crps)}
    return {}
