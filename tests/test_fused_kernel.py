"""The fused kernel against Pyro, and the check that admits it."""

import os
import subprocess
import sys

import numba
import numpy as np
import pyro.distributions as dist
import pyro.poutine
import pytest
import scipy.stats
import torch
from cases import QUICK, ROOT, SILENT, quiet_fit, regression_function, seeded, sine, target_of

from ppl_mlp import MLP, SVI, likelihoods, priors
from ppl_mlp.backends.fused import handwritten
from ppl_mlp.backends.fused.generated import GeneratedStep
from ppl_mlp.backends.native import elementary
from ppl_mlp.backends.native.simd import TILE, load, store
from ppl_mlp.backends.selection import _fused, select_backend
from ppl_mlp.models.layers import ACTIVATIONS

BRIEF = SVI(steps=2, warm_start=2, draws=4, kl_weight=1)


def random_problem(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    rows, inputs, outputs = pick(7, 64, 65, 300, 1100, 4500), pick(1, 2, 5, 13), pick(1, 1, 2, 5)
    noise = pick(
        0.7,
        tuple(rng.uniform(0.5, 2, outputs)),
        priors.LogNormal(-1, 2),
        priors.HalfNormal(0.5),
        priors.HalfCauchy(2.5),
    )
    df = pick(4.0, 0.9, priors.LogNormal(1, 1), priors.HalfCauchy(5))
    real, order = rng.normal(size=(rows, outputs)), rng.permutation(rows)
    counts = rng.negative_binomial(2, 2 / (2 + pick(0.5, 8, 3000)), size=(rows, outputs))
    gapped = np.column_stack([real[:, 0], order % 3, counts[:, 0], order % 2, real[:, 0]])
    gapped[6:][rng.random(gapped[6:].shape) < 0.3] = np.nan
    tasks = [
        "heteroscedastic",
        "categorical",
        "negative_binomial",
        pick("hinge", "bernoulli"),
        "laplace",
    ]
    choices = [
        (likelihoods.Gaussian(noise, rounding=pick(0, 1.5)), real),
        (likelihoods.StudentT(noise, df=df), real),
        (likelihoods.Heteroscedastic(noise, bound=pick(1.0, 4.0), df=pick(None, df)), real),
        (likelihoods.Bernoulli(), order % 2),
        (likelihoods.Categorical(), order % pick(2, 3, 7)),
        (likelihoods.Laplace(noise), real),
        (likelihoods.Bernoulli(), pick(rng.random((rows, outputs)), rng.random((rows, 3)) < 0.4)),
        (likelihoods.Categorical(), rng.dirichlet(np.ones(4), rows)),
        (likelihoods.Hinge(penalty=pick(1.0, 2.5)), order % pick(2, 4)),
        (likelihoods.Poisson(), counts),
        (likelihoods.NegativeBinomial(pick(3.0, priors.LogNormal(1, 1))), counts),
        (dict(enumerate(tasks)), gapped),
    ]
    likelihood, y = choices[seed % len(choices)]
    weight_priors = (
        priors.Normal(0.6),
        priors.Normal(2.0, fan_in=False),
        priors.Hierarchical(),
        priors.Hierarchical(ard=False),
        priors.Laplace(0.5),
        priors.StudentT(0.7, df=3),
        priors.ScaleMixture(0.25, 1.0, 0.05),
        priors.Horseshoe(0.3, slab=1.5),
        priors.Flat(),
    )
    model = MLP(
        tuple(rng.integers(1, 20, size=rng.integers(4))),
        activation=pick(*ACTIVATIONS),
        prior=pick(*weight_priors),
        bias_prior=pick(None, pick(*weight_priors)),
        likelihood=likelihood,
        bias=pick(True, True, False),
        skip=pick(True, False, "all"),
    )
    return target_of(model, rng.normal(size=(rows, inputs)), y)


def assert_matches_pyro(seed):
    """The looser check that admits a kernel is slow, so it sees each likelihood only once."""
    return assert_target_matches(random_problem(seed), seed, admitted=seed < 12)


def assert_target_matches(target, seed, admitted=True):
    fused = (
        select_backend(target, required=True, progress=SILENT)
        if admitted
        else _fused(target, SILENT)
    )
    position = target.initial(3, seeded(seed)) + 0.3 * torch.randn(
        3, target.dim, generator=seeded()
    )
    for options in ({}, {"rows": torch.arange(5), "weight": 0.3}):
        value, gradient = target.value_and_grad(position, **options)
        fused_value, fused_gradient = fused.value_and_grad(position, **options)
        torch.testing.assert_close(fused_value, value, rtol=1e-5, atol=1e-3)
        torch.testing.assert_close(
            fused_gradient, gradient, rtol=0, atol=1e-4 * gradient.abs().max()
        )
    return fused


@pytest.mark.parametrize("seed", range(144))
def test_value_and_gradient_match_pyro(seed):
    assert_matches_pyro(seed)


@pytest.mark.parametrize("likelihood", ["log_normal", "gamma", "student_t", "negative_binomial"])
def test_extreme_positions_give_no_exception_and_no_high_density(likelihood):
    x, y = sine(30)
    target = target_of(MLP((), likelihood=likelihood), x, np.ceil(np.exp(y)))
    fused = select_backend(target, required=True, progress=SILENT)
    extremes = torch.tensor([-1e3, 1e3, -3e38, 3e38, -torch.inf, torch.inf, torch.nan])
    positions = torch.cat([torch.full((target.dim,), each).diag() for each in extremes.tolist()])
    assert not (fused.value_and_grad(positions)[0] > -100).any()


class Lifetime(likelihoods.Likelihood):
    """A user's likelihood, with two heads and a parameter."""

    def heads(self, outputs):
        return {"output": 1, "stretch": 1}

    def parameters(self):
        return {"shape": priors.LogNormal(0.0, 0.5)}

    def distribution(self, heads, parameters):
        shape = parameters["shape"][..., 0] * (1 + heads[..., 1].sigmoid())
        return dist.Weibull(heads[..., 0].exp(), shape)


class Events(likelihoods.Likelihood):
    def distribution(self, heads, parameters):
        return dist.Poisson(1e6 * heads.squeeze(-1).exp())


def generated_problems(rows=300):
    rng = np.random.default_rng(0)
    amounts, sides = rng.gamma(3, 0.4, rows), rng.integers(-1, 2, rows)
    weights = rng.uniform(0.5, 2, rows)
    options = {"censored": sides, "weights": weights, "offset": 0.2 * rng.normal(size=rows)}
    return {
        "own": (Lifetime(), amounts, {"weights": weights}),
        "own, censored": (Lifetime(), amounts, options),
        "trials": ("binomial", rng.binomial(7, 0.3, rows), {"trials": rng.integers(7, 12, rows)}),
        "precision": ("gamma", amounts, {"weights": weights, "weight_type": "precision"}),
        "beta": ("beta", rng.beta(2, 3, rows), options),
        "correlated": ("multivariate_gaussian", rng.normal(size=(rows, 3)), {}),
        "censored counts": ("negative_binomial", 1 + rng.poisson(4, rows), options),
        "censored hurdle": (
            likelihoods.Hurdle("poisson"),
            np.ceil(amounts) * (weights > 1),
            {"censored": sides > 0},
        ),
        "warped tasks": ({0: "warped", 1: "laplace"}, np.column_stack([amounts, weights]), {}),
    }


@pytest.mark.parametrize("name", generated_problems())
def test_any_likelihood_and_row_option_gets_a_generated_step(name):
    likelihood, y, options = generated_problems()[name]
    target = target_of(MLP((3,), likelihood=likelihood), sine(len(y))[0], y, **options)
    assert isinstance(assert_target_matches(target, 0)._runner.kernel._step, GeneratedStep)


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 10])
def test_a_generated_step_can_stand_in_for_a_hand_written_one(seed, monkeypatch):
    monkeypatch.setattr(handwritten, "covers", lambda *_: False)
    assert_matches_pyro(seed)


def test_a_users_likelihood_keeps_the_digits_of_huge_counts():
    y = np.random.default_rng(0).poisson(1e6, 50)
    target = target_of(MLP((), likelihood=Events()), sine(50)[0], y)
    fused = select_backend(target, required=True, progress=SILENT)
    value, _ = fused.value_and_grad(torch.zeros(1, target.dim), prior_weight=0.0)
    assert float(value) == pytest.approx(scipy.stats.poisson(1e6).logpmf(y).sum(), abs=1e-4)


def test_a_likelihood_that_cannot_be_traced_runs_on_pyro():
    class Circular(likelihoods.Likelihood):
        def distribution(self, heads, parameters):
            return dist.Normal(heads.squeeze(-1).acos().nan_to_num(), 1.0)

    target = target_of(MLP((), likelihood=Circular()), *sine(30))
    with pytest.raises(ValueError, match="cannot take this likelihood, since it uses torch's acos"):
        select_backend(target, required=True, progress=SILENT)
    assert select_backend(target, required=False, progress=SILENT).path == "pyro"


@pytest.mark.parametrize("features", ["", "+avx,+avx2,+fma"], ids=["128-bit", "256-bit"])
@pytest.mark.slow
def test_narrower_registers_match_pyro(features):
    if features and TILE != 64:
        pytest.skip("needs a processor with AVX-512, on which the other tests miss this width")
    code = "import test_fused_kernel as t; assert t.TILE == 16\n"
    code += "for seed in range(24): t.assert_matches_pyro(seed)"
    settings = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | settings, cwd=ROOT / "tests", check=True
    )


@pytest.mark.parametrize(
    ("name", "x"),
    [
        ("tanh", np.linspace(-30, 30, 4096)),
        ("exp", np.linspace(-20, 20, 4096)),
        ("log", np.geomspace(1e-30, 1e30, 4096)),
        ("log1p", np.geomspace(1e-12, 1e12, 4096)),
    ],
)
def test_elementary_functions(name, x):
    function = getattr(elementary, name)

    @numba.njit
    def apply(values):
        for at in range(0, len(values), TILE):
            store(values, at, function(load(values, at)))

    values = x.astype(np.float32)
    values[0] = np.nan
    expected = getattr(np, name)(values.astype(float))
    apply(values)
    np.testing.assert_allclose(values, expected, rtol=2e-6, equal_nan=True)


def test_a_subclass_takes_the_compiled_path():
    class Wider(priors.Normal):
        def scale_of(self, block):
            return 10.0

    model = MLP((3,), prior=Wider())
    assert quiet_fit(model, *sine(30), BRIEF).gradient_path == "compiled"
    for unknown in (model, regression_function):
        with pytest.raises(ValueError, match="fused kernel knows only"):
            quiet_fit(unknown, *sine(30), QUICK["map"], gradient="fused")


def test_an_enclosing_handler_is_caught_by_the_check():
    with pyro.poutine.scale(scale=0.5):
        with pytest.warns(UserWarning, match="disagrees with Pyro"):
            assert quiet_fit(MLP((3,)), *sine(30), BRIEF).gradient_path == "pyro"
        with pytest.raises(RuntimeError, match="disagrees with Pyro"):
            quiet_fit(MLP((3,)), *sine(30), BRIEF, gradient="fused")


@pytest.mark.parametrize("rows", [500, 40_000], ids=["over-chains", "over-rows"])
def test_draws_do_not_depend_on_the_number_of_threads(rows):
    target = target_of(MLP((24, 24)), *sine(rows))
    method = type(QUICK["hmc"])(chains=3, warmup=3, draws=3, steps=8, warm_start=5)
    threads, found = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            fused = select_backend(target, required=True, progress=SILENT)
            found.append(method.run(fused, generator=seeded(), progress=SILENT).positions)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*found)
