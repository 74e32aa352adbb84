"""Priors for `MLP(prior=...)`, and for a likelihood's own parameters, such as `noise`."""

from ppl_mlp.models.priors import (
    Flat,
    Hierarchical,
    Horseshoe,
    Laplace,
    Normal,
    ScaleMixture,
    StudentT,
)
from ppl_mlp.models.scale_priors import HalfCauchy, HalfNormal, LogNormal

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
