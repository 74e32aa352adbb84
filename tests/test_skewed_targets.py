"""Likelihoods of amounts, of zeros and of ordered classes, against SciPy."""

import numpy as np
import pandas as pd
import pytest
import scipy.special
import scipy.stats
from cases import QUICK, linear, mostly_slow, quiet_fit, target_of
from test_compatibility import SHORT
from test_row_options import assert_same_density, fast
from undiagnosed import state_of

from ppl_mlp import MCLMC, MLP, compare, likelihoods, load
from ppl_mlp.estimators import BayesianMLPClassifier
from ppl_mlp.priors import Normal

X = linear(1500, inputs=1)[0] / 2
MEAN, ZERO = 300 * np.exp(X[:, 0]), scipy.special.expit(-X[:, 0])
BASES = {
    "gamma": scipy.stats.gamma(4, scale=MEAN / 4),
    "log_normal": scipy.stats.lognorm(0.8, scale=MEAN),
    "poisson": scipy.stats.poisson(MEAN / 200),
    "negative_binomial": scipy.stats.nbinom(3, 3 / (3 + MEAN / 100)),
}


def simulate(base, hurdle):
    """Return targets, and their true means, log densities and 90% quantiles."""
    rng, zero, cut = np.random.default_rng(1), ZERO * hurdle, base.cdf(0) * hurdle
    y = base.ppf(rng.uniform(cut, 1, len(X))) * (rng.random(len(X)) > zero)
    own = (getattr(base, "logpmf", None) if hasattr(base.dist, "pmf") else base.logpdf)(
        np.where(y > 0, y, 1)
    )
    log_prob = np.where(y > 0, own + np.log((1 - zero) / (1 - cut)), np.log(ZERO))
    top = base.ppf(1 - (0.1 * (1 - cut) / (1 - zero)).clip(max=1))
    return y, base.mean() * (1 - zero) / (1 - cut), log_prob, top


@pytest.mark.parametrize("method", mostly_slow(["laplace", "mclmc"], ["laplace"]))
@pytest.mark.parametrize(
    ("name", "hurdle"), [("gamma", False), ("log_normal", False)] + [(n, True) for n in BASES]
)
def test_means_densities_and_quantiles_are_in_the_users_units(name, hurdle, method, tmp_path):
    y, mean, log_prob, top = simulate(BASES[name], hurdle)
    model = MLP((), prior=Normal(3.0), likelihood=likelihoods.Hurdle(name) if hurdle else name)
    quiet_fit(model, X, y, QUICK["laplace"] if method == "laplace" else MCLMC(draws=25)).save(
        tmp_path / "fit"
    )
    loaded = load(tmp_path / "fit")
    prediction, some = loaded.predict(X), loaded.predict(X[::10])
    assert np.median(np.abs(some.mean / mean[::10] - 1)) < 0.06
    assert prediction.log_prob(y).mean() == pytest.approx(log_prob.mean(), abs=0.01)
    assert some.quantile(0.9).mean() == pytest.approx(top[::10].mean(), rel=0.08)
    low, samples = some.interval()[0], some.sample(2000)
    assert (low >= 0).all() and (low == 0).any() == hurdle
    assert samples.mean() == pytest.approx(some.mean.mean(), rel=0.02)
    assert samples.var(0, ddof=1).mean() == pytest.approx(np.mean(some.std**2), rel=0.1)


@pytest.mark.parametrize("name", BASES)
def test_every_hurdle_is_fused_alone_and_as_a_task(name):
    y = simulate(BASES[name], True)[0][:100]
    tasks = pd.DataFrame({"a": np.where(X[:100, 0] > 1, np.nan, y), "b": np.arange(100) % 4})
    for likelihood, targets in (
        (likelihoods.Hurdle(name), y),
        ({"a": likelihoods.Hurdle(name), "b": "ordinal"}, tasks),
    ):
        target = target_of(MLP((3,), likelihood=likelihood), X[:100], targets)
        assert_same_density(fast(target, "fused"), target)


@pytest.mark.slow
def test_a_fixed_noise_is_relative_whatever_the_spread():
    y = 1000 * np.exp(0.01 * X[:, 0] + 0.002 * np.random.default_rng(1).normal(size=len(X)))
    for likelihood in (likelihoods.Gamma(0.002), likelihoods.Gamma(), likelihoods.LogNormal()):
        prediction = state_of(MLP((), likelihood=likelihood), X, y, MCLMC(draws=25)).predict(X[:5])
        np.testing.assert_allclose(prediction.aleatoric_std / prediction.mean, 0.002, rtol=0.1)


GRADES = ["poor", "fair", "good", "great"]
BELOW = scipy.special.expit(np.array([-2.0, -0.5, 3.0]) - 2 * X)
PROBS = np.diff(BELOW, prepend=0, append=1)
ORDERED = pd.Series(
    pd.Categorical.from_codes(
        (np.random.default_rng(1).random((len(X), 1)) > BELOW).sum(1), GRADES, ordered=True
    )
)


@pytest.mark.parametrize("method", ["laplace", "svi", "mclmc"])
def test_an_ordered_categorical_is_ordinal(method, tmp_path):
    posterior = quiet_fit(MLP((), prior=Normal(3.0)), X, ORDERED, method)
    posterior.save(tmp_path / "fit")
    prediction = load(tmp_path / "fit").predict(X[::10])
    assert isinstance(posterior.model.likelihood, likelihoods.Ordinal)
    assert prediction.classes.tolist() == GRADES
    assert np.abs(prediction.probs - PROBS[::10]).mean() < 0.015


def test_ordinal_targets_in_comparisons_and_estimators():
    study = compare(MLP(()), X, ORDERED, methods=[SHORT["mclmc"]], baselines=False, progress=False)
    assert study.posteriors["mclmc"].predict(X[:1]).classes.tolist() == GRADES
    estimator = BayesianMLPClassifier((), method=QUICK["mclmc"]).fit(X, ORDERED)
    assert isinstance(estimator.posterior_.model.likelihood, likelihoods.Ordinal)
    assert np.abs(estimator.predict_proba(X) - PROBS[:, np.argsort(GRADES)]).mean() < 0.02


@pytest.mark.parametrize(
    ("likelihood", "y", "message"),
    [
        ("gamma", [0.0, 1, 2], "Hurdle takes zeros"),
        ("hurdle", [-1.0, 0, 2], "numbers from 0 up"),
        ("hurdle", [0.0, 0, 0], "some positive values"),
        ("ordinal", ["low", "mid", "high"], "no known order"),
        ({"name": "hurdle", "base": "gaussian"}, [0.0, 1, 2], "Unknown base of a hurdle"),
    ],
)
def test_targets_that_do_not_suit_are_refused(likelihood, y, message):
    with pytest.raises(ValueError, match=message):
        quiet_fit(MLP((), likelihood=likelihood), X[:3], y, "map")


@pytest.mark.parametrize(
    ("counts", "first", "hint"),
    [([50, 25, 10, 3], 0, "poisson"), ([5, 10, 30, 40, 15], 1, "ordinal"), ([30, 30, 30], 0, None)],
)
def test_the_account_says_when_classes_look_like_counts_or_grades(counts, first, hint):
    y = first + np.arange(len(counts)).repeat(counts)
    account = quiet_fit(MLP((), prior="normal"), X[: len(y)], y, SHORT["map"]).account
    assert "classification" in account
    assert f'likelihood="{hint}"' in account if hint else "look like" not in account
