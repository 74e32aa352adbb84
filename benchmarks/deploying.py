"""What thinning costs in accuracy, and the size and speed of an exported fit. Resumable.

Usage: deploying.py [thinning] [export]
"""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from harness import ROOT, RUNS, main, peer, publish, stored
from ordinary_tables import load_table

from ppl_mlp import MLP, fit, load

warnings.simplefilter("ignore")

TABLES = ("SaratogaHouses", "births14", "Carseats", "College", "car_prices", "biomass")
DRAWS = (400, 200, 100, 50)
LOAD_AND_PREDICT = """
import sys, time
started = time.perf_counter()
import pandas, ppl_mlp
ppl_mlp.load(sys.argv[1]).predict(pandas.read_json(sys.argv[2])).to_frame()
print(time.perf_counter() - started)
"""


def _changes(name: str) -> dict[int, dict[str, float]]:
    X, y, X_test, y_test = load_table(name)
    posterior = fit(MLP(), X, y, progress=False)
    whole, found = posterior.predict(X_test), {}
    for draws in DRAWS:
        part = posterior.thinned(draws).predict(X_test)
        widths = [np.subtract(*each.interval(0.9)) for each in (part, whole)]
        found[draws] = {
            "Log density lost": (whole.log_prob(y_test) - part.log_prob(y_test)).mean(),
            "Mean moves by, in epistemic sds": np.median(
                abs(part.mean - whole.mean) / whole.epistemic_std
            ),
            "Epistemic sd changes by": np.median(abs(part.epistemic_std / whole.epistemic_std - 1)),
            "90% interval's width changes by": np.median(abs(widths[0] / widths[1] - 1)),
        }
    return found


def thinning() -> None:
    runs = pd.concat(pd.DataFrame(stored(f"thinning/{n}", _changes, n)).T for n in TABLES)
    groups = runs.groupby(level=0, sort=False)
    table = groups.mean().map("{:.3f}".format) + groups.max().map(" ({:.3f})".format)
    publish("thinning", table.rename_axis("Draws"))


def _simulated() -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    random, rows = np.random.default_rng(0), 3000
    X = pd.DataFrame(random.normal(size=(rows, 6)), columns=list("abcdef"))
    X["g"] = random.choice(["u", "v", "w"], rows)
    X.loc[::9, "a"] = np.nan
    mean = (np.sin(X["b"]) + X["c"] * X["d"] / 2 + (X["g"] == "u")).to_numpy()
    return X, {
        "Real numbers": mean + 0.3 * random.normal(size=rows),
        "Two classes": np.where(mean + random.logistic(size=rows) > 0, "yes", "no"),
        "Gamma amounts": random.gamma(1, np.exp(mean / 2)),
    }


def export() -> None:
    X, targets = _simulated()
    rows, some = {}, X.dropna()[:500]
    with peer("onnx") as runtime, tempfile.TemporaryDirectory() as folder:
        file, row = Path(folder, "fit.onnx"), Path(folder, "row.json")
        X[:1].to_json(row)
        for name, y in targets.items():
            if not (saved := RUNS / "export" / f"{name}.fit").exists():
                saved.parent.mkdir(parents=True, exist_ok=True)
                fit(MLP(), X, y, progress=False).save(saved)
            command = [sys.executable, "-c", LOAD_AND_PREDICT, saved, row]
            wait = min(float(subprocess.check_output(command, cwd=ROOT)) for _ in range(2))
            for draws in (2000, 200):
                load(saved).thinned(draws).to_onnx(file)
                first, each = runtime("timed", path=str(file), rows=some.to_dict("records"))
                rows[f"{name}, {draws:,} draws"] = {
                    "MB": f"{file.stat().st_size / 1e6:.1f}",
                    "One row, ms": f"{1e3 * each:.1f}",
                    "Opening and the first row, s": f"{first:.2f}",
                    "`import`, `load` and `predict`, s": f"{wait:.1f}" if draws == 2000 else "",
                }
    publish("export", pd.DataFrame(rows).T)


if __name__ == "__main__":
    main(thinning, export)
