"""Embeddings, warps, gathers and fused prediction, each against something independent."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pytest
import scipy.integrate
import scipy.stats
import torch
from cases import QUICK, SILENT, mostly_slow, quiet_fit, seeded, sine, target_of
from undiagnosed import state_of

from ppl_mlp import MCLMC, MLP, load
from ppl_mlp.backends.selection import select_backend
from ppl_mlp.density.program import dense
from ppl_mlp.fitting.problem import prepare
from ppl_mlp.inference.mcmc.run_length import drift
from ppl_mlp.likelihoods import Gaussian, Heteroscedastic, StudentT, Warped
from ppl_mlp.models.embedding import Embedding, knots_of

BRIEF = MCLMC(chains=4, warmup=30, draws=130, steps=4, warm_start=200)


def mixed_table(rows=300, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"a": rng.normal(size=rows), "town": rng.integers(30, size=rows).astype(str)})
    X = X.assign(b=rng.lognormal(size=rows), job=rng.integers(20, size=rows).astype(str))
    X = X.astype({"town": "category", "job": "category"})
    return X, np.exp(X["a"] + X["town"].cat.codes % 2 + 0.4 * rng.normal(size=rows))


@pytest.mark.parametrize(
    "model",
    [
        MLP(),
        MLP((5, 3), skip="all", frequencies=3, prior="horseshoe", likelihood=Warped("gaussian")),
        MLP((), frequencies=4, channels=3, bias=False, likelihood=Heteroscedastic(gain=0.3)),
        MLP(
            (21,), frequencies=2, prior="normal", activation="gelu", likelihood=Warped("student_t")
        ),
    ],
    ids=["default", "skips", "linear", "fixed-prior"],
)
def test_the_fused_gradient_equals_pyros(model):
    X, y = mixed_table()
    plain = target_of(model, X, y, weights=np.resize([1.0, 2.5], len(y)))
    fused = select_backend(plain, required=True, progress=SILENT)
    plan = fused._runner.kernel._plan
    assert len(plan.embedded) == 2 * plain.program.model.channels
    assert len(plan.gathered) == 2 * bool(plain.program.network.layers.categories)
    positions = 0.3 * torch.randn(3, plain.dim, generator=seeded())
    for rows in (None, torch.arange(7, 150, 2)):
        expected, found = (each.value_and_grad(positions, rows=rows) for each in (plain, fused))
        torch.testing.assert_close(found[0], expected[0], rtol=1e-5, atol=1e-3)
        torch.testing.assert_close(
            found[1], expected[1], rtol=1e-3, atol=2e-5 * expected[1].abs().max()
        )


@pytest.mark.filterwarnings("ignore:Column 'town'")
def test_validation_rows_that_are_not_one_hot_leave_the_gather():
    X, y = mixed_table()
    plain = target_of(MLP(), X, y, validation=(X[:9].assign(town=None), y[:9]))
    with select_backend(plain, required=True, progress=SILENT).validating(seeded()) as both:
        assert [each.path for each in both] == ["fused", "pyro"]


def test_the_jacobian_of_an_embedding_equals_autograds():
    target = target_of(MLP((3,), frequencies=4, skip=True), *sine(40))
    program, x = target.program, target.x.double()
    position = torch.randn(target.dim, generator=seeded()).double()
    whole = torch.func.jacrev(lambda at: program.outputs(at[None], x)[0, :, :1])(position)
    torch.testing.assert_close(dense(program.factors(position, x)), whole[..., program.linear])


def second_channel(x, at):
    embedding = Embedding(knots_of(x[:, None], [0]), frequencies=4, channels=2, width=1)
    return embedding.extended(*[torch.tensor(at)[:, None]] * 2)[:, 1].numpy()


def test_a_second_channel_rises_evenly_across_a_gap_and_beyond_the_rows():
    x, at = np.r_[np.linspace(-2, -1, 200), np.linspace(1, 2, 200)], np.linspace(-3, 3, 25)
    np.testing.assert_allclose(second_channel(x, at), at * 12**0.5 / 4, atol=1e-9)


def test_a_second_channel_is_a_skewed_inputs_rank_and_stays_gentle_beyond_it():
    ranks = np.linspace(0.001, 0.999, 1000)
    x = np.exp(2 * scipy.stats.norm.ppf(ranks))
    np.testing.assert_allclose(second_channel(x, x) / 12**0.5 + 0.5, ranks, atol=0.06)
    assert abs(second_channel(x, np.array([-x.std(), x.max() + x.std()]))).max() < 2


def test_the_default_learns_a_ripple():
    rng = np.random.default_rng(1)
    x = rng.uniform(-2, 2, (700, 1))
    y = x[:, 0] + 0.5 * np.sin(12 * x[:, 0]) + 0.1 * rng.normal(size=700)
    posterior = state_of(MLP(), x[:200], y[:200], "mclmc")
    assert posterior.predict(x[200:]).log_prob(y[200:]).mean() > 0.6  # The truth has 0.88.


def test_the_fitted_model_is_the_pyro_model_that_predicts():
    x, y = sine(120)
    posterior = quiet_fit(MLP(), x, y, BRIEF, standardize=False)
    assert posterior.model.frequencies > 0
    draw = {name: torch.tensor(values[0, 0]) for name, values in posterior.draws.items()}
    trace = pyro.poutine.trace(pyro.condition(posterior.model, draw)).get_trace(
        torch.tensor(x).float()
    )
    expected = trace.nodes["y"]["fn"].mean
    np.testing.assert_allclose(posterior.predict(x).function_draws[0], expected, atol=1e-4)


@pytest.mark.parametrize("method", mostly_slow(QUICK, ["mclmc", "laplace", "svi", "dropout"]))
def test_every_method_fits_and_saves_the_default(method, tmp_path):
    X, y = mixed_table(120)
    short = {o: 10 for o in ("warmup", "steps", "warm_start") if hasattr(QUICK[method], o)}
    posterior = quiet_fit(MLP(), X[["a"]], y + 9, replace(QUICK[method], **short))
    assert isinstance(posterior.model.likelihood, Warped) and posterior.model._inputs.knots
    posterior.save(tmp_path / "fit")
    frames = [each.predict(X[:9]).to_frame() for each in (posterior, load(tmp_path / "fit"))]
    assert np.isfinite(frames[0]).all(axis=None)
    pd.testing.assert_frame_equal(*frames, check_exact=True)


def test_explicit_settings_get_no_embedding_and_no_warp():
    X, y = mixed_table()
    assert prepare(MLP((8,)), X, y).model == MLP(
        (8,), likelihood=Gaussian(), outputs=1, skip=False, frequencies=0, channels=1
    )
    assert prepare(MLP(prior="normal"), X, y).model.frequencies == 0
    assert prepare(MLP(likelihood="gaussian"), X, y).model.likelihood == Gaussian()
    assert not isinstance(prepare(MLP(), X, y, offset=np.ones(len(y))).model.likelihood, Warped)


def test_only_a_skewed_target_is_warped():
    X, y = mixed_table()
    shifted, wild = np.log(y) + 9, (np.log(y) + 9).mask(y.index == 5, 1e4)
    with pytest.warns(UserWarning, match="far from the rest"):
        kinds = [type(prepare(MLP(), X, each).model.likelihood) for each in (y + 9, shifted, wild)]
    assert kinds == [Warped, Heteroscedastic, Heteroscedastic]


def test_a_fit_goes_on_whatever_the_new_rows_would_have_chosen():
    x, y = sine(400)
    first = quiet_fit(MLP(), x[:50], y[:50], BRIEF)
    assert quiet_fit(MLP(), x, y, BRIEF, start=first).model == first.model != MLP().resolve(x, y)
    with pytest.raises(ValueError, match="another model"):
        quiet_fit(MLP(activation="relu"), x, y, BRIEF, start=first)


@pytest.mark.parametrize("base", [Gaussian(0.4), StudentT(0.4, df=8)], ids=["normal", "student"])
def test_a_warped_distribution_agrees_with_its_own_density(base):
    warped = Warped(base, low=1.0, high=30.0, width=2.0, centre=1.5, spread=0.9)
    distribution = warped.given(torch.tensor([[[0.7]]]).double(), {})
    grid = torch.linspace(-60, 600, 400_001).double()
    density = distribution.log_prob(grid).exp()[0]
    mass, mean = (float(torch.trapezoid(density * grid**k, grid)) for k in (0, 1))
    sd = float(torch.trapezoid(density * (grid - mean) ** 2, grid)) ** 0.5
    assert mass == pytest.approx(1, abs=1e-5)
    assert float(distribution.mean) == pytest.approx(mean, abs=3e-3 * sd)
    assert float(distribution.stddev) == pytest.approx(sd, rel=0.01)
    below = grid <= float(warped.quantile(distribution, 0.9))
    assert float(torch.trapezoid(density[below], grid[below])) == pytest.approx(0.9, abs=1e-3)


def test_a_warp_recovers_log_normal_quantiles_and_means():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (1000, 1))
    y, new = 50 * np.exp(x[:, 0] + 0.6 * rng.normal(size=1000)), np.array([[-0.5], [0.5]])
    posterior, truth = (
        state_of(MLP(likelihood=Warped(low=0, width=1)), x, y, BRIEF),
        scipy.stats.lognorm(0.6, scale=50 * np.exp(new[:, 0])),
    )
    np.testing.assert_allclose(posterior.predict(new).mean, truth.mean(), rtol=0.1)
    np.testing.assert_allclose(posterior.predict(new).interval(0.8), truth.interval(0.8), rtol=0.15)
    assert np.isfinite(posterior.predict(new).log_prob([-5.0, 0.0])).all()


@pytest.mark.parametrize(
    "likelihood",
    ["auto", Gaussian(rounding=0.5), Heteroscedastic(), StudentT(2.0, df=4), "student_t", "gamma"],
    ids=["warped", "rounded", "varying", "fixed", "learned-df", "gamma"],
)
def test_fused_predictions_equal_torchs_and_ignore_their_neighbours(likelihood):
    X, y = mixed_table(150)
    state = state_of(MLP(likelihood=likelihood), X, y, replace(BRIEF, steps=1))
    assert state._predictor is not None
    fused, plain = (each.predict(X[:80]) for each in (state, replace(state, fused=False)))
    pd.testing.assert_frame_equal(fused.to_frame(), plain.to_frame(), rtol=1e-4, atol=1e-4)
    expected = plain.quantile(levels := [1e-5, 0.002, 0.5, 0.99])
    for first in (0, 1):  # The farthest level is beyond the fused solver.
        np.testing.assert_allclose(fused.quantile(levels[first:]), expected[first:], 1e-3, 1e-4)
    np.testing.assert_allclose(fused.log_prob(y[:80]), plain.log_prob(y[:80]), atol=1e-4)
    alone = state.predict(X[77:78]).to_frame()
    pd.testing.assert_frame_equal(alone, fused.to_frame()[77:78], rtol=1e-9)


def test_drift_is_the_divergence_between_the_halves_of_the_chains():
    x, y = np.zeros((128, 1)), scipy.stats.norm.ppf((np.arange(128) + 0.5) / 128)
    target = target_of(MLP((), prior="normal", likelihood=Gaussian(1.0)), x, y, standardize=False)
    positions = torch.zeros(4, 200, 2)
    assert drift(target, positions) == 0
    positions[:, 100:, 1] = 0.2
    assert drift(target, positions) == pytest.approx(0.2**2 / 2, rel=0.03)


def test_a_run_goes_on_only_while_it_drifts(monkeypatch):
    lengths = []
    for value in (0.0, 1.0):
        monkeypatch.setattr("ppl_mlp.inference.mclmc.drift", lambda *_, value=value: value)
        posterior = quiet_fit(MLP((3,)), *sine(40), MCLMC(chains=2, warmup=20, draws=10))
        assert posterior.draws["output_bias"].shape[:2] == (2, 10)
        lengths.append(int(posterior._state.approximation.stats["n_steps"].max()))
    assert lengths == [13, 120]


def test_the_noise_varies_only_as_far_as_the_rows_show():
    rng = np.random.default_rng(0)
    X, noise = rng.uniform(-1, 1, (600, 3)), rng.normal(size=600)
    f, spread = np.sin(2 * X[:, 0]), np.exp(2 * X[:, 1] - 1)

    def bound(X, y):
        return prepare(MLP(), X, y).model.likelihood.bound

    assert bound(X, f + 0.4 * noise) < 0.8 and bound(X, f + spread * noise) == 1.5
    assert bound(X, f + 0.01 * spread * noise) == 0.5
    assert bound(X[:, 1:2], spread * noise) == 4


def test_only_an_input_with_a_long_tail_is_squashed():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"size": np.exp(4 * rng.normal(size=200)), "age": rng.normal(size=200)})
    y = X["size"] * np.exp(0.3 * rng.normal(size=200))

    def squashed(model, y, **options):
        ordinary = prepare(model, X, y, **options).encoding.inputs.scaling.ordinary
        return [] if ordinary is None else X.columns[ordinary[1] > 0].tolist()

    assert squashed(MLP(), y) == ["size"]
    assert not squashed(MLP(), y, squash=False) and not squashed(MLP(()), y)
    assert not squashed(MLP(linear=["size"]), y) and not squashed(MLP(), X["size"] - 5 + X.age)


def test_a_target_that_is_linear_down_to_near_zero_keeps_its_link():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 1, (150, 3)) ** [1, 2, 2]
    y = X @ [40, 10, 5] + 0.5 * rng.normal(size=150)
    assert prepare(MLP(), X, y - y.min() + 0.5).model.likelihood.is_symmetric


def test_gaussian_noise_that_only_just_reaches_zero_stays_symmetric():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (400, 3))
    y = X[:, 0] + np.sin(3 * X[:, 1] * X[:, 2]) + 0.5 * rng.normal(size=400)
    assert MLP().resolve(X[:300], (y - y.min() + 0.05)[:300]).likelihood.is_symmetric
