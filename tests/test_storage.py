"""A saved fit opens whole: now, in a new process, and in every later release."""

import dataclasses
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from cases import QUICK, ROUGH, linear, quiet_fit, regression_function, sine
from saved import make_more, make_v2, make_v3
from saved.make import FITS, FOLDER, X, line

from ppl_mlp import MLP, load
from ppl_mlp.inference import results
from ppl_mlp.storage import container, migrations, records


@pytest.fixture(scope="module")
def posteriors():
    return {
        name: quiet_fit(MLP((4,)), *sine(40), method)
        for name, method in (ROUGH | {"map": QUICK["map"]}).items()
    }


@pytest.mark.parametrize("name", QUICK)
def test_all_of_a_fit_is_kept(posteriors, name, tmp_path):
    posterior = posteriors[name]
    posterior.save(tmp_path / "fit")
    load(tmp_path / "fit").save(tmp_path / "again")
    for found in (load(tmp_path / "again"), pickle.loads(pickle.dumps(posterior))):
        for field in ("model", "method", "seconds", "log_evidence", "account"):
            assert getattr(found, field) == getattr(posterior, field)
        assert repr(found.diagnose()) == repr(posterior.diagnose())
        if posterior.history is None:
            assert found.history is None
        else:
            pd.testing.assert_frame_equal(found.history, posterior.history, check_exact=True)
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
    found = posterior.predict(X[:3]).to_frame()[expected.columns]
    pd.testing.assert_frame_equal(found, expected, atol=1e-4)
    assert posterior.diagnose().verdict in repr(posterior)
    method = FITS[name][2].replaced({"randomized": False}) if name == "points" else FITS[name][2]
    assert name == "function" or posterior.method == method


@pytest.mark.parametrize("name", make_more.NAMES)
@pytest.mark.parametrize("most_held", [0, 2**40])
def test_version_1_draws_and_encodings_do_not_follow_todays_code(
    name, most_held, monkeypatch, tmp_path
):
    monkeypatch.setattr(results, "_MOST_HELD", most_held)
    load(FOLDER / f"{name}.v1.fit").save(tmp_path / "migrated")
    found = make_more.predictions(load(tmp_path / "migrated"), name)
    expected = pd.read_csv(FOLDER / f"{name}.v1.csv")
    pd.testing.assert_frame_equal(found[expected.columns], expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", make_v2.FITS)
def test_version_2_files_still_predict_what_they_did(name, tmp_path):
    make_v2.loaded(FOLDER / f"{name}.v2.fit", name).save(tmp_path / "migrated")
    posterior = make_v2.loaded(tmp_path / "migrated", name)
    expected = pd.read_csv(FOLDER / f"{name}.v2.csv")
    found = make_v2.predictions(posterior, name)[expected.columns]
    pd.testing.assert_frame_equal(found, expected, atol=1e-5, rtol=1e-5, check_dtype=False)
    assert posterior.method == make_v2.FITS[name][3]
    assert posterior.diagnose().verdict in repr(posterior)


@pytest.mark.parametrize("name", make_v3.MODELS)
def test_version_3_files_open_whole_and_predict_what_they_did(name, tmp_path):
    make_v3.loaded(FOLDER / f"{name}.v3.fit", name).save(tmp_path / "migrated")
    posterior = make_v3.loaded(tmp_path / "migrated", name)
    found = make_v3.contents(posterior, name)
    for key, expected in json.loads((FOLDER / f"{name}.v3.json").read_text()).items():
        if np.asarray(expected).dtype.kind == "f":
            np.testing.assert_allclose(found[key], expected, 1e-5, 1e-5, err_msg=key)
        else:
            assert found[key] == expected, key
    assert all(finding[:40] in repr(posterior.diagnose()) for finding in found["findings"])
    assert type(posterior.resolved_method) is type(posterior.method)
    if name in make_v3.TABLES:  # SGHMC's step size was then 1 by default.
        then = {"step_size": 1.0} if name == "minibatches" else {}
        assert posterior.method == make_v3.TABLES[name][3].replaced(then)


@pytest.mark.parametrize("kind", records.RECORDS)
def test_every_attribute_of_a_record_has_a_key(kind):
    cls, attributes = records.RECORDS[kind].cls, records.RECORDS[kind].attributes
    names = getattr(cls, "_fields", None) or [field.name for field in dataclasses.fields(cls)]
    rebuilt = {"frozen"}  # Frozen layers are the user's code, and come from the module on loading.
    if kind == "shaped_inputs":  # It has no columns, so what it inherits is always empty.
        rebuilt |= {field.name for field in dataclasses.fields(cls.__base__)}
    assert sorted(attributes.values()) == sorted(set(names) - rebuilt)


def test_a_new_attribute_takes_its_default_from_the_format(monkeypatch):
    @dataclasses.dataclass(frozen=True, eq=False)
    class Later(records.RECORDS["number"].cls):
        added: str = "the default for new fits"

    keys = records.RECORDS["number"].keys + " added"
    monkeypatch.setitem(records.RECORDS, "number", records.Record(Later, keys))
    monkeypatch.setitem(migrations._ADDED, "number", {"added": "what older files meant"})
    encoder = load(FOLDER / "chains.v1.fit")._state.encoding.inputs.used["size"]
    assert encoder.added == "what older files meant"


def test_any_damage_to_a_file_is_noticed(posteriors, tmp_path):
    posteriors["nuts"].save(tmp_path / "fit")
    whole = (tmp_path / "fit").read_bytes()
    seconds = json.dumps(posteriors["nuts"].seconds).encode()
    for content in [
        whole[:-3000] + bytes(1000) + whole[-2000:],
        whole[:-1] + bytes([whole[-1] ^ 1]),
        whole.replace(seconds, b"7" * len(seconds)),
        whole.replace(b'"version":"%d"' % container.VERSION, b'"version":"1"'),
        whole.replace(b"sha256", b"sha257"),
    ]:
        assert content != whole
        (tmp_path / "fit").write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            load(tmp_path / "fit")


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
        patch.setattr(container, "VERSION", container.VERSION + 1)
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
