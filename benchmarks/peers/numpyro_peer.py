"""The models of `plain_models.py` in NumPyro, with a device for each chain and no progress bar."""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

# The last two flags are those that were fastest for `jax_peer.py`. `TUNED=0` leaves them out.
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4" + (
    " --xla_cpu_enable_concurrency_optimized_scheduler=false"
    " --xla_cpu_experimental_ynn_fusion_type="
) * int(os.environ.get("TUNED", 1))

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import HMC, MCMC, NUTS, util
from posteriordb_models import models
from serving import serve


def _normal(name: str, sd: float, *shape: int) -> Any:
    return numpyro.sample(name, dist.Normal(0.0, sd).expand(shape).to_event())


def _observe(distribution: Any, y: Any) -> None:
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", distribution, obs=y)


def _noisy(mean: Any, y: Any) -> None:
    _observe(dist.Normal(mean, numpyro.sample("noise", dist.LogNormal(0.0, 1.0))), y)


def _linear(x: Any) -> Any:
    return x @ _normal("w", 1, x.shape[1]) + _normal("b", 1)


def _groups(x: Any, y: Any) -> None:
    effects = numpyro.sample("spread", dist.HalfNormal(1.0)) * _normal("z", 1, 30)
    _noisy(effects[x[:, 0].astype(int)] + x[:, 1:] @ _normal("w", 1, x.shape[1] - 1), y)


def _network(h: Any, sizes: tuple[int, ...], activation: Callable[[Any], Any]) -> Any:
    for i, size in enumerate(sizes):
        h = activation(h) if i else h
        h = h @ _normal(f"w{i}", h.shape[1] ** -0.5, h.shape[1], size) + _normal(f"b{i}", 1, size)
    return h


def _residual(x: Any, y: Any) -> None:
    def layer(name: str, h: Any, units: int) -> Any:
        weight = _normal(f"{name}.weight", h.shape[1] ** -0.5, units, h.shape[1])
        return h @ weight.T + _normal(f"{name}.bias", 1, units)

    h = layer("first", x, 16)
    h = h + layer("second", jnp.tanh(jax.nn.standardize(h)), 16)
    _noisy(layer("last", h, 1)[:, 0], y)


MODELS = {
    "curve": lambda x, y: _observe(
        dist.Normal(_normal("a", 2) * jnp.exp(_normal("b", 1) * x[:, 0]), 0.2), y
    ),
    "linear": lambda x, y: _noisy(_linear(x), y),
    "logistic": lambda x, y: _observe(dist.Bernoulli(logits=_linear(x)), y),
    "poisson": lambda x, y: _observe(dist.Poisson(jnp.exp(_linear(x))), y),
    "groups": _groups,
    "tanh": lambda x, y: _noisy(_network(x, (16, 16, 1), jnp.tanh)[:, 0], y),
    "gelu": lambda x, y: _noisy(
        _network(x, (32, 32, 1), partial(jax.nn.gelu, approximate=False))[:, 0], y
    ),
    "residual": _residual,
    "classifier": lambda x, y: _observe(
        dist.Categorical(logits=_network(x, (24, 4), jax.nn.relu)), y
    ),
}
_compiled: dict[Any, Any] = {}


def log_density(name: str, x: list, y: list, sites: dict) -> float:
    """Evaluate the unconstrained `sites`, to show that both libraries have the same model."""
    values = {site: jnp.asarray(value) for site, value in sites.items()}
    return -float(util.potential_energy(MODELS[name], (jnp.asarray(x), jnp.asarray(y)), {}, values))


def gradients(name: str, x: list, y: list, sampler: str, options: dict, length: int) -> Any:
    """Time `length` iterations of warm-up and as many draws, in four chains, once compiled."""
    data = jnp.asarray(x), jnp.asarray(y)
    if (name, sampler) not in _compiled:
        model = util.initialize_model(
            jax.random.PRNGKey(0),
            MODELS[name],
            model_args=data,
            init_strategy=numpyro.infer.init_to_median,
        )
        kernel = {"hmc": partial(HMC, trajectory_length=None), "nuts": NUTS}[sampler](
            potential_fn=model.potential_fn, **options
        )

        def chain(key: Any) -> Any:
            def step(state: Any, _: None) -> Any:
                state = kernel.sample(state, (), {})
                return state, (state.z, state.num_steps)

            first = kernel.init(key[0], length, model.param_info.z)
            return jax.tree.map(lambda v: v[None], jax.lax.scan(step, first, length=2 * length)[1])

        mesh, split = jax.sharding.Mesh(jax.devices(), "chain"), jax.P("chain")
        run = jax.jit(
            jax.shard_map(chain, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
        )
        _compiled[name, sampler] = run.lower(_keys()).compile()
    keys, started = _keys(), time.perf_counter()
    _, steps = jax.block_until_ready(_compiled[name, sampler](keys))
    return {"seconds": time.perf_counter() - started, "gradients": int(np.sum(steps))}


def _keys() -> Any:
    return jax.device_get(jax.random.split(jax.random.PRNGKey(0), 4))


def _scan(step: Any, state: Any, ys: Any) -> Any:
    return jax.lax.scan(lambda before, y: (step(before, y),) * 2, state, ys)[1]


def posteriordb(name: str, data: dict) -> float:
    """Return the CPU time of NUTS at our default's length, compilation included."""
    jax.clear_caches()
    data = {k: jnp.asarray(v, float) if isinstance(v, list) else v for k, v in data.items()}
    started, kernel = time.process_time(), NUTS(models(numpyro, dist, jnp, _scan)[name])
    mcmc = MCMC(kernel, num_warmup=500, num_samples=1000, num_chains=4, progress_bar=False)
    mcmc.run(jax.random.PRNGKey(0), **data)
    jax.block_until_ready(mcmc.get_samples())
    return time.process_time() - started


if __name__ == "__main__":
    serve(log_density, gradients, posteriordb)
