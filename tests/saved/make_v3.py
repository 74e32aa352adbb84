"""Wrote, under release 0.3.0, the version 3 files. They stand for users' files: none is replaced.

Each has a JSON file of what that release read from it, and predicted from it.
"""

import json
import warnings
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import nn

from ppl_mlp import MAP, MCLMC, MLP, NUTS, SGHMC, SVI, Laplace, Network, Until, fit, load
from ppl_mlp.likelihoods import Hurdle

try:
    from .make_v2 import line, table, under
except ImportError:  # Run as a script.
    from make_v2 import line, table, under

FOLDER = Path(__file__).parent


def wider(rows):
    frame, step = table(rows), np.arange(rows)
    tries, share = 4 + step % 5, 1 / (1 + np.exp(-frame["wave"]))
    return frame.assign(
        dose=np.cos(step) + frame["size"] / 2,
        tries=tries,
        wins=np.round(tries * share).astype(int),
        share=share,
        survey=0.4 + (step % 7) / 3,
        length=np.abs(2.2 + frame["size"] + 0.5 * np.sin(7.0 * step)),
        echo=frame["wave"] + 0.2 * np.cos(3.0 * step),
        drift=np.sin(step / 6) + 0.1 * frame["wave"],
    )


FEW, MANY = wider(48), wider(160)
NEW = MANY[100:104].assign(town=["Oslo", "ROME", "Bern", None])
IMAGES = torch.arange(40 * 9.0).reshape(40, 1, 3, 3).mul(0.9).sin()
DIGITS = (IMAGES[:, 0, 0].sum(1) > 0).long() + (IMAGES[:, 0, 2, 2] > 0.5).long()


def pretrained(body, features, outputs):
    """A frozen `body` and a head, with weights that depend on no random number generator."""
    module = nn.Sequential(body, nn.Linear(features, outputs))
    with torch.no_grad():
        for place, values in enumerate(module.parameters()):
            values.copy_((place + 1.3 * torch.arange(values.numel())).sin().view_as(values))
    body.requires_grad_(False)
    return Network(module, pretrained=True)


def schools(sigma, y=None):
    mu, tau = pyro.sample("mu", dist.Normal(0, 5)), pyro.sample("tau", dist.HalfCauchy(5))
    with pyro.plate("schools", len(sigma)):
        theta = pyro.deterministic("theta", mu + tau * pyro.sample("z", dist.Normal(0, 1)))
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


def mixture(rows, y=None):
    gap = pyro.sample("gap", dist.LogNormal(0, 1))
    with pyro.plate("rows", rows):
        side = pyro.sample("side", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        pyro.sample("y", dist.Normal(gap * (2 * side - 1), 1), obs=y)


SCHOOLS = {
    "sigma": torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18]),
    "y": torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12]),
}
MIXTURE = {"rows": 6, "y": torch.tensor([-2.1, -1.4, -2.6, 1.7, 2.3, 0.2])}

CHAINS = MCLMC(chains=2, warmup=30, draws=20, steps=8, warm_start=100)
LONGER = MCLMC(chains=2, warmup=40, draws=60, steps=8, warm_start=200)
TREES = NUTS(chains=2, warmup=40, draws=20, max_depth=4)
VARIATIONAL = SVI(steps=200, warm_start=100, kl_weight=1, draws=60)
TEMPERED = SVI(steps=60, warm_start=50, kl_weight=0.5, draws=60)
GAUSSIAN = Laplace(steps=50, starts=1, rounds=2, draws=60)
STOPPED = MAP(steps=60, starts=1, rounds=1, early_stopping=True)
MINIBATCHES = SGHMC(chains=2, warmup=5, draws=20, steps=10, batch_size=16, warm_start=100)
SMALL = MLP((3,))
SPLIT = pretrained(nn.Sequential(nn.Linear(2, 3), nn.Tanh()), 3, 1)
SHAPED = pretrained(nn.Sequential(nn.Conv2d(1, 2, 2), nn.Tanh(), nn.Flatten()), 8, 3)
SAMPLING = {"weights": "survey", "weight_type": "sampling"}
PRECISION = {"weights": "survey", "weight_type": "precision"}

# The model, the input columns, the target, the method, and the other options of `fit`.
TABLES = {
    "linear": (MLP((3,), linear=["dose", "town"]), ["size", "dose", "town"], "wave", CHAINS, {}),
    "monotone": (MLP((3,), monotone={"size": 1}), ["size", "dose"], "wave", CHAINS, {}),
    "falling": (MLP((3,), monotone={"open": -1}), ["size", "open"], "wave", VARIATIONAL, {}),
    "weibull": (under("weibull"), ["size", "open"], "amount", CHAINS, {"censored": "open"}),
    "beta": (under("beta"), ["size"], "share", CHAINS, {}),
    "binomial": (SMALL, ["size", "tries"], "wins", CHAINS, {"trials": "tries"}),
    "multivariate": (under("multivariate_gaussian"), ["size"], ["wave", "echo"], CHAINS, {}),
    "hurdle_rate": (
        under(Hurdle("gamma", link="poisson")),
        ["size", "years"],
        "claim",
        CHAINS,
        {"exposure": "years"},
    ),
    "tasks": (
        under({"wave": "gaussian", "count": "poisson"}),
        ["size"],
        ["wave", "count"],
        CHAINS,
        {},
    ),
    "frequency": (SMALL, ["size", "weight"], "wave", CHAINS, {"weights": "weight"}),
    "fractional": (
        SMALL,
        ["size", "survey"],
        "wave",
        VARIATIONAL,
        {"weights": "survey", "weight_type": "frequency"},
    ),
    "sampling": (SMALL, ["size", "survey"], "wave", CHAINS, SAMPLING),
    "sandwich": (SMALL, ["size", "survey"], "wave", GAUSSIAN, SAMPLING),
    "precision": (SMALL, ["size", "survey"], "wave", CHAINS, PRECISION),
    "floor": (MLP(), ["size"], "length", VARIATIONAL, {}),
    "chosen": (MLP(), ["size"], "claim", VARIATIONAL, {}),
    "embedded": (MLP(), ["size", "town"], "wave", VARIATIONAL, {}),
    "thinned": (SMALL, ["size"], "wave", LONGER, {}),
    "thinned_svi": (SMALL, ["size"], "wave", TEMPERED, {}),
    "stopped": (SMALL, ["size", "dose"], "grade", STOPPED, {"whiten": True, "squash": True}),
    "minibatches": (SMALL, ["size"], "open", MINIBATCHES, {}),
    "wrong": (MLP((), likelihood="gaussian"), ["size"], "amount", LONGER, {}),
    "serial": (MLP(()), ["dose"], "drift", CHAINS, {"until": Until(ess=1e6, seconds=0.01)}),
    "split": (SPLIT, ["size", "dose"], "wave", CHAINS, {}),
    "function": (line, ["size", "town"], "wave", CHAINS, {"standardize": False}),
}
# The model, its arguments, and the method.
DATA = {
    "schools": (schools, SCHOOLS, TREES),
    "schools_svi": (schools, SCHOOLS, TEMPERED),
    "schools_thinned": (schools, SCHOOLS, TREES),
    "mixture": (mixture, MIXTURE, TREES),
}
POST_HOC = Laplace(steps=0, curvature="kronecker", draws=60)
MODELS = {name: case[0] for name, case in (TABLES | DATA).items()} | {"shaped": SHAPED}
THINNED = {"thinned": 30, "thinned_svi": 20, "schools_thinned": 10}


def fitted(name):
    if name == "shaped":
        return fit(SHAPED, IMAGES, DIGITS, method=POST_HOC)
    if name in DATA:
        model, data, method = DATA[name]
        return fit(model, data=data, method=method)
    model, columns, target, method, options = TABLES[name]
    rows = MANY if name in ("embedded", "wrong", "serial") else FEW
    return fit(model, rows[columns], rows[target], method=method, **options)


def loaded(path, name):
    return load(path, model=None if isinstance(MODELS[name], MLP) else MODELS[name])


def predictions(posterior, name):
    """Each summary and each row's log density or, for a fit with `data`, the replicates' means."""
    if name in DATA:
        replicates = posterior.predictive(DATA[name][1] | {"y": None}, seed=1)
        return {site: values.double().mean(0) for site, values in replicates.items()}
    X, y = (IMAGES[:4], DIGITS[:4]) if name == "shaped" else (NEW, NEW[TABLES[name][2]])
    prediction = posterior.predict(X)
    found = {str(column): values for column, values in prediction.to_frame().items()}
    found |= {"outside": prediction.outside, "log_prob": prediction.log_prob(y)}
    if name != "tasks":
        found["first and last"] = prediction.function_draws[[0, -1]]
    if name == "linear":
        found["coefficients"] = posterior.coefficients()[["mean", "sd", "lower", "upper"]]
    return found


def figures(frame):
    return None if frame is None else {"rows": list(map(str, frame.index)), **frame}


def contents(posterior, name):
    """Map each part of a fit that its user can read to plain lists, numbers and text."""
    diagnosis, history, draws = posterior.diagnose(), posterior.history, posterior.draws
    plain = "account seconds log_evidence gradient_path gradient_evaluations"
    found = {key: getattr(posterior, key) for key in plain.split()}
    plain = "verdict headline findings notes r_hat r_hat_worst ess ess_worst divergences "
    plain += "depth_saturation goal_reached"
    found |= {key: getattr(diagnosis, key) for key in plain.split()}
    found["health"] = diagnosis.health and diagnosis.health.findings
    with warnings.catch_warnings(action="ignore"):
        groups = {
            "table": figures(diagnosis.table),
            "checks": figures(diagnosis.checks),
            "history": None if history is None else figures(history.iloc[[0, -1]]),
            "shape": {site: values.shape for site, values in draws.items()},
            "last draw": {site: values[-1, -1].ravel()[:4] for site, values in draws.items()},
            "predicted": predictions(posterior, name),
        }
    for group, parts in groups.items():
        found |= {f"{group}: {key}": values for key, values in (parts or {}).items()}
    return {key: np.asarray(values).tolist() for key, values in found.items()}


if __name__ == "__main__":
    for name in MODELS:
        if not (path := FOLDER / f"{name}.v3.fit").exists():
            posterior = fitted(name)
            (posterior.thinned(THINNED[name]) if name in THINNED else posterior).save(path)
            found = contents(loaded(path, name), name)
            lines = (f"{json.dumps(key)}: {json.dumps(values)}" for key, values in found.items())
            path.with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
