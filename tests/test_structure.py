"""Linear terms against least squares, and monotone columns under every draw."""

import numpy as np
import pandas as pd
import pytest
from cases import ROUGH, quiet_fit, with_ones

from ppl_mlp import MCLMC, MLP, DataWarning, load

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(200, 3)), columns=["a", "b", "c"])
X["group"] = RNG.choice(list("uvw"), 200)
X["dose"] = 5 * (X["a"] + X["b"] + 0.4 * RNG.normal(size=200))
Y = 0.1 * X["dose"] + 0.3 * (X["a"] + X["b"]) + 2 * (X["group"] == "w") + RNG.normal(size=200)
BRIEF = MCLMC(chains=2, warmup=30, draws=20, steps=10, warm_start=100)


@pytest.mark.parametrize(("standardize", "unit"), [(True, 1), (False, 3)])
def test_linear_terms_are_those_of_least_squares(standardize, unit):
    design = with_ones(
        np.column_stack([X["dose"], X["group"] == "w", X["group"] == "v", X.iloc[:, :3]])
    )
    weights, squares, *_ = np.linalg.lstsq(design, unit * Y)
    errors = np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * squares / (200 - 7))
    model = MLP((), linear=["dose", "group"])
    posterior = quiet_fit(model, X, unit * Y, "mclmc", standardize=standardize)
    assert posterior.gradient_path == "fused"
    for i, pair in enumerate([("dose", 0, 1), ("group", "u", "w")]):
        found = posterior.contrast(*pair, X)
        assert found["mean"] == pytest.approx(weights[i], abs=0.15 * errors[i])
        assert (found["upper"] - found["lower"]) / 3.29 == pytest.approx(errors[i], rel=0.15)


def test_a_linear_column_is_linear_far_out_and_after_saving(tmp_path):
    wild = X.assign(dose=X["dose"].mask(X.index == 0, 500.0))
    posterior = quiet_fit(MLP(linear="dose", likelihood="gaussian"), wild, Y, BRIEF)
    low, middle, high = (posterior.predict(X.assign(dose=d)).function_draws for d in (-490, 0, 490))
    np.testing.assert_allclose(high - middle, (middle - low)[:, :1].repeat(200, 1), atol=1e-6)
    posterior.save(tmp_path / "fit")
    np.testing.assert_array_equal(load(tmp_path / "fit").predict(X).mean, posterior.predict(X).mean)


def test_a_treatment_of_whole_groups_is_estimated_from_the_groups_means():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(30), 6)
    table = pd.DataFrame({"group": group.astype(str).astype(object) + "th", "treated": group % 2})
    y = table["treated"] + rng.normal(size=30)[group] + rng.normal(size=180)
    means = y.groupby(group).mean().groupby(np.arange(30) % 2)
    error = (means.var() / 15).sum() ** 0.5
    found = quiet_fit(MLP((), linear="treated"), table, y, "mclmc").contrast("treated", 0, 1, table)
    assert found["mean"] == pytest.approx(means.mean().diff()[1], abs=0.15 * error)
    assert (found["upper"] - found["lower"]) / 3.29 == pytest.approx(error, rel=0.15)


@pytest.mark.parametrize("levels", [["low", "high"], [5, 10]])
def test_a_categoricals_order_gives_the_direction(levels):
    table = X[["c"]].assign(dose=pd.Categorical.from_codes((X["a"] > 0) * 1, levels))
    y = 3 * (X["a"] > 0) + X["b"]
    linear = quiet_fit(MLP((), linear="dose"), table, y, BRIEF)
    assert linear.coefficients()["mean"]["dose"] == pytest.approx(3, abs=0.4)
    assert f"dose (against {levels[0]})" in linear.account
    rising = quiet_fit(MLP((), monotone={"dose": 1}), table, y, BRIEF)
    assert rising.contrast("dose", *levels, table)["mean"] == pytest.approx(3, abs=0.4)


def test_a_fit_that_goes_on_from_few_rows_controls_for_confounders_on_all():
    model, table = MLP((), linear="dose"), X.drop(columns="group")
    start = quiet_fit(model, table[:7], Y[:7], BRIEF)
    x = quiet_fit(model, table, Y, BRIEF, start=start)._state.data.x
    np.testing.assert_allclose(np.corrcoef(x.T)[3, :3], 0, atol=1e-5)


def test_collinear_linear_columns_are_warned_of():
    with pytest.warns(DataWarning, match="predict a.*months almost exactly"):
        quiet_fit(MLP((), linear=["a", "months"]), X.assign(months=12 * X["a"]), Y, BRIEF)


TARGETS = {
    "auto": Y,
    "warped": np.exp(Y / 2),
    "hurdle": Y.clip(lower=0),
    "bernoulli": Y > 0,
    "ordinal": pd.cut(Y, 3, labels=False),
}


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (BRIEF, {"likelihood": name if name != "warped" else "auto", "y": y})
        for name, y in TARGETS.items()
    ]
    + [
        (ROUGH[name], {"hidden": (4, 4), "skip": "all"})
        for name in ("map", "svi", "dropout", "swag")
    ]
    + [
        (BRIEF, {"hidden": (3,), "prior": "horseshoe", "activation": "relu"}),
        (BRIEF, {"hidden": ()}),
    ],
)
def test_every_draw_is_monotone_even_against_the_rows(method, options):
    options = dict(options)
    y = options.pop("y", Y)
    model = MLP(**options, linear=["group"], monotone={"dose": -1, "a": 1})
    posterior = quiet_fit(model, X, y, method)
    assert posterior.gradient_path == ("compiled" if "prior" in options else "fused")
    for column, sign in dict(model.monotone).items():
        grid = X.iloc[np.repeat(range(4), 40)].assign(
            **{column: np.tile(np.linspace(-20, 20, 40), 4)}
        )
        draws = posterior.predict(grid).function_draws
        draws = draws @ np.arange(draws.shape[2]) if draws.ndim == 3 else draws
        steps = sign * np.diff(draws.reshape(len(draws), 4, 40))
        assert steps.min() >= -1e-5 * np.abs(draws).max()
        assert steps.max() > 0


def test_the_other_columns_stay_free():
    truth = np.tanh(2 * X["a"]) * (1 + (X["b"] > 0)) + np.cos(2 * X["b"])
    y = truth + 0.1 * np.random.default_rng(1).normal(size=200)
    posterior = quiet_fit(MLP(monotone={"a": 1}), X[["a", "b"]], y, "mclmc")
    assert np.std(posterior.predict(X).mean - truth) < 0.1


@pytest.mark.parametrize(
    ("options", "fitting", "message"),
    [
        ({"linear": ["doses"]}, {}, "linear: .*'dose'"),
        ({"monotone": {"group": 1}}, {}, "not encoded as one number"),
        ({"monotone": {"a": 2}}, {}, "monotone"),
        ({"monotone": {"a": 1}, "linear": ["a"]}, {}, "both linear and monotone"),
        ({"monotone": {"a": 1}, "activation": "gelu"}, {}, "never falls"),
        ({"monotone": {"a": 1}}, {"whiten": True}, "whiten mixes"),
        ({"monotone": {"a": 1}}, {"method": "laplace"}, "kinks"),
        ({"monotone": {"a": 1}}, {"y": X["group"]}, "one for each class"),
    ],
)
def test_what_cannot_hold_is_refused(options, fitting, message):
    with pytest.raises(ValueError, match=message):
        quiet_fit(MLP(**options), X, **({"y": Y, "method": BRIEF} | fitting))
