"""A Bayesian head on a frozen ResNet-18, against laplace-torch's last-layer Laplace."""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from harness import main, mean_and_error, peer, publish, stored
from huggingface_hub import hf_hub_download
from peers.resnet import with_new_head
from safetensors.torch import load_file

from ppl_mlp import Network, fit
from ppl_mlp.datasets import load_fashion_mnist

SIZE, ROUNDS = 48, 4
TRAINING, VALIDATION, TEST = slice(2000), slice(2000, 2500), slice(2500, 3500)
NEW = slice(VALIDATION.start, TEST.stop)

PIXELS, LABELS = load_fashion_mnist()
IMAGES = torch.from_numpy(PIXELS / PIXELS.max()).reshape(-1, 1, 28, 28)


def weights() -> dict[str, torch.Tensor]:
    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def ours(method: str) -> dict[str, Any]:
    small = Network(torch.nn.Linear(28, 10), pretrained=True)  # This loads the kernels.
    fit(small, torch.randn(50, 28), LABELS[:50], method=method, progress=False)
    model = Network(with_new_head(weights(), SIZE, 10), pretrained=True)
    started = time.process_time()
    posterior = fit(model, IMAGES[TRAINING], LABELS[TRAINING], method=method, progress=False)
    fitted = time.process_time()
    probs = posterior.predict(IMAGES[NEW]).probs
    times = {"fitting": fitted - started, "predicting": time.process_time() - fitted}
    return {"verdict": posterior.diagnose().verdict, **times, "probs": probs}


def theirs() -> dict[str, Any]:
    rows = {"x": IMAGES[TRAINING], "y": torch.from_numpy(LABELS[TRAINING]), "new": IMAGES[NEW]}
    with tempfile.TemporaryDirectory() as folder, peer("laplace") as call:
        torch.save({"weights": weights(), **rows}, path := Path(folder, "rows.pt"))
        return call("on_frozen_features", path=str(path), size=SIZE, rounds=ROUNDS)


def losses(run: dict[str, Any], rows: slice) -> Any:
    probs = np.array(run["probs"])[rows.start - NEW.start : rows.stop - NEW.start]
    return -np.log(probs[np.arange(len(probs)), LABELS[rows]])


def head() -> None:
    others = stored("pretrained/laplace-torch", theirs)["results"]
    best = min(others, key=lambda name: losses(others[name], VALIDATION).mean())
    runs = {
        f"laplace-torch, best ({best})": others[best],
        "laplace-torch, by draws (kron, mc)": others["kron, mc"],
        "laplace-torch, default (kron, probit)": others["kron, probit"],
        "Laplace": stored("pretrained/laplace", ours, "laplace"),
        "Default sampler": stored("pretrained/auto", ours, "auto"),
    }
    table = {}
    for name, run in runs.items():
        labels = np.argmax(run["probs"], axis=1)[TEST.start - NEW.start :]
        table[name] = {
            "Log loss": f"{losses(run, TEST).mean():.3f}",
            "Less the best peer's": mean_and_error(
                losses(run, TEST) - losses(others[best], TEST), 3
            ),
            "Accuracy": f"{np.mean(labels == LABELS[TEST]):.1%}",
            "Fitting, s": f"{run['fitting']:.1f}",
            "Predicting, s": f"{run['predicting']:.1f}",
            "Verdict": run.get("verdict", "-"),
        }
    publish("pretrained-head", pd.DataFrame(table).T)


if __name__ == "__main__":
    main(head)
