"""One comparison on many tables, and what else a paper or a lesson needs."""

import inspect

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from cases import QUICK, ROUGH, linear, quiet_fit, sine
from scipy import stats
from sklearn import metrics

from ppl_mlp import HMC, MLP, SVI, benchmark, compare, plots
from ppl_mlp.comparison.ranks import Ranking

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MODEL, NAME = MLP((), prior="normal"), "[50%] a_b & <c>"


class Failing:
    def run(self, target, *, generator, progress):
        raise RuntimeError("no")


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    X, y = linear()
    datasets = {NAME: (X, y), "classes": (X, y > 0), "bad": (X, y[1:]), "given": (X, y, X, y)}
    methods = {"laplace": QUICK["laplace"], "prior": "prior_predictive", "#1": Failing()}
    folder = tmp_path_factory.mktemp("fits")
    return {"datasets": datasets, "methods": methods, "folder": folder, "progress": False}


@pytest.fixture(scope="module")
def found(options):
    with pytest.warns(UserWarning, match="The table bad is left out"):
        return benchmark(MODEL, **options)


def test_methods_are_ranked_on_the_tables_that_finish(found):
    assert list(found.studies) == [NAME, "classes", "given"] and list(found.errors) == ["bad"]
    assert found.table["rank"].to_dict() == {"laplace": 1, "prior": 2, "#1": 3}
    assert found.table["failed"].tolist() == [0, 0, 3] and found.table["best"].tolist() == [1, 0, 0]
    assert "laplace beats #1." in found.summary and "The table bad failed" in repr(found)
    assert found.studies["given"].runs["test_rows"][0] == 60


def test_a_benchmark_resumes_and_bad_options_are_raised(found, options):
    again = benchmark(MODEL, **options)
    assert all(study.runs["reused"][:2].all() for study in again.studies.values())
    pd.testing.assert_frame_equal(again.table, found.table)
    with pytest.raises(TypeError, match="fold"):
        benchmark(MODEL, **options, fold=3)
    with pytest.raises(ValueError, match=r"\{name: \(X, y\)\}"):
        benchmark(MODEL, [linear()])


def test_the_latex_table_and_the_report_keep_names_as_text(found, tmp_path):
    best, lines = found.studies[NAME].table.loc["laplace"], found.to_latex().splitlines()
    assert lines[2] == r" & laplace & prior & \#1 \\"
    name, first, second, third = lines[4].split(" & ")
    assert name == r"{[}50\%] a\_b \& \textless{}c\textgreater{}"
    assert first == rf"{{\boldmath${best.lpd:.3f} \pm {best.lpd_se:.3f}$}}"
    assert second.startswith("$-") and third == r"-- \\"
    found.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "&lt;c&gt;" in page and "<c>" not in page + found._repr_html_()
    assert page.count("<img") == 2 and len(pd.read_csv(tmp_path / "report.csv")) == 3


def test_the_tests_of_ranks_are_friedmans_and_nemenyis():
    scores = pd.DataFrame(np.random.default_rng(0).normal([0, 0, 0.3, 0.9], size=(14, 4)))
    ranking = Ranking.of(scores)
    assert ranking.p_value == pytest.approx(stats.friedmanchisquare(*scores.T.values)[1], abs=0.03)
    assert ranking.critical_difference == pytest.approx(1.25, abs=0.005)  # Demsar's own example.
    assert Ranking.of(pd.DataFrame([[1, 0]] * 3)).p_value == pytest.approx(0.25, abs=0.02)


@pytest.fixture(scope="module")
def rare():
    X, y = linear(1200, noise=2.0)
    y, few = np.where(y > np.quantile(y, 0.95), "yes", "no"), {"warm_start": 0, "chains": 1}
    methods = {f"{n} draws": HMC(warmup=30, draws=n, steps=4, **few) for n in (10, 40)}
    methods["svi"] = SVI(steps=50, batch_size=60, warm_start=0, draws=20, kl_weight=1)
    test = X[600:], y[600:]
    return compare(MODEL, X[:600], y[:600], methods=methods, test=test, baselines=True), test


def test_two_classes_get_ranking_scores_and_a_constant_baseline(rare):
    study, (X, y) = rare
    table, probs = study.table, study.posteriors["40 draws"].predict(X).probs[:, 1]
    assert table.auc["40 draws"] == pytest.approx(metrics.roc_auc_score(y, probs))
    precision = metrics.average_precision_score(y == "yes", probs)
    assert table.average_precision["40 draws"] == pytest.approx(precision)
    constant = table.loc["constant", ["auc", "accuracy", "average_precision"]].tolist()
    assert constant == pytest.approx([0.5, np.mean(y == "no"), np.mean(y == "yes")])
    curve = plots.calibration(study.posteriors["40 draws"], X, y).lines[0]
    assert curve.axes.get_xlabel() == "probability of yes"
    assert curve.get_xdata()[0] < 0.05 < curve.get_xdata()[1]


def test_gradients_are_counted_in_passes_over_the_rows(rare):
    study, _ = rare
    passes, counts = (
        study.table.gradients,
        {k: v.gradient_evaluations for k, v in study.posteriors.items()},
    )
    assert passes["40 draws"] == counts["40 draws"] == passes["10 draws"] + 30 * 4
    assert 50 * 0.1 <= passes["svi"] < 0.5 * counts["svi"]


def test_a_tradeoff_joins_a_methods_settings_and_keeps_its_legend_aside(rare):
    study, _ = rare
    ax = plots.tradeoff(study, x="gradients", y="auc")
    joined = study.table.loc[["10 draws", "40 draws"], ["gradients", "auc"]].to_numpy()
    assert any(np.array_equal(line.get_xydata(), joined) for line in ax.lines)
    ax.figure.draw_without_rendering()
    assert ax.get_legend().get_window_extent().x0 >= ax.get_window_extent().x1
    with pytest.raises(ValueError, match="Did you mean 'auc'"):
        plots.tradeoff(study, y="aucs")


def test_a_notebook_shows_bands_predictions_draws_and_signatures():
    x, y = sine(30)
    fits = {
        k: quiet_fit(MLP((3,)), x, y, v)
        for k, v in (("_a", "prior_predictive"), ("b", ROUGH["laplace"]))
    }
    ax = plots.bands(fits, x, y, draws=4)
    assert len(ax.collections) == 2 and len(ax.lines) == 2 * (1 + 4) + 1
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [" _a, 90%", "b, 90%"]
    prediction = fits["b"].predict(pd.DataFrame(x, [f"<{i}>" for i in range(30)]))
    assert (
        f"{prediction.mean[0]:.4g}" in repr(prediction) and "&lt;9&gt;" in prediction._repr_html_()
    )
    assert "(1, 200, 3, 1)" in repr(fits["b"].draws) and len(repr(fits["b"].draws)) < 1000
    assert str(inspect.signature(SVI)).startswith("(*, steps='auto', epochs=None")


def test_calibration_does_not_depend_on_the_order_of_tied_rows_or_on_their_form():
    cells = pd.DataFrame({"x": [0, 0, 1, 1], "n": [80, 20, 50, 50]})
    posterior = quiet_fit(MODEL, cells, [0, 1, 0, 1], QUICK["laplace"], weights="n")
    rows = cells.loc[cells.index.repeat(cells.n)].assign(n=1)
    for X, y in ((cells, [0, 1, 0, 1]), (rows, rows.index.to_numpy() % 2)):
        assert plots.calibration(posterior, X, y).lines[0].get_ydata() == pytest.approx([0.2, 0.5])
