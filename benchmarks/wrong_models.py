"""Simulated problems whose model is wrong in one known way, each with a twin whose model is right.

Problem `number` is the same in every run. The kinds take turns, so both halves hold all of them.
The checks' tolerances were set on the first half.
"""

import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.signal
import scipy.special
from harness import publish, stored
from known_truths import FAMILIES

from ppl_mlp import MLP, DataWarning, fit
from ppl_mlp.diagnostics.checks import run_checks
from ppl_mlp.likelihoods import Hurdle

warnings.simplefilter("ignore", DataWarning)

COUNT = 120


class Case(NamedTuple):
    model: MLP
    X: Any
    y: Any
    options: dict[str, Any] = {}  # noqa: RUF012


Pair = tuple[Case, Case]
"""The wrong model's problem, and its twin."""


def _both(X: Any, y: Any, wrong: Any, right: Any, **options: Any) -> Pair:
    return Case(MLP(likelihood=wrong), X, y, options), Case(MLP(likelihood=right), X, y, options)


def _biased_total(rng: Any, X: Any, f: Any) -> Pair:
    shape = rng.uniform(0.3, 0.8)
    return _both(X, rng.gamma(shape, np.exp(0.6 * f) / shape), "log_normal", "gamma")


def _negative_amounts(rng: Any, X: Any, f: Any) -> Pair:
    return _both(X, rng.lognormal(0.5 * f, rng.uniform(0.6, 1.2)), "gaussian", "log_normal")


def _zeros(rng: Any, X: Any, f: Any) -> Pair:
    y = rng.poisson(rng.uniform(3, 8) * np.exp(0.4 * f)) * (
        rng.random(len(f)) > rng.uniform(0.15, 0.5)
    )
    return _both(X, y, "poisson", Hurdle("poisson"))


def _exposure(rng: Any, X: Any, f: Any) -> Pair:
    exposure, model = rng.uniform(0.05, 2, len(f)), MLP(likelihood=Hurdle("gamma"))
    claims = rng.poisson(exposure * rng.uniform(0.7, 2) * np.exp(0.3 * f))
    steady = rng.gamma(2, exposure * np.exp(0.3 * f)) * (rng.random(len(f)) > 0.5)
    wrong, right = (
        Case(model, X, y, {"exposure": exposure}) for y in (rng.gamma(2 * claims), steady)
    )
    return wrong, right


def _lifetimes(rng: Any, X: Any, f: Any) -> Pair:
    times = rng.lognormal(0.5 * f, rng.uniform(0.6, 1.2))
    limits = rng.uniform(0, rng.uniform(3, 8), len(f))
    return _both(X, np.minimum(times, limits), "gaussian", "log_normal", censored=times > limits)


def _serial(rng: Any, X: Any, f: Any) -> Pair:
    noise, memory = 0.5 * rng.normal(size=len(f)), rng.uniform(0.5, 0.9)
    wrong = f + scipy.signal.lfilter([(1 - memory**2) ** 0.5], [1, -memory], noise)
    order = np.arange(len(f))
    if rng.random() < 0.5:  # The rows then come in any order.
        X, order = X.assign(day=pd.date_range("2020", periods=len(f))), rng.permutation(len(f))
    return Case(MLP(), X.iloc[order], wrong[order]), Case(MLP(), X.iloc[order], (f + noise)[order])


def _duplicates(rng: Any, X: Any, f: Any) -> Pair:
    rows = rng.permutation(np.arange(len(f)) // rng.integers(2, 6))
    noise, X = 0.5 * rng.normal(size=len(f)), X.iloc[rows].reset_index(drop=True)
    return Case(MLP(), X, (f + noise)[rows]), Case(MLP(), X, f[rows] + noise)


def _trials(rng: Any, X: Any, f: Any) -> Pair:
    X, f = X[: len(f) // 3], f[: len(f) // 3]
    trials = rng.integers(5, 40, len(f))
    y = rng.binomial(trials, scipy.special.expit(f - 1)) / trials
    return _both(X, y, "auto", "bernoulli", weights=trials)


def _correlated_targets(rng: Any, X: Any, f: Any) -> Pair:
    a, b = 0.5 * rng.normal(size=(2, len(f)))
    r = rng.uniform(0.5, 0.95) * rng.choice([-1, 1])
    wrong, right = (
        Case(MLP(), X, pd.DataFrame({"a": f + a, "b": X[0] + noise}))
        for noise in (r * a + (1 - r**2) ** 0.5 * b, b)
    )
    return wrong, right


def _overdispersion(rng: Any, X: Any, f: Any) -> Pair:
    shape = rng.uniform(1, 4)
    y = rng.poisson(rng.gamma(shape, rng.uniform(8, 30) * np.exp(0.4 * f) / shape))
    return _both(X, y, "poisson", "negative_binomial")


def _heavy_tails(rng: Any, X: Any, f: Any) -> Pair:
    noise = 0.3 * rng.standard_t(rng.uniform(2, 2.5), len(f))
    return _both(X, f + noise, "gaussian", "student_t")


def _miscalibration(rng: Any, X: Any, f: Any) -> Pair:
    x, chances = X[0].to_numpy(), rng.random(len(f))
    bent = rng.uniform(1.5, 2.5) * (x**2 - 1) + x
    wrong, right = (Case(MLP(()), X, chances < scipy.special.expit(z)) for z in (bent, 1.5 * x))
    return wrong, right


# Each kind, and words of which a finding that names its cause has one.
KINDS: dict[str, tuple[Callable[..., Pair], tuple[str, ...]]] = {
    "Gamma amounts as log-normal": (_biased_total, ('"gamma"',)),
    "Amounts as Gaussian": (_negative_amounts, ('"log_normal"',)),
    "Excess zeros": (_zeros, ("Hurdle(",)),
    "Zeros that follow the exposure": (_exposure, ("follow the exposure",)),
    "Lifetimes as Gaussian": (_lifetimes, ('"log_normal"',)),
    "Serial correlation": (_serial, ("err together",)),
    "Duplicate rows": (_duplicates, ("duplicate rows",)),
    "Proportions weighted by trials": (_trials, ('"bernoulli"',)),
    "Correlated targets": (_correlated_targets, ("noise as independent",)),
    "Overdispersed counts": (_overdispersion, ('"negative_binomial"',)),
    "Heavy tails as Gaussian": (_heavy_tails, ('"student_t"',)),
    "Classes that need a bend": (_miscalibration, ("hidden layer",)),
}


def pair(number: int) -> tuple[str, Pair]:
    rng, kind = np.random.default_rng([2027, number]), list(KINDS)[number % len(KINDS)]
    rows, inputs = rng.choice([150, 300, 600]), rng.integers(1, 5)
    x = rng.uniform(-1.73, 1.73, (rows, inputs))
    f = FAMILIES[rng.choice(["smooth", "interacting", "network"])](rng, inputs)(x)
    return kind, KINDS[kind][0](rng, pd.DataFrame(x), (f - f.mean()) / f.std())


def _judged(case: Case) -> dict[str, Any]:
    started = time.process_time()
    posterior = fit(case.model, case.X, case.y, progress=False, **case.options)
    fitted, diagnosis = time.process_time(), posterior.diagnose()
    run_checks(posterior._state)
    seconds = time.process_time() - fitted
    return {
        "verdict": diagnosis.verdict,
        "findings": diagnosis.findings,
        "failed": diagnosis.checks.index[~diagnosis.checks["passed"]].tolist(),
        "rows": len(case.X),
        "added": seconds / (fitted - started - seconds),
    }


def _simulated(number: int) -> dict[str, Any]:
    kind, (wrong, right) = pair(number)
    return {"kind": kind, "wrong": _judged(wrong), "right": _judged(right)}


def _held_out() -> list[dict[str, Any]]:
    return [stored(f"checks/simulated/{n}", _simulated, n) for n in range(COUNT // 2, COUNT)]


def simulated() -> None:
    runs = pd.DataFrame(
        {
            "kind": run["kind"],
            "Wrong model: flagged": bool(findings := run["wrong"]["findings"]),
            "with the cause first": any(
                w in f for f in findings[:1] for w in KINDS[run["kind"]][1]
            ),
            "Right twin: fails a check": bool(run["right"]["failed"]),
        }
        for run in _held_out()
    ).set_index("kind")
    groups = {**dict(iter(runs.groupby("kind", sort=False))), "All": runs}
    cells = {kind: [f"{n} of {len(own)}" for n in own.sum()] for kind, own in groups.items()}
    publish("checks", pd.DataFrame(cells, runs.columns).T)


if __name__ == "__main__":
    simulated()
