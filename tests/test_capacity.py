"""Choosing width and prior, growing a layer, and training health."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from cases import (
    QUICK,
    ROUGH,
    exact_linear_posterior,
    linear,
    quiet_fit,
    regression_function,
    seeded,
    sine,
    target_of,
    with_ones,
)

from ppl_mlp import MAP, MLP, Grow, Search, compare, priors
from ppl_mlp.density.networks.warm_start import widened
from ppl_mlp.diagnostics.health import training_health
from ppl_mlp.likelihoods import Gaussian

WAVES = sine(200, noise=0.1, low=-8, high=8)
FIXED = MLP((1,), prior=priors.Normal(3), likelihood=Gaussian(0.1))


@pytest.mark.parametrize("by", ["validation", "cross_validation", "evidence"])
def test_a_search_rejects_too_few_units_and_too_tight_a_prior(by):
    search = Search(hidden=[1, 12], prior=[priors.Normal(0.01), priors.Normal(3)], by=by, folds=3)
    posterior = quiet_fit(FIXED, *WAVES, "map", tune=search)
    assert (posterior.model.hidden, posterior.model.prior) == ((12,), priors.Normal(3))
    assert posterior.tuning["chosen"].tolist() == [False, False, False, True]


def test_the_evidence_of_each_candidate_is_exact_for_a_linear_model():
    X, y = linear()
    search = Search(prior=[priors.Normal(s, fan_in=False) for s in (0.1, 1, 10)], by="evidence")
    model = MLP((), likelihood=Gaussian(0.5))
    tuning = quiet_fit(model, X, y, "map", tune=search, standardize=False).tuning
    exact = [exact_linear_posterior(with_ones(X), y, s, 0.5)[2] for s in (0.1, 1, 10)]
    np.testing.assert_allclose(tuning["score"], exact, atol=1e-2)


def test_growing_stops_when_validation_no_longer_improves():
    posterior = quiet_fit(FIXED, *WAVES, "map", tune=Grow(patience=0))
    assert 4 <= posterior.model.hidden[0] < 256
    assert posterior.tuning["chosen"].iloc[-2]
    assert np.std(posterior.predict(WAVES[0]).mean - WAVES[1]) < 0.12


def test_a_widened_network_starts_as_the_same_function():
    small, large = (target_of(MLP((w, w), skip="all"), *WAVES) for w in (2, 5))
    position = small.initial(1, seeded()) + 0.3
    grown = widened(small.program, position, large.program, seeded())[:1]
    outputs = [t.program.outputs(p, t.x)[..., 0] for t, p in [(small, position), (large, grown)]]
    torch.testing.assert_close(*outputs)


def test_a_comparison_tunes_once_for_all_methods():
    study = compare(
        FIXED, *WAVES, methods=["map", QUICK["svi"]], tune=Search(hidden=[1, 12]), progress=False
    )
    assert {posterior.model.hidden for posterior in study.posteriors.values()} == {(12,)}
    with pytest.raises(ValueError, match="cannot change your own model"):
        quiet_fit(regression_function, *WAVES, "map", tune=Grow())


def health_at_the_start(model, X, y):
    untrained = MAP(optimizer="adam", steps=1, learning_rate=1e-9)
    return quiet_fit(model, X, y, untrained, standardize=False).diagnose().health


def test_a_well_trained_network_is_healthy():
    diagnosis = quiet_fit(MLP((4,), prior="normal"), *sine(200), QUICK["map"]).diagnose()
    assert diagnosis.health.findings == ()
    assert "hidden1" in str(diagnosis.health) and "hidden1" not in str(diagnosis)


@pytest.mark.parametrize(
    ("prior", "method", "findings"),
    [("normal", "map", 1), ("hierarchical", "map", 0), ("normal", "hmc", 0)],
)
def test_saturation_on_standardised_inputs_gets_only_advice_that_applies(prior, method, findings):
    model = MLP((4,), prior=prior, likelihood=Gaussian(1))
    state = quiet_fit(model, *linear(), ROUGH[method])._state
    positions = torch.ones_like(state.approximation.positions)
    positions[..., state.program.network.coordinates] = 100.0
    state = replace(state, approximation=replace(state.approximation, positions=positions))
    found = [text for text in training_health(state).findings if "saturated" in text]
    assert (
        found == ["100% of hidden1 is saturated, and barely learns. Narrow the prior."][:findings]
    )


def test_health_figures_match_a_direct_calculation():
    X, y = linear()
    posterior = quiet_fit(
        MLP((5,), prior="normal", likelihood=Gaussian(1)), X, y, "map", standardize=False
    )
    draws = {name: values[0, 0] for name, values in posterior.draws.items()}
    sums = X @ draws["hidden1_weight"].T + draws["hidden1_bias"]
    slopes = (y - posterior.predict(X).mean)[:, None] * draws["output_weight"] / np.cosh(sums) ** 2
    expected = [np.abs(sums).mean(), np.tanh(sums).var(0).mean(), slopes.var(0).mean()]
    np.testing.assert_allclose(posterior.diagnose().health.layers.iloc[0, 2:], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("hidden", "activation", "scale", "remedy"),
    [
        ((20,), "tanh", 1000, "saturated, and barely learns. Standardise"),
        ((20,), "relu", 0, "dead"),
        ((10,) * 6, "sigmoid", 1, "gradients fade in hidden1"),
        ((), "tanh", [1e5, 1, 1], "whiten=True"),
    ],
)
def test_each_illness_gets_its_remedy(hidden, activation, scale, remedy):
    X, y = linear()
    model = MLP(hidden, activation=activation, prior="normal", likelihood=Gaussian(1))
    assert remedy in " ".join(health_at_the_start(model, X * scale, y).findings)
