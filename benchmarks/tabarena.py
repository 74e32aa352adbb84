"""The default on six tables of TabArena-Lite, against its published errors. Resumable."""

import json
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats
import torch
from harness import data_file, publish, stored
from sklearn import metrics

from ppl_mlp import MLP, fit

CATBOOST = "CAT (default)"


def _java_bits() -> Iterator[int]:
    """Yield ``next(31)`` of ``java.util.Random(0)``, which OpenML's server shuffles by."""
    multiplier = seed = 0x5DEECE66D
    while True:
        seed = (seed * multiplier + 0xB) & (2**48 - 1)
        yield seed >> 17


def first_fold(y: pd.Series, stratified: bool) -> tuple[list[int], list[int]]:
    """Return the training and the test rows of the first of OpenML's three folds."""
    rows, bits, labels = list(range(len(y))), _java_bits(), y.tolist()
    for count in range(len(y), 1, -1):
        usable = (each for each in bits if each < 2**31 - 2**31 % count)
        other = next(usable) * count >> 31 if count.bit_count() == 1 else next(usable) % count
        rows[count - 1], rows[other] = rows[other], rows[count - 1]
    if stratified:  # Weka gathers each class by swaps, and then deals the rows out.
        done = 0
        while done < len(rows):
            label = labels[rows[done]]
            for place in range(done, len(rows)):
                if labels[rows[place]] == label:
                    rows[done], rows[place] = rows[place], rows[done]
                    done += 1
        rows = rows[::3] + rows[1::3] + rows[2::3]
    held = -(-len(rows) // 3)
    return rows[held:], rows[:held]


def _ours(name: str, about: dict[str, Any]) -> dict[str, Any]:
    types, metric = dict.fromkeys(about["categorical"], "category"), about["metric"]
    X = pd.read_csv(data_file(f"tabarena/data/{name}.csv.gz")).astype(types)
    y = X.pop("target").astype(float if metric == "rmse" else str)
    (train, test), started = first_fold(y, metric != "rmse"), time.process_time()
    found: Any = fit(MLP(), X.iloc[train], y.iloc[train], progress=False).predict(X.iloc[test])
    if metric == "rmse":
        error = metrics.root_mean_squared_error(y.iloc[test], found.mean)
    elif metric == "roc_auc":
        error = 1 - metrics.roc_auc_score(y.iloc[test], found.probs[:, 1])
    else:
        error = metrics.log_loss(y.iloc[test], found.probs)
    return {"error": error, "rows": len(train), "cpu": time.process_time() - started}


if __name__ == "__main__":
    torch.set_num_threads(1)
    tables = json.loads(data_file("tabarena/tables.json").read_text("utf-8"))
    ours = pd.DataFrame({k: stored(f"tabarena/{k}", _ours, k, v) for k, v in tables.items()}).T
    errors = pd.read_csv(data_file("tabarena/published.csv")).pivot(
        index="table", columns="method", values="error"
    )
    errors = errors.dropna(axis=1).assign(ours=ours.error).loc[ours.index]
    ratios = errors.div(errors[CATBOOST], axis=0)
    ratios.loc["Geometric mean"] = scipy.stats.gmean(ratios)
    table = pd.DataFrame(
        {
            "Rows": ours.rows.map("{:,.0f}".format),
            "Error over CatBoost's": ratios.ours.map("{:.3f}".format),
            "The best method's": np.min(ratios, axis=1).map("{:.3f}".format),
            f"Place of {ratios.shape[1]}": ratios.rank(axis=1).ours.map("{:.0f}".format),
            "CPU seconds": ours.cpu.map("{:.0f}".format),
        }
    )
    publish("tabarena", table.loc[ratios.index].fillna(""))
