"""Two textbook cases: a polynomial with a closed form, and a posterior small enough for a grid."""

import numpy as np
import pytest
import scipy.special
from cases import exact_linear_posterior, quiet_fit, with_ones

from ppl_mlp import HMC, MCLMC, MLP, NUTS, SGHMC, Ensemble
from ppl_mlp.diagnostics.arviz_compat import r_hat_and_ess
from ppl_mlp.likelihoods import Gaussian
from ppl_mlp.priors import Normal


def test_laplace_on_a_degree_15_polynomial_is_the_closed_form():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 40)
    y = np.sin(4 * x) + 0.1 * rng.normal(size=40)
    powers, new = (t[:, None] ** np.arange(1, 16) for t in (x, np.linspace(-1.2, 1.2, 9)))
    mean, precision, log_evidence = exact_linear_posterior(with_ones(powers), y, 10.0, 0.1)
    model = MLP((), prior=Normal(10, fan_in=False), likelihood=Gaussian(0.1))
    posterior = quiet_fit(model, powers, y, "laplace", standardize=False)
    prediction, design = posterior.predict(new), with_ones(new)
    variance = np.einsum("ri,ir->r", design, np.linalg.solve(precision, design.T))
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=1e-3)
    np.testing.assert_allclose(prediction.mean, design @ mean, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(prediction.epistemic_std**2, variance, rtol=1e-3)


# Logistic regression on a dozen rows: a skewed posterior, so every method has its own answer.
X = np.linspace(-2, 2.5, 12)
Y = np.array([0, 0, 0, 0, 1, 0, 1, 1, 1, 1, 1, 1])
AXIS = np.linspace(-8, 12, 1001)
GRID = np.stack(np.meshgrid(AXIS, AXIS, indexing="ij"))


def log_density(slope, bias):
    rows = (
        scipy.special.log_expit((2 * y - 1) * (slope * x + bias)) for x, y in zip(X, Y, strict=True)
    )
    return sum(rows) - (slope**2 + bias**2) / (2 * 3.0**2)


@pytest.fixture(scope="module")
def answers():
    """The mean and sd that each kind of method should find."""
    values = log_density(*GRID)
    weights = scipy.special.softmax(values)
    mean = (GRID * weights).sum((1, 2))
    sd = np.sqrt(((GRID - mean[:, None, None]) ** 2 * weights).sum((1, 2)))
    peak = np.unravel_index(values.argmax(), values.shape)
    mode = GRID[:, *peak]
    hessian = [
        [second[peak] for second in np.gradient(first, AXIS, AXIS)]
        for first in np.gradient(values, AXIS, AXIS)
    ]

    def negative_elbo(q):
        densities = [
            scipy.special.softmax(-0.5 * ((AXIS - m) / np.exp(s)) ** 2)
            for m, s in q.reshape(2, 2).T
        ]
        return -(densities[0] @ values @ densities[1] + q[2:].sum())

    best = scipy.optimize.minimize(negative_elbo, [*mode, 0, 0]).x
    return {
        "exact": (mean, sd),
        "mode": (mode, 0 * sd),
        "curvature": (mode, np.sqrt(np.diag(np.linalg.inv(-np.array(hessian))))),
        "mean-field": (best[:2], np.exp(best[2:])),
    }


@pytest.mark.parametrize(
    ("method", "answer", "allowance"),
    [
        ("map", "mode", 0.02),
        (Ensemble(members=2, randomized=False), "mode", 0.02),
        ("laplace", "curvature", 0.02),
        ("svi", "mean-field", 0.05),
        (HMC(steps=6, warmup=200), "exact", 0),
        (NUTS(warmup=200), "exact", 0),
        (MCLMC(steps=10, draws=500), "exact", 0.03),
        (SGHMC(steps=40, warmup=20, draws=200, batch_size=6), "exact", 0.05),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_every_method_against_a_grid(method, answer, allowance, answers):
    posterior = quiet_fit(MLP((), prior=Normal(3, fan_in=False)), X, Y, method, standardize=False)
    draws = np.stack(
        [posterior.draws["output_weight"][..., 0, 0], posterior.draws["output_bias"][..., 0]]
    )
    mean, sd = draws.mean((1, 2)), draws.std((1, 2))
    errors = np.zeros((2, 2))
    if posterior.diagnose().ess is not None:
        # An sd has its own ESS, which is far below the mean's where draws are antithetic.
        halves = ((draws - mean[:, None, None]) / sd[:, None, None]) ** 2 / 2
        errors = [each.std((1, 2)) / r_hat_and_ess(each)[1] ** 0.5 for each in (draws, halves)]
        errors[0] /= sd
    for found, right, error in zip((mean, sd), answers[answer], errors, strict=True):
        gap = abs(found - right) / answers["exact"][1]
        np.testing.assert_array_less(gap, allowance + 4 * error)
