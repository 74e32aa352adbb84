"""Priors for `MLP(prior=...)`, and for a likelihood's `noise` and `df`."""

from ppl_mlp.models.priors import Hierarchical, Normal
from ppl_mlp.models.scale_priors import HalfCauchy, HalfNormal, LogNormal

__all__ = ["HalfCauchy", "HalfNormal", "Hierarchical", "LogNormal", "Normal"]
