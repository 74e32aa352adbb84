"""Bayes by backprop: its objective, and that it does not collapse unnoticed."""

import pytest
import torch
from cases import exact_linear_posterior, linear, quiet_fit, seeded, sine, target_of, with_ones
from sklearn.metrics import r2_score

from ppl_mlp import MLP, SVI, UnreliableFitWarning
from ppl_mlp.inference.svi import elbo_and_gradient
from ppl_mlp.likelihoods import Gaussian
from ppl_mlp.priors import Normal


@pytest.fixture(scope="module")
def point():
    target = target_of(MLP((4,)), *sine(40))
    parameters = torch.cat([target.initial(1, seeded())[0], torch.linspace(-3, 0, target.dim)])
    return target, parameters, torch.randn(3, target.dim, generator=seeded(1))


def test_the_mean_minibatch_elbo_is_the_full_one(point):
    batches = [elbo_and_gradient(*point, 2.0, rows) for rows in torch.arange(40).split(10)]
    means = tuple(torch.stack(column).mean(0) for column in zip(*batches, strict=True))
    torch.testing.assert_close(means, elbo_and_gradient(*point, 2.0), rtol=1e-4, atol=1e-3)


def test_the_gradient_matches_autograd(point):
    target, parameters, noise = point
    free = parameters.clone().requires_grad_()
    q = torch.distributions.Normal(free[: target.dim], free[target.dim :].exp().log1p())
    weights = q.loc + q.scale * noise
    joint = target.log_prior(weights) + 2 * target.log_likelihood(weights).sum(1)
    elbo = joint.mean() + q.entropy().sum()
    expected = (elbo.detach(), *torch.autograd.grad(elbo, free))
    torch.testing.assert_close(elbo_and_gradient(*point, 2.0), expected, rtol=1e-4, atol=1e-3)


def test_the_elbo_stays_below_the_evidence_by_the_known_gap():
    X, y = linear()
    model = MLP((), prior=Normal(1.0, fan_in=False), likelihood=Gaussian(0.5))
    _, precision, evidence = exact_linear_posterior(with_ones(X), y, 1.0, 0.5)
    precision = torch.tensor(precision)
    gap = 0.5 * (precision.diag().log().sum() - precision.logdet())
    last = quiet_fit(model, X, y, "svi", standardize=False)._record.approximation.history[-4000:]
    assert last.mean() < evidence
    assert last.mean().item() == pytest.approx(
        evidence - gap.item(), abs=4 * last.std().item() / 4000**0.5
    )


@pytest.mark.parametrize("model", [MLP(), MLP((50,))], ids=["default", "classic"])
def test_the_default_fits_a_sine(model):
    posterior = quiet_fit(model, *sine(100, noise=0.1, low=0, high=10), "svi")
    x, y = sine(200, noise=0, seed=1, low=0, high=10)
    assert r2_score(y, posterior.predict(x).mean) > 0.9


def test_a_collapsed_fit_warns_and_a_tempered_one_says_so():
    with pytest.warns(UnreliableFitWarning, match="collapsed"):
        posterior = quiet_fit(MLP((50,)), *sine(100, low=0, high=10), SVI(kl_weight=20))
    assert "KL weight is 20" in str(posterior.diagnose())
