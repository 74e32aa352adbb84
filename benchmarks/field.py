"""The default against what a practitioner would pick instead. Resumable.

Usage: field.py [peers] [tables] [functions] [suggestions] [waiting]
"""

import subprocess
import sys
import time
import warnings
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats
import table_peers
import torch
from harness import ROOT, main, publish, stored
from ordinary_tables import FRESH, NUMERIC, load_table
from standard_functions import FUNCTIONS, matern_process, sample
from table_peers import LEVELS

from ppl_mlp import MLP, fit

warnings.simplefilter("ignore")

SPLITS = range(3)
PEERS = {"linear": "linear", "forest": "forest", "CatBoost": "boosted", "BART": "bart"}


def _score(forecast: Any, y: pd.Series, y_test: pd.Series) -> float:
    """Return the CRPS from quantiles, or the log loss from probabilities."""
    if y.dtype.kind == "f":
        errors = y_test.to_numpy()[:, None] - forecast
        return 2 * float(np.mean(errors * (LEVELS - (errors < 0))))
    right = np.equal.outer(y_test.to_numpy(object), np.unique(y.to_numpy(object)))
    return float(-np.log(np.maximum((forecast * right).sum(1), 1e-6)).mean())


def _peer(peer: str, name: str, split: int) -> dict[str, Any]:
    X, y, X_test, y_test = load_table(name, split)
    started = time.process_time()
    forecast = getattr(table_peers, PEERS[peer])(X, y, X_test)
    return {"score": _score(forecast, y, y_test), "cpu": time.process_time() - started}


def _ours(name: str, split: int) -> dict[str, Any]:
    X, y, X_test, y_test = load_table(name, split)
    started = time.process_time()
    posterior = fit(MLP(), X, y, progress=False)
    prediction, diagnosis = posterior.predict(X_test), posterior.diagnose()
    forecast = prediction.quantile(LEVELS).T if name in NUMERIC else prediction.probs
    found = {"score": _score(forecast, y, y_test), "cpu": time.process_time() - started}
    return found | {"verdict": diagnosis.verdict, "findings": diagnosis.findings}


def peers() -> dict[tuple[str, str], pd.DataFrame]:
    return {
        (name, peer): pd.DataFrame(
            stored(f"field/{peer}/{name}-{split}", _peer, peer, name, split) for split in SPLITS
        )
        for name in FRESH
        for peer in PEERS
        if peer != "BART" or name in NUMERIC
    }


def tables() -> None:
    torch.set_num_threads(1)
    theirs, rows = peers(), {}
    for name in FRESH:
        ours = pd.DataFrame(stored(f"field/ours/{name}-{s}", _ours, name, s) for s in SPLITS)
        scores = pd.Series({p: f["score"].mean() for (n, p), f in theirs.items() if n == name})
        rows[name] = {
            "Best peer": scores.idxmin(),
            "Over the best peer's": ours["score"].mean() / scores.min(),
            "Over CatBoost's": ours["score"].mean() / scores["CatBoost"],
            "Time over CatBoost's": ours["cpu"].sum() / theirs[name, "CatBoost"]["cpu"].sum(),
            "Warned of": f"{(ours['verdict'] != 'good').sum()} of {len(ours)}",
        }
    table = pd.DataFrame(rows).T
    ratios, numeric = table.filter(regex="[Oo]ver").astype(float), table.index.isin(NUMERIC)
    for task, own in (("CRPS", numeric), ("Log loss", ~numeric)):
        table.loc[f"{task}: geometric mean"] = ratios[own].apply(scipy.stats.gmean)
        table.loc[f"{task}: median"] = ratios[own].median()
    publish(
        "field", table.map(lambda v: f"{v:.2f}" if isinstance(v, float) else v).replace("nan", "")
    )


def _errors(function: Any, seed: int) -> dict[str, float]:
    X, y, grid, truth = sample(function, seed)
    ours = fit(MLP(), X, y, progress=False).predict(grid).mean
    means = {"ours": ours, "process": matern_process(X, y).predict(grid)}
    return {name: float(np.sqrt(np.mean((mean - truth) ** 2))) for name, mean in means.items()}


def _regrets(function: Any, seed: int, chooser: str) -> float:
    """Minimise over a grid, from 4 rows plus 2 for each input. The regret is in the grid's sds."""
    X, y, grid, truth = sample(function, seed, 4 + 2 * FUNCTIONS[function][0])
    rng = np.random.default_rng(seed)
    for step in range(10):
        if chooser == "ours":
            chosen = fit(MLP(), X, y, seed=step, progress=False).suggest(grid, goal="min")[0]
        else:
            mean, sd = matern_process(X, y).predict(grid, return_std=True)
            z = (y.min() - mean) / sd
            chosen = np.argmax(sd * (z * scipy.stats.norm.cdf(z) + scipy.stats.norm.pdf(z)))
        X = np.vstack([X, grid[chosen]])
        y = np.append(y, truth[chosen] + 0.02 * truth.std() * rng.normal())
    return max(0.0, float(function(X).min() - truth.min()) / truth.std())


def functions() -> None:
    rows = {}
    for function, (inputs, count) in FUNCTIONS.items():
        name = function.__name__
        runs = pd.DataFrame(stored(f"field/{name}-{s}", _errors, function, s) for s in range(3))
        ratio = scipy.stats.gmean(runs["ours"] / runs["process"])
        rows[name] = {"Inputs": str(inputs), "Rows": str(count), "RMSE over the process's": ratio}
    table = pd.DataFrame(rows).T
    table.loc["Geometric mean"] = ["", "", scipy.stats.gmean(table.iloc[:, 2].astype(float))]
    publish("field-functions", table.map(lambda v: v if isinstance(v, str) else f"{v:.2f}"))


def suggestions() -> None:
    table = pd.DataFrame(
        {
            title: {
                f.__name__: np.mean(
                    [stored(f"field/{who}-{f.__name__}-{s}", _regrets, f, s, who) for s in range(2)]
                )
                for f in FUNCTIONS
            }
            for who, title in (
                ("ours", "`suggest`"),
                ("process", "Process with expected improvement"),
            )
        }
    )
    table.loc["Mean"] = table.mean()
    publish("field-suggestions", table.map("{:.3f}".format))


def waiting() -> None:
    """Take the median over fresh processes, after one that fills the cache."""
    command = [sys.executable, str(ROOT / "benchmarks" / "first_prediction.py")]
    runs = [subprocess.check_output(command, text=True).split() for _ in range(4)]
    names = ["`import`", "From `import` to the first prediction", "2,000 rows", "One row"]
    seconds = pd.DataFrame({"Seconds": np.median(np.array(runs[1:], float), axis=0)}, names)
    publish("field-waiting", seconds.map("{:.3g}".format))


if __name__ == "__main__":
    main(peers, tables, functions, suggestions, waiting)
