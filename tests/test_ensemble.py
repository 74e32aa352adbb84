"""Randomised ensembles, against closed forms and samplers."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import (
    ROOT,
    SILENT,
    exact_linear_posterior,
    linear,
    quiet_fit,
    regression_function,
    seeded,
    sine,
    target_of,
    with_ones,
)
from torch import nn

from ppl_mlp import MLP, NUTS, Ensemble, Network, fit, load
from ppl_mlp.backends.selection import select_backend
from ppl_mlp.density import Target
from ppl_mlp.inference.optim.lbfgs import lbfgs_steps
from ppl_mlp.inference.optim.randomized import member_targets
from ppl_mlp.likelihoods import Gaussian
from ppl_mlp.priors import Normal

PRIOR_SD, NOISE, MEMBERS = 0.3, 0.5, 400
"""A whitened mean or covariance then has a standard error of 0.05, and a variance one of 0.07."""
LINEAR = MLP((), prior=Normal(PRIOR_SD, fan_in=False), likelihood=Gaussian(noise=NOISE))
BRIEF = Ensemble(members=4, steps=100, starts=1, rounds=1, member_steps=20)


def fast_target(model, X, y, **options):
    target = target_of(model, X, y, standardize=False, **options)
    return select_backend(target, required=False, progress=SILENT)


def members(model, X, y, **options):
    target = fast_target(model, X, y, **options)
    found = Ensemble(members=MEMBERS).run(target, generator=seeded(), progress=SILENT)
    return found.positions[0].double().numpy()


def assert_drawn_from(draws, mean, precision, tolerance=0.3):
    whitened = (draws - mean) @ np.linalg.cholesky(precision)
    np.testing.assert_allclose(whitened.mean(0), 0, atol=tolerance * 0.7)
    np.testing.assert_allclose(np.cov(whitened.T), np.eye(len(mean)), atol=tolerance)


@pytest.mark.parametrize("rows", [3, 30])
def test_members_are_draws_from_a_conjugate_posterior(rows):
    X, y = linear(rows)
    mean, precision, _ = exact_linear_posterior(with_ones(X), y, PRIOR_SD, NOISE)
    assert_drawn_from(members(LINEAR, X, y), mean, precision)


def test_a_functions_correlated_prior_is_kept():
    covariance, centre = 0.01 * (np.eye(3) + 4), np.array([1.0, 0.0, 1.0])

    def model(x, y=None):
        prior = dist.MultivariateNormal(x.new_tensor(centre), x.new_tensor(covariance))
        w = pyro.sample("w", prior)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x @ w, 2.0), obs=y)

    X, y = linear(10)
    precision = X.T @ X / 4 + np.linalg.inv(covariance)
    mean = np.linalg.solve(precision, X.T @ y / 4 + np.linalg.solve(covariance, centre))
    assert_drawn_from(members(model, X, y), mean, precision)


def test_a_row_that_is_counted_many_times_is_perturbed_as_so_many_rows():
    X, y = np.array([[-1.0], [-1.0], [1.0], [1.0]]), np.array([-1.5, -0.5, 0.5, 1.5])
    mean, precision, _ = exact_linear_posterior(
        with_ones(X).repeat(50, 0), y.repeat(50), PRIOR_SD, NOISE
    )
    assert_drawn_from(members(LINEAR, X, y, weights=np.full(4, 50)), mean, precision)


def test_a_fit_with_data_is_bootstrapped_even_in_raw_units():
    def model(year, y):
        w = pyro.sample("w", dist.Normal(0.0, 100.0).expand([2]).to_event(1))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(w[0] * year + w[1], NOISE), obs=y)

    year = np.linspace(1950, 2020, 200)
    y = 0.01 * year - 20 + NOISE * (-1.0) ** np.arange(200)
    data = {"year": torch.tensor(year).float(), "y": torch.tensor(y).float()}
    posterior = fit(model, data=data, method=Ensemble(members=MEMBERS), progress=False)
    mean, precision, _ = exact_linear_posterior(with_ones(year[:, None]), y, 100.0, NOISE)
    assert_drawn_from(posterior.draws["w"][0], mean, precision)
    assert "no_mode" not in [each.code for each in posterior.diagnose().records]


@pytest.mark.parametrize("likelihood", ["poisson", "bernoulli"])
def test_a_glm_agrees_with_nuts(likelihood):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 2))
    rate = np.exp(X @ [0.5, -0.3])
    y = rng.poisson(rate) if likelihood == "poisson" else rng.binomial(1, rate / (1 + rate))
    model = MLP((), prior="normal", likelihood=likelihood)
    target = fast_target(model, X, y)
    exact = NUTS(warmup=200, draws=1000).run(target, generator=seeded(), progress=SILENT)
    exact = exact.positions.flatten(0, 1).double().numpy()
    assert_drawn_from(members(model, X, y), exact.mean(0), np.linalg.inv(np.cov(exact.T)), 0.35)


def test_the_default_network_on_few_rows_has_bands_like_a_samplers():
    (X, y), new = sine(50), np.linspace(-3, 3, 30)[:, None]
    ours, exact = (quiet_fit(MLP(), X, y, name).predict(new) for name in ("ensemble", "mclmc"))
    assert 0.6 < np.median(ours.epistemic_std / exact.epistemic_std) < 1.7


@pytest.mark.parametrize("model", [MLP((3,)), regression_function])
def test_a_members_compiled_density_and_loop_are_pyros(model):
    target = fast_target(model, *linear())
    mode, other = target.initial(2, seeded())
    own = next(member_targets(target, mode, seeded()))
    plain = Target(target.program, target.data).with_rows(own.data, own.prior)
    assert own.path != "pyro" == plain.path
    found, expected = (
        (
            *each.value_and_grad(other[None], weight=0.5, prior_weight=2.0),
            lbfgs_steps(each, other[None], torch.ones_like(other), 3),
        )
        for each in (own, plain)
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


X, Y = sine(40)
AMOUNTS = np.exp(Y)


@pytest.mark.parametrize(
    "model, y, options, perturbation",
    [
        (MLP((3,), prior="laplace"), Y, {}, "simulated"),
        (MLP((3,), prior="flat"), Y, {}, "simulated"),
        (MLP((3,)), np.digitize(Y, [-0.5, 0.5]), {}, "simulated"),
        (MLP((3,), likelihood="gamma"), AMOUNTS, {"exposure": 1 + X[:, 0] ** 2}, "simulated"),
        (MLP((3,)), np.digitize(Y, [-0.5, 0.5]), {"trials": np.full(40, 2)}, "simulated"),
        (MLP((3,)), Y.clip(max=0.5), {"censored": 1 * (Y > 0.5)}, "bootstrap"),
        (Network(nn.Sequential(nn.Linear(1, 3), nn.Tanh(), nn.Linear(3, 1))), Y, {}, "simulated"),
    ],
)
def test_members_differ_for_any_model_and_rows(model, y, options, perturbation):
    posterior = quiet_fit(model, X, y, BRIEF, **options)
    draws = posterior.predict(X, **{k: v for k, v in options.items() if k != "censored"})
    assert np.median(draws.function_draws.std(0)) > 0.01
    assert any(perturbation in note for note in posterior.diagnose().notes)


def test_a_model_without_rows_gets_a_plain_ensemble_and_a_note():
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("mean", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    posterior = fit(model, data={"y": torch.tensor(2.0)}, method=BRIEF, progress=False)
    np.testing.assert_allclose(posterior.draws["mean"], 1.0, atol=1e-3)
    assert any("not randomised" in note for note in posterior.diagnose().notes)


def test_an_older_saved_ensemble_is_plain_and_a_new_one_is_not(tmp_path):
    assert load(ROOT / "tests/saved/points.v1.fit").method.randomized is False
    quiet_fit(MLP((3,)), X, Y, BRIEF).save(tmp_path / "fit")
    assert load(tmp_path / "fit").resolved_method.randomized is True


def test_a_wide_network_gets_a_plain_ensemble_and_a_note(monkeypatch):
    monkeypatch.setattr("ppl_mlp._internal.limits.WIDE", 10)
    options = {"members": 2, "steps": 20, "starts": 1, "rounds": 1}
    default, plain = (
        quiet_fit(MLP((4,)), X, Y, Ensemble(**options, **more))
        for more in ({}, {"randomized": False})
    )
    np.testing.assert_array_equal(default.predict(X).mean, plain.predict(X).mean)
    assert any("not randomised" in note for note in default.diagnose().notes)
