"""The verdict tracks the truth: missed modes, wild cells, and the known-truth check."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import QUICK, linear, quiet_fit, sine

from ppl_mlp import MCLMC, MLP, NUTS, DataWarning, Laplace, PriorPredictive, load
from ppl_mlp.diagnostics.diagnosis import diagnose
from ppl_mlp.diagnostics.mixing import SeedEffect, check_divergences, check_modes, check_stuck
from ppl_mlp.diagnostics.probes import AT_DATA, AWAY, NOISE, Probes, probe
from ppl_mlp.diagnostics.residuals import distinct_residuals, residual_structure
from ppl_mlp.encoding.outliers import wild_cells
from ppl_mlp.inference import Draws
from ppl_mlp.inference.method import Remedies
from ppl_mlp.likelihoods import Gaussian
from ppl_mlp.priors import Normal

CONJUGATE = MLP((), prior=Normal(1.0, fan_in=False), likelihood=Gaussian(0.5))
SHORT = MCLMC(chains=4, warmup=80, draws=100, steps=40)


def test_a_ripple_that_every_chain_misses_is_unreliable_and_named():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform(-2, 2, (200, 2)), columns=["other", "time"])
    y = X["time"] + 0.5 * np.sin(12 * X["time"]) + 0.1 * rng.normal(size=200)
    diagnosis = quiet_fit(MLP((3,)), X, y, replace(SHORT, warm_start=0)).diagnose()
    assert diagnosis.r_hat < 1.1
    assert diagnosis.verdict == "unreliable"
    assert "structure along the input 'time'" in diagnosis.findings[0]


@pytest.mark.parametrize("kind", ["numbers", "heteroscedastic", "tied inputs", "classes"])
def test_residuals_that_are_noise_are_seldom_significant(kind):
    X, y = linear(rows=150)
    X = X.round() if kind == "tied inputs" else X
    state = quiet_fit(MLP(()), X, y > 0.5 if kind == "classes" else y, QUICK["laplace"])._state
    components, rng, least = state.components(state.data), np.random.default_rng(0), []
    mean = components.mean.mean(0)
    for _ in range(60):
        noise = torch.tensor(rng.normal(size=150)) * components.stddev.mean(0)
        noise *= state.data.x[:, 0].abs() if kind == "heteroscedastic" else 1
        y = (torch.tensor(rng.random(150)) < mean) if kind == "classes" else mean + noise
        residuals = distinct_residuals(replace(state, data=state.data._replace(y=y.float())))
        least.append(min(residual_structure(*residuals)).p)
    assert np.mean(np.array(least) < 0.05) <= 0.1


def test_a_function_finds_the_mode_far_out_in_its_prior():
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 10.0))
        b = pyro.sample("b", dist.Normal(0.0, 10.0))
        pyro.sample("y", dist.Normal(b * x[:, 0] + torch.sin(w * x[:, 0]), 0.1), obs=y)

    x, _ = sine(100, low=-2, high=2)
    y = x[:, 0] + np.sin(9 * x[:, 0]) + 0.1 * np.random.default_rng(0).normal(size=100)
    for method in (QUICK["mclmc"], replace(QUICK["map"], starts="auto")):
        draws = quiet_fit(model, x, y, method, standardize=False).draws["w"]
        np.testing.assert_allclose(draws, 9, atol=0.1)


def test_chains_are_judged_against_the_best_one():
    posterior = quiet_fit(CONJUGATE, *linear(), NUTS(warmup=100, draws=100))
    state = posterior._state
    positions = state.approximation.sample().clone()
    positions[1:, :, -1] += 1
    diagnosis = diagnose(replace(state, approximation=Draws(positions)))
    assert diagnosis.verdict == "unreliable"
    assert "Chains 1, 2, 3 are stuck" in diagnosis.findings[0]
    start = replace(posterior, _state=replace(state, approximation=Draws(positions)))
    again = quiet_fit(CONJUGATE, *linear(), NUTS(warmup=0, draws=1, max_depth=1), start=start)
    assert np.ptp(again.draws["output_bias"]) < 0.5


@pytest.mark.parametrize("inputs", [30, 170])
def test_leverage_is_that_of_least_squares(inputs):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, inputs))
    y = X @ rng.normal(size=inputs) + 0.5 * rng.normal(size=200)
    state = quiet_fit(CONJUGATE, X, y, Laplace(), standardize=False)._state
    assert float(probe(state).leverage) == pytest.approx((inputs + 1) / 200, rel=0.25)
    assert probe(state).parameters == pytest.approx(inputs + 1, rel=0.1)


@pytest.mark.parametrize(
    ("fits", "leverages", "said"),
    [
        ([0, 0, 0, 2], [0.2, 0.2, 0.2, 0.4], ("unreliable", "Chains 0, 1, 2 are stuck")),
        ([0, 0, 0, 2], [0.2, 0.2, 0.2, 0.9], ("note", "Chain 3 is close to interpolating")),
        ([0, 2, 2, 2], [0.2, 0.9, 0.9, 0.9], ("rough", "Chain 0 is stuck")),
    ],
)
def test_one_chain_that_interpolates_does_not_condemn_the_rest(fits, leverages, said):
    fit = torch.tensor(fits).double()[:, None].repeat(1, 10)
    (finding,) = check_stuck(Probes({NOISE: fit}, fit, 1.0, leverage=torch.tensor(leverages)))
    assert finding.severity == said[0] and finding.text.startswith(said[1])


def test_chains_that_disagree_only_away_from_the_data_are_noted():
    rng = np.random.default_rng(0)
    x = rng.normal(size=100)
    X, y = np.column_stack([x, x]), x + 0.5 * rng.normal(size=100)
    state = quiet_fit(CONJUGATE, X, y, NUTS(warmup=100, draws=200))._state
    assert not any("Away from the data" in note for note in diagnose(state).notes)
    positions = state.approximation.sample().clone()
    positions[..., :2] += 5 * torch.arange(4)[:, None, None] * torch.tensor([1, -1])
    notes = diagnose(replace(state, approximation=Draws(positions))).notes
    assert any("Away from the data" in note for note in notes)


def test_the_seed_effect_is_what_a_second_run_shows():
    generator = torch.Generator().manual_seed(0)
    runs = torch.randn(2, 2000, 8, 1, generator=generator)
    runs = runs + torch.randn(2, 2000, 8, 50, generator=generator)
    means, sd = runs.mean((2, 3)), runs[0].std((1, 2))
    found = float(((means[0] - means[1]) / sd).square().mean().sqrt())
    assert SeedEffect.of(Probes({AT_DATA: runs[0]}, None, 1.0)).shift == pytest.approx(
        found, rel=0.1
    )


def test_the_seed_effect_away_from_the_data_is_stated_apart():
    generator = torch.Generator().manual_seed(0)
    near = torch.randn(24, 8, 200, generator=generator)
    away = near[:12] + 3 * torch.randn(12, 8, 1, generator=generator)
    probes = Probes({AT_DATA: near, AWAY: away}, torch.zeros(8, 20), 1.0)
    (note,) = check_modes(probes, 1.0, Remedies())
    # Independent draws give sqrt(2 / 1600), and chains that stand apart nearly sqrt(2 / 8).
    assert "by about 0.03 of" in note.text and "expect 0.5" in note.text


@pytest.mark.parametrize(
    ("chains", "gain", "severity", "affects", "said"),
    [
        (8, 0, "note", "bands", "needs no remedy"),
        (2, 0, "rough", "bands", "chains=8"),
        (8, 0.5, "rough", "predictions", "`warmup`"),
    ],
)
def test_a_networks_high_r_hat_is_judged_by_its_cause(chains, gain, severity, affects, said):
    traces = torch.randn(12, chains, 40, generator=torch.Generator().manual_seed(0))
    traces += 3 * torch.arange(chains)[:, None]
    fit = gain * torch.linspace(0, 1, 20).repeat(chains, 1)
    finding, _ = check_modes(Probes({AT_DATA: traces, AWAY: traces}, fit, 1.0), 3.0, Remedies())
    assert (finding.severity, finding.affects) == (severity, affects) and said in finding.text


def test_bands_that_miss_a_ripple_in_few_rows_name_it_or_a_weak_signal():
    told = []
    for rng in map(np.random.default_rng, range(5)):
        X = rng.uniform(-2, 2, (30, 4))
        truth = X[:, 1] + 0.7 * np.sin(15 * X[:, 0])
        posterior = quiet_fit(MLP(), X, truth + rng.normal(0, 0.3, 30), SHORT)
        low, high = np.quantile(posterior.predict(X).function_draws, [0.05, 0.95], axis=0)
        if np.mean((low < truth) & (truth < high)) < 0.7:
            told.append(str(posterior.diagnose().findings))
    assert any("signal is weak" in each for each in told)
    assert all(("signal is weak" in each) != ("along the input 0" in each) for each in told)


def test_a_noisy_trend_in_300_rows_is_no_weak_signal():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 4))
    assert not quiet_fit(MLP(), X, 0.4 * X[:, 0] + rng.normal(size=300), SHORT).diagnose().findings


def test_advice_on_structure_suits_the_model_and_the_method():
    def line(x, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(slope * x[:, 0], 1.0), obs=y)

    x, y = sine(200, low=-9, high=9)
    for model, said in [(line, "lacks a term"), (MLP(()), "Add a hidden layer")]:
        found = str(quiet_fit(model, x, y, QUICK["map"], standardize=True).diagnose().findings)
        assert said in found and ("splines" in found) == (model is not line)


def test_a_sampler_that_finds_no_signal_is_not_sent_to_a_sampler():
    X, y = linear()
    y = y - X @ np.linalg.lstsq(X - X.mean(0), y)[0]
    found = str(quiet_fit(CONJUGATE, X, y, QUICK["mclmc"]).diagnose().findings)
    assert "collapsed" in found and "sampler" not in found


@pytest.mark.parametrize(
    ("method", "option"),
    [("nuts", "target_accept=0.99"), ("mclmc", "energy_variance"), ("sghmc", "step_size=0.25")],
)
def test_the_remedy_for_divergences_is_an_option_of_the_method(method, option):
    ran = quiet_fit(CONJUGATE, *linear(), QUICK[method]).resolved_method
    (finding,) = check_divergences({"diverging": torch.ones(2, 9)}, ran.remedies)
    assert option in finding.text
    assert hasattr(QUICK[method], option.partition("=")[0])


def test_a_few_undone_steps_are_no_fault():
    stats = {"steps_undone": torch.tensor([[1, 0, 0, 0]]), "n_steps": torch.full((1, 4), 80)}
    stats["diverging"] = stats["steps_undone"] > 0
    assert not list(check_divergences(stats, Remedies()))


@pytest.mark.parametrize("where", ["X", "y"])
@pytest.mark.parametrize("rows", [[5], [5, 6, 7, 8]])
def test_wild_cells_are_named_and_do_not_ruin_the_fit(where, rows):
    x, y = sine(200)
    X, y = pd.DataFrame({"dose": x[:, 0].copy()}), pd.Series(y, name="effect")
    (X if where == "X" else y).iloc[rows] = 999_999
    with pytest.warns(DataWarning, match=f"{where} holds.*row 5"):
        posterior = quiet_fit(MLP(), X, y, SHORT)
    grid = pd.DataFrame({"dose": np.linspace(-2.8, 2.8, 50)})
    assert np.abs(posterior.predict(grid).mean - np.sin(grid["dose"])).mean() < 0.08
    assert "collapsed" not in str(posterior.diagnose().findings)


def test_ordinary_columns_have_no_wild_cells():
    rng = np.random.default_rng(0)
    columns = [rng.normal(size=500), rng.lognormal(size=500), rng.random(500) < 0.01]
    columns += [rng.poisson(0.1, 500), rng.exponential(size=500) * (rng.random(500) < 0.05)]
    assert not wild_cells(np.column_stack(columns)).any()


def test_rows_beyond_the_data_are_marked_and_far_ones_warn(tmp_path):
    t = np.linspace(-1, 1, 100)
    X = pd.DataFrame({"a": t, "b": t + 0.1 * np.sin(40 * t)})
    quiet_fit(MLP(()), X, t, QUICK["laplace"]).save(tmp_path / "fit")
    posterior = load(tmp_path / "fit")
    with warnings.catch_warnings(action="error"):
        assert not posterior.predict(X).outside.any()
        new = pd.DataFrame({"a": [0, 1.2, 0.8], "b": [0, 1.1, -0.8]})
        assert posterior.predict(new).outside.tolist() == [False, True, True]
    with pytest.warns(DataWarning, match="far beyond.*column 'b' is 50"):
        assert posterior.predict(new.assign(b=50)).outside.all()


@dataclass(frozen=True)
class Shrunk:
    """The exact posterior, with its sd multiplied by `factor`."""

    factor: float

    def run(self, target, *, generator, progress):
        design = torch.cat([target.x, torch.ones(target.rows, 1)], dim=1)
        covariance = torch.linalg.inv(design.T @ design / 0.25 + torch.eye(target.dim))
        noise = torch.randn(1, 1000, target.dim, generator=generator)
        offsets = self.factor * noise @ torch.linalg.cholesky(covariance).T
        return Draws(covariance @ design.T @ target.y / 0.25 + offsets, kind="independent")


@pytest.mark.parametrize(
    ("factor", "expected", "verdict"), [(1, 0.9, "good"), (0.25, 0.319, "unreliable")]
)
def test_the_check_finds_the_coverage_that_theory_gives(factor, expected, verdict):
    X, y = linear(inputs=8)
    exact, posterior = (
        quiet_fit(CONJUGATE, X, y, Shrunk(f), standardize=False) for f in (1, factor)
    )
    check = posterior.check(trials=60, truth=exact)
    assert check.coverage == pytest.approx(expected, abs=0.05)
    assert check.verdict == verdict
    assert f"held the truth at {check.coverage:.0%} of rows" in check.summary
    assert "cannot see" in check.summary


@pytest.mark.parametrize("classes", [2, 3])
def test_the_check_takes_classes(classes):
    X, y = linear(rows=150)
    labels = np.array(["a", "b", "c"])[np.digitize(y, [0, 2][: classes - 1])]
    labels[::4] = np.random.default_rng(0).permutation(labels[::4])
    model = MLP((), prior="normal")
    laplace = quiet_fit(model, X, labels, Laplace())
    assert laplace.check(trials=30).coverage > 0.75
    assert quiet_fit(model, X, labels, QUICK["map"]).check(trials=1, truth=laplace).coverage == 0


@pytest.mark.parametrize("likelihood", ["gamma", "hurdle", "poisson", "categorical", "tasks"])
def test_the_truths_are_the_models_own_draws_under_any_likelihood(likelihood):
    X, y = linear()
    y = {
        "gamma": np.exp(y / 3),
        "hurdle": y.clip(min=0),
        "poisson": np.abs(y).round(),
        "categorical": np.digitize(y, [0, 2]),
        "tasks": pd.DataFrame({"a": y, "b": y > 0}),
    }[likelihood]
    likelihood = {"a": "gaussian", "b": "bernoulli"} if likelihood == "tasks" else likelihood
    posterior = quiet_fit(MLP((3,), likelihood=likelihood), X, y, QUICK["map"])
    first, second = posterior._checker.truths(2, posterior._state)
    own = posterior.predict(X[first.rows]).function_draws
    own = np.dstack(list(own.values())) if isinstance(own, dict) else own
    for truth in (first, second):
        np.testing.assert_allclose(truth.function.ravel(), own.ravel(), rtol=1e-4, atol=1e-5)
    assert not first.targets.equals(second.targets)
    assert "says nothing of whether the model" in posterior.check(trials=1, truth=posterior).summary


def test_a_tempered_fit_is_not_told_that_its_likelihood_is_wrong():
    X, y = linear(400)
    model = MLP((), prior="normal", likelihood=Gaussian(0.1))
    plain, tempered = (
        quiet_fit(model, X, y, Laplace(temperature=each)).diagnose() for each in (1, 3)
    )
    assert [each.scope for each in plain.faults] == ["model"] and "- Model: " in str(plain)
    assert [each.code for each in tempered.faults] == ["tempered_misfit"]
    assert "- Method: " in str(tempered) and "(temperature 3)" in tempered.findings[0]


def test_draws_of_the_prior_are_no_fit_without_a_fault():
    told = str(quiet_fit(CONJUGATE, *linear(), PriorPredictive(draws=20)).diagnose())
    assert "no fault found" not in told.lower() and "draws from the prior" in told


def test_the_check_refuses_what_it_cannot_do(tmp_path):
    X, y = linear()
    posterior = quiet_fit(CONJUGATE, X, y, QUICK["map"])
    posterior.save(tmp_path / "fit")
    with pytest.raises(ValueError, match="loaded fit"):
        load(tmp_path / "fit").check()
    with pytest.raises(ValueError, match="trials=0"):
        posterior.check(trials=0)
    with pytest.raises(ValueError, match="expected a Posterior"):
        posterior.check(truth="nuts")
    with pytest.raises(ValueError, match="pseudo-likelihood"):
        quiet_fit(MLP((), likelihood="hinge"), X, y > 0, QUICK["map"]).check()


def test_the_order_of_rows_with_tied_inputs_is_no_structure():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(0, 12, 2000), rng.random((2000, 5)) < 0.4])
    y = rng.random(2000) < 0.04 + 0.008 * X[:, 0]
    order = np.argsort(y, kind="stable")
    state = quiet_fit(MLP(()), X[order], y[order], QUICK["laplace"])._state
    assert min(residual_structure(*distinct_residuals(state))).p > 0.001
