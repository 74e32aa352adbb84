"""Each warning is raised once in a public call, at the line that made the call."""

import warnings

import numpy as np
import pandas as pd
import pytest
from cases import ROUGH, linear, quiet_fit

from ppl_mlp import MLP, DataWarning

X, Y = linear()
TABLE = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "town": np.resize(["Oslo", "Rome"], len(X))})


@pytest.fixture(scope="module")
def posterior():
    return quiet_fit(MLP(()), TABLE, Y, ROUGH["laplace"])


def raised_by(call):
    with warnings.catch_warnings(record=True, action="always") as found:
        call()
    return [each for each in found if each.category is DataWarning]


def test_a_warning_points_at_the_callers_line(posterior):
    new = TABLE.assign(town="Bern")
    wild = TABLE.assign(a=TABLE["a"].mask(TABLE.index == 3, 1e6))
    for call in (
        lambda: posterior.predict(new),
        lambda: posterior.slope("a", new),
        lambda: quiet_fit(MLP(()), wild, Y, ROUGH["map"]),
    ):
        (found,) = raised_by(call)
        assert found.filename.endswith(("test_warnings.py", "cases.py"))


def test_a_call_that_predicts_many_times_warns_once_and_the_next_call_warns_again(posterior):
    for _ in range(2):
        (found,) = raised_by(lambda: posterior.effect("a", TABLE.assign(town="Bern")))
        assert "'Bern'" in str(found.message)
