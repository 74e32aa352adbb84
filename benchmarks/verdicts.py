"""Does the verdict track the truth? The bounds were set on the first half of the problems."""

import time
import warnings
from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import scipy.stats
import torch
from harness import main, publish, stored
from known_truths import COUNT, Problem, coverage, problem
from ordinary_tables import TABLES, load_table
from sklearn.preprocessing import SplineTransformer

from ppl_mlp import HMC, MCLMC, MLP, NUTS, SGHMC, DataWarning, Posterior, fit
from ppl_mlp.analysis.diagnosis import diagnose
from ppl_mlp.analysis.mixing import SeedEffect
from ppl_mlp.analysis.probes import probe

warnings.simplefilter("ignore", DataWarning)

WARNED = ("rough", "unreliable")
CHECKED_METHODS = ("mclmc", "laplace", "svi", "ensemble", "dropout", "sghmc")
CHECKED_ROWS, CHECKED_PROBLEMS = 200, 12


def _fit(model: Any, X: Any, y: Any, method: Any = "mclmc", seed: int = 0) -> Posterior:
    return fit(model, X, y, method=method, seed=seed, progress=False)


def _judged(posterior: Posterior, case: Problem | None = None) -> dict[str, Any]:
    diagnosis = posterior.diagnose()
    found = {"verdict": diagnosis.verdict, "coverage": case and coverage(posterior, case)}
    return found | {"findings": diagnosis.findings, "r_hat": diagnosis.r_hat}


def _default_fit(number: int) -> dict[str, Any]:
    case = problem(number)
    return _judged(_fit(MLP(), case.X, case.y), case) | case.about


def _table_fit(name: str) -> dict[str, Any]:
    return _judged(_fit(MLP(), *load_table(name)[:2]))


def warnings_given() -> None:
    runs = pd.DataFrame(stored(f"verdicts/default/{n}", _default_fit, n) for n in range(COUNT))
    held, warned = runs["coverage"], runs["verdict"].isin(WARNED)
    kinds = {
        "under 60%": held < 0.6,
        "60 to 80%": held.between(0.6, 0.8, "left"),
        "80% or more": held >= 0.8,
    }
    halves = {
        "Warned of: held-out half": runs.index >= COUNT // 2,
        "tuning half": runs.index < COUNT // 2,
    }
    cells = {
        name: [f"{warned[kind & half].sum()} of {(kind & half).sum()}" for kind in kinds.values()]
        for name, half in halves.items()
    }
    publish("verdicts", pd.DataFrame(cells, pd.Index(kinds, name="Rows at which the band held")))


def ordinary_tables() -> None:
    runs = pd.DataFrame({n: stored(f"verdicts/tables/{n}", _table_fit, n) for n in TABLES}).T
    names = {v: runs.index[runs["verdict"] == v] for v in ("good", *WARNED)}
    cells = {v: [len(each), ", ".join(each) * (v in WARNED)] for v, each in names.items()}
    publish("verdicts-tables", pd.DataFrame(cells, ["Tables", "Which"]).T)


def _ripple() -> Problem:
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (500, 1))
    f = x[:, 0] + 0.5 * np.sin(12 * x[:, 0])
    return Problem({}, x[:200], f[:200] + 0.1 * rng.normal(size=200), x[200:], f[200:])


def _sine_model(x: torch.Tensor, y: torch.Tensor | None = None) -> None:
    b, w = pyro.sample("b", dist.Normal(0.0, 10.0)), pyro.sample("w", dist.Normal(0.0, 10.0))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(b * x[:, 0] + torch.sin(w * x[:, 0]), noise), obs=y)


def _missed_mode(name: str, seed: int) -> dict[str, Any]:
    case = _ripple()
    if name == "ripple":
        return _judged(_fit(MLP(), case.X, case.y, seed=seed), case)
    f, f_test = (x[:, 0] + np.sin(9 * x[:, 0]) for x in (case.X[:100], case.X_test))
    y = f + 0.1 * np.random.default_rng(seed).normal(size=100)
    posterior = fit(_sine_model, case.X[:100], y, seed=seed, standardize=False, progress=False)
    return _judged(posterior, case._replace(truth=f_test)) | {
        "w": float(posterior.draws["w"].mean())
    }


def missed_modes() -> None:
    cells = {}
    for name in ("ripple", "sine"):
        runs = [
            stored(f"verdicts/modes/{name}{seed}", _missed_mode, name, seed) for seed in range(3)
        ]
        cells[name] = [f"{run['verdict']}, {run['coverage']:.0%}" for run in runs]
    publish("verdicts-modes", pd.DataFrame(cells, [f"Seed {seed}" for seed in range(3)]).T)


def _checked(number: int) -> dict[str, Any]:
    case, found = problem(number), {}
    fits = {method: _fit(MLP(), case.X, case.y, method) for method in CHECKED_METHODS}
    for method, posterior in fits.items():
        check = posterior.check(truth=fits["mclmc"])
        found[method] = {"real": coverage(posterior, case), "check": check.coverage}
    return found


def known_truth_check() -> None:
    """Check every method on a few small problems."""
    small = [n for n in range(1, COUNT, 2) if problem(n).about["rows"] <= CHECKED_ROWS]
    runs = pd.concat(
        pd.DataFrame(stored(f"verdicts/check/{n}", _checked, n)).T for n in small[:CHECKED_PROBLEMS]
    )
    table = runs.groupby(level=0, sort=False).mean().map("{:.0%}".format)
    table.loc["Rank correlation"] = ["", f"{scipy.stats.spearmanr(runs).statistic:.2f}"]
    publish("verdicts-check", table.set_axis(["Real coverage", "By check()"], axis=1))


def _seconds(function: Any, *arguments: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - started, result


def _cost(rows: int) -> dict[str, str]:
    case = next(c for c in map(problem, range(1, COUNT, 2)) if c.about["rows"] == rows)
    _fit(MLP(), case.X, case.y, MCLMC(warmup=1, draws=8))
    whole, posterior = _seconds(_fit, MLP(), case.X, case.y)
    diagnosis = np.median([_seconds(diagnose, posterior._state)[0] for _ in range(3)])
    return {
        "Fit, s": f"{whole:.1f}",
        "The diagnosis adds": f"{diagnosis / (whole - diagnosis):.0%}",
        "check(), in fits": f"{_seconds(posterior.check)[0] / whole:.1f}",
    }


def cost() -> None:
    runs = {rows: stored(f"verdicts/cost/{rows}", _cost, rows) for rows in (20, 200, 1000)}
    publish("verdicts-cost", pd.DataFrame(runs).T.rename_axis("Rows"))


def _with_splines(case: Problem) -> Problem:
    splines = SplineTransformer(20).fit(case.X[:, :1])
    X, X_test = (np.hstack([x, splines.transform(x[:, :1])]) for x in (case.X, case.X_test))
    return case._replace(X=X, X_test=X_test)


def _remedy(name: str) -> list[str]:
    """Return the verdict and the coverage of a fit that warns, and of the same with its remedy."""
    runs: list[dict[str, Any]] = []
    for case, model, method in _remedies()[name]:
        start = runs[0]["fit"] if method == "go on" else None
        method = "mclmc" if start else method
        posterior = fit(model, case.X, case.y, method=method, start=start, progress=False)
        runs.append(_judged(posterior, case) | {"fit": posterior})
    print(name, *(run["findings"] for run in runs), sep="\n  ")
    return [f"{run['verdict']}, {run['coverage']:.0%}" for run in runs]


def _remedies() -> dict[str, list[tuple[Problem, MLP, Any]]]:
    smooth, rippled, small = problem(70), problem(96), MLP((8,))
    plain = MLP(frequencies=0)  # With embeddings, the default does not fail on these.
    flat = smooth._replace(truth=smooth.X_test[:, 0])
    flat = flat._replace(y=flat.X[:, 0] + np.random.default_rng(0).normal(size=len(flat.X)))
    noisy = rippled.X[:, 0] + 2 * np.random.default_rng(0).normal(size=len(rippled.X))
    return {
        "Splines, for structure": [(c, plain, "mclmc") for c in (rippled, _with_splines(rippled))],
        "A hidden layer, for structure": [(problem(40), MLP(h), "mclmc") for h in ((), (8,))],
        "`start`, for stuck chains": [(_ripple(), plain, m) for m in ("mclmc", "go on")],
        "More chains, for a network": [
            (problem(14), MLP(), MCLMC(chains=c, draws=30)) for c in (2, 8)
        ],
        "Longer runs, for a linear model": [
            (flat, MLP((), prior="normal"), MCLMC(warmup=n, draws=n, steps=1)) for n in (30, 1000)
        ],
        "More rows, for a weak signal": [
            (
                rippled._replace(X=rippled.X[:n], y=noisy[:n], truth=rippled.X_test[:, 0]),
                MLP(),
                "mclmc",
            )
            for n in (30, 500)
        ],
        "NUTS's `target_accept`": [(smooth, small, NUTS(target_accept=a)) for a in (0.6, 0.96)],
        "HMC's `target_accept`": [(smooth, small, HMC(target_accept=a)) for a in (0.6, 0.96)],
        "MCLMC's `energy_variance`": [
            (smooth, small, MCLMC(energy_variance=v, steps=8)) for v in (30, 1)
        ],
        "SGHMC's `step_size`": [(smooth, small, SGHMC(step_size=s)) for s in (4, 1)],
    }


def remedies() -> None:
    runs = {
        name: stored(f"verdicts/remedies/{i}", _remedy, name) for i, name in enumerate(_remedies())
    }
    publish("verdicts-remedies", pd.DataFrame(runs, ["Before", "After"]).T.rename_axis("Remedy"))


def _reseeded(number: int) -> dict[str, str]:
    case = problem(number)
    fits = [_fit(MLP(), case.X, case.y, seed=seed) for seed in range(2)]
    a, b = (posterior.predict(case.X) for posterior in fits)
    moved = np.sqrt(np.mean(((a.mean - b.mean) / a.epistemic_std) ** 2))
    return {"Stated": f"{SeedEffect.of(probe(fits[0]._state)).shift:.2f}", "Found": f"{moved:.2f}"}


def seed_effect() -> None:
    runs = {n: stored(f"verdicts/seeds/{n}", _reseeded, n) for n in (112, 128, 136)}
    publish("verdicts-seeds", pd.DataFrame(runs).rename_axis("Problem"))


if __name__ == "__main__":
    main(
        warnings_given,
        ordinary_tables,
        missed_modes,
        known_truth_check,
        cost,
        remedies,
        seed_effect,
    )
