"""Which new rows are marked as beyond the training rows, and which of them warn."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from cases import QUICK, quiet_fit
from sklearn.datasets import load_digits
from typer.testing import CliRunner

from ppl_mlp import MLP, FitWarning, load
from ppl_mlp.cli import app
from ppl_mlp.encoding.extent import Extent


def extent_of(x):
    return Extent.of(x, np.zeros(x.shape[1], bool), np.zeros(x.shape, bool))


def mixed(rows, columns, seed=0):
    """Gaussian, skewed and sparse columns. The third is the sum of the first two."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns))
    x[:, 3::3] = 100 * np.exp(x[:, 3::3])
    x[:, 4::3] *= rng.random(x[:, 4::3].shape) < 0.05
    x[:, 2] = x[:, 0] + x[:, 1]
    return x


@pytest.mark.parametrize(("rows", "columns"), [(30, 50), (100, 5), (100, 1000), (1000, 100)])
def test_few_ordinary_rows_are_marked_at_any_width(rows, columns):
    shares = []
    for seed in range(10):
        x = mixed(rows + 200, columns, seed)
        extent = extent_of(x[:rows])
        assert not extent.outside(x[:rows]).any()
        shares.append(extent.outside(x[rows:]).mean())
    assert np.mean(shares) < 0.04


@pytest.mark.parametrize(("rows", "columns"), [(100, 5), (300, 100), (1000, 300)])
def test_rows_beyond_a_range_or_off_a_relation_are_marked(rows, columns):
    x = mixed(rows + 50, columns)
    extent, beyond, off, negative = extent_of(x[:rows]), *np.stack([x[rows:]] * 3)
    beyond[:, 0] = 9
    beyond[:, 2] = beyond[:, 0] + beyond[:, 1]
    off[:, 2] -= 2 * np.sign(off[:, 2])
    negative[:, 3] = -300
    assert all(extent.outside(new).all() for new in (beyond, off, negative))


def test_nearly_blank_pixels_are_seldom_marked_and_do_not_warn():
    x = np.random.default_rng(0).permutation(load_digits().data)
    extent, new = extent_of(x[:100]), x[100:]
    assert extent.outside(new).mean() < 0.04 and not extent.far(new).any()
    new[:, 8] = 1000
    assert extent.outside(new).all()


def test_repeats_change_nothing_and_older_files_keep_their_bare_ranges():
    x = mixed(300, 200)
    extent, new = extent_of(x[:100]), x[100:]
    np.testing.assert_array_equal(extent_of(x[:100].repeat(3, 0)).margins, extent.margins)
    bare = ((new < x[:100].min(0)) | (new > x[:100].max(0))).any(1)
    np.testing.assert_array_equal(replace(extent, margins=None).outside(new), bare)


@pytest.mark.parametrize("persistent", [True, False])
def test_a_forecast_warns_if_errors_persist(persistent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.normal(size=160), "day": pd.date_range("2020", periods=160)})
    noise = rng.normal(size=150)
    y = 0.2 * np.arange(150) + (noise.cumsum() if persistent else noise)
    quiet_fit(MLP((), likelihood="gaussian"), X[:150], y, QUICK["laplace"]).save("fit")
    posterior = load("fit")
    with warnings.catch_warnings(record=True, action="always", category=FitWarning) as caught:
        posterior.predict(X[:150])
        posterior.predict(X)
    assert [each.filename for each in caught] == ([__file__] if persistent else [])
    assert all("10 of the 160 rows" in str(w.message) and "'day'" in str(w.message) for w in caught)
    X.to_csv("new.csv", index=False)
    with warnings.catch_warnings(action="always", category=FitWarning):
        result = CliRunner().invoke(app, ["predict", "fit", "new.csv", "--out", "found.csv"])
    assert result.exit_code == 0
    assert result.stderr.count("compare with --no-shuffle") == int(persistent)


@pytest.mark.parametrize("order", [1, -1])
def test_a_forecast_warns_if_a_network_has_absorbed_the_correlation(order):
    X, rng = pd.DataFrame({"year": 1900.0 + np.arange(110)}), np.random.default_rng(0)
    y = 10 * np.sin(np.arange(100) / 25) + rng.normal(size=100)
    posterior = quiet_fit(
        MLP((4,), activation="tanh"), X[:100][::order], y[::order], QUICK["mclmc"]
    )
    assert posterior.diagnose().checks["passed"].all()
    with pytest.warns(FitWarning, match="10 of the 110 rows"):
        posterior.predict(X)
