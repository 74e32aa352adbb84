"""Frozen parameters, and modules that start from their own weights."""

import copy
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from cases import quiet_fit
from saved.make_v2 import module as saved_module
from torch import nn

from ppl_mlp import Laplace, Network, compare, load
from ppl_mlp.density.program import dense
from ppl_mlp.fitting.problem import prepare
from ppl_mlp.likelihoods import Gaussian
from ppl_mlp.priors import Normal

EXACT = {"prior": Normal(1.0, fan_in=False), "likelihood": Gaussian(0.5)}
SHORT = Laplace(steps=20, rounds=2, polish=False, draws=40)
RANDOM = np.random.default_rng(0)
TABLE, Y = RANDOM.normal(size=(60, 3)), RANDOM.normal(size=60)
IMAGES, TOKENS = RANDOM.normal(size=(60, 1, 5, 5)), RANDOM.integers(20, size=(60, 4))


@pytest.fixture(autouse=True)
def same_weights():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


class Headed(nn.Module):
    """A frozen body that fx could not trace, and a linear head."""

    def __init__(self, *body, outputs=1):
        super().__init__()
        self.body, self.head = nn.Sequential(*body).requires_grad_(False), nn.Linear(4, outputs)

    def features(self, x):
        assert x.isfinite().all()
        return self.body(x).view(len(x), -1, 4).mean(1).tanh()

    def forward(self, x):
        return self.head(self.features(x)).view(len(x), -1)


CASES = {
    "table": (lambda: Headed(nn.Linear(3, 4)), TABLE),
    "images": (lambda: Headed(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4)).eval(), IMAGES),
    "tokens": (lambda: Headed(nn.Embedding(20, 4)), TOKENS),
}


def tensor(X):
    return torch.tensor(X, dtype=torch.float32 if X.dtype.kind == "f" else None)


@pytest.mark.parametrize(("case", "pretrained"), [("table", False), *((k, True) for k in CASES)])
def test_a_head_on_frozen_layers_is_bayesian_regression_on_their_features(
    case, pretrained, tmp_path
):
    module, X = CASES[case][0](), CASES[case][1]
    model = Network(module, **EXACT, pretrained=pretrained)
    method = Laplace(optimizer="newton", steps=3)
    posterior = quiet_fit(model, X[:50], Y[:50], method, standardize=False, gradient="pyro")
    design = np.c_[module.features(tensor(X)).numpy(), np.ones(60)]
    covariance = np.linalg.inv(design[:50].T @ design[:50] / 0.25 + np.eye(5))
    mean = design @ covariance @ design[:50].T @ Y[:50] / 0.25
    sd = np.sqrt(0.25 + ((design @ covariance) * design).sum(1))
    assert set(posterior.draws) == {"head.weight", "head.bias"}
    assert "4 features, computed once" in posterior.account
    posterior.save(tmp_path / "fit")
    thawed = copy.deepcopy(module).requires_grad_()
    copies = load(tmp_path / "fit", model=thawed), pickle.loads(pickle.dumps(posterior))
    for each in (posterior, *copies):
        np.testing.assert_allclose(each.predict(X).mean, mean, atol=1e-4)
        np.testing.assert_allclose(each.predict(X).std, sd, rtol=1e-3)
    with pytest.raises(ValueError, match="predicts otherwise"):
        load(tmp_path / "fit", model=CASES[case][0]())


class Adapted(nn.Module):
    """Frozen and inferred layers alternate, with a residual added in place and a recurrence."""

    def __init__(self):
        super().__init__()
        self.first, self.middle = (nn.Linear(5, 5).requires_grad_(False) for _ in range(2))
        self.adapter, self.last = nn.Linear(5, 5), nn.Linear(3, 3)
        self.recurrent = nn.GRU(5, 3, batch_first=True)

    def forward(self, x):
        hidden = self.first(x[:, 0])
        mixed = self.middle(self.adapter(hidden).relu_())
        mixed += hidden
        return self.last(self.recurrent(mixed)[1][0])


class Branching(Adapted):
    def forward(self, x):
        logits = super().forward(x)
        return logits if logits.abs().max() < 1e9 else -logits


def convolutional():
    layers = nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(18, 4), nn.ReLU(True), nn.Linear(4, 3)
    return nn.Sequential(*layers)


@pytest.mark.parametrize(
    ("build", "told"),
    [(Adapted, "computed once"), (Branching, "at every step"), (convolutional, "module's weights")],
)
def test_a_program_starts_as_the_module_and_has_its_jacobian(build, told):
    module = build()
    problem = prepare(Network(module, pretrained=True), IMAGES, np.arange(60) % 2)
    program, x = problem.program, problem.data.x[:4]
    assert told in problem.account
    first, second = program.initial(2, torch.Generator().manual_seed(0))
    torch.testing.assert_close(program.outputs(first[None], x)[0], module(tensor(IMAGES[:4])))
    assert not torch.equal(first, second)
    exact = torch.autograd.functional.jacobian(lambda p: program.outputs(p[None], x)[0], second)
    torch.testing.assert_close(dense(program.factors(second, x)), exact[..., program.linear])


def test_a_comparison_runs_the_frozen_layers_once_for_each_row(tmp_path):
    module, seen = Headed(nn.Conv2d(1, 4, 3), outputs=3), []
    module.body.register_forward_hook(lambda _, x, __: seen.extend(x[0][:, 0, 0, 0].tolist()))
    model, labels = Network(module, pretrained=True), np.arange(60) % 3
    methods = {"full": SHORT, "kronecker": replace(SHORT, curvature="kronecker")}
    study = compare(model, IMAGES, labels, methods=methods, folds=2, progress=False)
    assert study.table["lpd"].notna().all()
    # The first two rows are also those on which the module is probed.
    assert [seen.count(float(each)) for each in tensor(IMAGES)[2:, 0, 0, 0]] == [1] * 58


def test_images_go_through_validation_resuming_and_the_export():
    model = Network(convolutional(), pretrained=True)
    labels, options = np.arange(60) % 3, {"gradient": "pyro"}
    validation = IMAGES[:9], labels[:9]
    first = quiet_fit(model, tensor(IMAGES), labels, SHORT, validation=validation, **options)
    posterior = quiet_fit(model, IMAGES, labels, SHORT, start=first, **options)
    assert posterior.to_arviz().posterior["0.weight"].shape[2:] == (2, 1, 3, 3)
    with pytest.raises(ValueError, match=r"shape \(5, 5, 1\), but the fit's had \(1, 5, 5\)"):
        posterior.predict(IMAGES.transpose(0, 2, 3, 1))


def test_a_module_is_read_afresh_by_each_fit():
    model = Network(module := nn.Linear(3, 1), pretrained=True)
    assert prepare(model, TABLE, Y).program.linear.numel() == 4
    module.bias.requires_grad_(False)
    problem = prepare(model, pd.DataFrame(TABLE, columns=list("abc")), 100 + Y)
    assert problem.program.linear.numel() == 3
    np.testing.assert_allclose(problem.data.x, TABLE, rtol=1e-6)
    np.testing.assert_allclose(problem.data.y, 100 + Y, rtol=1e-6)


@pytest.mark.parametrize("pretrained", [False, True])
@pytest.mark.parametrize(
    ("last", "outputs"), [(nn.Softmax(1), 3), (nn.Softmax(1), 2), (nn.Sigmoid(), 1)]
)
def test_a_module_that_returns_probabilities_is_refused(last, outputs, pretrained):
    model = Network(nn.Sequential(nn.Linear(3, outputs), last), pretrained=pretrained)
    with pytest.raises(ValueError, match="softmax or a sigmoid"):
        prepare(model, TABLE, np.array(list("abc"))[np.arange(60) % max(2, outputs)])


def test_log_probabilities_and_a_bounded_mean_are_accepted():
    prepare(Network(nn.Sequential(nn.Linear(3, 2), nn.LogSoftmax(1))), TABLE, Y > 0)
    prepare(Network(nn.Sequential(nn.Linear(3, 1), nn.Sigmoid()), pretrained=True), TABLE, Y)


@pytest.mark.parametrize(
    ("build", "X", "pretrained", "message"),
    [
        (lambda: nn.Linear(3, 1).requires_grad_(False), TABLE, False, "nothing to infer"),
        (convolutional, IMAGES, False, "pretrained=True"),
        (convolutional, IMAGES[:, :, :4], True, r"rows of shape \(1, 4, 5\)"),
        (convolutional, np.where(IMAGES > 2, np.nan, IMAGES), True, "missing"),
        (CASES["tokens"][0], [[1, 2]] * 59 + [[1]], True, "differ in shape"),
    ],
)
def test_what_cannot_be_fitted_is_refused_with_the_cause(build, X, pretrained, message):
    with pytest.raises(ValueError, match=message):
        prepare(Network(build(), pretrained=pretrained), X, Y)


def test_a_token_id_is_never_rounded():
    inputs = prepare(Network(CASES["tokens"][0](), pretrained=True), TOKENS, Y).encoding.inputs
    with pytest.raises(ValueError, match="takes int64"):
        inputs.encode(TOKENS + 0.5)


def test_a_post_hoc_fit_keeps_the_weights():
    module, method = nn.Linear(3, 1), Laplace(steps=0, rounds=3)
    posterior = quiet_fit(Network(module, pretrained=True), TABLE, Y, method, gradient="pyro")
    exact = module(tensor(TABLE)).detach()[:, 0]
    np.testing.assert_allclose(posterior.predict(TABLE).mean, exact, atol=1e-5)
    with pytest.raises(ValueError, match="which here are random"):
        quiet_fit(Network(module), TABLE, Y, method, gradient="pyro")


def test_an_earlier_release_inferred_frozen_parameters_too():
    path, x = Path(__file__).parent / "saved" / "network.v2.fit", np.linspace(-1, 1, 5)
    plain, frozen = (load(path, model=saved_module().requires_grad_(on)) for on in (True, False))
    np.testing.assert_array_equal(frozen.predict(x).mean, plain.predict(x).mean)
