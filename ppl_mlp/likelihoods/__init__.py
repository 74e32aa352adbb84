"""Likelihoods: how a network's outputs become the distribution of the targets."""

# ruff: noqa: F401
from collections.abc import Mapping

from ppl_mlp._internal.settings import Registry
from ppl_mlp.likelihoods.base import NOISE, NOISE_HEAD, OUTPUT, Likelihood, Task, role
from ppl_mlp.likelihoods.classes import Bernoulli, Categorical, Hinge, Ordinal
from ppl_mlp.likelihoods.continuous import Gaussian, Heteroscedastic, Laplace, StudentT
from ppl_mlp.likelihoods.counts import NegativeBinomial, Poisson
from ppl_mlp.likelihoods.hurdle import Hurdle
from ppl_mlp.likelihoods.multivariate import MultivariateGaussian
from ppl_mlp.likelihoods.positive import Gamma, LogNormal, Weibull
from ppl_mlp.likelihoods.proportions import Beta, Binomial
from ppl_mlp.likelihoods.support import SUPPORTS
from ppl_mlp.likelihoods.tasks import Tasks, by_task
from ppl_mlp.likelihoods.warped import Warped

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Gamma",
    "Gaussian",
    "Heteroscedastic",
    "Hinge",
    "Hurdle",
    "Laplace",
    "Likelihood",
    "LogNormal",
    "MultivariateGaussian",
    "NegativeBinomial",
    "Ordinal",
    "Poisson",
    "StudentT",
    "Warped",
    "Weibull",
]

OPEN = ("auto", "regression", "classification", *SUPPORTS)
"""The values that leave the likelihood to be chosen from the data."""

LIKELIHOODS: Registry[Likelihood] = Registry(
    "likelihood",
    Likelihood,
    {
        "gaussian": Gaussian,
        "heteroscedastic": Heteroscedastic,
        "student_t": StudentT,
        "laplace": Laplace,
        "bernoulli": Bernoulli,
        "categorical": Categorical,
        "hinge": Hinge,
        "poisson": Poisson,
        "negative_binomial": NegativeBinomial,
        "gamma": Gamma,
        "log_normal": LogNormal,
        "weibull": Weibull,
        "hurdle": Hurdle,
        "ordinal": Ordinal,
        "warped": Warped,
        "binomial": Binomial,
        "beta": Beta,
        "multivariate_gaussian": MultivariateGaussian,
    },
)


def parse_likelihood(value: object) -> Likelihood | str:
    """Parse what `LIKELIHOODS.parse` takes, one of `OPEN`, or a mapping of columns to either."""
    if isinstance(value, Mapping) and not isinstance(value.get("name"), str):
        return Tasks(columns=tuple(value), likelihoods=tuple(map(_one, value.values())))
    return _one(value)


def _one(value: object) -> Likelihood | str:
    return value if isinstance(value, str) and value in OPEN else LIKELIHOODS.parse(value)
