"""The scikit-learn estimators."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from cases import QUICK, ROUGH, linear, sine
from sklearn.datasets import load_iris
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from ppl_mlp import MCLMC, DataWarning
from ppl_mlp.estimators import BayesianMLPClassifier, BayesianMLPRegressor

BRIEF = MCLMC(chains=1, warmup=10, draws=6, steps=4, warm_start=200)


@pytest.mark.parametrize("kind", [BayesianMLPRegressor, BayesianMLPClassifier])
def test_scikit_learns_own_checks(kind):
    results = check_estimator(kind(4, method=BRIEF), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


def test_a_search_over_a_pipeline_prefers_a_hidden_layer_for_a_curve():
    x, y = sine(120)
    pipeline = make_pipeline(StandardScaler(), BayesianMLPRegressor(method=QUICK["mclmc"]))
    search = GridSearchCV(pipeline, {"bayesianmlpregressor__hidden": [(), (8,)]}, cv=2).fit(x, y)
    mean, std = search.best_estimator_.predict(x, return_std=True)
    assert search.best_params_ == {"bayesianmlpregressor__hidden": (8,)}
    assert 0.8 < np.std((y - mean) / std) < 1.2


def with_row_option(option):
    """Return an estimator, rows that need `option`, its values, and the score of a fit."""
    (X, y), rng = linear(), np.random.default_rng(1)
    values = rng.uniform(1, 9, 60)
    if option == "logit":
        estimator = BayesianMLPClassifier((), method=ROUGH["map"])
        return estimator, X, y + values > 5, "offset", values - 5
    targets = {"offset": y + values, "exposure": rng.poisson(values * np.exp(y / 4))}
    if option == "censored":
        targets[option], values = np.minimum(y, 1.0), (y > 1).astype(int)
    return BayesianMLPRegressor((), method=ROUGH["map"]), X, targets[option], option, values


@pytest.mark.parametrize("case", ["offset", "exposure", "censored", "logit"])
def test_row_options_reach_the_score_as_arrays_and_as_columns(case):
    estimator, X, y, option, values = with_row_option(case)
    folds, expected = KFold(2), []
    for train, test in folds.split(X):
        estimator.fit(X[train], y[train], **{option: values[train]})
        expected.append(estimator.score(X[test], y[test], **{option: values[test]}))
    if case != "censored":
        predicted = estimator.predict(X[test], **{option: values[test]})
        metric = accuracy_score if case == "logit" else r2_score
        assert expected[-1] == metric(y[test], predicted)
    table = pd.DataFrame(X, columns=list("abc")).assign(extra=values)
    named = cross_val_score(estimator, table, y, cv=folds, params={option: "extra"})
    np.testing.assert_allclose(named, expected, atol=1e-3)
    with sklearn.config_context(enable_metadata_routing=True):
        routed = cross_val_score(estimator, X, y, cv=folds, params={option: values})
        pipeline = make_pipeline(StandardScaler(), estimator)
        search = GridSearchCV(pipeline, {}, cv=folds, refit=False).fit(X, y, **{option: values})
    np.testing.assert_allclose(routed, expected, atol=1e-3)
    assert search.best_score_ == pytest.approx(np.mean(expected), abs=1e-3)


def test_a_prediction_beyond_a_bound_is_no_error(monkeypatch):
    estimator, X, y, _, censored = with_row_option("censored")
    estimator.fit(X, y, censored=censored)
    with pytest.warns(DataWarning, match="takes every y as observed"):
        assert estimator.score(X, y) == estimator.score(X, y, censored=np.zeros(60))
    monkeypatch.setattr(estimator, "predict", lambda X, **_: np.array([1.0, 4.0, 9.0, 5.0]))
    # The errors are 1, 0, 0 and 1. The best constant is 4, whose errors are 4, 0, 2 and 2.
    score = estimator.score(X[:4], [0, 4, 6, 6], censored=[0, 0, 1, 1])
    assert score == pytest.approx(1 - 2 / 24)


def test_the_score_reads_the_fits_named_weights_again():
    (X, y), weights = linear(), np.arange(60) % 5
    table = pd.DataFrame(X, columns=list("abc")).assign(n=weights)
    estimator = BayesianMLPRegressor((), method=ROUGH["map"]).fit(table, y, "n")
    expected = r2_score(y, estimator.predict(table), sample_weight=weights)
    for given in (None, "n", weights):
        assert estimator.score(table, y, given) == expected


@pytest.mark.parametrize("kind", [BayesianMLPRegressor, BayesianMLPClassifier])
@pytest.mark.parametrize("reordered", ["y", "sample_weight"])
def test_a_reordered_series_is_refused(kind, reordered):
    X, y = linear()
    X, estimator = pd.DataFrame(X), kind((), method=ROUGH["map"])
    arrays = {"y": (y > 0) * 1, "sample_weight": 1.0 + np.arange(60) % 3}
    given = arrays | {reordered: pd.Series(arrays[reordered], X.index[::-1])}
    with pytest.raises(ValueError, match="paired by position"):
        estimator.fit(X, **given)
    with pytest.raises(ValueError, match=f"index of {reordered}"):
        estimator.fit(X, **arrays).score(X, **given)


@pytest.mark.slow
def test_cross_validation_in_processes_on_a_table_with_text():
    X, y = load_iris(return_X_y=True, as_frame=True)
    X, y = X.assign(bed=["north", "south"] * 75), pd.Series(["a", "b", "c"])[y].to_numpy()
    estimator = BayesianMLPClassifier(4, method=QUICK["mclmc"])
    assert cross_val_score(estimator, X, y, cv=3, n_jobs=2, scoring="roc_auc_ovr").min() > 0.97
