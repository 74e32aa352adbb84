"""The integrators' exact properties, and each compiled loop against its torch original."""

import numba
import numpy as np
import pytest
import torch
from cases import SILENT, linear, regression_function, seeded, sine, target_of
from scipy import stats
from torch.nn.functional import normalize

from ppl_mlp import MLP
from ppl_mlp.backends.native import calls, jit
from ppl_mlp.backends.native import target as native
from ppl_mlp.backends.selection import select_backend
from ppl_mlp.inference import Target
from ppl_mlp.inference import noise as random
from ppl_mlp.inference.mcmc.isokinetic import isokinetic_steps, turn
from ppl_mlp.inference.mcmc.leapfrog import energy, leapfrog
from ppl_mlp.inference.mcmc.nuts_tree import nuts_tree
from ppl_mlp.inference.optim import adam
from ppl_mlp.inference.optim.batches import Batches
from ppl_mlp.inference.optim.starts import warm_starts
from ppl_mlp.inference.variational.elbo import elbo_steps

CHAINS = 6


@pytest.fixture(scope="module")
def target():
    return target_of(MLP((5,)), *sine(40))


@pytest.fixture(scope="module")
def fused(target):
    return select_backend(target, required=True, progress=SILENT)


@pytest.fixture
def state(target):
    return target.state(target.initial(CHAINS, seeded()))


@pytest.fixture
def momentum(state):
    return torch.randn(state.position.shape, generator=seeded(1))


def assert_twins_agree(loop, target, fused, *arguments):
    assert loop.__name__ in fused.loops
    assert not target.loops
    found = loop(fused, *arguments)
    torch.testing.assert_close(
        found, loop(target, *arguments), rtol=2e-3, atol=2e-3, equal_nan=True
    )
    return found


def test_leapfrog_is_reversible(target, state, momentum):
    stride = torch.full_like(momentum, 0.02)
    there, arriving = leapfrog(target, state, momentum, stride, 20)
    back, returning = leapfrog(target, there, -arriving, stride, 20)
    assert (there.position - state.position).abs().max() > 0.1
    torch.testing.assert_close(
        (back.position, -returning), (state.position, momentum), atol=1e-4, rtol=0
    )


def test_leapfrog_is_second_order(target, state, momentum):
    errors = [
        energy(*leapfrog(target, state, momentum, torch.full_like(momentum, 0.2 / n), n))
        - energy(state, momentum)
        for n in (10, 20)
    ]
    assert (errors[0] / errors[1]).median() == pytest.approx(4, rel=0.1)


def test_leapfrog_twin(target, fused, state, momentum):
    stride = 0.03 * torch.rand(momentum.shape, generator=seeded(2))
    assert_twins_agree(leapfrog, target, fused, state, momentum, stride, 15)


@pytest.mark.parametrize("seed", range(4))
def test_nuts_twin(target, fused, momentum, seed):
    state = target.state(warm_starts(fused, CHAINS, 100, seeded(), SILENT))
    stride = torch.tensor([1e-3, 0.02, 0.03, 0.04, 0.05, 3.0])[:, None].expand_as(momentum)
    doublings = torch.rand(CHAINS, 6, 2, generator=seeded(seed)).double()
    leaves = torch.rand(CHAINS, 2**6, generator=seeded(seed + 10)).double()
    arguments = (state, momentum, stride, doublings, leaves, 1000.0)
    _, info = assert_twins_agree(nuts_tree, target, fused, *arguments)
    assert info.n_steps[0] == 63 and info.reached_max_treedepth[0], "tiny steps run out of depth"
    assert info.diverging[-1], "huge steps diverge"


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
    ours = native.adam_steps(fast, *arguments, Batches(150, size, seeded()))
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


def test_a_turn_solves_the_isokinetic_equation():
    force, start = torch.randn(2, 1, 7, generator=seeded(), dtype=torch.float64)
    velocity, kinetic = normalize(start), 0
    for _ in range(5000):
        along = (force * velocity).sum()
        velocity, kinetic = velocity + 4e-4 * (force - along * velocity) / 6, kinetic + 4e-4 * along
    found = turn(normalize(start), force, torch.tensor([2.0]))
    torch.testing.assert_close(found, (velocity, kinetic[None]), rtol=0, atol=1e-3)


def test_isokinetic_steps_without_kicks_are_reversible(target, state, momentum):
    settings = (
        torch.ones_like(momentum),
        torch.full((CHAINS,), 0.02).double(),
        0 * momentum[:, None],
        20,
        20,
        1e3,
    )
    there, arriving, _ = isokinetic_steps(target, state, normalize(momentum), *settings)
    back, _, _ = isokinetic_steps(target, there, -arriving, *settings)
    assert (there.position - state.position).abs().max() > 0.1
    torch.testing.assert_close(back.position, state.position, rtol=0, atol=1e-4)


def test_an_isokinetic_steps_energy_error_is_third_order(target, state, momentum):
    target, momentum = (
        Target(target.program, target.data.to(torch.float64)),
        momentum.double(),
    )
    state = target.state(state.position.double())

    def error(size):
        settings = (torch.full((CHAINS,), size).double(), 0 * momentum[:, None], 1, 1, 1e3)
        return isokinetic_steps(target, state, normalize(momentum), 1 + 0 * momentum, *settings)[2]

    assert (error(2e-4) / error(1e-4)).median() == pytest.approx(8, rel=0.02)


def test_isokinetic_twin(target, fused, state, momentum):
    scale = 0.5 + torch.rand(momentum.shape, generator=seeded(2))
    step_size = torch.tensor([0.01, 0.02, 0.05, 0.1, 0.1, 500.0]).double()
    kicks = 0.1 * torch.randn(CHAINS, 4, target.dim, generator=seeded(3))
    arguments = (state, normalize(momentum), scale, step_size, kicks, 10, 3, 50.0)
    moved, _, errors = assert_twins_agree(isokinetic_steps, target, fused, *arguments)
    assert errors.isnan().sum(1).tolist() == [0, 0, 0, 0, 0, 10]
    assert torch.equal(moved.position[-1], state.position[-1])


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


def test_an_exception_in_a_kernel_reaches_the_caller(monkeypatch, tmp_path, fused, state, momentum):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def log_density(context, data, tiles, position, gradient, prior_weight, weight):
        raise ZeroDivisionError("in a kernel")

    log_density.__module__, runner = jit.__name__, fused._runner
    monkeypatch.setattr(runner.kernel, "log_density", log_density)
    address = calls.compile_density(runner.kernel, runner.kernel.context(), np.float32)
    monkeypatch.setattr(runner, "_address", address)
    with pytest.raises(ZeroDivisionError, match="in a kernel"):
        fused.value_and_grad(state.position)
    with pytest.raises(ZeroDivisionError, match="in a kernel"):
        leapfrog(fused, state, momentum, torch.full_like(momentum, 0.01), 2)
