"""Does the verdict track the truth? The bounds were set on the tuning problems alone."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats
from harness import main, publish, stored
from known_truths import Problem, coverage, gapped_problem, hard_problem, problem
from sklearn.preprocessing import SplineTransformer

from ppl_mlp import HMC, MCLMC, MLP, NUTS, SGHMC, DataWarning, Posterior, fit
from ppl_mlp.diagnostics.mixing import SeedEffect
from ppl_mlp.diagnostics.probes import AT_DATA, AWAY, probe
from ppl_mlp.inference import Draws

warnings.simplefilter("ignore", DataWarning)

WARNED = ("rough", "unreliable")
MOST_ROWS = 200
SETS = {
    "Fresh: general": (problem, range(280, 400)),
    "Fresh: hard": (hard_problem, range(1000, 1140)),
    "Tuning: general": (problem, range(140)),
    "Tuning: hard": (hard_problem, range(60)),
}
# Each is a family, rows, inputs and the noise's sd; the hidden layers; and MCLMC's `steps`.
LOW_NOISE = [
    (("stepped", 1000, 3, 0.02), "auto", "auto"),
    (("interacting", 1000, 4, 0.02), "auto", "auto"),
    (("network", 1000, 4, 0.003), "auto", "auto"),
    (("smooth", 1000, 4, 0.02), "auto", "auto"),
    (("smooth", 1000, 4, 0.02), "auto", 8),
    (("network", 1000, 4, 0.0005), "auto", 8),
    (("smooth", 1000, 2, 0.001), "auto", 8),
    (("interacting", 1000, 4, 0.002), "auto", 8),
    (("rippled", 1000, 3, 0.002), "auto", 8),
    (("stepped", 4000, 3, 0.05), "auto", 8),
    (("smooth", 4000, 3, 0.002), "auto", 8),
    (("smooth", 10000, 2, 0.001), (16, 16), "auto"),
    (("smooth", 50000, 4, 0.05), (16, 16), 8),
]
RESEEDED = [("smooth", 100, 1, 0.1), ("stepped", 200, 1, 0.05), ("interacting", 100, 2, 0.05)]


def _fit(model: Any, X: Any, y: Any, method: Any = "mclmc", seed: int = 0) -> Posterior:
    return fit(model, X, y, method=method, seed=seed, progress=False)


def _judged(posterior: Posterior, case: Problem | None = None) -> dict[str, Any]:
    diagnosis = posterior.diagnose()
    found = {"verdict": diagnosis.verdict, "coverage": case and coverage(posterior, case)}
    return found | {"findings": diagnosis.findings, "r_hat": diagnosis.r_hat}


def _default_fit(case: Problem) -> dict[str, Any]:
    return _judged(_fit(MLP(), case.X, case.y), case) | case.about


def _cases(name: str) -> dict[str, Problem]:
    make, numbers = SETS[name]
    cases = {f"{make.__name__}{number}": make(number) for number in numbers}
    return {key: case for key, case in cases.items() if case.about["rows"] <= MOST_ROWS}


def warnings_given() -> None:
    cells = {}
    for name in SETS:
        runs = pd.DataFrame(
            stored(f"verdicts/default/{key}", _default_fit, c) for key, c in _cases(name).items()
        )
        labels = ["under 60%", "60 to 80%", "80% or more"]
        held = pd.cut(runs["coverage"], [0, 0.6, 0.8, 2], right=False, labels=labels)
        warned = runs["verdict"].isin(WARNED).groupby(held, observed=False)
        cells[name] = warned.agg(lambda each: f"{each.sum()} of {len(each)}")
    publish("verdicts", pd.DataFrame(cells).rename_axis("Rows at which the band held"))


def _low_noise_fit(about: tuple[Any, ...], hidden: Any, steps: Any) -> dict[str, str]:
    regions, noise = gapped_problem(*about), about[-1]
    near, y = regions.near, regions.y_near
    posterior = _fit(MLP(hidden), near.X, near.y, MCLMC(steps=steps))
    diagnosis, prediction = posterior.diagnose(), posterior.predict(near.X_test)
    state, (low, high) = posterior._state, prediction.interval()
    two = replace(state, approximation=Draws(state.approximation.sample()[:2]))
    best = scipy.stats.norm.logpdf(y, near.truth, noise).mean()
    return {
        "Steps": str(steps),
        "R-hat: data, away": "{:.1f}, {:.1f}".format(*diagnosis.table["r_hat"][[AT_DATA, AWAY]]),
        "New rows held": f"{np.mean((low <= y) & (y <= high)):.0%}",
        "Nats lost": f"{best - prediction.log_prob(y).mean():.2f}",
        "Band: near": f"{coverage(posterior, near):.0%}",
        "near, 2 chains": f"{coverage(two, near):.0%}",
        "gap": f"{coverage(posterior, regions.gap):.0%}",
        "beyond": f"{coverage(posterior, regions.beyond):.0%}",
        "Verdict": diagnosis.verdict,
    }


def high_r_hat() -> None:
    runs = [stored(f"verdicts/r_hat/{i}", _low_noise_fit, *run) for i, run in enumerate(LOW_NOISE)]
    names = ["{}, {:,}, {}, {}".format(*about) for about, _, _ in LOW_NOISE]
    publish("verdicts-r-hat", pd.DataFrame(runs, names).rename_axis("Family, rows, inputs, noise"))


def _ripple() -> Problem:
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (500, 1))
    f = x[:, 0] + 0.5 * np.sin(12 * x[:, 0])
    return Problem({}, x[:200], f[:200] + 0.1 * rng.normal(size=200), x[200:], f[200:])


def _with_splines(case: Problem) -> Problem:
    splines = SplineTransformer(20).fit(case.X[:, :1])
    X, X_test = (np.hstack([x, splines.transform(x[:, :1])]) for x in (case.X, case.X_test))
    return case._replace(X=X, X_test=X_test)


def _remedy(name: str) -> list[str]:
    """Return the verdict and the coverage of a fit that warns, and of the same with its remedy."""
    runs: list[dict[str, Any]] = []
    for case, model, method in _remedies()[name]:
        start = runs[-1]["fit"] if method == "go on" else None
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
    exact = gapped_problem("smooth", 4000, 3, 0.02).near
    converging = gapped_problem("network", 1000, 4, 0.0005).near
    return {
        "Splines, for structure": [(c, plain, "mclmc") for c in (rippled, _with_splines(rippled))],
        "A hidden layer, for structure": [(problem(40), MLP(h), "mclmc") for h in ((), (8,))],
        "`start`, for stuck chains": [(_ripple(), plain, m) for m in ("mclmc", "go on")],
        "More chains, for too few": [
            (exact, MLP((16, 16)), MCLMC(chains=c, warmup=600, draws=60, steps=8)) for c in (2, 8)
        ],
        "More `warmup`, for converging chains": [
            (converging, MLP(), MCLMC(warmup=n, steps=8)) for n in (150, 1200)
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


def _reseeded(about: tuple[Any, ...]) -> dict[str, str]:
    """Compare the median statement of six seeds with the typical change between two of them."""
    regions = gapped_problem(*about)
    fits = [_fit(MLP(), regions.near.X, regions.near.y, seed=seed) for seed in range(6)]
    probes = [probe(posterior._state) for posterior in fits]

    def stated(where: str) -> Any:
        return np.median([SeedEffect.of(each, where) for each in probes], axis=0)

    def found(case: Problem) -> Any:
        predictions = [posterior.predict(case.X_test) for posterior in fits]
        means, sds = np.array([(p.mean, p.epistemic_std) for p in predictions]).swapaxes(0, 1)
        return [2**0.5 * np.median(v.std(0, ddof=1)) for v in (means / sds.mean(0), np.log(sds))]

    figures = {
        "Near: stated": stated(AT_DATA),
        "found": found(regions.near),
        "Away: stated": stated(AWAY),
        "found in the gap": found(regions.gap),
        "found beyond": found(regions.beyond),
    }
    return {name: "{:.2f}, {:.0%}".format(*pair) for name, pair in figures.items()}


def seed_effect() -> None:
    runs = {each[0]: stored(f"verdicts/reseeded/{each[0]}", _reseeded, each) for each in RESEEDED}
    publish("verdicts-seeds", pd.DataFrame(runs).T.rename_axis("Family"))


if __name__ == "__main__":
    main(warnings_given, high_r_hat, seed_effect, remedies)
