"""Wide networks, dropout, and fits that go on as rows arrive."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from cases import QUICK, ROUGH, linear, quiet_fit, regression_function, sine
from sklearn.datasets import load_digits
from test_fused_kernel import assert_matches_pyro

from ppl_mlp import MAP, MLP, SGHMC, SVI, Dropout, Laplace
from ppl_mlp._internal import limits
from ppl_mlp.backends.fused.wide import WideTarget
from ppl_mlp.inference import results
from ppl_mlp.priors import Normal


@pytest.fixture
def all_wide(monkeypatch):
    monkeypatch.setattr(limits, "WIDE", 0)


@pytest.mark.parametrize("seed", range(24))
def test_the_wide_gradient_matches_pyro(seed, all_wide):
    assert type(assert_matches_pyro(seed)) is WideTarget


@pytest.mark.parametrize(
    "method",
    [
        Laplace(epochs=30, curvature="last_layer", draws=20),
        SVI(epochs=10, kl_weight=0.1, warm_start=200),
        Dropout(epochs=10, rate=0.2, warm_start=200),
        SGHMC(chains=1, warmup=3, draws=8, steps=20, warm_start=200),
    ],
    ids=lambda method: type(method).__name__,
)
def test_a_wide_network_learns_digits(method):
    X, y = load_digits(return_X_y=True)
    model = MLP((200, 200), activation="relu", prior=Normal(3))
    posterior = quiet_fit(model, X[::2] / 8, y[::2], method, standardize=False)
    assert limits.is_wide(posterior._state.program.dim)
    assert np.mean(posterior.predict(X[1::2] / 8).labels == y[1::2]) > 0.9


@pytest.mark.parametrize("method", ["svi", "laplace", "dropout"])
def test_streamed_draws_are_those_that_the_posterior_lists(method, monkeypatch):
    monkeypatch.setattr(results, "_MOST_HELD", 0)
    monkeypatch.setattr("ppl_mlp.prediction.state.CHUNK", 25)
    X, y = linear()
    posterior = quiet_fit(MLP((3,)), X, y, ROUGH[method])
    state, prediction = posterior._state, posterior.predict(X)
    assert prediction.function_draws.shape == (200, 60)
    assert "positions" not in vars(state)
    x = state.data.x.double()
    torch.testing.assert_close(
        state.components(state.data, linearize=False).mean,
        state.program.outputs(state.positions, x)[..., 0],
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in Linux's units")
@pytest.mark.slow
def test_a_million_weights_predict_in_bounded_memory():
    code = """
import resource, numpy as np, ppl_mlp
x, method = np.linspace(-3, 3, 20), ppl_mlp.SVI(steps=2, warm_start=0, kl_weight=1, draws=300)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
posterior = ppl_mlp.fit(ppl_mlp.MLP((1000, 1000), prior="normal"), x, np.sin(x), method=method)
assert (posterior.predict(x).epistemic_std > 0).all()
grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
assert grown < 900_000, grown  # KiB. The draws alone would take 1.2 GB.
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_dropout_drops_whole_units_and_keeps_the_mean():
    method = Dropout(rate=0.25, input_rate=0.5, steps=20, draws=4000)
    posterior = quiet_fit(MLP((5, 4), skip="all", prior="normal"), *linear(), method)
    gone = {name: values[0] == 0 for name, values in posterior.draws.items()}
    assert (gone["hidden2_weight"] == gone["output_from_hidden1"]).all()
    assert gone["hidden2_weight"].mean() == pytest.approx(0.25, abs=0.02)
    assert gone["hidden1_weight"].mean() == pytest.approx(0.5, abs=0.02)
    assert not gone["hidden1_bias"].any()
    found = posterior._state.approximation
    torch.testing.assert_close(found.sample()[0].mean(0), found.mean, rtol=0.07, atol=0)


@pytest.mark.parametrize("model", [MLP(()), regression_function])
def test_dropout_needs_hidden_layers(model):
    with pytest.raises(ValueError, match="hidden layers of an MLP"):
        quiet_fit(model, *linear(), "dropout")


@pytest.mark.parametrize("method", QUICK)
def test_a_fit_goes_on_in_its_own_units(method):
    x, y = sine(400)
    rising = np.abs(x[:, 0]) < 1.5  # Here no brief run can stop in a poor mode.
    x, y = x[rising], y[rising]
    first = quiet_fit(MLP((8,), prior="normal"), x[:40], y[:40], QUICK[method])
    second = quiet_fit(MLP((8,), prior="normal"), x, y, QUICK[method], start=first)
    assert second._state.encoding.inputs is first._state.encoding.inputs
    assert second._state.encoding.targets is first._state.encoding.targets
    assert np.std(second.predict(x).mean - np.sin(x[:, 0])) < 0.15


def test_going_on_begins_where_the_fit_ended():
    data = sine(60)
    first = quiet_fit(MLP((8,)), *data, QUICK["svi"])
    second = quiet_fit(first.model, *data, SVI(steps=1, learning_rate=1e-9), start=first)
    for name in ("mean", "sd"):
        torch.testing.assert_close(
            *(getattr(p._state.approximation, name) for p in (first, second))
        )
    with pytest.raises(ValueError, match="another model"):
        quiet_fit(MLP((9,)), *data, MAP(), start=first)


def test_thompson_sampling_picks_a_row_as_often_as_it_is_best():
    X, y = linear(rows=8, noise=100)
    posterior = quiet_fit(MLP((), prior="normal"), X, y, QUICK["svi"])
    # These rows have equal means, so that each may be the best.
    slopes = np.diff(posterior.predict(np.vstack([np.zeros(3), np.eye(3)])).mean).cumsum()
    rows = np.cross(slopes / np.linalg.norm(slopes), np.eye(3))
    chances = np.bincount(posterior.predict(rows).function_draws.argmax(1), minlength=3) / 200
    picks = np.bincount([posterior.thompson(rows, seed=seed) for seed in range(300)], minlength=3)
    assert chances.max() < 0.95
    np.testing.assert_allclose(picks / 300, chances, atol=4 * 0.5 / 300**0.5)
