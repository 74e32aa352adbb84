"""Priors for `MLP(prior=...)`, and for a likelihood's own parameters, such as `noise`."""

from ppl_mlp.likelihoods.scale_priors import HalfCauchy, HalfNormal, LogNormal
from ppl_mlp.models.priors import (
    Flat,
    Hierarchical,
    Horseshoe,
    Laplace,
    Normal,
    ScaleMixture,
    StudentT,
)

__all__ = [
    "Flat",
    "HalfCauchy",
    "HalfNormal",
    "Hierarchical",
    "Horseshoe",
    "Laplace",
    "LogNormal",
    "Normal",
    "ScaleMixture",
    "StudentT",
]
