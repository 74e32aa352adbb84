"""What a comparison adds to tell methods apart, and what it then advises."""

import re

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from cases import QUICK, exact_linear_posterior, linear, quiet_fit, with_ones
from test_verdicts import CONJUGATE, Shrunk

from ppl_mlp import MLP, NUTS, Laplace, compare
from ppl_mlp.analysis.joint import far_rows, joint_gain
from ppl_mlp.data.batch import Batch
from ppl_mlp.inference import Draws


@pytest.fixture(scope="module")
def study():
    methods = {"nuts": NUTS(), "exact": Shrunk(1), "narrow": Shrunk(0.2), "map": "map"}
    options = {"check": True, "baselines": True, "standardize": False, "progress": False}
    return compare(CONJUGATE, *linear(200, inputs=8), methods=methods, **options)


def test_the_cheapest_sound_method_is_recommended_first(study, tmp_path):
    assert study.summary.startswith("Use exact, the cheapest method that holds up")
    assert "narrow holds a known truth at only" in study.summary
    assert "map has no epistemic uncertainty" in study.summary
    study.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.index("Use exact") < page.index("<table")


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
    found = joint_gain(state, Batch(torch.tensor(X[:5]), torch.tensor(y[:5])))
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
    X = rng.uniform(-1, 1, (300, 2))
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
