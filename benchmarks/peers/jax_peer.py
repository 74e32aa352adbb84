"""NumPyro and BlackJAX on the same density as ours, set up for speed.

Each chain has its own XLA device, activations are stored units by rows, the position is one flat
vector, and there is no progress bar.
"""

import os
import time
from collections.abc import Callable
from typing import Any

# This must come first, since importing BlackJAX fixes the number of devices. The last two flags
# were the fastest of those tried.
os.environ["XLA_FLAGS"] = (
    "--xla_force_host_platform_device_count=4 "
    "--xla_cpu_enable_concurrency_optimized_scheduler=false "
    "--xla_cpu_experimental_ynn_fusion_type="
)

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from numpyro.infer import HMC, NUTS
from serving import serve

CHAINS = 4
assert jax.device_count("cpu") == CHAINS
jax.config.update("jax_default_matmul_precision", "highest")

loaded: dict[str, Any] = {}


def load(
    x: list, y: list, sites: dict, links: list, bound: float | None, df: float | None, starts: list
) -> Any:
    """Define a tanh network with the hierarchical prior. Returns its log density at `starts`."""
    inputs, targets = jnp.asarray(x).T, jnp.asarray(y)
    shift, width = np.zeros(len(starts[0]), np.float32), np.ones(len(starts[0]), np.float32)
    shift[sites["noise"][0]], width[sites["noise"][0]] = -1.5, 1.5

    def log_density(position: Any) -> Any:
        at = {name: position[a:b].reshape(shape) for name, (a, b, shape) in sites.items()}
        sums, activations = {}, {"input": inputs}
        for name, layer, source, fan_in in links:
            weight = at[f"{name}_z"] * jnp.exp(at[f"{name}_scale"]) * fan_in**-0.5
            if source == "input":
                weight *= jnp.exp(at["input_scale"])
            if source is not None and source not in activations:
                activations[source] = jnp.tanh(sums[source])
            term = weight[:, None] if source is None else weight @ activations[source]
            sums[layer] = sums.get(layer, 0) + term
        log_scale = at["noise"]
        if bound is not None:
            log_scale += bound * jnp.tanh(sums["log_noise"][0] / bound)
        z = (targets - sums["output"][0]) * jnp.exp(-log_scale)
        fit = stats.norm.logpdf(z) if df is None else stats.t.logpdf(z, df)
        return (fit - log_scale).sum() + stats.norm.logpdf(position, shift, width).sum()

    loaded.clear()
    loaded.update(log_density=log_density, starts=jnp.asarray(starts))
    return np.asarray(jax.vmap(log_density)(loaded["starts"]))


def _on_each_device(chain: Callable[..., Any]) -> Any:
    """What `pmap` does, in a form that can be compiled ahead of the timing."""

    def one(keys: Any, starts: Any) -> Any:
        return jax.tree.map(lambda value: value[None], chain(keys[0], starts[0]))

    mesh, split = jax.sharding.Mesh(jax.devices(), "chain"), jax.P("chain")
    return jax.jit(jax.shard_map(one, mesh=mesh, in_specs=split, out_specs=split, check_vma=False))


def _timed(name: str, chain: Callable[..., Any], seed: int = 0) -> tuple[Any, dict[str, float]]:
    arguments = jax.device_get(
        (jax.random.split(jax.random.PRNGKey(seed), CHAINS), loaded["starts"])
    )
    if name not in loaded:
        started = time.perf_counter()
        loaded[name] = (
            _on_each_device(chain).lower(*arguments).compile(),
            time.perf_counter() - started,
        )
    compiled, compile_seconds = loaded[name]
    started = time.perf_counter()
    result = jax.block_until_ready(compiled(*arguments))
    return result, {"seconds": time.perf_counter() - started, "compile": compile_seconds}


def _numpyro_chain(kernel: Any, warmup: int, draws: int) -> Callable[..., Any]:
    def chain(key: Any, start: Any) -> Any:
        def step(state: Any, _: None) -> Any:
            state = kernel.sample(state, (), {})
            return state, (state.z, state.num_steps)

        return jax.lax.scan(step, kernel.init(key, warmup, start), length=warmup + draws)[1]

    return chain


def _potential(position: Any) -> Any:
    return -loaded["log_density"](position)


def numpyro_speed(sampler: str, draws: int) -> dict[str, float]:
    """With short fixed steps and no adaptation, so all the time goes into long trajectories."""
    options = {"potential_fn": _potential, "step_size": 1e-4, "adapt_step_size": False}
    if sampler == "hmc":
        kernel = HMC(**options, num_steps=256, trajectory_length=None)
    else:
        kernel = NUTS(**options)
    (_, steps), timing = _timed(sampler, _numpyro_chain(kernel, 0, draws))
    return timing | {"gradients": int(np.sum(steps))}


def blackjax_speed(steps: int) -> dict[str, float]:
    """Its default integrator takes two gradients a step."""
    algorithm = blackjax.mclmc(loaded["log_density"], L=1.0, step_size=0.005)

    def chain(key: Any, start: Any) -> Any:
        def step(state: Any, key: Any) -> Any:
            return algorithm.step(key, state)[0], None

        return jax.lax.scan(step, algorithm.init(start, key), jax.random.split(key, steps))[0]

    return _timed("mclmc", chain)[1] | {"gradients": 2 * steps * CHAINS}


def blackjax_vectorised(steps: int) -> float:
    """Gradients a second, with all the chains as one batch on the first device."""
    algorithm = blackjax.mclmc(loaded["log_density"], L=1.0, step_size=0.005)

    def chain(key: Any, start: Any) -> Any:
        keys, first = jax.random.split(key, steps), algorithm.init(start, key)
        return jax.lax.scan(lambda state, k: (algorithm.step(k, state)[0], None), first, keys)[0]

    run, starts = jax.jit(jax.vmap(chain)), loaded["starts"]
    for _ in range(2):  # The first time through compiles it.
        started = time.perf_counter()
        jax.block_until_ready(run(jax.random.split(jax.random.PRNGKey(0), len(starts)), starts))
    return 2 * steps * len(starts) / (time.perf_counter() - started)


if __name__ == "__main__":
    serve(load, numpyro_speed, blackjax_speed, blackjax_vectorised)
