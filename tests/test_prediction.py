"""Predictions: their shapes, units and labels, and the mixture behind them."""

import functools
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.special
import scipy.stats
import torch
from cases import QUICK, ROUGH, linear, mostly_slow, quiet_fit, sine
from sklearn.datasets import load_iris
from test_compatibility import SHORT
from undiagnosed import state_of

from ppl_mlp import MLP, likelihoods
from ppl_mlp.inference.names import METHODS

SMALL = MLP((6,))
SQUARE = np.random.default_rng(0).normal(size=(10, 10))


@functools.cache
def of_square(method, outputs):
    short = replace(ROUGH["smc"], steps=1) if method == "smc" else SHORT[method]
    return state_of(SMALL, SQUARE, SQUARE[:, :outputs], short)


def test_every_named_method_is_in_the_shared_tests():
    assert set(QUICK) == set(METHODS.classes) - {"prior_predictive"}


@pytest.mark.parametrize("method", mostly_slow(QUICK, set(QUICK) - {"smc", "nuts", "hmc"}))
def test_default_intervals_cover_and_the_noise_is_recovered(method):
    posterior = quiet_fit(MLP((10,)), *sine(300), method)
    x = np.linspace(-3, 3, 100)
    prediction, truth = posterior.predict(x), scipy.stats.norm(np.sin(x), 0.2)
    low, high = prediction.interval(0.9)
    assert 0.85 < np.mean(truth.cdf(high) - truth.cdf(low)) < 0.95
    assert np.median(prediction.aleatoric_std) == pytest.approx(0.2, rel=0.25)
    assert posterior.diagnose().verdict != "unreliable"


@pytest.mark.parametrize("method", mostly_slow(["map", "laplace", "svi", "nuts"], ["map", "svi"]))
def test_each_output_gets_its_own_noise(method):
    x, clean = sine(300, noise=0)
    y = clean[:, None] + np.random.default_rng(1).normal(size=(300, 2)) * [0.05, 0.5]
    prediction = state_of(MLP((8,)), x, y, method).predict(x)
    np.testing.assert_allclose(prediction.aleatoric_std.mean(0), [0.05, 0.5], rtol=0.25)


def test_summaries_are_those_of_the_mixture():
    x, y = sine(40)
    y = 100 + 30 * y
    posterior = quiet_fit(SMALL, x, y, QUICK["nuts"])
    prediction = posterior.predict(2 * x)
    noise = posterior.draws["noise"].reshape(-1, 1) * y.std()
    mixture = scipy.stats.norm(prediction.function_draws, noise)
    log_prob = scipy.special.logsumexp(mixture.logpdf(y), axis=0, b=1 / len(noise))
    np.testing.assert_allclose(prediction.log_prob(y), log_prob, rtol=1e-5)
    np.testing.assert_allclose(prediction.mean, prediction.function_draws.mean(0))
    np.testing.assert_allclose(prediction.epistemic_std, prediction.function_draws.std(0))
    for level in (0.001, 0.3, 0.95):
        np.testing.assert_allclose(
            mixture.cdf(prediction.quantile(level)).mean(0), level, rtol=1e-4
        )
    samples = prediction.sample(20_000, seed=1)
    np.testing.assert_allclose(samples.std(0), prediction.std, rtol=0.04)
    np.testing.assert_array_equal(prediction.sample(3, seed=2), prediction.sample(3, seed=2))


def test_a_sample_is_one_function_across_rows():
    model = MLP((6,), likelihood=likelihoods.Gaussian(0.05))
    prediction = state_of(model, *sine(20), QUICK["laplace"]).predict([[20.0], [20.0]])
    assert np.corrcoef(prediction.sample(200).T)[0, 1] > 0.9


def test_fixed_noise_is_in_the_users_units():
    X, y = linear()
    model = MLP((), likelihood=likelihoods.Gaussian(noise=[7.0, 0.2]))
    posterior = quiet_fit(model, X, np.column_stack([1e3 * y + 1e6, y]), SHORT["map"])
    np.testing.assert_allclose(posterior.predict(X[:1]).std, [[7.0, 0.2]], rtol=1e-5)
    assert posterior.model.likelihood == model.likelihood


def test_changing_units_changes_nothing_else():
    X, y = linear()
    plain = state_of(MLP(()), X, y, QUICK["laplace"]).predict(X)
    scaled = state_of(MLP(()), 1e9 + 50 * X, 1e-4 * y - 3, QUICK["laplace"]).predict(1e9 + 50 * X)
    np.testing.assert_allclose((scaled.mean + 3) * 1e4, plain.mean, atol=1e-2)
    np.testing.assert_allclose(
        scaled.log_prob(1e-4 * y - 3), plain.log_prob(y) + np.log(1e4), atol=1e-2
    )


@pytest.mark.parametrize("method", ["map", "svi", "mclmc"])
def test_every_form_of_y_gives_one_fit(method):
    x, y = sine(30)
    forms = [
        (x, y),
        (x[:, 0], y[:, None]),
        (pd.DataFrame(x), pd.Series(y)),
        (torch.tensor(x), y.tolist()),
    ]
    means = [state_of(SMALL, *form, SHORT[method]).predict(x).mean for form in forms]
    assert means[0].shape == (30,)
    for mean in means[1:]:
        np.testing.assert_array_equal(mean, means[0])


@pytest.mark.parametrize("method", QUICK)
@pytest.mark.parametrize("outputs", [1, 2, 10])
def test_shapes_hold_also_when_rows_equal_outputs(method, outputs):
    X, state = SQUARE, of_square(method, outputs)
    for rows in (1, outputs, 7):
        prediction, shape = state.predict(X[:rows]), (rows, outputs)[: 1 + (outputs > 1)]
        assert (
            prediction.mean.shape == prediction.std.shape == prediction.interval()[0].shape == shape
        )
        assert prediction.function_draws.shape[1:] == shape
        assert prediction.sample(3).shape == (3, *shape)
        assert prediction.log_prob(X[:rows, :outputs]).shape == (rows,)


@pytest.mark.parametrize("method", QUICK)
def test_a_rows_summaries_do_not_depend_on_the_others(method):
    together, alone = (of_square(method, 1).predict(x) for x in (SQUARE, SQUARE[4:5]))
    assert alone.std[0] == pytest.approx(together.std[4], rel=1e-10)
    assert alone.quantile(0.1)[0] == pytest.approx(together.quantile(0.1)[4], rel=1e-7)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in Linux's units")
@pytest.mark.slow
def test_many_rows_are_predicted_in_bounded_memory():
    code = """
import resource, numpy as np, ppl_mlp
x = np.linspace(-3, 3, 100_000)
for method in (ppl_mlp.Laplace(), ppl_mlp.SVI(draws=2000)):
    posterior = ppl_mlp.fit(ppl_mlp.MLP((4,)), x[::999], np.sin(x[::999]), method=method)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert np.isfinite(posterior.predict(x).std).sum() == 100_000
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    assert grown < 600_000, grown  # KiB. All the draws at once would take 1.6 GB.
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_columns_match_by_name():
    X, y = linear()
    frame = pd.DataFrame(X, columns=list("abc"))
    posterior = quiet_fit(SMALL, frame, y, SHORT["map"])
    shuffled = frame[list("cab")].assign(extra="text")
    np.testing.assert_array_equal(posterior.predict(shuffled).mean, posterior.predict(X).mean)
    with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
        posterior.predict(frame.drop(columns="b"))


@pytest.mark.parametrize("method", QUICK)
@pytest.mark.parametrize("classes", [2, 3])
def test_classes_come_back_as_the_users_labels(method, classes):
    iris = load_iris()
    X, y = iris.data[::-1][: 50 * classes], iris.target_names[iris.target][::-1][: 50 * classes]
    X, y = X[::2], y[::2]
    prediction = state_of(SMALL, X, y, QUICK[method]).predict(X)
    assert prediction.classes.tolist() == sorted(set(y))
    assert np.mean(prediction.labels == y) > 0.9
    np.testing.assert_allclose(prediction.probs, prediction.function_draws.mean(0))
    np.testing.assert_allclose(prediction.probs.sum(1), 1)
    np.testing.assert_allclose(
        np.exp(prediction.log_prob(y)), prediction.probs[y[:, None] == prediction.classes]
    )
    within = scipy.stats.entropy(prediction.function_draws, axis=2).mean(0)
    np.testing.assert_allclose(prediction.entropy, scipy.stats.entropy(prediction.probs, axis=1))
    np.testing.assert_allclose(
        prediction.mutual_information, prediction.entropy - within, atol=1e-9
    )
    assert set(prediction.sample(5).ravel()) == set(y)


def test_a_class_without_training_rows_can_be_declared():
    X, y = linear()
    model = MLP((), likelihood=likelihoods.Categorical(classes=["up", "down", "flat"]))
    prediction = state_of(model, X, np.where(y > 0, "up", "down"), SHORT["laplace"]).predict(X)
    assert prediction.classes.tolist() == ["up", "down", "flat"]
    assert np.isfinite(prediction.log_prob(["flat"] * len(X))).all()
