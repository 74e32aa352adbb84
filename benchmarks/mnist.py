"""The cheap methods on MNIST, scored on all 10,000 test images. Resumable.

Usage: mnist.py [defaults] [paper] [methods] [laplace]
"""

import math
import resource
import tempfile
import time
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from harness import main, method_recipe, peer, publish, recipe, stored
from sklearn.metrics import roc_auc_score

from ppl_mlp import MAP, MLP, SVI, Method, Posterior, fit
from ppl_mlp.datasets import load_fashion_mnist, load_mnist
from ppl_mlp.density import Target
from ppl_mlp.inference.curvature.gauss_newton import Curvature
from ppl_mlp.inference.curvature.precisions import trailing
from ppl_mlp.inference.laplace import log_evidence
from ppl_mlp.prediction.scores import class_scores
from ppl_mlp.priors import Normal, ScaleMixture

X, Y, X_TEST, Y_TEST = load_mnist()
PRUNED = (0.75, 0.95, 0.98)


def train(model: MLP, method: Method, rows: int | None = None, **options: Any) -> Posterior:
    return fit(model, X[:rows], Y[:rows], method=method, standardize=False, **options)


def error(posterior: Posterior, white: float = 1.0) -> float:
    return (posterior.predict(white * X_TEST).labels != Y_TEST).mean()


def score(model: MLP, method: Method, rows: int | None = None, device: str = "cpu") -> dict:
    """The seconds and the memory are of fitting, diagnosing and predicting the test images."""
    started = time.perf_counter()
    posterior = train(model, method, rows, device=device, progress=False)
    found = {"error": error(posterior), "seconds": time.perf_counter() - started}
    found["memory"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return found | {"pruned": [error(posterior.pruned(share)) for share in PRUNED if not rows]}


def on_defaults(method: str) -> dict[str, str]:
    """These 5,000 images are not the ones on which the defaults were chosen."""
    rows, model = slice(20_000, 25_000), MLP((200, 200), activation="relu")
    started = time.process_time()
    posterior = fit(model, X[rows], Y[rows], method=method, progress=False)
    seconds, prediction = time.process_time() - started, posterior.predict(X_TEST)
    return {
        "Accuracy": f"{(prediction.labels == Y_TEST).mean():.1%}",
        "Log density": f"{prediction.log_prob(Y_TEST).mean():.2f}",
        "CPU seconds": f"{seconds:.0f}",
        "Verdict": posterior.diagnose().verdict,
    }


def defaults() -> None:
    names = ("map", "laplace", "svi", "ivon", "swag", "dropout", "ensemble", "sghmc")
    rows = {name: stored(f"mnist/defaults-{name}", on_defaults, name) for name in names}
    publish("mnist-defaults", pd.DataFrame(rows).T)


def paper() -> None:
    """The paper's pixel scale, under the best prior and schedule of mnist_tuning.py untempered."""
    prior, white = ScaleMixture(0.75, 1.0, math.exp(-8)), 255 / 126
    model = MLP((400, 400), activation="relu", prior=prior)
    method = SVI(epochs=200, kl_weight=1, kl_schedule="geometric", initial_sd=0.03, warm_start=0)

    def run() -> dict[str, str]:
        posterior = fit(model, white * X, Y, method=method, standardize=False, progress=False)
        prediction = posterior.predict(white * X_TEST)
        return {
            "Error": f"{(prediction.labels != Y_TEST).mean():.2%}",
            "Log density": f"{prediction.log_prob(Y_TEST).mean():.3f}",
        } | {f"{s:.0%} pruned": f"{error(posterior.pruned(s), white):.2%}" for s in PRUNED}

    rows = {f"KL weight 1, {method.epochs} epochs": stored("mnist/paper", run)}
    publish("mnist-paper", pd.DataFrame(rows).T)


def judge(method: Method) -> dict[str, float]:
    started = time.process_time()
    posterior = train(recipe("mnist"), method, progress=False)
    seconds = time.process_time() - started
    digits, clothes = posterior.predict(X_TEST), posterior.predict(load_fashion_mnist()[0])
    unfamiliar = np.repeat([0, 1], [len(digits), len(clothes)])
    found = {
        name: roc_auc_score(unfamiliar, np.r_[getattr(digits, name), getattr(clothes, name)])
        for name in ("entropy", "mutual_information")
    }
    found |= class_scores(digits.probs, np.eye(10)[Y_TEST])
    return found | {"lpd": digits.log_prob(Y_TEST).mean(), "seconds": seconds}


def methods() -> None:
    names = ("map", "laplace", "svi", "dropout", "ensemble", "sghmc")
    chosen = {name: method_recipe(f"mnist_{name}") for name in names}
    svi = chosen.pop("svi")
    chosen |= {f"svi, KL weight {w:g}": replace(svi, kl_weight=w) for w in (svi.kl_weight, 1.0)}
    rows = {}
    for name, method in chosen.items():
        found = stored(f"mnist/methods-{name}", judge, method)
        rows[name] = {
            "Error": f"{1 - found['accuracy']:.2%}",
            "Log density": f"{found['lpd']:.3f}",
            "Calibration error": f"{found['ece']:.3f}",
            "AUROC, entropy": f"{found['entropy']:.3f}",
            "AUROC, mutual information": f"{found['mutual_information']:.3f}",
            "CPU seconds": f"{found['seconds']:.0f}",
        }
    rows["map"]["AUROC, mutual information"] = "-"
    publish("mnist-methods", pd.DataFrame(rows).T)


def both_laplaces(call: Any, x: np.ndarray, hidden: tuple, curvature: str) -> dict[str, str]:
    model = MLP(hidden, activation="relu", prior=Normal(0.3, fan_in=False))
    y, method = Y[:5000], MAP(epochs=5, batch_size=128, optimizer="adam")
    state = fit(model, x[:5000], y, method=method, standardize=False, progress=False)._state
    program, mode, new = state.program, state.positions[0], torch.from_numpy(x[5000:5200])
    target, started = Target(program, state.data), time.perf_counter()
    precision = Curvature(target, mode).precision(curvature)
    evidence, fitted = log_evidence(target, mode, precision), time.perf_counter()
    factors = trailing(program.factors(mode, new.to(mode)), precision.size)
    variances = precision.covariance(factors).diagonal(dim1=1, dim2=2).numpy()
    fitting, predicting = fitted - started, time.perf_counter() - fitted
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, x=x[:5000], y=y, new=new, **program.network.weights(mode.float()))
        theirs = call("approximate", path=file.name, curvature=curvature, prior_sd=0.3)
    return {
        "Network": "-".join(map(str, [x.shape[1], *hidden, 10])),
        "Evidence differs by": f"{abs(evidence / theirs['evidence'] - 1):.4%}",
        "Variances, at most": f"{np.abs(variances / theirs['variances'] - 1).max():.4%}",
        "Fitting, s: ours / theirs": f"{fitting:.2f} / {theirs['fitting']:.2f}",
        "Predicting, s: ours / theirs": f"{predicting:.2f} / {theirs['predicting']:.2f}",
    }


def laplace() -> None:
    coarse = X[:5200].reshape(-1, 7, 4, 7, 4).mean((2, 4)).reshape(-1, 49)
    with peer("laplace") as call:
        both_laplaces(call, coarse, (30,), "diagonal")  # Until both sides have started up.
        rows = {"full": both_laplaces(call, coarse, (30,), "full")} | {
            curvature: both_laplaces(call, X, (200, 200), curvature)
            for curvature in ("kronecker", "diagonal", "last_layer")
        }
    publish("mnist-laplace", pd.DataFrame(rows).T)


if __name__ == "__main__":
    main(defaults, paper, methods, laplace)
