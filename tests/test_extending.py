"""Subclasses of a likelihood and of `MLP` work, or are refused with the cause."""

import numpy as np
import pyro.distributions as dist
import pytest
import scipy.optimize
import scipy.stats
import torch
from cases import QUICK, linear, quiet_fit, with_ones

from ppl_mlp import MAP, MLP, compare, likelihoods, priors
from ppl_mlp._internal.handlers import unvalidated
from ppl_mlp.likelihoods.observation import ObservationModel
from ppl_mlp.models.activations import ACTIVATIONS, Activation

X, Y = linear(rows=200)
WAITS = np.random.default_rng(0).gamma(3, np.exp(0.3 * X[:, 0]) / 3)
WIDE = priors.Normal(100.0, fan_in=False)


class Waiting(likelihoods.Likelihood):
    def parameters(self):
        return {"shape": priors.LogNormal(1.0, 1.0)}

    def distribution(self, heads, parameters):
        shape = parameters["shape"].squeeze(-1)
        return dist.Gamma(shape, shape / heads.squeeze(-1).exp())


class Probit(likelihoods.Likelihood):
    def distribution(self, heads, parameters):
        return dist.Bernoulli(torch.special.ndtr(heads.squeeze(-1)))


def test_a_new_likelihood_agrees_with_its_generalised_linear_model():
    design = with_ones(X)
    best = scipy.optimize.minimize(
        lambda w: (design @ w + WAITS / np.exp(design @ w)).sum(), np.zeros(4)
    )
    model = MLP((), prior=WIDE, likelihood=Waiting())
    posterior = quiet_fit(model, X, WAITS, QUICK["laplace"], standardize=False)
    weights, shape = posterior.draws["output_weight"][0, :, 0], posterior.draws["shape"].mean()
    np.testing.assert_allclose(weights.mean(0), best.x[:3], atol=1e-3)
    errors = np.diag(np.linalg.inv(shape * design.T @ design))[:3] ** 0.5
    np.testing.assert_allclose(weights.std(0), errors, rtol=1e-2)
    assert shape == pytest.approx(3, rel=0.2)
    prediction = posterior.predict(X[:4])
    below = scipy.stats.gamma.cdf(
        prediction.quantile(0.05), shape, scale=prediction.function_draws / shape
    )
    np.testing.assert_allclose(below.mean(0), 0.05, rtol=1e-4)


def test_a_likelihood_with_no_closed_form_information_sets_its_parameter_by_the_evidence():
    class Simulated(likelihoods.Gaussian):
        def divergence(self, p, q):
            raise NotImplementedError

    x, y = linear(rows=14, inputs=6)  # So few rows that the evidence raises the noise by a third.
    exact, simulated = (
        quiet_fit(MLP((), prior="normal", likelihood=each), x, y, QUICK["laplace"]).draws["noise"]
        for each in (likelihoods.Gaussian(), Simulated())
    )
    assert simulated.mean() == pytest.approx(exact.mean(), rel=0.1)


def test_a_new_likelihood_joins_a_comparison():
    methods = {name: QUICK[name] for name in ("svi", "mclmc", "dropout")}
    study = compare(MLP((3,), likelihood=Waiting()), X, WAITS, methods=methods, progress=False)
    assert (study.table["measure"] == "density").all()
    assert study.table["coverage"].between(0.75, 1).all()


def test_a_new_likelihood_takes_labels_if_its_distribution_does():
    labels = np.where(Y + np.random.default_rng(1).normal(size=200) > 0.5, "up", "down")
    posterior = quiet_fit(MLP((), likelihood=Probit()), X, labels, QUICK["mclmc"])
    assert np.mean(posterior.predict(X).labels == labels) > 0.8


def test_a_new_likelihoods_faults_are_named():
    class Unsqueezed(likelihoods.Likelihood):
        def distribution(self, heads, parameters):
            return dist.Normal(heads, 1.0)

    with pytest.raises(ValueError, match="outside the support of its Gamma"):
        quiet_fit(MLP((), likelihood=Waiting()), X, Y, "map")
    with pytest.raises(ValueError, match="squeeze the last dimension"):
        quiet_fit(MLP((), likelihood=Unsqueezed()), X, Y, "map")


def test_a_new_activation_takes_one_row_of_a_table(monkeypatch):
    monkeypatch.setitem(ACTIVATIONS, "square", Activation(torch.square))
    model = MLP((2,), activation="square", prior=WIDE, likelihood=likelihoods.Gaussian(0.1))
    posterior = quiet_fit(model, X[:, 0], X[:, 0] ** 2, MAP(steps=100))
    assert posterior.predict([[2.0]]).mean == pytest.approx(4, abs=0.1)


@pytest.mark.parametrize("change", [torch.neg, lambda x: x.clamp(-20, 20)])
def test_an_mlp_that_overrides_its_model_is_refused(change):
    class Changed(MLP):
        def __call__(self, x, y=None):
            return super().__call__(change(x), y)

    with pytest.raises(ValueError, match=r"Changed overrides MLP\.__call__"):
        quiet_fit(Changed((3,)), X, Y, "map")
    model = Changed((), prior="normal", likelihood=likelihoods.Gaussian(0.5)).resolve(X, Y)
    wrapped = quiet_fit(lambda x, y=None: model(x, y), X, Y, QUICK["map"])
    assert np.corrcoef(wrapped.predict(X).mean, Y)[0, 1] > 0.95


def test_an_override_that_changes_nothing_is_fitted():
    class Watched(MLP):
        def __call__(self, x, y=None):
            return super().__call__(x, y)

    assert np.corrcoef(quiet_fit(Watched((3,)), X, Y, QUICK["svi"]).predict(X).mean, Y)[0, 1] > 0.95


@pytest.mark.parametrize("level", [1e-5, 0.05, 0.5, 0.999])
@pytest.mark.parametrize(
    ("make", "frozen"),
    [
        (lambda m: dist.Normal(m, 0.01), lambda m: scipy.stats.norm(m, 0.01)),
        (lambda m: dist.StudentT(0.9, m, 1.0), lambda m: scipy.stats.t(0.9, m)),
        (lambda m: dist.Exponential(1 / m), lambda m: scipy.stats.expon(scale=m)),
        (lambda m: dist.LogNormal(m.log(), 3.0), lambda m: scipy.stats.lognorm(3, scale=m)),
        (dist.Poisson, scipy.stats.poisson),
        (
            lambda m: dist.NegativeBinomial(0.5, logits=m.log()),
            lambda m: scipy.stats.nbinom(0.5, 1 / (1 + m)),
        ),
    ],
)
def test_quantiles_of_widely_split_mixtures(make, frozen, level):
    means = np.exp(np.random.default_rng(0).normal(size=(7, 40)) * np.linspace(0, 4, 40))
    with unvalidated():
        mixture = make(torch.tensor(means))
        found = ObservationModel().quantile(mixture, level).numpy()
    if mixture.support.is_discrete:
        assert (frozen(means).cdf(found).mean(0) >= level).all()
        assert (frozen(means).cdf(found - 1).mean(0) < level).all()
    else:
        np.testing.assert_allclose(frozen(means).cdf(found).mean(0), level, rtol=1e-4)
