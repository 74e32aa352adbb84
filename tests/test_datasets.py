"""The loaders, on files made here: no test downloads anything."""

import gzip

import numpy as np
import pytest

from ppl_mlp import datasets
from ppl_mlp.datasets import load_fashion_mnist, load_uci


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PPL_MLP_DATA", str(tmp_path))
    (tmp_path / "uci").mkdir()
    return tmp_path / "uci"


def test_splits_are_those_of_the_published_recipe(folder):
    np.savetxt(folder / "bostonHousing.txt", np.arange(506.0)[:, None] + [0, 0.5])
    generator = np.random.RandomState(1)
    for split in range(3):
        order = generator.permutation(506)
        X_train, y_train, X_test, y_test = load_uci("boston", split=split)
        assert X_train[:, 0].tolist() == (y_train - 0.5).tolist() == order[:455].tolist()
        assert X_test[:, 0].tolist() == (y_test - 0.5).tolist() == order[455:].tolist()


def test_navals_last_column_is_unused(folder):
    np.savetxt(folder / "naval-propulsion-plant.txt", np.tile(np.arange(18), (20, 1)))
    split = load_uci("naval")
    assert split.X_train.shape == (18, 16)
    assert set(split.y_train) == {16}


@pytest.mark.parametrize(
    ("name", "split", "message"),
    [("bostn", 0, "Did you mean 'boston'"), ("protein", 5, "0 to 4"), ("yacht", 0, "is missing")],
)
def test_bad_requests(folder, name, split, message):
    with pytest.raises(ValueError, match=message):
        load_uci(name, split=split)


def test_a_download_is_checked_against_its_checksum(tmp_path, monkeypatch):
    monkeypatch.delenv("PPL_MLP_DATA", raising=False)
    monkeypatch.setattr(datasets.pooch, "os_cache", lambda name: tmp_path)
    monkeypatch.setattr(
        datasets.pooch.core,
        "choose_downloader",
        lambda url, **options: lambda url, path, pooch: np.savetxt(path, np.ones((9, 3))),
    )
    with pytest.raises(ValueError, match="SHA256 hash"):
        load_uci("yacht")


def test_images_come_as_rows_on_one_scale(folder):
    pixels = np.arange(2 * 784).astype(np.uint8)
    (folder := folder.with_name("fashion-mnist")).mkdir()
    (folder / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + pixels.tobytes()))
    (folder / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + bytes([7, 2])))
    X, y = load_fashion_mnist()
    np.testing.assert_allclose(126 * X, pixels.reshape(2, 784), rtol=1e-6)
    assert y.tolist() == [7, 2]
