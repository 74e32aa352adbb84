"""Bayes by backprop: its objective, and that it does not collapse unnoticed."""

from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import (
    SILENT,
    exact_linear_posterior,
    linear,
    quiet_fit,
    regression_function,
    seeded,
    sine,
    target_of,
    with_ones,
)
from sklearn.metrics import r2_score

from ppl_mlp import IVON, MLP, SVI, UnreliableFitWarning, fit
from ppl_mlp.backends.selection import select_backend
from ppl_mlp.inference.noise import draw_seeds
from ppl_mlp.inference.optim.batches import ALL_ROWS
from ppl_mlp.inference.variational.elbo import elbo_and_gradient, local_elbo_and_gradient, residual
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
    joint = 2 * target.log_prior(weights) + target.log_likelihood(weights).sum(1)
    elbo = joint.mean() + 2 * q.entropy().sum()
    expected = (elbo.detach(), *torch.autograd.grad(elbo, free))
    torch.testing.assert_close(elbo_and_gradient(*point, 2.0), expected, rtol=1e-4, atol=1e-3)


def test_the_elbo_stays_below_the_evidence_by_the_known_gap():
    X, y = linear()
    model = MLP((), prior=Normal(1.0, fan_in=False), likelihood=Gaussian(0.5))
    _, precision, evidence = exact_linear_posterior(with_ones(X), y, 1.0, 0.5)
    precision = torch.tensor(precision)
    gap = 0.5 * (precision.diag().log().sum() - precision.logdet())
    last = quiet_fit(model, X, y, "svi", standardize=False)._state.approximation.history[-4000:]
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


def test_local_sums_estimate_the_same_gradient_with_less_noise():
    plain, generator = target_of(MLP((4,), skip=True, prior="normal"), *sine(40)), seeded()
    target = select_backend(plain, required=True, progress=SILENT)
    parameters = torch.cat([target.initial(1, seeded())[0], torch.full((target.dim,), -1.5)])
    noises = torch.randn(400, 1, target.dim, generator=generator)
    shared = torch.stack([elbo_and_gradient(target, parameters, eps, 0.5)[1] for eps in noises])
    local = torch.stack(
        [
            local_elbo_and_gradient(
                target.program.network, generator, target, parameters, eps, 0.5
            )[1]
            for eps in noises
        ]
    )
    error = ((shared.var(0) + local.var(0)) / len(noises)).sqrt()
    assert ((shared.mean(0) - local.mean(0)).abs() < 4 * error).all()
    assert local.var(0).median() < 0.3 * shared.var(0).median()
    with pytest.raises(ValueError, match="layers of an MLP"):
        quiet_fit(regression_function, *linear(), SVI(local=True))


def test_the_kl_schedules_are_the_papers():
    geometric = SVI(kl_schedule="geometric")._kl_shares(8, 4)
    assert geometric.tolist() == pytest.approx([4 * 2 ** (4 - i) / 15 for i in (1, 2, 3, 4)] * 2)
    assert SVI(kl_warmup=0.5)._kl_shares(8, 4).tolist() == [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]


def test_validation_is_recorded_each_epoch_and_can_stop_the_fit():
    data, options = sine(400), {"validation": sine(50, seed=1)}
    watched = quiet_fit(MLP((4,)), *data, SVI(epochs=3, batch_size=2), **options)
    assert watched.history["validation"].dropna().index.tolist() == [0, 200, 400, 600]
    x, y = options["validation"]
    stopped = quiet_fit(
        MLP((4,)), *data, SVI(early_stopping=True, patience=2, warm_start=0), validation=(x, -y)
    )
    checks = stopped.history["validation"].dropna()
    assert checks.argmax() == len(checks) - 3
    assert stopped.predict(x).log_prob(-y).mean() == pytest.approx(
        checks.max() - np.log(data[1].std()), abs=0.05
    )


def test_pruning_removes_the_weights_of_least_signal():
    X = np.random.default_rng(0).normal(size=(200, 9))
    y = 2 * X[:, 0] - X[:, 1] + np.random.default_rng(1).normal(0, 0.1, 200)
    whole = quiet_fit(MLP((), prior="normal"), X, y, SVI(steps=3000))
    weights = whole.draws["output_weight"][0]
    np.testing.assert_allclose(
        whole.signal_to_noise()["output_weight"],
        abs(weights.mean(0)) / weights.std(0),
        rtol=1e-3,
        atol=1e-3,
    )
    pruned = whole.pruned(0.8)
    assert pruned.draws["output_weight"].any((0, 1, 2)).tolist() == [True] * 2 + [False] * 7
    np.testing.assert_allclose(pruned.predict(X).mean, whole.predict(X).mean, atol=0.1)
    with pytest.raises(ValueError, match='method="svi"'):
        quiet_fit(MLP(()), X, y, "map").pruned(0.5)


def test_the_residual_is_the_closed_form_slope_of_a_conjugate_elbo():
    X, y = linear(30)
    model = MLP((), prior=Normal(0.7, fan_in=False), likelihood=Gaussian(noise=0.5))
    target = target_of(model, X, y, standardize=False)
    mean, precision, _ = exact_linear_posterior(with_ones(X), y, 0.7, 0.5)
    sd = 0.5 * np.diag(precision) ** -0.5
    expected = np.mean((sd * (precision @ sd)) ** 2) + (1 - 0.5**2) ** 2
    at = torch.tensor(mean + sd).float(), torch.tensor(sd).float()
    found, error = residual(target, *at, 1.0, ALL_ROWS, draw_seeds(seeded(), 32, 16))
    assert abs(found - expected) < 4 * error < 0.3 * expected


def _groups(group, y):
    mean = pyro.sample("mean", dist.Normal(0.0, 50.0))
    spread = pyro.sample("spread", dist.HalfNormal(5.0))
    with pyro.plate("groups", 30):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean + spread * z[group], 1.0), obs=y)


@pytest.mark.parametrize("method", [SVI(steps=400), IVON(steps=50)], ids=["svi", "ivon"])
def test_a_run_that_has_not_converged_says_so_and_its_remedy_works(method):
    rng, group = np.random.default_rng(0), np.arange(300) % 30
    y = 20 + 0.85 * rng.normal(size=30)[group] + rng.normal(size=300)
    data = {"group": torch.tensor(group), "y": torch.tensor(y).float()}

    def faults(method):
        records = fit(_groups, data=data, method=method, progress=False).diagnose().records
        return [each for each in records if each.code == "not_converged"]

    (finding,) = faults(method)
    assert (finding.severity, finding.scope) == ("rough", "method")
    assert not faults(replace(method, steps=finding.figures["more"]))
    assert not faults(type(method)())
