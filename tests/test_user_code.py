"""Users' own Pyro functions and methods, and leaving their process as it was."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from cases import (
    FOR_FUNCTIONS,
    QUICK,
    linear,
    mostly_slow,
    quiet_fit,
    regression_function,
    seeded,
    sine,
    target_of,
)
from pyro.infer.autoguide import AutoLowRankMultivariateNormal

from ppl_mlp import MLP, Laplace, PyroMCMC, PyroSVI, compare
from ppl_mlp.density.autodiff import CALLS_BEFORE_RECORDING

X, Y = linear()
WITH_PYROS = FOR_FUNCTIONS | {
    "pyro-svi": PyroSVI(AutoLowRankMultivariateNormal, steps=50, warm_start=50, draws=50),
    "pyro-mcmc": PyroMCMC(
        lambda m: pyro.infer.NUTS(m, max_tree_depth=3), chains=1, warmup=40, draws=20
    ),
}


def glm(likelihood, outputs=()):
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([x.shape[1], *outputs]).to_event())
        pyro.sample("y", likelihood(x @ w), obs=y)

    return model


@pytest.mark.parametrize("method", WITH_PYROS)
def test_a_function_with_a_constrained_site(method):
    posterior = quiet_fit(regression_function, X, Y, WITH_PYROS[method], standardize=True)
    assert posterior.draws["noise"].mean() == pytest.approx(0.5, rel=0.35), "y is never rescaled"
    assert np.sqrt(np.mean((posterior.predict(X).mean - Y) ** 2)) < 0.6
    assert posterior.predict(X[:1]).interval()[0].shape == (1,)
    assert posterior.to_arviz().log_likelihood["y"].shape[2] == len(X)


@pytest.mark.parametrize(
    ("likelihood", "frozen"),
    [
        (lambda f: dist.StudentT(3.0, f, 1.0), lambda m: scipy.stats.t(3, m)),
        (lambda f: dist.StudentT(6.0, f, 2.0), lambda m: scipy.stats.t(6, m, 2)),
        (lambda f: dist.Laplace(f, 1.0), scipy.stats.laplace),
        (lambda f: dist.Poisson(f.exp()), scipy.stats.poisson),
        (
            lambda f: dist.NegativeBinomial(2.0, logits=f),
            lambda m: scipy.stats.nbinom(2, 2 / (2 + m)),
        ),
        (lambda f: dist.Gamma(2.0, 2 / f.exp()), lambda m: scipy.stats.gamma(2, scale=m / 2)),
    ],
    ids=["student-t", "even-student-t", "laplace", "poisson", "negative-binomial", "gamma"],
)
def test_other_families_have_the_right_quantiles(likelihood, frozen):
    prediction = quiet_fit(
        glm(likelihood), X, 1 + abs(Y).round(), QUICK["map"], standardize=True
    ).predict(X)
    for level in (0.05, 0.8):
        np.testing.assert_allclose(
            prediction.quantile(level), frozen(prediction.mean).ppf(level), atol=1e-4
        )


@pytest.mark.parametrize(
    ("model", "classes"),
    [
        (glm(lambda f: dist.Bernoulli(logits=f)), 2),
        (glm(lambda f: dist.Categorical(logits=f), [3]), 3),
    ],
)
def test_a_function_can_classify(model, classes):
    labels = np.array(list("abc"))[X[:, :classes].argmax(1)]
    posterior = quiet_fit(model, X, labels, QUICK["laplace"], standardize=True)
    assert np.mean(posterior.predict(X).labels == labels) > 0.85


@pytest.mark.parametrize("method", ["svi", "nuts"])
def test_a_centred_hierarchy_in_raw_units_is_found(method):
    def model(x, y=None):
        spread = pyro.sample("spread", dist.HalfNormal(1.0))
        w = pyro.sample("w", dist.Normal(0.0, spread).expand([3]).to_event(1))
        level = pyro.sample("level", dist.Normal(0.0, 1000.0))
        pyro.sample("y", dist.Normal(level + x @ w, 10.0), obs=y)

    draws = quiet_fit(model, X, 700 + Y, QUICK[method], standardize=True).draws
    assert draws["level"].mean() == pytest.approx(700 + Y.mean(), abs=1)
    assert draws["spread"].mean() > 0.1, "the start did not slide into the funnel's neck"


def test_a_function_that_vmap_cannot_run_is_looped_and_never_frozen():
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(x[:, 0] * (w if w.item() > 0 else 3 * w), 1.0), obs=y)

    target, position = target_of(model, X, Y), torch.tensor([[0.5], [-0.5]])
    expected = target.value_and_grad(-position)
    for _ in range(CALLS_BEFORE_RECORDING + 1):
        target.value_and_grad(position)
    torch.testing.assert_close(target.value_and_grad(-position), expected)
    posterior = quiet_fit(model, X, Y, Laplace(steps=20, starts=1, draws=20), standardize=True)
    assert posterior.predict(X).std.min() >= 1


def test_a_replayed_gradient_matches_the_eager_one():
    target = target_of(MLP((3,)), X, Y)
    first, second = target.initial(4, seeded()).chunk(2)
    options = {"rows": torch.arange(10, 20), "weight": 0.5}
    expected = target.value_and_grad(second, **options)
    target._gradient.calls_before_recording = 2
    for _ in range(3):
        target.value_and_grad(first, rows=torch.arange(10))
    assert target._gradient._eager not in target._gradient._replays.values()
    torch.testing.assert_close(target.value_and_grad(second, **options), expected)


def discrete(x, y=None):
    pyro.sample("y", dist.Normal(x[:, 0] * pyro.sample("switch", dist.Bernoulli(0.5)), 1), obs=y)


def per_row(x, y=None):
    pyro.sample("y", dist.Normal(pyro.sample("effect", dist.Normal(x[:, 0], 1)), 1), obs=y)


def twice_observed(x, y=None):
    for name in "ab":
        pyro.sample(
            name, dist.Normal(x[:, 0] * pyro.sample(f"w{name}", dist.Normal(0, 1)), 1), obs=y
        )


def broadcasting(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x[:, :1] * w, 1), obs=y)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (discrete, "'switch' is discrete"),
        (per_row, "'effect' changes with the number of rows"),
        (twice_observed, "observes y at the sites"),
        (broadcasting, "broadcasting"),
        (lambda x, y=None: regression_function(x), "not observed"),
        (glm(lambda f: dist.Poisson(f.exp())), "outside the support"),
    ],
)
def test_an_unsupported_function_is_refused_by_site(model, message):
    with pytest.raises(ValueError, match=message):
        quiet_fit(model, X, Y, "map")


@dataclass(frozen=True)
class RandomWalk:
    def run(self, target, *, generator, progress):
        state, kept = target.state(target.initial(4, generator)), []
        for _ in progress(range(3000), "walking"):
            step = 0.04 * torch.randn(state.position.shape, generator=generator)
            proposal = target.state(state.position + step)
            odds = (proposal.log_density - state.log_density).exp()
            state = proposal.where(torch.rand(4, generator=generator) < odds, state)
            kept.append(state.position)
        return torch.stack(kept[1000::4], dim=1)


def test_a_users_method_joins_a_comparison():
    study = compare(MLP((), prior="normal"), X, Y, methods=[RandomWalk(), "nuts"], progress=False)
    assert study.table.loc["RandomWalk", "spread"] == pytest.approx(1, abs=0.15)
    assert study.table.loc["RandomWalk", "gradient"] == "fused"


def briefest(method):
    """The method with so few steps that only its plumbing can be tested."""
    limits = {"steps": 8, "warm_start": 20, "sgd_steps": 50, "warmup": 20, "draws": 20}
    given = {each.name: getattr(method, each.name) for each in fields(method)}
    return replace(
        method, **{k: min(given[k], v) for k, v in limits.items() if type(given.get(k)) is int}
    )


def global_state():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        random.getstate(),
        sorted(pyro.get_param_store().keys()),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.distributions.Distribution._validate_args,
        pyro.poutine.is_validation_enabled(),
    )


@pytest.mark.parametrize(
    "method", mostly_slow(WITH_PYROS, set(WITH_PYROS) - {"ensemble", "swag", "pyro-mcmc"})
)
def test_fits_are_repeatable_and_leave_no_trace(method):
    x, y = sine(20)
    before = global_state()
    fits = [
        quiet_fit(MLP((3,)), x, y, briefest(WITH_PYROS[method]), seed=seed) for seed in (0, 1, 0)
    ]
    fits[0].predict(x).sample(2)
    fits[0].to_arviz()
    assert global_state() == before
    first, other, again = (posterior.draws["hidden1_weight"] for posterior in fits)
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("model", "method"),
    [(MLP((3,)), name) for name in QUICK] + [(regression_function, name) for name in FOR_FUNCTIONS],
)
def test_fits_work_under_double_precision_and_no_grad(model, method):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            mean = quiet_fit(model, X, Y, QUICK[method]).predict(X).mean
    finally:
        torch.set_default_dtype(torch.float32)
    assert np.corrcoef(mean, Y)[0, 1] > 0.9


def test_fits_in_two_threads_match_fits_in_turn():
    def mean(seed):
        options = {"seed": seed, "standardize": True}
        return quiet_fit(regression_function, X, Y, QUICK["laplace"], **options).predict(X).mean

    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_allclose(list(pool.map(mean, [0, 1])), [mean(0), mean(1)], atol=1e-4)


def test_jacobians_in_two_threads_match_one_taken_alone():
    target = target_of(regression_function, X, Y)
    position = target.initial(1, seeded())[0]

    def jacobian(_):
        return target.program.factors(position, target.x)[0].deltas

    with ThreadPoolExecutor(2) as pool:
        found = torch.stack(list(pool.map(jacobian, range(200))))
    torch.testing.assert_close(found, jacobian(0).expand_as(found))
