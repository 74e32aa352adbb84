"""The test of equivalence, on draws whose true means and sds are known."""

import numpy as np
import pytest
import scipy.signal

from ppl_mlp.diagnostics.equivalence import SHIFT, SPREAD, Discrepancy, Moments

MIXING = np.random.default_rng(0).normal(size=(6, 40))
MIXING /= np.linalg.norm(MIXING, axis=0)


def chains(rng, shape=(4, 500), shift=0.0, scale=1.0, memory=0.0):
    """Forty standard normal quantities that share six sources, each an autoregression."""
    noise = rng.normal(size=(shape[0], shape[1] + 200, 6)) * (1 - memory**2) ** 0.5
    sources = scipy.signal.lfilter([1], [1, -memory], noise, axis=1)[:, 200:]
    return Moments.of(shift + scale * (sources @ MIXING))


def repeated(count=100, **ours):
    rng = np.random.default_rng(1)
    return [Discrepancy.of(chains(rng, **ours), chains(rng)) for _ in range(count)]


def test_the_shift_is_net_of_monte_carlo_error():
    """The noise of these 40 effective draws alone would add 0.025 to the squared shift."""
    found = repeated(300, shift=0.1, shape=(8, 50), memory=0.8)
    assert np.mean([each.squared_shift.value for each in found]) == pytest.approx(0.01, abs=0.005)


@pytest.mark.parametrize("scale", [0.5, 2.0])
def test_the_spread_is_the_ratio_of_sds(scale):
    (found,) = repeated(1, scale=scale)
    assert found.spread == pytest.approx(scale, rel=0.05)
    assert found.in_tolerances(-1)["too narrow" if scale < 1 else "too wide"] > 5


def test_equal_fits_are_shown_to_agree():
    assert all(each.is_within_tolerance for each in repeated(20))


@pytest.mark.parametrize("error", [{"shift": SHIFT}, {"scale": SPREAD}, {"scale": 1 / SPREAD}])
def test_a_fit_at_the_tolerance_seldom_passes_and_seldom_fails(error):
    found = repeated(200, memory=0.5, **error)
    assert np.mean([each.is_within_tolerance for each in found]) < 0.12
    assert np.mean([max(each.in_tolerances(-1).values()) > 1 for each in found]) < 0.12


def test_a_noisy_fit_is_shown_neither_to_agree_nor_to_differ():
    found = repeated(shape=(4, 100), memory=0.96)  # This leaves about 8 effective draws.
    assert np.mean([each.is_within_tolerance for each in found]) < 0.05
    assert np.mean([max(each.in_tolerances(-1).values()) > 1 for each in found]) < 0.1


def test_sds_that_err_both_ways_do_not_cancel():
    (found,) = repeated(1, scale=np.tile([0.7, 1 / 0.7], 20))
    assert found.spread == pytest.approx(1, abs=0.05)
    assert found.in_tolerances(-1)["uneven"] > 1


def test_chains_in_different_modes_are_no_precise_reference():
    rng = np.random.default_rng(0)
    together = rng.normal(size=(4, 500, 10))
    apart = together + rng.normal(size=(4, 1, 10))
    assert Discrepancy.of_noise(Moments.of(together)).is_within_tolerance
    assert not Discrepancy.of_noise(Moments.of(apart)).is_within_tolerance


def test_a_constant_quantity_is_left_out_and_a_point_has_no_spread():
    draws = np.dstack([np.random.default_rng(0).normal(size=(4, 500)), np.ones((4, 500))])
    assert Discrepancy.of(Moments.of(draws), Moments.of(draws)).spread == pytest.approx(1)
    assert Discrepancy.of(Moments.of(draws[:1, :1]), Moments.of(draws)).spread == 0
    assert Discrepancy.of(Moments.of(draws[..., 1:]), Moments.of(draws[..., 1:])) is None
