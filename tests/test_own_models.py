"""Models as people write them, and the silent wrong answers that they could give."""

import copy
import warnings
from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.special
import torch
from cases import (
    FOR_FUNCTIONS,
    QUICK,
    SILENT,
    exact_linear_posterior,
    linear,
    quiet_fit,
    seeded,
    sine,
    target_of,
    with_ones,
)
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch import nn

from ppl_mlp import HMC, MCLMC, MLP, NUTS, SGHMC, SVI, Laplace, Network, compare, load
from ppl_mlp.backends.selection import select_backend
from ppl_mlp.diagnostics.loo import psis_loo
from ppl_mlp.likelihoods import Gaussian
from ppl_mlp.priors import Normal

X, Y = linear()
EXACT = {"prior": Normal(1.0, fan_in=False), "likelihood": Gaussian(0.5)}


def small_module(inputs=1, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, outputs))


@pytest.mark.parametrize("method", FOR_FUNCTIONS)
def test_a_module_fits_by_every_method_and_is_left_untouched(method, tmp_path):
    (x, y), module = sine(80, noise=0.1), small_module()
    before = copy.deepcopy(module.state_dict())
    posterior = quiet_fit(Network(module, prior="normal"), x, 100 + 50 * y, QUICK[method])
    assert posterior.gradient_path == "compiled"
    assert np.abs(posterior.predict(x).mean - 100 - 50 * np.sin(x[:, 0])).mean() < 12
    assert posterior.draws["0.weight"].shape[2:] == (8, 1)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    posterior.save(tmp_path / "fit")
    loaded = load(tmp_path / "fit", model=Network(small_module()))
    np.testing.assert_array_equal(loaded.predict(x).std, posterior.predict(x).std)


@pytest.mark.parametrize("prior", ["normal", "hierarchical", "horseshoe"])
def test_a_module_has_the_density_of_the_mlp_that_it_spells(prior):
    module = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    prior = {"name": prior, "ard": False} if prior == "hierarchical" else prior
    ours, theirs = (
        target_of(m, X, Y) for m in (Network(module, prior=prior), MLP((4,), prior=prior))
    )
    position = theirs.initial(2, seeded())
    torch.testing.assert_close(ours.value_and_grad(position), theirs.value_and_grad(position))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_laplace_on_a_linear_module_is_exact(dtype):
    model = Network(nn.Linear(3, 1).to(dtype), **EXACT)
    posterior = quiet_fit(model, X, Y, "laplace", standardize=False)
    _, precision, evidence = exact_linear_posterior(with_ones(X), Y, 1.0, 0.5)
    assert posterior.log_evidence == pytest.approx(evidence, abs=1e-3)
    sd = np.diag(np.linalg.inv(precision))[:3] ** 0.5
    np.testing.assert_allclose(posterior.draws["weight"].std(1).ravel(), sd, rtol=1e-3)


@pytest.mark.parametrize(("classes", "outputs"), [(2, 1), (2, 2), (3, 3)])
def test_a_module_classifies(classes, outputs):
    labels = np.array(list("abc"))[X[:, :classes].argmax(1)]
    model = Network(nn.Linear(3, outputs))
    study = compare(model, X, labels, methods=[QUICK["mclmc"]], progress=False)
    assert study.table["accuracy"].item() > 0.8


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: Network(small_module(2)), "fails on rows of 3 encoded inputs"),
        (lambda: Network(small_module(3, 2)), r"needs \(37, 1\)"),
        (
            lambda: Network(nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))),
            "BatchNorm1d layer '0'",
        ),
        (lambda: Network(nn.Sequential(nn.Dropout(), nn.Linear(3, 1))), r"Call eval\(\)"),
        (lambda: Network(nn.Tanh()), "no parameters"),
        (lambda: small_module(3), r"Network\(module\)"),
    ],
)
def test_a_module_that_cannot_serve_is_refused_with_the_cause(model, message):
    with pytest.raises(ValueError, match=message):
        quiet_fit(model(), X, Y, "map")


def test_layers_in_evaluation_mode_are_fixed_functions():
    module = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 1)).eval()
    posterior = quiet_fit(Network(module), X, Y, QUICK["mclmc"])
    assert posterior.gradient_path == "compiled"
    assert np.std(posterior.predict(X).mean - Y) < 0.6


class Tutorial(PyroModule):
    """Its bias, its last layer and its noise are ordinary parameters, each of another kind."""

    def __init__(self):
        super().__init__()
        self.linear = PyroModule[nn.Linear](3, 1)
        self.linear.weight = PyroSample(dist.Normal(0.0, 2.0).expand([1, 3]).to_event(2))
        self.direct = nn.Linear(3, 1, bias=False)
        self.frozen = nn.Parameter(torch.tensor(1.0), requires_grad=False)
        self.sigma = PyroParam(torch.tensor(3.0), constraint=dist.constraints.positive)

    def forward(self, x, y=None):
        mean = self.frozen * self.linear(x * torch.tensor([1, 1, 0])) + self.direct(
            x * torch.tensor([0, 0, 1])
        )
        mean = pyro.deterministic("mean", mean.squeeze(-1))
        with pyro.plate("data", x.shape[0]):
            pyro.sample("obs", dist.Normal(mean, self.sigma), obs=y)
        return mean


@pytest.mark.parametrize("gradient", ["auto", "pyro"])
def test_a_pyro_module_learns_its_ordinary_parameters(gradient):
    model, stored = Tutorial(), set(pyro.get_param_store())
    before = copy.deepcopy(model.state_dict())
    method = (
        NUTS(chains=2, warmup=200, draws=200) if gradient == "auto" else Laplace(steps=20, starts=1)
    )
    posterior = quiet_fit(model, X, Y + 5, method, standardize=False, gradient=gradient)
    assert posterior.gradient_path == {"auto": "compiled"}.get(gradient, gradient)
    assert posterior.draws["sigma"].mean() == pytest.approx(0.5, abs=0.1)
    assert posterior.draws["linear.bias"].mean() == pytest.approx(5.5, abs=0.2)
    assert posterior.draws["direct.weight"][..., 2].mean() == pytest.approx(2, abs=0.2)
    assert "frozen" not in posterior.draws
    assert "ordinary parameters" in str(posterior.diagnose().notes)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert set(pyro.get_param_store()) == stored


def test_a_function_learns_its_params_and_modules():
    layer = nn.Linear(3, 1)

    def model(x, y):
        noise = pyro.param("noise", torch.tensor(2.0), constraint=dist.constraints.positive)
        pyro.sample("target", dist.Normal(pyro.module("layer", layer)(x)[:, 0], noise), obs=y)

    draws = quiet_fit(model, X, Y, "map", standardize=False).draws
    best, residuals = np.linalg.lstsq(with_ones(X), Y)[:2]
    np.testing.assert_allclose(draws["layer.weight"].ravel(), best[:3], atol=0.01)
    assert draws["noise"].item() == pytest.approx((residuals[0] / len(Y)) ** 0.5, rel=0.01)


def test_the_export_has_the_prior_and_deterministic_sites():
    posterior = quiet_fit(Tutorial(), X, Y, QUICK["nuts"], standardize=True)
    data = posterior.to_arviz()
    assert data.posterior["mean"].dims == ("chain", "draw", "row")
    np.testing.assert_allclose(data.posterior["mean"], data.posterior["prediction"], atol=1e-5)
    assert float(data.prior["linear.weight"].std()) == pytest.approx(2, rel=0.1)
    assert data.prior_predictive["y"].shape[2:] == data.observed_data["y"].shape
    assert data.prior["mean"].shape[2] == len(X)


@pytest.mark.parametrize("method", ["nuts", "mclmc", "svi", "laplace"])
def test_a_model_in_double_precision_keeps_it(method):
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(torch.zeros(3, dtype=torch.float64), 2.0).to_event(1))
        pyro.sample("y", dist.Normal(1e9 + x @ w, 0.5), obs=y)

    posterior = quiet_fit(model, X, 1e9 + Y, QUICK[method], standardize=False)
    assert (posterior.gradient_path, posterior.draws["w"].dtype) == ("compiled", np.float64)
    mean = exact_linear_posterior(X, Y, 2.0, 0.5)[0]
    np.testing.assert_allclose(posterior.draws["w"].mean((0, 1)), mean, atol=0.06)


@pytest.mark.parametrize(
    "method",
    [NUTS(), HMC(steps=8), MCLMC(), SGHMC(draws=300, steps=30), Laplace()],
    ids=lambda m: type(m).__name__,
)
def test_a_temperature_raises_the_likelihood_to_its_reciprocal(method, tmp_path):
    posterior = quiet_fit(
        MLP((), **EXACT), X, Y, replace(method, temperature=0.25), standardize=False
    )
    precision = exact_linear_posterior(with_ones(X), Y, 1.0, 0.25)[1]
    sd = np.diag(np.linalg.inv(precision))[:3] ** 0.5
    np.testing.assert_allclose(posterior.draws["output_weight"].std((0, 1))[0], sd, rtol=0.12)
    assert "tempered" in str(posterior.diagnose().notes)
    assert np.isnan(psis_loo(posterior._state).loo) and posterior.log_evidence is None
    posterior.save(tmp_path / "fit")
    assert load(tmp_path / "fit")._state.approximation.is_tempered


class Erf(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return torch.from_numpy(scipy.special.erf(x.detach().numpy()))

    @staticmethod
    def backward(context, grad):
        return grad * 2 / np.pi**0.5 * (-(context.saved_tensors[0] ** 2)).exp()


class Sine(torch.autograd.Function):
    """Only its backward pass leaves torch."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(context, grad):
        return grad * torch.from_numpy(np.cos(context.saved_tensors[0].detach().numpy()))


def masked(w, x):
    mean = torch.zeros(len(x))
    mean[x > 0] = w * x[x > 0]
    return mean


ESCAPES = {
    "NumPy": lambda w, x: w * torch.as_tensor(np.tanh(x)),
    "numpy": lambda w, x: w * torch.from_numpy(np.tanh(x.numpy())),
    "tolist": lambda w, x: w * torch.tensor([v**2 for v in x.tolist()]),
    "detached": lambda w, x: w * x + torch.as_tensor(w.detach().numpy()) * x**2,
    "mask": masked,
    "leaves torch": lambda w, x: Erf.apply(w * x),
    "backward": lambda w, x: Sine.apply(w * x),
    "list of tensors": lambda w, x: w * torch.stack([torch.tensor([v, 1.0]).prod() for v in x]),
    "torch.stack": lambda w, x: w * x + x.new_tensor([[w.detach()]])[0] * x**2,
    "makes a tensor": lambda w, x: w * torch.as_tensor(list(x)),
    "float()": lambda w, x: w * torch.Tensor(list(x)),
    "float16": lambda w, x: w * x.half(),
    "sort": lambda w, x: torch.stack([w * x, x], -1).sort().values[:, 0],
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ESCAPES)
def test_no_recording_freezes_what_it_cannot_see(name):
    def model(x, y=None):
        mean = ESCAPES[name](pyro.sample("w", dist.Normal(0.0, 1.0)), x[:, 0])
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    with warnings.catch_warnings(record=True, action="always") as said:
        target = select_backend(target_of(model, X, Y), required=False, progress=SILENT)
    assert target.path == "pyro"
    assert any("Pyro's gradient" in str(w.message) for w in said) == (name == "backward")
    assert ("disagrees" if name == "backward" else name.replace("detached", "numpy")) in str(
        [target.notes, *(w.message for w in said)]
    )
    arguments = {"position": torch.tensor([[1.5]]), "rows": torch.arange(10, 20)}
    expected = target.value_and_grad(**arguments)
    target._gradient.calls_before_recording = 2
    with warnings.catch_warnings(record=True, action="always") as said:
        for _ in range(3):
            target.value_and_grad(torch.tensor([[-0.3]]), rows=torch.arange(10))
    assert any("not recorded" in str(w.message) for w in said) == (name == "backward")
    torch.testing.assert_close(target.value_and_grad(**arguments), expected)


def with_mean(mean):
    def model(x, y=None):
        pyro.sample(
            "y", dist.Normal(mean(pyro.sample("w", dist.Normal(0.0, 1.0)), x[:, 0], y), 1), obs=y
        )

    return model


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        (lambda w, x, y: w * (x - x.mean()), "depends on the other rows"),
        (lambda w, x, y: w * x * len(x[x > 0]), "depends on the other rows"),
        (lambda w, x, y: w * x.cumsum(0), "depends on the other rows"),
        (lambda w, x, y: w * torch.arange(len(x)), "depends on the other rows"),
        (lambda w, x, y: w * x + torch.randn(len(x)), "another result each time"),
        (lambda w, x, y: w * x + (0 if y is None else y.mean()), "without them"),
    ],
)
def test_a_model_that_is_no_fixed_function_of_its_sites_is_refused(mean, message):
    with pytest.raises(ValueError, match=message):
        quiet_fit(with_mean(mean), X, Y, "map")


def test_a_factor_of_the_rows_counts_in_full_and_refuses_minibatches():
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        pyro.factor("penalty", -0.5 * (w * x[:, 1]).square().sum())
        pyro.sample("y", dist.Normal(w * x[:, 0], 1.0), obs=y)

    posterior = quiet_fit(model, X, Y, Laplace(steps=50, starts=1), standardize=False)
    assert posterior.draws["w"].std() == pytest.approx(
        (1 + np.sum(X[:, :2] ** 2)) ** -0.5, rel=1e-3
    )
    with pytest.raises(ValueError, match="minibatch would change it"):
        quiet_fit(model, X, Y, SVI(batch_size=10, warm_start=0), standardize=True)


def weighted(how):
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, torch.ones(3)).to_event(1))
        noise, kept = dist.Normal(x @ w, 0.5), x[:, 0] > 0
        handler = {
            "scale": pyro.poutine.scale(scale=10),
            "mask": pyro.poutine.mask(mask=kept),
            "by row": pyro.poutine.scale(scale=1 + x[:, 1].abs()),
        }
        with pyro.plate("rows", len(x)), handler.get(how, pyro.poutine.scale(scale=1)):
            pyro.sample("y", noise.mask(kept) if how == "dist.mask" else noise, obs=y)

    return model


@pytest.mark.parametrize("how", ["scale", "by row", "mask", "dist.mask"])
def test_scales_and_masks_reach_laplace_the_export_and_loo(how):
    weights = {"scale": np.full(60, 10), "by row": 1 + np.abs(X[:, 1])}.get(how, X[:, 0] > 0)
    y = np.where(weights > 0, Y - 0.5, -7)
    posterior = quiet_fit(weighted(how), X, y, "laplace", standardize=False)
    root = weights**0.5
    precision = exact_linear_posterior(X * root[:, None], y * root, 1.0, 0.5)[1]
    np.testing.assert_allclose(
        posterior.draws["w"].std(1)[0], np.diag(np.linalg.inv(precision)) ** 0.5, rtol=1e-3
    )
    assert (posterior.gradient_path, posterior.diagnose().findings) == ("compiled", ())
    direct = dist.Normal(torch.tensor(posterior.draws["w"][0] @ X.T), 0.5).log_prob(torch.tensor(y))
    np.testing.assert_allclose(
        posterior.to_arviz().log_likelihood["y"][0],
        (weights * direct.numpy())[:, weights > 0],
        atol=1e-3,
    )
    loo = psis_loo(posterior._state).loo
    assert loo > -1.2 if "mask" in how else np.isnan(loo)


def test_a_scale_around_the_whole_fit_reaches_laplace():
    with pyro.poutine.scale(scale=4), pytest.warns(UserWarning, match="disagrees with Pyro"):
        posterior = quiet_fit(MLP((), **EXACT), X, Y, Laplace(steps=100), standardize=False)
    precision = 4 * exact_linear_posterior(with_ones(X), Y, 1.0, 0.5)[1]
    sd = np.diag(np.linalg.inv(precision))[:3] ** 0.5
    np.testing.assert_allclose(posterior.draws["output_weight"].std((0, 1))[0], sd, rtol=1e-3)


def test_outcomes_that_are_all_zero_give_the_beta_posterior():
    def model(x, y=None):
        p = pyro.sample("p", dist.Beta(2.0, 2.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Bernoulli(p), obs=y)

    x = np.arange(12.0)
    posterior = quiet_fit(model, x, np.zeros(12, int), "nuts", standardize=True)
    np.testing.assert_allclose(posterior.predict(x[:1]).probs, [[14 / 16, 2 / 16]], atol=0.01)
