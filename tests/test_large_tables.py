"""The default on many rows: which sampler it is, and that its answers are right."""

from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import SILENT, linear, quiet_fit, regression_function, seeded, sine, target_of, with_ones
from loop_cases import fused, momentum, state, target

from ppl_mlp import (
    IVON,
    MAP,
    MCLMC,
    MLP,
    NUTS,
    SGHMC,
    SVI,
    SWAG,
    Ensemble,
    Laplace,
    Until,
    compare,
    fit,
    load,
)
from ppl_mlp.comparison.methods import label_methods, parse_methods
from ppl_mlp.inference.defaults import prefers_minibatches, warm_start
from ppl_mlp.inference.mcmc.sghmc_cycle import Damping, cycle_sizes, langevin_steps
from ppl_mlp.inference.names import default_sampler
from ppl_mlp.inference.noise import normals
from ppl_mlp.inference.optim.batches import Batches, with_heavy_rows_split
from ppl_mlp.inference.traits import Traits
from ppl_mlp.likelihoods import Gaussian
from ppl_mlp.rows import Rows

__all__ = ["fused", "momentum", "state", "target"]


@pytest.mark.parametrize(("size", "lookahead"), [(None, 0.0), (16, 2.0)])
def test_the_compiled_steps_are_torchs(target, fused, state, momentum, size, lookahead):
    packed = torch.stack([state.position, momentum, 0 * momentum, 0 * momentum], dim=1)
    stride, noises = 0.02 * momentum.sigmoid(), normals(target, 12, 6, seeded(), reuse=False)
    shared = packed, stride, lookahead * stride, noises, cycle_sizes(12), Damping(0.1, lookahead)
    assert "langevin_steps" in fused.loops
    ours, torchs = (
        langevin_steps(each, *shared, Batches(target.rows, size, seeded()))
        for each in (fused, target)
    )
    torch.testing.assert_close(ours, torchs, rtol=2e-3, atol=2e-3)


def _one_mean(x, y=None):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        return pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def _shrinks_with_rows(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, len(x) ** -0.5).expand([2]).to_event(1))
    with pyro.plate("rows", len(x)):
        return pyro.sample("y", dist.Normal(w[0] + w[1] * x[:, 0], 1.0), obs=y)


@pytest.mark.parametrize(
    ("model", "rows", "expected"),
    [
        (MLP((4,), likelihood="gaussian"), 3999, MCLMC),
        (MLP((4,), likelihood="gaussian"), 4000, SGHMC),
        (MLP((), likelihood="gaussian"), 20_000, MCLMC),
        (_one_mean, 50, NUTS),
        (_shrinks_with_rows, 100_000, MCLMC),
    ],
)
def test_the_default_sampler_follows_the_problem(model, rows, expected):
    assert type(default_sampler(target_of(model, *sine(rows)))) is expected


@pytest.mark.parametrize(("rows", "dim"), [(300, 2), (5000, 2), (10**6, 500), (300, 10**5)])
def test_nothing_chooses_minibatches_for_a_model_that_needs_all_rows(rows, dim):
    traits = Traits(rows, dim, dim, needs_all_rows=True)
    for method in (MAP(), MAP(optimizer="sgd"), Ensemble(), Laplace(), SVI(), IVON(), SGHMC()):
        assert method.resolved(traits).batch_size is None, method
    assert warm_start(traits)[1] is None and not prefers_minibatches(traits)
    assert SVI(batch_size=10).resolved(traits).batch_size == 10


def test_svi_fits_a_long_table_whole_if_the_prior_depends_on_its_rows():
    X, y = linear(5000, inputs=1)
    method = SVI(steps=120, warm_start=0, learning_rate=0.1, draws=20)
    target = target_of(_shrinks_with_rows, X, y, standardize=False)
    found = method.run(target, generator=seeded(), progress=SILENT)
    design = with_ones(X)[:, ::-1]
    mean = np.linalg.solve(design.T @ design + len(y) * np.eye(2), design.T @ y)
    np.testing.assert_allclose(found.mean, mean, atol=0.01)


def test_swag_refuses_such_a_model_before_any_work():
    target = target_of(_shrinks_with_rows, *linear(), standardize=False)
    with pytest.raises(ValueError, match="Use Laplace or a sampler"):
        SWAG().run(target, generator=seeded(), progress=SILENT)
    assert target.gradient_evaluations == 0


@pytest.mark.parametrize("model", [MLP((), likelihood=Gaussian()), regression_function])
def test_the_default_gives_the_exact_posterior_of_a_long_regression(model):
    X, y = linear(100_000)
    posterior = fit(model, X, y, standardize=False, progress=False)
    assert isinstance(posterior.method, SGHMC)
    assert posterior.diagnose().verdict == "good"
    design, new = with_ones(X), np.vstack([np.zeros(3), 3 * np.eye(3), 3 * np.ones(3)])
    weights, squares, *_ = np.linalg.lstsq(design, y)
    covariance = squares / len(y) * np.linalg.inv(design.T @ design)
    sd = np.einsum("ri,ij,rj->r", with_ones(new), covariance, with_ones(new)) ** 0.5
    found = posterior.predict(new)
    assert np.abs((found.mean - with_ones(new) @ weights) / sd).max() < 0.25
    np.testing.assert_allclose(found.epistemic_std, sd, rtol=0.15)


@pytest.fixture(scope="module")
def known():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (5000, 3))
    truth = np.sin(3 * X[:, 0]) + X[:, 1] * X[:, 2]
    y = truth + 0.5 * rng.normal(size=len(X))
    return X[:4000], y[:4000], X[4000:], truth[4000:]


@pytest.fixture(scope="module")
def default(known):
    return fit(MLP((12, 12)), *known[:2], progress=False)


def test_the_defaults_bands_hold_a_known_truth(known, default):
    found, truth = default.predict(known[2]), known[3]
    assert default.diagnose().verdict == "good"
    assert np.sqrt(np.mean((found.mean - truth) ** 2)) < 0.06
    assert 0.8 < np.mean(np.abs(found.mean - truth) < 1.645 * found.epistemic_std) < 0.99


def test_the_resolved_method_repeats_the_fit_on_any_number_of_threads(known, default, tmp_path):
    short = replace(default.method, warmup=3, draws=4, warm_start=20)
    first = quiet_fit(MLP((12, 12)), *known[:2], short)
    first.save(tmp_path / "fit")
    method, threads = load(tmp_path / "fit").resolved_method, torch.get_num_threads()
    assert (method.batch_size, method.lookahead) == (256, 2)
    torch.set_num_threads(threads + 1)
    try:
        again = quiet_fit(MLP((12, 12)), *known[:2], method)
    finally:
        torch.set_num_threads(threads)
    np.testing.assert_array_equal(again.predict(known[2]).mean, first.predict(known[2]).mean)


def test_the_default_goes_on_from_a_start_and_to_a_goal(known, default):
    later = quiet_fit(default.model, *known[:2], "auto", start=default, until=Until(ess=20))
    assert later.method == default.method
    assert later.diagnose().goal_reached


def test_a_comparison_of_a_large_table_leaves_out_the_full_batch_samplers():
    def labels(rows):
        return list(label_methods(parse_methods("auto"), target_of(MLP((4,)), *sine(rows))))

    assert labels(100) == ["map", "laplace", "svi", "nuts", "mclmc"]
    assert labels(4000) == ["map", "laplace", "svi", "sghmc"]


def test_auto_among_other_methods_is_labelled_as_what_it_is():
    study = compare(MLP(()), *linear(), methods=["laplace", "auto"], progress=False)
    assert list(study.posteriors) == ["laplace", "mclmc"]


def test_heavy_rows_are_shared_among_an_epochs_batches():
    weight = torch.ones(640).index_fill(0, torch.tensor([5, 300]), 5000.0)
    rows = Rows(torch.arange(640.0)[:, None], torch.zeros(640), weight=weight)
    split, copies = with_heavy_rows_split(rows, 64)
    torch.testing.assert_close(split.x[:, 0].long().bincount(split.weight), weight)
    for batch in Batches(split.rows, 64, seeded(), dealt=copies).take(20):
        assert split.x[batch][split.weight[batch] > 1, 0].tolist() == [5, 300]


def test_a_coefficient_of_few_rows_has_its_exact_posterior():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=4000), np.arange(4000) < 4])
    y = X @ [1, 2] + rng.normal(size=4000)
    model = MLP((4,), likelihood=Gaussian(1.0), linear=[1])
    method = SGHMC(chains=8, warmup=30, draws=128)
    found, design = quiet_fit(model, X, y, method).coefficients().iloc[0], with_ones(X)
    sd = np.linalg.inv(design.T @ design)[1, 1] ** 0.5
    assert found["mean"] == pytest.approx(np.linalg.lstsq(design, y)[0][1], abs=0.3 * sd)
    assert found["sd"] == pytest.approx(sd, rel=0.15)


def test_little_noise_is_found_on_many_rows():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (4300, 2))
    truth = np.sin(2 * X[:, 0]) * X[:, 1]
    y = truth[:4000] + 0.003 * rng.normal(size=4000)
    found = quiet_fit(MLP((12, 12)), X[:4000], y, "auto").predict(X[4000:])
    assert np.sqrt(np.mean((found.mean - truth[4000:]) ** 2)) < 0.0015
    assert found.aleatoric_std.mean() == pytest.approx(0.003, rel=0.3)


def test_every_chain_finds_a_noise_far_above_its_start():
    x, y = sine(6000, noise=2.0)
    noise = quiet_fit(MLP((4,)), x, y, SGHMC(chains=4, warmup=40, draws=10)).draws["noise"]
    np.testing.assert_allclose(noise.mean(1) * y.std(), 2.0, rtol=0.05)
