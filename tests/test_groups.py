"""A category's levels share a scale, and a new level draws its effect from that."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from cases import QUICK, mostly_slow, quiet_fit, target_of
from test_row_options import assert_same_density, fast

from ppl_mlp import MCLMC, MLP, SVI, DataWarning, load

pytestmark = pytest.mark.filterwarnings("ignore:.*a new level")


def grouped(groups, rows, seed=0):
    """The groups' effects have a sample sd of exactly 3, and the noise an sd of 1."""
    rng = np.random.default_rng(seed)
    effects, member = rng.normal(size=groups), np.arange(groups).repeat(rows)
    effects = 3 * (effects - effects.mean()) / effects.std()
    X = pd.DataFrame({"x": rng.normal(size=len(member)), "site": [f"s{i}" for i in member]})
    return X, X["x"] + effects[member] + rng.normal(size=len(member)), effects


NEW = pd.DataFrame({"x": [0.0, 0.0, 0.0, 0.0], "site": ["new", "other", "new", "s0"]})


@pytest.mark.parametrize(
    ("model", "method", "groups"),
    [
        (MLP(), "mclmc", 25),
        (MLP(()), "nuts", 25),
        (MLP(()), "laplace", 25),
        (MLP(()), "svi", 25),
        (MLP(()), "mclmc", 300),
        (MLP(()), "laplace", 300),
    ],
    ids=str,
)
def test_a_new_level_has_the_spread_of_the_known_ones(model, method, groups):
    X, y, effects = grouped(groups, 8)
    with pytest.warns(DataWarning, match="'new', 'other'.*a new level"):
        prediction = quiet_fit(model, X, y, method).predict(NEW)
    assert prediction.std[0] == pytest.approx(10**0.5, rel=0.2)
    assert abs(prediction.mean[0]) < 0.8
    assert prediction.std[3] < 1.3 and prediction.mean[3] == pytest.approx(effects[0], abs=1)
    draws = prediction.function_draws
    np.testing.assert_allclose(draws[:, 0], draws[:, 2])
    assert abs(np.corrcoef(draws[:, 0], draws[:, 1])[0, 1]) < 0.25
    assert prediction.outside.tolist() == [True, True, True, False]


@pytest.mark.parametrize("likelihood", ["gaussian", "heteroscedastic", "gamma", "poisson"])
def test_rows_with_new_levels_get_fused_summaries_that_match_torchs(likelihood):
    X, y, _ = grouped(12, 6)
    method = MCLMC(chains=2, warmup=30, draws=250, steps=4, warm_start=200)
    posterior = quiet_fit(MLP((3,), likelihood=likelihood), X, np.ceil(np.exp(y / 4)), method)
    fused = posterior.predict(pd.concat([X, *[NEW] * 25], ignore_index=True))
    plain = type(fused)(replace(fused._mixture, fused=False), fused._batch, fused._targets)
    assert fused._fused([0.1], moments=True) is not None
    pd.testing.assert_frame_equal(fused.to_frame(), plain.to_frame(), rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(fused.function_draws, plain.function_draws, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("groups", [5, 250])
@pytest.mark.parametrize(
    "method", mostly_slow([*QUICK, "local"], ["mclmc", "laplace", "svi", "dropout", "local"])
)
def test_every_method_takes_groups_and_a_saved_fit_draws_the_same_effects(method, groups, tmp_path):
    X, y, _ = grouped(groups, 3)
    chosen = QUICK.get(method, SVI(local=True, steps=100, kl_weight=1, draws=50))
    if groups > 5 and method in ("map", "laplace", "ensemble"):
        chosen = replace(chosen, optimizer="adam", steps=100)
    if method == "ivon":  # It converges, and on 15 rows the untempered optimum is a constant.
        chosen = replace(chosen, kl_weight=0.1)
    posterior = quiet_fit(MLP((3,)), X, y, chosen)
    posterior.save(tmp_path / "fit")
    np.testing.assert_allclose(
        load(tmp_path / "fit").predict(NEW[:1]).std, posterior.predict(NEW).std[:1]
    )
    assert np.corrcoef(posterior.predict(X).mean, y)[0, 1] > 0.7


@pytest.mark.parametrize("prior", ["hierarchical", "horseshoe"])
@pytest.mark.parametrize("classes", [0, 3])
def test_shared_scales_and_lookups_are_fused(prior, classes):
    X, y, _ = grouped(300, 3)
    X = X.assign(site=X["site"].where(X.index % 7 > 0), kind=list("abc") * 300, z=y**2)
    target = target_of(MLP(prior=prior), X, np.arange(900) % 3 if classes else y)
    further = target.program.network.layers.embedding.further
    assert target.program.sites["input_scale"].shape == (5 + further,), "x, site, its flag, kind, z"
    assert_same_density(fast(target, "fused"), target)


def test_a_level_of_a_large_category_costs_one_parameter():
    X, y, _ = grouped(3000, 3)
    model = MLP(frequencies=0)
    number = target_of(model, X.assign(site=y), y)
    assert target_of(model, X, y).dim == number.dim + 3001
