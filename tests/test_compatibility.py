"""The docs' table of what works with what is true, and complete."""

import re
from dataclasses import replace

import numpy as np
import pytest
from cases import QUICK, ROOT, ROUGH, mostly_slow, quiet_fit

from ppl_mlp import MLP
from ppl_mlp.likelihoods import LIKELIHOODS
from ppl_mlp.models.priors import PRIORS

SECTION = (ROOT / "docs" / "models.md").read_text("utf-8").split("## What works with what")[1]
HEADER, _, *ROWS = (
    [cell.strip(" `") for cell in line.strip("|").split("|")]
    for line in re.search(r"(^\|.*\n)+", SECTION, re.M)[0].splitlines()
)
LENGTHS = {"warmup": 3, "draws": 10, "warm_start": 3, "steps": 3, "sgd_steps": 40}
SHORT = {
    name: replace(method, **{key: value for key, value in LENGTHS.items() if hasattr(method, key)})
    for name, method in ROUGH.items()
}


def test_the_table_is_complete():
    expected = [(c.kind, name) for c in (PRIORS, LIKELIHOODS) for name in c.classes]
    assert [tuple(row[:2]) for row in ROWS] == expected
    assert set(", ".join(HEADER[2:-1]).lower().split(", ")) == set(QUICK)


@pytest.mark.parametrize(
    "row",
    mostly_slow(ROWS, [row for row in ROWS if "no" in row]),
    ids=lambda row: "-".join(row[:2]),
)
def test_each_cell(row):
    part, name, *cells, fused = row
    X = np.random.default_rng(0).normal(size=(30, 2))
    y = (X[:, 0] > 0).astype(int) + (name in ("gamma", "log_normal", "weibull"))
    y = {"beta": 0.3 + 0.4 * y, "multivariate_gaussian": X}.get(name, y)
    model = MLP((3,), **{"prior": "normal", "likelihood": "bernoulli", part: name})
    for methods, cell in zip(HEADER[2:-1], cells, strict=True):
        for method in methods.lower().split(", "):
            short = SHORT[method]
            if (part, name) == ("prior", "laplace") and hasattr(short, "polish"):
                short = replace(short, optimizer="lbfgs")  # Adam would reach no exact zeros.
            if cell == "no":
                with pytest.raises(ValueError, match=" needs "):
                    quiet_fit(model, X, y, short)
                continue
            posterior = quiet_fit(model, X, y, short)
            assert np.isfinite(posterior.predict(X).log_prob(y)).all()
            assert (posterior.gradient_path == "fused") == (fused == "yes")
