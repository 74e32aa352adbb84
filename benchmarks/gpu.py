"""The GPU path beside BlackJAX on the same card, what TF32 would do, and the largest MNIST recipe.

Usage: gpu.py [speed] [tf32] [mnist]. `make gpu-benchmark` installs the peer and runs all three.
"""

import time
from dataclasses import replace

import pandas as pd
import torch
from harness import ROOT, main, method_recipe, peer, publish, recipe, stored
from jax_model import load_into
from torch.nn.functional import normalize

from ppl_mlp import MLP
from ppl_mlp.adapters.base import Problem
from ppl_mlp.backends.cuda import placement
from ppl_mlp.datasets import load_uci
from ppl_mlp.fitting.problem import prepare
from ppl_mlp.inference.mcmc.isokinetic import isokinetic_steps

CASES = (("concrete", 128), ("concrete", 1024), ("protein", 16), ("protein", 128))
STEPS, ROUNDS = 20, 10


def problem_of(name: str) -> Problem:
    return prepare(MLP((64, 64)), *load_uci(name, split=0)[:2])


def ours(problem: Problem, starts: torch.Tensor, precision: str = "highest") -> tuple[float, float]:
    """Gradients a second, and the variance of a step's energy error for one dimension."""
    device = placement.find_device("cuda")
    target = placement.target_on(device, problem.target())
    with placement.working_on(device):
        torch.set_float32_matmul_precision(precision)
        state = target.state(starts.to(device))
        scale, sizes = torch.ones_like(state.position), torch.full_like(state.log_density, 0.005)
        arguments = (state, normalize(scale), scale, sizes, 0 * scale[:, None], STEPS, STEPS, 1e9)
        for _ in range(2):  # The first time through captures the graph.
            started = time.perf_counter()
            errors = [isokinetic_steps(target, *arguments)[2] for _ in range(ROUNDS)]
            variance = errors[-1].square().nanmean().item() / target.dim
        return len(starts) * STEPS * ROUNDS / (time.perf_counter() - started), variance


def starts_of(problem: Problem, chains: int) -> torch.Tensor:
    return problem.target().initial(chains, torch.Generator().manual_seed(0))


def speed() -> None:
    rows = {}
    with peer("jax", ROOT / ".venv-jax-gpu" / "bin" / "python") as jax:
        for name, chains in CASES:
            problem = problem_of(name)
            load_into(jax, problem, starts := starts_of(problem, chains))
            rate, theirs = (
                ours(problem, starts)[0],
                jax("blackjax_vectorised", steps=STEPS * ROUNDS),
            )
            rows[f"{name}, {chains} chains"] = {
                "Ours, gradients a second": f"{rate:,.0f}",
                "BlackJAX": f"{theirs:,.0f}",
                "Times faster": f"{rate / theirs:.2f}",
            }
    publish("gpu", pd.DataFrame(rows).T)


def tf32() -> None:
    rows = {}
    for name in ("concrete", "protein"):
        problem = problem_of(name)
        for label, precision in (("single", "highest"), ("TF32", "high")):
            rate, variance = ours(problem, starts_of(problem, 128), precision)
            rows[f"{name}, {label}"] = {
                "Gradients a second": f"{rate:,.0f}",
                "Energy variance": f"{variance:.2g}",
            }
    publish("tf32", pd.DataFrame(rows).T)


def mnist() -> None:
    from mnist import score  # It loads the images.

    rows, model = {}, replace(recipe("mnist_mixture"), hidden=(1200, 1200))
    for name in ("mnist_tempered", "mnist_untempered"):
        method = method_recipe(name)
        found = stored(f"gpu/{name}", score, model, method, None, "cuda")
        rows[f"KL weight {method.kl_weight:g}"] = {
            "Error": f"{found['error']:.2%}",
            "Minutes": f"{found['seconds'] / 60:.1f}",
        }
    publish("gpu-mnist", pd.DataFrame(rows).T)


if __name__ == "__main__":
    placement.find_device("cuda")
    main(speed, tf32, mnist)
