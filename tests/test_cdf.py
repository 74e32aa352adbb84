"""Log tails, censoring by them, and `prediction.cdf`, against SciPy and closed forms."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import scipy.special
import torch
from cases import QUICK, SILENT, linear, quiet_fit, seeded, target_of
from scipy import stats
from undiagnosed import state_of

from ppl_mlp import MAP, MLP, SVI, likelihoods
from ppl_mlp._internal.handlers import unvalidated
from ppl_mlp.backends.selection import select_backend
from ppl_mlp.likelihoods.observation import ObservationModel

X, Y = linear()
AMOUNTS = np.exp(Y / 3)
COUNTS = np.random.default_rng(0).poisson(AMOUNTS)
SIDE = np.random.default_rng(1).integers(-1, 2, 60)
ROUGH = SVI(steps=20, warm_start=0, draws=30, kl_weight=1)
PLAIN = ObservationModel()
TAILS = np.array([1e-30, 1e-12, 1e-7, 0.01, 0.3, 0.5])


@pytest.fixture
def unchecked():
    with unvalidated():
        yield


def double(*values):
    return [torch.tensor([[value]], dtype=torch.float64) for value in values]


def assert_same_tails(likelihood, ours, values, log_cdf, log_survival):
    values = torch.tensor(values, dtype=torch.float64)
    ours = ours.expand((1, len(values))) if type(ours) is dist.NegativeBinomial else ours
    for side, expected in [(-1, log_cdf), (1, log_survival)]:
        found = likelihood.log_tail(ours, values, values.new_tensor(side))
        np.testing.assert_allclose(found[0], expected, rtol=1e-6, atol=2e-5)
    np.testing.assert_allclose(likelihood.mixture_cdf(ours, values), np.exp(log_cdf), rtol=2e-5)


class Lomax(dist.TorchDistribution):
    """A distribution that only its own `cdf` and `log_prob` describe."""

    arg_constraints = {"scale": dist.constraints.positive}  # noqa: RUF012
    support = dist.constraints.positive

    def __init__(self, scale, validate_args=None):
        self.scale = scale
        super().__init__(scale.shape, validate_args=False)

    def expand(self, batch_shape):
        return Lomax(self.scale.expand(batch_shape))

    def sample(self, sample_shape=()):
        return self.scale * (dist.Pareto(1.0, 9.0).sample(self.scale.shape) - 1)

    def log_prob(self, value):
        return (9 / self.scale).log() - 10 * (value / self.scale).log1p()

    def cdf(self, value):
        return 1 - (1 + value / self.scale) ** -9


PAIRS = [
    *[(dist.StudentT(*double(df, 1, 2)), stats.t(df, 1, 2)) for df in (2.1, 8, 300)],
    *[(dist.Gamma(*double(a, 2)), stats.gamma(a, scale=0.5)) for a in (0.3, 4, 900)],
    (dist.Normal(*double(1, 2)), stats.norm(1, 2)),
    (dist.Laplace(*double(1, 2)), stats.laplace(1, 2)),
    (dist.LogNormal(*double(0, 2)), stats.lognorm(2)),
    (dist.Exponential(*double(0.3)), stats.expon(scale=1 / 0.3)),
    (dist.Weibull(*double(2, 1.5)), stats.weibull_min(1.5, scale=2)),
    (dist.Gumbel(*double(1, 2)), stats.gumbel_r(1, 2)),
    (dist.Cauchy(*double(1, 2)), stats.cauchy(1, 2)),
    (dist.HalfCauchy(*double(2)), stats.halfcauchy(scale=2)),
    (dist.HalfNormal(*double(2)), stats.halfnorm(scale=2)),
    (dist.InverseGamma(*double(3, 2)), stats.invgamma(3, scale=2)),
    (dist.Logistic(*double(1, 2)), stats.logistic(1, 2)),
    (Lomax(*double(1e4)), stats.lomax(9, scale=1e4)),
]


@pytest.mark.parametrize(("ours", "theirs"), PAIRS, ids=lambda each: type(each).__name__)
def test_continuous_tails_and_quantiles_match_scipy(ours, theirs, unchecked):
    values = [*theirs.ppf(TAILS), *theirs.isf(TAILS), -np.inf, -3.0, 0.0, np.inf]
    assert_same_tails(PLAIN, ours, values, theirs.logcdf(values), theirs.logsf(values))
    for level in (1e-13, 0.2, 1 - 1e-13):
        expected = theirs.ppf(level) if level < 0.5 else theirs.isf(1 - level)
        assert PLAIN.quantile(ours, level).item() == pytest.approx(expected, rel=1e-4)


def test_a_support_may_depend_on_the_parameters(unchecked):
    values, theirs = [-1.0, 1.0, 2.0, 2.001, 5.0, 1e20], stats.pareto(3, scale=2)
    ours = dist.Pareto(*double(2, 3))
    assert_same_tails(PLAIN, ours, values, theirs.logcdf(values), theirs.logsf(values))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(dist.Poisson(*double(rate)), stats.poisson(rate)) for rate in (2, 500)]
    + [(dist.NegativeBinomial(*double(r, 0.9)), stats.nbinom(r, 0.1)) for r in (0.7, 30)],
)
def test_the_tails_of_counts_match_scipy(ours, theirs, unchecked):
    values = [*theirs.ppf(TAILS), *theirs.isf(TAILS[1:]), 2 * theirs.isf(1e-4), -0.5, 0, 2.5]
    assert_same_tails(PLAIN, ours, values, theirs.logcdf(values), theirs.logsf(values))


@pytest.mark.parametrize(
    ("base", "theirs"),
    [
        (likelihoods.Gamma(0.5), stats.gamma(4, scale=np.e / 4)),
        (likelihoods.LogNormal(0.5), stats.lognorm(0.5, scale=np.e)),
        (likelihoods.Poisson(), stats.poisson(np.e)),
        (likelihoods.NegativeBinomial(3.0), stats.nbinom(3, 3 / (3 + np.e))),
    ],
)
@pytest.mark.parametrize("logit", [-40.0, 0.5])
def test_the_tails_of_a_hurdle_match_scipy(base, theirs, logit, unchecked):
    hurdle, values = likelihoods.Hurdle(base), np.array([-1, 0, 1e-3, 0.5, 1, 2.5, 9, 150])
    ours = hurdle.given(torch.tensor([1.0, logit]).double().expand(1, len(values), 2), {})
    zero, rest = scipy.special.expit([logit, -logit]) / [1, theirs.sf(0)]
    below = np.where(values < 0, 0, zero + rest * (theirs.cdf(values) - theirs.cdf(0)))
    with np.errstate(divide="ignore"):
        above = np.where(values < 0, 0, np.log(rest) + theirs.logsf(values))
        assert_same_tails(hurdle, ours, values, np.log(below), above)


@pytest.mark.parametrize(
    ("base", "theirs"),
    [
        (likelihoods.Gaussian(0.5), stats.norm(1, 0.5)),
        (likelihoods.StudentT(0.5, df=8), stats.t(8, 1, 0.5)),
    ],
)
def test_the_tails_of_a_warped_target_match_scipy(base, theirs, unchecked):
    warped = likelihoods.Warped(base, low=0, high=9, width=1, centre=0, spread=1)
    values, images = [-50, -1, 3, 9, 1009], [-50, -1, np.log(4), np.log(10), np.log(10) + 100]
    ours = warped.given(torch.ones(1, 1, 1).double(), {})
    assert_same_tails(warped, ours, values, theirs.logcdf(images), theirs.logsf(images))


TIMES = {
    "exponential": (dist.Exponential, lambda s: stats.expon(scale=1 / s)),
    "weibull": (lambda s: dist.Weibull(s, 1.5), lambda s: stats.weibull_min(1.5, scale=s)),
    "gumbel": (lambda s: dist.Gumbel(1.0, s), lambda s: stats.gumbel_r(1, s)),
    "cauchy": (lambda s: dist.Cauchy(1.0, s), lambda s: stats.cauchy(1, s)),
    "half_normal": (dist.HalfNormal, lambda s: stats.halfnorm(scale=s)),
    "half_cauchy": (dist.HalfCauchy, lambda s: stats.halfcauchy(scale=s)),
    "pareto": (lambda s: dist.Pareto(0.1, s), lambda s: stats.pareto(s, scale=0.1)),
    "logistic": (lambda s: dist.Logistic(1.0, s), lambda s: stats.logistic(1, s)),
    "lomax": (Lomax, lambda s: stats.lomax(9, scale=s)),
}


@pytest.mark.parametrize("name", TIMES)
def test_far_censoring_of_a_users_model_has_the_right_gradient_on_every_path(name):
    ours, theirs = TIMES[name]
    y, side = np.array([0.5, 2, 100, 100, 0.2, 3]), np.array([0, 0, 1, 1, -1, 1])

    def model(x, y=None):
        log = pyro.sample("log", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            return pyro.sample("y", ours(log.exp().expand(len(x))), obs=y)

    def exact(log):
        law = theirs(np.exp(log))
        terms = np.choose(side + 1, [law.logcdf(y), law.logpdf(y), law.logsf(y)])
        return terms.sum() + stats.norm.logpdf(log)

    target = target_of(model, X[:6], y, censored=side)
    compiled = select_backend(target, required=False, progress=SILENT)
    assert compiled.path == "compiled", compiled.notes
    for each in (target, compiled):
        value, gradient = each.value_and_grad(torch.tensor([[1.0]]))
        assert value.item() == pytest.approx(exact(1.0), rel=1e-4)
        assert gradient.item() == pytest.approx((exact(1.001) - exact(0.999)) / 2e-3, rel=1e-3)


def test_a_few_far_censored_times_give_the_exact_rate():
    def model(x, y=None):
        log = pyro.sample("log", dist.Normal(0.0, 100.0))
        with pyro.plate("rows", len(x)):
            return pyro.sample("y", dist.Exponential(log.exp().expand(len(x))), obs=y)

    y = np.append(np.random.default_rng(0).exponential(0.8, 200), [100] * 5)
    posterior = quiet_fit(model, linear(205)[0], y, MAP(steps=500), censored=y == 100)
    assert 1 / posterior.predict(X[:1]).mean.item() == pytest.approx(200 / y.sum(), rel=0.01)


class Shares(likelihoods.Likelihood):
    """Torch has no CDF for a beta distribution."""

    def distribution(self, heads, parameters):
        return dist.Beta(heads.squeeze(-1).exp(), 1.0)

    def cdf(self, distribution, value):
        return value.clamp(0, 1) ** distribution.concentration1


class SharesBySciPy(Shares):
    def cdf(self, distribution, value):
        return torch.tensor(stats.beta.cdf(value, distribution.concentration1.detach(), 1))


class Trials(likelihoods.Likelihood):
    def distribution(self, heads, parameters):
        return dist.Geometric(logits=heads.squeeze(-1))

    def cdf(self, distribution, value):
        return 1 - (1 - distribution.probs) ** (value.floor() + 1).clamp(min=0)


def test_censoring_uses_a_likelihoods_own_cdf():
    y, model = scipy.special.expit(Y / 3), MLP((), prior="normal", likelihood=Shares())
    prediction = state_of(model, X, y, MAP(steps=30), censored=SIDE).predict(X)
    law = stats.beta(prediction.mean / (1 - prediction.mean), 1)
    expected = np.choose(SIDE + 1, [law.logcdf(y), law.logpdf(y), law.logsf(y)])
    np.testing.assert_allclose(prediction.log_prob(y, censored=SIDE), expected, atol=1e-5)
    np.testing.assert_allclose(prediction.cdf(y), law.cdf(y), atol=1e-6)


def test_a_cdf_without_a_gradient_scores_censored_rows_but_cannot_fit_them():
    y, model = scipy.special.expit(Y / 3), MLP((), prior="normal", likelihood=SharesBySciPy())
    prediction = state_of(model, X, y, MAP(steps=30)).predict(X)
    np.testing.assert_allclose(prediction.log_prob(y, censored=-1), np.log(prediction.cdf(y)))
    with pytest.raises(ValueError, match="torch operations"):
        quiet_fit(model, X, y, MAP(steps=30), censored=SIDE)


def test_a_counts_own_cdf_has_accurate_tails(unchecked):
    ours, values = dist.Geometric(*double(0.02)), np.array([-1, 0, 2.5, 50, 5000])
    theirs = stats.geom(0.02, loc=-1)
    assert_same_tails(Trials(), ours, values, theirs.logcdf(values), theirs.logsf(values))


@pytest.mark.parametrize(
    ("name", "y"),
    [
        ("warped", AMOUNTS),
        ("hurdle", AMOUNTS * (COUNTS > 0)),
        (likelihoods.Hurdle("poisson"), COUNTS),
        ("negative_binomial", COUNTS),
        ("laplace", Y),
    ],
    ids=["warped", "hurdle", "count hurdle", "counts", "laplace"],
)
def test_cdf_and_censored_scores_agree_with_simulated_targets(name, y):
    side, model = SIDE * (y != 0), MLP((), likelihood=name)
    prediction = state_of(model, X, y, ROUGH).predict(X)
    samples = prediction.sample(3000)
    for values in (y, y + 0.5, 0, -1e3):
        np.testing.assert_allclose(prediction.cdf(values), (samples <= values).mean(0), atol=0.04)
    assert (prediction.cdf(np.inf) == 1).all() and (prediction.cdf(-np.inf) == 0).all()
    beyond, censored = np.where(side > 0, samples > y, samples < y).mean(0), side != 0
    found = np.exp(prediction.log_prob(y, censored=side))
    np.testing.assert_allclose(found[censored], beyond[censored], atol=0.04)

    target = target_of(model, X, y, censored=side)
    fast = select_backend(target, required=False, progress=SILENT)
    assert fast.path == "fused", fast.notes
    assert fast.value_and_grad(target.initial(2, seeded()))[1].isfinite().all()


def test_the_fused_quantiles_invert_the_cdf():
    method = SVI(steps=20, warm_start=0, draws=500, kl_weight=1)
    prediction = state_of(MLP((3,), likelihood="warped"), X, AMOUNTS, method).predict(X)
    assert prediction._fused([0.1], moments=False) is not None
    for level in (0.002, 0.5, 0.95):
        np.testing.assert_allclose(prediction.cdf(prediction.quantile(level)), level, rtol=1e-3)


def test_cdf_of_several_outputs_is_in_their_own_units():
    y = pd.DataFrame({"a": 100 + 30 * Y, "b": X[:, 0]})
    prediction = state_of(MLP(()), X, y, ROUGH).predict(X)
    point = prediction._of_draws(torch.tensor([0]))
    law = stats.norm(point.mean, point.std)
    for values, expected in [(y[["b", "a"]], y), (0.5, 0.5), (Y, Y[:, None])]:
        np.testing.assert_allclose(point.cdf(values), law.cdf(expected), rtol=1e-6)
    for values, message in [(Y[:5], "Got 5 values"), (np.nan, "NaN"), ("a", "expected numbers")]:
        with pytest.raises(ValueError, match=message):
            prediction.cdf(values)
    with pytest.raises(ValueError, match="single numeric target"):
        prediction.log_prob(y, censored=SIDE)


def test_cdf_of_tasks_and_of_ordered_classes():
    grade = np.digitize(Y, [0, 2])
    size = pd.Categorical.from_codes(grade, ["S", "M", "L"], ordered=True)
    y = pd.DataFrame({"y": Y, "grade": grade, "size": size, "kind": Y > 0})
    kinds = {"y": "gaussian", "grade": "ordinal", "size": "ordinal", "kind": "bernoulli"}
    prediction = state_of(MLP((), likelihood=kinds), X, y, ROUGH).predict(X)
    found = prediction.cdf({"y": prediction["y"].quantile(0.3), "grade": 1.5, "size": size})
    np.testing.assert_allclose(found["y"], 0.3)
    np.testing.assert_allclose(found["grade"], prediction["grade"].probs[:, :2].sum(1))
    np.testing.assert_allclose(found["size"], prediction["size"].probs.cumsum(1)[range(60), grade])
    with pytest.raises(ValueError, match=r"\['kind'\] have no order"):
        prediction.cdf(y)


@pytest.mark.parametrize("labelled", [dict, pd.Series])
def test_values_may_be_labelled_by_target_even_with_as_many_rows(labelled):
    X, y = linear()
    posterior = quiet_fit(MLP(()), X, pd.DataFrame({"a": y, "b": 100 * y}), QUICK["svi"])
    prediction = posterior.predict(X[:2])
    found = prediction.cdf(labelled({"b": 50.0, "a": 1.0}))
    np.testing.assert_array_equal(found, prediction.cdf([[1.0, 50.0], [1.0, 50.0]]))
