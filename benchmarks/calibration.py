"""Simulation-based calibration of the samplers (Talts et al. 2018). Resumable.

Draw a small network from the prior and data from the network. If a sampler is right, the true
value of any quantity is equally likely to fall at any rank among the posterior draws.
"""

import numpy as np
import pandas as pd
import pyro
import torch
from harness import publish, stored
from scipy import stats

from ppl_mlp import HMC, MCLMC, MLP, NUTS, Method, fit
from ppl_mlp.likelihoods import Gaussian
from ppl_mlp.priors import LogNormal

TRIALS, KEPT, BINS = 100, 99, 10
MODEL = MLP((3,), likelihood=Gaussian(LogNormal(-1.0, 0.5)), outputs=1)
TOO_NOISY = MLP((3,), likelihood=Gaussian(LogNormal(0.0, 0.5)), outputs=1)
X = np.random.default_rng(0).normal(size=(20, 2))
PROBES = np.array([[0.3, -0.5], [3.0, 3.0]])
SHORT = {"chains": 2, "warmup": 200, "draws": 200, "warm_start": 200}
CASES = {
    "MCLMC": (MODEL, MCLMC(chains=2)),
    "NUTS": (MODEL, NUTS(**SHORT)),
    "HMC": (MODEL, HMC(**SHORT, steps=64)),
    "MCLMC under a wrong prior (control)": (TOO_NOISY, MCLMC(chains=2)),
}


def ranks(model: MLP, method: Method, trial: int) -> dict[str, int]:
    pyro.set_rng_seed(trial)
    nodes = pyro.poutine.trace(MODEL).get_trace(torch.tensor(np.vstack([X, PROBES]))).nodes
    y = nodes["y"]["value"][: len(X)].numpy()
    posterior = fit(model, X, y, method=method, seed=trial, standardize=False, progress=False)
    functions, truth = posterior.predict(PROBES).function_draws, nodes["y"]["fn"].mean[len(X) :]
    pairs = {
        "Function near the data": (functions[:, 0], truth[0]),
        "Function far from it": (functions[:, 1], truth[1]),
        "Noise": (posterior.draws["noise"], nodes["noise"]["value"]),
        "Output scale": (
            posterior.draws["output_weight_scale"],
            nodes["output_weight_scale"]["value"],
        ),
    }
    kept = np.linspace(0, len(functions) - 1, KEPT).astype(int)
    return {name: int((d.ravel()[kept] < true.item()).sum()) for name, (d, true) in pairs.items()}


def uniformity(found: pd.Series) -> str:
    counts = np.bincount(found * BINS // (KEPT + 1), minlength=BINS)
    return f"{stats.chisquare(counts).pvalue:.2g}"


if __name__ == "__main__":
    rows = {
        label: pd.DataFrame(
            stored(f"calibration/{label}/{trial}", ranks, *case, trial) for trial in range(TRIALS)
        ).apply(uniformity)
        for label, case in CASES.items()
    }
    publish("calibration", pd.DataFrame(rows).T)
