"""What a comparison adds to tell methods apart, and what it then advises."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from cases import QUICK, ROUGH, exact_linear_posterior, linear, quiet_fit, with_ones
from test_verdicts import CONJUGATE, Shrunk

from ppl_mlp import MLP, NUTS, Diagnosis, Laplace, compare
from ppl_mlp.comparison import baselines, report
from ppl_mlp.comparison.figures import Distances, Figures
from ppl_mlp.comparison.losses import row_losses
from ppl_mlp.comparison.pooling import Design, Pool
from ppl_mlp.comparison.recommendation import recommend
from ppl_mlp.comparison.scoring import Entry
from ppl_mlp.comparison.standing import grouped, standing
from ppl_mlp.findings import Finding
from ppl_mlp.inference import Draws
from ppl_mlp.prediction.neighbours import far_rows, joint_gain
from ppl_mlp.rows import Rows


@pytest.fixture(scope="module")
def study():
    """Right methods pass by a wide margin, whatever the seed.

    With so many rows, each predictive check's tolerance is over three standard errors. With so many
    inputs, a trial's coverage has an sd of 5%. The test rows have a little less noise.
    """
    methods = {
        "nuts": NUTS(warmup=100, draws=250, warm_start=200),
        "exact": Shrunk(1),
        "narrow": Shrunk(0.2),
    }
    options = {"check": True, "baselines": True, "standardize": False, "progress": False}
    X, y = linear(800, inputs=20)
    # The trees spend most of their time binning inputs that have many values.
    X, y = X.round(1), y + (X.round(1) - X) @ np.linspace(-1, 2, 20)
    options["test"] = linear(100, inputs=20, noise=0.4, seed=1000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(baselines, "_TREES", (20, 60))
        return compare(CONJUGATE, X, y, methods=methods | {"map": QUICK["map"]}, **options)


@pytest.fixture(scope="module")
def reported(study, tmp_path_factory):
    """The report's page, and the axes of its pictures."""
    path, pictures = tmp_path_factory.mktemp("report") / "report.html", []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "_svg", lambda ax: pictures.append(ax) or "")
        study.report(path)
    return path.read_text("utf-8"), pictures


def test_a_sound_method_is_recommended_first(study, reported):
    assert re.match(r"Use (nuts|exact) \(", study.summary)
    assert "narrow holds a known truth at only" in study.summary
    assert "map has no epistemic uncertainty" in study.summary
    page, _ = reported
    assert page.index(study.summary[:8]) < page.index("<table")
    assert re.search("Sound: (nuts, exact|exact, nuts)", page)
    assert "Usable predictions, with bands that are too narrow" in page
    assert "predictive checks of nuts" in page
    assert f"The columns that {study.summary.split()[1]} relies on" in page
    assert re.search(r"<strong>Use \w+ \([\d.]+ s\)\.</strong>", page)
    leading, _, folded = page.partition("<details>")
    assert leading.index(">verdict<") < leading.index(">held-out log density<")
    assert "CRPS</th>" in folded and "CRPS</th>" not in leading


def test_the_report_gives_all_bands_one_scale(reported):
    _, pictures = reported
    bands = [ax for ax in pictures if "other inputs held" in ax.get_xlabel()]
    assert len(bands) == 4
    assert len({ax.get_ylim() for ax in bands}) == 1


NOISE = np.tile([1.0, -1.0], 50)
MIXED = pd.DataFrame({"r_hat": [1.0], "ess": [900.0]}, ["all"])


@cache
def shell(hidden):
    """A posterior of which only the model is used."""
    return quiet_fit(MLP(hidden, likelihood="gaussian"), *linear(), ROUGH["map"])


def made_up(label, seconds=1.0, loss=0.0, spread=None, temperature=1.0, finding=None, hidden=()):
    """An entry with these figures. Any `loss` has a paired standard error of 0.01.

    It is a sampler whose chains have mixed, unless its label is "exact".
    """
    posterior, is_sampler = shell(hidden), label != "exact"
    kind = "chains" if is_sampler else "independent"
    found = replace(posterior._state.approximation, kind=kind, temperature=temperature)
    posterior = replace(
        posterior,
        _state=replace(posterior._state, approximation=found),
        _diagnosis=Diagnosis(
            records=(finding,) if finding else (), table=MIXED if is_sampler else None
        ),
    )
    figures = Figures(lpd=-loss, seconds=seconds, draws=1000)
    figures.distances = {None: Distances(spread=spread, spread_far=1.0)} if spread else {}
    log_probs = -loss + 0.1 * np.sign(loss) * NOISE
    return Entry(label, posterior.method, posterior, log_probs=log_probs, figures=figures)


def advice(first, *others):
    first.is_reference = bool(first.figures.distances)
    for entry in others:
        entry.reference = first if entry.figures.distances else None
    pool = Pool([first, *others], Design(1, 0.25, True, [None]))
    return " ".join(recommend(pool.ranked(), pool)[1])


@pytest.mark.parametrize(
    ("seconds", "quick", "chosen", "why"),
    [
        (60, {}, "quick", "It is as good as nuts, and saves 59 s"),
        (1.2, {}, "nuts", "You could equally use quick"),
        (60, {"loss": 0.03}, "nuts", "predicts worse than nuts, by 0.03"),
        (60, {"temperature": 0.3}, "nuts", "its posterior is tempered"),
        (60, {"temperature": 0.3, "loss": -0.01}, "nuts", "its posterior is tempered"),
        (60, {"spread": 0.63}, "nuts", "quick has 0.63 times the reference's"),
        (0.5, {"loss": -0.03}, "quick", "nuts is sound too, but predicts worse"),
    ],
)
def test_time_decides_only_among_equals_and_where_it_matters(seconds, quick, chosen, why):
    other = made_up("quick", **{"loss": 0.01, "spread": 1} | quick)
    told = advice(made_up("nuts", seconds, spread=1), other)
    assert told.startswith(f"Use {chosen} ") and why in told


def test_a_rough_sampler_vouches_for_nothing_and_no_other_is_asked_for():
    diverged = Finding.fault("divergences", grave=True, share=0.5, setting=None)
    nuts = made_up("nuts", spread=1, finding=diverged)
    exact = made_up("exact", spread=1)
    told = advice(nuts, exact)
    assert standing(exact).verdict == "unchecked"
    assert "remarks below on nuts, or pass check=True" in told and "a sampler" not in told
    assert "Add a sampler" in advice(made_up("exact"))
    assert advice(nuts).startswith("For predictions of new rows, use nuts.")
    assert grouped([nuts])[0].startswith("Usable predictions")
    stuck = made_up("nuts", finding=Finding.fault("too_short", grave=True))
    assert advice(stuck).startswith("No method holds up")
    assert grouped([stuck]) == ["Not to be trusted: nuts."]


def test_a_reference_that_misses_known_truths_blames_a_network_and_not_the_sampler():
    for hidden, is_blamed in [((), False), ((2,), True)]:
        nuts = made_up("nuts", spread=1, hidden=hidden)
        nuts.figures.truth_coverage, nuts.figures.truth_coverage_se = 0.5, 0.02
        assert ("the model is too stiff" in advice(nuts)) == is_blamed


def test_wins_and_losses_against_each_baseline_are_paired():
    nuts = made_up("nuts")
    nuts.losses = {"RMSE": 5 + NOISE, "CRPS": 5 + NOISE}
    trees = Entry("trees", None, log_probs=0.1 * NOISE - 1, figures=Figures(lpd=-1))
    trees.losses = {"RMSE": 4.9 + 1.1 * NOISE, "CRPS": 4.99 + 1.1 * NOISE}
    assert advice(nuts, trees).endswith(
        "depends on the score. Against trees, nuts wins on log density; loses on RMSE; "
        "is within noise on CRPS."
    )


def test_a_study_sets_its_choice_against_the_baselines(study):
    assert re.search(
        r"Against boosted_trees, \w+ wins on log density, RMSE and CRPS", study.summary
    )


def test_a_rows_losses_match_a_gaussians_closed_forms(study):
    X, y = linear(20, inputs=20)
    prediction = study.posteriors["map"].predict(X)
    z, normal = (y - prediction.mean) / prediction.std, scipy.stats.norm
    crps = prediction.std * (z * (2 * normal.cdf(z) - 1) + 2 * normal.pdf(z) - np.pi**-0.5)
    found = row_losses(prediction, pd.DataFrame(y, index=[7] * 20))
    np.testing.assert_allclose(found["RMSE"], (y - prediction.mean) ** 2)
    np.testing.assert_allclose(found["CRPS"], crps, atol=0.05)


def test_a_check_that_every_method_fails_blames_the_model_once():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 1))
    y = rng.gamma(0.5, np.exp(0.6 * X[:, 0]))
    methods = [QUICK["map"], QUICK["laplace"]]
    found = compare(MLP((), likelihood="gaussian"), X, y, methods=methods, progress=False)
    assert found.summary.startswith("Change the model: every fit fails the same predictive check")
    assert found.summary.count("Try likelihood=") == 1


class Widened:
    """A sampler's draws, moved four times as far from their mean."""

    def run(self, target, *, generator, progress):
        draws = NUTS(warmup=100, draws=100).run(target, generator=generator, progress=progress)
        centre = draws.positions.mean((0, 1))
        return Draws(centre.lerp(draws.positions, 4).flatten(0, 1)[None], kind="independent")


def test_a_posterior_that_is_too_wide_for_a_task_is_not_recommended():
    X, y = linear(1000, inputs=2)
    tasks = pd.DataFrame({"a": y, "b": X[:, 0] + np.random.default_rng(1).normal(size=1000) > 0})
    methods = {"nuts": NUTS(warmup=200, draws=200), "wide": Widened()}
    found = compare(MLP((), prior="normal"), X, tasks, methods=methods, progress=False)
    assert found.table.loc["wide", "spread[a]"] == pytest.approx(4, rel=0.15)
    advice = found.summary.splitlines()[0]
    assert advice.startswith("Use nuts")
    assert re.search(r"wide has \d\.\d times the reference's epistemic sd\[[ab]\]", advice)


def test_every_method_faces_the_same_truths(study):
    table = study.table
    assert table.loc["exact", "truth_coverage"] == pytest.approx(
        table.loc["nuts", "truth_coverage"], abs=0.03
    )
    assert table.loc["narrow", "spread_far"] == pytest.approx(0.2, rel=0.15)
    assert table.loc[["exact", "narrow"], "verdict"].tolist() == ["good", "too narrow"]
    assert table.loc["linear", "lpd"] > table.loc["boosted_trees", "lpd"]


def test_the_joint_log_density_matches_the_closed_form():
    X, y = linear(rows=25, inputs=2)
    state = quiet_fit(CONJUGATE, X[5:], y[5:], Laplace(draws=20_000), standardize=False)._state
    mean, precision, _ = exact_linear_posterior(with_ones(X[5:]), y[5:], 1.0, 0.5)
    design = with_ones(X[:5])
    covariance = design @ np.linalg.solve(precision, design.T) + 0.25 * np.eye(5)
    joint = scipy.stats.multivariate_normal(design @ mean, covariance).logpdf(y[:5])
    apart = scipy.stats.norm(design @ mean, np.diag(covariance) ** 0.5).logpdf(y[:5]).sum()
    found = joint_gain(state, Rows(torch.tensor(X[:5]), torch.tensor(y[:5])))
    assert found == pytest.approx((joint - apart) / 5, abs=0.003)


def test_far_rows_lie_in_gaps_and_beyond_the_edges():
    x = np.r_[np.linspace(-3, -1, 40), np.linspace(1, 3, 40)][:, None]
    far = far_rows(quiet_fit(MLP(()), x, x[:, 0], QUICK["map"], standardize=False)._state).x.abs()
    assert ((far < 1) | (far > 3)).all()
    assert (far < 1).double().mean() > 0.5


@pytest.mark.parametrize("kind", ["steps", "classes", "counts", "tasks"])
def test_baselines_take_every_kind_of_target(kind, monkeypatch):
    monkeypatch.setattr("ppl_mlp.comparison.baselines._TREES", (20, 60))
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (300, 2)).round(2)
    bump = (np.abs(X[:, 0]) < 0.5).astype(int)
    y, likelihood = {
        "steps": (bump + 0.1 * rng.normal(size=300), "auto"),
        "classes": (np.array(["a", "b", "c"])[bump + (X[:, 1] > 0)], "auto"),
        "counts": (rng.poisson(1 + 9 * bump), "poisson"),
        "tasks": (pd.DataFrame({"a": bump + rng.normal(size=300), "b": bump > 0}), "auto"),
    }[kind]
    model = MLP((), prior="normal", likelihood=likelihood)
    table = compare(model, X, y, methods=[QUICK["map"]], baselines=True, progress=False).table
    assert table.index[0] == "boosted_trees"
    assert table.loc["boosted_trees", "lpd"] > table.loc["linear", "lpd"] + 0.3
    assert table["measure"].nunique() == 1


def test_without_a_sound_fit_a_lead_within_noise_does_not_beat_the_reference():
    rough = Finding.fault("few_chains", r_hat=2.0, enough=8, remedy=None)
    nuts = made_up("nuts", loss=0.005, spread=1.0, finding=rough)
    told = advice(nuts, made_up("quick", spread=1.0, finding=rough))
    assert told.startswith("For predictions of new rows, use nuts.")
