"""Users' own Pyro models, beside NumPyro. Needs an idle machine."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from harness import ROOT, Peer, peer, publish
from plain_models import MODELS, SMALL, table
from speed import Timing, alternate

from ppl_mlp import HMC, NUTS, fit
from ppl_mlp.fitting.problem import prepare


def _numpyro() -> Any:
    return peer("numpyro", ROOT / ".venv-jax" / "bin" / "python")


def _ours(model: Any, name: str, method: Any) -> Timing:
    posterior = fit(model, *table(name), method=method, standardize=False, progress=False)
    assert posterior.gradient_path != "pyro"
    return {"seconds": posterior.seconds, "gradients": posterior.gradient_evaluations}


def _check_same_model(numpyro: Peer, name: str) -> None:
    x, y = table(name)
    target = prepare(MODELS[name], x, y, standardize=False).target()
    (position,) = target.initial(1, torch.Generator().manual_seed(0))
    sites = {n: position[site.span].reshape(site.shape) for n, site in target.program.sites.items()}
    theirs = numpyro("log_density", name=name, x=x, y=y, sites=sites)
    np.testing.assert_allclose(theirs, float(target.one_value_and_grad(position)[0]), rtol=1e-4)


def gradients() -> None:
    """Whole fits of four chains, so warm-up and bookkeeping count."""
    rows = {}
    with _numpyro() as numpyro:
        for name, model in MODELS.items():
            _check_same_model(numpyro, name)
            (x, y), (short, long) = table(name), (100, 500) if name in SMALL else (12, 12)
            theirs = partial(numpyro, "gradients", name=name, x=x, y=y)
            contenders = {
                "HMC": partial(_ours, model, name, HMC(warmup=short, draws=short, warm_start=0)),
                "NumPyro HMC": partial(
                    theirs, sampler="hmc", options={"num_steps": 256}, length=short
                ),
                "NUTS": partial(_ours, model, name, NUTS(warmup=long, draws=long, warm_start=0)),
                "NumPyro NUTS": partial(
                    theirs, sampler="nuts", options={"target_accept_prob": 0.9}, length=long
                ),
            }
            times = alternate(contenders, rounds=3)
            rows[name] = {
                "HMC, µs": times["HMC"],
                "Times faster": times["NumPyro HMC"] / times["HMC"],
                "NUTS, µs": times["NUTS"],
                "Times faster than NumPyro": times["NumPyro NUTS"] / times["NUTS"],
            }
    found = pd.DataFrame(rows).T
    found.loc["Geometric mean"] = np.exp(np.log(found).mean())
    publish("own-gradients", found.map("{:.1f}".format).rename_axis("Model"))


if __name__ == "__main__":
    gradients()
