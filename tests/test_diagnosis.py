"""Function-space diagnostics, LOO, and the export to ArviZ."""

import dataclasses

import arviz
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from cases import QUICK, ROUGH, exact_linear_posterior, linear, quiet_fit, sine, with_ones
from pyro.infer.autoguide import AutoMultivariateNormal

from ppl_mlp import HMC, MLP, NUTS, SVI, PyroSVI, UnreliableFitWarning
from ppl_mlp.diagnostics.diagnosis import diagnose
from ppl_mlp.diagnostics.loo import psis_loo
from ppl_mlp.export import arviz as export
from ppl_mlp.inference import Draws
from ppl_mlp.likelihoods import Gaussian
from ppl_mlp.priors import Normal


@pytest.fixture(autouse=True)
def few_prior_draws(monkeypatch):
    """Each one runs the Pyro model, and no test here reads them."""
    monkeypatch.setattr(export, "_PRIOR_DRAWS", 4)


@pytest.fixture(scope="module")
def sampled():
    return quiet_fit(MLP((4,), prior="normal"), *sine(40), NUTS(target_accept=0.9))


def altered(posterior, change):
    state = posterior._state
    positions = state.approximation.sample().clone()
    change({name: positions[0, :, site.span] for name, site in state.program.sites.items()})
    return diagnose(dataclasses.replace(state, approximation=Draws(positions)))


def test_permuting_one_chains_units_leaves_the_verdict_alone(sampled):
    def permute(chain):
        for name in ("hidden1_weight", "hidden1_bias", "output_weight"):
            chain[name].copy_(-chain[name].roll(1, dims=1))

    found = altered(sampled, permute)
    assert found.verdict == sampled.diagnose().verdict == "good"
    assert found.r_hat == pytest.approx(sampled.diagnose().r_hat)


def test_a_shifted_chain_is_flagged(sampled):
    assert altered(sampled, lambda chain: chain["output_bias"].add_(0.2)).verdict == "rough"
    far = altered(sampled, lambda chain: chain["output_bias"].add_(2))
    assert far.verdict == "unreliable"
    assert "Chain 0 is stuck" in far.findings[0]


def test_the_summary_fits_on_one_screen(sampled):
    lines = str(sampled.diagnose()).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100


@pytest.mark.parametrize("method", [QUICK["map"], QUICK["laplace"], "svi"])
def test_r_hat_does_not_apply_without_chains(method):
    # No method underfits a line, and with so many rows no predictive check fails by chance.
    model = MLP((), likelihood="gaussian")
    diagnosis = quiet_fit(model, *linear(1000, inputs=1, noise=1.0), method).diagnose()
    assert (diagnosis.verdict, diagnosis.r_hat, diagnosis.ess) == ("unchecked", None, None)
    assert "not applicable" in str(diagnosis)


def test_divergences_and_depth_saturation_are_recorded():
    shallow = quiet_fit(MLP((4,)), *sine(40), NUTS(max_depth=2, warmup=50, draws=50))
    assert shallow.diagnose().depth_saturation > 0.9
    with pytest.warns(UnreliableFitWarning, match="divergence"):
        reckless = quiet_fit(MLP((4,)), *sine(40), HMC(target_accept=0.05, steps=30, draws=50))
    assert (
        reckless.diagnose().divergences == reckless.to_arviz().sample_stats["diverging"].sum() > 20
    )


def test_too_few_draws_are_not_trusted():
    with pytest.warns(UnreliableFitWarning, match="too short"):
        quiet_fit(MLP((4,)), *sine(40), NUTS(chains=1, warmup=0, draws=3))


GUIDED = PyroSVI(AutoMultivariateNormal, steps=500, learning_rate=0.05, draws=500)


@pytest.mark.parametrize("method", ["nuts", "laplace", GUIDED])
def test_loo_matches_refitting_without_each_row(method):
    X, y = linear(rows=30)
    design, exact = with_ones(X), []
    for row in range(30):
        others = np.arange(30) != row
        mean, precision, _ = exact_linear_posterior(design[others], y[others], 1.0, 0.5)
        variance = 0.25 + design[row] @ np.linalg.solve(precision, design[row])
        exact.append(scipy.stats.norm(design[row] @ mean, variance**0.5).logpdf(y[row]))
    model = MLP((), prior=Normal(1.0, fan_in=False), likelihood=Gaussian(0.5))
    posterior = quiet_fit(model, X, y, method, standardize=False)
    assert posterior.predict(X).log_prob(y).mean() > np.mean(exact) + 0.08
    assert psis_loo(posterior._state).loo == pytest.approx(np.mean(exact), abs=0.02)


@pytest.mark.parametrize(
    "method", [QUICK["map"], QUICK["laplace"], *(SVI(kl_weight=w, steps=3000) for w in (0.5, 1))]
)
def test_loo_is_withheld_where_it_is_not_valid(method):
    assert np.isnan(psis_loo(quiet_fit(MLP((20,)), *sine(200), method)._state).loo)


@pytest.mark.parametrize("method", ROUGH)
@pytest.mark.parametrize("outputs", [1, 2])
def test_every_method_exports_its_pointwise_log_likelihood(method, outputs, tmp_path):
    x, y = sine(30)
    y = pd.DataFrame({"a/b": 5 * y + 9, "c": y**2}).iloc[:, :outputs]
    posterior = quiet_fit(MLP((4,)), x, y, ROUGH[method])
    data, path = posterior.to_arviz(), str(tmp_path / "fit.nc")
    if method == "nuts":
        data.to_netcdf(path, engine="h5netcdf")
        data = arviz.from_netcdf(path)
    elif (
        outputs == 1
    ):  # Other methods' files differ only in these, and in every group's attributes.
        getattr(data, "sample_stats", data.observed_data).to_netcdf(path, engine="h5netcdf")

    functions = posterior.predict(x).function_draws.reshape(-1, 30, outputs)
    noise = posterior.draws["noise"].reshape(-1, 1, outputs) * y.to_numpy().std(0)
    direct = scipy.stats.norm(functions, noise).logpdf(y).sum(2)
    exported = data.log_likelihood["y"]
    assert exported.dims == ("chain", "draw", "row")
    np.testing.assert_allclose(exported.values.reshape(-1, 30), direct, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(data.observed_data["y"].values.reshape(30, -1), y, atol=1e-5)
    assert data.posterior_predictive["y"].shape[2:] == data.observed_data["y"].shape
    assert data.posterior["hidden1_weight"].shape[2:] == (4, 1)


def test_arviz_works_on_the_export(sampled):
    data = sampled.to_arviz()
    loo = arviz.loo(data)
    total = loo.elpd_loo if arviz.__version__.startswith("0.") else loo.elpd
    assert total / 40 == pytest.approx(psis_loo(sampled._state).loo, abs=0.01)
    assert float(arviz.rhat(data, var_names=["prediction"])["prediction"].max()) < 1.05


LINE = MLP((), prior=Normal(1.0, fan_in=False), likelihood=Gaussian(0.5))
BRIEF_NUTS = NUTS(chains=2, warmup=100, draws=400, warm_start=200)


def arviz_elpd(data):
    loo = arviz.loo(data)
    return loo.elpd_loo if arviz.__version__.startswith("0.") else loo.elpd


@pytest.mark.parametrize(
    "weights", [np.full(30, 10), 1 + np.arange(30) % 4, np.linspace(0.2, 3.3, 30), np.full(30, 0.5)]
)
def test_arviz_leaves_out_one_copy_of_a_weighted_row(weights, monkeypatch):
    X, y = linear(rows=30)
    options = {"weights": weights, "weight_type": "frequency", "standardize": False}
    posterior = quiet_fit(LINE, X, y, BRIEF_NUTS, **options)
    data = posterior.to_arviz()
    # A fraction of a copy is scored by that power of its density, which Jensen's inequality lowers.
    tolerance = 0.01 if weights.dtype == int else 0.1
    loo = psis_loo(posterior._state).loo
    assert arviz_elpd(data) / weights.sum() == pytest.approx(loo, abs=tolerance)
    direct = scipy.stats.norm(posterior.predict(X).function_draws, 0.5).logpdf(y)
    total = data.log_likelihood["y"].values.sum(2).ravel()
    np.testing.assert_allclose(total, direct @ weights, rtol=1e-4)
    np.testing.assert_allclose(data.constant_data["weights"], weights, rtol=1e-6)
    repeated = np.repeat(y, np.ceil(weights).astype(int))
    np.testing.assert_allclose(data.observed_data["y"], repeated, atol=1e-5)
    assert data.posterior_predictive["y"].shape[2:] == repeated.shape
    assert data.posterior["prediction"].shape[2:] == (30,)
    monkeypatch.setattr(export, "MOST_VALUES", 800 * 2 * 40)
    assert posterior.to_arviz().log_likelihood["y"].shape[2] == min(40, len(repeated))


@pytest.mark.parametrize("option", ["offset", "exposure"])
def test_the_export_holds_shifts_and_marks_bounds(option, tmp_path):
    X, y = linear(rows=30)
    shift, censored, weights = np.linspace(1, 3, 30), np.arange(30) % 3 - 1, 1 + np.arange(30) % 2
    y = 7 * y if option == "offset" else np.exp(y / 3)
    model = MLP((), likelihood="gaussian" if option == "offset" else "log_normal")
    given = {option: shift, "censored": censored, "weights": weights}
    posterior = quiet_fit(model, X, y, ROUGH["laplace"], **given)
    posterior._to_arviz(50).to_netcdf(str(tmp_path / "fit.nc"), engine="h5netcdf")
    data = arviz.from_netcdf(str(tmp_path / "fit.nc"))
    for name, values in given.items():
        np.testing.assert_allclose(data.constant_data[name], values, rtol=1e-5)
    rows = data.constant_data["observation_row"].values
    np.testing.assert_array_equal(rows, np.repeat(range(30), weights))
    np.testing.assert_array_equal(data.observed_data["y"]["censored"], censored[rows])
    pointwise = posterior.to_arviz().log_likelihood["y"].values[0]
    expected = posterior.predict(X, **{option: shift}).log_prob(y, censored=censored)
    np.testing.assert_allclose(np.log(np.exp(pointwise).mean(0)), expected[rows], atol=1e-3)


def test_weighted_tasks_with_missing_targets_export():
    X, y = linear(rows=30)
    y = pd.DataFrame({"a": y, "b": X[:, 0] > 0}).mask(np.arange(60).reshape(30, 2) % 7 == 0)
    model, weights = MLP((), likelihood={"a": "gaussian", "b": "bernoulli"}), 1 + np.arange(30) % 3
    posterior = quiet_fit(model, X, y, BRIEF_NUTS, weights=weights)
    data, loo = posterior.to_arviz(), psis_loo(posterior._state).loo
    assert arviz_elpd(data) / weights.sum() == pytest.approx(loo, abs=0.01)
    missing = np.repeat(y.isna().to_numpy(), weights, axis=0)
    np.testing.assert_array_equal(np.isnan(data.observed_data["y"]), missing)


def test_the_export_states_a_models_masks_and_its_temperature():
    def model(x, y=None):
        w = pyro.sample("weights", dist.Normal(0.0, torch.ones(3)).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x @ w, 0.5).mask(x[:, 0] > 0), obs=y)

    (X, y), weights = linear(rows=30), 1 + np.arange(30) % 3
    method = dataclasses.replace(ROUGH["laplace"], temperature=2.0)
    data = quiet_fit(model, X, y, method, weights=weights, standardize=False).to_arviz()
    np.testing.assert_array_equal(data.constant_data["weights"], weights * (X[:, 0] > 0))
    rows = np.repeat(range(30), weights * (X[:, 0] > 0))
    np.testing.assert_array_equal(data.constant_data["observation_row"], rows)
    assert data.posterior["weights"].shape[2:] == (3,)
    assert data.log_likelihood.attrs["temperature"] == 2


def test_classes_export_as_codes():
    X, y = linear()
    labels = np.array(["a", "b", "c"])[np.digitize(y, [0, 2])]
    data = quiet_fit(MLP(()), X, labels, QUICK["laplace"]).to_arviz()
    names = data.posterior["prediction"]["class"].values
    np.testing.assert_array_equal(names[data.observed_data["y"].values], labels)
    picked = torch.tensor(data.posterior["prediction"].values)[
        0, :, range(60), np.digitize(y, [0, 2])
    ]
    np.testing.assert_allclose(data.log_likelihood["y"][0], picked.log(), atol=1e-5)
