"""What a comparison adds to tell methods apart, and what it then advises."""

import re

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from cases import QUICK, exact_linear_posterior, linear, quiet_fit, with_ones
from test_verdicts import CONJUGATE, Shrunk

from ppl_mlp import MLP, NUTS, Laplace, UnreliableFitWarning, compare
from ppl_mlp.comparison import baselines, report
from ppl_mlp.comparison.losses import row_losses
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
        "nuts": NUTS(warmup=100, draws=500, warm_start=200),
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


def test_the_report_gives_all_bands_one_scale(reported):
    _, pictures = reported
    bands = [ax for ax in pictures if "other inputs held" in ax.get_xlabel()]
    assert len(bands) == 4
    assert len({ax.get_ylim() for ax in bands}) == 1


def test_a_faithful_method_is_recommended_first(study, reported):
    assert re.match(r"Use exact \(.*quickest", study.summary)
    assert re.search(r"narrow has 0\.\d\d times nuts's sd", study.summary)
    assert "map is a single point" in study.summary
    assert study.models["verdict"].tolist() == ["good"] and study.models["fit"].item() == "nuts"
    page, pictures = reported
    assert page.index(study.summary[:8]) < page.index("shaded tolerance") < page.index("<table")
    assert page.count("<figcaption>The model&#39;s predictive checks") == 1
    assert "The columns that exact relies on" in page
    leading, _, folded = page.partition("<details>")
    assert leading.index(">verdict<") < leading.index(">lpd<")
    assert "CRPS</th>" in folded and "CRPS</th>" not in leading
    labels = [each.get_text() for each in pictures[0].child_axes[0].get_yticklabels()]
    assert set(labels) == {"nuts (reference)", "exact", "narrow", "map"}


def test_a_study_prints_a_row_for_each_method_and_a_few_sentences(study):
    lines = str(study).splitlines()
    assert [line.split()[0] for line in lines[1:8]] == study.table.index.tolist()
    assert len(lines) <= 30 and max(map(len, lines)) <= 100


def test_a_wrong_model_is_blamed_once_and_its_samplers_are_not():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 1))
    y = rng.gamma(0.5, np.exp(0.6 * X[:, 0]))
    model, methods = MLP((), prior="normal", likelihood="gaussian"), [NUTS(draws=2000), Laplace()]
    with pytest.warns(UnreliableFitWarning, match="Do not trust the model"):
        found = compare(model, X, y, methods=methods, progress=False)
    assert found.table["verdict"].tolist() == ["good", "good"]
    assert found.models["verdict"].item() == "unreliable"
    assert "Try likelihood=" in found.models["finding"].item()
    assert found.summary.count("Try likelihood=") == 1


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


class Widened:
    """A sampler's draws, moved four times as far from their mean."""

    def run(self, target, *, generator, progress):
        draws = NUTS(warmup=100, draws=100).run(target, generator=generator, progress=progress)
        centre = draws.positions.mean((0, 1))
        return Draws(centre.lerp(draws.positions, 4).flatten(0, 1)[None], kind="independent")


def test_a_posterior_that_is_too_wide_for_a_task_is_not_recommended():
    X, y = linear(1000, inputs=2)
    tasks = pd.DataFrame({"a": y, "b": X[:, 0] + np.random.default_rng(1).normal(size=1000) > 0})
    methods = {"nuts": NUTS(warmup=200, draws=1000), "wide": Widened()}
    found = compare(MLP((), prior="normal"), X, tasks, methods=methods, progress=False)
    assert found.table.loc["wide", "spread[a]"] == pytest.approx(4, rel=0.15)
    assert found.summary.startswith("Use nuts") and found.table.loc["wide", "verdict"] == "too wide"
    assert re.search(r"wide has \d\.\d\d times nuts's sd for [ab]", found.summary)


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


def test_a_hinge_loss_is_not_said_to_tie_with_a_baselines_log_density(monkeypatch):
    monkeypatch.setattr(baselines, "_TREES", (20, 60))
    X, y = linear(100)
    model, methods = MLP((), likelihood="hinge"), [QUICK["map"]]
    summary = compare(model, X, y > 0, methods=methods, baselines=True, progress=False).summary
    assert "baseline" in summary and "on log density" not in " ".join(summary.split())
