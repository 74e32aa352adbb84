"""The default on large tables, beside CatBoost with its defaults, on one thread. Resumable.

Usage: large_tables.py [tables] [truths] [doubling]
"""

import math
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import catboost
import numpy as np
import pandas as pd
import scipy.stats
import torch
from harness import data_file, main, publish, stored

from ppl_mlp import MLP, fit

warnings.simplefilter("ignore")

TUNED_ON = ("cpu_act", "wind", "pol", "houses", "phoneme")
"""Validation rows of these tables' training rows helped to choose the default's settings."""


def published() -> pd.DataFrame:
    return pd.read_csv(data_file("larger/published.csv"), index_col="table")


def split(name: str) -> list[Any]:
    """Split a table as the TALENT benchmark (Ye et al. 2024) does."""
    X = pd.read_csv(data_file(f"larger/{name}.tsv.gz"), sep="\t")
    y = X.pop("target")
    y = y.astype(float) if published().task[name] == "regression" else y.map("class {}".format)
    order, held = np.random.RandomState(42).permutation(len(X)), math.ceil(len(X) / 5)
    return [part.iloc[rows] for rows in (order[held:], order[:held]) for part in (X, y)]


def friedman(rows: int) -> list[Any]:
    """Return Friedman's function of 12 inputs with unit noise, and its true values at new rows."""
    rng = np.random.default_rng(rows)
    X = rng.random((rows + 5000, 12), dtype=np.float32)
    truth = 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2
    truth += 10 * X[:, 3] + 5 * X[:, 4]
    return [X[:rows], truth[:rows] + rng.normal(size=rows), X[rows:], truth[rows:]]


def _score(forecast: Any, y: Any, y_test: Any) -> float:
    if forecast.ndim == 1:
        return float(np.sqrt(np.mean((forecast - y_test) ** 2)))
    right = np.equal.outer(y_test.to_numpy(object), np.unique(y.to_numpy(object)))
    return float(-np.log((forecast * right).sum(1)).mean())


def _catboost(X: Any, y: Any, X_test: Any, y_test: Any) -> dict[str, Any]:
    options = {"thread_count": 1, "verbose": False, "allow_writing_files": False}
    started = time.process_time()
    if y.dtype.kind == "f":
        forecast = catboost.CatBoostRegressor(**options).fit(X, y).predict(X_test, thread_count=1)
    else:
        forecast = catboost.CatBoostClassifier(**options).fit(X, y).predict_proba(X_test)
    return {"cpu": time.process_time() - started, "score": _score(forecast, y, y_test)}


def _ours(X: Any, y: Any, X_test: Any, y_test: Any) -> dict[str, Any]:
    torch.set_num_threads(1)
    fit(MLP((4,)), X[:300], y[:300], method="sghmc", progress=False)  # Loads the machine code.
    started = time.process_time()
    posterior = fit(MLP(), X, y, progress=False)
    prediction = posterior.predict(X_test)
    forecast = prediction.mean if y.dtype.kind == "f" else prediction.probs
    found = {"cpu": time.process_time() - started, "score": _score(forecast, y, y_test)}
    found |= {"rows": len(X), "verdict": posterior.diagnose().verdict}
    found["findings"] = posterior.diagnose().findings
    if forecast.ndim == 1:
        found["held"] = np.mean(np.abs(forecast - y_test) < 1.645 * prediction.epistemic_std)
    return found | {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6}


def _both(load: Any, which: Any) -> list[dict[str, Any]]:
    data = load(which)
    return [_ours(*data), _catboost(*data)]


def _alone(load: Any, which: Any) -> list[dict[str, Any]]:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_both, load, which).result()


def _times(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, str]:
    ratio = ours["cpu"] / theirs["cpu"]
    return {"CPU seconds": f"{ours['cpu']:.0f}", "Over CatBoost's": f"{ratio:.1f}"}


def tables() -> None:
    cells, ratios = {}, []
    for name, listed in published().iterrows():
        ours, theirs = stored(f"large/{name}", _both, split, name)
        is_number = listed.task == "regression"
        ratio = ours["score"] / (listed.best if is_number else theirs["score"])
        ratios.append((is_number, name not in TUNED_ON, ratio, ours["cpu"] / theirs["cpu"]))
        cells[f"{name}*" if name in TUNED_ON else name] = {
            "Rows": f"{ours['rows']:,}",
            "Score": f"{ours['score']:.4g}",
            "CatBoost's": f"{theirs['score']:.4g}",
            "Ratio": f"{ratio:.2f}",
            **_times(ours, theirs),
            "Verdict": ours["verdict"],
        }
    found = pd.DataFrame(ratios, columns=["number", "fresh", "score", "time"])
    groups = {"RMSE": found.number, "RMSE, unstarred": found.number & found.fresh}
    for label, chosen in (groups | {"Log loss": ~found.number}).items():
        cells[f"{label}: geometric mean"] = {
            "Ratio": f"{scipy.stats.gmean(found.score[chosen]):.2f}"
        }
    cells["Median"] = {"Over CatBoost's": f"{found.time.median():.1f}"}
    publish("large-tables", pd.DataFrame(cells).T.fillna(""))


def truths() -> None:
    cells = {}
    for rows in (10_000, 100_000, 1_000_000):
        ours, theirs = stored(f"large/friedman-{rows}", _alone, friedman, rows)
        cells[f"{rows:,}"] = {
            "RMSE to the truth": f"{ours['score']:.3f}",
            "CatBoost's": f"{theirs['score']:.3f}",
            "90% bands hold": f"{ours['held']:.0%}",
            **_times(ours, theirs),
            "Peak GB": f"{ours['peak']:.1f}",
            "Verdict": ours["verdict"],
        }
    publish("large-truths", pd.DataFrame(cells).T.rename_axis("Rows"))


def _error(rows: int, noise: float) -> float:
    torch.set_num_threads(1)
    rng = np.random.default_rng(7)
    X = rng.uniform(-1, 1, (2000 + rows, 4))
    truth = np.exp(X[:, 0] * X[:, 1]) + np.cos(2 * X[:, 2] + X[:, 3])
    y = truth[2000:] + noise * rng.normal(size=rows)
    mean = fit(MLP(), X[2000:], y, progress=False).predict(X[:2000]).mean
    return float(np.sqrt(np.mean((mean - truth[:2000]) ** 2)))


def doubling() -> None:
    cells = {
        f"Noise {noise}": {
            f"{rows:,}": f"{stored(f'large/doubling-{rows}-{noise}', _error, rows, noise):.2g}"
            for rows in (1000, 2000, 4000, 8000, 16_000)
        }
        for noise in (0.003, 0.03, 0.3)
    }
    publish("large-doubling", pd.DataFrame(cells).rename_axis("Rows"))


if __name__ == "__main__":
    main(tables, truths, doubling)
