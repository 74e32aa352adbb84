"""The device path: on a stand-in everywhere, and on a real card where there is one."""

import weakref

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import (
    QUICK,
    exact_linear_posterior,
    linear,
    quiet_fit,
    regression_function,
    seeded,
    sine,
    target_of,
    with_ones,
)
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroParam, PyroSample
from second_device import DEVICE, Graph, second_device, stand_in_for_graphs

from ppl_mlp import (
    HMC,
    IVON,
    MAP,
    MCLMC,
    MLP,
    NUTS,
    SGHMC,
    SMC,
    SVI,
    SWAG,
    Dropout,
    Ensemble,
    Laplace,
    PyroSVI,
    Until,
    compare,
    load,
)
from ppl_mlp.backends.cuda import placement
from ppl_mlp.backends.cuda import target as cuda_target
from ppl_mlp.backends.cuda.target import _no_collection, waits_for_host
from ppl_mlp.density.autodiff import BatchedGradient
from ppl_mlp.inference.mcmc.isokinetic import isokinetic_steps
from ppl_mlp.inference.mcmc.leapfrog import leapfrog
from ppl_mlp.likelihoods import Gaussian
from ppl_mlp.priors import Normal

with_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

BRIEF = {"chains": 2, "warmup": 3, "draws": 3, "warm_start": 2}
FIXED = MLP((3,), prior="normal", likelihood=Gaussian(0.3))
LEARNED = MLP((3,), skip=True, init="linear")
STAND_IN = [
    (LEARNED, MCLMC(**BRIEF | {"warmup": 20}, steps=1)),
    (FIXED, HMC(**BRIEF, steps=2)),
    (FIXED, NUTS(**BRIEF, max_depth=2)),
    (FIXED, SGHMC(**BRIEF, steps=2, batch_size=10)),
    (FIXED, SMC(runs=2, particles=8, moves=1, steps=1, ess=0.5, temperature=20)),
    (LEARNED, SVI(steps=3, warm_start=2, draws=10, batch_size=10, local=True)),
    (LEARNED, Dropout(steps=2, warm_start=2, rate=0.1, draws=10, starts=1)),
    (LEARNED, MAP(steps=3, early_stopping=True, polish=False)),
    (FIXED, Laplace(steps=2, optimizer="newton", curvature="kronecker", draws=10)),
    (FIXED, Ensemble(steps=3, members=2, optimizer="lbfgs")),
    (FIXED, SWAG(steps=3, optimizer="adam", sgd_steps=6, sgd_rate=1e-3, rank=2, draws=10)),
    (MLP((3,), frequencies=2), IVON(steps=3, warm_start=2, draws=10, kl_weight=1)),
    (regression_function, MAP(steps=3, optimizer="gradient_descent")),
    (regression_function, PyroSVI(AutoNormal, steps=2, warm_start=0, draws=3)),
]


@pytest.fixture
def second_cpu(monkeypatch):
    monkeypatch.setattr(
        placement, "find_device", lambda name: DEVICE if name == "cpu:1" else placement.CPU
    )
    # Only the CPU's fits, which serve as the reference, would search for a mode to test rounding.
    monkeypatch.setattr("ppl_mlp.fitting.running.lost_precision", lambda target: None)
    monkeypatch.setattr(BatchedGradient, "_record", lambda self, *_: self._eager)


@pytest.fixture
def graphs(second_cpu, monkeypatch):
    """Capture at the first call, so that any number that changes later would be frozen."""
    stand_in_for_graphs(monkeypatch)
    monkeypatch.setattr(BatchedGradient, "is_static", True)
    monkeypatch.setattr(cuda_target, "_CALLS_BEFORE_CAPTURE", 0)
    monkeypatch.setattr(cuda_target, "waits_for_host", lambda run: False)


@pytest.fixture
def stand_in(second_cpu):
    with second_device() as kernels:
        yield kernels


@pytest.mark.parametrize(("model", "method"), STAND_IN, ids=[type(m).__name__ for _, m in STAND_IN])
def test_methods_keep_to_their_device_and_bring_their_results_back(graphs, model, method):
    x, y = sine(30)
    with second_device():
        there = quiet_fit(model, x, y, method, device="cpu:1").predict(x)
    here = quiet_fit(model, x, y, method, gradient="pyro").predict(x)
    np.testing.assert_allclose(there.mean, here.mean, atol=1e-3)
    assert Graph.replays or isinstance(method, PyroSVI)


def test_one_graph_serves_every_temperature(graphs, stand_in):
    plain = target_of(FIXED, *sine(30))
    start, target = plain.state(plain.initial(2, seeded())), placement.target_on(DEVICE, plain)
    arguments = (start, torch.ones_like(start.position), torch.full_like(start.position, 0.01), 2)
    for temperature in (50.0, 7.0, 1.0):
        with plain.tempered(temperature), target.tempered(temperature):
            with placement.working_on(DEVICE):
                found = leapfrog(target, *placement.moved(arguments, DEVICE))
            expected = leapfrog(plain, *arguments)
        torch.testing.assert_close(placement.moved(found, placement.CPU), expected)
    assert (len(target._graphs), Graph.replays) == (1, 3)


def test_a_device_keeps_what_was_found_out_about_the_model(second_cpu):
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, len(x) ** -0.5))
        with pyro.plate("rows", len(x)), pyro.poutine.scale(scale=3.0):
            pyro.sample("y", dist.Normal(w * x[:, 0], 1.0), obs=y)

    def flags(target):
        return {k: v for k, v in vars(target.program).items() if isinstance(v, bool | int | str)}

    plain, position = target_of(model, *sine(30)), torch.tensor([[0.4], [-1.0]])
    with second_device():
        target = placement.target_on(DEVICE, plain)
        with placement.working_on(DEVICE):
            there = position.to(DEVICE)
            found = target.log_prior(there).cpu(), target.log_likelihood(there).cpu()
            with pytest.raises(ValueError, match="minibatch would change it"):
                target.value_and_grad(there, rows=torch.arange(5))
    torch.testing.assert_close(found, (plain.log_prior(position), plain.log_likelihood(position)))
    assert flags(target) == flags(plain)


class WithOrdinaryParameters(PyroModule):
    def __init__(self):
        super().__init__()
        self.hidden = torch.nn.Linear(1, 2)
        self.output = PyroModule[torch.nn.Linear](2, 1)
        self.output.weight = PyroSample(dist.Normal(torch.zeros(1, 2), 2.0).to_event(2))
        self.frozen = torch.nn.Parameter(torch.tensor([1.0, 2.0]), requires_grad=False)
        self.register_buffer("shift", torch.tensor([0.5, -0.5]))
        self.noise = PyroParam(torch.tensor([0.5]), constraint=dist.constraints.positive)

    def forward(self, x, y=None):
        mean = self.output(self.frozen * (self.hidden(x) + self.shift).tanh()).squeeze(-1)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean, self.noise), obs=y)


def test_a_module_with_ordinary_parameters_is_copied_to_the_device(graphs):
    model, (x, y) = WithOrdinaryParameters(), sine(30)
    method = MAP(steps=3, optimizer="adam", starts=1, polish=False)
    with second_device():
        there = quiet_fit(model, x, y, method, device="cpu:1").predict(x)
    here = quiet_fit(model, x, y, method, gradient="pyro").predict(x)
    np.testing.assert_allclose(there.mean, here.mean, atol=1e-3)
    assert all(each.is_cpu for each in model.state_dict().values())


def test_sampling_on_to_a_goal_works_on_a_device(stand_in):
    method = MCLMC(**BRIEF, steps=1)
    posterior = quiet_fit(FIXED, *sine(30), method, device="cpu:1", until=Until(ess=1, seconds=20))
    assert posterior.draws["output_bias"].shape[1] >= 8


def test_no_step_waits_for_the_device(stand_in):
    target = placement.target_on(DEVICE, target_of(MLP((3,)), *sine(30)))
    with placement.working_on(DEVICE):
        state = target.state(target.initial(2, seeded()))
        ones, stand_in.waits = torch.ones_like(state.position), 0
        leapfrog(target, state, ones, 0.01 * ones, 3)
        isokinetic_steps(
            target, state, ones, ones, 0.01 * ones[:, 0].double(), ones[:, None], 3, 3, 9.0
        )
        assert stand_in.waits == 0
        state.log_density.sum().item()
        assert stand_in.waits == 1


@pytest.mark.parametrize(
    ("device", "message"), [("cuda:99", 'Use device="cpu"'), ("gpu", "expected")]
)
def test_a_device_that_is_not_there_is_refused(device, message):
    with pytest.raises(ValueError, match=message):
        quiet_fit(MLP(), *sine(30), "map", device=device)
    with pytest.raises(ValueError, match=message):
        compare(MLP(), *sine(30), device=device)


@with_card
@pytest.mark.parametrize("method", QUICK)
def test_a_fit_made_on_a_card_loads_on_the_cpu(method, tmp_path):
    x, y = sine(100)
    posterior = quiet_fit(MLP((8,)), x, y, QUICK[method], device="cuda")
    posterior.save(tmp_path / "fit")
    mean = load(tmp_path / "fit").predict(x).mean
    np.testing.assert_array_equal(mean, posterior.predict(x).mean)
    assert np.std(mean - np.sin(x[:, 0])) < 0.2


@with_card
def test_nuts_on_a_card_finds_the_exact_posterior():
    X, y = linear()
    model = MLP((), prior=Normal(2, fan_in=False), likelihood=Gaussian(0.5))
    posterior = quiet_fit(
        model, X, y, NUTS(chains=32, warmup=200, draws=100), standardize=False, device="cuda"
    )
    mean, precision, _ = exact_linear_posterior(with_ones(X), y, 2, 0.5)
    errors = posterior.draws["output_weight"].mean((0, 1))[0] - mean[:-1]
    assert (np.abs(errors) < 0.2 * np.sqrt(np.linalg.inv(precision).diagonal()[:-1])).all()


@with_card
def test_replayed_steps_equal_the_plain_ones():
    device, plain = placement.find_device("cuda"), target_of(MLP((8,)), *sine(100))
    target, start = placement.target_on(device, plain), plain.state(plain.initial(4, seeded()))
    for seed in range(8):
        momentum = torch.randn(start.position.shape, generator=seeded(seed))
        arguments = (start, momentum, torch.full_like(momentum, 1e-3), 5)
        with placement.working_on(device):
            found = leapfrog(target, *placement.moved(arguments, device))
        torch.testing.assert_close(found[0].position.cpu(), leapfrog(plain, *arguments)[0].position)
    assert all(target._graphs.values())
    assert target._graphs
    assert target.gradient_evaluations == 8 * 4 * 5


@pytest.mark.parametrize("way", ["default", "older", "newer"])
def test_a_users_precision_is_overridden_and_restored(way):
    matmul = torch.backends.cuda.matmul
    try:
        if way == "older":
            torch.set_float32_matmul_precision("high")
        elif way == "newer":
            matmul.fp32_precision = "tf32"
        before = matmul.fp32_precision
        with placement.working_on(DEVICE):
            assert matmul.fp32_precision == "ieee"
        assert matmul.fp32_precision == before
        assert way != "older" or torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
        matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


def test_a_target_is_freed_without_the_collector(stand_in, monkeypatch):
    targets, target_on = [], placement.target_on

    def noted(*arguments):
        targets.append(weakref.ref(target := target_on(*arguments)))
        return target

    monkeypatch.setattr(placement, "target_on", noted)
    with _no_collection():
        quiet_fit(FIXED, *sine(30), MCLMC(**BRIEF, steps=1), device="cpu:1")
        assert targets[0]() is None


@with_card
def test_a_wait_for_the_host_is_found_before_any_capture():
    x = torch.ones(3, device="cuda")
    assert waits_for_host(lambda: x[x > 0]) and not waits_for_host(lambda: x + 1)
