"""Ratios, slopes, survival, coefficients and Shapley values, against independent answers."""

import itertools
import math
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.api as sm
import torch
from cases import QUICK, quiet_fit
from matplotlib.figure import Figure
from typer.testing import CliRunner

from ppl_mlp import MCLMC, MLP, DataWarning, FitWarning, compare, likelihoods, load, plots
from ppl_mlp.cli import app
from ppl_mlp.conclusions import contributions

RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "age": RNG.normal(50, 10, 240),
        "arm": RNG.choice(["drug", "placebo"], 240),
        "site": RNG.choice(list("abc"), 240),
    },
    index=RNG.permutation(240) + 1000,
)
DESIGN = np.column_stack([X["age"], X["arm"] == "placebo", X["site"] == "b", X["site"] == "c"])
LINK = DESIGN @ [-0.03, -0.4, 0.2, 0.5] + 3
TIME = np.exp(LINK + 0.8 * RNG.normal(size=240))
STUDY = X.assign(alive=(TIME > 8).astype(int), w=RNG.integers(1, 3, 240))
SEEN = pd.Series(TIME.clip(max=8), X.index, name="years")
YEARS = RNG.uniform(0.5, 2, 240)
EXPOSED, COUNTS = X.assign(years=YEARS), RNG.poisson(YEARS * np.exp(LINK))
BRIEF = QUICK["mclmc"]
SAMPLER = MCLMC(chains=4, warmup=100, draws=400, steps=20, warm_start=200)


@pytest.fixture(scope="module")
def survival(tmp_path_factory):
    model, path = MLP((4,), likelihood="log_normal"), tmp_path_factory.mktemp("fit") / "fit"
    quiet_fit(model, STUDY, SEEN, BRIEF, censored="alive", weights="w").save(path)
    return load(path)


@pytest.fixture(scope="module")
def poisson():
    model = MLP((), linear=list(X), likelihood="poisson")
    return quiet_fit(model, EXPOSED, COUNTS, SAMPLER, exposure="years")


@pytest.fixture
def few_walks(monkeypatch):
    """For tests that do not depend on how precise the Shapley values are."""
    monkeypatch.setattr(contributions, "_MOST_WALKS", 4)


def assert_agrees(found, estimates, errors):
    np.testing.assert_array_less(np.abs(found["mean"] - estimates), 0.15 * errors)
    np.testing.assert_allclose(found["sd"], errors, rtol=0.15)


def test_coefficients_ratios_and_slopes_are_those_of_a_glm(poisson):
    glm = sm.GLM(COUNTS, sm.add_constant(DESIGN), sm.families.Poisson(), exposure=YEARS).fit()
    found = poisson.coefficients()
    assert found.index.tolist() == ["age", "arm", "site: b", "site: c"]
    assert_agrees(found, glm.params[1:], glm.bse[1:])
    ratio = poisson.contrast("arm", "drug", "placebo", EXPOSED, scale="ratio")
    np.testing.assert_allclose(ratio[1:3], np.exp(found[["lower", "upper"]].loc["arm"]), rtol=1e-4)
    assert ratio["p_positive"] == 0 and ratio.name == "arm: placebo / drug"
    slope = poisson.slope("age", EXPOSED)["mean"]
    assert slope == pytest.approx(glm.params[1] * COUNTS.mean(), rel=0.02)


def test_an_odds_ratio_and_logits_are_those_of_logistic_regression():
    y, model = TIME > 4, MLP((), linear=list(X))
    logit, fit = sm.Logit(y, sm.add_constant(DESIGN)).fit(disp=0), quiet_fit(model, X, y, "laplace")
    assert_agrees(found := fit.coefficients(), logit.params[1:], logit.bse[1:])
    odds = fit.contrast("arm", "drug", "placebo", X[:1], scale="odds_ratio")
    np.testing.assert_allclose(odds[1:3], np.exp(found[["lower", "upper"]].loc["arm"]), rtol=0.01)


def test_each_task_and_class_has_coefficients_in_its_own_units(few_walks):
    y = pd.DataFrame({"t": TIME, "log": 7 * np.log(TIME), "k": np.digitize(TIME, [2.5, 6])})
    tasks = {"t": "log_normal", "log": "gaussian", "k": "categorical"}
    fit = quiet_fit(MLP((), linear=list(X), likelihood=tasks), X, y, QUICK["map"])
    found, design = fit.coefficients()["mean"], sm.add_constant(DESIGN)
    ols, classes = sm.OLS(np.log(TIME), design).fit(), sm.MNLogit(y["k"].to_numpy(), design)
    np.testing.assert_allclose(found["arm"][:2], ols.params[2] * np.array([1, 7]), rtol=0.02)
    np.testing.assert_allclose(found["noise"], ols.scale**0.5 * np.array([1, 7]), rtol=0.02)
    np.testing.assert_allclose(found["arm"][2:], classes.fit(disp=0).params[2], rtol=0.03)
    assert fit.coefficients()["sd"].isna().all()
    assert len(fit.effect("arm", X, above={"t": 4})) == 2
    with pytest.raises(ValueError, match="name the targets"):
        fit.effect("arm", X, above=4)
    shapley = fit.contributions(X[:3], X)
    means = fit.predict(X)["log"].mean
    np.testing.assert_allclose(shapley["log"].sum(axis=1), means[:3] - means.mean())


@pytest.mark.parametrize("groups", [40, 220])
def test_a_categorys_sd_is_that_of_a_mixed_model(groups):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(groups), 5)
    y = 6 * rng.normal(size=groups)[group] + 4 * rng.normal(size=len(group))
    # In a balanced design, REML is the analysis of variance.
    within = y.reshape(groups, 5).var(1, ddof=1).mean()
    between = y.reshape(groups, 5).mean(1).var(ddof=1) - within / 5
    table = pd.DataFrame({"school": [f"s{each}" for each in group]})
    found = quiet_fit(MLP((), likelihood="gaussian"), table, y, SAMPLER).coefficients()
    assert found.index.tolist() == ["school", "noise"]
    np.testing.assert_array_less(abs(found["mean"] - np.sqrt([between, within])), found["sd"] / 2)


@pytest.mark.parametrize(
    ("likelihood", "parameters", "exact"),
    [
        (likelihoods.Gaussian(), {"noise": 2}, scipy.stats.norm(1, 2)),
        (likelihoods.StudentT(df=3), {"noise": 0.1}, scipy.stats.t(3, 1, 0.1)),
        (likelihoods.Laplace(), {"noise": 0.01}, scipy.stats.laplace(1, 0.01)),
        (likelihoods.LogNormal(), {"noise": 2}, scipy.stats.lognorm(2, scale=np.e)),
        (likelihoods.Gamma(), {"noise": 0.5}, scipy.stats.gamma(4, scale=np.e / 4)),
        (likelihoods.Weibull(), {"inverse_shape": 2}, scipy.stats.weibull_min(0.5, scale=np.e)),
        (likelihoods.Poisson(), {}, scipy.stats.poisson(np.e)),
        (likelihoods.Hurdle("log_normal"), {"noise": 2}, scipy.stats.lognorm(2, scale=np.e)),
    ],
)
def test_a_capped_mean_is_the_integral(likelihood, parameters, exact):
    heads = torch.ones(1, 1, sum(likelihood.heads(1).values()), dtype=torch.float64)
    learned = {name: torch.full_like(heads[..., :1], value) for name, value in parameters.items()}
    share = scipy.special.expit(-1) if isinstance(likelihood, likelihoods.Hurdle) else 1
    quantiles = exact.ppf((np.arange(200_000) + 0.5) / 200_000)
    for cap in (0.5, 2.5, 30.0):
        found = likelihood.capped_mean(likelihood.given(heads, learned), heads.new_tensor(cap))
        assert found.item() == pytest.approx(share * quantiles.clip(max=cap).mean(), rel=1e-3)


@pytest.mark.parametrize(
    "likelihood", ["weibull", likelihoods.Gaussian(nonnegative=True), "warped"]
)
def test_above_and_cap_are_the_means_of_simulated_targets(likelihood):
    fit = quiet_fit(MLP((), likelihood=likelihood), X, TIME, BRIEF)
    samples = fit.predict(X.assign(arm="drug")).sample(2000)
    for option, expected in (("above", samples > 4), ("cap", samples.clip(max=4))):
        found = fit.effect("arm", X, **{option: 4}).loc["drug", "mean"]
        assert found == pytest.approx(expected.mean(), rel=0.01)


def test_above_takes_ordered_classes():
    fit = quiet_fit(MLP((), likelihood="ordinal"), X, np.digitize(TIME, [2, 4, 8]), BRIEF)
    by_class = fit.effect("arm", X)["mean"]["drug"]
    assert fit.effect("arm", X, above=1)["mean"]["drug"] == pytest.approx(by_class[[2, 3]].sum())


def messages(ask):
    with warnings.catch_warnings(record=True, action="always") as caught:
        ask()
    assert all(each.category is FitWarning and each.filename == __file__ for each in caught)
    return " ".join(str(each.message) for each in caught)


def test_a_mean_that_rests_on_the_unobserved_tail_is_warned_of(survival):
    assert messages(lambda: survival.effect("arm", STUDY)).count("unobserved tail") == 1
    assert "unobserved tail" in messages(lambda: survival.effect("arm", STUDY, above=20))
    assert "unobserved tail" in messages(lambda: survival.slope("age", STUDY))
    assert not messages(lambda: survival.effect("arm", STUDY, cap=8))
    assert not messages(lambda: survival.effect("arm", STUDY, above=5))
    model, few = MLP((), likelihood="log_normal"), (np.arange(240) < 10).astype(int)
    followed = quiet_fit(model, X, TIME, BRIEF, censored=few)
    assert not messages(lambda: followed.effect("arm", X))


def test_a_contrast_that_the_prior_may_shrink_is_warned_of(poisson):
    y = X["age"] + RNG.normal(size=240)
    fit = quiet_fit(MLP((), likelihood="gaussian"), X, y, BRIEF)
    assert "linear=['arm']" in messages(lambda: fit.contrast("arm", "drug", "placebo", X))
    assert not messages(lambda: fit.contrast("age", 40, 60, X))
    assert not messages(lambda: poisson.contrast("site", "a", "b", X))


def test_a_slope_follows_the_weights_and_skips_missing_cells(survival):
    ends = (1 - survival.predict(X.assign(age=X["age"] + h)).cdf(5) for h in (0.01, -0.01))
    each, gaps = np.subtract(*ends) / 0.02, np.arange(240) % 2 == 0
    found = survival.slope("age", STUDY.assign(age=X["age"].mask(gaps)), above=5)["mean"]
    heaped = STUDY.assign(age=X["age"].mask(gaps, 50))
    assert "50% of the rows" in messages(lambda: survival.slope("age", heaped, above=5))
    assert found == pytest.approx(np.average(each[~gaps], weights=STUDY["w"][~gaps]), rel=1e-3)


def shapley_values(predict, row, background, weights=None):
    columns, values = list(background), {}
    for size in range(len(columns) + 1):
        for known in itertools.combinations(columns, size):
            mixed = background.assign(**{name: row[name] for name in known})
            values[frozenset(known)] = np.average(predict(mixed), weights=weights)
    return [
        sum(
            (values[known | {name}] - value) / math.comb(len(columns) - 1, len(known))
            for known, value in values.items()
            if name not in known
        )
        / len(columns)
        for name in columns
    ]


def test_contributions_are_shapley_values(poisson, survival):
    cases = [
        (poisson.contributions(EXPOSED[:2], EXPOSED[:60]), poisson, EXPOSED[:60], None),
        (survival.contributions(X[:2], STUDY), survival, X, STUDY["w"]),
    ]
    for found, fit, background, weights in cases:
        assert found.index.equals(X.index[:2]) and list(found) == list(background)
        exact = np.array(
            [
                shapley_values(lambda t, fit=fit: fit.predict(t).mean, row, background, weights)
                for _, row in background[:2].iterrows()
            ]
        )
        np.testing.assert_allclose(found, exact, atol=0.05 * np.abs(exact).max())
        np.testing.assert_allclose(found.sum(axis=1), exact.sum(1), rtol=1e-5)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda p: p.effect("age", X, above=1, cap=2), "give one of them"),
        (lambda p: p.effect("age", X, cap="five"), "expected a finite number"),
        (lambda p: p.effect("age", X, cap={"y": 1}), "Unknown target"),
        (lambda p: p.contrast("age", 40, 50, X, scale="odds"), "Unknown scale"),
        (lambda p: p.contrast("age", 40, 50, X, scale="odds_ratio"), "needs probabilities"),
        (lambda p: p.slope("arm", X), "Use `contrast`"),
        (lambda p: p.coefficients(level=90), "level=90"),
        (lambda p: p.contributions(X, EXPOSED), "Give it to both"),
    ],
)
def test_bad_questions_are_refused(poisson, ask, message):
    with pytest.raises(ValueError, match=message):
        ask(poisson)


def blank():
    return Figure().add_subplot()


def test_survival_curves_are_the_fits_and_kaplan_meiers(survival):
    ax = plots.survival(survival, STUDY, SEEN, by="arm", ax=blank())
    own = STUDY[STUDY["arm"] == "drug"]
    (times, curve), steps = ax.lines[0].get_data(), ax.lines[1].get_data()
    expected = survival.effect("arm", own, values=["drug"], above=times[20])["mean"].item()
    assert curve[20] == pytest.approx(expected)
    exact = sm.SurvfuncRight(SEEN[own.index], 1 - own["alive"], freq_weights=own["w"])
    np.testing.assert_allclose(steps[1][1:][: len(exact.surv_prob)], exact.surv_prob)
    with pytest.raises(ValueError, match="Pass censored="):
        plots.survival(survival, STUDY.drop(columns="alive"), SEEN)


def test_coefficients_and_contributions_are_drawn_as_tabulated(poisson, few_walks):
    ax = plots.coefficients(poisson, ax=blank())
    np.testing.assert_allclose(ax.lines[0].get_xdata(), poisson.coefficients()["mean"])
    row = X[:1].assign(site="$\\frac$")
    with pytest.warns(DataWarning, match="did not"):
        ax, found = (
            plots.contributions(poisson, row, X[:9], ax=blank()),
            poisson.contributions(row, X[:9]),
        )
    np.testing.assert_allclose(sorted(bar.get_width() for bar in ax.patches), sorted(found.iloc[0]))
    ax.figure.draw_without_rendering()
    ax = plots.contributions(poisson, X[:5], X[:9], ax=blank())
    assert [len(points.get_offsets()) for points in ax.collections] == [10, 5]


def test_bands_show_one_groups_rows_as_they_were_seen(survival, poisson):
    group = (X[["arm", "site"]] == list(X[["arm", "site"]].value_counts().idxmax())).all(axis=1)
    _, seen, censored = plots.bands(survival, STUDY, SEEN, ax=blank()).lines
    assert sorted(seen.get_ydata()) == sorted(SEEN[group & (TIME <= 8)])
    assert sorted(censored.get_xdata()) == sorted(X["age"][group & (TIME > 8)])
    rates = plots.bands(poisson, EXPOSED, COUNTS, ax=blank()).lines[1].get_ydata()
    np.testing.assert_allclose(sorted(rates), sorted((COUNTS / YEARS)[group]))
    with pytest.warns(DataWarning, match="rows are not drawn"):
        assert len(plots.bands(poisson, X, COUNTS, ax=blank()).lines) == 1


def test_bands_keep_to_a_columns_possible_values():
    table = pd.DataFrame({"nodes": COUNTS, "share": X["age"].rank(pct=True), "treated": TIME > 4})
    fit = quiet_fit(MLP((), likelihood="gaussian"), table, LINK, BRIEF)
    nodes, share, treated = (plots.bands(fit, table, LINK, along=c, ax=blank()) for c in table)
    assert nodes.lines[0].get_xdata().tolist() == list(range(round(1.1 * COUNTS.max()) + 1))
    assert share.get_xlim() == (1 / 240, 1)
    assert treated.lines[0].get_linestyle() == "None" and len(treated.lines[0].get_xdata()) == 2


def test_concordance_is_the_share_of_known_pairs_in_order():
    test, y = STUDY[:60], SEEN.round(0).clip(lower=0.5)
    model, options = MLP((), likelihood="weibull"), {"censored": "alive", "weights": "w"}
    study = compare(
        model, STUDY[60:], y[60:], test=(test, y[:60]), methods=[BRIEF], progress=False, **options
    )
    (fit,) = study.posteriors.values()
    rows = test.assign(y=y, median=fit.predict(test).quantile(0.5)).itertuples()
    pairs = [
        (a.median < b.median, a.w * b.w)
        for a, b in itertools.permutations(rows, 2)
        if not a.alive and (a.y, a.alive) < (b.y, b.alive)
    ]
    right, weights = zip(*pairs, strict=True)
    assert study.table["concordance"].item() == pytest.approx(np.average(right, weights=weights))


@pytest.mark.filterwarnings("always:.*(unobserved tail|training rows did not)")
def test_the_command_line_gives_the_same_answers(survival, few_walks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    survival.save("fit")
    STUDY.to_csv("rows.csv", index=False)
    STUDY[:3].assign(site="new").to_csv("new.csv", index=False)

    def run(line):
        return CliRunner().invoke(app, f"explain fit {line} --out out.csv".split())

    for line, expected in {
        "--coefficients": survival.coefficients(),
        "rows.csv --effect arm --cap 5": survival.effect("arm", STUDY, cap=5),
        "rows.csv --slope age --above 5": survival.slope("age", STUDY, above=5),
        "rows.csv --contrast age 40 60 --above 5 --scale odds_ratio": survival.contrast(
            "age", 40, 60, STUDY, above=5, scale="odds_ratio"
        ),
    }.items():
        assert run(line).exit_code == 0
        np.testing.assert_allclose(pd.read_csv("out.csv")["mean"], expected["mean"], rtol=1e-5)
    for line in ("--effect age", "--contributions --background rows.csv"):
        output = run(f"new.csv {line}").output
        assert output.count("'new'") == 1 and output.count("--cap t") == 1
    assert pd.read_csv("out.csv").shape == (3, 3)
    assert "--scale needs --contrast" in run("rows.csv --slope age --scale ratio").output
    assert "Got no table" in run("--slope age").output
