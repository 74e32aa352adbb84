"""How long a large, untidy file takes to read and to encode."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from harness import publish

from ppl_mlp import MLP, read_table
from ppl_mlp.fitting.problem import prepare


def data(rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 10))
    return X, np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + 0.3 * rng.normal(size=rows)


def reading() -> None:
    table = {}
    for count in (100_000, 1_000_000):
        X, y = data(count)
        frame = pd.DataFrame(X[:, :7].round(3), columns=list("abcdefg")).assign(
            town=np.array(["Oslo", "Rome", "Lima"])[np.arange(count) % 3],
            moment=pd.date_range("2020-01-01", periods=count, freq="min"),
            y=y.round(4),
        )
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "table.csv")
            frame.mask(frame == 0).to_csv(path, sep=";", decimal=",", index=False, na_rep="n/a")
            started = time.perf_counter()
            frame = read_table(path)
            read = time.perf_counter()
            prepare(MLP(), frame.drop(columns="y"), frame["y"])
            table[f"{count:,}"] = {
                "MB": f"{path.stat().st_size / 1e6:.0f}",
                "Reading, s": f"{read - started:.1f}",
                "Encoding, s": f"{time.perf_counter() - read:.2f}",
            }
    publish("reading", pd.DataFrame(table).T.rename_axis("Rows"))


if __name__ == "__main__":
    reading()
