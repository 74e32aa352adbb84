"""Likelihoods, priors, tasks and input transforms, each against what it is for."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from cases import QUICK, linear, quiet_fit, sine, target_of
from sklearn.linear_model import LogisticRegression, PoissonRegressor, QuantileRegressor
from sklearn.svm import SVC
from undiagnosed import state_of

from ppl_mlp import MCLMC, MLP, PriorPredictive, compare, priors
from ppl_mlp.likelihoods import LIKELIHOODS, Tasks

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 2))
SCORE = X @ [1.0, -0.7]


def test_median_regression_ignores_gross_outliers():
    x, y = linear(rows=200, inputs=2)
    clean = y.copy()
    y[:20] += 500
    median = state_of(MLP((), prior="flat", likelihood="laplace"), x, y, "map").predict(x).mean
    mean = state_of(MLP((), prior="flat"), x, y, "map").predict(x).mean
    np.testing.assert_allclose(median, QuantileRegressor(alpha=0).fit(x, y).predict(x), atol=0.05)
    assert np.abs(median - clean).mean() < 0.5 < 20 < np.abs(mean - clean).mean()


def test_poisson_regression_matches_scikit_learn():
    y = np.random.default_rng(1).poisson(40 * np.exp(0.5 * SCORE))
    prediction = state_of(MLP((), prior="flat", likelihood="poisson"), X, y, "map").predict(X)
    expected = PoissonRegressor(alpha=0, tol=1e-10).fit(X, y).predict(X)
    np.testing.assert_allclose(prediction.mean, expected, rtol=1e-4)
    np.testing.assert_allclose(
        prediction.log_prob(y), scipy.stats.poisson(expected).logpmf(y), atol=1e-3
    )
    np.testing.assert_allclose(
        prediction.quantile(0.9), scipy.stats.poisson(prediction.mean).ppf(0.9)
    )


@pytest.mark.parametrize("method", [QUICK["laplace"], QUICK["nuts"]], ids=["laplace", "nuts"])
def test_the_negative_binomial_finds_its_concentration(method):
    y = np.random.default_rng(2).negative_binomial(3, 3 / (3 + 20 * np.exp(0.5 * SCORE)))
    posterior = quiet_fit(MLP((), likelihood="negative_binomial"), X, y, method)
    assert posterior.draws["concentration"].mean() == pytest.approx(3, rel=0.25)
    low, high = posterior.predict(X).interval(0.9)
    assert 0.87 < np.mean((low <= y) & (y <= high)) < 0.96


def test_the_hinge_is_a_support_vector_machine_with_no_probabilities():
    y = np.where(SCORE + np.random.default_rng(3).normal(size=300) > 0, "yes", "no")
    model = MLP((), prior=priors.Normal(1, fan_in=False), bias_prior="flat", likelihood="hinge")
    posterior = quiet_fit(model, X, y, "map", standardize=False)
    prediction, machine = posterior.predict(X), SVC(kernel="linear", tol=1e-6).fit(X, y)
    np.testing.assert_allclose(prediction.scores[:, 1], machine.decision_function(X), atol=0.02)
    assert np.mean(prediction.labels == machine.predict(X)) > 0.99
    assert "pseudo-likelihood" in str(posterior.diagnose())
    with pytest.raises(AttributeError, match="no probabilities"):
        _ = prediction.probs


def test_the_hinge_is_ranked_apart_and_has_no_loo():
    models = {name: MLP((), likelihood=name) for name in ("hinge", "categorical")}
    study = compare(
        models, X, np.digitize(SCORE, [-0.5, 0.5]), methods=[QUICK["mclmc"]], progress=False
    )
    assert (study.table["lpd_diff"] == 0).all()
    assert (study.table["accuracy"] > 0.7).all()
    assert study.table.loc["hinge/mclmc", ["loo", "brier", "ece"]].isna().all()
    assert "pseudo-likelihood" in study.summary


def test_multi_label_is_one_logistic_regression_for_each_label():
    noisy = X + np.random.default_rng(4).normal(size=X.shape)
    y = pd.DataFrame(noisy > 0, columns=["red", "round"])
    prediction = state_of(MLP((), prior="flat"), X, y, "map").predict(X)
    assert list(prediction.classes) == ["red", "round"]
    for probs, label in zip(prediction.probs.T, y, strict=True):
        reference = LogisticRegression(C=1e9, tol=1e-10).fit(X, y[label])
        np.testing.assert_allclose(probs, reference.predict_proba(X)[:, 1], atol=1e-3)


def test_soft_targets_are_recovered():
    shares = scipy.special.softmax(np.column_stack([X, SCORE]), axis=1)
    y = pd.DataFrame(shares, columns=list("abc"))
    model = MLP((), prior="flat", likelihood="categorical")
    prediction = state_of(model, X, y, "map").predict(X)
    np.testing.assert_allclose(prediction.probs, shares, atol=1e-3)
    np.testing.assert_allclose(prediction.log_prob(y), -prediction.entropy, atol=1e-2)
    np.testing.assert_allclose(prediction.log_prob(["b"] * 300), np.log(prediction.probs[:, 1]))
    assert set(prediction.sample(3).ravel()) == set("abc")
    share = scipy.special.expit(SCORE)
    binary = state_of(MLP((), prior="flat", likelihood="bernoulli"), X, share, "map").predict(X)
    np.testing.assert_allclose(binary.probs[:, 1], share, atol=1e-3)


@pytest.mark.parametrize(
    ("likelihood", "y", "message"),
    [
        ("poisson", SCORE, "counts"),
        ("bernoulli", X, "probabilities between"),
        ("categorical", np.full((300, 2), 0.2), "sums to 0.4"),
        ({"a": "gaussian", "b": "auto"}, X, "but y has"),
    ],
)
def test_targets_that_do_not_suit_the_likelihood(likelihood, y, message):
    with pytest.raises(ValueError, match=message):
        quiet_fit(MLP((), likelihood=likelihood), X, y, "map")


def test_a_shared_layer_helps_a_task_with_few_rows():
    """Both tasks read two features of twelve inputs, which 15 rows cannot find."""
    rng = np.random.default_rng(5)
    x = rng.normal(size=(300, 12))
    features = np.tanh(x @ rng.normal(size=(12, 2)) / 2)
    truth = features @ [[1, 2], [1, -1]]
    y = pd.DataFrame(truth + 0.1 * rng.normal(size=(300, 2)), columns=["many", "few"])
    y.loc[15:, "few"] = np.nan
    method = MCLMC(chains=4, steps=20)
    shared = state_of(MLP((3,), likelihood=dict.fromkeys(y, "gaussian")), x, y, method)
    alone = state_of(MLP((3,)), x[:15], y["few"][:15], method)
    errors = [np.std(p.mean - truth[:, 1]) for p in (shared.predict(x)["few"], alone.predict(x))]
    assert errors[0] < 0.7 * errors[1]


def mixed_tasks():
    rng = np.random.default_rng(6)
    y = pd.DataFrame(
        {
            "price": 100 * SCORE + 10 * rng.normal(size=300),
            "kind": np.array(["a", "b", "c"])[np.digitize(SCORE, [-0.5, 0.5])],
            "visits": rng.poisson(np.exp(1 + SCORE / 2)),
        }
    )
    likelihood = {"price": "gaussian", "kind": "auto", "visits": "poisson"}
    return MLP((), prior="normal", likelihood=likelihood), y.mask(rng.random(y.shape) < 0.3)


@pytest.mark.parametrize("name", ["gamma", "log_normal", "weibull", "beta", "hurdle"])
def test_a_missing_target_adds_nothing_to_the_gradient(name):
    own, heads = LIKELIHOODS.parse(name), torch.full((1, 2, 4), 0.1, requires_grad=True)
    tasks = Tasks(columns=("a", "b"), likelihoods=(own, own))
    units, y = len(own.heads(1)), torch.tensor([[0.3, 0.6], [torch.nan, 0.4]])
    learned = dict.fromkeys([*tasks.priors(), *own.priors()], value := heads[:, :1, 3:] + 0.4)
    joint = tasks.given(heads[..., : 2 * units], learned).log_prob(y).sum()
    first = own.given(heads[:, :1, :units], learned).log_prob(y[:1, 0]).sum()
    second = own.given(heads[..., units : 2 * units], learned).log_prob(y[:, 1]).sum()
    found, expected = (
        torch.autograd.grad(total, [heads, value], retain_graph=True)
        for total in (joint, first + second)
    )
    torch.testing.assert_close(found, expected)


def test_tasks_that_share_nothing_equal_separate_fits():
    model, y = mixed_tasks()
    joint = state_of(model, X, y[["visits", "price", "kind"]], QUICK["laplace"], standardize=False)
    for column, summary in [("kind", "probs"), ("visits", "mean")]:
        rows = y[column].notna()
        single = MLP((), prior="normal", likelihood=model.likelihood[column])
        alone = state_of(single, X[rows], y[column][rows], QUICK["laplace"], standardize=False)
        found, expected = (
            getattr(p, summary) for p in (joint.predict(X)[column], alone.predict(X))
        )
        np.testing.assert_allclose(found, expected, rtol=0.005, atol=0.005)


def test_tasks_are_scored_and_exported_in_their_own_units():
    model, y = mixed_tasks()
    study = compare(model, X, y, methods=[QUICK["map"], QUICK["nuts"]], progress=False)
    assert study.table["rmse[price]"].between(7, 14).all()
    assert (study.table["accuracy[kind]"] > 0.8).all()
    assert "distance to the reference [visits]" in study._write_up.cells.to_string()
    point = study.posteriors["map"].predict(X)
    parts = [
        pd.Series(
            point[c]._of_rows(y[c].notna().to_numpy()).log_prob(y[c].dropna()), y[c].dropna().index
        )
        for c in y
    ]
    total = pd.concat(parts, axis=1).reindex(y.index).sum(axis=1)
    np.testing.assert_allclose(point.log_prob(y), total, atol=1e-9)
    assert point.sample(2)["kind"].shape == (2, 300)
    exported = study.posteriors["nuts"].to_arviz().posterior
    assert list(exported["kind.prediction"]["kind.class"]) == ["a", "b", "c"]


@pytest.mark.parametrize("prior", ["hierarchical", "horseshoe"])
def test_three_relevant_inputs_are_found_among_thirty(prior):
    rng = np.random.default_rng(7)
    inputs = pd.DataFrame(rng.normal(size=(250, 30))).add_prefix("x")
    y = np.sin(2 * inputs.x4) + inputs.x11 + inputs.x23**2 / 2 + 0.2 * rng.normal(size=250)
    method = MCLMC(chains=4, steps=40)
    relevance = quiet_fit(MLP((10,), prior=prior), inputs, y, method).relevance().nlargest(4)
    assert set(relevance.index[:3]) == {"x4", "x11", "x23"}
    assert relevance.iloc[2] > 2 * relevance.iloc[3]


@pytest.mark.parametrize(
    ("prior", "law"),
    [
        (priors.Normal(2, fan_in=False), scipy.stats.norm(0, 2)),
        (priors.Laplace(2, fan_in=False), scipy.stats.laplace(0, 2)),
        (priors.StudentT(2, df=3), scipy.stats.t(3, 0, 2**0.5)),
    ],
)
def test_prior_predictive_draws_follow_the_prior(prior, law):
    model = MLP((), prior=prior, bias=False)
    posterior = quiet_fit(model, X, SCORE, PriorPredictive(), standardize=False)
    functions = posterior.predict([[1.0, 0.0]]).function_draws.ravel()
    assert scipy.stats.kstest(functions, law.cdf).pvalue > 0.001
    assert not posterior.diagnose().findings
    assert posterior.to_arviz().prior_predictive["y"].shape == (1, 500, 300)


def test_the_mixture_prior_is_finite_far_out():
    target = target_of(MLP((), prior="scale_mixture"), X, SCORE > 0)
    assert all(part.isfinite().all() for part in target.value_and_grad(torch.full((1, 3), 50.0)))


def test_whitening_decorrelates_and_survives_duplicate_columns():
    x, y = linear(rows=200)
    whitened = target_of(MLP(()), x, y, whiten=True).x
    np.testing.assert_allclose(whitened.T @ whitened / 200, np.eye(3), atol=1e-5)
    doubled = np.column_stack([x, x[:, 0], np.ones(200)])
    prediction = state_of(MLP(()), doubled, y, QUICK["laplace"], whiten=True).predict(doubled)
    assert np.std(prediction.mean - y) < 0.6


def test_squashing_keeps_order_and_rescues_a_column_with_a_wild_value():
    x, y = sine(200, noise=0.1)
    x[0] = 1e7
    squashed = target_of(MLP(()), x, y, squash=True).x[:, 0].numpy()
    np.testing.assert_array_equal(squashed.argsort(), x[:, 0].argsort())
    rescued = state_of(MLP((8,)), x, y, QUICK["map"], squash=True).predict(x).mean
    assert np.std(rescued - y) < 0.15
