"""The default's test scores on the standard splits of the UCI regression sets. Resumable."""

import time

import numpy as np
import pandas as pd
from harness import mean_and_error, publish, stored

from ppl_mlp import MLP, fit
from ppl_mlp.datasets import UCI_NAMES, load_uci

SMALL = ("boston", "concrete", "energy", "wine", "yacht")

# The best of Hernandez-Lobato and Adams 2015, Gal's dropout repository and Bui et al. 2016;
# and the best found in any paper, whose splits are not confirmed.
RECORD = (-2.27, -2.72, -0.93, 1.35, 7.31, -2.70, -2.77, -0.91, -1.25)
ANY_PAPER = (-2.17, -2.71, -0.53, 1.35, 7.31, -2.60, -2.63, -0.71, -0.16)
TABPFN = {
    "concrete": -2.21,
    "energy": -0.15,
    "kin8nm": 1.27,
    "naval": 7.33,
    "power": -2.28,
    "protein": -1.73,
    "yacht": 0.73,
}


def score(name: str, split: int) -> dict[str, float | str]:
    X, y, X_test, y_test = load_uci(name, split=split)
    started = time.process_time()
    posterior = fit(MLP(), X, y, progress=False)
    prediction = posterior.predict(X_test)
    lpd = prediction.log_prob(y_test).mean()
    used = time.process_time() - started
    low, high = prediction.interval(0.9)
    return {
        "lpd": lpd,
        "rmse": np.sqrt(np.mean((prediction.mean - y_test) ** 2)),
        "coverage": np.mean((low <= y_test) & (y_test <= high)),
        "cpu": used,
        "verdict": posterior.diagnose().verdict,
        "r_hat": posterior.diagnose().r_hat,
    }


def default() -> None:
    rows = {}
    for name, state, best in zip(UCI_NAMES, RECORD, ANY_PAPER, strict=True):
        splits = range(5 if name in SMALL else 3)
        found = pd.DataFrame(stored(f"uci/{name}-{s}", score, name, s) for s in splits)
        verdicts = found["verdict"].value_counts()
        rows[name] = {
            "Splits": len(found),
            "Log density": mean_and_error(found["lpd"]),
            "Record": f"{state:.2f}",
            "TabPFN": f"{TABPFN[name]:.2f}" if name in TABPFN else "",
            "Any paper": f"{best:.2f}",
            "RMSE": f"{found['rmse'].mean():.3g}",
            "90% coverage": f"{found['coverage'].mean():.1%}",
            "R-hat": f"{found['r_hat'].median():.2f}",
            "CPU seconds": f"{found['cpu'].median():.0f}",
            "Verdicts": ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()),
        }
    publish("uci", pd.DataFrame(rows).T)


if __name__ == "__main__":
    default()
