"""Binomial, Beta, MultivariateGaussian and the kinds of weights, against SciPy and algebra."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.special
import scipy.stats
from cases import quiet_fit
from typer.testing import CliRunner

from ppl_mlp import MCLMC, MLP, DataWarning, Laplace, compare, likelihoods, load, plots, priors
from ppl_mlp.cli import app
from ppl_mlp.estimators import BayesianMLPRegressor

ROWS = 300
RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(ROWS, 2)), columns=["a", "b"])
DESIGN = np.column_stack([np.ones(ROWS), X])
MEAN = DESIGN @ [-0.5, 0.8, -0.4]
TRIALS = RANDOM.integers(1, 30, ROWS)
SUCCESSES = RANDOM.binomial(TRIALS, scipy.special.expit(MEAN))
SHARES = RANDOM.beta(8 * scipy.special.expit(MEAN), 8 * scipy.special.expit(-MEAN))
WEIGHTS = 50 * np.exp(0.6 * RANDOM.normal(size=ROWS) + 0.4 * X["a"].to_numpy())
NOISE = RANDOM.normal(size=(ROWS, 3))
QUICK = Laplace(steps=60, starts=1, rounds=4)
SAMPLER = MCLMC(chains=4, warmup=100, draws=250, steps=6)


def linear(likelihood="auto"):
    return MLP((), prior=priors.Normal(10.0, fan_in=False), likelihood=likelihood)


def assert_agrees(draws, coefficients, covariance):
    se = np.einsum("ri,ij,rj->r", DESIGN, covariance, DESIGN) ** 0.5
    assert (np.abs(draws.mean(0) - DESIGN @ coefficients) < 0.15 * se).all()
    np.testing.assert_allclose(draws.std(0), se, rtol=0.15)


def weighted_least_squares(y):
    bread = np.linalg.inv(DESIGN.T * WEIGHTS @ DESIGN)
    best = bread @ (DESIGN.T * WEIGHTS @ y)
    return best, y - DESIGN @ best, bread


def reloaded(posterior, folder):
    posterior.save(folder / "a.fit")
    return load(folder / "a.fit")


@pytest.mark.parametrize("method", [QUICK, SAMPLER], ids=["laplace", "mclmc"])
def test_trials_give_a_binomial_regression(method, tmp_path):
    table = X.assign(n=TRIALS)
    posterior = quiet_fit(linear(), table, SUCCESSES, method, trials="n")
    assert posterior.gradient_path == "fused"
    best = np.zeros(3)
    for _ in range(10):
        p = scipy.special.expit(DESIGN @ best)
        covariance = np.linalg.inv(DESIGN.T * (TRIALS * p * (1 - p)) @ DESIGN)
        best += covariance @ DESIGN.T @ (SUCCESSES - TRIALS * p)
    p = posterior.predict(X, trials=1).function_draws
    assert_agrees(scipy.special.logit(p), best, covariance)
    assert posterior.diagnose().checks["passed"].all()

    prediction, y = reloaded(posterior, tmp_path).predict(table[:20]), SUCCESSES[:20]
    exact = scipy.stats.binom(TRIALS[:20], p[:, :20])
    np.testing.assert_allclose(prediction.log_prob(y), np.log(exact.pmf(y).mean(0)), atol=1e-6)
    np.testing.assert_allclose(prediction.cdf(y), exact.cdf(y).mean(0), atol=1e-6)
    above = np.exp(prediction.log_prob(y, censored=1))
    np.testing.assert_allclose(above, exact.sf(y).mean(0), atol=1e-4)
    upper = prediction.quantile(0.9)
    assert ((exact.cdf(upper).mean(0) >= 0.9) & (exact.cdf(upper - 1).mean(0) < 0.9)).all()
    effect = posterior.effect("a", X[:1], values=[X["a"][0]])["mean"].iloc[0]
    assert effect == pytest.approx(p[:, 0].mean())
    with pytest.warns(DataWarning, match="more successes than trials"):
        assert (prediction.log_prob(TRIALS[:20] + 1) == -np.inf).all()


def test_beta_agrees_with_maximum_likelihood(tmp_path):
    def loss(at):
        mean, total = scipy.special.expit(DESIGN @ at[:3]), np.exp(at[3])
        return -scipy.stats.beta.logpdf(SHARES, total * mean, total * (1 - mean)).sum()

    best, steps = scipy.optimize.minimize(loss, np.zeros(4)).x, 1e-3 * np.eye(4)
    hessian = [
        [
            loss(best + a + b) - loss(best + a - b) - loss(best - a + b) + loss(best - a - b)
            for a in steps
        ]
        for b in steps
    ]
    posterior = quiet_fit(linear("beta"), X, SHARES, SAMPLER)
    assert posterior.gradient_path == "fused"
    mean = posterior.predict(X).function_draws
    assert_agrees(scipy.special.logit(mean), best[:3], 4e-6 * np.linalg.inv(hessian)[:3, :3])
    total, y = posterior.draws["concentration"].reshape(-1, 1), SHARES[:5]
    exact = scipy.stats.beta(total * mean[:, :5], total * (1 - mean[:, :5]))
    prediction = reloaded(posterior, tmp_path).predict(X[:5])
    np.testing.assert_allclose(exact.cdf(prediction.quantile(0.05)).mean(0), 0.05, atol=1e-5)
    below = np.exp(prediction.log_prob(y, censored=-1))
    np.testing.assert_allclose(below, exact.cdf(y).mean(0), atol=1e-4)
    with pytest.warns(DataWarning, match="strictly between"):
        assert np.isinf(prediction.log_prob([0, 1, 0.5, 0.5, 2])).tolist() == [1, 1, 0, 0, 1]


def test_multivariate_noise_is_correlated(tmp_path):
    root = np.linalg.cholesky([[1, 0.8, -0.5], [0.8, 1, -0.2], [-0.5, -0.2, 1]])
    y = (MEAN[:, None] + NOISE @ root.T) * [1, 10, 100]
    residuals = y - DESIGN @ np.linalg.lstsq(DESIGN, y)[0]
    posterior = quiet_fit(linear("multivariate_gaussian"), X, y, MCLMC(chains=4, draws=100))
    assert posterior.gradient_path == "fused"
    assert posterior.diagnose().checks["passed"].all()
    expected = np.corrcoef(residuals.T)
    found = posterior.draws["correlation"].mean((0, 1))
    np.testing.assert_allclose(found, expected[np.tril_indices(3, -1)], atol=0.02)
    listed = posterior.coefficients()["mean"]["correlation with 0", 2]
    assert listed == pytest.approx(expected[0, 2], abs=0.02)
    prediction = reloaded(posterior, tmp_path).predict(X)
    noise = (prediction.sample(50) - prediction.mean).reshape(-1, 3)
    np.testing.assert_allclose(np.corrcoef(noise.T), expected, atol=0.03)
    exact = scipy.stats.multivariate_normal(cov=np.cov(residuals.T)).logpdf(residuals)
    assert prediction.log_prob(y).mean() == pytest.approx(exact.mean(), abs=0.02)
    independent = quiet_fit(linear(), X, y, QUICK).diagnose()
    assert "multivariate_gaussian" in " ".join(independent.findings)


@pytest.mark.parametrize("method", [QUICK, SAMPLER], ids=["laplace", "mclmc"])
def test_sampling_weights_give_a_sandwich(method):
    y = MEAN + NOISE[:, 0] * (WEIGHTS / 50) ** 0.7
    best, residuals, bread = weighted_least_squares(y)
    sandwich = bread @ (DESIGN.T * (WEIGHTS * residuals) ** 2 @ DESIGN) @ bread
    kish = bread * np.average(residuals**2, weights=WEIGHTS) * (WEIGHTS @ WEIGHTS) / WEIGHTS.sum()
    with pytest.raises(AssertionError):  # Kish's effective size alone would not do.
        assert_agrees(RANDOM.multivariate_normal(best, kish, 4000) @ DESIGN.T, best, sandwich)
    first, second = (
        quiet_fit(linear(), X, y, method, weights=scale * WEIGHTS, weight_type="sampling")
        for scale in (1, 2**-12)
    )
    assert_agrees(first.predict(X).function_draws, best, sandwich)
    np.testing.assert_allclose(first.predict(X).std, second.predict(X).std, rtol=1e-6)
    assert "Sampling weights" in first.account and first.log_evidence is None


def test_a_linear_term_beside_a_monotone_network_gets_its_sandwich():
    y = MEAN + NOISE[:, 0] * (0.2 + X["b"].to_numpy() ** 2)
    _, residuals, bread = weighted_least_squares(y)
    sandwich = bread @ (DESIGN.T * (WEIGHTS * residuals) ** 2 @ DESIGN) @ bread
    model = MLP((4,), linear=["b"], monotone={"a": 1})
    posterior = quiet_fit(model, X, y, SAMPLER, weights=WEIGHTS, weight_type="sampling")
    assert posterior.coefficients()["sd"]["b"] == pytest.approx(sandwich[2, 2] ** 0.5, rel=0.15)
    along = pd.DataFrame({"a": np.linspace(-2, 2, 9), "b": 0.0})
    assert (np.diff(posterior.predict(along).function_draws) >= -1e-6).all()


def test_a_method_without_a_sandwich_warns():
    with pytest.warns(DataWarning, match="Kish"):
        quiet_fit(
            linear(),
            X,
            MEAN,
            replace(QUICK, curvature="diagonal"),
            weights=WEIGHTS,
            weight_type="sampling",
        )


@pytest.mark.parametrize("method", [QUICK, SAMPLER], ids=["laplace", "mclmc"])
def test_precision_weights_give_weighted_least_squares(method, tmp_path):
    y, table = MEAN + 5 * NOISE[:, 0] / WEIGHTS**0.5, X.assign(w=WEIGHTS)
    best, residuals, bread = weighted_least_squares(y)
    variance = WEIGHTS @ residuals**2 / (ROWS - 3)
    posterior = quiet_fit(linear(), table, y, method, weights="w", weight_type="precision")
    assert posterior.gradient_path == "fused"
    assert posterior.diagnose().checks["passed"].all()
    prediction = reloaded(posterior, tmp_path).predict(table)
    assert_agrees(prediction.function_draws, best, variance * bread)
    np.testing.assert_allclose(prediction.aleatoric_std, (variance / WEIGHTS) ** 0.5, rtol=0.02)
    np.testing.assert_allclose(posterior.predict(X, weights=WEIGHTS).std, prediction.std)
    with pytest.raises(ValueError, match="Pass weights="):
        posterior.predict(X)


def test_a_fixed_noise_is_that_of_weight_one():
    model = linear(likelihoods.Gaussian(2.0))
    posterior = quiet_fit(model, X, MEAN, QUICK, weights=WEIGHTS, weight_type="precision")
    np.testing.assert_allclose(posterior.predict(X, weights=16.0).aleatoric_std, 0.5, rtol=1e-6)


def test_comparisons_and_estimators_take_the_options():
    options = {"methods": {"laplace": QUICK}, "progress": False}
    table = compare(linear(), X, SUCCESSES, trials=TRIALS, **options).table
    exact = scipy.stats.binom.logpmf(SUCCESSES, TRIALS, scipy.special.expit(MEAN))
    assert table["lpd"].iloc[0] == pytest.approx(exact.mean(), abs=3 * exact.std() / 60**0.5)
    estimator = BayesianMLPRegressor((), prior="normal", method=QUICK)
    assert estimator.fit(X, SUCCESSES, trials=TRIALS).score(X, SUCCESSES, trials=TRIALS) > 0.7


@pytest.mark.parametrize(
    ("likelihood", "y", "options", "message"),
    [
        ("auto", SUCCESSES, {"trials": np.ones(ROWS)}, "at most the trials"),
        ("auto", SUCCESSES, {"trials": TRIALS + 0.5}, "a whole number from 1"),
        ("poisson", SUCCESSES, {"trials": TRIALS}, "Got trials with Poisson"),
        ("binomial", SUCCESSES, {}, "no trials were given"),
        ("beta", SUCCESSES / TRIALS, {}, "strictly between 0 and 1"),
        ("multivariate_gaussian", MEAN, {}, "two or more targets"),
        ("auto", MEAN, {"weight_type": "sampling"}, "without weights"),
        ("auto", MEAN, {"weights": WEIGHTS, "weight_type": "survey"}, "weight_type"),
        ("poisson", SUCCESSES, {"weights": WEIGHTS, "weight_type": "precision"}, "Poisson has no"),
    ],
)
def test_bad_input_is_refused(likelihood, y, options, message):
    with pytest.raises(ValueError, match=message):
        quiet_fit(linear(likelihood), X, y, QUICK, **options)


def test_the_command_line_takes_trials_and_a_weight_type(tmp_path):
    table, model, saved, out = (str(tmp_path / name) for name in ("t.csv", "m.toml", "f", "p.csv"))
    X.assign(n=TRIALS, w=WEIGHTS, y=SUCCESSES).to_csv(table, index=False)
    (tmp_path / "m.toml").write_text('name = "mlp"\nhidden = []\nprior = "normal"\n')
    options = ["--target", "y", "--trials", "n", "--weights", "w", "--weight-type", "sampling"]
    CliRunner().invoke(
        app, ["fit", table, *options, "--model", model, "--method", "laplace", "--out", saved]
    )
    assert "Sampling weights" in load(saved).account
    CliRunner().invoke(app, ["predict", saved, table, "--out", out])
    error = pd.read_csv(out)["mean"] / TRIALS - scipy.special.expit(MEAN)
    assert error.abs().mean() < 0.03


def test_contributions_and_bands_follow_each_rows_trials():
    table = X.assign(n=TRIALS)
    posterior = quiet_fit(MLP(()), table, SUCCESSES, replace(SAMPLER, draws=20), trials="n")
    rows = pd.DataFrame({"a": 0.5, "b": 1.0, "n": [2, 12]})
    found, means = posterior.contributions(rows[1:], rows[:1]), posterior.predict(rows).mean
    np.testing.assert_allclose(found[["a", "b", "n"]], [[0, 0, means[1] - means[0]]], atol=1e-5)
    drawn = plots.bands(posterior, table, SUCCESSES, along="a").lines[-1].get_ydata()
    np.testing.assert_allclose(np.sort(drawn), np.sort(SUCCESSES / TRIALS))


def test_an_odds_ratio_is_of_the_share_of_successes_and_never_of_a_count():
    table, brief = X.assign(n=TRIALS), replace(SAMPLER, draws=20)
    posterior = quiet_fit(MLP((), linear="a"), table, SUCCESSES, brief, trials="n")
    found = posterior.contrast("a", 0, 1, table[:1].assign(n=9), scale="odds_ratio")["mean"]
    assert np.log(found) == pytest.approx(posterior.coefficients()["mean"]["a"], abs=0.01)
    with pytest.raises(ValueError, match="predicts a count"):
        counts = quiet_fit(MLP((), likelihood="poisson"), X, SUCCESSES // 12, brief)
        counts.contrast("a", 0, 1, X, scale="odds_ratio")


def test_a_threshold_without_the_rows_precisions_is_warned_of():
    posterior = quiet_fit(
        MLP(()), X, MEAN + NOISE[:, 0], QUICK, weights=WEIGHTS, weight_type="precision"
    )
    with pytest.warns(DataWarning, match="no precision weights"):
        posterior.contrast("a", 0, 1, X, above=0)
