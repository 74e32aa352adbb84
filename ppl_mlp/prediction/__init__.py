"""Posterior predictive distributions, in the user's units and labels."""

from ppl_mlp.prediction.base import Prediction
from ppl_mlp.prediction.classification import (
    ClassPrediction,
    MarginPrediction,
    MultiLabelPrediction,
)
from ppl_mlp.prediction.regression import RegressionPrediction
from ppl_mlp.prediction.tasks import TaskPrediction, prediction_of

__all__ = [
    "ClassPrediction",
    "MarginPrediction",
    "MultiLabelPrediction",
    "Prediction",
    "RegressionPrediction",
    "TaskPrediction",
    "prediction_of",
]
