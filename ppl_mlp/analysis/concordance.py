"""How well a prediction ranks censored rows."""

import math

import numpy as np
import pandas as pd

from ppl_mlp._internal.batching import chunks
from ppl_mlp.analysis.quantities import spaced
from ppl_mlp.prediction import Prediction, RegressionPrediction

_MOST_ROWS = 5000
"""Every pair of rows is compared, so of more rows this many are used."""


def concordance(prediction: Prediction, y: pd.DataFrame) -> float | None:
    """Return Harrell's C: of the pairs whose order is known, the share that is predicted right.

    Rows are ranked by their median, which depends less on the unobserved tail than a mean does. A
    tie counts as half, and a pair by the product of its weights. Without censoring it is None.
    """
    if prediction._batch.censored is None or not isinstance(prediction, RegressionPrediction):
        return None
    rows = spaced(len(y), _MOST_ROWS).numpy()
    some, time = prediction._of_rows(rows), y.to_numpy(float)[rows, 0]
    side, median = np.asarray(some._batch.censored), some.quantile(0.5)
    weight = np.ones(len(rows)) if some._batch.weight is None else some._batch.weight.numpy()
    right = total = 0.0
    for part in chunks(len(rows), len(rows)):
        is_earlier = (time[part, None] < time) | ((time[part, None] == time) & (side > 0))
        pairs = (is_earlier & (side[part, None] <= 0) & (side >= 0)) * weight[part, None] * weight
        right += (pairs * (1 + np.sign(median - median[part, None])) / 2).sum()
        total += pairs.sum()
    return float(right / total) if total else math.nan
