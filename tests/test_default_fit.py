"""`fit(MLP(), X, y)` with nothing tuned, MCLMC's safeguards, and sampling on to a goal."""

import dataclasses
import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from cases import QUICK, linear, quiet_fit, sine
from sklearn.linear_model import BayesianRidge
from undiagnosed import state_of

from ppl_mlp import MCLMC, MLP, NUTS, FitWarning, Until, compare, fit, likelihoods
from ppl_mlp.diagnostics.diagnosis import Diagnosis
from ppl_mlp.fitting.until import sample_until
from ppl_mlp.inference import Draws


def test_the_default_follows_noise_that_varies():
    def data(rows, seed):
        x, clean = sine(rows, noise=0, seed=seed)
        noise = np.where(x[:, 0] < 0, 0.05, 0.5) * np.random.default_rng(seed + 9).normal(size=rows)
        return x, clean + noise

    posterior = fit(MLP(), *data(600, 0), progress=False)
    assert (type(posterior.method), posterior.gradient_path) == (MCLMC, "fused")
    for x, sd in ((np.linspace(-2.98, -0.02, 75), 0.05), (np.linspace(0.02, 2.98, 75), 0.5)):
        low, high = scipy.stats.norm(np.sin(x), sd).cdf(posterior.predict(x).interval(0.9))
        assert 0.85 < np.mean(high - low) < 0.95
    assert "no Metropolis correction" in str(posterior.diagnose())


@pytest.mark.parametrize("method", ["map", "laplace", "svi", "mclmc", "ensemble"])
def test_the_default_model_does_not_overfit_a_noisy_line(method):
    X, y = linear(rows=1150, inputs=8, noise=2.0)
    mean, sd = BayesianRidge().fit(X[:150], y[:150]).predict(X[150:], return_std=True)
    ridge = torch.distributions.Normal(torch.tensor(mean), torch.tensor(sd)).log_prob(
        torch.tensor(y[150:])
    )
    found = state_of(MLP(), X[:150], y[:150], method).predict(X[150:]).log_prob(y[150:])
    assert found.mean() > ridge.mean() - 0.1


def test_a_few_distinct_values_do_not_collapse_the_noise():
    x, y = sine(400, noise=0)
    grades = 5 + (2 * y).round()
    posterior = quiet_fit(MLP(), x, grades, QUICK["mclmc"])
    assert posterior.model.likelihood == likelihoods.Gaussian(rounding=1.0)
    assert posterior.predict(x).aleatoric_std.min() >= 12**-0.5


def test_student_t_ignores_outliers():
    X, y = linear(rows=200)
    spoiled = y + 30 * (np.arange(200) % 20 == 0)
    clean = state_of(MLP(()), X, y, QUICK["map"]).predict(X).mean
    errors = [
        abs(
            state_of(MLP((), likelihood=name), X, spoiled, QUICK["mclmc"]).predict(X).mean - clean
        ).mean()
        for name in ("student_t", "gaussian")
    ]
    assert errors[0] < 0.1 < 1 < errors[1]


def test_ensemble_members_differ_and_are_not_chains():
    posterior = quiet_fit(MLP((10,)), *sine(40), QUICK["ensemble"])
    near, far = posterior.predict([0.0, 9.0]).epistemic_std
    assert 0 < near < far
    assert posterior.draws["noise"].shape == (1, 3, 1)
    assert posterior.diagnose().r_hat is None


def test_mclmc_refuses_a_model_with_one_parameter():
    model = MLP((), prior="normal", likelihood=likelihoods.Gaussian(1.0), bias=False)
    with pytest.raises(ValueError, match='Use method="nuts"'):
        quiet_fit(model, *sine(20), "mclmc")


def test_a_noise_head_does_not_hide_the_weights_that_a_mode_has_spent():
    """With as many effective weights as inputs, least squares divides by rows less those."""
    X, y = linear(rows=60, inputs=20, noise=0.5)
    model = MLP((), likelihood="heteroscedastic")
    prediction = state_of(model, X, y, "map").predict(X)
    spent = len(y) - np.sum(((y - prediction.mean) / prediction.std) ** 2)
    assert spent == pytest.approx(21, abs=4)


def test_a_diverging_step_is_undone_and_counted():
    def walled(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        pyro.factor("wall", torch.where(w[0] > 1.5, torch.nan, 0.0))
        pyro.sample("y", dist.Normal(x @ w, 100.0), obs=y)

    posterior = quiet_fit(walled, *linear(), MCLMC(chains=4, steps=5, warm_start=0))
    assert posterior.diagnose().divergences > 0
    assert 1.2 < posterior.draws["w"][..., 0].max() <= 1.5
    assert posterior.draws["w"][..., 1].std() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    "method", [MCLMC(chains=2, draws=50, steps=10), NUTS(warmup=100, draws=50)]
)
def test_sampling_goes_on_until_the_goal(method):
    data = MLP((), prior="normal"), *linear()
    assert quiet_fit(*data, method).diagnose().ess < 600
    diagnosis = quiet_fit(*data, method, until=Until(ess=600, r_hat=1.01)).diagnose()
    assert diagnosis.goal_reached
    assert diagnosis.ess >= 600
    assert diagnosis.r_hat <= 1.01
    assert "goal was reached" in str(diagnosis)


def test_a_budget_that_ends_first_warns():
    with pytest.warns(FitWarning, match="budget of 0.001 s ended.*ess is"):
        posterior = quiet_fit(
            MLP(()), *linear(), QUICK["mclmc"], until=Until(ess=1e6, seconds=1e-3)
        )
    assert posterior.diagnose().goal_reached is False


def test_long_chains_are_thinned_evenly_within_the_budget():
    made = []

    def segments():
        for start in itertools.count(0, 7):
            made.append(torch.arange(start, start + 7.0)[None])
            yield Draws(made[-1][..., None], stats={"lp": made[-1]})

    draws, _ = sample_until(Until(seconds=50.5), segments(), lambda _: Diagnosis(), made.__len__)
    assert len(made) == 50
    assert (
        draws.positions.ravel().tolist()
        == draws.stats["lp"].ravel().tolist()
        == [*range(0, 350, 16)]
    )


def test_a_goal_applies_to_samplers_only():
    with pytest.raises(ValueError, match="SVI cannot go on"):
        quiet_fit(MLP(), *linear(), "svi", until=Until(ess=100))
    methods = [QUICK["map"], dataclasses.replace(QUICK["mclmc"], draws=20)]
    study = compare(MLP(()), *linear(), methods=methods, until=Until(ess=150), progress=False)
    assert study.table.loc["mclmc", "ess"] >= 150
