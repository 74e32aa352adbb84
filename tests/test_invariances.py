"""Ways of giving the same problem, which must give the same answers wherever a user reads them."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import ROUGH, mostly_slow, quiet_fit

from ppl_mlp import MLP, Laplace, Network, compare, load
from ppl_mlp.fitting.problem import prepare

ROWS = 48
RANDOM = np.random.default_rng(0)
X = pd.DataFrame({"a": RANDOM.normal(size=ROWS), "b": RANDOM.uniform(5, 9, ROWS)})
X["town"] = RANDOM.choice(["Oslo", "Rome", "Lima"], ROWS)
SIGNAL = 0.8 * X["a"].to_numpy() + 0.4 * (X["town"] == "Rome").to_numpy()
NUMBER = SIGNAL + 0.4 * RANDOM.normal(size=ROWS)
YEARS, COUNTS = RANDOM.uniform(0.5, 2, ROWS), RANDOM.integers(1, 4, ROWS)
AMOUNT = np.exp(NUMBER)
# A smooth posterior's mode and curvature are found to many digits, whatever the random numbers.
EXACT = Laplace(optimizer="lbfgs", steps=60, starts=1, draws=400)


def function(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 2.0).expand([x.shape[1]]).to_event(1))
    b, noise = pyro.sample("b", dist.Normal(0.0, 2.0)), pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ w + b, noise), obs=y)


class Case(NamedTuple):
    model: object
    y: object
    rows: dict = {}  # noqa: RUF012
    columns: tuple = ("a", "b", "town")
    has_units: bool = False

    @property
    def X(self):
        return X[list(self.columns)]


def linear(likelihood):
    return MLP((), prior="normal", likelihood=likelihood)


CASES = {
    "gaussian": Case(linear("gaussian"), NUMBER, has_units=True),
    "student_t": Case(linear("student_t"), NUMBER, has_units=True),
    "offset": Case(linear("gaussian"), NUMBER + YEARS, {"offset": YEARS}),
    "censored": Case(
        linear("log_normal"), AMOUNT.clip(max=2), {"censored": 1 * (AMOUNT > 2)}, has_units=True
    ),
    "gamma": Case(linear("gamma"), AMOUNT * YEARS, {"exposure": YEARS}, has_units=True),
    "hurdle": Case(linear("hurdle"), AMOUNT * (RANDOM.random(ROWS) > 0.3), has_units=True),
    "warped": Case(linear({"name": "warped", "base": "gaussian"}), AMOUNT, has_units=True),
    "counts": Case(
        linear("poisson"), RANDOM.poisson(3 * np.exp(SIGNAL) * YEARS), {"exposure": YEARS}
    ),
    "bernoulli": Case(linear("bernoulli"), np.where(NUMBER > 0, "yes", "no"), {"offset": YEARS}),
    "categorical": Case(linear("categorical"), np.digitize(NUMBER, [-0.3, 0.5])),
    "ordinal": Case(linear("ordinal"), np.digitize(NUMBER, [-0.3, 0.5])),
    "function": Case(function, NUMBER, columns=("a", "b")),
    "module": Case(Network(torch.nn.Linear(2, 1), prior="normal"), NUMBER, columns=("a", "b")),
}
QUICK_CASES = ["censored", "counts", "categorical", "function"]
every_case = pytest.mark.parametrize("name", mostly_slow(CASES, QUICK_CASES))


def fitted(case, X=None, y=None, method=EXACT, **options):
    X, y = case.X if X is None else X, case.y if y is None else y
    return quiet_fit(case.model, X, y, method, standardize=True, **case.rows | options)


def readings(posterior, case, X=None, y=None):
    """Return what a user reads of a fit, on the case's own rows."""
    X, y = case.X if X is None else X, case.y if y is None else y
    shifts = {k: v for k, v in case.rows.items() if k != "censored"}
    prediction = posterior.predict(X, **shifts)
    frame = prediction.to_frame().select_dtypes("float")
    return {
        "centre": frame.filter(regex="^(mean|p_)").to_numpy(),
        "spread": np.ravel(prediction.function_draws.std(0)),
        "bounds": frame.filter(regex="^(std|lower|upper)$").to_numpy(),
        "log_prob": prediction.log_prob(y, censored=case.rows.get("censored")),
        "effect": posterior.effect("a", X, values=[-1, 1], weights=1.0)["mean"].to_numpy(),
        "log_evidence": posterior.log_evidence,
    }


def assert_same(found, expected, tolerance=0.03):
    """Laplace's draws depend on the order of the weights, so allow for Monte Carlo error."""
    for name, values in expected.items():
        if values is not None and np.size(values):
            size = 1 if name.startswith("log") else np.abs(values).mean()
            slack = 4 if name in ("spread", "bounds") else 1
            atol, rtol = slack * tolerance * size, slack * tolerance * (size != 1)
            np.testing.assert_allclose(found[name], values, rtol, atol, err_msg=name)


@pytest.fixture(scope="module")
def plain():
    class Fits(dict):
        def __missing__(self, name):
            posterior = fitted(CASES[name])
            return self.setdefault(name, (posterior, readings(posterior, CASES[name])))

    return Fits()


@every_case
def test_whole_weights_equal_repeated_rows(name):
    case, again = CASES[name], np.repeat(np.arange(ROWS), COUNTS)
    weighted = fitted(case, weights=COUNTS)
    rows = {option: values[again] for option, values in case.rows.items()}
    repeated = fitted(case, case.X.iloc[again], case.y[again], **rows)
    assert_same(readings(weighted, case), readings(repeated, case), 2e-3)
    assert weighted.diagnose().verdict == repeated.diagnose().verdict


@every_case
def test_a_named_column_equals_its_array(name):
    case = CASES[name]
    rows = case.rows | {"weights": COUNTS}
    named = fitted(case, case.X.assign(**rows), **{option: option for option in rows})
    given = fitted(case, **rows)
    table = case.X.assign(weights=1)
    assert_same(readings(named, case, table), readings(given, case), 1e-6)
    pd.testing.assert_frame_equal(
        named.importance(case.X.assign(**rows), case.y), given.importance(case.X, case.y, **rows)
    )
    np.testing.assert_array_equal(*(p.to_arviz().log_likelihood["y"] for p in (named, given)))


@every_case
def test_the_order_of_rows_and_columns_does_not_matter(name, plain):
    case, order = CASES[name], np.random.default_rng(1).permutation(ROWS)
    rows = {option: values[order] for option, values in case.rows.items()}
    posterior = fitted(case, case.X.iloc[order, ::-1], case.y[order], **rows)
    assert_same(readings(posterior, case), plain[name][1])
    assert posterior.diagnose().verdict == plain[name][0].diagnose().verdict


@every_case
def test_units_do_not_matter(name, plain):
    case, expected = CASES[name], dict(plain[name][1])
    moved, y = case.X.assign(b=1e4 * case.X["b"] - 3e5), case.y
    if case.has_units:
        y, densities = 1e3 * y, (y != 0) & (case.rows.get("censored", 0) == 0)
        expected |= {key: 1e3 * expected[key] for key in ("centre", "spread", "bounds", "effect")}
        expected["log_prob"] = expected["log_prob"] - np.log(1e3) * densities
        expected["log_evidence"] -= np.log(1e3) * densities.sum()
    assert_same(readings(fitted(case, moved, y), case, moved, y), expected, 2e-3)


@every_case
def test_containers_and_number_types_do_not_matter(name, plain):
    case = CASES[name]
    table = case.X.astype(
        {"a": "Float64", "b": object} | dict.fromkeys(case.columns[2:], "category")
    )
    rows = {option: torch.tensor(values) for option, values in case.rows.items()}
    posterior = fitted(case, table, case.y.tolist(), seed=np.int64(0), **rows)
    assert_same(readings(posterior, case), plain[name][1], 1e-6)


@every_case
def test_the_fast_path_equals_pyros(name, plain):
    slow, (fast, expected) = fitted(CASES[name], gradient="pyro"), plain[name]
    assert (slow.gradient_path, fast.gradient_path != "pyro") == ("pyro", True)
    assert_same(readings(slow, CASES[name]), expected, 2e-3)


@every_case
def test_a_saved_fit_reads_the_same(name, plain, tmp_path):
    posterior, expected = plain[name]
    posterior.save(tmp_path / "fit")
    loaded = load(tmp_path / "fit", model=CASES[name].model)
    assert_same(readings(loaded, CASES[name]), expected, 1e-9)
    assert repr(loaded.diagnose()) == repr(posterior.diagnose())


@pytest.mark.parametrize(
    "name", mostly_slow(["gaussian", "hurdle", "warped", "ordinal"], ["hurdle"])
)
def test_a_task_of_a_linear_model_equals_a_plain_fit(name, plain):
    case = CASES[name]
    model = linear({"own": case.model.likelihood, "other": "gaussian"})
    y = pd.DataFrame({"own": case.y, "other": np.where(YEARS > 1, NUMBER, np.nan)})
    prediction = quiet_fit(model, X, y, EXACT).predict(X)["own"]
    centre = prediction.to_frame().filter(regex="^(mean|p_)").to_numpy()
    found = {"centre": centre, "log_prob": prediction.log_prob(case.y)}
    assert_same(plain[name][1], found)


@pytest.mark.parametrize("method", mostly_slow(ROUGH, ["mclmc", "svi", "smc", "map"]))
def test_every_method_takes_a_named_column_as_its_array(method):
    case = CASES["counts"]._replace(model=MLP((3,), likelihood="poisson"))
    rows = case.rows | {"weights": COUNTS}
    tables = [
        compare(case.model, table, case.y, methods=[ROUGH[method]], progress=False, **given).table
        for table, given in [(X, rows), (X.assign(**rows), {option: option for option in rows})]
    ]
    pd.testing.assert_frame_equal(*(table.drop(columns="seconds") for table in tables))


def frequency_table():
    random = np.random.default_rng(2)
    x = random.integers(0, 6, 3000)
    rows = pd.DataFrame({"x": x, "y": (0.5 * x + 2 * random.normal(size=3000)).round(1) * 2 // 1})
    return rows, rows.value_counts(sort=False).reset_index()


@pytest.mark.parametrize("skewed", [False, True])
def test_the_default_model_is_the_same_for_a_frequency_table(skewed):
    _, table = frequency_table()
    table["y"] = np.exp(table["y"] / 4) if skewed else table["y"]
    rows = table.loc[table.index.repeat(table["count"])]
    with warnings.catch_warnings(action="ignore"):
        weighted = prepare(MLP(), table[["x"]], table["y"], weights=table["count"])
        repeated = prepare(MLP(), rows[["x"]], rows["y"])
    assert weighted.model == repeated.model and weighted.program.dim == repeated.program.dim


def test_a_correct_frequency_table_is_good():
    table = pd.DataFrame({"x": np.repeat(np.arange(10), 2), "y": np.tile([0, 1], 10)})
    chance = 0.02 + 0.006 * table["x"]
    weights = (4000 * np.where(table["y"], chance, 1 - chance)).round()
    posterior = quiet_fit(MLP(()), table[["x"]], table["y"], "mclmc", weights=weights)
    assert posterior.diagnose().verdict == "good"


def test_a_frequency_table_is_scored_as_its_rows_are():
    x, y = np.repeat(np.arange(4.0), 2), np.tile([0, 1], 4)
    counts = np.array([900, 100, 700, 300, 300, 700, 100, 900])
    options = {"methods": {"laplace": EXACT}, "folds": 2, "baselines": True, "progress": False}
    cells = compare(MLP(()), x, y, weights=counts, **options).table["lpd"]
    rows = compare(MLP(()), x.repeat(counts), y.repeat(counts), **options).table["lpd"]
    np.testing.assert_allclose(cells, rows[cells.index], atol=0.01)


@pytest.mark.parametrize("is_given", [False, True])
def test_a_frequency_tables_scores_have_the_standard_errors_of_its_rows(is_given):
    cells = pd.DataFrame({"x": np.repeat(np.arange(4.0), 2), "y": np.tile([0, 1], 4)})
    cells["n"] = [900, 100, 700, 300, 300, 700, 100, 900]
    rows, tables = cells.loc[cells.index.repeat(cells["n"])], []
    for X, y, weights in ((cells[["x", "n"]], cells["y"], "n"), (rows[["x"]], rows["y"], None)):
        options = {"weights": weights, "test": (X, y) if is_given else 0.5, "progress": False}
        tables.append(compare(MLP(()), X, y, methods=[EXACT], **options).table["lpd_se"])
    np.testing.assert_allclose(*tables, rtol=0.01 if is_given else 0.2)
