"""DataFrames as they come: categories, dates, gaps and useless columns."""

import numpy as np
import pandas as pd
import pytest
from cases import QUICK, quiet_fit

from ppl_mlp import MLP, NUTS, DataWarning
from ppl_mlp._internal import limits
from ppl_mlp.fitting.problem import prepare


def shop(rows=120):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "row": range(rows),
            "customer_id": rng.permutation(rows) + 5000,
            "size": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(size=rows)),
            "town": rng.choice(["Oslo", "Rome", " Rome ", "Lima"], rows),
            "member": rng.choice(["yes", "no"], rows),
            "day": pd.date_range("2024-01-01", periods=rows, freq="3D"),
            "remark": [f"a long remark on order {i}" for i in range(rows)],
            "currency": "EUR",
            "blank": np.nan,
        }
    )
    effects = X["size"].fillna(3) + 2 * X["town"].eq("Oslo") - X["member"].eq("yes")
    return X, (effects + np.sin(2 * np.pi * X["day"].dt.day_of_week / 7)).rename("sales")


@pytest.fixture(scope="module")
def fitted():
    X, y = shop()
    return quiet_fit(MLP(()), X, y.mask(y.index < 4), "laplace")


def test_every_kind_of_column_is_learned_from(fitted):
    X, y = shop()
    np.testing.assert_allclose(fitted.predict(X).mean, y, atol=0.02)
    names = fitted.relevance().index
    assert names[:6].tolist() == [
        "size",
        "size: missing",
        "town: Lima",
        "town: Oslo",
        "town: Rome",
        "member: yes",
    ]


def test_the_account_says_what_was_inferred(fitted):
    for told in [
        "116 rows and 11 inputs, for regression of sales.\n",
        "Categories: town (3), member (2)",
        "day (trend, year, week)",
        "an identifier: row, customer_id",
        "constant: currency",
        "empty: blank",
        "free text: remark",
        "flagged: size",
        "lack of a target: 4 rows",
    ]:
        assert told in fitted.account


def test_columns_match_by_name_and_by_meaning(fitted):
    X = shop()[0]
    other = X[["day", "member", "town", "size"]].assign(extra="x", day=X["day"].astype(str))
    other = other.astype({"town": "category", "size": "Float64"})
    np.testing.assert_array_equal(fitted.predict(other).mean, fitted.predict(X).mean)
    np.testing.assert_array_equal(fitted.predict(X.to_numpy()).mean, fitted.predict(X).mean)
    with pytest.raises(ValueError, match=r"lacks the columns \['town'\]"):
        fitted.predict(X.drop(columns="town"))
    with pytest.raises(ValueError, match="'size' of X holds 'big'"):
        fitted.predict(X.assign(size="big"))


def test_under_a_fixed_prior_an_unseen_category_warns_and_counts_as_average():
    fitted = quiet_fit(MLP((), prior="normal"), *(part[4:] for part in shop()), QUICK["laplace"])
    X = shop()[0][4:]
    with pytest.warns(DataWarning, match="'town' holds 'Bonn'"):
        unseen = fitted.predict(X.assign(town="Bonn")).mean
    assert unseen.mean() == pytest.approx(fitted.predict(X).mean.mean(), abs=1e-6)
    with pytest.warns(DataWarning, match="'member' has missing cells"):
        fitted.predict(X.assign(member=None))


def test_a_stray_word_never_makes_categories():
    X, y = shop()
    X["size"] = X["size"].astype(object).mask(X.index == 7, "tall")
    with pytest.raises(ValueError, match="'tall' in column 'size', row 7"):
        prepare(MLP(), X, y)


def test_a_count_that_is_the_only_input_or_is_named_as_a_quantity_stays():
    y = np.linspace(0, 1, 30)
    assert prepare(MLP(), pd.DataFrame({"number": range(30)}), y).data.x.shape == (30, 1)
    assert prepare(MLP(), pd.DataFrame({"dose": range(30), "a": y}), y).data.x.shape == (30, 2)


def test_the_task_can_be_overruled():
    X, grades = shop()[0], np.arange(120) % 4
    assert "for classification as 0, 1, 2, 3" in prepare(MLP(), X, grades).account
    assert 'overrule that: likelihood="regression"' in prepare(MLP(), X, grades).account
    assert 'overrule that: likelihood="classification"' in prepare(MLP(), X, grades + 5).account
    assert "overrule" not in prepare(MLP(), X, grades % 2).account
    assert "for regression" in prepare(MLP(likelihood="regression"), X, grades).account
    assert "as 5, 6, 7, 8" in prepare(MLP(likelihood="classification"), X, grades + 5).account
    assert "as a, b." in prepare(MLP(), X, ["a", "b ", " a", ""] * 30).account


def test_limits_say_what_to_change():
    X = pd.DataFrame({"code": [f"c{i // 3}" for i in range(3 * limits.ENCODED_COLUMNS + 3)]})
    with pytest.raises(ValueError, match="Drop 'code'"):
        prepare(MLP(prior="normal"), X, np.linspace(0, 1, len(X)))
    with pytest.raises(ValueError, match="limit is 1,000 classes"):
        prepare(MLP(), np.ones((len(X), 1)), X["code"])
    with pytest.raises(ValueError, match="fewer `chains` or `draws`"):
        quiet_fit(MLP(), *shop(), NUTS(draws=10**7))


def test_a_row_alone_is_read_as_it_was_among_the_training_rows():
    X = pd.DataFrame(
        {
            "size": ["1,125", "2,25", "1,5", "0,5"],
            "day": ["12.01.2023", "01.13.2023", "02.14.2023", "03.15.2023"],
            "weight": ["1 kg", "2 kg", "3 kg", "5 kg"],
            "time": pd.date_range("2024", periods=4, freq="5h", tz="Asia/Tokyo"),
        }
    )
    inputs = prepare(MLP(), X, [0.5, 1.5, 2.5, 3.5]).encoding.inputs
    alone = X[:1].assign(time=X["time"][:1].astype(str))
    np.testing.assert_array_equal(inputs.encode(alone), inputs.encode(X)[:1])
    with pytest.raises(ValueError, match=r"'5 lb'.*not in kg"):
        inputs.encode(alone.assign(weight="5 lb"))


def test_columns_named_by_numbers_match_by_name():
    X = pd.DataFrame({2019: [1.0, 2, 4], 2020: [5.0, 3, 1]})
    inputs = prepare(MLP(), X, [0.5, 1.5, 2.5]).encoding.inputs
    np.testing.assert_array_equal(inputs.encode(X[[2020, 2019]]), inputs.encode(X))
