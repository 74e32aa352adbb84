"""The comparison's table, its scores and its verdict."""

import re

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
from cases import QUICK, linear, quiet_fit, sine
from sklearn.datasets import load_iris
from sklearn.metrics import brier_score_loss

from ppl_mlp import MLP, NUTS, UnreliableFitWarning, compare
from ppl_mlp.inference import Draws
from ppl_mlp.likelihoods import Gaussian
from ppl_mlp.prediction import scores
from ppl_mlp.rows.splits import Splitter


class TooNarrow:
    """NUTS's draws, pulled nine tenths of the way to their mean."""

    def run(self, target, *, generator, progress):
        draws = NUTS().run(target, generator=generator, progress=progress).positions
        return Draws(draws.lerp(draws.mean((0, 1)), 0.9))


class Broken:
    def run(self, target, *, generator, progress):
        raise ArithmeticError("no luck")


@pytest.fixture(scope="module")
def held_out():
    X, y = linear(rows=2030, inputs=20)
    return X[:30], y[:30], X[30:], y[30:]


@pytest.fixture(scope="module")
def study(held_out):
    methods = {"narrow": TooNarrow(), "broken": Broken(), "nuts": "nuts", "laplace": "laplace"}
    model = MLP((), prior="normal", likelihood=Gaussian(0.5))
    with pytest.warns(UnreliableFitWarning, match="broken"):
        return compare(model, *held_out[:2], methods=methods, test=held_out[2:], progress=False)


def test_a_too_narrow_posterior_does_not_win_and_is_flagged(study):
    narrow = study.table.loc["narrow"]
    assert narrow["loo"] > study.table.loc["nuts", "loo"], "its LOO flatters it"
    assert narrow["lpd_diff"] < -2 * narrow["lpd_diff_se"]
    assert narrow["verdict"] == "too narrow"
    assert narrow["spread"] == pytest.approx(0.1, abs=0.02)
    assert "over narrow is beyond noise" in study.summary
    assert re.search(r"- narrow has 0\.\d\d times nuts's sd", study.summary)


def test_an_exact_approximation_sits_at_the_noise_floor(study):
    distance = study.table["distance"]
    assert distance["laplace"] < 1.5 * distance["nuts"] < distance["narrow"]
    assert study.table.loc["laplace", "verdict"] == "good", "the reference vouches for it"


def test_one_failure_does_not_lose_the_others(study):
    assert set(study.posteriors) == {"narrow", "nuts", "laplace"}
    assert study.table.loc["broken", "verdict"] == "failed"
    assert study.runs["error"].dropna().tolist() == ["ArithmeticError: no luck"]
    assert "no luck" in str(study)


def test_log_densities_are_paired(study, held_out):
    rows = {
        label: p.predict(held_out[2]).log_prob(held_out[3]) for label, p in study.posteriors.items()
    }
    paired = rows["narrow"] - rows[study.table.index[0]]
    expected = [
        rows["narrow"].mean(),
        scipy.stats.sem(rows["narrow"]),
        paired.mean(),
        scipy.stats.sem(paired),
    ]
    found = study.table.loc["narrow", ["lpd", "lpd_se", "lpd_diff", "lpd_diff_se"]]
    np.testing.assert_allclose(found.astype(float), expected)


def test_regression_scores_match_a_gaussians_closed_forms():
    X, y = linear()
    prediction = quiet_fit(MLP(()), X, y, QUICK["map"]).predict(X)
    z, normal = (y - prediction.mean) / prediction.std, scipy.stats.norm
    crps = prediction.std * (z * (2 * normal.cdf(z) - 1) + 2 * normal.pdf(z) - np.pi**-0.5)
    found = scores.regression_scores(prediction, pd.DataFrame(y))
    assert found["crps"] == pytest.approx(crps.mean(), rel=0.02)
    assert found["coverage"] == np.mean(abs(z) < normal.ppf(0.95))
    shifted = quiet_fit(MLP(()), X, y + 3, QUICK["map"]).predict(X)
    assert scores.distances(prediction, shifted)["distance"] == pytest.approx(3, rel=0.01)


def test_classification_scores():
    X, y = load_iris(return_X_y=True)
    options = {"test": (X, y), "reference": "nuts", "progress": False}
    study = compare(MLP((4,)), X[::2], y[::2], methods=QUICK, **options)
    row, probs = study.table.loc["laplace"], study.posteriors["laplace"].predict(X).probs
    rows = pd.DataFrame({"confidence": probs.max(1), "right": probs.argmax(1) == y})
    bins = rows.groupby(np.minimum(rows["confidence"] // 0.1, 9))
    assert row["accuracy"] == rows["right"].mean()
    by_class = [brier_score_loss(y == k, probs[:, k]) for k in range(3)]
    assert row["brier"] == pytest.approx(sum(by_class))
    assert row["ece"] == pytest.approx(
        np.average(abs(bins["confidence"].mean() - bins["right"].mean()), weights=bins.size())
    )
    assert row["agreement"] > 0.9
    assert "rmse" not in study.table
    assert row["verdict"] != "good", "so short a run of NUTS vouches for nothing"


def test_standardisation_sees_training_rows_only():
    x, y = sine(50)
    x[-10:] += 100
    study = compare(MLP((3,)), x, y, methods=[QUICK["map"]], shuffle=False, progress=False)
    alone = quiet_fit(MLP((3,)), x[:40], y[:40], QUICK["map"])
    assert study.table.loc["map", "lpd"] == alone.predict(x[40:]).log_prob(y[40:]).mean()


def test_a_density_is_never_ranked_against_a_mass():
    def counts(x, y=None):
        pyro.sample(
            "y", dist.Poisson(pyro.sample("rate", dist.LogNormal(0.0, 1.0)).expand(len(x))), obs=y
        )

    X, y = linear()
    models = {"counts": counts, "normal": MLP((), likelihood="gaussian")}
    study = compare(
        models, X, abs(y).round(), methods=[QUICK["map"]], standardize=True, progress=False
    )
    assert study.table["lpd_diff"].to_dict() == {"normal/map": 0, "counts/map": 0}
    assert "ranked apart" in study.summary


@pytest.mark.parametrize("seed", range(5))
def test_splits_keep_groups_whole_and_rare_classes_in_training(seed):
    groups = np.random.default_rng(seed).integers(12, size=100)
    train, test = Splitter(100, groups=groups).holdout(
        0.25, np.random.default_rng(seed).permutation
    )
    assert sorted([*train, *test]) == list(range(100))
    assert not set(groups[train]) & set(groups[test])
    assert 15 <= len(test) <= 35
    classes = pd.Series(["rare"] + ["common"] * 79 + ["other"] * 20)
    train, test = Splitter(100, classes=classes).holdout(
        0.75, np.random.default_rng(seed).permutation
    )
    assert classes[test].value_counts().to_dict() == {"common": 59, "other": 15}
