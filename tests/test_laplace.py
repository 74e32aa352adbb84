"""Curvature, the evidence, and linearised prediction."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.optimize
import scipy.stats
import torch
from cases import exact_linear_posterior, linear, quiet_fit, seeded, sine, target_of
from sklearn.datasets import load_iris

from ppl_mlp import MLP, Laplace, likelihoods, priors
from ppl_mlp.inference import curvature, fisher
from ppl_mlp.inference.curvature import Curvature
from ppl_mlp.target import Program


@pytest.mark.parametrize("classes", [2, 3])
def test_the_curvature_of_a_linear_model_is_its_hessian(classes):
    X, _ = linear()
    target = target_of(MLP(()), X, np.arange(60) % classes)
    position = torch.randn(target.dim, generator=seeded()).double()
    hessian = torch.autograd.functional.hessian(
        lambda at: sum(t.sum() for t in target.program.densities(at, target.x.double(), target.y)),
        position,
    )
    (root,), weights = Curvature(target, position).roots, target.program.linear
    torch.testing.assert_close(root @ root.T, -hessian[weights][:, weights])


def test_a_networks_jacobian_matches_autograd():
    X, _ = linear(rows=5)
    target = target_of(MLP((4, 3), likelihood="heteroscedastic", skip=True), X, X[:, :2])
    program, position = target.program, torch.randn(target.dim, generator=seeded())
    expected = torch.autograd.functional.jacobian(
        lambda at: program.outputs(at[None], target.x)[0, :, :4], position
    )
    torch.testing.assert_close(program.jacobian(position, target.x), expected[..., program.linear])


@pytest.mark.parametrize(
    "family",
    [
        lambda a: dist.StudentT(3 + a.exp(), a, a.exp()),
        lambda a: dist.Laplace(a, a.exp()),
        lambda a: dist.Normal(a, a.exp()),
        lambda a: dist.Poisson(a.exp()),
    ],
    ids=["student-t", "laplace", "normal", "poisson"],
)
def test_fisher_information_is_the_variance_of_the_score(family):
    def model(x, y=None):
        pyro.sample("y", family(pyro.sample("a", dist.Normal(0.0, 1.0)) + x[:, 0]), obs=y)

    x = torch.zeros(2000, 1)
    program = Program(model, x[:5])
    outputs = program.outputs(torch.tensor([[0.4]]), x)[0].double()
    columns = outputs.shape[1]
    simulated = fisher._sampled(program, outputs, columns)
    error = simulated.std(0) / len(x) ** 0.5
    exact = fisher.information(program, outputs[:1], columns)[0]
    assert ((simulated.mean(0) - exact).abs() <= 4 * error + 1e-9).all()


def test_scales_and_noise_maximise_the_exact_evidence():
    X, y = linear(rows=25, inputs=8)
    model = MLP((), prior=priors.Hierarchical(ard=False), likelihood="gaussian", bias=False)
    draws = quiet_fit(model, X, y, "laplace", standardize=False).draws

    def loss(logs):
        evidence = exact_linear_posterior(X, y, np.exp(logs[0]) / 8**0.5, np.exp(logs[1]))[2]
        return -evidence - scipy.stats.norm([0, -1.5], [1, 1.5]).logpdf(logs).sum()

    found = [draws["output_weight_scale"][0, 0], draws["noise"][0, 0, 0]]
    np.testing.assert_allclose(found, np.exp(scipy.optimize.minimize(loss, [0, 0]).x), rtol=0.01)


def test_the_centre_is_a_mode_under_the_final_scales():
    x, y = sine(60)
    mode = quiet_fit(MLP((8,)), x, y, "laplace")._record.approximation.mean
    target = target_of(MLP((8,)), x, y)
    gradient = target.precise_value_and_grad(mode)[1][target.program.linear]
    assert gradient @ Curvature(target, mode).solve(gradient) < 0.01


@pytest.mark.parametrize("prior", ["normal", "hierarchical"])
def test_it_survives_few_rows_dead_units_and_redundant_columns(prior):
    x, y = sine(12)
    X = np.column_stack([x, x, np.ones(12)])
    model = MLP((30, 10), activation="relu", prior=prior)
    spread = quiet_fit(model, X, y, Laplace(learning_rate=0.3)).predict(X).epistemic_std
    assert (np.isfinite(spread) & (spread > 0)).all()


def test_linearised_prediction_keeps_the_accuracy_of_map():
    X, y = load_iris(return_X_y=True)
    found = [
        quiet_fit(MLP(), X[::2], y[::2], m).predict(X[1::2]).labels for m in ("map", "laplace")
    ]
    by_map, by_laplace = (np.mean(labels == y[1::2]) for labels in found)
    assert by_map > 0.9
    assert abs(by_laplace - by_map) <= 0.03


def test_a_large_network_keeps_diagonal_blocks(monkeypatch):
    target = target_of(MLP((8,)), *sine(30))
    position = target.initial(1, seeded())[0]
    (full,) = Curvature(target, position).roots
    monkeypatch.setattr(curvature, "LARGEST_FULL", 10)
    monkeypatch.setattr(curvature, "_BLOCK", 10)
    second = Curvature(target, position).roots[1]
    torch.testing.assert_close(second @ second.T, (full @ full.T)[10:20, 10:20])
    posterior = quiet_fit(MLP((8,), likelihood=likelihoods.Gaussian()), *sine(30), "laplace")
    assert "3 independent blocks" in str(posterior.diagnose())
