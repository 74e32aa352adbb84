"""The integrators' exact properties, and each compiled loop against its torch original."""

import numba
import numpy as np
import pytest
import torch
from cases import SILENT, seeded
from loop_cases import CHAINS, assert_twins_agree, fused, momentum, state, target
from pyro.ops import dual_averaging
from torch.nn.functional import normalize

from ppl_mlp.backends.native import calls, jit
from ppl_mlp.inference import Target
from ppl_mlp.inference.hmc import hmc_transitions
from ppl_mlp.inference.mcmc.adaptation import DualAveraging
from ppl_mlp.inference.mcmc.isokinetic import isokinetic_steps, turn
from ppl_mlp.inference.mcmc.leapfrog import energy, leapfrog
from ppl_mlp.inference.mcmc.nuts_tree import nuts_transitions
from ppl_mlp.inference.mcmc.transitions import Block, StepSizes
from ppl_mlp.inference.optim.starts import warm_starts

__all__ = ["fused", "momentum", "state", "target"]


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


def block_of_three(target, fused, seed):
    """Step sizes run from tiny to huge over the chains, and answer the acceptance rates."""
    state = target.state(warm_starts(fused, CHAINS, 100, seeded(), SILENT))
    planned = torch.tensor([1e-3, 0.02, 0.025, 0.03, 0.035, 5.0]).double()[:, None].expand(-1, 3)
    step_sizes = StepSizes(planned, torch.tensor([0.0, 0.5, 0.3]).double(), 0.9)
    scale = 0.5 + 0.5 * torch.rand(CHAINS, target.dim, generator=seeded(2))
    momenta = torch.randn(CHAINS, 3, target.dim, generator=seeded(seed))
    return state, Block(scale, step_sizes, momenta)


@pytest.mark.parametrize("seed", range(4))
def test_nuts_twin(target, fused, seed):
    uniforms = torch.rand(CHAINS, 3, 5, 3, generator=seeded(seed + 10)).double()
    arguments = (*block_of_three(target, fused, seed), uniforms, 1000.0)
    _, info = assert_twins_agree(nuts_transitions, target, fused, *arguments)
    assert (info.n_steps[0] == 31).all(), "tiny steps run out of depth"
    assert info.reached_max_treedepth[0].all()
    assert info.diverging[-1].all(), "huge steps diverge"


def test_hmc_twin(target, fused):
    uniforms = torch.rand(CHAINS, 3, generator=seeded(10)).double()
    state, *rest = block_of_three(target, fused, 0)
    found, info = assert_twins_agree(hmc_transitions, target, fused, state, *rest, uniforms, 8, 1e3)
    assert info.diverging[-1].all() and (found.position[-1] == state.position[-1]).all()
    assert (found.position[0].diff(dim=0) != 0).all(), "tiny steps are all accepted"


def test_dual_averaging_in_blocks_is_pyros():
    acceptance, first = torch.rand(1, 30, generator=seeded()).double(), 0.3
    ours = DualAveraging(torch.tensor([first], dtype=torch.float64), 0.8)
    assert float(ours.settled) == pytest.approx(first)
    pyros, expected = dual_averaging.DualAveraging(prox_center=np.log(10 * first)), first
    for block in acceptance.split([1, 12, 17], dim=1):
        planned, gains, goal = ours.plan(block.shape[1])
        surpluses = (block - goal).cumsum(1) - (block - goal)
        for found, rate in zip((planned * (gains * surpluses).exp())[0], block[0], strict=True):
            assert float(found) == pytest.approx(expected)
            pyros.step(0.8 - float(rate))
            expected = np.exp(pyros.get_state()[0])
        ours.update(block)
        assert float(ours.settled) == pytest.approx(np.exp(pyros.get_state()[1]))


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
