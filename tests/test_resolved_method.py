"""`resolved_method` shows what ran, and repeats it."""

import dataclasses

import numpy as np
import pytest
from cases import ROUGH, linear, quiet_fit, regression_function, sine

from ppl_mlp import IVON, MAP, MCLMC, MLP, NUTS, SVI, SWAG, Dropout, Laplace, Until, load
from ppl_mlp.inference.traits import Traits

BRIEF = {"steps": 30, "rounds": 2}
SMALL = MLP((8,))
CASES = {name: (SMALL, ROUGH[name]) for name in ("hmc", "nuts", "sghmc", "smc", "ensemble")} | {
    "map": (SMALL, MAP(steps=30, rounds=1)),
    "sgd": (SMALL, MAP(optimizer="sgd", epochs=3, starts=1, rounds=2)),
    "cg": (SMALL, MAP(optimizer="cg", starts=1, **BRIEF)),
    "lasso": (MLP((3,), prior="laplace"), MAP(steps=30, early_stopping=True)),
    "laplace": (regression_function, Laplace(steps=30)),
    "swag": (SMALL, SWAG(sgd_steps=100, starts=1, **BRIEF)),
    "mclmc": (SMALL, MCLMC(chains=2, warmup=10, draws=10, warm_start=0)),
    "svi": (SMALL, SVI(steps=100, warm_start=50)),
    "ivon": (SMALL, IVON(steps=50, warm_start=50)),
    "dropout": (SMALL, Dropout(steps=5, warm_start=50, trials=(0.01, 0.4))),
}


def assert_repeats(model, X, y, method, **options):
    first = quiet_fit(model, X, y, method, seed=3, **options)
    again = quiet_fit(model, X, y, first.resolved_method, seed=3, **options)
    assert first.method is method and type(first.resolved_method) is type(method)
    assert "auto" not in dataclasses.astuple(first.resolved_method)
    assert again.resolved_method == first.resolved_method
    np.testing.assert_equal(dict(again.draws), dict(first.draws))
    return first


@pytest.mark.parametrize("name", CASES)
def test_it_has_no_auto_and_repeats_the_fit(name, tmp_path):
    model, method = CASES[name]
    posterior = assert_repeats(model, *sine(40), method)
    posterior.save(tmp_path / "fit")
    assert load(tmp_path / "fit", model=model).resolved_method == posterior.resolved_method


def test_it_holds_the_kl_weight_that_validation_chose():
    # With far more weights than rows under a fixed prior, the full KL term leaves no signal.
    x, y = sine(40)
    posterior = assert_repeats(MLP((200,), prior="normal"), x, y, SVI(steps=3000))
    assert posterior.resolved_method.kl_weight == posterior._state.approximation.kl_weight < 1


def test_it_holds_the_length_of_the_run_that_was_kept():
    method, until = MCLMC(chains=2, warmup=20, draws=10), Until(ess=1)
    posterior = assert_repeats(SMALL, *sine(40), method, until=until)
    steps = posterior.to_arviz().sample_stats["n_steps"]
    assert (steps == posterior.resolved_method.steps).all()


def test_a_given_value_is_kept_though_trials_favour_another():
    method = Dropout(rate=0.9, trials=(0.01, 0.9), steps=20, warm_start=200)
    assert quiet_fit(SMALL, *sine(40), method).resolved_method.rate == 0.9


def test_a_changed_value_drops_the_trials_that_it_outdates():
    traits = Traits(40, 30, 25, is_network=True, depth=1, learns_noise=True, hidden_units=8)
    assert dataclasses.replace(Dropout().resolved(traits), rate=0.3).resolved(traits).trials == (
        0.3,
    )
    assert dataclasses.replace(MCLMC().resolved(traits), steps=20).resolved(traits).trials == (13,)


def test_a_subclass_keeps_its_own_state():
    class Tagged(MAP):
        def __init__(self, tag):
            super().__init__(steps=5, starts=1, rounds=1, polish=False)
            object.__setattr__(self, "tag", tag)

    ran = quiet_fit(SMALL, *sine(40), Tagged("mine")).resolved_method
    assert (type(ran), ran.tag, ran.optimizer) == (Tagged, "mine", "adam")


def test_a_wide_network_shows_its_batches_rate_and_noise():
    traits = Traits(rows=60_000, dim=400_000, weights=400_000, is_network=True, depth=2)
    found = SVI().resolved(traits)
    assert (found.epochs, found.batch_size, found.learning_rate) == (20, 128, 0.001)
    assert found.reuse_noise and not MAP().resolved(traits).polish
    assert NUTS().resolved(traits).target_accept > NUTS().resolved(Traits(9, 2, 2)).target_accept


@pytest.mark.parametrize("method", [MAP, Laplace, SWAG, SVI, IVON, Dropout])
def test_hidden_layers_take_minibatches_of_a_large_table(method):
    def resolved(rows, depth=2, **options):
        traits = Traits(rows, 1500, 1490, is_network=True, depth=depth)
        return method(**options).resolved(traits)

    small, large, huge = resolved(2000), resolved(10_000), resolved(1_000_000)
    assert (small.batch_size, large.batch_size, huge.batch_size) == (None, 512, 512)
    assert small.steps < large.steps < huge.steps <= 10 * large.steps
    assert resolved(10_000, batch_size=None).steps == small.steps
    assert resolved(10_000, steps=7).steps == 7
    assert resolved(4000, depth=0).batch_size is None


def test_fewer_starts_and_rounds_shorten_the_evidence_search():
    def gradients(**options):
        method = MAP(steps=50, polish=False, **options)
        return quiet_fit(MLP((3,)), *linear(), method).gradient_evaluations

    assert gradients(starts=1, rounds=1) == 51
    assert gradients(starts=3, rounds=1) == 3 * 51 < gradients(starts=3, rounds=2)
