"""`MLP` as settings, and as a model for Pyro's own algorithms."""

import dataclasses

import numpy as np
import pandas as pd
import pyro
import pytest
import scipy.stats
import torch
from cases import quiet_fit, seeded, sine, target_of
from pyro.infer import MCMC, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoDelta, init_to_sample

from ppl_mlp import MLP, NUTS, likelihoods, priors
from ppl_mlp._internal.handlers import isolated
from ppl_mlp.diagnostics.arviz_compat import r_hat_and_ess

X = np.random.default_rng(0).normal(size=(60, 2))
COUNT = np.arange(60)


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (X[:, 0], likelihoods.Gaussian()),
        (X, likelihoods.Gaussian()),
        (COUNT, likelihoods.Gaussian()),
        (COUNT % 6 + 3, likelihoods.Gaussian()),
        (COUNT % 3 * 1.0, likelihoods.Gaussian()),
        (COUNT % 2 * 1.0, likelihoods.Bernoulli()),
        (COUNT > 9, likelihoods.Bernoulli()),
        (COUNT % 3, likelihoods.Categorical(3)),
        (COUNT % 4 + 1, likelihoods.Categorical(4)),
        (np.array(list("abc") * 20), likelihoods.Categorical(3)),
        (pd.Series(COUNT % 3 * 10, dtype="category"), likelihoods.Categorical(3)),
    ],
)
def test_resolve_reads_the_task_from_the_target(y, expected):
    assert MLP((4,)).resolve(X, y).likelihood == expected


def test_resolve_keeps_what_the_user_set():
    model = MLP(
        (7, 3), activation="relu", prior="normal", likelihood=likelihoods.Gaussian(0.3), skip=True
    )
    resolved = model.resolve(X, COUNT % 2)
    assert resolved == dataclasses.replace(model, outputs=1, frequencies=0, channels=1)
    assert resolved.resolve(X, COUNT % 2) == resolved
    assert "auto" not in repr(MLP().resolve(X, COUNT % 3))


def test_settings_are_frozen_and_print_their_layers():
    model = MLP((7, 3), prior=priors.Normal(2.0))
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.bias = False
    assert "input -> 7 tanh -> 3 tanh -> output" in str(model)
    assert "Normal(scale=2.0" in str(model)


def test_an_unresolved_model_says_what_to_do():
    with pytest.raises(ValueError, match="resolve"):
        MLP()(torch.zeros(3, 2))


def test_the_density_is_the_documented_one():
    model = MLP(
        (3,), likelihood=likelihoods.Gaussian(pyro.distributions.HalfCauchy(2.0)), skip=True
    )
    x, y = torch.tensor(X), torch.tensor(X[:, 0])
    with isolated(0):
        trace = pyro.poutine.trace(model).get_trace(x, y)
    at = {n: s["value"].numpy() for n, s in trace.nodes.items() if s["type"] == "sample"}

    def weights(name, fan_in):
        return at[f"{name}_z"] * at[f"{name}_scale"] / fan_in**0.5

    scaled = X * at["input_scale"]
    hidden = np.tanh(scaled @ weights("hidden1_weight", 2).T + weights("hidden1_bias", 1))
    mean = hidden @ weights("output_weight", 3).T + scaled @ weights("output_from_input", 2).T
    expected = (
        scipy.stats.norm(mean + weights("output_bias", 1), at["noise"]).logpdf(X[:, :1]).sum()
        + scipy.stats.halfcauchy(scale=2).logpdf(at["noise"]).sum()
        + sum(scipy.stats.norm.logpdf(v).sum() for n, v in at.items() if n.endswith("_z"))
        + sum(scipy.stats.lognorm(1).logpdf(v).sum() for n, v in at.items() if n.endswith("_scale"))
    )
    assert trace.log_prob_sum().item() == pytest.approx(expected)


@pytest.mark.parametrize(("fan_in", "expected"), [(True, 2 / 50**0.5), (False, 2.0)])
def test_normal_prior_scales(fan_in, expected):
    model = MLP((400,), prior=priors.Normal(2.0, fan_in=fan_in), likelihood="gaussian")
    with isolated(0):
        nodes = pyro.poutine.trace(model).get_trace(torch.zeros(2, 50)).nodes
    assert nodes["hidden1_weight"]["value"].std() == pytest.approx(expected, rel=0.03)
    assert nodes["hidden1_bias"]["fn"].stddev.unique().tolist() == [2.0]


@pytest.mark.parametrize("prior", ["normal", "hierarchical"])
def test_weights_start_at_glorots_scale(prior):
    target = target_of(MLP((100, 60), prior=prior), X, X[:, 0])
    weights = target.program.network.weights(target.initial(1, seeded())[0])
    assert weights["hidden2_weight"].std() == pytest.approx((2 / 160) ** 0.5, rel=0.05)


@pytest.mark.parametrize(
    "y", [X[:, 0], X, COUNT % 2, COUNT % 3], ids=["one", "two", "binary", "classes"]
)
def test_pyros_vectorised_algorithms_see_the_same_model(y):
    model, x, y = MLP((4, 3), skip=True).resolve(X, y), torch.tensor(X).float(), torch.tensor(y)
    with isolated(0):
        guide = AutoDelta(model, init_to_sample)
        losses = [
            Trace_ELBO(3, max_plate_nesting=1, vectorize_particles=vectorize).loss(
                model, guide, x, y
            )
            for vectorize in (False, True)
        ]
        samples = Predictive(model, guide=guide, num_samples=5, parallel=True)(x)
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert samples["y"].shape == (5, *y.shape)


@pytest.mark.slow
def test_a_nonlinear_network_matches_pyros_nuts_in_function_space():
    x, y = sine(25, noise=0.3)
    model = MLP((3,), prior=priors.Normal(1.0), likelihood=likelihoods.Gaussian(0.5)).resolve(x, y)
    grid = np.linspace(-5, 5, 7)[:, None]
    posterior = quiet_fit(model, x, y, NUTS(draws=1000), standardize=False)
    ours = posterior.predict(grid).function_draws.T.reshape(7, 4, -1)

    with isolated(0):
        kernel = pyro.infer.NUTS(
            model, max_tree_depth=5, jit_compile=True, ignore_jit_warnings=True
        )
        mcmc = MCMC(kernel, 500, 150, disable_progbar=True)
        mcmc.run(torch.tensor(x).float(), torch.tensor(y).float())
    w = {name: value.numpy() for name, value in mcmc.get_samples().items()}
    hidden = np.tanh(grid @ w["hidden1_weight"].mT + w["hidden1_bias"][:, None])
    theirs = ((hidden @ w["output_weight"].mT)[..., 0] + w["output_bias"]).T[:, None]

    centre = ours.mean((1, 2), keepdims=True)
    for power in (1, 2):
        moments = [(draws - centre) ** power for draws in (ours, theirs)]
        error = np.sqrt(sum(m.var((1, 2)) / r_hat_and_ess(m)[1] for m in moments))
        np.testing.assert_array_less(
            abs(moments[0].mean((1, 2)) - moments[1].mean((1, 2))), 4 * error
        )
