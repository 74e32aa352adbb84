"""Data, models and method settings that several test files share."""

from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

from ppl_mlp import (
    HMC,
    IVON,
    MAP,
    MCLMC,
    NUTS,
    SGHMC,
    SMC,
    SVI,
    SWAG,
    Dropout,
    Ensemble,
    Laplace,
    fit,
)
from ppl_mlp.fitting.problem import prepare
from ppl_mlp.inference import Progress

ROOT = Path(__file__).parent.parent
SILENT = Progress(enabled=False)

BRIEF_SEARCH = {"starts": 1, "rounds": 3}
# Every method, cut short where a test asks about shapes and plumbing rather than accuracy.
QUICK = {
    "map": MAP(steps=500, **BRIEF_SEARCH),
    "laplace": Laplace(steps=500, draws=200, **BRIEF_SEARCH),
    "svi": SVI(steps=500, warm_start=200, draws=200, kl_weight=1),
    "hmc": HMC(chains=2, warmup=40, draws=50, steps=8, warm_start=200),
    "nuts": NUTS(chains=2, warmup=40, draws=50, max_depth=4, warm_start=200),
    "mclmc": MCLMC(chains=2, warmup=40, draws=50, steps=8, warm_start=200),
    "sghmc": SGHMC(chains=2, warmup=15, draws=30, steps=20, warm_start=200),
    "dropout": Dropout(rate=0.02, steps=200, draws=200, warm_start=300, starts=1),
    "ensemble": Ensemble(members=3, steps=500, **BRIEF_SEARCH),
    "smc": SMC(runs=2, particles=50, moves=2, steps=8, ess=0.6),
    "swag": SWAG(steps=500, sgd_steps=200, draws=200, **BRIEF_SEARCH),
    "ivon": IVON(steps=2000, warm_start=200, draws=200, kl_weight=1),
}
# The same, for a test in which the fit's quality plays no part.
ROUGH = QUICK | {
    "map": MAP(steps=50, starts=1, rounds=1, polish=False),
    "laplace": Laplace(steps=50, starts=1, rounds=1, polish=False, draws=200),
    "sghmc": SGHMC(chains=2, warmup=3, draws=10, steps=10, warm_start=200),
    "dropout": Dropout(rate=0.02, steps=5, draws=200, warm_start=300, starts=1),
    "ensemble": Ensemble(members=3, steps=50, starts=1, rounds=1, polish=False),
    "smc": SMC(runs=2, particles=10, moves=1, steps=4, ess=0.4),
    "swag": SWAG(steps=200, starts=1, rounds=1, polish=False, sgd_steps=100, draws=200),
    "ivon": IVON(steps=100, warm_start=200, draws=200, kl_weight=1),
}
FOR_FUNCTIONS = {name: method for name, method in QUICK.items() if name != "dropout"}


def quiet_fit(model, X, y, method, **options):
    return fit(model, X, y, method=method, progress=False, **options)


def target_of(model, X, y, **options):
    return prepare(model, X, y, **options).target()


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def sine(rows, noise=0.2, seed=0, low=-3.0, high=3.0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(low, high, (rows, 1))
    return x, np.sin(x[:, 0]) + noise * rng.normal(size=rows)


def linear(rows=60, inputs=3, noise=0.5, seed=0):
    """Correlated inputs, so that a mean-field fit and the exact posterior differ."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, inputs)) + rng.normal(size=(rows, 1))
    return X, X @ np.linspace(-1, 2, inputs) + 0.5 + noise * rng.normal(size=rows)


def exact_linear_posterior(design, y, prior_sd, noise):
    """The mean, the precision and the log evidence of conjugate linear regression."""
    precision = design.T @ design / noise**2 + np.eye(design.shape[1]) / prior_sd**2
    mean = np.linalg.solve(precision, design.T @ y / noise**2)
    covariance = prior_sd**2 * design @ design.T + noise**2 * np.eye(len(y))
    misfit = y @ np.linalg.solve(covariance, y)
    log_evidence = -0.5 * (misfit + np.linalg.slogdet(2 * np.pi * covariance)[1])
    return mean, precision, log_evidence


def with_ones(X):
    return np.column_stack([X, np.ones(len(X))])


def regression_function(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 2.0).expand([x.shape[1]]).to_event(1))
    b = pyro.sample("b", dist.Normal(0.0, 2.0))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("rows", len(x)):
        return pyro.sample("y", dist.Normal(x @ w + b, noise), obs=y)


def mostly_slow(cases, quick):
    """Parameters of a test, of which `make test` runs only the `quick` ones."""
    return [pytest.param(case, marks=[] if case in quick else pytest.mark.slow) for case in cases]
