"""The optimisers' compiled loops against their torch originals, and the kernels' cache."""

import numba
import numpy as np
import pytest
import torch
from cases import SILENT, linear, regression_function, seeded, target_of
from loop_cases import assert_twins_agree, fused, state, target
from scipy import stats

from ppl_mlp import MLP
from ppl_mlp.backends.native import jit, optimizer_twins
from ppl_mlp.backends.native import target as native
from ppl_mlp.backends.selection import select_backend
from ppl_mlp.inference import noise as random
from ppl_mlp.inference.optim import adam
from ppl_mlp.inference.optim.batches import Batches
from ppl_mlp.inference.variational.elbo import elbo_steps

__all__ = ["fused", "state", "target"]


def test_adam_twin_and_torchs_adam(target, fused, state):
    moving = (torch.arange(target.dim) % 3 > 0).float()
    rates = adam.schedule(30, 0.02)
    arguments = (adam.start(state.position), moving, rates, adam.DECAYS)
    ours, _ = assert_twins_agree(adam.adam_steps, target, fused, *arguments)

    position = state.position.clone()
    optimizer = torch.optim.Adam([position], 0.02, adam.DECAYS, maximize=True)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
    for _ in rates:
        position.grad = target.value_and_grad(position)[1] * moving
        optimizer.step()
        cosine.step()
    torch.testing.assert_close(ours[:, 0], position, rtol=0, atol=1e-3)


def test_elbo_twin(target, fused, state):
    rho = torch.linspace(-6, 0.5, target.dim)[None]
    start = adam.start(torch.cat([state.position[:1], rho], dim=1))
    noise = random.normals(target, 20, 2, seeded(3), reuse=False)
    rates = adam.schedule(20, 0.02)
    weights = torch.linspace(0.1, 2, 20).double()
    assert_twins_agree(elbo_steps, target, fused, start, noise, rates, weights, adam.DECAYS)


@pytest.mark.parametrize("size", [7, 64, 100])
@pytest.mark.parametrize("model", [MLP((5,)), regression_function], ids=["fused", "tape"])
def test_compiled_loops_read_the_same_minibatches(model, size, monkeypatch):
    monkeypatch.setattr(native, "_GATHERED_BYTES", 2**14)
    plain = target_of(model, *linear(150))
    fast = select_backend(plain, required=False, progress=SILENT)
    start, rates = adam.start(plain.initial(3, seeded())), adam.schedule(30, 0.02)
    arguments = (start, torch.ones(plain.dim), rates, adam.DECAYS)
    ours = optimizer_twins.adam_steps(fast, *arguments, Batches(150, size, seeded()))
    expected = adam.adam_steps(plain, *arguments, Batches(150, size, seeded()))
    torch.testing.assert_close(ours, expected, rtol=2e-3, atol=2e-3)


def test_an_epoch_of_minibatches_repeats_no_row():
    stream = Batches(103, 10, seeded())
    taken = torch.cat([stream.take(3), next(stream)[None], stream.take(26)]).reshape(3, 100)
    assert all(len(epoch.unique()) == 100 for epoch in taken)
    assert not torch.equal(taken[0], taken[1])


def test_seeded_noise_is_normal_and_independent(target):
    draws = torch.stack(list(random.normals(target, 5000, 2, seeded(), reuse=False))).flatten(1)
    assert stats.kstest(draws.flatten(), "norm").pvalue > 1e-3
    for values in (draws, draws.square(), torch.cat([draws[1:], draws[:-1]], dim=1)):
        assert values.T.corrcoef().fill_diagonal_(0).abs().max() < 5 / len(values) ** 0.5


def test_kernels_compile_where_no_cache_can_be_written(monkeypatch):
    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])

    def doubled(x):
        return 2 * x

    doubled.__module__ = jit.__name__
    assert jit.entry(doubled)(21) == 42


DAMAGE = {
    "emptied": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "garbage": lambda data: np.random.default_rng(0).bytes(len(data)),
    "partly zeroed": lambda data: data[:200] + bytes(100) + data[300:],
}


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_is_renewed(monkeypatch, tmp_path, suffix, damage):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def doubled(x):
        return 2 * x

    doubled.__module__ = jit.__name__
    jit.entry(doubled)(21)
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    for hits in (0, 1):
        compiled = jit.entry(doubled)
        assert (compiled(21), len(compiled.stats.cache_hits)) == (42, hits)
