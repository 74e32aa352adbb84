"""An exported file, run by onnxruntime, against `predict` on rows that the export never saw."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from cases import ROUGH, linear, mostly_slow, quiet_fit, regression_function
from typer.testing import CliRunner

from ppl_mlp import MLP, SVI, Laplace, Network, likelihoods, load, read_table
from ppl_mlp.cli import app
from ppl_mlp.export.onnx import special
from ppl_mlp.export.onnx.inputs import UNSEEN
from ppl_mlp.inference import results

pytestmark = pytest.mark.filterwarnings("ignore::ppl_mlp.DataWarning")

SAMPLER = ROUGH["mclmc"]
TOWNS = ["Oslo", "São Paulo", "a.b (c)", "7", "None"]


def table(rows, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "x": rng.normal(size=rows),
            "year": 2e9 + rng.uniform(0, 30, rows),
            "town": rng.choice(TOWNS, rows),
            "paid": rng.choice(["no", "yes"], rows),
            "days": rng.integers(1, 9, rows).astype(float),
        }
    )
    signal = np.sin(X["x"]) + (X["town"] == "Oslo") + 0.5 * rng.normal(size=rows)
    X.loc[::7, "x"], X.loc[3::11, "town"] = np.nan, None
    return X, signal.to_numpy()


(X, Y), NEW = table(150, 0), table(40, 1)[0]
AMOUNT, GRADE = np.exp(Y), np.digitize(Y, [0, 1])
COUNT, TWO = np.floor(3 * AMOUNT), np.column_stack([Y, Y + X["days"]])


def run(path, rows, unseen=False):
    session = onnxruntime.InferenceSession(str(path))
    feed = {
        each.name: rows[each.name].fillna("").to_numpy(object)
        if each.type == "tensor(string)"
        else rows[each.name].to_numpy(float)
        for each in session.get_inputs()
    }
    names = [each.name for each in session.get_outputs() if unseen or each.name != "unseen"]
    return pd.DataFrame(dict(zip(names, session.run(names, feed), strict=True)))


def assert_agrees(posterior, path, rows=NEW, level=0.9):
    posterior.to_onnx(path, level=level)
    expected = posterior.predict(rows).to_frame(level).reset_index(drop=True)
    pd.testing.assert_frame_equal(
        run(path, rows), expected, check_dtype=False, rtol=2e-4, atol=2e-4
    )


LIKELIHOODS = {
    "auto": ("auto", Y, {}),
    "gaussian": ("gaussian", Y, {"offset": "days"}),
    "student_t": ("student_t", Y, {"weights": "days", "weight_type": "precision"}),
    "laplace": ("laplace", Y, {}),
    "floored": (likelihoods.Gaussian(nonnegative=True), AMOUNT, {}),
    "warped": ("warped", AMOUNT, {}),
    "log_normal": ("log_normal", AMOUNT, {"censored": AMOUNT > 4}),
    "gamma": ("gamma", AMOUNT, {"exposure": "days"}),
    "weibull": ("weibull", AMOUNT, {}),
    "poisson": ("poisson", COUNT, {"exposure": "days"}),
    "negative_binomial": ("negative_binomial", 40 * COUNT, {}),
    "claims": (likelihoods.Hurdle(link="poisson"), AMOUNT * (Y > 0), {"exposure": "days"}),
    "hurdle of counts": (likelihoods.Hurdle("negative_binomial"), COUNT * (Y > 0), {}),
    "binomial": ("auto", np.minimum(COUNT, X["days"]), {"trials": "days"}),
    "beta": ("beta", AMOUNT / (1 + AMOUNT), {}),
    "two classes": ("auto", Y > 0.3, {}),
    "classes": ("auto", np.array(["low", "mid", "top"])[GRADE], {}),
    "ordinal": ("ordinal", GRADE, {}),
    "hinge": ("hinge", GRADE, {}),
    "labels": ("bernoulli", (TWO > [0, 4]).astype(int), {}),
    "multivariate": (likelihoods.MultivariateGaussian(), TWO, {}),
    "tasks": ({"n": "poisson", "c": "auto"}, pd.DataFrame({"n": COUNT, "c": Y > 0}), {}),
}


@pytest.mark.parametrize("name", mostly_slow(LIKELIHOODS, ["classes"]))
def test_each_likelihood_predicts_the_same(name, tmp_path):
    likelihood, y, options = LIKELIHOODS[name]
    posterior = quiet_fit(MLP((4,), likelihood=likelihood), X, y, SAMPLER, **options)
    assert_agrees(posterior, tmp_path / "fit.onnx", level=0.8)


BRIEF = {"steps": 50, "starts": 1, "rounds": 1, "polish": False, "draws": 60}
METHODS = {name: ROUGH[name] for name in ("map", "svi", "swag", "dropout", "ensemble")} | {
    name: Laplace(curvature=name, **BRIEF) for name in ("full", "kronecker", "last_layer")
}


@pytest.mark.parametrize("name", mostly_slow(METHODS, ["full"]))
def test_each_kind_of_approximation_predicts_the_same(name, tmp_path):
    quiet_fit(MLP((4,)), X, Y > 0, METHODS[name]).save(tmp_path / "fit")
    assert_agrees(load(tmp_path / "fit"), tmp_path / "fit.onnx")


MODELS = {
    "structure": (MLP((4,), linear=["paid"], monotone={"days": 1}), {}),
    "scalings": (
        MLP((4, 3), activation="gelu", prior="horseshoe"),
        {"whiten": True, "squash": True},
    ),
    "channels": (MLP((4,), frequencies=4, channels=2), {}),
    "softplus": (MLP((4,), activation="softplus", prior="normal"), {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_structure_scalings_and_wild_cells_are_exported(name, tmp_path):
    model, options = MODELS[name]
    wild = X.assign(x=X["x"].mask(X.index == 1, 1e6))
    posterior = quiet_fit(model, wild, Y > 0, SAMPLER, **options)
    assert_agrees(posterior, tmp_path / "fit.onnx", NEW.assign(x=NEW["x"] ** 5))


@pytest.mark.slow
def test_streamed_draws_and_unnamed_columns_are_exported(monkeypatch, tmp_path):
    monkeypatch.setattr(results, "_MOST_HELD", 0)
    x, y = linear()
    posterior = quiet_fit(MLP((4,)), x, y, SVI(steps=50, draws=20, kl_weight=1))
    posterior.to_onnx(tmp_path / "fit.onnx")
    found = run(tmp_path / "fit.onnx", pd.DataFrame(x, columns=["0", "1", "2"]))
    pd.testing.assert_frame_equal(found, posterior.predict(x).to_frame(), rtol=2e-4, atol=2e-4)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A fit with a category of many levels, read from a file that marks missing cells by -999."""
    folder, (rows, y) = tmp_path_factory.mktemp("onnx"), table(900, 2)
    shops = np.arange(900) % 300
    rows = rows.assign(shop=[f"s{i}" for i in shops], x=rows["x"].fillna(-999))
    rows.to_csv(folder / "rows.csv", index=False)
    rows = read_table(folder / "rows.csv", missing=["-999"])
    model, y = MLP((4,), likelihood="log_normal"), np.exp(y + np.sin(shops))
    method = SVI(steps=300, draws=1000, kl_weight=1)
    quiet_fit(model, rows, y, method, exposure="days").save(folder / "fit")
    result = CliRunner().invoke(
        app, ["export", str(folder / "fit"), "--out", str(folder / "f.onnx")]
    )
    assert result.exit_code == 0, result.output
    return load(folder / "fit"), folder / "f.onnx", rows[:40]


def test_labels_and_missing_cells_are_read_as_predict_reads_them(exported):
    posterior, path, rows = exported
    spellings = [" oslo ", "SA\u0303O\u00a0PAULO", "a.b (c)", "007", "None", "n/a", "", "?"]
    rows = rows.assign(town=np.resize(spellings, 40), x=np.resize([-999, np.nan, 0.5], 40))
    expected = posterior.predict(rows).to_frame().reset_index(drop=True)
    pd.testing.assert_frame_equal(run(path, rows), expected, rtol=2e-4)


def test_whole_codes_may_be_written_as_floats_and_the_levels_are_listed(exported):
    posterior, path, rows = exported
    expected = posterior.predict(rows.assign(town=7.0)).to_frame().reset_index(drop=True)
    pd.testing.assert_frame_equal(run(path, rows.assign(town="7.0")), expected, rtol=2e-4)
    levels = onnxruntime.InferenceSession(str(path)).get_modelmeta().custom_metadata_map
    assert json.loads(levels["paid"]) == ["no", "yes"]
    assert levels.keys() == {"town", "paid", "shop"}


def test_every_unseen_level_is_predicted_as_one_of_them(exported):
    posterior, path, rows = exported
    expected = posterior.predict(rows.assign(shop=UNSEEN, town=UNSEEN)).to_frame()
    found = run(path, rows.assign(shop="new", town="aXb (c)"))
    pd.testing.assert_frame_equal(found, expected.reset_index(drop=True), rtol=2e-4)


def test_the_last_output_marks_unseen_labels_and_no_rows_give_none(exported):
    _, path, rows = exported
    rows = rows[:4].assign(town=["Oslo", "Olso", "", "Oslo"], shop=["s1", "s1", "s2", "t"])
    found = run(path, rows, unseen=True)
    assert found.iloc[:, -1].tolist() == [False, True, False, True]
    assert run(path, rows[:0], unseen=True).shape == (0, found.shape[1])


def test_many_levels_a_duration_and_a_wild_linear_cell_are_exported(tmp_path):
    rng, levels = np.random.default_rng(0), np.arange(100_000) % 50_000
    rows = pd.DataFrame({"shop": pd.Categorical(levels), "x": rng.normal(size=len(levels))})
    rows.loc[0, "x"], rows["wait"] = 1e9, pd.to_timedelta(levels % 7, unit="D")
    method = ROUGH["map"].replaced({"steps": 2})
    posterior = quiet_fit(MLP((), linear=["x"]), rows, rng.normal(size=len(rows)), method)
    posterior.to_onnx(tmp_path / "f.onnx")
    some = rows[::9001]
    given = some.astype({"shop": str}).assign(**{"wait (seconds)": some["wait"].dt.total_seconds()})
    found = run(tmp_path / "f.onnx", given, unseen=True)
    np.testing.assert_allclose(found["mean"], posterior.predict(some).mean, atol=1e-4)
    assert not found["unseen"].any()


@pytest.mark.parametrize(("column", "value"), [("days", 0.0), ("days", np.nan), ("x", np.inf)])
def test_a_value_that_predict_refuses_fails_by_name(exported, column, value):
    with pytest.raises(Exception, match=f"Column '{column}' must hold"):
        run(exported[1], exported[2].assign(**{column: value}))


def test_the_file_runs_quietly_without_torch(exported):
    code = f"""
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession({str(exported[1])!r})
row = {{i.name: numpy.array(["a" if "string" in i.type else 1.0]) for i in session.get_inputs()}}
print(len(session.run(None, row)), "torch" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.split() == ["6", "False"]
    assert "ppl_mlp" not in result.stderr


def test_a_file_that_disagrees_is_not_written(monkeypatch, tmp_path):
    monkeypatch.setitem(special.OPERATORS, torch.ops.aten.special_entr.default, lambda p: p * p)
    (tmp_path / "fit.onnx").write_text("earlier")
    with pytest.raises(RuntimeError, match="'entropy' where predict gives"):
        quiet_fit(MLP(()), X[["year"]], Y > 0, ROUGH["map"]).to_onnx(tmp_path / "fit.onnx")
    assert (tmp_path / "fit.onnx").read_text() == "earlier"


class Own(likelihoods.Gaussian):
    pass


PLAIN = X[["year", "days"]]
REFUSED = {
    "regression_function": (regression_function, PLAIN),
    "Network": (Network(torch.nn.Linear(2, 1)), PLAIN),
    "likelihood Own": (MLP((), likelihood=Own()), PLAIN),
    "'when' holds dates": (MLP(()), PLAIN.assign(when=pd.date_range("2020", periods=len(X)))),
    r"\['mean'\] have no name, or": (MLP(()), PLAIN.rename(columns={"days": "mean"})),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_expressed_is_refused_by_name(cause, tmp_path):
    posterior = quiet_fit(*REFUSED[cause], Y, ROUGH["map"])
    with pytest.raises(ValueError, match=cause):
        posterior.to_onnx(tmp_path / "fit.onnx")
    assert not list(tmp_path.iterdir())
