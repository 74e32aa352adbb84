"""Each kind of model goes through the same preparation, state, runner and store."""

import gc
import inspect
import weakref
from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import ROUGH, linear, quiet_fit

from ppl_mlp import MLP, SVI, DataWarning, Search, compare, fit, load
from ppl_mlp.comparison.store import _Digest
from ppl_mlp.fitting.problem import prepare
from ppl_mlp.io.values import ParseOptions
from ppl_mlp.likelihoods import Gamma
from ppl_mlp.rows import OPTIONS

X, Y = linear()
DATA = {"y": torch.tensor(Y, dtype=torch.float32)}
TEMPERED = SVI(steps=20, warm_start=5, draws=200, kl_weight=0.5)


def mean_model(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean, 3.0), obs=y)


def test_a_folder_does_not_reuse_a_fit_whose_category_had_another_order(tmp_path):
    dose = np.where(X[:, 0] > 0, "high", "low")

    def study(order):
        table = pd.DataFrame({"dose": pd.Categorical(dose, order, ordered=True), "b": X[:, 1]})
        options = {"methods": [ROUGH["map"]], "folder": tmp_path, "progress": False}
        return compare(MLP((2,), monotone={"dose": 1}), table, Y, **options).runs["reused"].item()

    assert [study(order) for order in (["low", "high"], ["high", "low"], ["low", "high"])] == [
        False,
        False,
        True,
    ]


def test_the_digest_covers_what_a_table_or_a_setting_declares():
    labels, noted = pd.DataFrame({"a": ["1", "2"]}), pd.DataFrame({"a": ["1", "2"]})
    ParseOptions(decimal=",").note_on(noted)
    moments = pd.date_range("2020", periods=2)
    deep = [[[[[[[[[[[1]]]]]]]]]]]
    values = [
        labels,
        noted,
        pd.DataFrame({"a": ["1", 2]}),
        labels.astype("category"),
        labels.astype(pd.CategoricalDtype(["1", "2"], ordered=True)),
        labels.astype(pd.CategoricalDtype(["2", "1"], ordered=True)),
        labels.astype(pd.CategoricalDtype(["1", "2", "3"])),
        *(moments, moments.tz_localize("UTC"), moments[0], moments[1]),
        *({1}, {2}, deep, [[[[[[[[[[[2]]]]]]]]]]]),
    ]
    assert len({_Digest(each).hex for each in values}) == len(values)
    assert _Digest(labels).hex == _Digest(labels.set_axis([5, 6])).hex


def test_a_comparison_with_data_is_resumed_from_its_folder(tmp_path):
    options = {"methods": [TEMPERED], "folder": tmp_path, "version": 1, "progress": False}
    first, again, other = (
        compare(mean_model, data=data, **options) for data in (DATA, DATA, {"y": DATA["y"] + 1})
    )
    assert [each.runs["reused"].item() for each in (first, again, other)] == [False, True, False]
    ours, theirs = (each.posteriors["svi"] for each in (first, again))
    np.testing.assert_array_equal(ours.draws["mean"], theirs.draws["mean"])
    assert "log_likelihood" in theirs.to_arviz()


def test_sampling_weights_have_no_evidence_to_search_by():
    options = {"weights": 1 + np.arange(len(Y)) % 3, "weight_type": "sampling"}
    with pytest.raises(ValueError, match="no evidence to search by"):
        quiet_fit(MLP(), X, Y, "laplace", tune=Search(hidden=[1, 2], by="evidence"), **options)


def test_a_thinned_fit_with_data_keeps_its_history_and_its_tempering(tmp_path):
    posterior = fit(mean_model, data=DATA, method=TEMPERED, progress=False)
    posterior.save(tmp_path / "whole")
    for whole in (posterior, load(tmp_path / "whole")):
        thin = whole.thinned(100)
        pd.testing.assert_frame_equal(thin.history, posterior.history)
        assert thin.to_arviz().posterior.attrs["kl_weight"] == 0.5
        np.testing.assert_array_equal(thin.draws["mean"], posterior.draws["mean"][:, 1::2])


@pytest.mark.parametrize("given", [{"model": mean_model, "data": DATA}, {"model": MLP((2,))}])
def test_a_thinned_fit_lets_go_of_the_other_draws(given):
    rows = {} if "data" in given else {"X": X, "y": Y}
    posterior = fit(**given, **rows, method=ROUGH["hmc"], progress=False)
    draws = weakref.ref(posterior._state.approximation.positions.untyped_storage())
    thin = posterior.thinned(50)
    del posterior
    gc.collect()
    assert draws() is None and thin._state.draws == 50


def test_a_start_that_falls_back_on_a_fresh_fit_keeps_its_scaling():
    scaling, amounts = {"whiten": True, "squash": True}, np.exp(Y / 3)
    chosen = quiet_fit(MLP((2,), likelihood=Gamma()), X, amounts, ROUGH["map"], **scaling)
    with pytest.warns(DataWarning, match="starts afresh"):
        found = prepare(MLP((2,)), X, Y, start=chosen)
    torch.testing.assert_close(found.data.x, prepare(MLP((2,)), X, Y, **scaling).data.x)


def test_what_a_model_learned_of_its_inputs_is_no_option():
    assert not {"categories", "knots", "roles"} & set(inspect.signature(MLP).parameters)
    model = prepare(MLP((2,), frequencies=4), X, Y).model
    assert model._inputs.knots and model == replace(model)


def test_row_options_are_keywords_of_fit_and_compare():
    for function in (fit, compare):
        assert OPTIONS.keys() <= inspect.signature(function).parameters.keys()
        with pytest.raises(TypeError, match="unexpected keyword argument 'weight'"):
            function(MLP(), X, Y, weight=Y)


def test_a_start_carries_its_row_options_over():
    table = pd.DataFrame({"a": X[:, 0], "years": 1.0 + np.arange(len(X)) % 3, "w": 2.0})
    counts, model = np.abs(Y).round(), MLP((), likelihood="poisson")
    named = {"exposure": "years", "weights": "w", "weight_type": "sampling"}
    earlier = quiet_fit(model, table, counts, ROUGH["laplace"], **named)
    resumed = prepare(model, table, counts, start=earlier)
    assert resumed.encoding.rows == earlier._state.encoding.rows
    torch.testing.assert_close(resumed.data.offset, earlier._state.data.offset)
    earlier = quiet_fit(model, table, counts, ROUGH["map"], exposure=table["years"])
    with pytest.raises(ValueError, match="took its exposure from an array"):
        prepare(model, table, counts, start=earlier)


def test_groups_by_name_are_those_of_the_column_which_stays_an_input():
    table = pd.DataFrame({"a": X[:, 0], "town": np.resize(list("pqrs"), len(X))})
    named, given = (prepare(MLP(()), table, Y, groups=each) for each in ("town", table["town"]))
    assert named.account == given.account and "town" in named.encoding.inputs.used
    assert torch.equal(named.data.group, given.data.group)


def test_rows_that_are_all_censored_on_one_side_are_refused():
    with pytest.raises(ValueError, match="Every row is censored on the same side"):
        prepare(MLP(()), X, Y, censored=np.ones(len(Y)))
    assert prepare(MLP(()), X, Y, censored=np.sign(Y)).data.censored.all()
