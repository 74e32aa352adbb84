"""Fits with fewer draws, and warm starts that leave the earlier rows out."""

import warnings

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import QUICK, ROUGH, linear, quiet_fit

from ppl_mlp import MCLMC, MLP, DataWarning, Ensemble, FitWarning, fit, load, plots

pytestmark = pytest.mark.filterwarnings("ignore:Fewer than 100 draws")

X, Y = linear(200)


@pytest.fixture(scope="module")
def sampled():
    return quiet_fit(MLP((8,)), X, Y, MCLMC(chains=4, warmup=40, draws=100, steps=8))


def test_thinning_keeps_evenly_spaced_draws_of_every_chain(sampled, tmp_path):
    thin = sampled.thinned(100)
    np.testing.assert_array_equal(thin.draws["noise"], sampled.draws["noise"][:, 2::4])
    whole, found = sampled.predict(X), thin.predict(X)
    np.testing.assert_allclose(found.function_draws, whole.function_draws[2::4], atol=1e-4)
    sampled.save(tmp_path / "whole")
    thin.save(tmp_path / "thin")
    assert (tmp_path / "thin").stat().st_size < 0.4 * (tmp_path / "whole").stat().st_size
    np.testing.assert_allclose(load(tmp_path / "thin").predict(X).mean, found.mean)
    assert thin.diagnose().r_hat == sampled.diagnose().r_hat
    assert "Thinned to 100 draws" in thin.diagnose().notes[-1]
    assert thin.to_arviz().posterior.sizes["draw"] == 25


def test_a_number_that_the_chains_do_not_divide_is_kept_exactly(sampled):
    kept = sampled.thinned(np.int64(50)).draws["noise"]
    assert kept.shape[:2] == (1, 50)
    assert {np.isin(chain, kept).sum() for chain in sampled.draws["noise"]} == {12, 13}


@pytest.mark.parametrize("method", ["laplace", "svi", "dropout", "swag", "smc"])
def test_other_methods_keep_their_mean_and_spread(method, tmp_path):
    posterior = quiet_fit(MLP((2,)), X, Y, (QUICK if method == "smc" else ROUGH)[method])
    posterior.thinned(80).save(tmp_path / "fit")
    whole, found = posterior.predict(X), load(tmp_path / "fit").predict(X)
    assert len(found.function_draws) == 80
    assert np.median(np.abs(found.mean - whole.mean) / whole.epistemic_std) < 0.3
    assert np.median(found.epistemic_std / whole.epistemic_std) == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("method", ["nuts", "svi"])
def test_a_fit_with_data_is_thinned_before_or_after_saving(method, tmp_path):
    def model(y):
        loc = pyro.sample("loc", dist.Normal(0.0, 3.0))
        pyro.deterministic("twice", 2 * loc)
        pyro.sample("y", dist.Normal(loc, 1.0).expand([len(y)]).to_event(1), obs=y)

    posterior = fit(model, data={"y": torch.ones(5)}, method=QUICK[method], progress=False)
    posterior.save(tmp_path / "fit")
    for each in (posterior, load(tmp_path / "fit")):
        draws = each.thinned(50).draws
        assert draws["loc"].size == 50
        assert np.isin(draws["loc"], posterior.draws["loc"]).all()
        np.testing.assert_allclose(draws["twice"], 2 * draws["loc"])


@pytest.mark.parametrize("draws", [0, 401, 0.5, True, "100"])
def test_an_impossible_number_of_draws_is_refused(sampled, draws):
    with pytest.raises(ValueError, match="from 1 to the fit's 400"):
        sampled.thinned(draws)


def test_too_few_draws_are_never_good(sampled):
    ensemble = quiet_fit(MLP((2,)), X, Y, Ensemble(members=3, steps=20, rounds=1))
    for posterior, draws in [(sampled, 99), (ensemble, 2)]:
        with pytest.warns(FitWarning, match="understate"):
            diagnosis = posterior.thinned(draws).thinned(1).diagnose()
        assert diagnosis.verdict in ("rough", "unreliable")
        assert str(diagnosis).count("Fewer than") == str(diagnosis).count("Thinned to") == 1
    with pytest.raises(ValueError, match="too few draws"):
        plots.traces(sampled.thinned(1))


def test_a_warm_start_takes_rows_and_columns_in_any_order():
    table = pd.DataFrame(X, columns=list("abc")).assign(kind=np.resize(["p", "q", None], 200), y=Y)
    earlier = quiet_fit(MLP((2,)), table[:100].drop(columns="y"), Y[:100], ROUGH["map"])
    table = table[5:].sample(frac=1, random_state=0).iloc[:, ::-1]
    with warnings.catch_warnings(action="error", category=DataWarning):
        later = quiet_fit(
            MLP((2,)), table.drop(columns="y"), table["y"], ROUGH["map"], start=earlier
        )
    assert "195 rows" in later.account
