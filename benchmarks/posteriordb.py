"""Pyro models against the reference draws of posteriordb, and NumPyro's time. Resumable."""

import inspect
import json
import time
from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from harness import ROOT, Peer, data_file, peer, publish, stored
from peers.posteriordb_models import models

from ppl_mlp import fit


def _scan(step: Any, state: torch.Tensor, ys: torch.Tensor) -> torch.Tensor:
    return torch.stack([state := step(state, y) for y in ys])


MODELS = models(pyro, dist, torch, _scan)


def load(name: str) -> tuple[dict[str, Any], pd.DataFrame]:
    """Return the model's arguments, and each parameter's reference mean and sd."""
    if name in ("arK", "sblrc"):
        table = pd.read_csv(data_file(f"posteriordb/{name}.csv"))
        references = pd.read_csv(data_file("posteriordb/reference.csv"), index_col=[0, 1])
        data = {"y": table.pop("y").tolist(), "x": table.to_numpy().tolist()}
        return data, references.loc[name]
    given = json.loads(data_file(f"posteriordb/{name}.json").read_text("utf-8"))
    data = {key: given["data"][key] for key in inspect.signature(MODELS[name]).parameters}
    return data, pd.DataFrame(given["reference"]).T


def _ours(name: str, method: str) -> dict[str, Any]:
    data, reference = load(name)
    data = {k: torch.tensor(v).float() if isinstance(v, list) else v for k, v in data.items()}
    started = time.process_time()
    posterior = fit(MODELS[name], data=data, method=method, progress=False)
    found = {"cpu": time.process_time() - started, "verdict": posterior.diagnose().verdict}
    columns = {
        site if values.ndim == 2 else f"{site}[{i + 1}]": column
        for site, values in posterior.draws.items()
        for i, column in enumerate(values.reshape(np.prod(values.shape[:2]), -1).T)
    }
    draws = pd.DataFrame(columns)[reference.index]
    found["mean"] = ((draws.mean() - reference["mean"]) / reference["sd"]).abs().max()
    return found | {
        "sd": (draws.std() / reference["sd"] - 1).abs().max(),
        "path": posterior.gradient_path,
    }


def _both(name: str, numpyro: Peer) -> dict[str, Any]:
    return _ours(name, "auto") | {"numpyro": numpyro("posteriordb", name=name, data=load(name)[0])}


if __name__ == "__main__":
    rows = {}
    with peer("numpyro", ROOT / ".venv-jax" / "bin" / "python") as numpyro:
        _both("arK", numpyro)  # Neither library's imports are timed, nor our one-off compilation.
        for name in MODELS:
            nuts = stored(f"posteriordb/{name}", _both, name, numpyro)
            mclmc = stored(f"posteriordb/{name}-mclmc", _ours, name, "mclmc")
            rows[name] = {
                "Largest error: mean, sd": f"{nuts['mean']:.2f}, {nuts['sd']:.0%}",
                "Verdict": nuts["verdict"],
                "CPU seconds": f"{nuts['cpu']:.1f}",
                "NumPyro's": f"{nuts['numpyro']:.1f}",
                "MCLMC's error": f"{mclmc['mean']:.2f}, {mclmc['sd']:.0%}",
                "Its verdict": mclmc["verdict"],
            }
    publish("posteriordb", pd.DataFrame(rows).T)
