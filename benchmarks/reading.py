"""How time and memory grow with the rows.

Usage: scale.py [rows] [reading]
"""

import resource
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from harness import main, publish, stored

from ppl_mlp import MCLMC, MLP, SGHMC, SVI, Laplace, fit, read_table
from ppl_mlp._internal.progress import Progress
from ppl_mlp.analysis.loo import psis_loo
from ppl_mlp.backends.selection import select_backend
from ppl_mlp.fitting.problem import prepare

MODEL = MLP((16, 16))
# Memory does not depend on the number of steps, so these are cut short.
METHODS = {
    "mclmc": MCLMC(chains=4, warmup=5, draws=25, steps=1),
    "sghmc": SGHMC(warmup=5, draws=25),
    "svi": SVI(steps=1000, draws=100),
    "laplace": Laplace(steps=200, draws=100),
}


def data(rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 10))
    return X, np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + 0.3 * rng.normal(size=rows)


def peak(name: str, rows: int) -> float:
    """In GB, beyond the data and the loaded libraries."""
    fit(MODEL, *data(100), method=METHODS["sghmc"], progress=False).to_arviz()
    X, y = data(rows)
    before = psutil.Process().memory_info().rss
    posterior = fit(MODEL, X, y, method=METHODS[name], progress=False)
    repr(posterior.diagnose())
    psis_loo(posterior._state)
    posterior.predict(X).log_prob(y)
    posterior.to_arviz()
    return (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e9


def alone(*arguments: object) -> float:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(peak, *arguments).result()


def gradient_seconds(rows: int) -> float:
    target = select_backend(
        prepare(MODEL, *data(rows)).target(), required=True, progress=Progress(False)
    )
    positions = target.x.new_full((4, target.dim), 0.1)
    return min(timeit.repeat(lambda: target.value_and_grad(positions), number=1, repeat=20)) / 4


def rows() -> None:
    table = {}
    for count in (10_000, 100_000, 1_000_000):
        peaks = {name: stored(f"scale/{name}-{count}", alone, name, count) for name in METHODS}
        seconds = gradient_seconds(count)
        table[f"{count:,}"] = {
            "Gradient, ms": f"{1e3 * seconds:.2f}",
            "For a row, ns": f"{1e9 * seconds / count:.0f}",
        } | {f"{name}, GB": f"{size:.2f}" for name, size in peaks.items()}
    publish("scale", pd.DataFrame(table).T.rename_axis("Rows"))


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
    main(rows, reading)
