"""Weights, offsets, exposure and censoring, against repeated rows, closed forms and SciPy."""

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import scipy.optimize
import scipy.stats
import torch
from cases import (
    QUICK,
    SILENT,
    exact_linear_posterior,
    linear,
    quiet_fit,
    regression_function,
    seeded,
    target_of,
    with_ones,
)
from pyro.infer.autoguide import AutoMultivariateNormal
from torch import nn

from ppl_mlp import MLP, NUTS, Laplace, Network, PyroSVI, compare, likelihoods, load
from ppl_mlp.backends.selection import select_backend
from ppl_mlp.diagnostics.loo import psis_loo
from ppl_mlp.estimators import BayesianMLPRegressor
from ppl_mlp.likelihoods.distributions import Censored
from ppl_mlp.likelihoods.tails import log_tail
from ppl_mlp.priors import Normal

X, Y = linear()
RNG = np.random.default_rng(0)
COPIES, SHIFT, SIDE = RNG.integers(4, size=60), RNG.normal(size=60), RNG.integers(-1, 2, 60)
COUNTS, AMOUNTS = RNG.poisson(np.exp(Y / 3)), np.exp(Y / 3)
CONJUGATE = MLP((), prior=Normal(1.0, fan_in=False), likelihood=likelihoods.Gaussian(0.5))
TARGETS = {
    "gaussian": Y,
    "heteroscedastic": Y,
    "student_t": Y,
    "laplace": Y,
    "bernoulli": Y > 0,
    "categorical": np.digitize(Y, [0, 2]),
    "hinge": Y > 0,
    "poisson": COUNTS,
    "negative_binomial": COUNTS,
    "gamma": AMOUNTS,
    "log_normal": AMOUNTS,
    "hurdle": AMOUNTS * (COUNTS > 0),
    "ordinal": np.digitize(Y, [-1, 0, 1, 2]),
}


class Shares(likelihoods.Likelihood):
    def distribution(self, heads, parameters):
        return dist.Beta(heads.squeeze(-1).exp(), 1.0)


def assert_same_density(ours, theirs):
    position = theirs.initial(3, seeded()) + 0.2 * torch.randn(3, theirs.dim, generator=seeded(1))
    (value, gradient), expected = (each.value_and_grad(position) for each in (ours, theirs))
    torch.testing.assert_close(value, expected[0], rtol=2e-5, atol=1e-3)
    torch.testing.assert_close(gradient, expected[1], rtol=0, atol=1e-4 * expected[1].abs().max())


def fast(target, path):
    found = select_backend(target, required=False, progress=SILENT)
    assert found.path == path, found.notes
    return found


@pytest.mark.parametrize("name", TARGETS)
def test_whole_weights_are_repeated_rows_on_every_path(name):
    model, y = MLP((3,), likelihood=name), TARGETS[name]
    repeated, weighted = (
        target_of(model, X.repeat(COPIES, 0), y.repeat(COPIES)),
        target_of(model, X, y, weights=COPIES),
    )
    assert_same_density(weighted, repeated)
    assert_same_density(fast(weighted, "fused"), repeated)


def test_weights_reach_a_users_function():
    repeated = target_of(regression_function, X.repeat(COPIES, 0), Y.repeat(COPIES))
    assert_same_density(
        fast(target_of(regression_function, X, Y, weights=COPIES), "compiled"), repeated
    )


@pytest.mark.parametrize("name", [name for name in TARGETS if name != "categorical"])
def test_offsets_are_fused(name):
    target = target_of(MLP((3,), likelihood=name), X, TARGETS[name], offset=SHIFT / 2)
    assert_same_density(fast(target, "fused"), target)


@pytest.mark.parametrize(
    "name",
    [
        *("gaussian", "heteroscedastic", "log_normal", "gamma"),
        *("student_t", "laplace", "poisson", "negative_binomial"),
    ],
)
def test_censored_rows_take_the_fused_path(name):
    options = {"censored": SIDE * (TARGETS[name] != 0), "weights": COPIES, "offset": SHIFT / 2}
    target = target_of(MLP((3,), likelihood=name), X, TARGETS[name], **options)
    assert_same_density(fast(target, "fused"), target)


def double(*values):
    return (torch.tensor(value, dtype=torch.float64) for value in values)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(dist.StudentT(*double(df, 1, 2)), scipy.stats.t(df, 1, 2)) for df in (2.1, 8, 300)]
    + [(dist.Gamma(*double(a, 2)), scipy.stats.gamma(a, scale=0.5)) for a in (0.3, 4, 900)]
    + [(dist.Poisson(*double(rate)), scipy.stats.poisson(rate)) for rate in (2, 500)]
    + [(dist.NegativeBinomial(*double(r, 0.9)), scipy.stats.nbinom(r, 0.1)) for r in (0.7, 30)]
    + [
        (dist.Laplace(*double(1, 2)), scipy.stats.laplace(1, 2)),
        (dist.LogNormal(*double(0, 2)), scipy.stats.lognorm(2)),
    ],
)
def test_tails_match_scipy(ours, theirs):
    values = theirs.ppf([1e-7, 0.01, 0.3, 0.5, 0.7, 0.99, 1 - 1e-7])
    values = values[values > 0] if ours.support.is_discrete else values
    below = theirs.logcdf(values - ours.support.is_discrete)
    for side, expected in ((1, theirs.logsf(values)), (-1, below)):
        censored = Censored(ours.expand(values.shape), torch.full(values.shape, side), log_tail)
        found = censored.log_prob(torch.tensor(values))
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "method",
    ["laplace", "nuts", "mclmc", PyroSVI(AutoMultivariateNormal, steps=1500, draws=400)],
    ids=str,
)
def test_weights_and_offsets_give_the_exact_posterior(method):
    posterior = quiet_fit(
        CONJUGATE, X, Y + SHIFT, method, weights=COPIES, offset=SHIFT, standardize=False
    )
    design, y = with_ones(X.repeat(COPIES, 0)), Y.repeat(COPIES)
    mean, precision, evidence = exact_linear_posterior(design, y, 1.0, 0.5)
    sd = np.einsum("ri,ij,rj->r", with_ones(X), np.linalg.inv(precision), with_ones(X)) ** 0.5
    prediction = posterior.predict(X, offset=SHIFT)
    assert np.abs((prediction.mean - SHIFT - with_ones(X) @ mean) / sd).max() < 0.3
    np.testing.assert_allclose(prediction.epistemic_std, sd, rtol=0.2)
    assert method != "laplace" or posterior.log_evidence == pytest.approx(evidence, abs=1e-2)


def test_loo_leaves_out_one_copy_of_a_weighted_row():
    fits = (
        quiet_fit(CONJUGATE, X, Y, "nuts", weights=COPIES),
        quiet_fit(CONJUGATE, X.repeat(COPIES, 0), Y.repeat(COPIES), "nuts"),
    )
    assert psis_loo(fits[0]._state).loo == pytest.approx(psis_loo(fits[1]._state).loo, abs=0.01)


@pytest.mark.parametrize("method", QUICK)
def test_an_offset_is_never_standardised(method):
    offset = 1000 + 300 * SHIFT
    posterior = quiet_fit(MLP((3,)), X, Y + offset, QUICK[method], offset=offset)
    np.testing.assert_allclose(
        posterior.predict(X, offset=7.5).mean - posterior.predict(X, offset=0).mean, 7.5
    )
    assert np.std(posterior.predict(X, offset=offset).mean - Y - offset) < 1


@pytest.mark.parametrize("method", ["laplace", "nuts"])
def test_a_censored_regression_matches_maximum_likelihood(method):
    x, y = linear(400, inputs=2)
    side, y = (y > 1).astype(int) - (y < -2), y.clip(-2, 1)

    def loss(w):
        z = (y - with_ones(x) @ w[:3]) / np.exp(w[3])
        return -np.where(
            side == 0, scipy.stats.norm.logpdf(z) - w[3], scipy.stats.norm.logcdf(-side * z)
        ).sum()

    best = scipy.optimize.minimize(loss, np.zeros(4)).x
    steps = 1e-3 * np.eye(4)
    hessian = [
        [
            loss(best + a + b) - loss(best + a - b) - loss(best - a + b) + loss(best - a - b)
            for a in steps
        ]
        for b in steps
    ]
    covariance, rows = np.linalg.inv(np.array(hessian) / 4e-6)[:3, :3], with_ones(x)[side == 0][:20]
    se = np.einsum("ri,ij,rj->r", rows, covariance, rows) ** 0.5
    posterior = quiet_fit(MLP((), prior=Normal(10.0)), x, y, method, censored=side)
    prediction = posterior.predict(rows[:, :2])
    assert np.abs((prediction.mean - rows @ best[:3]) / se).max() < 0.25
    np.testing.assert_allclose(prediction.epistemic_std, se, rtol=0.15)
    assert posterior.predict(x).log_prob(y, censored=side).sum() == pytest.approx(
        -loss(best), abs=2
    )
    assert not posterior.diagnose().findings


@pytest.fixture(scope="module")
def claims():
    rng = np.random.default_rng(1)
    table = pd.DataFrame(
        {
            "age": rng.normal(size=400),
            "years": rng.uniform(0.1, 30, 400),
            "n": rng.integers(1, 4, 400),
        }
    )
    return table, pd.Series(
        rng.poisson(table["years"] * np.exp(table["age"] / 2 - 1)), name="claims"
    )


def test_a_named_column_is_no_input_and_is_read_again(claims, tmp_path):
    table, y = claims
    quiet_fit(
        MLP(()), table, y, NUTS(chains=2, warmup=100, draws=200), exposure="years", weights="n"
    ).save(tmp_path / "fit")
    posterior = load(tmp_path / "fit")
    assert "1 input" in posterior.account and "Left out as the exposure: years" in posterior.account
    assert isinstance(posterior.model.likelihood, likelihoods.NegativeBinomial)
    means = posterior.predict(pd.DataFrame({"age": 0.0, "years": [1, 10]})).mean
    np.testing.assert_allclose(means, np.exp(-1) * np.array([1, 10]), rtol=0.06)
    assert posterior.predict({"age": 0}, exposure=10).mean == pytest.approx(means[1])
    assert posterior.predict({"age": 0}, offset=np.log(10)).mean == pytest.approx(means[1])
    with pytest.raises(ValueError, match="column 'years', which X lacks"):
        posterior.predict({"age": 0})


@pytest.mark.parametrize("named", [True, False])
def test_a_comparison_scores_with_the_row_options(claims, named, tmp_path):
    table, y = claims
    rows = {"exposure": "years", "weights": "n"}
    given = rows if named else {option: table[name] for option, name in rows.items()}
    options = {"shuffle": False, "baselines": True, "check": named, "progress": False}
    model = MLP((), prior="normal", likelihood="poisson")
    study = compare(
        model, table if named else table[["age"]], y, methods=[QUICK["mclmc"]], **given, **options
    )
    test, posterior = table[320:], study.posteriors["mclmc"]
    prediction = posterior.predict(test, exposure=test["years"])
    assert study.table.loc["mclmc", "lpd"] == pytest.approx(
        np.average(prediction.log_prob(y[320:]), weights=test["n"])
    )
    assert study.table.loc["mclmc", "rmse"] ** 2 == pytest.approx(
        np.average((prediction.mean - y[320:]) ** 2, weights=test["n"])
    )
    assert "failed" not in set(study.table["verdict"])
    study.report(tmp_path / "report.html")


def test_a_comparison_scores_censored_rows_by_their_tails():
    options = {"methods": [QUICK["mclmc"]], "shuffle": False, "check": True, "progress": False}
    study = compare(CONJUGATE, X, Y.clip(max=2), censored=Y > 2, **options)
    found = (
        study.posteriors["mclmc"].predict(X[48:]).log_prob(Y[48:].clip(max=2), censored=Y[48:] > 2)
    )
    assert study.table["lpd"].item() == pytest.approx(found.mean())
    assert study.table["truth_coverage"].item() > 0.6


def test_modules_and_estimators_take_the_row_options(claims):
    table, y = claims
    module = quiet_fit(
        Network(nn.Linear(1, 1), likelihood="poisson"),
        table[["age", "years"]],
        y,
        Laplace(steps=200),
        exposure="years",
    )
    estimator = BayesianMLPRegressor((), method=QUICK["mclmc"]).fit(
        table[["age"]], y, table["n"], exposure=table["years"]
    )
    assert module.predict({"age": 0, "years": 1}).mean == pytest.approx(np.exp(-1), rel=0.06)
    assert estimator.predict(pd.DataFrame({"age": [0]}), exposure=1) == pytest.approx(
        np.exp(-1), rel=0.06
    )


@pytest.mark.parametrize(
    ("model", "y", "options", "message"),
    [
        (MLP(()), Y, {"weights": SHIFT}, "weights holds -.* expected a number from 0 up"),
        (MLP(()), Y, {"weights": np.zeros(60)}, "All the weights are zero"),
        (MLP(()), Y, {"weights": np.ones(5)}, "one value for each row"),
        (MLP(()), Y, {"weights": "size"}, "Unknown column 'size'"),
        (MLP(()), COUNTS, {"exposure": COPIES}, "expected a positive number"),
        (MLP(()), Y, {"offset": np.full(60, np.nan)}, "expected a finite number"),
        (MLP(()), Y, {"censored": COPIES}, "expected 1 .above y."),
        (MLP(()), Y > 0, {"censored": SIDE}, "single numeric target"),
        (MLP((), likelihood="poisson"), 0 * COUNTS, {"censored": SIDE}, "none is below 0"),
        (MLP((), likelihood=Shares()), AMOUNTS / 99, {"censored": SIDE}, "Beta has no distrib"),
        (MLP(()), TARGETS["categorical"], {"offset": SHIFT}, "one linear predictor"),
        (regression_function, Y, {"offset": SHIFT}, "one linear predictor"),
        (MLP(()), Y, {"offset": SHIFT, "validation": (X, Y)}, "need their own offset"),
    ],
)
def test_bad_row_options_are_refused(model, y, options, message):
    with pytest.raises(ValueError, match=message):
        quiet_fit(model, X, y, "map", **options)


def test_predictions_need_an_offset_if_and_only_if_the_fit_had_one():
    with pytest.raises(ValueError, match="Pass offset="):
        quiet_fit(CONJUGATE, X, Y, QUICK["map"], offset=SHIFT).predict(X)
    with pytest.raises(ValueError, match="had no offset"):
        quiet_fit(CONJUGATE, X, Y, QUICK["map"]).predict(X, exposure=2)
