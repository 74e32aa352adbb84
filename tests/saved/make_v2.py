"""Wrote, under release 0.2.0, the version 2 files. They stand for users' files: none is replaced.

Each has a CSV file of what that release predicted from it.
"""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

from ppl_mlp import IVON, MCLMC, MLP, SMC, SVI, SWAG, Dropout, Laplace, Network, fit, load
from ppl_mlp.likelihoods import Hurdle, Warped

FOLDER = Path(__file__).parent


def table(rows):
    random = np.random.RandomState(0)
    size, step = random.uniform(-2, 2, rows), np.arange(rows)
    amount = np.exp(size + 0.4 * random.normal(size=rows))
    return pd.DataFrame(
        {
            "size": size,
            "town": np.array(["Oslo", "Rome", "Lima", "Kyiv"])[step % 4],
            "shop": [f"s{i % 210}" for i in step],
            "years": 0.5 + step % 3,
            "weight": 1.0 + step % 2,
            "wave": np.sin(2 * size) + step % 4 / 4 + 0.1 * random.normal(size=rows),
            "amount": amount,
            "claim": amount * (step % 3 > 0),
            "count": random.poisson(amount),
            "grade": pd.cut(size + random.normal(size=rows) / 2, 3, labels=["low", "mid", "high"]),
            "open": (amount > 3).astype(int),
        }
    )


FEW, MANY = table(48), table(630)
NEW = MANY[100:104].assign(town=["Oslo", "ROME", "Bern", None], shop=["s1", "s209", "new", "s7"])


def module():
    return torch.nn.Sequential(torch.nn.Linear(1, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))


def line(x, y=None):
    slope = pyro.param("slope", torch.tensor(0.5), constraint=dist.constraints.positive)
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("rows", len(x)):
        return pyro.sample("y", dist.Normal(slope * x[:, 0], noise), obs=y)


CHAINS = MCLMC(chains=2, warmup=30, draws=20, steps=8, warm_start=100)
VARIATIONAL = SVI(steps=200, warm_start=100, kl_weight=1, draws=60)
SMALL = MLP((3,))


def under(likelihood):
    return MLP((3,), likelihood=likelihood)


# The model, the input columns, the target, the method, and the other options of `fit`.
FITS = {
    "embedded": (MLP(), ["size"], "wave", SVI(steps=200, kl_weight=1, draws=600), {}),
    "default_warp": (MLP(), ["size"], "amount", SVI(steps=200, kl_weight=1, draws=600), {}),
    "warped": (under(Warped("gaussian")), ["size"], "amount", CHAINS, {}),
    "pooled": (SMALL, ["size", "town"], "wave", CHAINS, {}),
    "indexed": (SMALL, ["size", "shop"], "wave", VARIATIONAL, {}),
    "gamma": (under("gamma"), ["size"], "amount", CHAINS, {}),
    "log_normal": (under("log_normal"), ["size"], "amount", Laplace(steps=50, draws=60), {}),
    "hurdle": (under("hurdle"), ["size"], "claim", CHAINS, {}),
    "hurdle_counts": (under(Hurdle("poisson")), ["size"], "count", VARIATIONAL, {}),
    "ordinal": (SMALL, ["size"], "grade", CHAINS, {}),
    "weights": (SMALL, ["size", "weight"], "wave", CHAINS, {"weights": "weight"}),
    "offset": (SMALL, ["size", "years"], "wave", CHAINS, {"offset": "years"}),
    "exposure": (SMALL, ["size", "years"], "count", CHAINS, {"exposure": "years"}),
    "hurdle_exposure": (SMALL, ["size", "years"], "claim", CHAINS, {"exposure": "years"}),
    "censored": (SMALL, ["size", "open"], "amount", CHAINS, {"censored": "open"}),
    "smc": (MLP(()), ["size"], "wave", SMC(runs=2, particles=30, moves=2), {}),
    "swag": (SMALL, ["size"], "wave", SWAG(steps=50, sgd_steps=100, rank=5, draws=60), {}),
    "ivon": (SMALL, ["size"], "wave", IVON(steps=300, kl_weight=1, draws=60), {}),
    "gaussian_dropout": (SMALL, ["size"], "wave", Dropout(steps=30, draws=60), {}),
    "tempered": (SMALL, ["size"], "wave", Laplace(steps=50, draws=60, temperature=0.5), {}),
    "network": (Network(module()), ["size"], "wave", CHAINS, {}),
    "parameters": (line, ["size"], "wave", CHAINS, {"standardize": True}),
}


def loaded(path, name):
    model = FITS[name][0]
    return load(path, model=None if isinstance(model, MLP) else model)


def predictions(posterior, name):
    """The summaries, the first and last draws themselves, and each row's log density."""
    with warnings.catch_warnings(action="ignore"):
        prediction = posterior.predict(NEW)
    first, last = prediction.function_draws[[0, -1]].reshape(2, len(NEW), -1)[..., 0]
    more = {"outside": prediction.outside, "log_prob": prediction.log_prob(NEW[FITS[name][2]])}
    return prediction.to_frame().assign(first=first, last=last, **more).reset_index(drop=True)


if __name__ == "__main__":
    for name, (model, columns, target, method, options) in FITS.items():
        if not (path := FOLDER / f"{name}.v2.fit").exists():
            rows = MANY if name == "indexed" else FEW
            fit(model, rows[columns], rows[target], method=method, **options).save(path)
            predictions(loaded(path, name), name).to_csv(path.with_suffix(".csv"), index=False)
