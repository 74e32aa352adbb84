"""The CPU time and score of each approximate method, beside MCLMC's. Resumable."""

import time
import warnings
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats
import torch
from harness import data_file, publish, stored

from ppl_mlp import MLP, DataWarning, fit

warnings.simplefilter("ignore", DataWarning)

METHODS = ("map", "laplace", "svi", "swag", "ivon", "ensemble", "dropout")
TABLES = {
    100: ("cpu_act", "houses", "wind", "puma8NH", "phoneme"),
    1000: ("cpu_act", "houses", "wind", "phoneme"),
    10_000: ("houses", "sleep"),
}
CLASSIFICATION = ("phoneme", "sleep")
HELD_OUT = 2000
REGRESSION = MLP(likelihood="heteroscedastic")
"""A given likelihood keeps its choice out of the times."""


@cache
def _table(name: str) -> tuple[Any, Any]:
    table = pd.read_csv(data_file(f"larger/{name}.tsv.gz"), sep="\t")
    table = table.sample(frac=1, random_state=0)
    y = table.pop("target")
    return table.to_numpy(float), y.to_numpy(str if name in CLASSIFICATION else float)


def measure(name: str, rows: int, method: Any, seed: int = 0) -> dict[str, float]:
    """Fit the first `rows`. The last rows test, and those before them are for choosing defaults."""
    X, y = _table(name)
    model = MLP() if name in CLASSIFICATION else REGRESSION
    started = time.process_time()
    posterior = fit(model, X[:rows], y[:rows], method=method, seed=seed, progress=False)
    seconds, held = time.process_time() - started, slice(-2 * HELD_OUT, None)
    validation, test = np.split(posterior.predict(X[held]).log_prob(y[held]), 2)
    return {"cpu": seconds, "validation": validation.mean(), "test": test.mean()}


@cache
def _warm_up(method: str) -> None:
    """Keep compiling and importing out of the times."""
    torch.set_num_threads(1)
    X, y = _table("wind")
    fit(MLP((2,)), X[:30, :2], y[:30], method=method, progress=False)


def _warm_measure(name: str, rows: int, method: str) -> dict[str, float]:
    _warm_up(method)
    return measure(name, rows, method)


def _runs() -> pd.DataFrame:
    found = {
        (rows, name, method): stored(
            f"cheap/{rows}-{name}-{method}", _warm_measure, name, rows, method
        )
        for rows in TABLES
        for name in TABLES[rows]
        for method in ("mclmc", *METHODS)
    }
    return pd.DataFrame(found).T.rename_axis(["rows", "table", "method"])


def tables() -> None:
    seconds = _runs()["cpu"].unstack()
    columns = {}
    for rows, own in seconds.groupby("rows"):
        ratios = {name: own[name] / own["mclmc"] for name in METHODS}
        columns[f"{rows:,} rows"] = {
            name: f"{scipy.stats.gmean(ratio):.2f} ({ratio.max():.2f})"
            for name, ratio in ratios.items()
        } | {"MCLMC, s": f"{own['mclmc'].min():.0f} to {own['mclmc'].max():.0f}"}
    publish("cheap-times", pd.DataFrame(columns))


if __name__ == "__main__":
    tables()
