"""A program written against what release 0.3.0 added. It may grow, but no line of it may change."""

import inspect
from functools import reduce

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from typer.testing import CliRunner

import ppl_mlp
from ppl_mlp.cli import app

SURVIVAL = "weights above cap"
SEARCH = "starts rounds polish"
OPTIONS = {
    "fit": "data trials weight_type",
    "compare": "data trials weight_type",
    "MLP": "linear monotone",
    "MLP.resolve": "X y",
    "Network": "pretrained",
    **dict.fromkeys(["MAP", "Laplace", "Ensemble"], SEARCH),
    "SWAG": f"{SEARCH} trials",
    "Dropout": "starts trials",
    "MCLMC": "trials",
    "SGHMC": "lookahead reuse_noise",
    **dict.fromkeys(["SVI", "IVON"], "trials reuse_noise"),
    "Posterior.predict": "trials weights",
    "Posterior.predictive": "data seed",
    "Posterior.importance": "trials",
    "Posterior.effect": SURVIVAL,
    "Posterior.contrast": f"scale {SURVIVAL}",
    "Posterior.slope": f"column X level {SURVIVAL}",
    "Posterior.coefficients": "level",
    "Posterior.contributions": f"X background seed {SURVIVAL}",
    "Posterior.thinned": "draws",
    "Posterior.to_onnx": "path level",
    "Prediction.cdf": "values",
    "likelihoods.Weibull": "noise high",
    "likelihoods.Binomial": "",
    "likelihoods.Beta": "concentration",
    "likelihoods.MultivariateGaussian": "noise",
    "likelihoods.Hurdle": "link",
    "likelihoods.Heteroscedastic": "nonnegative ceiling",
    **{f"likelihoods.{name}": "nonnegative" for name in ["Gaussian", "StudentT", "Laplace"]},
    **{f"likelihoods.{n}": "high" for n in ["Gamma", "LogNormal", "Poisson", "NegativeBinomial"]},
    "estimators.BayesianMLPRegressor.score": "X y sample_weight offset exposure censored",
    "plots.bands": "censored offset exposure trials",
    "plots.checks": "posterior ax",
    "plots.coefficients": "posterior level ax",
    "plots.contributions": "posterior X background ax",
    "plots.effect": SURVIVAL,
    "plots.contrast": f"scale {SURVIVAL}",
    "plots.survival": "posterior X y by censored ax",
}
FLAGS = {
    "compare": "weight-type trials",
    "fit": "weight-type trials",
    "explain": "slope coefficients contributions level scale above cap background seed",
    "export": "out draws level",
}

X = pd.DataFrame({"a": np.linspace(-2, 2, 40), "b": np.cos(np.arange(40))})
Y = 2 * X["a"] + X["b"] + 0.1 * np.sin(7 * np.arange(40))
SAMPLER = ppl_mlp.MCLMC(chains=2, warmup=30, draws=60, steps=8, warm_start=200)


@pytest.mark.parametrize("name", OPTIONS)
def test_options(name):
    value = reduce(getattr, name.split("."), ppl_mlp)
    assert set(OPTIONS[name].split()) <= set(inspect.signature(value).parameters)


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    shown = CliRunner().invoke(app, [command, "--help"]).output.split()
    assert {f"--{flag}" for flag in FLAGS[command].split()} <= set(shown)


def test_what_a_likelihood_of_ones_own_may_override():
    names = "parameters distribution heads encoding resolve support cdf quantile divergence unmet"
    assert all(hasattr(ppl_mlp.likelihoods.Likelihood, name) for name in names.split())


def test_conclusions():
    model = ppl_mlp.MLP((2,), linear=["b"], monotone={"a": 1})
    rows = {"weights": np.ones(40), "weight_type": "precision"}
    posterior = ppl_mlp.fit(model, X, Y, method=SAMPLER, progress=False, **rows)
    assert isinstance(posterior.resolved_method, ppl_mlp.MCLMC)
    assert {"mean", "sd", "lower", "upper"} <= set(posterior.coefficients())
    assert posterior.coefficients().loc["b", "mean"] == pytest.approx(1, abs=0.3)
    assert list(posterior.slope("b", X).index) == ["mean", "lower", "upper", "p_positive"]
    assert list(posterior.contributions(X[:2], X)) == ["a", "b"]
    assert list(posterior.diagnose().checks) == ["observed", "expected", "lower", "upper", "passed"]
    prediction = posterior.thinned(100).predict(X, weights=1)
    assert len(prediction.function_draws) == 100 and prediction.cdf(Y).shape == (40,)


def location(sd, y=None):
    mu = pyro.sample("mu", dist.Normal(0, 5))
    with pyro.plate("rows", len(sd)):
        pyro.sample("y", dist.Normal(mu, sd), obs=y)


def test_a_model_of_any_signature():
    data = {"sd": torch.ones(5), "y": torch.arange(5.0)}
    method = ppl_mlp.Laplace(steps=50, draws=100)
    posterior = ppl_mlp.fit(location, data=data, method=method, progress=False)
    assert posterior.draws["mu"].mean() == pytest.approx(2, abs=0.1)
    assert posterior.predictive({"sd": torch.ones(3)}, seed=1)["y"].shape == (100, 3)
    assert "log_prior" in posterior.to_arviz()
