"""The cheap methods' bands beside MCLMC's, on small tables.

The ensemble's defaults were chosen on the problems of `CHOOSING`, and the docs report `REPORTED`.
"""

import time
import warnings
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from harness import main, publish, stored
from sklearn import datasets

from ppl_mlp import MLP, DataWarning, Ensemble, fit, likelihoods, priors

CHOOSING = ("prior-40-1", "prior-150-5", "sine-70", "diabetes-100", "moons-80", "wine-90")
REPORTED = ("prior-60-2", "prior-200-8", "friedman-120", "fitness-15", "cancer-100", "iris-75")
METHODS = {
    "Ensemble()": Ensemble(),
    "Ensemble(randomized=False)": Ensemble(randomized=False),
    "Laplace()": "laplace",
    "SWAG()": "swag",
    "Dropout()": "dropout",
}
UNITS, SCALE, NOISE, TEST_ROWS = 20, 2.0, 0.2, 150


class Problem(NamedTuple):
    X: Any
    y: Any
    new_X: Any
    new_y: Any


def _from_the_prior(rows: int, inputs: int) -> tuple[Any, Any]:
    rng = np.random.default_rng(rows)
    X = rng.normal(size=(rows + TEST_ROWS, inputs))
    first = rng.normal(0, SCALE / inputs**0.5, (inputs, UNITS))
    hidden = np.tanh(X @ first + rng.normal(0, SCALE, UNITS))
    return X, hidden @ rng.normal(0, SCALE / UNITS**0.5, UNITS) + rng.normal(0, NOISE, len(X))


def problem(name: str) -> Problem:
    kind, *sizes = name.split("-")
    rows, rng = int(sizes[0]), np.random.default_rng(0)
    if kind == "prior":
        X, y = _from_the_prior(rows, int(sizes[1]))
    elif kind == "sine":
        X = rng.uniform(-3, 3, (rows + TEST_ROWS, 1))
        y = np.sin(X[:, 0]) + rng.normal(0, NOISE, len(X))
    elif kind == "friedman":
        X, y = datasets.make_friedman1(rows + TEST_ROWS, noise=1.0, random_state=0)
    elif kind == "moons":
        X, y = datasets.make_moons(rows + TEST_ROWS, noise=0.3, random_state=0)
    elif kind == "fitness":
        X, y = datasets.load_linnerud(return_X_y=True)
        y = y[:, 0]
    else:
        load = getattr(datasets, "load_breast_cancer" if kind == "cancer" else f"load_{kind}")
        X, y = load(return_X_y=True)
    training, test = np.split(rng.permutation(len(X))[: rows + TEST_ROWS], [rows])
    return Problem(X[training], y[training], X[test], y[test])


def _fit(name: str, model: str, method: Any) -> dict[str, Any]:
    (X, y, new_X, new_y), options = problem(name), {}
    network = MLP() if model == "default" else MLP((UNITS,), prior=priors.Normal(SCALE))
    if model == "plain" and name.startswith("prior"):  # The model is then the true one.
        network = MLP((UNITS,), prior=network.prior, likelihood=likelihoods.Gaussian(NOISE))
        options = {"standardize": False}
    started = time.process_time()
    posterior = fit(network, X, y, method=method, progress=False, **options)
    seconds, found = time.process_time() - started, posterior.predict(new_X)
    draws, lpd = found.function_draws, found.log_prob(new_y).mean()
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        far = posterior.predict(3 * new_X - 2 * X.mean(0)).function_draws.std(0)
    return {"cpu": seconds, "mean": draws.mean(0), "sd": draws.std(0), "far": far, "lpd": lpd}


@cache
def _warm_up(method: Any) -> None:
    """Keep compiling and importing out of the times."""
    torch.set_num_threads(1)
    for name in ("sine-12", "iris-12"):
        fit(MLP((2,)), *problem(name)[:2], method=method, progress=False)


def _warm_fit(name: str, model: str, method: Any) -> dict[str, Any]:
    _warm_up(method)
    return _fit(name, model, method)


def against_mclmc(name: str, model: str, run: dict[str, Any]) -> dict[str, float]:
    reference = stored(f"ensembles/mclmc/{name}-{model}", _warm_fit, name, model, "mclmc")
    sd, shift = np.array(reference["sd"]), np.subtract(run["mean"], reference["mean"])
    return {
        "sd": np.median(run["sd"] / sd),
        "far": np.median(np.divide(run["far"], reference["far"])),
        "shift": np.median(np.abs(shift) / sd),
        "lpd": run["lpd"] - reference["lpd"],
        "time": run["cpu"] / reference["cpu"],
    }


def _figures(label: str, name: str, model: str) -> dict[str, float]:
    run = stored(f"ensembles/{label}/{name}-{model}", _warm_fit, name, model, METHODS[label])
    return against_mclmc(name, model, run)


def bands() -> None:
    table = {}
    for model, title in {"default": "`MLP()`", "plain": "Plain"}.items():
        for label in METHODS:
            runs = pd.DataFrame([_figures(label, name, model) for name in REPORTED])
            middle, low, high = runs.median(), runs["sd"].min(), runs["sd"].max()
            table[f"{title}, `{label}`"] = {
                "Epistemic sd": f"{middle['sd']:.2f} ({low:.2f} to {high:.2f})",
                "Far away": f"{middle['far']:.2f}",
                "Shift": f"{middle['shift']:.2f}",
                "Log density": f"{runs['lpd'].mean():+.2f}",
                "Time": f"{middle['time']:.2f} ({runs['time'].max():.2f})",
            }
    publish("ensembles", pd.DataFrame(table).T)


if __name__ == "__main__":
    main(bands)
