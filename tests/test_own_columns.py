"""A user's function or module finds each column of X where the user put it."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import QUICK, quiet_fit, regression_function

from ppl_mlp import DataWarning, Network, load
from ppl_mlp.fitting.problem import prepare

pytestmark = pytest.mark.filterwarnings("error::ppl_mlp.DataWarning")
RANDOM = np.random.default_rng(0)
A, B = RANDOM.normal(3, 2, size=(2, 30))
Y = 2 * B + RANDOM.normal(size=30)
CODES = np.arange(30) % 3
FIRST = {
    "gaps": np.where(CODES == 0, np.nan, A),
    "category": np.array([*"xyz"])[CODES],
    "dates": pd.date_range("2020", periods=30, freq="17D"),
    "identifier": [f"row{i}" for i in range(30)],
    "constant": ["same"] * 30,
}


def reading(term):
    """A regression on `term(x)`."""

    def model(x, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(slope * term(x), 1.0), obs=y)

    return model


def table(first):
    return pd.DataFrame({"first": first, "a": A, "b": B})


def raw(model, X, **options):
    return prepare(model, X, Y, standardize=False, **options)


@pytest.mark.parametrize("kind", FIRST)
def test_columns_keep_their_positions(kind):
    X = table(FIRST[kind])
    for model in (reading(lambda x: x[:, 2]), regression_function):
        problem = raw(model, X)
        np.testing.assert_allclose(problem.data.x[:, 1:3], X[["a", "b"]], 1e-6)
        np.testing.assert_array_equal(problem.encoding.inputs.encode(X)[:, 2], B)
        assert "1 = a, 2 = b" in problem.account


def test_the_coefficient_is_that_of_the_users_column(tmp_path):
    X, model = table(FIRST["gaps"]).assign(name=FIRST["identifier"]), reading(lambda x: x[:, 2])
    posterior = quiet_fit(model, X, Y, QUICK["map"], standardize=False)
    slope = B @ Y / (B @ B + 0.01)
    assert posterior.draws["slope"].item() == pytest.approx(slope, rel=1e-3)
    posterior.save(tmp_path / "fit")
    found = load(tmp_path / "fit", model=model).predict(X)
    np.testing.assert_allclose(found.mean, slope * B, 1e-3)


def test_a_column_named_as_weights():
    X = table(CODES + 1)
    np.testing.assert_allclose(
        raw(reading(lambda x: x[:, 2]), X, weights="first").data.x[:, 2], B, 1e-6
    )
    for place in (0, 1):
        with pytest.warns(DataWarning, match="could count it or skip it"):
            problem = raw(reading(lambda x, place=place: x[:, place]), X, weights="first")
        np.testing.assert_allclose(problem.data.x[:, place], A, 1e-6)
    assert raw(regression_function, X, weights="first").encoding.inputs.names == ["a", "b"]


@pytest.mark.parametrize(("kind", "width"), [("identifier", 2), ("identifier", 3), ("category", 5)])
def test_a_module_gets_the_width_that_it_was_built_for(kind, width):
    assert raw(Network(torch.nn.Linear(width, 1)), table(FIRST[kind])).data.x.shape[1] == width


def test_counting_from_the_end():
    last = reading(lambda x: x[:, -1])
    np.testing.assert_allclose(raw(last, table(FIRST["category"])).data.x[:, -1], B, 1e-6)
    with pytest.raises(ValueError, match="from the end"):
        raw(last, table(A).assign(b=FIRST["gaps"]))
    with pytest.raises(ValueError, match="from the end"):
        raw(reading(lambda x: x[:, 1] + x[:, -1]), table(FIRST["gaps"]))


@pytest.mark.parametrize(
    ("kind", "term", "cause"),
    [
        ("identifier", lambda x: x[:, 0], "left out as an identifier"),
        ("category", lambda x: torch.arange(3.0)[x[:, 0].long()], "one-hot"),
        ("gaps", lambda x: x @ torch.ones(3), "3 = first: missing"),
    ],
)
def test_refusals_name_the_cause(kind, term, cause):
    with pytest.raises(ValueError, match=cause):
        raw(reading(term), table(FIRST[kind]))


def test_part_of_a_category_warns():
    with pytest.warns(DataWarning, match="only some"):
        raw(reading(lambda x: x[:, :3].sum(1) + x[:, 3] * x[:, 4]), table(FIRST["category"]))


@pytest.mark.parametrize(
    "term",
    [
        lambda x: torch.arange(3.0)[x[:, 0].long()],
        lambda x: torch.arange(3.0)[x.int()[:, 0]],
        lambda x: torch.arange(3.0)[(x.T[0] - 1).round().to(torch.long)],
        lambda x: torch.nn.functional.embedding(x[..., :1].long(), torch.ones(3, 1)).flatten(),
        lambda x: x[:, 1] * (x.unbind(1)[0] == 1),
        lambda x: torch.where(x[:, 0].bool(), x[:, 1], x[:, 2]),
    ],
)
def test_an_index_is_never_rescaled(term):
    with pytest.raises(ValueError, match=r"'first'.*standardize=False"):
        prepare(reading(term), table(CODES), Y, standardize=True)
    np.testing.assert_array_equal(raw(reading(term), table(CODES)).data.x[:, 0], CODES)


def test_an_index_with_gaps_is_refused():
    with pytest.raises(ValueError, match="missing cells"):
        raw(reading(lambda x: x[:, 0].long()), table(np.where(A > 4, np.nan, CODES)))


def test_thresholds_and_bins_are_no_indices():
    model = reading(lambda x: (x[:, 0] > 0).long() + x[:, 1].floor().long())
    assert prepare(model, table(CODES), Y, standardize=True).encoding.inputs.scaling.rescales


def test_a_functions_inputs_are_standardised_only_on_request():
    default = prepare(regression_function, table(A), Y)
    asked = prepare(regression_function, table(A), Y, standardize=True)
    np.testing.assert_allclose(default.data.x, table(A), rtol=1e-6)
    np.testing.assert_allclose(asked.data.x.mean(0), 0, atol=1e-5)
    assert "standardised" in asked.account and "standardised" not in default.account


def test_a_parameter_without_a_constraint():
    def model(x, y=None):
        slope = pyro.param("slope", torch.tensor(0.5))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(slope * x[:, 0], 1.0), obs=y)

    posterior = quiet_fit(model, B, Y, QUICK["map"], standardize=False)
    assert posterior.draws["slope"].item() == pytest.approx(B @ Y / (B @ B), rel=1e-3)


@pytest.mark.parametrize(
    "term", [lambda x: x.mean(1), lambda x: x[:, 1:].sum(1), lambda x: x.flip(1)[:, 0]]
)
def test_a_flag_is_never_pooled_with_the_columns(term):
    with pytest.raises(ValueError, match="no parameters for each"):
        prepare(reading(term), table(FIRST["gaps"]), Y, standardize=False)
    assert prepare(reading(lambda x: x[:, :3].mean(1)), table(FIRST["gaps"]), Y, standardize=False)


def test_a_category_of_two_numbers_is_not_compared_with_its_old_values():
    with pytest.raises(ValueError, match="1 and 2 become 0 and 1"):
        X = table(pd.Categorical(1 + CODES % 2))
        prepare(reading(lambda x: x[:, 0] == 1), X, Y, standardize=False)


def test_laplace_fits_a_distribution_whose_parameters_are_in_its_transforms():
    def model(x, y=None):
        log_scale = pyro.sample("log_scale", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Weibull(log_scale.exp().expand(len(x)), 1.0), obs=y)

    draws = quiet_fit(model, A, np.exp(A / 3), "laplace", standardize=False).draws["log_scale"]
    assert draws.mean() == pytest.approx(np.log(np.exp(A / 3).mean()), abs=0.01)
    assert draws.std() == pytest.approx(30**-0.5, rel=0.1)
