"""Curvature, the evidence, and linearised prediction."""

from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.optimize
import scipy.stats
import torch
from cases import (
    QUICK,
    ROUGH,
    exact_linear_posterior,
    linear,
    quiet_fit,
    regression_function,
    seeded,
    sine,
    target_of,
)
from sklearn.datasets import load_iris

from ppl_mlp import MLP, Laplace, load, priors
from ppl_mlp.density import FunctionProgram, Target
from ppl_mlp.density.program import dense
from ppl_mlp.inference import defaults
from ppl_mlp.inference.curvature import fisher, gauss_newton
from ppl_mlp.inference.curvature.determinant import Determinant, determinant
from ppl_mlp.inference.curvature.gauss_newton import Curvature, negative_hessian
from ppl_mlp.inference.optim.evidence import ScaleUpdate
from ppl_mlp.rows import Rows


@pytest.mark.parametrize("classes", [2, 3])
def test_the_curvature_of_a_linear_model_is_its_hessian(classes):
    X, _ = linear()
    target = target_of(MLP(()), X, np.arange(60) % classes)
    position = torch.randn(target.dim, generator=seeded()).double()
    hessian = torch.autograd.functional.hessian(
        lambda at: sum(
            t.sum() for t in target.program.densities(at, target.data.to(torch.float64))
        ),
        position,
    )
    root, weights = Curvature(target, position).precision("full").root, target.program.linear
    torch.testing.assert_close(root @ root.T, -hessian[weights][:, weights])


@pytest.mark.parametrize("add", [gauss_newton._add_by_panel, gauss_newton._add_by_unit])
def test_either_way_of_summing_gives_the_gauss_newton_matrix(add):
    X, _ = linear(rows=7)
    target = target_of(MLP((4, 3), skip=True), X, np.arange(7) % 3)
    position = torch.randn(target.dim, generator=seeded()).double()
    factors = target.program.factors(position, target.x.double())
    jacobian, root = dense(factors), torch.randn(7, 3, 3, generator=seeded()).double()
    expected = torch.einsum("rai,rab,rbj->ij", jacobian, root @ root.mT, jacobian)
    found = torch.zeros_like(expected)
    add(found, factors, root @ root.mT)
    torch.testing.assert_close(found.tril(), expected.tril())


def test_a_networks_jacobian_matches_autograd():
    X, _ = linear(rows=5)
    target = target_of(MLP((4, 3), likelihood="heteroscedastic", skip=True), X, X[:, :2])
    program, position = target.program, torch.randn(target.dim, generator=seeded())
    expected = torch.autograd.functional.jacobian(
        lambda at: program.outputs(at[None], target.x)[0, :, :4], position
    )
    torch.testing.assert_close(
        dense(program.factors(position, target.x)), expected[..., program.linear]
    )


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
    program = FunctionProgram(model, x[:5])
    outputs = program.outputs(torch.tensor([[0.4]]), x)[0].double()
    columns = outputs.shape[1]
    simulated = fisher._sampled(program, outputs, columns, Rows(x))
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


def log_determinant_by_differences(target, position, own):
    """Its gradient in the likelihood's parameters, which leave the Jacobian as it is."""

    def at(shift):
        return Curvature(target, position + shift).precision("full").log_determinant()

    shifts = 1e-5 * torch.eye(target.dim).double()[own]
    return torch.tensor([(at(shift) - at(-shift)) / 2e-5 for shift in shifts]).double()


@pytest.mark.parametrize(
    ("likelihood", "rows", "units", "tolerance"),
    [
        ("heteroscedastic", 12, 20, 1e-5),
        ("categorical", 12, 20, 1e-5),
        ("ordinal", 12, 20, 1e-5),
        ("heteroscedastic", 60, 4, 1e-5),
        ("gaussian", 120, 20, 1e-5),
        ("heteroscedastic", 120, 20, 0.05),
    ],
    ids=["by row", "singular information", "cuts", "dense", "probed exactly", "probed"],
)
def test_each_way_to_the_determinant_matches_the_whole_matrix(likelihood, rows, units, tolerance):
    X, y = linear(rows)
    y = np.arange(rows) % 3 if likelihood in ("categorical", "ordinal") else y
    target = target_of(MLP((units,), prior=priors.Normal(0.7), likelihood=likelihood), X, y)
    program, position = target.program, target.initial(1, seeded())[0].double()
    found = determinant(target, position, torch.arange(rows), "full", seeded())
    root = Curvature(target, position).precision("full").root
    matrix = root @ root.T
    assert found.log == pytest.approx(float(matrix.logdet()))
    expected = 1 - program.prior_precision(position) * matrix.inverse().diag()
    torch.testing.assert_close(found.determined, expected)
    slopes = log_determinant_by_differences(
        target, position, program.network.likelihood_coordinates
    )
    torch.testing.assert_close(found.gradient, slopes, rtol=tolerance, atol=1e-5)


@pytest.mark.parametrize("prior", ["hierarchical", "horseshoe"])
def test_updates_of_the_scales_keep_the_weights_and_end_where_autograd_is_flat(prior):
    target = target_of(MLP((4,), prior=prior), *linear())
    network, position = target.program.network, target.initial(1, seeded())[0]
    weights = position[network.coordinates] * network.multipliers(position)
    determined = torch.rand(len(weights), generator=seeded())
    update = ScaleUpdate(target, network, None)
    for _ in range(12):
        position = update.of_prior(position, Determinant(0.0, determined, torch.zeros(1)))
    multipliers = network.multipliers(position.requires_grad_())
    torch.testing.assert_close(
        position[network.coordinates] * multipliers, weights, rtol=1e-4, atol=0
    )
    moved = position.index_copy(0, network.coordinates, weights / multipliers)
    surrogate = target.program.log_prior(moved) - determined @ multipliers.log()
    assert torch.autograd.grad(surrogate, position)[0][:-1].abs().max() < 0.05


def test_the_centre_is_a_mode_under_the_final_scales():
    x, y = sine(60)
    mode = quiet_fit(MLP((8,)), x, y, "laplace")._state.approximation.mean
    target = target_of(MLP((8,)), x, y)
    gradient = target.precise_value_and_grad(mode)[1][target.program.linear]
    assert gradient @ Curvature(target, mode).precision("full").solve(gradient) < 0.01


@pytest.mark.parametrize("prior", ["normal", "hierarchical"])
def test_it_survives_few_rows_dead_units_and_redundant_columns(prior):
    x, y = sine(12)
    X = np.column_stack([x, x, np.ones(12)])
    model = MLP((30, 10), activation="relu", prior=prior)
    spread = quiet_fit(model, X, y, Laplace(learning_rate=0.3)).predict(X).epistemic_std
    assert (np.isfinite(spread) & (spread > 0)).all()


@pytest.mark.slow
def test_linearised_prediction_keeps_the_accuracy_of_map():
    X, y = load_iris(return_X_y=True)
    found = [
        quiet_fit(MLP(), X[::2], y[::2], m).predict(X[1::2]).labels for m in ("map", "laplace")
    ]
    by_map, by_laplace = (np.mean(labels == y[1::2]) for labels in found)
    assert by_map > 0.9
    assert abs(by_laplace - by_map) <= 0.03


def naive_precision(target, position, structure):
    """From autograd's Jacobian of the logits, for a network of 3 inputs, 4 units and 3 classes."""
    program, x = target.program, target.x.double()
    jacobian = torch.autograd.functional.jacobian(
        lambda at: program.outputs(at[None], x)[0], position
    )
    p = program.outputs(position[None], x)[0].softmax(1)
    fishers = p.diag_embed() - p[:, :, None] * p[:, None]
    full = (jacobian.mT @ fishers @ jacobian).sum(0)
    if structure == "kronecker":
        weights = program.network.weights(position)
        hidden = (x @ weights["hidden1_weight"].T + weights["hidden1_bias"]).tanh()
        blocks = []
        for sources, bias in [(x, slice(12, 16)), (hidden, slice(28, 31))]:
            left = full[bias, bias].contiguous()
            blocks += [torch.kron(left, sources.T @ sources / len(x)), left]
        full = torch.block_diag(*blocks)
    full = full + torch.eye(len(full)) / 0.5**2
    return {"diagonal": full.diag().diag(), "last_layer": full[16:, 16:]}.get(
        structure, full
    ), jacobian


@pytest.mark.parametrize("structure", ["full", "kronecker", "diagonal", "last_layer"])
def test_each_curvature_matches_a_naive_one(structure):
    X, y, model = linear()[0], np.arange(60) % 3, MLP((4,), prior=priors.Normal(0.5, fan_in=False))
    posterior = quiet_fit(model, X, y, replace(QUICK["laplace"], curvature=structure))
    found, target = posterior._state.approximation, target_of(model, X, y)
    naive, jacobian = naive_precision(target, found.mean, structure)
    size, covariance = len(naive), naive.inverse()
    jacobian = jacobian[..., -size:]
    fit = target.program.densities(found.mean, target.data.to(torch.float64)).log_likelihood.sum()
    evidence = fit - 0.5 * ((found.mean[-size:] / 0.5).square().sum() + (naive * 0.5**2).logdet())
    assert posterior.log_evidence == pytest.approx(float(evidence), abs=1e-4)
    torch.testing.assert_close(found.precision.variances(), covariance.diag())
    torch.testing.assert_close(found.sample()[0, :, -size:].T.cov(correction=0), covariance)
    factors = target.program.factors(found.mean, target.x.double())
    torch.testing.assert_close(
        found.precision.covariance(factors), jacobian @ covariance @ jacobian.mT
    )
    offsets = torch.randn(2, size, generator=seeded()).double()
    torch.testing.assert_close(
        found.precision.shifts(factors, offsets), (jacobian @ offsets.T).permute(2, 0, 1)
    )


def test_few_draws_still_give_the_exact_variance():
    x, y = sine(30)
    few, many = (
        quiet_fit(MLP((8,)), x, y, replace(ROUGH["laplace"], draws=n)).predict(x)
        for n in (10, 2000)
    )
    np.testing.assert_allclose(few.epistemic_std, many.epistemic_std, rtol=1e-6)


def test_the_curvature_is_chosen_by_size_and_refused_if_it_cannot_fit(monkeypatch):
    with pytest.raises(ValueError, match=r'GB is free. Use curvature="kronecker"'):
        quiet_fit(
            MLP((1000, 1000), prior="normal"), *sine(30), Laplace(curvature="full"), gradient="pyro"
        )
    with pytest.raises(ValueError, match="layers of an MLP"):
        quiet_fit(regression_function, *linear(), Laplace(curvature="kronecker"))
    monkeypatch.setattr(defaults, "LARGEST_FULL", 10)
    assert "Kronecker" in str(quiet_fit(MLP((8,)), *sine(30), ROUGH["laplace"]).diagnose())


@pytest.mark.parametrize("likelihood", ["gaussian", "weibull"])
def test_under_censoring_the_covariance_is_that_of_the_weights_and_the_noise(likelihood, tmp_path):
    X, y = linear(200, inputs=1)
    y, model, method = (
        np.exp(y / 3),
        MLP((), prior="normal", likelihood=likelihood),
        Laplace(starts=1),
    )
    limit = np.quantile(y, 0.2)
    posterior = quiet_fit(model, X, np.minimum(y, limit), method, censored=1 * (y > limit))
    state = posterior._state
    hessian = negative_hessian(Target(state.program, state.data), state.approximation.mean)
    np.testing.assert_allclose(state.positions.std(0), hessian.inverse().diag().sqrt(), rtol=0.05)
    posterior.save(tmp_path / "fit")
    found = load(tmp_path / "fit").predict(X)
    np.testing.assert_array_equal(found.std, posterior.predict(X).std)
    assert posterior.coefficients()["sd"].notna().all()


def test_a_censored_fits_curvature_does_not_depend_on_how_its_rows_are_chunked(monkeypatch):
    X, y = linear(40, inputs=1)
    X, y = X[y.argsort()], np.exp(np.sort(y) / 3)  # The first chunk then has no censored row.
    model = MLP((), prior="normal", likelihood="weibull")
    target = target_of(model, X, y.clip(max=y[29]), censored=1 * (y > y[29]))
    (position,) = target.initial(1, seeded())
    whole = Curvature(target, position).precision("diagonal").values
    halves = [slice(20), slice(20, 40)]
    monkeypatch.setattr(f"{Curvature.__module__}.chunks", lambda *_, **__: halves)
    np.testing.assert_allclose(
        Curvature(target, position).precision("diagonal").values, whole, 1e-5
    )
