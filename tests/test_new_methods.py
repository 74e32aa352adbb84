"""SMC against closed forms and quadrature; what is particular to SWAG, dropout, NUTS and PSIS."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import scipy.linalg
import scipy.stats
import torch
from cases import (
    QUICK,
    ROOT,
    ROUGH,
    exact_linear_posterior,
    linear,
    quiet_fit,
    seeded,
    sine,
    target_of,
    with_ones,
)

from ppl_mlp import MLP, NUTS, SMC, SWAG, Dropout, Laplace, PriorPredictive, Search, compare
from ppl_mlp.density import State
from ppl_mlp.diagnostics.loo import highest_k, psis_loo
from ppl_mlp.inference.mcmc.nuts_tree import nuts_tree
from ppl_mlp.likelihoods import Gaussian
from ppl_mlp.priors import Normal

X, Y = linear(rows=30)
CONJUGATE = MLP((), prior=Normal(0.7, fan_in=False), likelihood=Gaussian(0.5))


@pytest.mark.parametrize("tilt", [0.0, -0.8], ids=["plain", "factor"])
def test_smc_weighs_two_unequal_modes(tilt):
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.5, 1.0))
        pyro.factor("tilt", tilt * w)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(w**2 * x[:, 0], 0.3), obs=y)

    y, grid = (
        1.44 * X[:, 0] + 0.3 * np.random.default_rng(1).normal(size=30),
        np.linspace(-3, 3, 6001),
    )
    logs = scipy.stats.norm.logpdf(y, grid[:, None] ** 2 * X[:, 0], 0.3).sum(1)
    masses = np.exp(logs + scipy.stats.norm.logpdf(grid, 0.5) + tilt * grid) * 1e-3
    posterior = quiet_fit(model, X[:, :1], y, SMC(runs=4, particles=2500, moves=2, steps=4))
    assert posterior.log_evidence == pytest.approx(np.log(masses.sum()), abs=0.15)
    share = masses[grid > 0].sum() / masses.sum()
    assert np.mean(posterior.draws["w"] > 0) == pytest.approx(share, abs=0.05)


ROW_PRIORS = {
    "prior of x": lambda x, y: (x.square().sum() ** -0.5, 0.0),
    "prior of len(x)": lambda x, y: (len(x) ** -0.5, 0.0),
    "factor of x": lambda x, y: (0.3, 0.1 * x.abs().sum()),
    "factor of y": lambda x, y: (0.3, 0.0 if y is None else 0.1 * y.abs().sum()),
}
"""Each gives the prior's sd, and the slope of a factor."""


def with_row_prior(name):
    def model(x, y=None):
        sd, tilt = ROW_PRIORS[name](x, y)
        w = pyro.sample("w", dist.Normal(0.0, sd))
        pyro.factor("tilt", tilt * w)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(w * x[:, 0], 2.0), obs=y)

    return model


def row_prior(name, w, x, y):
    sd, tilt = map(float, ROW_PRIORS[name](torch.as_tensor(x), torch.as_tensor(y)))
    return scipy.stats.norm.logpdf(w, 0, sd) + tilt * w


@pytest.mark.parametrize("name", ROW_PRIORS)
def test_the_evidence_has_the_prior_of_all_the_rows(name):
    x, grid = X[:, :1], np.linspace(-3, 3, 6001)
    logs = scipy.stats.norm.logpdf(Y, grid[:, None] * x[:, 0], 2.0).sum(1)
    exact = np.log(np.exp(logs + row_prior(name, grid, x, Y)).sum() * 1e-3)
    laplace = Laplace(optimizer="newton", steps=3, starts=1, polish=False, draws=20)
    methods = {0.15: SMC(runs=4, particles=500, moves=2, steps=2), 0.01: laplace}
    for tolerance, method in methods.items():
        posterior = quiet_fit(with_row_prior(name), x, Y, method, standardize=False)
        assert posterior.log_evidence == pytest.approx(exact, abs=tolerance)


@pytest.mark.parametrize("name", ROW_PRIORS)
def test_a_target_has_the_prior_of_its_own_rows(name):
    whole = target_of(with_row_prior(name), X[:, :1], Y, standardize=False)
    position = torch.tensor([[0.3], [-0.2]])
    with whole.validating(seeded()) as parts:
        for target in (*parts, whole):
            exact = row_prior(name, position[:, 0].numpy(), target.x, target.y)
            np.testing.assert_allclose(target.log_prior(position), exact, atol=1e-5)
            np.testing.assert_allclose(target.prior_value_and_grad(position)[0], exact, atol=1e-5)


def test_draws_have_the_support_that_all_the_rows_give():
    def model(x, y=None):
        sd = pyro.sample("sd", dist.Uniform(len(x) / 10, len(x) / 5))
        w = pyro.sample("w", dist.Normal(0.0, sd))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(w * x[:, 0], 2.0), obs=y)

    prior = quiet_fit(model, X, Y, PriorPredictive(draws=200), standardize=False)
    posterior = quiet_fit(model, X, Y, ROUGH["laplace"], standardize=False)
    quiet_fit(model, X[:10], Y[:10], ROUGH["map"], standardize=False, start=posterior)
    assert 3 < posterior.draws["sd"].min() < posterior.draws["sd"].max() < 6
    for draws in (prior.draws, posterior.to_arviz().prior):
        sd, w = np.ravel(draws["sd"]), np.ravel(draws["w"])
        assert scipy.stats.kstest(sd, "uniform", (3, 3)).pvalue > 0.001
        assert scipy.stats.kstest(w / sd, "norm").pvalue > 0.001


def test_smc_says_when_its_particles_have_collapsed():
    posterior = quiet_fit(MLP((8,)), *sine(200, 0.02), SMC(particles=16, ess=0.2, moves=1, steps=1))
    assert posterior.diagnose().verdict == "unreliable"
    assert any("particles have collapsed" in text for text in posterior.diagnose().findings)


def test_smcs_standard_error_holds_when_few_runs_agree_by_chance():
    exact = exact_linear_posterior(with_ones(X), Y, 0.7, 0.5)[2]
    for seed in range(15):
        method = SMC(runs=2, particles=128)
        posterior = quiet_fit(CONJUGATE, X, Y, method, standardize=False, seed=seed)
        assert abs(posterior.log_evidence - exact) < 5 * posterior.log_evidence_se < 2


def test_search_and_compare_use_smcs_evidence():
    priors, method = (
        [Normal(sd, fan_in=False) for sd in (0.03, 0.7, 50)],
        SMC(runs=2, particles=64, steps=4),
    )
    tune = Search(prior=priors, by="evidence")
    posterior = quiet_fit(CONJUGATE, X, Y, method, tune=tune, standardize=False)
    assert posterior.model.prior == priors[1]
    assert posterior.tuning["score"][1] == posterior.log_evidence
    table = compare(CONJUGATE, X, Y, methods=[method, QUICK["laplace"]], progress=False).table
    assert table.loc["smc", "log_evidence"] == pytest.approx(
        table.loc["laplace", "log_evidence"], abs=0.5
    )
    assert table.loc["laplace", "spread"] == pytest.approx(1, abs=0.15)


def test_swag_says_when_sgd_diverges():
    method = SWAG(steps=100, sgd_steps=200, sgd_rate=50.0, draws=20)
    assert "Lower `sgd_rate`" in " ".join(quiet_fit(CONJUGATE, X, Y, method).diagnose().findings)


@pytest.mark.parametrize(("units", "doubted"), [(2, False), (40, True)])
def test_smc_doubts_its_standard_error_on_a_large_network(units, doubted):
    method = SMC(runs=2, particles=8, ess=0.2, moves=1, steps=1)
    diagnosis = quiet_fit(MLP((units,)), *sine(10), method).diagnose()
    assert ("real error may be larger" in " ".join(diagnosis.notes)) == doubted


def test_dropouts_band_has_width_when_few_units_would_be_dropped():
    x, y = sine(200, noise=0.02)
    posterior = quiet_fit(
        MLP((16,)),
        x,
        y,
        Dropout(steps=200, warm_start=500, draws=400, trials=(0.002, 0.01), starts=1),
    )
    prediction = posterior.predict(x)
    low, high = np.quantile(prediction.function_draws, [0.05, 0.95], axis=0)
    np.testing.assert_allclose(high - low, 3.29 * prediction.epistemic_std, rtol=0.2)


def test_dropout_cannot_escape_its_noise_through_the_skip_connection():
    x, y = linear(60, inputs=1)
    method = Dropout(rate=0.1, steps=500, warm_start=300, starts=1)
    posterior = quiet_fit(MLP((4,), skip="all", prior="normal"), x, y, method)
    slopes = posterior.draws["output_from_input"].ravel()
    assert slopes.std() / abs(slopes.mean()) == pytest.approx((0.1 / 0.9) ** 0.5, rel=0.2)


def test_dropout_fits_a_clean_signal_that_a_loose_start_calls_noise():
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 3, 150) * rng.choice([-1, 1], 150)
    truth = np.sin(2 * x) + x / 2
    posterior = quiet_fit(MLP((8,)), x, truth + 0.15 * rng.normal(size=150), Dropout(steps=100))
    assert np.sqrt(np.mean((posterior.predict(x).mean - truth) ** 2)) < 0.15


def test_dropout_chooses_its_rate_from_the_start_that_found_the_signal():
    """From the loose start all rates tie; from the close one, a high rate underfits."""
    table = pd.read_csv(ROOT / "examples" / "gap.csv")
    options = {"methods": [Dropout(steps=300)], "test": 0.3, "progress": False}
    study = compare(MLP((8,)), table[["x"]], table["y"], **options)
    assert study.table["rmse"].item() < 0.3  # The samplers reach 0.22, and a straight line 0.59.


@pytest.mark.parametrize("noise", [0.02, 0.5])
def test_dropouts_noise_is_the_larger_of_the_training_and_the_validation_rows(noise):
    method, held_out = Dropout(rate=0.01, steps=100, warm_start=400), sine(200, noise, seed=1)
    posterior = quiet_fit(MLP((10,)), *sine(300, 0.2), method, validation=held_out)
    found = np.median(posterior.predict(held_out[0]).aleatoric_std)
    assert found == pytest.approx(max(noise, 0.2), rel=0.2)


@pytest.mark.parametrize("units", [20, 60, 200, 300])
def test_dropout_scores_its_rates_with_any_number_of_units(units):
    posterior = quiet_fit(
        MLP((units,)), X, Y, Dropout(steps=2, warm_start=2, starts=1, trials=(0.01, 0.4))
    )
    assert np.isfinite(posterior.predict(X).log_prob(Y)).all()


class StandardNormal:
    loops = {}  # noqa: RUF012

    def state(self, position):
        return State(position, -0.5 * position.double().square().sum(1), -position)


@pytest.mark.parametrize("step_size", [0.40, 0.42, 0.44])
def test_nuts_sees_a_turn_between_subtrees(step_size):
    """Half a period is 8 steps, so a tree needs 7 or 15; a missed turn runs on for dozens."""
    target, generator = StandardNormal(), seeded()
    position, momentum = torch.randn(2, 100, 200, generator=generator)
    uniforms = torch.rand(100, 8, 3, generator=generator)
    stride = torch.full_like(position, step_size)
    _, info = nuts_tree(target, target.state(position), momentum, stride, uniforms, 1000.0)
    assert info.n_steps.max() <= 15


def test_loo_takes_arvizs_threshold_and_relative_efficiency():
    import arviz

    posterior = quiet_fit(CONJUGATE, X, Y, NUTS(warmup=100, draws=60, max_depth=2))
    data = posterior.to_arviz()
    likelihoods = np.exp(data.log_likelihood["y"].to_numpy())
    r_eff = np.mean([arviz.ess(likelihoods[..., row], method="mean") for row in range(30)]) / 240
    theirs = arviz.loo(data, reff=r_eff, pointwise=True)
    assert highest_k(240) == pytest.approx(theirs.good_k)
    assert psis_loo(posterior._state).pareto_k == pytest.approx(
        float(theirs.pareto_k.max()), abs=0.01
    )
