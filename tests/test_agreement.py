"""The checks of the fast paths catch small faults, say so, and pass sound models."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import SILENT, linear, regression_function, seeded, sine, target_of
from torch import nn

from ppl_mlp import MLP, Network, likelihoods
from ppl_mlp.backends.compiled import rules
from ppl_mlp.backends.fused import prediction
from ppl_mlp.backends.selection import select_backend

pytestmark = pytest.mark.filterwarnings("error:.*(disagree|failed with|not recorded)")


def selected(target):
    return select_backend(target, required=False, progress=SILENT)


def with_effect(effect):
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        small = pyro.sample("small", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(w * x[:, 0] + effect(small, x), 1.0), obs=y)

    return model


@pytest.mark.parametrize("wrong", [1, 10])
def test_a_few_wrong_rows_are_caught_beside_a_huge_one(monkeypatch, wrong):
    X, y = linear(20_000)
    X[:, 1], y[7] = np.arange(len(X)) % (len(X) // wrong) == 77, 1e4
    model = with_effect(lambda small, x: 0.3 * (x[:, 1] > 1) + small * x[:, 2])
    assert selected(target_of(model, X, y, standardize=False)).path == "compiled"
    monkeypatch.setitem(rules.RULES, "gt", rules.RULES["ge"])
    with pytest.warns(UserWarning, match="disagrees with Pyro in the log likelihood of a row"):
        assert selected(target_of(model, X, y, standardize=False)).path == "pyro"


def test_a_small_site_with_a_wrong_gradient_is_caught(monkeypatch):
    X, y = linear()
    target = target_of(with_effect(lambda small, x: small.tanh()), X * 1e4, y, standardize=False)
    monkeypatch.setitem(rules.RULES, "tanh_backward", rules.RULES["mul"])
    with pytest.warns(UserWarning, match="disagrees with Pyro in the gradient of 'small'"):
        assert selected(target).path == "pyro"


def test_an_unexpected_exception_warns(monkeypatch):
    monkeypatch.setitem(rules.RULES, "mul", lambda *_: [][0])
    with pytest.warns(UserWarning, match="compiled kernel failed with IndexError"):
        assert selected(target_of(regression_function, *linear())).path == "pyro"


def test_a_replay_that_freezes_a_few_rows_is_caught():
    X, y = linear(20_000)
    X[:, 1] = np.arange(len(X)) % 2000 == 77

    def effect(small, x):
        with torch._C.DisableTorchFunction():  # This hides the way out of torch, as C code would.
            return small * x[:, 2] + 0.3 * torch.from_numpy(x.numpy()[:, 1].copy())

    target = target_of(with_effect(effect), X, y, standardize=False)
    target._gradient.calls_before_recording = 1
    with pytest.warns(UserWarning, match="recording disagrees"):
        target.value_and_grad(torch.zeros(1, 2))


def sound_problems():
    (X, y), rng = linear(3000), np.random.default_rng(0)
    extreme = {"standardize": False}
    tanh_layer = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    return {
        "relu": (MLP((64, 64), activation="relu", prior="horseshoe"), X, y, {}),
        "weights": (MLP((8,)), X, y, {"weights": 10 ** rng.uniform(-6, 6, len(y)) * (y > 0)}),
        "censored": (MLP((8,), likelihood="log_normal"), X, np.exp(y), {"censored": y > 1}),
        "counts": (MLP((8,), likelihood="poisson"), X, rng.poisson(1e6, len(y)), {}),
        "large": (MLP((8,), likelihood="gaussian"), 1e3 * X, 1e6 * y, extreme),
        "small": (MLP((8,), likelihood="gaussian"), 1e-6 * X, 1e-6 * y, extreme),
        "saturated": (MLP((), likelihood="heteroscedastic"), 1e3 * X, y, extreme),
        "saturated tape": (Network(tanh_layer), 1e5 * X, y, extreme),
        "far tail": (MLP((), likelihood="gaussian"), X, 1e5 * y, extreme | {"censored": y > 1}),
        "huge means": (MLP((), likelihood="negative_binomial"), 1e3 * X, np.ceil(y * y), extreme),
        "overflowing": (MLP((), likelihood="poisson"), 1e5 * X, np.ceil(y * y), extreme),
        "steps": (with_effect(lambda w, x: (1e3 * w * x[:, 1] + 0.5).floor() % 2), X, y, extreme),
    }


@pytest.mark.parametrize("name", sound_problems())
def test_a_sound_model_raises_no_alarm(name):
    model, X, y, options = sound_problems()[name]
    assert selected(target_of(model, X, y, **options)).path != "pyro"


def predictor_of(likelihood):
    x, y = sine(50)
    program = target_of(MLP((4,), likelihood=likelihood), x, y).program
    return prediction.FusedPredictor(program, program.initial(40, seeded())), program.example


@pytest.mark.parametrize("likelihood", ["gaussian", likelihoods.StudentT(df=4), "heteroscedastic"])
@pytest.mark.parametrize("line", range(6))
def test_each_fused_moment_and_quantile_is_checked(monkeypatch, likelihood, line):
    (predictor, x), summarise = predictor_of(likelihood), prediction.summarise
    assert predictor.agrees_with_pyro(x)

    def faulty(*arguments):
        summarise(*arguments)
        arguments[-1].reshape(6, -1)[line, 5] += 0.02

    monkeypatch.setattr(prediction, "summarise", faulty)
    with pytest.warns(UserWarning, match="moments or quantiles disagree"):
        assert not predictor.agrees_with_pyro(x)


def test_fused_quantiles_converge_on_mixtures_of_very_unequal_widths():
    X, y = linear(2000)
    program = target_of(MLP((), likelihood="heteroscedastic"), X, y).program
    positions = torch.randn(8, program.dim, generator=seeded())
    predictor, x = prediction.FusedPredictor(program, positions), torch.tensor(X).float()
    components, levels = (
        program.distribution(predictor.outputs(torch.arange(8), x)),
        (0.2, 0.4, 0.7),
    )
    for level, quantile in zip(levels, predictor.summaries(x, levels, False)[3:], strict=True):
        np.testing.assert_allclose(components.cdf(torch.tensor(quantile)).mean(0), level, atol=1e-3)


def test_wrong_fused_outputs_warn():
    predictor, x = predictor_of("gaussian")
    predictor._weights *= 1.01
    with pytest.warns(UserWarning, match="outputs disagree"):
        assert not predictor.agrees_with_pyro(x)
