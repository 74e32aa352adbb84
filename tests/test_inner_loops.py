"""The optimisers' compiled loops against their torch originals, and the kernels' cache."""

import numba
import numpy as np
import pytest
import torch
from cases import (
    SILENT,
    exact_linear_posterior,
    linear,
    regression_function,
    seeded,
    target_of,
    with_ones,
)
from loop_cases import assert_twins_agree, fused, state, target
from scipy import stats

from ppl_mlp import MLP, priors
from ppl_mlp.backends.native import cache, jit, optimizer_loops, optimizer_twins
from ppl_mlp.backends.native import target as native
from ppl_mlp.backends.selection import select_backend
from ppl_mlp.inference import noise as random
from ppl_mlp.inference.ivon import ivon_steps
from ppl_mlp.inference.optim import adam
from ppl_mlp.inference.optim.batches import Batches, IndependentBatches
from ppl_mlp.inference.optim.descent import sgd_steps
from ppl_mlp.inference.optim.lbfgs import lbfgs_steps
from ppl_mlp.inference.variational.elbo import elbo_steps
from ppl_mlp.likelihoods import Gaussian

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


@pytest.fixture(scope="module", params=[MLP((5,)), regression_function], ids=["fused", "tape"])
def paths(request):
    plain = target_of(request.param, *linear(150))
    return plain, select_backend(plain, required=False, progress=SILENT)


def assert_agree_on_minibatches(loop, paths, size, *arguments, kind=Batches):
    """The twin is called by name, so it cannot hand the work back to torch unseen."""
    plain, fast = paths
    ours = fast.loops[loop.__name__](fast, *arguments, kind(plain.rows, size, seeded()))
    expected = loop(plain, *arguments, kind(plain.rows, size, seeded()))
    torch.testing.assert_close(ours, expected, rtol=2e-3, atol=2e-3)
    return ours


@pytest.mark.parametrize(("size", "gaussian"), [(None, False), (None, True), (40, False)])
def test_dropout_twin(paths, size, gaussian):
    start, dim = adam.start(paths[0].initial(1, seeded())), paths[0].dim
    chances = torch.tensor([0.0, 0.1, 0.5, 0.3])
    masks = random.Masks(random.draw_seeds(seeded(), 20), torch.arange(dim) % 4, chances, gaussian)
    moving = (torch.arange(dim) % 3 > 0).float()
    arguments = (start, masks, moving, adam.schedule(20, 0.02), adam.DECAYS)
    state, _ = assert_agree_on_minibatches(adam.dropout_steps, paths, size, *arguments)
    assert torch.equal(state[0, 0] != start[0, 0], moving > 0)


@pytest.mark.parametrize("gaussian", [False, True])
def test_masks_have_the_moments_of_inverted_dropout(gaussian):
    chances, seeds = torch.tensor([0.0, 0.2, 0.5]), random.draw_seeds(seeded(), 20_000)
    masks = torch.stack(list(random.Masks(seeds, torch.arange(3), chances, gaussian)))
    torch.testing.assert_close(masks.mean(0), torch.ones(3), rtol=0, atol=0.03)
    torch.testing.assert_close(masks.T.cov(), (chances / (1 - chances)).diag(), rtol=0, atol=0.04)


@pytest.mark.parametrize("size", [None, 40])
def test_ivon_twin(paths, size):
    mean = paths[0].initial(1, seeded())
    start = torch.stack([mean, torch.full_like(mean, 0.05), 0 * mean], dim=1)
    noise = random.normals(paths[0], 20, 1, seeded(3), reuse=False)
    schedule = torch.linspace(1, 0.9, 20).double().outer(torch.tensor([0.05, 0.99, 2.0]).double())
    widest = torch.linspace(0.04, 1, paths[0].dim)[None]
    assert_agree_on_minibatches(ivon_steps, paths, size, start, noise, schedule, widest, 2.0)


def test_sgd_twin(paths):
    start, rates = paths[0].initial(1, seeded())[0], torch.linspace(0, 1e-4, paths[0].dim)
    iterates = assert_agree_on_minibatches(
        sgd_steps, paths, 16, start, rates, 5, 4, kind=IndependentBatches
    )
    assert (iterates.diff(dim=0).abs().amax(1) > 0.01).all()


def test_lbfgs_twin(target, fused, state):
    moving = torch.zeros(target.dim).index_fill(0, target.program.linear, 1.0)
    found = assert_twins_agree(lbfgs_steps, target, fused, state.position[:2], moving, 14)
    assert torch.equal(found != state.position[:2], moving.expand(2, -1) > 0)


def test_lbfgs_reaches_the_exact_mode():
    X, y = linear(inputs=15)
    model = MLP((), prior=priors.Normal(1.0, fan_in=False), likelihood=Gaussian(0.5))
    plain = target_of(model, X, y, standardize=False)
    exact = exact_linear_posterior(with_ones(X), y, 1.0, 0.5)[0]
    for each in (plain, select_backend(plain, required=True, progress=SILENT)):
        (found,) = lbfgs_steps(each, torch.zeros(1, 16), torch.ones(16), 1000)
        np.testing.assert_allclose(found, exact, atol=1e-3)
        assert each.gradient_evaluations < 200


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


FACTOR = 2


def test_machine_code_is_renewed_when_a_constant_changes(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def multiplied(x):
        return FACTOR * x

    multiplied.__module__ = jit.__name__
    for factor, hits in ((2, 0), (2, 1), (3, 0)):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        compiled = jit.entry(multiplied)
        assert (compiled(7), len(compiled.stats.cache_hits)) == (7 * factor, hits)


@pytest.mark.parametrize("name", ["optimizer_loops.MOMENTUM", "noise.STRIDE", "noise.MULTIPLIERS"])
def test_an_imported_constant_renews_only_the_loops_that_reach_it(monkeypatch, name):
    loops = optimizer_loops.ivon_steps.py_func, optimizer_loops.adam_steps.py_func
    before = [cache.digest(loop) for loop in loops]
    monkeypatch.setattr(f"ppl_mlp.backends.native.{name}", 0.5)
    assert [cache.digest(loop) in before for loop in loops] == [False, True]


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
