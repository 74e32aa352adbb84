"""A program written against what release 0.2.0 added. It may grow, but no line of it may change."""

import inspect
from functools import reduce

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from typer.testing import CliRunner

import ppl_mlp
from ppl_mlp.cli import app

STEPS = "steps epochs learning_rate batch_size"
ROWS = "weights offset exposure censored"
OPTIONS = {
    "fit": f"{ROWS} groups shuffle",
    "compare": f"{ROWS} check baselines",
    "MLP": "frequencies",
    "Network": "module prior likelihood outputs",
    "SMC": "runs particles ess moves steps temperature",
    "SWAG": f"{STEPS} optimizer tau sgd_steps sgd_rate sgd_batch_size rank draws",
    "IVON": f"{STEPS} kl_weight warm_start initial_sd draws hessian_decay",
    **dict.fromkeys(["MCLMC", "NUTS", "HMC", "SGHMC", "Laplace"], "temperature"),
    "Posterior.predict": "X offset exposure",
    "Posterior.importance": f"X y {ROWS}",
    "Posterior.effect": "column X values level",
    "Posterior.contrast": "column a b X level",
    "Posterior.suggest": "candidates n goal seed",
    "Posterior.check": "trials truth seed",
    "Prediction.log_prob": "y censored",
    "Comparison.report": "path csv",
    "likelihoods.Gamma": "noise baseline spread",
    "likelihoods.LogNormal": "noise baseline spread",
    "likelihoods.Hurdle": "base",
    "likelihoods.Ordinal": "classes gaps",
    "likelihoods.Warped": "base width low high centre spread",
    "estimators.BayesianMLPRegressor.fit": "X y sample_weight offset exposure censored",
    "estimators.BayesianMLPRegressor.predict": "X return_std offset exposure",
    "estimators.BayesianMLPClassifier.fit": "X y sample_weight offset",
    "inference.Draws": "log_evidence log_evidence_se temperature",
    "inference.Target.value_and_grad": "position rows weight prior_weight",
    "plots.importance": "posterior X y ax",
    "plots.effect": "posterior column X ax",
    "plots.contrast": "posterior column a b X ax",
}
FLAGS = {
    "compare": f"{ROWS} check export-draws baselines",
    "fit": f"{ROWS} check",
    "predict": "suggest goal seed outside",
    "explain": "effect contrast out separator decimal header skip missing text sheet encoding",
}

X = pd.DataFrame({"a": np.linspace(-2, 2, 40), "b": np.cos(np.arange(40))})
Y = np.exp(X["a"] + 0.2 * np.sin(7 * np.arange(40)))
SAMPLER = ppl_mlp.MCLMC(chains=2, warmup=30, draws=40, steps=8, warm_start=200)


@pytest.mark.parametrize("name", OPTIONS)
def test_options(name):
    value = reduce(getattr, name.split("."), ppl_mlp)
    assert set(OPTIONS[name].split()) <= set(inspect.signature(value).parameters)


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    shown = CliRunner().invoke(app, [command, "--help"]).output.split()
    assert {f"--{flag}" for flag in FLAGS[command].split()} <= set(shown)


def test_conclusions():
    model = ppl_mlp.MLP((), likelihood="gamma")
    posterior = ppl_mlp.fit(model, X, Y, method=SAMPLER, weights=np.ones(40), progress=False)
    assert list(posterior.importance(X, Y).index) == ["a", "b"]
    assert list(posterior.effect("a", X, values=[0, 1])) == ["mean", "lower", "upper"]
    assert posterior.contrast("a", 0, 1, X)["p_positive"] == 1
    assert posterior.suggest(X, n=1, goal="max").tolist() == [39]
    assert not posterior.predict(X).outside.any() and posterior.log_evidence_se is None
    check = posterior.check(trials=1, truth=posterior, seed=1)
    assert isinstance(check, ppl_mlp.Check) and np.isnan(check.coverage_se)
    assert f"{check.coverage:.0%}" in check.summary and isinstance(check.verdict, str)


class Waiting(ppl_mlp.likelihoods.Likelihood):
    def parameters(self):
        return {"shape": ppl_mlp.priors.LogNormal(1.0, 1.0)}

    def distribution(self, heads, parameters):
        return dist.Weibull(heads.squeeze(-1).exp(), parameters["shape"].squeeze(-1))

    def cdf(self, distribution, value):
        return (
            1 - (-((value.clamp(min=0) / distribution.scale) ** distribution.concentration)).exp()
        )


def test_a_module_under_a_likelihood_of_ones_own():
    model = ppl_mlp.Network(torch.nn.Linear(2, 1), prior="normal", likelihood=Waiting())
    posterior = ppl_mlp.fit(model, X, Y, method="mclmc", progress=False)
    np.testing.assert_allclose(posterior.predict(X).quantile(0.5), np.exp(X["a"]), rtol=0.3)


class Delegating:
    def run(self, target, *, generator, progress):
        return ppl_mlp.SVI(steps=300, kl_weight=1).run(
            target, generator=generator, progress=progress
        )


def test_a_method_of_ones_own_may_run_a_built_in_one():
    own, built_in = (
        ppl_mlp.fit(ppl_mlp.MLP(()), X, Y, method=method, progress=False).predict(X).mean
        for method in (Delegating(), ppl_mlp.SVI(steps=300, kl_weight=1))
    )
    np.testing.assert_array_equal(own, built_in)
