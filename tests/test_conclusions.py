"""Effects, contrasts, importance, suggestions, and predictions as tables."""

import matplotlib
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from cases import QUICK, ROUGH, exact_linear_posterior, linear, quiet_fit, sine, with_ones
from test_row_options import CONJUGATE

from ppl_mlp import MLP, DataWarning, load, plots
from ppl_mlp.conclusions import contributions

matplotlib.use("agg")

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "dose": RNG.normal(size=300),
        "noise": RNG.normal(size=300),
        "arm": RNG.choice(list("abc"), 300),
    },
    index=RNG.permutation(300) + 1000,
)
Y = (2 * TABLE["dose"] + 1.5 * (TABLE["arm"] == "c") + 0.5 * RNG.normal(size=300)).rename(
    "response"
)


@pytest.fixture(scope="module")
def posterior():
    return quiet_fit(MLP(()), TABLE, Y, "mclmc")


def test_a_contrast_is_the_exact_posterior_of_a_coefficient():
    X = TABLE[["dose", "noise"]]
    found = quiet_fit(CONJUGATE, X, Y, "laplace", standardize=False).contrast(
        "noise", -1, 1, X, level=0.8
    )
    mean, precision, _ = exact_linear_posterior(with_ones(X), Y.to_numpy(), 1.0, 0.5)
    exact = scipy.stats.norm(2 * mean[1], 2 * np.linalg.inv(precision)[1, 1] ** 0.5)
    assert found.index.tolist() == ["mean", "lower", "upper", "p_positive"]
    np.testing.assert_allclose(found[:3], [exact.mean(), *exact.interval(0.8)], atol=0.005)
    assert found["p_positive"] == pytest.approx(exact.sf(0), abs=0.02)


def test_an_effect_is_the_mean_prediction_with_the_column_set(posterior):
    found = posterior.effect("dose", TABLE, values=[-1, 2])
    assert found.columns.tolist() == ["mean", "lower", "upper"]
    assert found.loc[2, "mean"] == pytest.approx(
        posterior.predict(TABLE.assign(dose=2)).mean.mean()
    )
    assert posterior.effect("dose", TABLE).index.is_monotonic_increasing
    by_arm = posterior.effect("arm", TABLE)["mean"]
    np.testing.assert_allclose(by_arm[list("abc")] - by_arm["a"], [0, 0, 1.5], atol=0.2)


def test_effects_of_classes_are_probabilities():
    two, three = (
        quiet_fit(MLP(()), TABLE, y, QUICK["mclmc"]) for y in (Y > 0, np.digitize(Y, [-1, 1]))
    )
    assert two.contrast("dose", -2, 2, TABLE)["mean"] > 0.95
    np.testing.assert_allclose(three.effect("arm", TABLE)["mean"].groupby("arm").sum(), 1)
    assert three.contrast("dose", -2, 2, TABLE)["p_positive"][[0, 2]].tolist() == [0, 1]
    assert len(plots.effect(three, "dose", TABLE).get_legend().texts) == 3


def test_importance_is_the_loss_that_theory_gives(posterior):
    found = posterior.importance(TABLE, Y)
    assert found.index.tolist() == ["dose", "arm", "noise"]
    # Permuting adds twice a term's variance to the squared error.
    noise = posterior.predict(TABLE).std.mean() ** 2
    expected = np.array([4 * TABLE["dose"].var(), 2.25 * (TABLE["arm"] == "c").var(), 0]) / noise
    np.testing.assert_allclose(found["importance"], expected, rtol=0.25, atol=0.01)
    assert (found["se"] > 0).all()


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda p: p.effect("dos", TABLE), "Did you mean 'dose'"),
        (lambda p: p.effect("dose", TABLE, values=1), "expected a list"),
        (lambda p: p.contrast("arm", "a", "z", TABLE), "Unknown level of 'arm' 'z'"),
        (lambda p: p.contrast("dose", 0, 1, TABLE, level=90), "level=90"),
        (lambda p: p.suggest(TABLE, goal="best"), "Unknown goal"),
        (lambda p: p.suggest(TABLE[:2], n=3), "n=3"),
    ],
)
def test_bad_questions_are_refused(posterior, ask, message):
    with pytest.raises(ValueError, match=message):
        ask(posterior)


def test_the_plots_show_the_tables(posterior):
    np.testing.assert_allclose(
        plots.effect(posterior, "dose", TABLE).lines[0].get_ydata(),
        posterior.effect("dose", TABLE)["mean"],
    )
    assert [t.get_text() for t in plots.effect(posterior, "arm", TABLE).get_xticklabels()] == list(
        "abc"
    )
    assert plots.importance(posterior, TABLE, Y).get_yticklabels()[-1].get_text() == "dose"
    assert (
        "100% of draws"
        in plots.contrast(posterior, "arm", "a", "c", TABLE).get_legend().texts[0].get_text()
    )


def test_suggestions_go_up_or_down_and_survive_saving(tmp_path):
    grid, posterior = np.linspace(-3, 3, 61), quiet_fit(MLP((8,)), *sine(60, noise=0.05), "mclmc")
    posterior.save(tmp_path / "fit")
    for goal, best in (("max", np.pi / 2), ("min", -np.pi / 2)):
        chosen = posterior.suggest(grid, n=3, goal=goal, seed=1)
        assert len(set(chosen)) == 3 and np.abs(grid[chosen] - best).max() < 0.4
        np.testing.assert_array_equal(
            load(tmp_path / "fit").suggest(grid, n=3, goal=goal, seed=1), chosen
        )


def test_a_batch_for_learning_is_the_greedy_optimal_design():
    X, candidates = RNG.normal(size=(4, 2)), 2 * RNG.normal(size=(30, 2))
    posterior = quiet_fit(CONJUGATE, X, X[:, 0], "laplace", standardize=False)
    precision, expected = exact_linear_posterior(with_ones(X), X[:, 0], 1.0, 0.5)[1], []
    for _ in range(5):
        variances = np.diag(
            with_ones(candidates) @ np.linalg.solve(precision, with_ones(candidates).T)
        ).copy()
        variances[expected] = 0
        expected.append(variances.argmax())
        precision = precision + np.outer(*[with_ones(candidates)[expected[-1]]] * 2) / 0.25
    assert posterior.suggest(candidates, n=5, goal="learn").tolist() == expected


def test_a_frame_keeps_its_index_and_a_dict_or_series_is_one_row(posterior):
    frame = posterior.predict(TABLE).to_frame()
    assert frame.index.equals(TABLE.index)
    row = TABLE.iloc[3]
    pd.testing.assert_frame_equal(posterior.predict(row).to_frame(), frame[3:4])
    assert posterior.predict(row.to_dict()).mean == pytest.approx(frame["mean"].iloc[3])
    alone = quiet_fit(MLP(()), TABLE[["dose"]], Y, QUICK["mclmc"])
    assert len(alone.predict(TABLE["dose"])) == 300 and len(alone.predict(row)) == 1


def test_each_probability_has_an_interval():
    prediction = quiet_fit(MLP(()), TABLE, np.where(Y > 0, "up", "down"), QUICK["mclmc"]).predict(
        TABLE
    )
    expected = np.quantile(prediction.function_draws[..., 1], [0.1, 0.9], axis=0)
    np.testing.assert_allclose(prediction.to_frame(0.8)[["lower_up", "upper_up"]].T, expected)


def test_no_warning_is_given_twice(monkeypatch):
    monkeypatch.setattr(contributions, "_MOST_WALKS", 4)
    X, y = linear()
    posterior, X[0, 0] = quiet_fit(MLP(()), X, y, ROUGH["laplace"]), np.nan
    for call in (
        lambda: posterior.effect(1, X),
        lambda: posterior.contrast(1, 0, 1, X),
        lambda: posterior.slope(1, X),
        lambda: posterior.contributions(X[:3], X),
    ):
        with pytest.warns(DataWarning) as caught:
            call()
        assert sum("missing cells" in str(each.message) for each in caught) == 1
