"""Plots show the fit's own numbers, and users' text stays text in them and in the report."""

import base64
import html
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from cases import QUICK, quiet_fit, sine
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from ppl_mlp import MLP, SVI, compare, load, plots
from ppl_mlp._internal.pages import fragment

NASTY = "<b>$x_$ & \\frac"
METHODS = {"<i>mclmc": QUICK["mclmc"], "=_svi$^$": QUICK["svi"]}


def blank():
    return Figure().add_subplot()


@pytest.fixture(scope="module")
def data():
    x, y = sine(300, low=-2, high=2)  # A brief fit follows this much of a sine to its ends.
    X = pd.DataFrame({"noise": np.cos(np.arange(300)), NASTY: x[:, 0], "kind": ["a", "b"] * 150})
    return X, pd.Series(y, name=f"{NASTY} y")


@pytest.fixture(scope="module")
def study(data):
    return compare(MLP((6,)), *data, methods=METHODS, progress=False)


def test_bands_are_the_function_and_the_predictive_interval(study, data):
    posterior, ax = study.posteriors["<i>mclmc"], blank()
    assert plots.bands(posterior, *data, along=NASTY, margin=0, ax=ax) is ax
    grid, mean = ax.lines[0].get_data()
    np.testing.assert_allclose(mean, np.sin(grid), atol=0.25)
    outer, inner = (band.get_paths()[0].vertices for band in ax.collections)
    outer, inner = (np.ptp(band[band[:, 0] == grid[100], 1]) for band in (outer, inner))
    assert outer == pytest.approx(2 * 1.645 * 0.2, rel=0.25)
    assert 0 < inner < outer / 2
    with pytest.raises(ValueError, match="set `along`"):
        plots.bands(posterior, *data)


def test_bands_run_along_dates():
    X = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=50, freq="7D")})
    posterior = quiet_fit(MLP(()), X, np.linspace(0, 1, 50), QUICK["mclmc"])
    days, mean = plots.bands(posterior, X, margin=0, ax=blank()).lines[0].get_data()
    assert (days[0], days[-1]) == (X["day"].min(), X["day"].max())
    np.testing.assert_allclose(mean[[0, -1]], [0, 1], atol=0.05)


def test_checks_are_drawn_on_one_scale_with_failures_named(study, tmp_path):
    fit = study.posteriors["<i>mclmc"]
    table = pd.DataFrame(
        [[11.0, 10, 6, 12, True], [0.8, 0.9, 0.82, np.inf, False], [0.0, 0, 0, 0.1, True]],
        ["total", f"{NASTY}: coverage", "_zeros"],
        ["observed", "expected", "lower", "upper", "passed"],
    )
    replace(fit, _diagnosis=replace(fit.diagnose(), checks=table)).save(tmp_path / "fit")
    ax = plots.checks(load(tmp_path / "fit"), ax=blank())
    ax.figure.draw_without_rendering()
    _, passed, failed = ax.lines
    np.testing.assert_allclose(passed.get_xydata(), [[0.5, 0], [0, 2]])
    np.testing.assert_allclose(failed.get_xydata(), [[-1.25, 1]])
    bars = [(bar.get_x(), bar.get_x() + bar.get_width()) for bar in ax.patches]
    np.testing.assert_allclose(bars, [(-1, 1), (-1, ax.get_xlim()[1]), (0, 1)])
    assert [text.get_text() for text in ax.texts[:2]] == ["11 (10)", "0.8 (0.9)\nFAILED"]
    with pytest.raises(ValueError, match="no predictive checks"):
        plots.checks(replace(fit, _diagnosis=replace(fit.diagnose(), checks=table[:0])))
    page = fragment("diagnosis", "", (), None, (), None, table)
    assert "<details><summary>Predictive checks: needs a look" in page
    assert "<td>0.82</td><td>-</td><td>FAILED</td>" in page and "<b>" not in page


def test_a_method_has_one_colour(study, data):
    svi = study.posteriors["=_svi$^$"]
    colours = [
        plots.bands(svi, *data, along=NASTY, ax=blank()).lines[0].get_color(),
        plots.calibration(study.posteriors, *data, ax=blank()).lines[1].get_color(),
        plots.training(svi, ax=blank()).lines[0].get_color(),
        next(
            e for e in plots.tradeoff(study, ax=blank()).lines if "svi" in e.get_label()
        ).get_color(),
        plots.weights(svi, ax=blank()).lines[0].get_color(),
        plots.relevance(svi, ax=blank()).patches[0].get_facecolor(),
        plots.signal_to_noise(svi, ax=blank()).patches[0].get_facecolor(),
    ]
    assert len(set(map(to_hex, colours))) == 1


def test_calibration_shows_overconfidence():
    posterior = quiet_fit(MLP((6,)), *sine(300), QUICK["mclmc"])
    for noise, expected in [(0.2, 0.85), (0.6, 0.37)]:
        levels, covered = (
            plots.calibration(posterior, *sine(1000, noise, 1), ax=blank()).lines[0].get_data()
        )
        assert np.interp(0.85, levels, covered) == pytest.approx(expected, abs=0.06)


def test_traces_and_ranks_need_chains(study):
    chains, svi = study.posteriors.values()
    assert [len(line.get_ydata()) for line in plots.traces(chains, ax=blank()).lines] == [50, 50]
    assert len(plots.ranks(chains, quantity="noise", ax=blank()).patches) == 2
    with pytest.raises(ValueError, match="no chains"):
        plots.traces(svi)
    with pytest.raises(ValueError, match="No fit has a curve"):
        plots.training(chains)


def test_traces_are_in_the_users_units_and_words():
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    y = pd.DataFrame({"sold": np.where(x > 0, "yes", "no"), "price": rng.normal(5000, 100, 200)})
    model = MLP((), likelihood={"sold": "auto", "price": "gaussian"})
    tasks, price, sold = (
        quiet_fit(own, x, targets, QUICK["mclmc"])
        for own, targets in ((model, y), (MLP(()), y["price"]), (MLP(()), y["sold"]))
    )

    def shown(posterior, **options):
        ax = plots.traces(posterior, ax=blank(), **options)
        return ax.get_ylabel().partition("\n")[0], np.mean(ax.lines[0].get_ydata())

    assert shown(price) == ("mean of price", pytest.approx(5000, abs=50))
    assert shown(tasks, quantity="noise") == ("noise sd of price", pytest.approx(100, rel=0.2))
    assert shown(price, quantity="log likelihood")[1] == pytest.approx(-6.02, abs=0.5)
    assert shown(sold)[0] == "probability of yes"


def test_the_surface_draws_the_boundary_where_it_is():
    X = np.random.default_rng(0).normal(size=(200, 2))
    y = np.where(X[:, 0] > X[:, 1], NASTY, "_other")
    posterior = quiet_fit(MLP(()), X, y, SVI(steps=500, draws=50))
    ax = plots.surface(posterior, X, y, ax=blank())
    boundary = ax.collections[-1].get_paths()[0].vertices
    assert np.abs(boundary[:, 0] - boundary[:, 1]).max() < 0.5
    assert len(ax.get_legend().get_texts()) == 2
    ax.figure.draw_without_rendering()


def test_the_report_is_whole_and_keeps_text_as_text(study, tmp_path):
    study.report(tmp_path / "new" / "report.html")
    page = (tmp_path / "new" / "report.html").read_text("utf-8")
    given, ran = re.findall(r"<dt>Methods as.*?<dd>(.*?)</dd>", html.unescape(page), re.S)
    assert "'auto'" in given and "'auto'" not in ran
    assert f"=_svi$^$: {study.posteriors['=_svi$^$'].resolved_method!r}" in ran
    places = [
        page.index(part)
        for part in ("<strong", "<img", "<table", "predicts best", "Remarks", "Versions")
    ]
    assert places == sorted(places)
    assert not re.search(r'<[bi]>|<script|(src|href)="(?!data:)', page)
    pictures = [base64.b64decode(each) for each in re.findall(r'base64,([^"]+)"', page)]
    texts = {text.strip() for each in pictures for text in ElementTree.fromstring(each).itertext()}
    assert len(pictures) == 11
    assert {f"{NASTY} y", *METHODS} <= texts
    table = pd.read_csv(tmp_path / "new" / "report.csv")
    assert set(table["label"]) == {"<i>mclmc", "'=_svi$^$"}
    np.testing.assert_allclose(table["lpd"], study.table["lpd"])


def test_notebook_displays_escape_text(study):
    posterior = study.posteriors["<i>mclmc"]
    shown = [each._repr_html_() for each in (study, posterior, posterior.diagnose())]
    assert not re.search("<[bi]>", "".join(shown))
    assert "&lt;i&gt;mclmc" in shown[0]
    assert "&lt;b&gt;" in shown[1]
    assert "at the data" in shown[2]


@pytest.mark.filterwarnings("error::ppl_mlp.DataWarning")
def test_a_wide_margin_is_drawn_without_a_warning():
    x, y = sine(40)
    ax = plots.bands(quiet_fit(MLP((3,)), x, y, QUICK["svi"]), x, y, margin=3, ax=blank())
    assert ax.get_xlim()[1] > 5 * x.max()
