"""Likelihoods for `MLP(likelihood=...)`."""

from ppl_mlp.models.likelihoods import (
    Bernoulli,
    Categorical,
    Gamma,
    Gaussian,
    Heteroscedastic,
    Hinge,
    Hurdle,
    Laplace,
    Likelihood,
    LogNormal,
    NegativeBinomial,
    Ordinal,
    Poisson,
    StudentT,
    Warped,
    Weibull,
)

__all__ = [
    "Bernoulli",
    "Categorical",
    "Gamma",
    "Gaussian",
    "Heteroscedastic",
    "Hinge",
    "Hurdle",
    "Laplace",
    "Likelihood",
    "LogNormal",
    "NegativeBinomial",
    "Ordinal",
    "Poisson",
    "StudentT",
    "Warped",
    "Weibull",
]
