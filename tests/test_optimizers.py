"""MAP's optimisers against scikit-learn, closed forms and a dense eigensolver."""

import numpy as np
import pytest
import torch
from cases import exact_linear_posterior, linear, quiet_fit, seeded, sine, target_of, with_ones
from sklearn.linear_model import Lasso, LinearRegression, LogisticRegression, Ridge

from ppl_mlp import MAP, MLP, Ensemble, Laplace, priors
from ppl_mlp.inference.curvature.spectrum import largest_eigenvalue
from ppl_mlp.likelihoods import Gaussian

X, Y = linear(rows=80, inputs=5)
OPTIMIZERS = {
    "auto": 1e-5,
    "adam": 1e-3,
    "sgd": 0.03,
    "gradient_descent": 1e-3,
    "cg": 1e-3,
    "lbfgs": 1e-3,
    "newton": 1e-5,
}


def penalised(prior, likelihood=Gaussian(1.0)):  # noqa: B008
    return MLP((), prior=prior, bias_prior="flat", likelihood=likelihood)


def assert_matches(model, X, y, method, reference, tolerance):
    draws = quiet_fit(model, X, y, method, standardize=False).draws
    reference.fit(X, y)
    np.testing.assert_allclose(
        draws["output_weight"].ravel(), reference.coef_.ravel(), atol=tolerance
    )
    np.testing.assert_allclose(draws["output_bias"].ravel(), reference.intercept_, atol=tolerance)
    return draws["output_weight"].ravel()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_ridge(optimizer):
    model = penalised(priors.Normal(0.5, fan_in=False))
    method = MAP(optimizer=optimizer, steps=3000)
    assert_matches(model, X, Y, method, Ridge(alpha=4), OPTIMIZERS[optimizer])


@pytest.mark.parametrize("optimizer", ["auto", "cg", "newton"])
def test_logistic_regression(optimizer):
    model = penalised(priors.Normal(0.5, fan_in=False), "bernoulli")
    reference = LogisticRegression(C=0.25, tol=1e-10)
    assert_matches(model, X, Y > 0, MAP(optimizer=optimizer), reference, 1e-3)


@pytest.mark.parametrize("optimizer", ["auto", "lbfgs", "gradient_descent"])
def test_lasso_has_the_same_exact_zeros(optimizer):
    model = penalised(priors.Laplace(1 / 40, fan_in=False))
    reference = Lasso(alpha=40 / len(X), tol=1e-12)
    weights = assert_matches(model, X, Y, MAP(optimizer=optimizer), reference, 2e-3)
    assert 0 < (weights == 0).sum() < len(weights)
    np.testing.assert_array_equal(weights == 0, reference.coef_ == 0)


def test_a_network_under_a_laplace_prior_is_sparse():
    x, y = sine(400)
    posterior = quiet_fit(MLP((40,), prior=priors.Laplace(1.0)), x, y, MAP(steps=500))
    assert (posterior.draws["output_weight"] == 0).mean() > 0.5
    assert np.std(posterior.predict(x).mean - np.sin(x[:, 0])) < 0.1


@pytest.mark.parametrize("optimizer", [name for name in OPTIMIZERS if name != "auto"])
def test_each_optimiser_trains_a_network(optimizer):
    x, y = sine(400)
    model = MLP((8,), prior=priors.Normal(2.0), likelihood=Gaussian(0.2))
    slower_decay = {"tau": 5000} if optimizer == "sgd" else {}
    posterior = quiet_fit(model, x, y, MAP(optimizer=optimizer, **slower_decay))
    assert np.std(posterior.predict(x).mean - np.sin(x[:, 0])) < 0.1
    assert posterior.history["objective"].iloc[-1] > posterior.history["objective"].iloc[0]


def test_lambda_max_matches_a_dense_eigensolver():
    target = target_of(MLP((4, 3), prior="normal"), X, Y)
    program, position = target.program, target.initial(1, seeded())[0].double()

    def loss(at):
        log_prior, by_row = program.densities(at, target.data.to(torch.float64))
        return -(log_prior + by_row.sum()) / len(X)

    dense = torch.autograd.functional.hessian(loss, position)[program.linear][:, program.linear]
    found = largest_eigenvalue(target, position, program.linear)
    assert found == pytest.approx(float(torch.linalg.eigvalsh(dense)[-1]), rel=1e-4)


def test_gradient_descent_diverges_above_two_over_lambda_max():
    model = MLP((), prior=priors.Normal(1.0, fan_in=False), likelihood=Gaussian(0.5))
    mean, precision, _ = exact_linear_posterior(with_ones(X), Y, 1.0, 0.5)
    limit = 2 / np.linalg.eigvalsh(precision / len(X))[-1]

    def descend(rate):
        method = MAP(optimizer="gradient_descent", learning_rate=rate, steps=1000)
        return quiet_fit(model, X, Y, method, standardize=False)

    stable = descend(0.98 * limit)
    np.testing.assert_allclose(stable.draws["output_weight"].ravel(), mean[:-1], atol=1e-3)
    health = stable.diagnose().health
    assert health.largest_eigenvalue == pytest.approx(2 / limit, rel=1e-3)
    assert health.condition_number == pytest.approx(np.linalg.cond(precision), rel=1e-3)
    with pytest.raises(RuntimeError, match="diverged"):
        descend(1.02 * limit)


def test_sgd_follows_its_schedule():
    model = MLP((), prior="flat", likelihood=Gaussian(1.0), bias=False)
    ones, target = np.ones((8, 1)), np.full(8, 5.0)

    def error_after(steps):
        method = MAP(optimizer="sgd", learning_rate=0.5, tau=2, batch_size=4, steps=steps)
        return 5 - quiet_fit(model, ones, target, method, standardize=False).draws["output_weight"]

    shrinkage = np.prod([1 - 0.5 * 2 / (t + 2) for t in range(1, 6)])
    np.testing.assert_allclose(error_after(6) / error_after(1), shrinkage, rtol=1e-4)


def test_a_linear_start_is_the_least_squares_fit():
    method = MAP(optimizer="adam", steps=1, learning_rate=1e-9)
    posterior = quiet_fit(
        MLP((6, 4), prior="normal", likelihood=Gaussian(1), init="linear"), X, Y, method
    )
    expected = LinearRegression().fit(X, Y).predict(X)
    np.testing.assert_allclose(posterior.predict(X).mean, expected, atol=1e-4)


@pytest.mark.parametrize("optimizer", ["auto", "lbfgs"])
def test_early_stopping_returns_the_best_validation_weights(optimizer):
    training, held = sine(25, noise=0.5), sine(300, noise=0.5, seed=1)
    model = MLP((60,), prior="flat", likelihood=Gaussian(0.5))
    method = MAP(optimizer=optimizer, steps=5000, early_stopping=True)
    stopped = quiet_fit(model, *training, method, validation=held)
    curve = stopped.history["validation"].dropna()
    assert 0 < curve.idxmax() < curve.index[-1] < 5000
    score = stopped.predict(held[0]).log_prob(held[1]).mean()
    assert score == pytest.approx(curve.max() - np.log(training[1].std()), abs=1e-4)
    assert score > quiet_fit(model, *training, "map").predict(held[0]).log_prob(held[1]).mean()


def test_stopped_members_differ_and_take_their_noise_from_validation_rows():
    posterior = quiet_fit(
        MLP((30,)), *sine(300, noise=0.3), Ensemble(members=2, early_stopping=True)
    )
    prediction = posterior.predict([[0.5]])
    assert prediction.aleatoric_std == pytest.approx(0.3, rel=0.25)
    assert prediction.epistemic_std > 0


def test_options_that_cannot_apply_are_refused():
    with pytest.raises(ValueError, match="'lbfgs' has no learning_rate"):
        MAP(optimizer="lbfgs", learning_rate=0.1)
    with pytest.raises(ValueError, match="early_stopping"):
        Laplace(early_stopping=True)
    with pytest.raises(ValueError, match="leave no weight at 0"):
        quiet_fit(MLP((), prior="laplace"), X, Y, MAP(optimizer="adam"))


@pytest.mark.parametrize("rows", [2000, 5000])
def test_the_evidence_finds_the_noise_of_a_long_table(rows):
    X, y = linear(rows)
    noise = (np.linalg.lstsq(with_ones(X), y)[1].item() / (rows - 4)) ** 0.5
    found = quiet_fit(MLP((), prior="normal", likelihood="gaussian"), X, y, MAP(steps=300))
    assert found.predict(X[:1]).aleatoric_std.item() == pytest.approx(noise, rel=0.01)
