"""What the defaults make of a table: its declared types, its weights, its bounds and its order."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from cases import QUICK, ROUGH, quiet_fit

from ppl_mlp import MCLMC, MLP, DataWarning, FitWarning, Laplace, fit, load, read_table
from ppl_mlp.comparison.splitting import Splitting
from ppl_mlp.diagnostics.checks.rows import _has_even_runs
from ppl_mlp.estimators import BayesianMLPRegressor
from ppl_mlp.fitting.problem import prepare

RANDOM = np.random.default_rng(0)
X = pd.DataFrame({"dose": RANDOM.uniform(0, 10, 200), "z": RANDOM.normal(size=200)})
Y = 0.5 * X["dose"] + X["z"] + RANDOM.normal(size=200) - 3
LINE, EXACT = MLP((), linear=["dose"]), Laplace(optimizer="lbfgs", steps=100, starts=1)


def inputs_of(table):
    return prepare(MLP(()), table, Y[: len(table)].to_numpy()).encoding.inputs


@pytest.mark.parametrize("likelihood", ["auto", "bernoulli", "categorical", "hinge"])
@pytest.mark.parametrize("labels", [["low", "high"], ["low ", "high"]])
def test_classes_keep_their_declared_order(likelihood, labels):
    y = pd.cut(Y, [-99, 0, 99], labels=labels)
    targets = prepare(MLP((), likelihood=likelihood), X, y).encoding.targets
    assert targets.classes.tolist() == ["low", "high"]


@pytest.mark.parametrize(
    ("cells", "others", "is_category"),
    [
        (["1", "2", "3", "10"], 0.5, True),
        (["1", "2", "3", None], 0.5, True),
        (["1", "2", "3", "?"], 0.5, False),
        (["1", "2", "3", "10"], "0.5", False),
        ([str(i**2) for i in range(40)], 0.5, False),
    ],
)
def test_repeated_whole_numbers_in_text_are_a_category(cells, others, is_category, tmp_path):
    table = pd.DataFrame({"diet": np.resize(np.array(cells, object), 40), "other": others})
    assert hasattr(inputs_of(table).used["diet"], "levels") == is_category
    table.to_parquet(tmp_path / "table")
    assert (read_table(tmp_path / "table")["diet"].dtype == "category") == is_category


def test_times_must_keep_or_lack_a_zone_as_the_training_rows_did():
    naive = pd.Series(pd.date_range("2023-06-01", periods=60, freq="7h"), name="when")
    zoned = naive.dt.tz_localize("America/Los_Angeles")
    for form in (lambda times: times.to_frame(), lambda times: times.astype(str).to_frame()):
        for fitted, other in ((naive, zoned), (zoned, naive)):
            with pytest.raises(ValueError, match="time zone"):
                inputs_of(form(fitted)).encode(form(other))
        inputs = inputs_of(zoned.to_frame())
        elsewhere = inputs.encode(form(zoned.dt.tz_convert("Asia/Tokyo")))
        np.testing.assert_array_equal(elsewhere, inputs.encode(zoned.to_frame()))


def test_durations_and_plain_numbers_are_not_taken_for_each_other(tmp_path):
    waits = X.assign(dose=pd.to_timedelta(X["dose"], unit="D"))
    quiet_fit(LINE, waits, Y, EXACT).save(tmp_path / "fit")
    posterior = load(tmp_path / "fit")
    for call in (
        lambda: posterior.predict(X),
        lambda: posterior.contrast("dose", 1, 2, waits),
        lambda: inputs_of(X).encode(waits),
    ):
        with pytest.raises(ValueError, match="unit is unknown"):
            call()
    slope = posterior.slope("dose", waits)
    assert slope.name == "dose: slope per second" and "in seconds: dose" in posterior.account
    assert 86400 * slope["mean"] == pytest.approx(0.5, abs=0.1)
    assert posterior.coefficients().loc["dose", "scale"] == "target's units, per second"


@pytest.mark.filterwarnings("error::ppl_mlp.DataWarning")
@pytest.mark.parametrize(
    ("levels", "again"),
    [
        ([0.1, 0.2, 0.7], np.float32([0.1, 0.2, 0.7])),
        (np.float32([0.1, 0.2, 0.7]), [0.1, 0.2, 0.7]),
        ([True, False], [1, 0]),
        ([1, 0], [True, False]),
    ],
)
def test_a_level_is_known_in_another_type(levels, again):
    table = pd.DataFrame({"g": pd.Categorical(np.resize(levels, 30))})
    inputs = inputs_of(table)
    found = inputs.encode(pd.DataFrame({"g": np.resize(again, 30)}))
    np.testing.assert_array_equal(found, inputs.encode(table))


@pytest.mark.parametrize("before", [list("abc"), ["a"]])
def test_a_start_learns_a_level_that_it_lacked(before):
    table = X.assign(g=np.r_[np.resize(before, 100), np.resize(list("abcd"), 100)])
    y = Y + 5 * (table["g"] == "d")
    first = quiet_fit(MLP(()), table[:100], y[:100], EXACT)
    with pytest.warns(DataWarning, match="starts afresh"):
        second = quiet_fit(MLP(()), table, y, EXACT, start=first)
    assert second.contrast("g", "a", "d", table)["mean"] == pytest.approx(5, abs=0.8)


def test_a_wild_cell_does_not_decide_a_linear_term_or_bend_it():
    table = X.assign(dose=X["dose"].mask(X.index == 0, 9999))
    with pytest.warns(DataWarning, match="far from the rest .* 9999 in row 0"):
        posterior = quiet_fit(LINE, table, Y, EXACT)
    slope = posterior.coefficients().loc["dose", "mean"]
    assert slope == pytest.approx(sm.OLS(Y[1:], sm.add_constant(X[1:])).fit().params["dose"], 0.02)
    assert posterior.contrast("dose", 0, 14, X)["mean"] == pytest.approx(14 * slope, rel=1e-3)


def test_a_linear_category_has_a_limit():
    table = pd.DataFrame({"shop": pd.Categorical(np.arange(1800) % 600)})
    with pytest.raises(ValueError, match="600 levels, and the limit is 500"):
        prepare(MLP(linear=["shop"]), table, np.arange(1800.0))


def test_the_scale_of_weights_that_are_not_whole_does_not_matter():
    weights = np.random.default_rng(1).uniform(0.5, 2, 200)
    shares = quiet_fit(LINE, X, Y, EXACT, weights=weights / weights.sum())
    expected = sm.WLS(Y, sm.add_constant(X), weights).fit(cov_type="HC0").bse["dose"]
    assert shares.coefficients().loc["dose", "sd"] == pytest.approx(expected, rel=0.15)
    estimator = BayesianMLPRegressor((), method=EXACT)
    plain = estimator.fit(X.to_numpy(), Y).predict(X.to_numpy())
    boosted = estimator.fit(X.to_numpy(), Y, np.full(200, 1 / 200)).predict(X.to_numpy())
    np.testing.assert_allclose(boosted, plain, atol=0.02)


@pytest.mark.parametrize("folds", [None, 4])
def test_a_frequency_tables_counts_are_split(folds):
    cells = pd.DataFrame({"x": np.repeat([0.0, 1.0, 2.0, 3.0], 2), "n": 1000 * np.arange(1, 9)})
    whole = prepare(MLP(()), cells, [0, 1] * 4, weights="n")
    splits = Splitting(test=0.25, folds=folds, repeats=1, shuffle=True).splits(whole, 0)
    for split in splits:
        np.testing.assert_array_equal(split.training.weight + split.testing.weight, cells["n"])
        np.testing.assert_allclose(split.testing.weight / cells["n"], 0.25, atol=0.07)
        assert sum(split.sizes) == cells["n"].sum()
    assert not folds or (sum(split.testing.weight for split in splits) == cells["n"]).all()


def test_cells_of_unlike_size_are_not_averaged_equally():
    cells = pd.DataFrame({"arm": list("aabb"), "on": list("pqpq"), "visits": [9000, 60] * 2})
    posterior = quiet_fit(MLP((2,)), cells, [900, 9, 990, 4], ROUGH["map"], trials="visits")
    bare = cells.drop(columns="visits")
    with pytest.raises(ValueError, match="had trials"):
        posterior.contrast("arm", "a", "b", bare)
    weighted = quiet_fit(MLP(()), bare, [0, 1, 1, 0], ROUGH["map"], weights=[9000, 60, 9000, 0])
    with pytest.raises(ValueError, match="had weights"):
        weighted.contrast("arm", "a", "b", bare)
    rate = posterior.contrast("arm", "a", "b", bare, weights=cells["visits"])["mean"]
    total = posterior.contrast("arm", "a", "b", cells)["mean"]
    assert rate * cells["visits"].mean() == pytest.approx(total, rel=1e-4)


@pytest.mark.parametrize("rows", [20, 200])
def test_only_a_target_that_presses_against_zero_gets_a_likelihood_above_it(rows):
    pressed = prepare(MLP(), X[:rows], (Y[:rows] + 0.5).abs()).model.likelihood
    assert not pressed.is_symmetric and pressed.link_name == "log"
    clear = prepare(MLP(), X[:rows], Y[:rows] + 20).model.likelihood
    assert clear.is_symmetric and not clear.floored


@pytest.mark.parametrize("role", ["validation", "test"])
@pytest.mark.parametrize("value", [0.0, -1.0])
def test_the_likelihood_allows_every_held_out_target(role, value):
    amounts = pd.Series(np.random.default_rng(1).gamma(0.7, np.exp(0.3 * X["z"])))
    held = amounts[:20].mask(amounts.index[:20] == 3, value)
    assert prepare(MLP(), X, amounts).encoding.targets.impossible(held).any()
    problem = prepare(MLP(), X, amounts, **{role: (X[:20], held)})
    for adapter in (problem.adapter, problem.adapter.for_every_split(problem)):
        assert not prepare(adapter.model, X, amounts).encoding.targets.impossible(held).any()


@pytest.mark.parametrize(
    ("likelihood", "y", "scales"),
    [
        ("gaussian", Y, ["target's units"] * 2),
        ("gamma", np.exp(Y), ["log", "relative"]),
        ("bernoulli", Y > 0, ["logit"]),
        ("hurdle", Y.clip(lower=0), ["log", "logit", "relative"]),
    ],
)
def test_each_coefficient_states_its_scale(likelihood, y, scales):
    posterior = quiet_fit(MLP((), linear=["dose"], likelihood=likelihood), X, y, ROUGH["map"])
    assert posterior.coefficients()["scale"].tolist() == scales


@pytest.mark.parametrize("goal", ["max", "learn"])
def test_a_candidate_that_is_listed_twice_is_suggested_once(goal):
    posterior, candidates = quiet_fit(LINE, X, Y, EXACT), pd.concat([X[:5]] * 3)
    assert sorted(posterior.suggest(candidates, n=5, goal=goal)) == [0, 1, 2, 3, 4]


def test_stratified_folds_are_told_from_serial_correlation():
    rng = np.random.default_rng(0)
    for shares in ([0.5, 0.5], [0.9, 0.1], [0.5, 0.3, 0.2]):
        folds = np.tile(np.repeat(np.arange(len(shares)), np.multiply(shares, 90).astype(int)), 9)
        assert _has_even_runs(folds[rng.random(len(folds)) < 0.8].astype(float))
    chains = [np.cumsum(rng.random(600) < flip) % 2.0 for flip in np.repeat([0.05, 0.1, 0.3], 10)]
    assert not any(map(_has_even_runs, chains))


@pytest.mark.parametrize(
    ("model", "y", "advice"),
    [
        (MLP(()), Y.clip(upper=-0.5), r"censored=1 \* \(y == -0.5\)"),
        (MLP(()), 100 / (1 + np.exp(-2.5 - Y)), 'likelihood="beta"'),
        (
            MLP((2,), monotone={"dose": -1}),
            Y,
            "go against `monotone`: the target rises along 'dose'",
        ),
    ],
)
def test_the_advice_names_the_bound_or_the_constraint(model, y, advice):
    with pytest.warns(FitWarning, match=advice) as caught:
        fit(model, X, y, method=MCLMC(chains=4), progress=False)
    assert not any("student_t" in str(each.message) for each in caught)


def test_slopes_that_differ_between_subjects_are_named():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"day": np.tile(np.arange(10.0), 30), "who": np.repeat(range(30), 10)})
    y = rng.normal(0.5, 1, 30)[table["who"]] * table["day"] + rng.normal(size=300)
    table = table.astype({"who": "category"})
    posterior = quiet_fit(MLP((), linear=["day"]), table, y, QUICK["laplace"])
    told = " ".join(posterior.diagnose().findings)
    assert "Rows of one level of 'who' err together" in told and "expected'" not in told


ANSWERS = [f"{i},{['Yes', 'No'][i % 2]},{['Yes', 'No'][i % 3 == 0]}" for i in range(40)]
READINGS = [f"  {1990 + i // 12}  {i % 12 + 1:2}   {8 + i % 9}.5   {40 + i}" for i in range(24)]


@pytest.mark.parametrize(
    ("above", "header", "below", "rows"),
    [
        ([], "Respondent,Cycles?,Swims?", [",Response,Response"], ANSWERS),
        ([], "Who,Cycles?,Swims?", ["Your number,Do you cycle?,Do you swim?"], ANSWERS),
        ([], "Respondent,Cycles?,Swims?", ["-,,"], ANSWERS),
        ([], "yyyy mm tmax rain", ["degC mm"], READINGS),
        ([], "yyyy mm tmax rain", ["(year) (month) (degC) (mm)"], READINGS),
        (["Hill", "Data that are missing are marked by dashes."], "y m t r", ["degC mm"], READINGS),
    ],
)
def test_lines_around_the_header_are_no_rows(above, header, below, rows, tmp_path):
    (tmp_path / "clean").write_text("\n".join([header, *rows]))
    (tmp_path / "real").write_text("\n".join([*above, header, *below, *rows]))
    try:
        found = read_table(tmp_path / "real")
    except ValueError as error:
        assert "Your number" in below[0] and "as `header`, and `skip`" in str(error)
        found = read_table(tmp_path / "real", header=1, skip=2)
    pd.testing.assert_frame_equal(found, read_table(tmp_path / "clean"))


@pytest.mark.parametrize("first", [",Unsure,Unsure", "NA,Refused,Refused", ",Maybe,"])
def test_an_unusual_first_row_is_kept(first, tmp_path):
    (tmp_path / "real").write_text("\n".join(["age,a,b", first, *ANSWERS]))
    assert len(read_table(tmp_path / "real", header=1)) == 41


def test_row_numbers_are_left_out_or_pointed_out():
    for name in ("X", "...1", "V1"):
        table = pd.DataFrame({name: np.arange(1, 201), **X})
        assert name in inputs_of(table).left_out and name in inputs_of(table[::3]).left_out
    assert not inputs_of(
        pd.DataFrame({"X": np.random.default_rng(1).permutation(200) * 7, **X})
    ).left_out
    with pytest.warns(DataWarning, match="counts the rows from 1"):
        inputs_of(pd.DataFrame({"entry": np.arange(1, 201), **X}))


FORKED = """
import multiprocessing, numpy as np, torch
from ppl_mlp import MAP, MLP, fit
torch.set_num_threads(2)
x = np.random.default_rng(0).normal(size=(3000, 20))
def run(seed):
    method = MAP(steps=5, starts=1, rounds=1, polish=False)
    return fit(MLP((4,)), x, x[:, 0], method=method, seed=seed, progress=False).predict(x).mean[0]
here = run(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert abs(pool.apply_async(run, [0]).get(300) - here) < 0.01
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks by default.")
def test_a_forked_worker_fits_after_a_threaded_fit_in_its_parent():
    assert subprocess.run([sys.executable, "-W", "ignore", "-c", FORKED]).returncode == 0
