"""Wall time per gradient, beside Pyro, NumPyro and BlackJAX. Needs an idle machine."""

import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import threadpoolctl
import torch
from harness import ROOT, Peer, peer, publish, recipe
from jax_model import load_into

from ppl_mlp import HMC, MCLMC, MLP, NUTS, SVI, Method, fit
from ppl_mlp.adapters.base import Problem
from ppl_mlp.backends.native.simd import LANES
from ppl_mlp.datasets import load_uci
from ppl_mlp.fitting.problem import prepare

ROUNDS = 5
MCLMC_CASES = [
    ("yacht", (50,)),
    ("concrete", (50,)),
    ("concrete", (16, 16)),
    ("concrete", (32, 32)),
    ("kin8nm", (50,)),
]

Timing = dict[str, float]


def ours(model: MLP, name: str, method: Method) -> Timing:
    """A whole fit, so adaptation and bookkeeping count against us."""
    posterior = fit(model, *load_uci(name)[:2], method=method, gradient="fused", progress=False)
    return {"seconds": posterior.seconds, "gradients": posterior.gradient_evaluations}


def alternate(contenders: dict[str, Callable[[], Timing]], rounds: int = ROUNDS) -> pd.Series:
    """Each one's median microseconds per gradient, over rounds in which they take turns."""
    runs = [{name: run() for name, run in contenders.items()} for _ in range(rounds)]
    times = [{name: 1e6 * t["seconds"] / t["gradients"] for name, t in r.items()} for r in runs]
    return pd.DataFrame(times).median()


def share(jax: Peer, model: MLP, name: str) -> Problem:
    problem = prepare(model, *load_uci(name)[:2])
    load_into(jax, problem, problem.target().initial(4, torch.Generator().manual_seed(0)))
    return problem


def sgemm() -> Timing:
    """Counts a MFLOP as a gradient."""
    a = np.ones((2048, 2048), np.float32)
    started = time.perf_counter()
    for _ in range(5):
        a @ a
    return {"seconds": time.perf_counter() - started, "gradients": 10 * 2048**3 / 1e6}


def cold_compile_seconds() -> float:
    """Of all that the default fit needs, with an empty cache."""
    code = """
import torch, ppl_mlp
from ppl_mlp.fitting import problem
from ppl_mlp.fitting import running
x, quiet = list(range(30)), running.Progress(False)
target = problem.prepare(ppl_mlp.MLP(), x, x).target()
target = running.select_backend(target, required=True, progress=quiet)
ppl_mlp.MCLMC().run(target, generator=torch.Generator(), progress=quiet)
print(target.compile_seconds)
"""
    with tempfile.TemporaryDirectory() as cache:
        settings = os.environ | {"NUMBA_CACHE_DIR": cache}
        return float(
            subprocess.check_output([sys.executable, "-Wignore", "-c", code], env=settings)
        )


def hamiltonian_and_svi(jax: Peer, pyros: list[Peer]) -> None:
    model = recipe("classic")
    problem = share(jax, model, "concrete")
    path = str(ROOT / "models" / "classic.toml")
    compiling, _ = [pyro("load", recipe=path, x=problem.data.x, y=problem.data.y) for pyro in pyros]

    def pyro_hmc() -> Timing:
        with ThreadPoolExecutor() as pool:
            both = pd.DataFrame(pool.map(lambda pyro: pyro("hmc", draws=4), pyros))
        return {"seconds": both["seconds"].mean(), "gradients": both["gradients"].sum()}

    contenders = {
        "HMC": partial(ours, model, "concrete", HMC(warmup=30, draws=30, warm_start=0)),
        "NumPyro HMC": partial(jax, "numpyro_speed", sampler="hmc", draws=40),
        "Pyro HMC": pyro_hmc,
        "NUTS": partial(ours, model, "concrete", NUTS(warmup=30, draws=20, warm_start=0)),
        "NumPyro NUTS": partial(jax, "numpyro_speed", sampler="nuts", draws=10),
        "SVI": partial(ours, model, "concrete", SVI(kl_weight=1, warm_start=0)),
        "Pyro SVI": partial(pyros[0], "svi_steps", steps=200, threads=1),
        "Pyro SVI, 2 threads": partial(pyros[0], "svi_steps", steps=200, threads=2),
        "sgemm": sgemm,
    }
    times = alternate(contenders)
    times["Pyro SVI"] = min(times["Pyro SVI"], times["Pyro SVI, 2 threads"])
    compiling = {f"Pyro {name.upper()}": seconds for name, seconds in compiling.items()}
    compiling |= {name: contenders[name]()["compile"] for name in ("NumPyro HMC", "NumPyro NUTS")}
    rows = {}
    for rival, seconds in compiling.items():
        mine = times[rival.split()[1]]
        rows[rival] = [
            f"{mine:.1f}",
            f"{times[rival]:.1f}",
            f"{times[rival] / mine:.1f}",
            f"{seconds:.1f}",
        ]
    columns = ["Ours, µs", "Peer, µs", "Times faster", "Peer's compilation, s"]
    publish("speed", pd.DataFrame(rows, index=columns).T.rename_axis("Peer"))

    # Forward, weight gradients and, above the first layer, deltas: two operations a weight each.
    megaflops = 2 * len(problem.data.x) * (2 * 9 * 50 + 3 * 50 + 2) / 1e6
    kernels = {library.get("architecture") for library in threadpoolctl.threadpool_info()} - {None}
    facts = {
        "Our vector registers": f"{32 * LANES} bits",
        "OpenBLAS kernel": ", ".join(kernels),
        "sgemm, GFLOP/s": f"{1e3 / times['sgemm']:.0f}",
        "HMC's matrix products, GFLOP/s": f"{1e3 * megaflops / times['HMC']:.0f}",
        "Share of sgemm": f"{megaflops * times['sgemm'] / times['HMC']:.0%}",
        "Our compilation, once for a machine, s": f"{cold_compile_seconds():.0f}",
    }
    publish("kernel", pd.Series(facts).to_frame("Measured"))


def mclmc(jax: Peer) -> None:
    rows = {}
    for name, hidden in MCLMC_CASES:
        model = dataclasses.replace(recipe("classic"), hidden=hidden)
        steps = 5_000_000 // share(jax, model, name).data.rows
        # An iteration holds as many gradients as one of the default's 8 chains of 80 steps.
        method = MCLMC(chains=4, warmup=steps // 160, draws=steps // 80, steps=160, warm_start=0)
        contenders = {
            "Ours, µs": partial(ours, model, name, method),
            "BlackJAX, µs": partial(jax, "blackjax_speed", steps=steps // 2),
        }
        times = alternate(contenders)
        times["Times faster"] = times["BlackJAX, µs"] / times["Ours, µs"]
        rows[f"{name}, {'-'.join(map(str, hidden))}"] = times.map("{:.1f}".format)
    publish("mclmc-speed", pd.DataFrame(rows).T.rename_axis("Table and network"))


if __name__ == "__main__":
    with peer("jax") as jax:
        with peer("pyro", sys.executable) as first, peer("pyro", sys.executable) as second:
            hamiltonian_and_svi(jax, [first, second])
        mclmc(jax)
