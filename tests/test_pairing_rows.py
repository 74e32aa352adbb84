"""How rows meet their targets and options: by position, by weight, and whatever a scalar's type."""

import warnings
from contextlib import nullcontext

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from cases import ROUGH, quiet_fit
from matplotlib.figure import Figure

from ppl_mlp import HMC, MLP, DataWarning, Network, compare, plots
from ppl_mlp.fitting.problem import prepare
from ppl_mlp.rows.alignment import refuse_reordered

pytestmark = pytest.mark.filterwarnings(
    "error::ppl_mlp.DataWarning", "ignore:.*far beyond:ppl_mlp.DataWarning"
)
RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(40, 2)), index=range(100, 140), columns=["a", "b"])
Y = pd.Series(RANDOM.poisson(3, 40), X.index)
COPIES = pd.Series(np.where(X["b"] > 0, 5, 1), X.index)
COUNTS = MLP((), prior="normal", likelihood="poisson")


def reordered(name, call, *arguments, **options):
    with pytest.raises(ValueError, match=f"index of {name} .* by position.*to_numpy"):
        call(*arguments, **options)


@pytest.fixture(scope="module")
def exposed():
    return quiet_fit(COUNTS, X, Y, ROUGH["laplace"], exposure=COPIES)


@pytest.mark.parametrize(
    ("ours", "theirs", "is_refused"),
    [
        ([0, 1, 2, 3], [3, 1, 2, 0], True),
        ([*"aabb"], [*"abab"], True),
        ([(1, 1), (1, 2), (2, 1)], [(2, 1), (1, 2), (1, 1)], True),
        ([5, 3, 8, 9], [8, 5, 3, 7], True),
        ([*"abab"], [*"abab"], False),
        ([3, 1, 2], [3.0, 1.0, 2.0], False),
        ([*"abc"], [2, 1, 0], False),
        ([(1, 1), (1, 2), (2, 1)], [2, 1, 0], False),
        ([0, 1, 2, 3], [3, 1, 2, 4], False),
        ([1, 2, 3, 4], [2, 3, 4, 5], False),
    ],
)
def test_which_indexes_are_reordered(ours, theirs, is_refused):
    one, other = (pd.Series(0.0, pd.Index(labels)) for labels in (ours, theirs))
    refuse_reordered(one.to_numpy(), y=other)
    with pytest.raises(ValueError, match="another order") if is_refused else nullcontext():
        refuse_reordered(one, y=other)


@pytest.mark.parametrize("option", ["weights", "offset", "exposure", "censored", "groups"])
def test_a_reordered_option_is_refused_and_both_remedies_work(option):
    values = (COPIES // 5 + (option != "censored"))[::-1]
    model = MLP((), prior="normal", likelihood="gaussian")
    reordered(option, prepare, model, X, Y, **{option: values})
    by_label = prepare(model, X, Y, **{option: values.loc[X.index]}).given.options([option])
    by_position = prepare(model, X, Y, **{option: values.to_numpy()}).given.options([option])
    np.testing.assert_array_equal(by_label[option], by_position[option][::-1])


def test_held_out_pairs_and_comparisons_refuse_reordered_rows():
    options = {"methods": [ROUGH["map"]], "progress": False}
    reordered("y", compare, COUNTS, X, Y[::-1], **options)
    reordered("y_test", compare, COUNTS, X, Y, test=(X, Y[::-1]), **options)
    reordered("y_validation", quiet_fit, COUNTS, X, Y, ROUGH["map"], validation=(X, Y[::-1]))
    reordered("weights", quiet_fit, COUNTS, X.to_numpy(), Y, ROUGH["map"], weights=COPIES[::-1])


def test_predictions_refuse_reordered_rows(exposed):
    prediction, ax = exposed.predict(X, exposure=1), Figure().add_subplot()
    reordered("exposure", exposed.predict, X, exposure=COPIES[::-1])
    reordered("y", prediction.log_prob, Y[::-1])
    reordered("censored", prediction.log_prob, Y, censored=(COPIES // 5)[::-1])
    reordered("values", prediction.cdf, Y[::-1])
    reordered("y", exposed.importance, X, Y[::-1], exposure=1)
    reordered("weights", exposed.contrast, "a", 0, 1, X, weights=COPIES[::-1])
    reordered("y", plots.bands, exposed, X, Y[::-1], along="a", exposure=1.0, ax=ax)
    backwards = Y.reset_index(drop=True)[::-1]
    exposed.predict(X.to_numpy(), exposure=1).log_prob(backwards)
    exposed.importance(X.to_numpy(), backwards, exposure=1)


@pytest.mark.parametrize(
    "kind", [np.int64, np.uint8, np.float32, np.bool_, bool, np.array, torch.tensor]
)
def test_a_scalars_type_does_not_matter(exposed, kind):
    rows = X.to_numpy()
    expected, found = exposed.predict(rows, exposure=1.0), exposed.predict(rows, exposure=kind(1))
    np.testing.assert_array_equal(found.mean, expected.mean)
    np.testing.assert_array_equal(found.cdf(kind(1)), expected.cdf(1.0))
    np.testing.assert_array_equal(
        found.log_prob(Y, censored=kind(0)), expected.log_prob(Y, censored=np.zeros(40))
    )
    np.testing.assert_array_equal(
        exposed.contrast("a", kind(0), kind(1), X), exposed.contrast("a", 0.0, 1.0, X)
    )


@pytest.mark.parametrize("kind", [int, np.int64, torch.tensor])
def test_a_number_that_also_names_a_column(kind):
    rows = np.column_stack([X, COPIES])
    posterior = quiet_fit(COUNTS, rows, Y, ROUGH["map"], exposure=kind(2))
    rate = posterior.predict(rows, exposure=kind(1)).mean
    np.testing.assert_allclose(posterior.predict(rows).mean, rate * COPIES)
    with pytest.warns(DataWarning, match="also has a column 2"):
        np.testing.assert_allclose(posterior.predict(rows, exposure=kind(2)).mean, 2 * rate)


def test_effects_count_weights_as_repeated_rows():
    table = X.assign(w=COPIES)
    posterior = quiet_fit(COUNTS, table, Y, ROUGH["laplace"], weights="w")
    repeated = table.loc[X.index.repeat(COPIES)].assign(w=1)
    expected = posterior.effect("b", repeated)
    quantiles = repeated["b"].quantile(np.linspace(0.02, 0.98, 15), interpolation="nearest")
    assert expected.index.tolist() == quantiles.unique().tolist()
    pd.testing.assert_frame_equal(posterior.effect("b", table), expected)
    pd.testing.assert_frame_equal(posterior.effect("b", X, weights=COPIES), expected)

    change = posterior.predict(X.assign(a=1)).mean - posterior.predict(X.assign(a=0)).mean
    for weights, by in [(None, COPIES), (COPIES / 1000, COPIES), (1.0, None)]:
        found = posterior.contrast("a", 0, 1, table, weights=weights)["mean"]
        assert found == pytest.approx(np.average(change, weights=by))
    with pytest.raises(ValueError, match="count rows equally"):
        posterior.contrast("a", 0, 1, X)
    with pytest.raises(ValueError, match="weights are zero"):
        posterior.effect("a", X, weights=0)


def test_calibration_counts_rows_by_their_weights():
    table, y = X.assign(w=COPIES), X["a"] + 100 * (COPIES == 1)
    posterior = quiet_fit(
        MLP((), prior="normal"), table, X["a"] + X["b"] ** 2, ROUGH["map"], weights="w"
    )
    y = y.mask(COPIES == 5, posterior.predict(table).mean)
    ax = plots.calibration(posterior, table, y, ax=Figure().add_subplot())
    assert ax.lines[0].get_ydata()[-1] == pytest.approx(np.average(COPIES == 5, weights=COPIES))


@pytest.mark.parametrize("scaling", [{}, {"squash": True, "whiten": True}])
def test_the_encoding_counts_weights_as_repeated_rows(scaling):
    table = X.assign(
        gaps=X["b"].mask(X["a"] > 1),
        slip=X["a"].mask(X["b"] == X["b"].min(), 1e6),
        common=X["a"].mask(X["b"].rank() > 38, 1e3),
        cell=[f"cell {i}" for i in range(40)],
        kind=np.select([X["b"] > 0.5, X["a"] > -1], ["Cat", "cat"], None),
        day=(pd.Timestamp("2020") + pd.to_timedelta(X["b"] * 400, "D")).mask(X["a"] < -1),
    )
    copies = COPIES.mask(X["b"].rank() > 38, 20)
    rows = X.index.repeat(copies)
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        weighted = prepare(COUNTS, table, Y, weights=copies, **scaling)
        repeated = prepare(COUNTS, table.loc[rows], Y[rows], **scaling)
    ours, theirs = weighted.encoding.inputs, repeated.encoding.inputs
    assert ours.names == theirs.names
    np.testing.assert_allclose(ours.encode(table), theirs.encode(table), atol=1e-6)
    np.testing.assert_allclose(weighted.extent.centre, repeated.extent.centre)
    np.testing.assert_allclose(weighted.extent.high, repeated.extent.high)


@pytest.mark.parametrize("model", [MLP(), Network(torch.nn.Linear(1, 6))])
def test_a_frequency_table_gets_the_likelihood_of_its_rows(model):
    x, y = np.tile([0.0, 1.0], 6), np.arange(12) // 2
    copies = np.tile([30, 20], 6)
    weighted = prepare(model, x, y, weights=copies).model.likelihood
    assert type(weighted) is type(
        prepare(model, x.repeat(copies), y.repeat(copies)).model.likelihood
    )


def test_weights_do_not_make_an_identifier_an_input():
    table = X.assign(id=range(40), person_id=[f"p{i}" for i in range(40)])
    assert prepare(COUNTS, table, Y, weights=COPIES).encoding.inputs.names == ["a", "b"]


@pytest.mark.filterwarnings("error:.*not writable")
def test_read_only_arrays(tmp_path):
    joblib.dump([each.to_numpy(float) for each in (X, Y + X["a"], COPIES)], tmp_path / "rows")
    rows, y, weights = joblib.load(tmp_path / "rows", mmap_mode="r")
    method = HMC(chains=2, warmup=20, draws=250, steps=1, warm_start=20)
    posterior = quiet_fit(MLP((2,)), rows, y, method, weights=weights)
    expected = posterior.predict(rows)
    joblib.dump(posterior, tmp_path / "fit")
    found = joblib.load(tmp_path / "fit", mmap_mode="r").predict(rows)
    pd.testing.assert_frame_equal(found.to_frame(), expected.to_frame())
    np.testing.assert_array_equal(found.log_prob(y), expected.log_prob(y))
    np.testing.assert_array_equal(found.cdf(y), expected.cdf(y))
