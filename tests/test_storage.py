"""A saved fit opens whole: now, in a new process, and in every later release."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from cases import QUICK, linear, quiet_fit, regression_function, sine
from saved.make import FITS, FOLDER, X, line

from ppl_mlp import MLP, load
from ppl_mlp.storage import fits


@pytest.fixture(scope="module")
def posteriors():
    return {name: quiet_fit(MLP((4,)), *sine(40), method) for name, method in QUICK.items()}


@pytest.mark.parametrize("name", QUICK)
def test_all_of_a_fit_is_kept(posteriors, name, tmp_path):
    posterior = posteriors[name]
    posterior.save(tmp_path / "fit")
    load(tmp_path / "fit").save(tmp_path / "again")
    for found in (load(tmp_path / "again"), pickle.loads(pickle.dumps(posterior))):
        for field in ("model", "method", "seconds", "log_evidence", "account"):
            assert getattr(found, field) == getattr(posterior, field)
        assert repr(found.diagnose()) == repr(posterior.diagnose())
        assert str(found.history) == str(posterior.history)
        np.testing.assert_equal(dict(found.draws), dict(posterior.draws))


def test_a_new_process_predicts_the_same(posteriors, tmp_path):
    for name, posterior in posteriors.items():
        posterior.save(tmp_path / name)
    code = (
        "import sys, numpy, ppl_mlp\n"
        "each = {n: ppl_mlp.load(n).predict([[0.5], [9]]).interval() for n in sys.argv[1:]}\n"
        "numpy.savez('found', **each)"
    )
    subprocess.run([sys.executable, "-c", code, *posteriors], cwd=tmp_path, check=True)
    for name, found in np.load(tmp_path / "found.npz").items():
        np.testing.assert_array_equal(found, posteriors[name].predict([[0.5], [9]]).interval())


def test_a_loaded_fit_exports_prunes_and_goes_on(posteriors, tmp_path):
    posteriors["svi"].save(tmp_path / "fit")
    loaded, (x, y) = load(tmp_path / "fit"), sine(80)
    assert loaded.to_arviz().posterior["hidden1_weight"].shape == (1, 200, 4, 1)
    np.testing.assert_array_equal(
        *(p.pruned(0.5).predict(x).mean for p in (loaded, posteriors["svi"]))
    )
    resumed = quiet_fit(loaded.model, x, y, loaded.method, start=loaded)
    assert np.std(resumed.predict(x).mean - y) < 0.3


@pytest.mark.parametrize("name", FITS)
def test_version_1_files_still_predict_what_they_did(name):
    posterior = load(FOLDER / f"{name}.v1.fit", model=line if name == "function" else None)
    expected = pd.read_csv(FOLDER / f"{name}.v1.csv")
    pd.testing.assert_frame_equal(posterior.predict(X[:3]).to_frame(), expected, atol=1e-4)
    assert posterior.diagnose().verdict in repr(posterior)
    assert name == "function" or posterior.method == FITS[name][2]


def test_a_functions_fit_needs_that_function(tmp_path):
    X, y = linear()
    quiet_fit(regression_function, X, y, QUICK["map"]).save(tmp_path / "fit")
    for model, message in [
        (None, "model=regression_function"),
        (line, "with the sites"),
        (lambda x, y=None: regression_function(2 * x, y), "edited"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(tmp_path / "fit", model=model)


def test_a_failed_save_leaves_the_old_file(posteriors, tmp_path, monkeypatch):
    def fill_the_disk(path, data):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    posteriors["map"].save(tmp_path / "fit")
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(ValueError, match="No space left"):
        posteriors["svi"].save(tmp_path / "fit")
    assert load(tmp_path / "fit").method == QUICK["map"]
    assert [path.name for path in tmp_path.iterdir()] == ["fit"]


def test_other_files_are_refused(posteriors, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fits, "VERSION", fits.VERSION + 1)
        posteriors["map"].save(tmp_path / "newer")
    whole = (FOLDER / "chains.v1.fit").read_bytes()
    for content, message in [
        ((tmp_path / "newer").read_bytes(), "Upgrade ppl-mlp"),
        (whole[:-10], "truncated"),
        (b"", "truncated"),
        (pickle.dumps([1]), "not a fit"),
        (safetensors.numpy.save({"w": np.ones(1)}), "not a fit"),
        (whole.replace(b"categories", b"subprocess"), "damaged"),
    ]:
        (tmp_path / "other").write_bytes(content)
        with pytest.raises(ValueError, match=message):
            load(tmp_path / "other")
    with pytest.raises(ValueError, match="No such file"):
        load(tmp_path / "absent")
