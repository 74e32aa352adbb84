"""Predictive checks: a wrong model fails one that names its cause, and its right twin passes."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import scipy.signal
import scipy.special
import scipy.stats
from cases import (
    QUICK,
    ROUGH,
    exact_linear_posterior,
    linear,
    mostly_slow,
    quiet_fit,
    regression_function,
    with_ones,
)

from ppl_mlp import MCLMC, MLP, FitWarning, PriorPredictive, load
from ppl_mlp.diagnostics.checks.censoring import kaplan_meier
from ppl_mlp.diagnostics.checks.replicates import replicate
from ppl_mlp.diagnostics.checks.rows import CheckedRows
from ppl_mlp.likelihoods import Gaussian, Hurdle
from ppl_mlp.priors import Normal

SAMPLER = MCLMC(chains=4, warmup=100, draws=100, steps=20)
ROWS = 500
RANDOM = np.random.default_rng(0)
X = pd.DataFrame({"x": RANDOM.normal(size=ROWS)})
F, (NOISE, OTHER) = 0.6 * X["x"].to_numpy(), RANDOM.normal(size=(2, ROWS))
AMOUNTS, TIMES = RANDOM.gamma(0.5, 2 * np.exp(F)), np.exp(F + NOISE)
YEARS, LIMITS = RANDOM.uniform(0.05, 2, ROWS), RANDOM.uniform(0, 6, ROWS)
DRIFT = scipy.signal.lfilter([0.7], [1, -0.7], NOISE)
SHUFFLED, TWICE = RANDOM.permutation(ROWS), RANDOM.permutation(ROWS) // 2
DATED = X.assign(day=pd.date_range("2020", periods=ROWS)).iloc[SHUFFLED]
TRIALS = RANDOM.integers(5, 30, ROWS)
SHARES = RANDOM.binomial(TRIALS, scipy.special.expit(F)) / TRIALS
COUNTS = RANDOM.poisson(5 * np.exp(F)) * (RANDOM.random(ROWS) > 0.3)
SPREAD_OUT = RANDOM.poisson(RANDOM.gamma(2, 10 * np.exp(F)))
CLAIMS = RANDOM.gamma(2 * RANDOM.poisson(YEARS * np.exp(F)))
CHANCES, CENSORING = RANDOM.random(ROWS), {"censored": TIMES > LIMITS}


def case(likelihood, y, X=X, **options):
    return lambda: quiet_fit(MLP((), likelihood=likelihood), X, y, SAMPLER, **options)


# The check that must fail, words of its finding, the wrong model, and its right twin.
PAIRS = {
    "total": ('"gamma"', case("log_normal", AMOUNTS), case("gamma", AMOUNTS)),
    "share below 0": ('"log_normal"', case("gaussian", TIMES), case("log_normal", TIMES)),
    "share of zeros": ("Hurdle(", case("poisson", COUNTS), case(Hurdle("poisson"), COUNTS)),
    "share of zeros, low exposure": (
        'link="poisson"',
        case("hurdle", CLAIMS, exposure=YEARS),
        case(Hurdle(link="poisson"), CLAIMS, exposure=YEARS),
    ),
    "share that outlast": (
        '"weibull"',
        case("gaussian", np.minimum(TIMES, LIMITS), **CENSORING),
        case("log_normal", np.minimum(TIMES, LIMITS), **CENSORING),
    ),
    "coverage of 90%": (
        '"negative_binomial"',
        case("poisson", SPREAD_OUT),
        case("negative_binomial", SPREAD_OUT),
    ),
    "class frequency": (
        "hidden layer",
        case("bernoulli", scipy.special.expit(5 * F**2 + 4 * F - 1) > CHANCES),
        case("bernoulli", scipy.special.expit(3 * F) > CHANCES),
    ),
    "in row order": ("err together", case("gaussian", F + DRIFT), case("gaussian", F + NOISE)),
    "in time order": (
        "err together",
        case("gaussian", (F + DRIFT)[SHUFFLED], DATED, whiten=True),
        case("gaussian", (F + NOISE)[SHUFFLED], DATED, whiten=True),
    ),
    "residuals of a and b": (
        "noise as independent",
        case("gaussian", pd.DataFrame({"a": F + NOISE, "b": 2 * NOISE + OTHER - F})),
        case("gaussian", pd.DataFrame({"a": F + NOISE, "b": OTHER - F})),
    ),
    "identical targets": (
        "duplicate rows",
        case("gaussian", (F + NOISE)[TWICE], X.iloc[TWICE]),
        case("gaussian", F[TWICE] + NOISE, X.iloc[TWICE]),
    ),
    "repeated inputs": (
        '"bernoulli"',
        case("gaussian", SHARES, weights=TRIALS),
        case("bernoulli", SHARES, weights=TRIALS),
    ),
}


def failed(posterior):
    checks = posterior.diagnose().checks
    return checks.index[~checks["passed"]].tolist()


@pytest.mark.parametrize("check", PAIRS)
def test_a_wrong_model_fails_with_its_cause_and_its_twin_passes(check):
    cause, wrong, right = PAIRS[check]
    with pytest.warns(FitWarning) as caught:
        posterior = wrong()
    assert any(check in name for name in failed(posterior))
    assert cause in posterior.diagnose().findings[0] and cause in str(caught[-1].message)
    assert "more chains" not in str(caught[-1].message) or check != "identical targets"
    assert right().diagnose().verdict == "good"


def test_the_table_holds_the_rows_own_statistics_and_is_saved(tmp_path):
    posterior = case("gaussian", TIMES)()
    checks = posterior.diagnose().checks
    assert list(checks) == ["observed", "expected", "lower", "upper", "passed"]
    assert checks["passed"].equals(checks["observed"].between(checks["lower"], checks["upper"]))
    assert checks.loc["total", "observed"] == pytest.approx(TIMES.sum(), rel=1e-5)
    below = posterior.predict(X).cdf(0).mean()
    assert checks.loc["share below 0", "expected"] == pytest.approx(below, abs=0.01)
    posterior.save(tmp_path / "fit")
    pd.testing.assert_frame_equal(load(tmp_path / "fit").diagnose().checks, checks)


def test_replicates_come_from_the_leave_one_out_predictions(monkeypatch):
    monkeypatch.setattr("ppl_mlp.diagnostics.checks.replicates._REPLICATES", 2000)
    x, y = linear(rows=40, inputs=5)
    model = MLP((), prior=Normal(1.0, fan_in=False), likelihood=Gaussian(0.5))
    posterior = quiet_fit(model, x, y, MCLMC(), standardize=False)
    design, exact = with_ones(x), []
    for row in range(40):
        others = np.arange(40) != row
        exact.append(design[row] @ exact_linear_posterior(design[others], y[others], 1.0, 0.5)[0])
    (column,) = replicate(posterior._state, CheckedRows.of(posterior._state))
    error, in_sample = (np.std(m - exact) for m in (column.prediction, posterior.predict(x).mean))
    assert error < 0.5 * in_sample


def test_kaplan_meier_matches_scipy_with_ties():
    times, is_event = np.minimum(TIMES, LIMITS).round(1), TIMES <= LIMITS
    ordered, survival = kaplan_meier(times, is_event, np.ones(ROWS))
    exact = scipy.stats.ecdf(scipy.stats.CensoredData.right_censored(times, ~is_event)).sf
    last = np.searchsorted(ordered, exact.quantiles, "right") - 1
    np.testing.assert_allclose(survival[last], exact.probabilities)


@pytest.mark.parametrize(
    "method", mostly_slow(QUICK, ["map", "laplace", "svi", "nuts", "smc", "ensemble"])
)
def test_every_method_is_checked(method):
    assert "share below 0" in failed(quiet_fit(MLP((2,)), X, TIMES, QUICK[method]))


def test_a_users_model_is_checked_and_advised_in_its_own_terms():
    posterior = quiet_fit(regression_function, X, TIMES, SAMPLER, standardize=True)
    assert "observed site, such as gamma or log normal" in posterior.diagnose().findings[0]


def test_a_model_that_cannot_be_sampled_or_is_the_prior_has_no_checks():
    class Unsampled(dist.Normal):
        def sample(self, sample_shape=()):
            if len(self.batch_shape) > 1:
                raise NotImplementedError
            return super().sample(sample_shape)

    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        pyro.sample("y", Unsampled(w[0] * x[:, 0] + w[1], 1.0), obs=y)

    assert quiet_fit(model, X, F + NOISE, ROUGH["svi"], standardize=True).diagnose().checks.empty
    assert quiet_fit(MLP(()), X, TIMES, PriorPredictive(draws=20)).diagnose().checks.empty


def test_each_task_is_checked_on_the_rows_that_it_has():
    y = pd.DataFrame({"cost": np.where(CHANCES < 0.3, np.nan, TIMES), "kind": F + OTHER > 0})
    names = failed(case({"cost": "gaussian", "kind": "bernoulli"}, y)())
    assert "cost: share below 0" in names and all(name.startswith("cost") for name in names)


@pytest.mark.parametrize(
    "right",
    [
        case("gaussian", np.sort(F + NOISE), X.iloc[np.argsort(F + NOISE)]),
        case(
            "categorical", np.digitize(np.sort(F + NOISE), [-1, 1]), X.iloc[np.argsort(F + NOISE)]
        ),
        case("gaussian", (F + NOISE).clip(min=0), censored=-1 * (F + NOISE < 0)),
        case("gaussian", (3 * (F + NOISE)).round()),
        case("gaussian", F + NOISE, weights=YEARS / YEARS.mean()),
    ],
    ids=["sorted", "sorted classes", "tobit", "rounded", "weights of mean 1"],
)
def test_harmless_forms_of_a_right_model_pass(right):
    assert not failed(right())


def test_a_long_table_of_few_inputs_and_classes_holds_no_duplicates():
    random = np.random.default_rng(1)
    x = random.integers(1500, size=(20_000, 1)) / 500
    y = random.random(20_000) < scipy.special.expit(x[:, 0] - 1)
    assert not failed(quiet_fit(MLP(()), x, y, ROUGH["svi"]))


def test_whole_weights_give_the_checks_of_repeated_rows():
    rows = pd.DataFrame({"x": X["x"].round(), "y": SPREAD_OUT // 10})
    table = rows.value_counts().reset_index()
    weighted = case("poisson", table["y"], table[["x"]], weights=table["count"])()
    found, expected = (
        p.diagnose().checks for p in (weighted, case("poisson", rows["y"], rows[["x"]])())
    )
    shared = ["total", "share of zeros", "share of repeated inputs with identical targets"]
    np.testing.assert_allclose(found.loc[shared].iloc[:, :2], expected.loc[shared].iloc[:, :2], 0.1)
    assert found["passed"].all() == expected["passed"].all()


def test_a_sampler_that_has_not_converged_is_blamed_before_the_model():
    method = MCLMC(chains=4, warmup=0, draws=30, steps=1, warm_start=20)
    posterior = quiet_fit(MLP(()), X, F + NOISE, method)
    assert failed(posterior) and "predictive check" not in posterior.diagnose().findings[0]


def test_the_gravest_check_of_each_target_is_reported():
    y = pd.DataFrame({"cost": TIMES, "visits": SPREAD_OUT})
    diagnosis = case({"cost": "gaussian", "visits": "poisson"}, y)().diagnose()
    assert diagnosis.verdict == "unreliable"
    for advice in ("'cost', try \"gamma\"", "'visits', try \"negative_binomial\""):
        assert any(advice in finding for finding in diagnosis.findings)


def test_serial_correlation_shows_in_a_dated_panel_and_under_weights():
    panel = X.assign(year=np.tile(pd.date_range("2000", periods=25, freq="YS"), 20))
    for wrong in (
        case("gaussian", F + DRIFT, panel),
        case("gaussian", F + DRIFT, weights=1 + np.arange(ROWS) % 2),
    ):
        assert "lag-1 correlation of residuals, in row order" in failed(wrong())


def test_rows_sorted_within_their_cells_are_no_time_series():
    table = pd.DataFrame({"cell": np.arange(ROWS) // 25, "y": NOISE}).sort_values(["cell", "y"])
    assert not failed(case("gaussian", table["y"], table[["cell"]])())


def test_a_floor_at_zero_is_judged_by_the_share_of_zeros():
    y = (5 * F + 4 + 0.3 * NOISE).clip(min=0)
    for likelihood, check in (
        (Gaussian(), "share below 0"),
        (Gaussian(nonnegative=True), "share of zeros"),
    ):
        names = case(likelihood, y)().diagnose().checks.index
        assert check in names and ("share below 0" in names) != likelihood.nonnegative
