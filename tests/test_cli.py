"""The command line, and the recipes that it reads."""

import subprocess
import sys

import arviz
import pandas as pd
import pytest
from cases import ROOT, sine
from typer.testing import CliRunner

from ppl_mlp import read_table
from ppl_mlp.cli import app
from ppl_mlp.inference.names import METHODS
from ppl_mlp.models.mlp import MODELS
from ppl_mlp.recipes import load_recipe


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = sine(60)
    pd.DataFrame({"time": x[:, 0], "height": y}).to_csv("table.csv", index=False)
    (tmp_path / "small.toml").write_text('hidden = [4]\n[prior]\nname = "normal"\nscale = 2')
    (tmp_path / "=short.toml").write_text('name = "nuts"\nchains = 2\nwarmup = 50\ndraws = 60')
    (tmp_path / "typo.toml").write_text('name = "nuts"\ndraw = 5')
    (tmp_path / "empty.csv").write_text("")
    (tmp_path / "ragged.csv").write_text("time,height\n1,2,3\n4,5,6\n")
    return lambda line: CliRunner().invoke(app, line.split())


def test_compare_prints_and_writes(run):
    result = run(
        "compare table.csv --target height --out a/b --model small.toml "
        "--method laplace --method =short.toml"
    )
    assert result.exit_code == 0, result.output
    assert "did best" in result.stdout
    assert "4 tanh" in result.stdout
    table = pd.read_csv("a/b/comparison.csv", index_col="label")
    assert table["gradient"].to_dict() == {"laplace": "fused", "_short": "fused"}
    assert arviz.from_netcdf("a/b/_short.nc").log_likelihood["y"].shape == (2, 60, 48)


def test_compare_without_a_file_takes_a_bundled_table(run):
    assert run("compare --out out --model small.toml --method map").exit_code == 0
    assert 40 < pd.read_csv("out/comparison.csv")["rmse"].item() < 80


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.csv --target height", "Cannot read absent.csv"),
        ("empty.csv --target height", "Cannot read empty.csv"),
        ("ragged.csv --target height", "Cannot read ragged.csv"),
        ("table.csv", "--target: time, height"),
        ("table.csv --target hieght", "Did you mean 'height'"),
        ("table.csv --target height --method nutz", "Did you mean 'nuts'"),
        ("table.csv --target height --method typo.toml", "In typo.toml: Unknown NUTS option"),
        ("table.csv --target height --model absent.toml", "Cannot read absent.toml"),
        ("table.csv --target height --out table.csv", "Cannot write to the folder"),
    ],
)
def test_bad_input_exits_with_one_message(run, arguments, message):
    result = run(f"compare --out out {arguments}")
    assert result.exit_code == 2
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_help_does_not_import_torch():
    code = "import sys, ppl_mlp.cli; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_labels_that_look_missing_stay_labels(tmp_path):
    (tmp_path / "table.csv").write_text("x,region\n1,NA\n2,None\n")
    assert read_table(tmp_path / "table.csv")["region"].tolist() == ["NA", "None"]


@pytest.mark.parametrize("name", METHODS.classes)
def test_each_methods_recipe_states_its_defaults(name):
    assert load_recipe(ROOT / "inference" / f"{name}.toml", METHODS) == METHODS.parse(name)


@pytest.mark.parametrize("path", sorted((ROOT / "models").glob("*.toml")), ids=lambda p: p.stem)
def test_model_recipes_resolve(path):
    assert "auto" not in repr(load_recipe(path, MODELS).resolve(*sine(60)))
