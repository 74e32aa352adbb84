"""Every method against its own right answer on conjugate linear regression."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import (
    exact_linear_posterior,
    linear,
    mostly_slow,
    quiet_fit,
    seeded,
    target_of,
    with_ones,
)
from pyro.infer.autoguide import AutoDelta, AutoMultivariateNormal, AutoNormal

from ppl_mlp import (
    HMC,
    IVON,
    MAP,
    MCLMC,
    MLP,
    NUTS,
    SGHMC,
    SMC,
    SVI,
    SWAG,
    Ensemble,
    Laplace,
    PyroMCMC,
    PyroSVI,
    load,
)
from ppl_mlp._internal import limits
from ppl_mlp.diagnostics.arviz_compat import r_hat_and_ess
from ppl_mlp.inference.mcmc.sampler import Sampler
from ppl_mlp.inference.mcmc.sghmc_cycle import Damping, SGHMCState, cycle_sizes, sghmc_cycle
from ppl_mlp.inference.optim.batches import Batches
from ppl_mlp.likelihoods import Gaussian
from ppl_mlp.priors import Normal

PRIOR_SD, NOISE = 0.7, 0.5
X, Y = linear(rows=30)
MEAN, PRECISION, LOG_EVIDENCE = exact_linear_posterior(with_ones(X), Y, PRIOR_SD, NOISE)
EXACT_SD = np.sqrt(np.diag(np.linalg.inv(PRECISION)))

STANDARD_ERRORS = 4
SGD_RATE = 0.02


def stationary_sd_of_sgd(mean, noise):
    """A step on one row maps the error e to A e + b, so its covariance is E[A S A' + b b']."""
    design, prior = with_ones(X), np.eye(4) / (len(X) * PRIOR_SD**2)
    kept = np.eye(4) - SGD_RATE * (np.einsum("ri,rj->rij", design, design) / noise**2 + prior)
    kicks = SGD_RATE * (design * (Y - design @ mean)[:, None] / noise**2 - prior @ mean)
    step = np.mean([np.kron(a, a) for a in kept], axis=0)
    covariance = np.linalg.solve(np.eye(16) - step, (kicks.T @ kicks).ravel() / len(X))
    return np.diag(covariance.reshape(4, 4)) ** 0.5


def right_answer(kind, noise):
    """The mean and the sd that a method of this `kind` should find."""
    mean, precision, _ = exact_linear_posterior(with_ones(X), Y, PRIOR_SD, noise)
    return mean, {
        "mode": 0 * mean,
        "exact": np.diag(np.linalg.inv(precision)) ** 0.5,
        "mean-field": np.diag(precision) ** -0.5,
        "sgd": stationary_sd_of_sgd(mean, noise),
    }[kind]


class Case(NamedTuple):
    method: object
    answer: str
    allowance: float
    """For optimisation noise or a sampler's bias, in posterior sds, beside Monte Carlo error."""
    monte_carlo: bool = False


CASES = {
    "map": Case(MAP(steps=1000), "mode", 1e-3),
    "laplace": Case(Laplace(steps=1000), "exact", 1e-3),
    "svi": Case(SVI(), "mean-field", 0.05),
    "svi-minibatch": Case(SVI(steps=10_000, batch_size=10, samples=2), "mean-field", 0.08),
    "svi-local": Case(SVI(steps=3000, learning_rate=0.02, local=True), "mean-field", 0.05),
    "hmc": Case(HMC(steps=8, warmup=200), "exact", 0, monte_carlo=True),
    "nuts": Case(NUTS(warmup=200), "exact", 0, monte_carlo=True),
    "mclmc": Case(MCLMC(steps=10, draws=500), "exact", 0.03, monte_carlo=True),
    "sghmc": Case(SGHMC(steps=40, warmup=20, draws=200, batch_size=15), "exact", 0.05, True),
    "smc": Case(SMC(particles=256), "exact", 0, monte_carlo=True),
    "swag": Case(
        SWAG(sgd_steps=10_000, sgd_rate=SGD_RATE, sgd_batch_size=1, rank=200), "sgd", 0.25
    ),
    "ivon": Case(IVON(steps=20_000), "mean-field", 0.05),
    "ensemble": Case(Ensemble(members=300), "exact", 0, monte_carlo=True),
    "plain-ensemble": Case(Ensemble(members=3, steps=1000, randomized=False), "mode", 1e-3),
    "pyro-delta": Case(PyroSVI(AutoDelta, steps=250, draws=2), "mode", 0.01),
    "pyro-normal": Case(PyroSVI(AutoNormal, steps=2000), "mean-field", 0.1, monte_carlo=True),
    "pyro-full": Case(PyroSVI(AutoMultivariateNormal, steps=2000), "exact", 0.1, monte_carlo=True),
    "pyro-nuts": Case(PyroMCMC(pyro.infer.NUTS, chains=2, warmup=100, draws=200), "exact", 0, True),
}


def network():
    return MLP((), prior=Normal(PRIOR_SD, fan_in=False), likelihood=Gaussian(noise=NOISE))


def function(x, y=None):
    weight = pyro.sample("output_weight", dist.Normal(0.0, PRIOR_SD).expand([3]).to_event(1))
    bias = pyro.sample("output_bias", dist.Normal(0.0, PRIOR_SD))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ weight + bias, NOISE), obs=y)


def check(posterior, case, noise=NOISE):
    sites = [posterior.draws[name] for name in ("output_weight", "output_bias")]
    draws = np.concatenate([s.reshape(*s.shape[:2], -1) for s in sites], axis=2).transpose(2, 0, 1)
    mean, sd = draws.mean((1, 2), dtype=float), draws.std((1, 2), dtype=float)
    mean_error = sd_error = 0
    if case.monte_carlo:
        mean_error = r_hat_and_ess(draws)[1] ** -0.5
        sd_error = (2 * r_hat_and_ess((draws - mean[:, None, None]) ** 2)[1]) ** -0.5
    answer = right_answer(case.answer, noise)
    for found, right, error in zip((mean, sd), answer, (mean_error, sd_error), strict=True):
        np.testing.assert_array_less(
            abs(found - right) / EXACT_SD, case.allowance + STANDARD_ERRORS * error
        )


@pytest.mark.parametrize(
    "name", mostly_slow(CASES, set(CASES) - {"pyro-full", "pyro-normal", "pyro-nuts"})
)
def test_mlp(name, tmp_path):
    posterior = quiet_fit(network(), X, Y, CASES[name].method, standardize=False)
    assert posterior.gradient_path == ("pyro" if name.startswith("pyro") else "fused")
    assert posterior.gradient_evaluations > 0
    check(posterior, CASES[name])
    with pytest.raises(AssertionError):  # The control: the check must fail on another target.
        check(posterior, CASES[name], 1.5 * NOISE)
    if name == "smc":
        posterior.save(tmp_path / "fit")
        loaded = load(tmp_path / "fit")
        assert 0 < loaded.log_evidence_se < 0.1
        assert loaded.log_evidence == pytest.approx(LOG_EVIDENCE, abs=4 * loaded.log_evidence_se)
        assert loaded.diagnose().verdict == "good"


@pytest.mark.parametrize("name", [name for name in CASES if "-" not in name] + ["pyro-delta"])
def test_users_function(name):
    method = CASES[name].method
    if isinstance(method, Sampler):  # A function's starts are sought among 96 draws of its prior.
        method = replace(method, warm_start=100)
    posterior = quiet_fit(function, X, Y, method, standardize=False)
    assert posterior.gradient_path == ("pyro" if name.startswith("pyro") else "compiled")
    check(posterior, CASES[name])


@pytest.mark.parametrize("model", [network(), function], ids=["mlp", "function"])
def test_laplace_gives_the_exact_evidence_and_predictions(model):
    posterior = quiet_fit(model, X, Y, Laplace(steps=500), standardize=False)
    assert posterior.log_evidence == pytest.approx(LOG_EVIDENCE, abs=1e-3)
    new = with_ones(3 * X[:5])
    prediction = posterior.predict(3 * X[:5])
    variance = np.einsum("ri,ij,rj->r", new, np.linalg.inv(PRECISION), new)
    np.testing.assert_allclose(prediction.mean, new @ MEAN, atol=1e-3)
    np.testing.assert_allclose(prediction.std**2, variance + NOISE**2, rtol=1e-3)


def test_sghmc_undoes_a_cycle_that_blows_up_and_cools_again():
    target = target_of(network(), X, Y, standardize=False)
    state = target.state(torch.tensor(MEAN).float().expand(20, -1).clone())
    stable = 2 / np.linalg.eigvalsh(PRECISION).max() ** 0.5
    options = {
        "sizes": cycle_sizes(200),
        "damping": Damping(0.3),
        "stream": Batches(len(X), None, seeded()),
    }
    momentum = torch.randn(state.position.shape, generator=seeded(1))
    for share, expected in [(0.5, True), (1.02, False)]:
        stride = torch.full_like(state.position, share * stable)
        after, (_, sound) = sghmc_cycle(
            target,
            SGHMCState(state, momentum),
            stride,
            0 * stride,
            generator=seeded(),
            reuse_noise=False,
            **options,
        )
        assert (sound.float().mean() > 0.5) == expected
        assert torch.equal(after.point.position[~sound], state.position[~sound])


@pytest.mark.parametrize(
    "method",
    [
        SGHMC(chains=2, warmup=20, draws=300, steps=20, friction=0.2, warm_start=0),
        SVI(steps=4000, learning_rate=0.03, warm_start=0, kl_weight=1, draws=2000),
    ],
    ids=["sghmc", "svi"],
)
@pytest.mark.slow
def test_the_noise_that_wide_networks_reuse_leaves_the_answer_right(method, monkeypatch):
    """Every step's noise overlaps every other's, and each row sums a long run of the weights."""
    monkeypatch.setattr(limits, "WIDE", 0)
    design, y = np.kron(np.eye(4), np.ones(1500)) / 1500**0.5, np.array([1.0, -1.0, 2.0, 0.0])
    model = MLP((), bias=False, prior=Normal(1.0, fan_in=False), likelihood=Gaussian(1.0))
    posterior = quiet_fit(model, design, y, method, standardize=False)
    assert limits.is_wide(posterior._state.program.dim)
    found = posterior.predict(design)
    sd = (1 + 1 / 1500 if isinstance(method, SVI) else 2) ** -0.5
    np.testing.assert_allclose(found.mean, y / 2, atol=0.15)
    np.testing.assert_allclose(found.epistemic_std, sd, rtol=0.15)
