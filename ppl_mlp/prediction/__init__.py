"""Posterior predictive distributions, in the user's units and labels."""

from ppl_mlp.prediction.base import Prediction
from ppl_mlp.prediction.classification import ClassPrediction
from ppl_mlp.prediction.regression import RegressionPrediction

__all__ = ["ClassPrediction", "Prediction", "RegressionPrediction"]
