"""Simulated problems whose true function is known. Problem `number` is the same in every run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.special
from sklearn import datasets

Function = Callable[[Any], Any]

TEST_ROWS = 300


class Problem(NamedTuple):
    about: dict[str, Any]
    X: Any
    y: Any
    X_test: Any
    truth: Any
    """The mean, or the probability of the second class, at each test row."""


def _smooth(rng: Any, inputs: int) -> Function:
    """A draw from a Gaussian process with a squared-exponential kernel, by Fourier features."""
    frequencies = rng.normal(size=(inputs, 100)) * rng.uniform(0.7, 2) / inputs**0.5
    phases, weights = rng.uniform(0, 2 * np.pi, 100), rng.normal(size=100)
    return lambda x: np.cos(x @ frequencies + phases) @ weights


def _rippled(rng: Any, inputs: int) -> Function:
    slopes, frequency, height = rng.normal(size=inputs), rng.uniform(5, 16), rng.uniform(0.3, 0.8)
    slopes /= np.linalg.norm(slopes)
    return lambda x: x @ slopes + height * np.sin(frequency * x[:, 0])


def _stepped(rng: Any, inputs: int) -> Function:
    steps = rng.integers(2, 10)
    columns, edges = rng.integers(inputs, size=steps), rng.uniform(-1.3, 1.3, steps)
    heights = rng.normal(size=steps)
    return lambda x: (x[:, columns] > edges) @ heights


def _interacting(rng: Any, inputs: int) -> Function:
    a, b, c = rng.integers(inputs, size=3)
    frequency, height = rng.uniform(0.5, 3), rng.normal()
    return lambda x: (
        np.sin(frequency * x[:, 0] * x[:, -1]) + 0.5 * height * x[:, a] * abs(x[:, b] - x[:, c] / 2)
    )


def _network(rng: Any, inputs: int) -> Function:
    """The one family that is close to the fitted model."""
    first, bias = 1.5 * rng.normal(size=(inputs, 8)) / inputs**0.5, rng.normal(size=8)
    last = rng.normal(size=8)
    return lambda x: np.tanh(x @ first + bias) @ last


FAMILIES = {
    "smooth": _smooth,
    "rippled": _rippled,
    "stepped": _stepped,
    "interacting": _interacting,
    "network": _network,
}


def _inputs(rng: Any, rows: int, source: str) -> Any:
    if source in ("uniform", "normal"):
        shape = rows + TEST_ROWS, rng.choice([1, 1, 2, 3, 5, 8])
        return rng.uniform(-1.73, 1.73, shape) if source == "uniform" else rng.normal(size=shape)
    table = getattr(datasets, f"load_{source}")().data[:, :10]
    return rng.permutation((table - table.mean(0)) / table.std(0))


def _standardized(f: Any) -> Any:
    return (f - f.mean()) / f.std()


def _observed(rng: Any, f: Any, kind: str) -> tuple[Any, Any]:
    """Return the true means or probabilities, and targets drawn from them."""
    if kind == "classes":
        f = scipy.special.expit(rng.uniform(1.5, 4) * f)
        return f, rng.random(len(f)) < f
    noise = rng.uniform(0.3, 1) if kind == "high noise" else rng.uniform(0.03, 0.2)
    return f, f + noise * rng.normal(size=len(f))


def problem(number: int) -> Problem:
    """Families take turns, so both halves of the problems hold all of them."""
    rng, family = np.random.default_rng([2026, number]), list(FAMILIES)[number % len(FAMILIES)]
    rows = int(
        rng.choice([20, 50, 100, 200, 500, 1000, 2000], p=np.array([2, 3, 4, 4, 4, 2, 1]) / 20)
    )
    source = rng.choice(["uniform", "normal", "diabetes", "breast_cancer"], p=[0.5, 0.3, 0.1, 0.1])
    x = _inputs(rng, rows, source)
    rows = min(rows, len(x) - 100)
    # Further inputs are irrelevant.
    f = _standardized(FAMILIES[family](rng, min(x.shape[1], 4))(x[:, :4]))
    kind = rng.choice(["low noise", "high noise", "classes", "wild cell"], p=[0.35, 0.35, 0.2, 0.1])
    f, y = _observed(rng, f, kind)
    if kind == "wild cell":
        (x[:, 0] if rng.random() < 0.5 else y)[5] = 10 ** rng.uniform(2.5, 6)
    about = {"family": family, "kind": str(kind), "rows": rows, "inputs": x.shape[1]}
    test = slice(rows, rows + TEST_ROWS)
    return Problem(about | {"source": str(source)}, x[:rows], y[:rows], x[test], f[test])


def hard_problem(number: int) -> Problem:
    """Few rows, several inputs and no network: the kind on which the bands most often fail."""
    rng, family = np.random.default_rng([2027, number]), list(FAMILIES)[number % 4]
    rows, inputs = int(rng.choice([20, 30, 50, 100])), int(rng.choice([2, 3, 5, 8]))
    x = rng.uniform(-1.73, 1.73, (rows + TEST_ROWS, inputs))
    f = _standardized(FAMILIES[family](rng, min(inputs, 4))(x[:, :4]))
    kind = str(rng.choice(["low noise", "high noise", "classes"], p=[0.25, 0.5, 0.25]))
    f, y = _observed(rng, f, kind)
    about = {"family": family, "kind": kind, "rows": rows, "inputs": inputs, "source": "uniform"}
    return Problem(about, x[:rows], y[:rows], x[rows:], f[rows:])


class Regions(NamedTuple):
    """One problem, with test rows among the training rows, in their gap, and beyond them."""

    near: Problem
    gap: Problem
    beyond: Problem
    y_near: Any
    """The noisy targets of the near test rows."""


def gapped_problem(family: str, rows: int, inputs: int, noise: float) -> Regions:
    """The first input runs from -2 to 2, and no training row has it between -0.5 and 0.5."""
    rng = np.random.default_rng([2028, list(FAMILIES).index(family), rows, inputs])
    sizes = [rows, 4 * TEST_ROWS, TEST_ROWS, TEST_ROWS]
    spans = np.repeat([(0.5, 2), (0.5, 2), (0, 0.4), (2.1, 2.6)], sizes, axis=0)
    x = rng.uniform(-1.73, 1.73, (len(spans), inputs))
    x[:, 0] = rng.uniform(*spans.T) * rng.choice([-1, 1], len(x))
    f = _standardized(FAMILIES[family](rng, inputs)(x))
    y = f + noise * rng.normal(size=len(f))
    xs, fs, ys = (np.split(values, np.cumsum(sizes[:-1])) for values in (x, f, y))
    about = {"family": family, "rows": rows, "inputs": inputs}
    near, gap, beyond = (Problem(about, xs[0], ys[0], xs[i], fs[i]) for i in (1, 2, 3))
    return Regions(near, gap, beyond, ys[1])


def coverage(posterior: Any, case: Problem) -> float:
    """The share of the test rows at which the central 90% band holds the true function."""
    draws = posterior.predict(case.X_test).function_draws
    low, high = np.quantile(draws[..., 1] if draws.ndim == 3 else draws, [0.05, 0.95], axis=0)
    return float(np.mean((low <= case.truth) & (case.truth <= high)))
