"""Likelihoods for `MLP(likelihood=...)`."""

from ppl_mlp.models.likelihoods import *  # noqa: F403
from ppl_mlp.models.likelihoods import __all__ as __all__
