"""The command line, and the recipes that it reads."""

import dataclasses
import subprocess
import sys

import arviz
import numpy as np
import pandas as pd
import pytest
from cases import ROOT, sine
from typer.testing import CliRunner

from ppl_mlp.cli import app
from ppl_mlp.cli.options import Fit
from ppl_mlp.cli.tables import training_rows
from ppl_mlp.cli.wording import as_flags
from ppl_mlp.inference.names import METHODS
from ppl_mlp.models.mlp import MODELS
from ppl_mlp.storage.recipes import load_recipe


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = sine(60)
    pd.DataFrame({"time": x[:, 0], "height": y}).to_csv("table.csv", index=False)
    (tmp_path / "small.toml").write_text('hidden = [4]\n[prior]\nname = "normal"\nscale = 2')
    short = 'name = "nuts"\nchains = 2\nwarmup = 50\ndraws = 60\nwarm_start = 200\nmax_depth = 5'
    (tmp_path / "=short.toml").write_text(short)
    for name in ("laplace", "map"):
        brief = f'name = "{name}"\nsteps = 100\nstarts = 1\nrounds = 2'
        (tmp_path / f"{name}.toml").write_text(brief)
    (tmp_path / "typo.toml").write_text('name = "nuts"\ndraw = 5')
    (tmp_path / "empty.csv").write_text("")
    (tmp_path / "ragged.csv").write_text("time,height\n1,2,3\n4,5,6\n")
    return lambda line: CliRunner().invoke(app, line.split())


def test_compare_prints_and_writes(run):
    result = run(
        "compare table.csv --target height --out a/b --model small.toml "
        "--method laplace.toml --method =short.toml"
    )
    assert result.exit_code == 0, result.output
    assert "best held-out log density" in result.stdout
    assert "4 tanh" in result.stdout
    table = pd.read_csv("a/b/comparison.csv", index_col="label")
    assert table["gradient"].to_dict() == {"laplace": "fused", "_short": "fused"}
    assert arviz.from_netcdf("a/b/_short.nc").log_likelihood["y"].shape == (2, 60, 48)


def test_the_check_the_baselines_and_rows_outside(run, monkeypatch):
    monkeypatch.setattr("ppl_mlp.comparison.baselines._TREES", (5, 10))
    common = "table.csv --target height --model small.toml --method =short.toml --check"
    compared = run(f"compare {common} --baselines --out out")
    table = pd.read_csv("out/comparison.csv", index_col="label")
    assert set(table.index) == {"_short", "constant", "linear", "boosted_trees"}, compared.output
    assert table.loc["_short", ["truth_coverage", "joint_lpd", "spread_far"]].gt(-9).all()
    assert "held the truth at" in " ".join(run(f"fit {common} --out fit").stdout.split())
    pd.DataFrame({"time": [0, 3.5]}).to_csv("new.csv", index=False)
    assert run("predict fit new.csv --outside --out found.csv").exit_code == 0
    assert pd.read_csv("found.csv")["outside"].tolist() == [False, True]


def test_advice_names_flags_and_files():
    assert as_flags('Add a sampler, or pass check=True. Try likelihood="gamma".') == (
        'Add a sampler, or pass --check. Try likelihood = "gamma" in a --model file.'
    )


def test_a_study_with_exposure_from_the_fit_to_its_conclusions(run):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"age": rng.normal(size=200), "city": list("ab") * 100, "years": rng.uniform(1, 9, 200)}
    )
    table.assign(claims=rng.poisson(table["years"] * np.exp(table["age"]))).to_csv(
        "claims.csv", index=False
    )
    common = "claims.csv --target claims --exposure YEARS --model small.toml --method =short.toml"
    for line in (f"fit {common} --out fit", f"compare {common} --out out"):
        assert "Left out as the exposure: years" in run(line).output
    assert run("explain fit claims.csv --out ranks.csv").exit_code == 0
    assert pd.read_csv("ranks.csv")["column"].tolist() == ["age", "city"]
    assert run("explain fit claims.csv --effect city").stdout.splitlines()[2].startswith("a ")
    assert run("explain fit claims.csv --contrast age 0 1 --out change.csv").exit_code == 0
    assert pd.read_csv("change.csv")["mean"].item() == pytest.approx(5 * (np.e - 1), rel=0.2)
    assert run("predict fit claims.csv --suggest 3 --goal max --out next.csv").exit_code == 0
    assert pd.read_csv("next.csv")["age"].gt(1).tolist() == [True] * 3


def test_compare_without_a_file_takes_a_bundled_table(run):
    assert run("compare --out out --model small.toml --method map.toml").exit_code == 0
    assert 40 < pd.read_csv("out/comparison.csv")["rmse"].item() < 80


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.csv --target height", "Cannot read absent.csv"),
        ("empty.csv --target height", "Cannot read empty.csv"),
        ("ragged.csv --target height", "--skip line 2"),
        ("table.csv --target 3", "positions run from 1 to 2"),
        ("table.csv --target height --drop HEIGHT", "both --target and --drop"),
        ("table.csv --target height --device cuda:9", 'Use device="cpu"'),
        ("table.csv", "--target: time, height"),
        ("table.csv --target hieght", "Did you mean 'height'"),
        ("table.csv --target height --method nutz", "Did you mean 'nuts'"),
        ("table.csv --target height --method typo.toml", "In typo.toml: Unknown NUTS option"),
        ("table.csv --target height --model absent.toml", "Cannot read absent.toml"),
        ("table.csv --target height --out table.csv", "Cannot write"),
    ],
)
def test_bad_input_exits_with_one_message(run, arguments, message):
    result = run(f"compare --out out {arguments}")
    assert result.exit_code == 2
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_fit_then_predict(run, tmp_path):
    x, y = sine(200)
    table = pd.DataFrame({"Time": x[:, 0], "leak": y, "height": y, "twice": 2 * y})
    table.mask(table["Time"] == x[3, 0], -99).to_csv("a.csv", sep=";", decimal=",", index=False)
    (tmp_path / "new.csv").write_text("name,leak,Time\n=cmd,x,1.5\nb,1,-1.5\nc,2,-99\nd,3,?\n")
    fitted = run(
        "fit a.csv --target HEIGHT,-1 --drop 2 --missing -99 --model small.toml --out a.fit"
    )
    assert "lack of a target: 1 row" in fitted.stderr
    assert run("predict a.fit new.csv --keep name --out p.csv").exit_code == 0
    found = pd.read_csv("p.csv")
    assert found["name"].tolist() == ["'=cmd", "b", "c", "d"]
    assert found["twice_mean"][:2].tolist() == pytest.approx([2, -2], abs=0.3)
    assert (found["height_lower"] < found["height_upper"]).all()
    assert found["height_mean"][2] == found["height_mean"][3]
    for line, message in [
        ("predict a.fit new.csv --out new.csv", "would overwrite"),
        ("predict a.fit table.csv --out p.csv", "lacks the columns ['Time']"),
        ("predict new.csv new.csv --out p.csv", "not a fit"),
        ("fit table.csv --target 2 --out .", "it is a folder"),
    ]:
        assert (result := run(line)).exit_code == 2
        assert message in result.stderr


def test_predict_reads_a_doubtful_file_as_the_fit_read_its_own(run, tmp_path):
    lines = [f"{i}\t{i},{i}5\t{i:02}/02/2024\t{i % 3}" for i in range(1, 20)]
    (tmp_path / "a.tsv").write_text("\n".join([*lines, "9\t2,500\t03/02/2024\tword"]))
    (tmp_path / "one.tsv").write_text("?\t2,500\t03/02/2024\t1")
    (tmp_path / "shifted.tsv").write_text("2,500\t03/02/2024\t1")
    run("fit a.tsv --target 1 --task regression --drop -1 --method =short.toml --out a.fit")
    run("predict a.fit a.tsv --out all.csv")
    run("predict a.fit one.tsv --out one.csv")
    assert pd.read_csv("one.csv")["mean"][0] == pytest.approx(pd.read_csv("all.csv")["mean"][19])
    assert "the fit's had 4" in run("predict a.fit shifted.tsv --out p.csv").stderr


def test_labels_stay_text_in_predictions(run):
    x = sine(60)[0][:, 0]
    pd.DataFrame({"x": x, "side": np.where(x > 0, "+SUM(A1)", "@left")}).to_csv(
        "b.csv", index=False
    )
    run("fit b.csv --target side --model small.toml --method laplace --out b.fit")
    run("predict b.fit b.csv --out p.csv")
    found = pd.read_csv("p.csv")
    assert set(found["label"]) == {"'+SUM(A1)", "'@left"}
    assert ((found["p_+SUM(A1)"] > 0.5) == (x > 0)).mean() > 0.95


def test_help_does_not_import_torch():
    code = "import sys, ppl_mlp.cli; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", METHODS.classes)
def test_each_methods_recipe_states_its_defaults(name):
    assert load_recipe(ROOT / "inference" / f"{name}.toml", METHODS) == METHODS.parse(name)


@pytest.mark.parametrize("path", sorted((ROOT / "models").glob("*.toml")), ids=lambda p: p.stem)
def test_model_recipes_resolve(path):
    assert "auto" not in repr(load_recipe(path, MODELS).resolve(*sine(60)))


def test_a_row_options_position_counts_the_files_columns(tmp_path):
    (path := tmp_path / "a.csv").write_text("time,dose,w,age\n" + "1,2,3,4\n5,6,7,8\n")
    flags = {each.name: each.default.default for each in dataclasses.fields(Fit)}
    _, _, rows = training_rows(Fit(**flags | {"file": path, "target": ["1"], "weights": "3"}))
    assert rows["weights"] == "w"
