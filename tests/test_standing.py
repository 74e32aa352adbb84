"""Verdicts and advice, on figures that are built by hand."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from cases import ROUGH, linear, quiet_fit

from ppl_mlp import MCLMC, MLP, NUTS, SGHMC, SVI, Diagnosis
from ppl_mlp.comparison import summary
from ppl_mlp.comparison.figures import Figures, Scores
from ppl_mlp.comparison.pooling import Design, Pool
from ppl_mlp.comparison.reference import AWAY, NEAR
from ppl_mlp.comparison.scoring import Entry
from ppl_mlp.comparison.standing import best_sampled, model_standing, standing
from ppl_mlp.diagnostics.equivalence import Discrepancy, Estimate
from ppl_mlp.findings import Finding

NOISE = np.tile([1.0, -1.0], 50)
METHODS = {"nuts": NUTS(), "mclmc": MCLMC(), "sghmc": SGHMC(), "svi": SVI()}
DIVERGED = Finding.fault("divergences", share=0.02, setting=None)
STUCK = Finding.fault("too_short", grave=True)
WRONG_MODEL = Finding.fault("nonlinear", input="a", share=0.5, p=0.0001, is_indicator=False)


@cache
def shell():
    return quiet_fit(MLP((), likelihood="gaussian"), *linear(), ROUGH["map"])


def off_by(shift=0.0, spread=1.0, noise=0.02):
    log = math.log(spread)
    return Discrepancy(Estimate(shift**2, noise / 4), Estimate(log, noise), Estimate(log**2, 0.0))


def made_up(label, seconds=1.0, loss=0.0, near=None, far=None, finding=None, **options):
    """An entry with these figures. Any `loss` has a paired standard error of 0.01."""
    kind = "independent" if label == "svi" else "chains"
    temperature = options.pop("temperature", 1.0)
    found = replace(shell()._state.approximation, kind=kind, temperature=temperature)
    checks = pd.DataFrame({"passed": [True]})
    posterior = replace(
        shell(),
        _state=replace(shell()._state, approximation=found),
        _diagnosis=Diagnosis(records=(finding,) if finding else (), checks=checks),
    )
    figures = Figures(lpd=-loss, seconds=seconds, **{"draws": 1000} | options)
    log_probs = -loss + 0.1 * np.sign(loss) * NOISE
    entry = Entry(label, METHODS.get(label), posterior, log_probs=log_probs, figures=figures)
    entry.discrepancies = {(None, NEAR): near or off_by(), (None, AWAY): far or off_by()}
    return entry


def verdicts(reference, *others):
    reference.is_reference, reference.measured = True, list(others)
    for entry in others:
        entry.reference = reference
    return [standing(entry).verdict for entry in (reference, *others)]


def advice(*entries):
    verdicts(*(entry for entry in entries if entry.posterior))
    pool = Pool(entries, Design(1, 0.25, True, [None]))
    chosen, told = summary.recommended(ranked := pool.ranked(), pool)
    parts = (summary.on_methods, summary.on_baselines)
    return " ".join([told, *(line for part in parts for line in part(ranked, chosen, pool))])


@pytest.mark.parametrize(
    ("figures", "verdict"),
    [
        ({}, "good"),
        ({"near": off_by(0.15, 1.05)}, "good"),
        ({"near": off_by(0.3)}, "rough"),
        ({"near": off_by(spread=0.8)}, "too narrow"),
        ({"far": off_by(spread=1.4)}, "too wide"),
        ({"near": off_by(0.4, 1.15), "far": off_by(0.4, 0.4)}, "too narrow"),
        ({"near": off_by(noise=0.2)}, "unchecked"),
        ({"near": off_by(spread=1.1)}, "unchecked"),
        ({"draws": 40}, "unchecked"),
        ({"draws": 1}, "too narrow"),
        ({"finding": WRONG_MODEL}, "good"),
        ({"finding": DIVERGED}, "good"),
        ({"finding": DIVERGED, "near": off_by(noise=0.2)}, "rough"),
        ({"finding": STUCK, "near": off_by(noise=0.2)}, "unreliable"),
        ({"truth_coverage": 0.5, "truth_coverage_se": 0.01}, "good"),
        ({"truth_coverage": 0.9, "truth_coverage_se": 0.01, "draws": 40}, "unchecked"),
    ],
)
def test_a_sound_reference_decides_a_methods_verdict(figures, verdict):
    assert verdicts(made_up("nuts", finding=WRONG_MODEL), made_up("custom", **figures)) == [
        "good",
        verdict,
    ]


@pytest.mark.parametrize(
    "reference",
    [
        lambda: made_up("nuts", finding=DIVERGED),
        lambda: made_up("nuts", finding=STUCK),
        lambda: made_up("nuts", temperature=2.0),
        lambda: made_up("sghmc"),
        lambda: made_up("svi"),
    ],
)
def test_without_a_sound_reference_the_known_truths_are_the_evidence(reference):
    coverages = (0.9, 0.5, 1.0)
    checked = [made_up("custom", truth_coverage=c, truth_coverage_se=0.02) for c in coverages]
    own, *found = verdicts(reference(), made_up("custom"), *checked)
    assert own != "good" and found == ["unchecked", "good", "too narrow", "unchecked"]


def test_bands_that_miss_a_known_truth_away_from_the_data_are_too_narrow():
    near = {"truth_coverage": 0.9, "truth_coverage_se": 0.02, "truth_far_se": 0.05}
    assert standing(made_up("svi", truth_far=0.3, **near)).verdict == "too narrow"
    assert "weaker evidence than a sound reference" in advice(made_up("svi", truth_far=0.9, **near))


def test_among_ties_a_faulted_model_is_not_recommended():
    line, net = made_up("nuts", 0.1), made_up("mclmc", 9.0)
    line.model, net.model, line.is_reference, net.is_reference = "line", "net", True, True
    pool = Pool([line, net], Design(1, 0.25, True, [None]))
    assert summary.recommended(pool.ranked(), pool, ["line"])[0] is net
    assert "itself is faulted" in summary.recommended(pool.ranked(), pool, ["line", "net"])[1]


def test_a_doubtful_reference_shows_only_gross_differences_until_another_sampler_agrees():
    def found(*more):
        others = (made_up("svi", near=off_by(spread=each)) for each in (0.8, 0.3))
        return verdicts(made_up("nuts", finding=DIVERGED), *others, *more)

    assert found() == ["rough", "unchecked", "too narrow"]
    assert found(made_up("mclmc")) == ["good", "too narrow", "too narrow", "good"]


def test_a_reference_with_much_monte_carlo_error_is_unchecked():
    noisy = {"far": off_by(noise=0.3)}
    assert verdicts(made_up("nuts", **noisy), made_up("mclmc", **noisy)) == ["unchecked"] * 2


def test_a_tempered_fit_is_described_as_tempered():
    hot = made_up("mclmc", temperature=3.0, near=off_by(spread=1.4))
    assert "mclmc is tempered (temperature 3) and has 1.40 times nuts's sd" in advice(
        made_up("nuts"), hot
    )
    assert standing(hot).verdict == "too wide"
    misfit = Finding.fault("tempered_misfit", grave=True, tempering="temperature 0.5")
    cold = made_up("mclmc", temperature=0.5, near=off_by(spread=0.7), finding=misfit)
    assert verdicts(made_up("nuts", finding=WRONG_MODEL), cold) == ["good", "too narrow"]
    alone = made_up("mclmc", temperature=3.0, truth_coverage=0.9, truth_coverage_se=0.01)
    assert standing(alone).verdict == "rough"


def test_a_model_is_judged_by_its_best_sampled_fit():
    fits = made_up("nuts"), made_up("mclmc", finding=WRONG_MODEL), made_up("svi", loss=-1)
    assert verdicts(*fits) == ["good"] * 3 and best_sampled(fits) is fits[0]
    assert [model_standing(each).verdict for each in fits[:2]] == ["good", "rough"]
    for finding in (None, WRONG_MODEL):
        assert model_standing(made_up("svi", finding=finding)).verdict == "unchecked"
    fits[0].figures.scores = {None: Scores(coverage=0.6, overconfidence_p=1e-4)}
    assert model_standing(fits[0]) == (
        "rough",
        "Its 90% intervals cover only 60% of the test rows.",
    )
    assert standing(fits[0]).verdict == "good"


@pytest.mark.parametrize(
    ("quick", "chosen", "why"),
    [
        ({}, "mclmc", "the quickest method that is shown to give the posterior"),
        ({"loss": 0.015}, "mclmc", "mclmc is within 0.2 sd and 10% of nuts"),
        ({"loss": 0.05}, "nuts", "the quickest best-scoring method"),
        ({"near": off_by(spread=0.63)}, "nuts", "mclmc has 0.63 times nuts's sd near the data"),
        ({"near": off_by(0.5), "loss": -0.05}, "nuts", "It predicts better than nuts, by 0.05"),
    ],
)
def test_the_quickest_of_the_faithful_methods_that_tie_is_recommended(quick, chosen, why):
    told = advice(made_up("nuts", 60), made_up("mclmc", **quick))
    assert told.startswith(f"Use {chosen} ") and why in told


def test_without_a_faithful_method_the_advice_says_how_to_learn_more():
    told = advice(made_up("nuts", loss=0.005, near=off_by(noise=0.3)), made_up("svi", draws=1))
    assert told.startswith(
        "No method is shown to give the posterior. For predictions alone, use nuts"
    )
    assert "run nuts longer" in told
    assert "None is fit to use" in advice(made_up("nuts", finding=STUCK))


def test_wins_and_losses_against_each_baseline_are_paired():
    nuts = made_up("nuts")
    nuts.losses = {"RMSE": 5 + NOISE, "CRPS": 5 + NOISE}
    trees = Entry("trees", None, log_probs=0.1 * NOISE - 1, figures=Figures(lpd=-1))
    trees.losses = {"RMSE": 4.9 + 1.1 * NOISE, "CRPS": 4.99 + 1.1 * NOISE}
    assert advice(nuts, trees).endswith(
        "depends on the score. Against trees, nuts wins on log density; loses on RMSE; "
        "ties on CRPS."
    )


def test_a_sure_gain_of_next_to_nothing_does_not_make_a_model_worth_having():
    line = Entry("linear", None, log_probs=np.full(100, -0.002), figures=Figures(lpd=-0.002))
    assert "A baseline may serve as well" in advice(made_up("nuts"), line)


@pytest.mark.parametrize("splits", [2, 3, 10])
def test_equal_methods_differ_in_about_one_study_of_twenty(splits):
    rng, design = np.random.default_rng(0), Design(splits, 0.0, False, [None] * splits)
    signs = [design.mean(list(rng.normal(size=(splits, 5)))).sign for _ in range(1000)]
    assert np.mean(np.abs(signs)) == pytest.approx(0.05, abs=0.025)
