"""A user's model means what it means to Pyro or torch, and its saved fit holds none of its rows."""

import itertools
import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import ROUGH, quiet_fit, regression_function, seeded
from pyro import poutine
from pyro.infer.reparam import LocScaleReparam
from safetensors.numpy import load_file
from saved import make_v3
from saved.make import FOLDER
from scipy import stats
from torch import nn
from torch.nn.utils import prune

from ppl_mlp import MLP, DataWarning, Ensemble, Laplace, Network, compare, fit, load
from ppl_mlp.density.functions.joint import JointProgram
from ppl_mlp.diagnostics import joint_loo

PARALLEL = {"enumerate": "parallel"}
Y = torch.randn(12, generator=torch.Generator().manual_seed(0))
LAPLACE = Laplace(steps=300, draws=200)


def fitted(model, method=LAPLACE, **data):
    return fit(model, data=data, method=method, progress=False)


def mixture(y, scale, mask):
    means = pyro.sample("means", dist.Normal(torch.tensor([-1.0, 0.0, 1.0]), 1.0).to_event(1))
    with pyro.plate("rows", len(y)), poutine.scale(scale=scale), poutine.mask(mask=mask):
        z = pyro.sample("z", dist.Categorical(torch.tensor([0.2, 0.3, 0.5])), infer=PARALLEL)
        pyro.sample("y", dist.Normal(means[z], 1.0), obs=y)


def with_gaps(y, seen):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y, obs_mask=seen)


@pytest.mark.parametrize(
    ("scale", "mask"), [*itertools.product([1.0, 3.0, 1 + Y.abs()], [True, Y > 0])]
)
def test_scales_and_masks_apply_to_a_mixtures_marginal(scale, mask):
    program = JointProgram(mixture, {"y": Y, "scale": scale, "mask": mask})
    means = torch.randn(1, 3, generator=seeded())
    by_row = np.log(stats.norm(means.numpy()).pdf(Y[:, None].numpy()) @ [0.2, 0.3, 0.5])
    expected = (by_row * np.asarray(scale) * np.asarray(mask)).sum()
    assert program.log_densities(means.to(program.dtype))[1].item() == pytest.approx(expected, 1e-4)


def test_the_evidence_under_obs_mask_is_that_of_the_observed_values_which_are_not_saved(tmp_path):
    posterior = fitted(with_gaps, y=Y, seen=torch.arange(12) < 10)
    exact = stats.multivariate_normal(cov=np.eye(10) + 1).logpdf(Y[:10])
    assert posterior.log_evidence == pytest.approx(exact, abs=1e-3)
    posterior.save(tmp_path / "fit")
    assert not any(np.isin(Y[:10], a).sum() > 2 for a in load_file(tmp_path / "fit").values())
    assert list(load(tmp_path / "fit").draws) == ["mean", "y_unobserved"]


def test_shapes_that_would_be_misread_are_refused():
    def broadcasting(x, y):
        pyro.sample("y", dist.Normal(pyro.sample("b", dist.Normal(0, 10)) * x, 0.3), obs=y)

    def without_a_plate(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        change = pyro.sample("change", dist.Categorical(torch.ones(12)), infer=PARALLEL)
        pyro.sample("y", dist.Normal(mean * (torch.arange(12) < change), 1.0), obs=y)

    with pytest.raises(ValueError, match=r"\(12, 1\).*144 terms for 12 observations"):
        fitted(broadcasting, x=Y, y=Y[:, None])
    with pytest.raises(ValueError, match="no plate declares"):
        fitted(without_a_plate, y=Y)


def test_a_reparameterised_site_and_one_named_draw_are_drawn_and_exported():
    def model(y):
        theta = pyro.sample("theta", dist.Normal(pyro.sample("draw", dist.Normal(0.0, 1.0)), 2.0))
        pyro.sample("y", dist.Normal(theta, 1.0), obs=y)

    posterior = fitted(poutine.reparam(model, {"theta": LocScaleReparam(0.0)}), y=Y[0])
    draws, exported = posterior.draws, posterior.to_arviz()
    np.testing.assert_allclose(
        draws["theta"], draws["draw"] + 2 * draws["theta_decentered"], 1e-4, 1e-5
    )
    assert list(exported.observed_data) == ["y"] and {"theta", "draw_"} <= set(exported.posterior)


def switching(x, y=None):
    b = pyro.sample("b", dist.Normal(0.0, 5.0))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Bernoulli(logits=b * x), infer=PARALLEL)
        pyro.sample("y", dist.Normal(10 * z, 1.0), obs=y)


def test_new_rows_do_not_take_the_old_rows_discrete_values():
    x = torch.linspace(-3, 3, 12)
    y = 10.0 * (x > 0) + Y
    y[-2] = 0
    posterior = fitted(switching, x=x, y=y)
    assert posterior.predictive({"x": torch.full((12,), 3.0)})["y"][:, 0].mean() > 6
    assert posterior.predictive({"x": x})["y"][:, -2].mean() < 1


@pytest.mark.filterwarnings("error::ppl_mlp.DataWarning")
def test_other_rows_are_told_that_they_take_the_old_rows_continuous_values():
    def model(x, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(slope * x + effect, 0.1), obs=y)

    posterior = fitted(model, x=Y.flip(0), y=Y)
    np.testing.assert_allclose(posterior.predictive({"x": Y.flip(0)})["y"].mean(0), Y, atol=0.2)
    with pytest.warns(DataWarning, match="'effect' has a value for each fitted row"):
        posterior.predictive({"x": Y})


def test_an_angles_draws_are_gathered_on_one_turn():
    def model(y):
        angle = pyro.sample("angle", dist.VonMises(0.0, 0.1))
        pyro.sample("y", dist.VonMises(angle, 4.0), obs=y)

    program = JointProgram(model, {"y": torch.tensor(3.1)})
    found = program.named(torch.tensor([[-3.2], [3.1], [3.0 + 2 * math.pi]]))["angle"]
    np.testing.assert_allclose(found, [2 * math.pi - 3.2, 3.1, 3.0], rtol=1e-5)


def test_a_function_gets_its_inputs_as_they_were_given():
    def model(x, y=None):
        step = pyro.sample("step", dist.Normal(0.0, 50.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(step * (x[:, 0] > 65), 1.0), obs=y)

    age = torch.linspace(20, 90, 12)[:, None]
    y = 3 * (age[:, 0] > 65) + Y
    posterior = fit(model, age, y, method=LAPLACE, progress=False)
    assert posterior.draws["step"].mean() == pytest.approx(
        float(y[age[:, 0] > 65].mean()), abs=0.01
    )


def test_an_embeddings_padding_row_stays_as_it_was():
    tokens = torch.randint(0, 4, (12, 3), generator=seeded())
    module = nn.Sequential(nn.Embedding(4, 1, padding_idx=0), nn.Flatten(), nn.AvgPool1d(3))
    posterior = quiet_fit(Network(module, pretrained=True), tokens, Y, ROUGH["laplace"])
    assert posterior.predict(0 * tokens).function_draws.std() == 0
    assert module[0].padding_idx == 0 and not posterior.draws["0.weight"][:, :, 0].any()


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_pruned_and_weight_normed_modules_fit_and_others_are_refused_by_name():
    x = torch.randn(12, 2, generator=seeded())
    pruned = prune.custom_from_mask(nn.Linear(2, 1), "weight", torch.tensor([[1.0, 0.0]]))
    mean = quiet_fit(Network(pruned), x, Y, ROUGH["map"]).predict([[1.0, 0.0], [1.0, 1.0]]).mean
    assert mean[0] == pytest.approx(mean[1])
    normed = quiet_fit(Network(nn.utils.weight_norm(nn.Linear(2, 1))), x, Y, ROUGH["map"])
    assert "weight_g" in normed.draws
    with pytest.raises(ValueError, match="TorchScript"):
        Network(torch.jit.script(nn.Linear(2, 1)))
    with pytest.raises(ValueError, match="'shift' has no initial value"):
        fitted(lambda y: with_gaps(y + pyro.param("shift"), None), y=Y)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (MLP((2,)), (4,)),
        (regression_function, (4,)),
        (Network(nn.Linear(4, 1)), (4,)),
        (Network(nn.Linear(4, 1), pretrained=True), (4,)),
        (Network(nn.Sequential(nn.Flatten(), nn.Linear(4, 1)), pretrained=True), (1, 2, 2)),
    ],
)
def test_a_saved_fit_holds_no_training_row(model, shape, tmp_path):
    x = torch.rand(12, *shape, generator=seeded())
    x[0], x[1] = (0.4 + 0.2 * x[:2]).unbind()
    x[2], x[3] = 0.0, 1.0  # A file does hold each column's range.
    posterior = quiet_fit(model, x, Y, ROUGH["map"], standardize=False)
    posterior.save(tmp_path / "fit")
    secret = x[[0, 1, *range(4, 12)]].numpy()
    for array in load_file(tmp_path / "fit").values():
        assert not np.isin(secret, array.astype(np.float32)).any()
    assert b"hashes" not in (tmp_path / "fit").read_bytes()
    again = load(tmp_path / "fit", model=model)
    np.testing.assert_array_equal(again.predict(x).mean, posterior.predict(x).mean)


def test_an_older_files_rows_are_gone_once_it_is_saved_again(tmp_path):
    def holds_a_row(path):
        arrays = load_file(path)
        return any(a.shape == rows.shape and np.allclose(a, rows) for a in arrays.values())

    old = make_v3.loaded(FOLDER / "shaped.v3.fit", "shaped")
    rows = np.asarray(make_v3.IMAGES[:2]).reshape(2, -1)
    old.save(tmp_path / "fit")
    assert holds_a_row(FOLDER / "shaped.v3.fit") and not holds_a_row(tmp_path / "fit")


def test_an_onnx_file_holds_no_training_row(tmp_path):
    x = torch.rand(12, 4, generator=seeded()).double().numpy()
    x[0], x[1] = 0.0, 1.0
    quiet_fit(MLP((2,)), x, Y, ROUGH["map"], standardize=False).to_onnx(tmp_path / "fit.onnx")
    held = (tmp_path / "fit.onnx").read_bytes()
    secrets = [*x[2:].ravel(), *Y.double().numpy()]
    assert not any(kind(v).tobytes() in held for v in secrets for kind in (np.float32, np.float64))


def test_a_loaded_fit_gives_new_rows_discrete_values_of_their_own(tmp_path):
    x = torch.linspace(-3, 3, 12)
    fitted(switching, x=x, y=10.0 * (x > 0) + Y).save(tmp_path / "fit")
    found = load(tmp_path / "fit", model=switching).predictive({"x": torch.full((12,), 3.0)})
    assert found["y"][:, 0].mean() > 6


def test_an_undeclared_axis_inside_a_plate_is_refused():
    def model(x, y=None):
        with pyro.plate("inputs", 3):
            w = pyro.sample("w", dist.Normal(torch.zeros(3, 1), 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(w.sum() * x[:, 0], 1.0), obs=y)

    with pytest.raises(ValueError, match=r"'w' has the batch shape \(3, 3\)"):
        fitted(model, x=Y[:, None], y=Y)
    with pytest.raises(ValueError, match=r"'w' has the batch shape \(3, 3\)"):
        quiet_fit(model, Y[:, None], Y, LAPLACE)


def test_a_sum_over_enumerated_rows_is_refused():
    def model(y):
        p = pyro.sample("p", dist.Beta(1.0, 1.0))
        with pyro.plate("rows", 2):
            z = pyro.sample("z", dist.Bernoulli(p), infer=PARALLEL)
        pyro.sample("y", dist.Normal(z.sum(-1), 1.0), obs=y)

    with pytest.raises(ValueError, match="no plate declares"):
        fitted(model, y=Y[0])


class Doubled(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda value: 1 * value)
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, gradient: 2 * gradient)


@pytest.mark.parametrize("cut", [torch.detach, Doubled.apply])
def test_a_gradient_that_is_not_the_densitys_is_refused(cut):
    def model(x, y=None):
        level, slope = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in ("level", "slope"))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(level + cut(slope) * x[:, 0], 1.0), obs=y)

    with pytest.raises(ValueError, match="The gradient by 'slope'"):
        fitted(model, x=Y[:, None], y=3 * Y)
    with pytest.raises(ValueError, match="The gradient by 'slope'"):
        quiet_fit(model, Y[:, None], 3 * Y, LAPLACE)


def test_held_out_scores_follow_the_models_scale_and_mask():
    def model(x, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
        seen = torch.tensor(True) if y is None else y != -999
        with pyro.plate("rows", len(x)), poutine.scale(scale=x[:, 1]), poutine.mask(mask=seen):
            pyro.sample("y", dist.Normal(slope * x[:, 0], 1.0), obs=y)

    x = np.column_stack([np.tile(Y, 3), np.tile([1.0, 2.0, 5.0], 12)])
    y = np.where(np.arange(36) % 4, 2 * x[:, 0] + np.sin(np.arange(36)), -999)
    options = {"methods": {"laplace": LAPLACE}, "baselines": True, "progress": False}
    study = compare(model, x[:24], y[:24], test=(x[24:], y[24:]), **options)
    seen = 24 + np.flatnonzero(y[24:] != -999)
    by_row = study.posteriors["laplace"].predict(x[seen]).log_prob(y[seen])
    assert study.table.lpd["laplace"] == pytest.approx(np.average(by_row, weights=x[seen, 1]))
    assert (study.table.rmse < 2).all()
    assert 0 < study.posteriors["laplace"].importance(x, y).importance[0] < 20


def test_an_export_of_some_rows_names_them(monkeypatch):
    monkeypatch.setattr(joint_loo, "MOST_VALUES", 5 * LAPLACE.draws)
    posterior = fitted(with_gaps, y=Y, seen=None)
    with pytest.warns(UserWarning, match="5 of the 12 rows"):
        terms = posterior.to_arviz().log_likelihood["y"]
    exact = stats.norm(posterior.draws["mean"][..., None]).logpdf(Y.numpy()[terms["row"]])
    np.testing.assert_allclose(terms, exact, 1e-4)


def test_a_new_sequence_gets_its_own_states():
    def model(y):
        gap, state = pyro.sample("gap", dist.Normal(10.0, 0.1)), 0
        for t in pyro.markov(range(len(y))):
            chances = torch.tensor([[0.7, 0.3], [0.4, 0.6]])[state]
            state = pyro.sample(f"z{t}", dist.Categorical(chances), infer=PARALLEL)
            pyro.sample(f"y{t}", dist.Normal(gap * state, 1.0), obs=y[t])

    posterior = fitted(model, Laplace(steps=100, draws=20), y=torch.tensor([0.0, 10, 0]))
    found = posterior.predictive({"y": torch.tensor([10.0, 0, 10, 10])})
    assert [found[f"z{t}"].float().mean() for t in range(4)] == [1, 0, 1, 1]


def kicks(x, y=None):
    rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
    with pyro.plate("rows", len(x)), poutine.scale(scale=x[:, 0]):
        pyro.sample("y", dist.Poisson(rate), obs=y)


@pytest.mark.parametrize("as_data", [False, True])
def test_a_scale_counts_rows_in_an_ensemble_and_is_named_in_an_export(as_data):
    x, y = torch.tensor([[109.0], [65], [22], [3], [1]]), torch.arange(5.0)
    method = Ensemble(members=40, steps=200, member_steps=10)
    posterior = fitted(kicks, method, x=x, y=y) if as_data else quiet_fit(kicks, x, y, method)
    assert posterior.draws["rate"].std() == pytest.approx(124**0.5 / 201, rel=0.4)
    with pytest.warns(UserWarning, match="scales its observations"):
        posterior.to_arviz()


def test_masked_observations_are_not_exported():
    terms = fitted(with_gaps, y=Y, seen=Y > 0).to_arviz().log_likelihood["y_observed"]
    assert terms["y_observed_observation"].values.tolist() == np.flatnonzero(Y > 0).tolist()


def test_loo_omits_a_masked_observation_whose_discrete_site_is_not_masked():
    def model(y, seen):
        share = pyro.sample("share", dist.Beta(5.0, 5.0))
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", dist.Bernoulli(share), infer=PARALLEL)
            with poutine.mask(mask=seen):
                pyro.sample("y", dist.Normal(z, 1.0), obs=y)

    seen = torch.arange(12) % 3 > 0
    masked, cut = (fitted(model, y=Y[rows], seen=seen[rows]) for rows in (slice(None), seen))
    found = [joint_loo.psis_loo(each._state).by_row for each in (masked, cut)]
    np.testing.assert_allclose(*found, atol=0.01)
    assert masked.to_arviz().log_likelihood["y"].shape[-1] == 8
