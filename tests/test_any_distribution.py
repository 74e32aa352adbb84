"""Every distribution that torch and Pyro export, as the observed site of `model(x, y)`."""

import inspect
import math
from contextlib import nullcontext

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from cases import mostly_slow, quiet_fit
from pyro.distributions import transforms as tr

from ppl_mlp import MLP, NUTS, SVI, Laplace, likelihoods, load
from ppl_mlp._internal.handlers import isolated
from ppl_mlp.density.functions.program import FunctionProgram
from ppl_mlp.inference.curvature.fisher import information
from ppl_mlp.likelihoods import moments
from ppl_mlp.likelihoods.observation import ObservationModel

T = torch.tensor
X = np.linspace(-1, 1, 40, dtype=np.float32)[np.random.default_rng(0).permutation(40), None]
SLOPES = T([0.6, 0.7, 0.8, 0.9])
TRIL = T([[1.0, 0.0], [0.5, 0.8]])
LAPLACE = Laplace(steps=100, starts=1, rounds=1, draws=50)
OPTIONS = {"standardize": False, "gradient": "pyro"}


def pair(m):
    return torch.stack([m, 1 - m], -1)


def triple(m):
    return torch.stack([m, 0 * m, -m], -1)


def mixture(components):
    return dist.MixtureSameFamily(dist.Categorical(T([0.3, 0.7])), components)


def transformed(base, *transforms):
    return dist.TransformedDistribution(base, list(transforms))


def chain(m):
    return dist.Normal(m[:, None, None].expand(-1, 2, 1), 1.0).to_event(1)


class Shifted(dist.TorchDistribution):
    """A user's class, with no `expand`, `arg_constraints`, moments or CDF."""

    support = dist.constraints.real

    def __init__(self, shift):
        self.shift = shift
        super().__init__(shift.shape, validate_args=False)

    def log_prob(self, value):
        return dist.Gumbel(self.shift, 1.0).log_prob(value)

    def sample(self, sample_shape=()):
        return dist.Gumbel(self.shift, 1.0).sample(sample_shape)


# Each maps a linear predictor to a distribution. A word after the class's name marks a variant.
WORKING = {
    "AffineBeta": lambda m: dist.AffineBeta(2 * m.exp(), 3.0, 1.0, 4.0),
    "AsymmetricLaplace": lambda m: dist.AsymmetricLaplace(m, 0.5, 0.7),
    "Bernoulli": lambda m: dist.Bernoulli(logits=m),
    "Beta": lambda m: dist.Beta(2 * m.exp(), 3.0),
    "BetaBinomial": lambda m: dist.BetaBinomial(2 * m.exp(), 3.0, 10),
    "Binomial": lambda m: dist.Binomial(10, logits=m),
    "Categorical": lambda m: dist.Categorical(logits=triple(m)),
    "Cauchy": lambda m: dist.Cauchy(m, 0.5),
    "Chi2": lambda m: dist.Chi2(4 * m.exp()),
    "CoalescentTimes": lambda m: dist.CoalescentTimes(torch.zeros(len(m), 3), m.exp()),
    "ContinuousBernoulli": lambda m: dist.ContinuousBernoulli(logits=2 * m + 3),
    "Dirichlet": lambda m: dist.Dirichlet(3 * triple(m).exp()),
    "DirichletMultinomial": lambda m: dist.DirichletMultinomial(3 * triple(m).exp(), 8),
    "ExpandedDistribution": Shifted,
    "Exponential": lambda m: dist.Exponential(m.exp()),
    "ExtendedBetaBinomial": lambda m: dist.ExtendedBetaBinomial(2 * m.exp(), 3.0, 10),
    "ExtendedBinomial": lambda m: dist.ExtendedBinomial(10, logits=m),
    "FisherSnedecor": lambda m: dist.FisherSnedecor(5 * m.exp(), 30.0),
    "FoldedDistribution": lambda m: dist.FoldedDistribution(dist.Normal(m + 1, 1.0)),
    "Gamma": lambda m: dist.Gamma(3.0, m.exp()),
    "GammaPoisson": lambda m: dist.GammaPoisson(3.0, m.exp()),
    "Geometric": lambda m: dist.Geometric(logits=m - 1),
    "Gumbel": lambda m: dist.Gumbel(m, 0.5),
    "HalfCauchy": lambda m: dist.HalfCauchy(m.exp()),
    "HalfNormal": lambda m: dist.HalfNormal(m.exp()),
    "Independent": lambda m: dist.Normal(pair(m), 0.5).to_event(1),
    "InverseGamma": lambda m: dist.InverseGamma(12.0, m.exp()),
    "Kumaraswamy": lambda m: dist.Kumaraswamy(2 * m.exp(), 3.0),
    "Laplace": lambda m: dist.Laplace(m, 0.5),
    "LogNormal": lambda m: dist.LogNormal(m, 0.3),
    "Logistic": lambda m: dist.Logistic(m, 0.5),
    "LogisticNormal": lambda m: dist.LogisticNormal(pair(m), 0.5),
    "LowRankMultivariateNormal": lambda m: dist.LowRankMultivariateNormal(
        pair(m), TRIL[:, :1], T([0.5, 0.5])
    ),
    "MaskedDistribution": lambda m: dist.Normal(m, 0.5).mask(True),
    "MaskedMixture": lambda m: dist.MaskedMixture(
        T(True), dist.Normal(m, 2.0), dist.Laplace(m, 0.5)
    ),
    "MixtureSameFamily": lambda m: mixture(dist.Normal(pair(m), T([0.3, 0.6]))),
    "MixtureSameFamily of amounts": lambda m: mixture(dist.Gamma(T([3.0, 9.0]), pair(m).exp())),
    "MixtureSameFamily of counts": lambda m: mixture(dist.Poisson(3 * pair(m).exp())),
    "Multinomial": lambda m: dist.Multinomial(8, logits=triple(m)),
    "MultivariateNormal": lambda m: dist.MultivariateNormal(pair(m), scale_tril=TRIL),
    "MultivariateStudentT": lambda m: dist.MultivariateStudentT(T(12.0), pair(m), TRIL),
    "NanMaskedMultivariateNormal": lambda m: dist.NanMaskedMultivariateNormal(
        pair(m), scale_tril=TRIL
    ),
    "NanMaskedNormal": lambda m: dist.NanMaskedNormal(m, 0.5),
    "NegativeBinomial": lambda m: dist.NegativeBinomial(4.0, logits=m),
    "Normal": lambda m: dist.Normal(m, 0.5),
    "OneHotCategorical": lambda m: dist.OneHotCategorical(logits=triple(m)),
    "OneHotCategoricalStraightThrough": lambda m: dist.OneHotCategoricalStraightThrough(
        logits=triple(m)
    ),
    "OrderedLogistic": lambda m: dist.OrderedLogistic(m, T([-0.5, 0.5])),
    "Pareto": lambda m: dist.Pareto(1.0, 25 * m.exp()),
    "Poisson": lambda m: dist.Poisson(3 * m.exp()),
    "ProjectedNormal": lambda m: dist.ProjectedNormal(pair(m)),
    "RelaxedBernoulli": lambda m: dist.RelaxedBernoulli(T(2.0), logits=m),
    "RelaxedBernoulliStraightThrough": lambda m: dist.RelaxedBernoulliStraightThrough(
        T(2.0), logits=m
    ),
    "SineBivariateVonMises": lambda m: dist.SineBivariateVonMises(m, -m, T(8.0), T(8.0), T(0.5)),
    "SineSkewed": lambda m: dist.SineSkewed(dist.VonMises(m[:, None], 8.0).to_event(1), T([0.3])),
    "SkewLogistic": lambda m: dist.SkewLogistic(m, 0.5, 2.0),
    "SoftAsymmetricLaplace": lambda m: dist.SoftAsymmetricLaplace(m, 0.5, 0.7, 0.5),
    "SoftLaplace": lambda m: dist.SoftLaplace(m, 0.5),
    "Stable": lambda m: dist.Stable(1.8, 0.3, 0.5, m, coords="S"),
    "StableWithLogProb": lambda m: dist.StableWithLogProb(1.8, 0.3, 0.5, m),
    "StudentT": lambda m: dist.StudentT(12.0, m, 0.5),
    "TransformedDistribution": lambda m: transformed(
        dist.Normal(0.0, 0.3).expand(m.shape), tr.AffineTransform(m, 1.0), tr.ExpTransform()
    ),
    "TransformedDistribution falling": lambda m: transformed(
        dist.LogNormal(m, 0.3), tr.AffineTransform(T(5.0), T(-2.0))
    ),
    "TransformedDistribution inverted": lambda m: transformed(
        dist.Gamma(3.0, m.exp()), tr.ComposeTransform([tr.ExpTransform().inv])
    ),
    "Uniform": lambda m: dist.Uniform(0 * m - 3, 3.0),
    "VonMises": lambda m: dist.VonMises(m, 8.0),
    "Weibull": lambda m: dist.Weibull(m.exp(), 2.0),
    "ZeroInflatedDistribution": lambda m: dist.ZeroInflatedDistribution(
        dist.Binomial(10, logits=m), gate=T(0.3)
    ),
    "ZeroInflatedNegativeBinomial": lambda m: dist.ZeroInflatedNegativeBinomial(
        T(4.0), logits=m, gate_logits=m - 1
    ),
    "ZeroInflatedPoisson": lambda m: dist.ZeroInflatedPoisson(3 * m.exp(), gate=T(0.3)),
}
BY_CAUSE = {
    "for 37 rows": {
        "TruncatedPolyaGamma": lambda m: dist.TruncatedPolyaGamma(m),
    },
    "cannot be expanded": {
        "AVFMultivariateNormal": lambda m: dist.AVFMultivariateNormal(
            pair(m)[0], TRIL, torch.ones(2, 1, 2)
        ),
        "GroupedNormalNormal": lambda m: dist.GroupedNormalNormal(
            T([0.0]), T([1.0]), m.exp(), torch.zeros(len(m), dtype=torch.long)
        ),
        "OMTMultivariateNormal": lambda m: dist.OMTMultivariateNormal(pair(m)[0], TRIL),
    },
    "cannot be sampled": {
        "SpanningTree": lambda m: dist.SpanningTree(triple(m)[0]),
        "CoalescentTimesWithRate": lambda m: dist.CoalescentTimesWithRate(
            torch.zeros(3), pair(m).exp()
        ),
        "GammaGaussianHMM": lambda m: dist.GammaGaussianHMM(
            dist.Gamma(3.0, 3.0),
            unit(),
            torch.eye(1),
            unit(),
            torch.eye(1),
            unit(m[:, None]),
            duration=2,
        ),
        "GaussianMRF": lambda m: dist.GaussianMRF(
            unit(m), *[dist.MultivariateNormal(torch.zeros(2, 2), torch.eye(2))] * 2
        ),
        "ImproperUniform": lambda m: dist.ImproperUniform(dist.constraints.real, m.shape, ()),
        "LogNormalNegativeBinomial": lambda m: dist.LogNormalNegativeBinomial(T(4.0), m, T(0.3)),
        "VonMises3D": lambda m: dist.VonMises3D(triple(m)),
    },
    "cannot be rebuilt": {
        "OneTwoMatching": lambda m: dist.OneTwoMatching(pair(m)[0, :, None]),
        "DiscreteHMM": lambda m: dist.DiscreteHMM(
            pair(m), torch.zeros(2, 2), dist.Normal(T([0.0, 1.0]), 1.0), duration=2
        ),
        "Empirical": lambda m: dist.Empirical(pair(m), torch.zeros(len(m), 2)),
        "GeneralizedPareto": lambda m: optional("GeneralizedPareto")(0.0, m.exp(), 0.05),
        "GaussianScaleMixture": lambda m: dist.GaussianScaleMixture(
            pair(m)[0].exp(), torch.zeros(2), torch.ones(2)
        ),
        "MixtureOfDiagNormals": lambda m: dist.MixtureOfDiagNormals(
            pair(pair(m)), torch.ones(len(m), 2, 2), pair(m)
        ),
        "MixtureOfDiagNormalsSharedCovariance": lambda m: dist.MixtureOfDiagNormalsSharedCovariance(
            pair(pair(m)), torch.ones(len(m), 2), pair(m)
        ),
        "OneOneMatching": lambda m: dist.OneOneMatching(pair(pair(m))[0]),
        "Rejector": lambda m: dist.Rejector(dist.Normal(m, 1.0), lambda v: 0 * v, T(0.0)),
        "RelaxedOneHotCategorical": lambda m: dist.RelaxedOneHotCategorical(
            T(2.0), logits=triple(m)
        ),
        "RelaxedOneHotCategoricalStraightThrough": lambda m: (
            dist.RelaxedOneHotCategoricalStraightThrough(T(2.0), logits=triple(m))
        ),
    },
    "expected a number or a vector": {
        "GaussianHMM": lambda m: hmm(dist.GaussianHMM, m),
        "IndependentHMM": lambda m: dist.IndependentHMM(hmm(dist.GaussianHMM, pair(m))),
        "LinearHMM": lambda m: hmm(dist.LinearHMM, m),
        "LKJ": lambda m: dist.LKJ(2, 3 * m.exp()),
        "LKJCholesky": lambda m: dist.LKJCholesky(2, 3 * m.exp()),
        "LKJCorrCholesky": lambda m: dist.LKJCorrCholesky(2, 3 * m.exp()),
        "Unit": lambda m: dist.Unit(m),
        "Wishart": lambda m: dist.Wishart(6 + m, scale_tril=TRIL),
    },
    "has no density": {
        "Delta": lambda m: dist.Delta(m),
    },
}
REFUSED = {name: (own[name], cause) for cause, own in BY_CAUSE.items() for name in own}
UNPLATED = (dist.SoftAsymmetricLaplace, dist.LKJ, dist.LKJCorrCholesky, dist.TruncatedPolyaGamma)
"""Pyro's own `expand` fails on these, and a plate calls it."""
ABSTRACT = {"Distribution", "ExponentialFamily", "TorchDistribution"}


def optional(name):
    return getattr(dist, name, None) or pytest.skip(f"This torch has no {name}.")


def unit(m=None):
    return dist.MultivariateNormal(torch.zeros(1) if m is None else m[..., None], torch.eye(1))


def hmm(cls, m):
    return cls(unit(m), torch.eye(1), unit(), torch.eye(1), unit(), duration=2)


def model_of(family):
    def model(x, y=None):
        m = pyro.sample("slope", dist.Normal(0.7, 0.3)) * x[:, 0]
        law = family(m)
        with nullcontext() if isinstance(law, UNPLATED) else pyro.plate("rows", len(x)):
            pyro.sample("y", law, obs=y)

    return model


def at(family, slope, rows=None):
    """Return the distribution of the first `rows`, as the model's plate leaves it."""
    law = family(slope * T(X[:rows, 0]))
    return law if isinstance(law, UNPLATED) else law.expand((len(X[:rows]),))


def simulated(family):
    with isolated(0):
        y = at(family, 0.75).sample().numpy()
    return y[:, 0] if y.shape[1:] == (1,) else y


class Given:
    """A method that returns `SLOPES`, so that the predictive distribution is known."""

    def run(self, target, *, generator, progress):
        return SLOPES.view(1, -1, 1)


def test_the_tables_hold_every_exported_distribution():
    exported = {
        name
        for module in (dist, torch.distributions)
        for name in module.__all__
        if inspect.isclass(cls := getattr(module, name))
        and issubclass(cls, torch.distributions.Distribution)
    }
    assert exported - ABSTRACT <= WORKING.keys() | REFUSED.keys()


NAMED = ["MixtureSameFamily", "TransformedDistribution falling", "FoldedDistribution", "Binomial"]
NAMED += ["ZeroInflatedPoisson", "SkewLogistic", "Beta", "VonMises", "AsymmetricLaplace"]


@pytest.mark.parametrize(
    "name", mostly_slow(WORKING, [*NAMED, "Multinomial", "ExpandedDistribution"])
)
def test_predictions_match_the_distributions_own_density_and_samples(name):
    family, y = WORKING[name], simulated(WORKING[name])
    posterior = quiet_fit(model_of(family), X, y, Given(), **OPTIONS)
    assert len(posterior.diagnose().checks)
    prediction, y = posterior.predict(X[:3]), y[:3]
    each = [at(family, slope, 3) for slope in SLOPES]
    log_probs = torch.stack([d.log_prob(T(y).view(d.shape())) for d in each])
    np.testing.assert_allclose(
        prediction.log_prob(y), log_probs.logsumexp(0) - math.log(4), atol=1e-4
    )
    if name in ("CoalescentTimes", "SineBivariateVonMises"):  # Their samplers take a minute.
        return
    with isolated(1):
        samples = torch.cat([d.sample((10_000,)) for d in each]).double().numpy()
    frame = prediction.to_frame()
    if "label" in frame:
        shares = [(samples == label).mean(0) for label in prediction.classes]
        np.testing.assert_allclose(prediction.probs.T, shares, atol=0.015)
        return
    samples = samples.reshape(-1, *y.shape)
    assert prediction.sample(2).shape == (2, *y.shape)
    assert frame.equals(posterior.predict(X[:3]).to_frame())
    # Five standard errors of the difference between two samples' probabilities are 0.022.
    np.testing.assert_allclose(prediction.cdf(y), (samples <= y).mean(0), atol=0.022)
    for level, found in zip([0.05, 0.5, 0.95], prediction.quantile([0.05, 0.5, 0.95]), strict=True):
        slack = 0.022 * 2 * (level * (1 - level)) ** 0.5
        assert ((samples < found - 1e-6).mean(0) < level + slack).all()
        assert ((samples <= found + 1e-6).mean(0) > level - slack).all()
    if "Cauchy" in name or "Stable" in name:
        assert np.isinf(prediction.std).all()
    else:
        assert (abs(prediction.mean - samples.mean(0)) <= 0.08 * samples.std(0) + 1e-6).all()
        np.testing.assert_allclose(prediction.std, samples.std(0), rtol=0.06, atol=1e-6)


@pytest.mark.parametrize("name", REFUSED)
def test_the_rest_are_refused_with_the_cause(name):
    family, cause = REFUSED[name]
    with pytest.raises(ValueError, match=cause):
        FunctionProgram(model_of(family), T(X))


def grid_posterior(family, y):
    slopes = torch.linspace(-1, 2.5, 141)
    fits = torch.stack([at(family, s).log_prob(T(y)).sum() for s in slopes])
    weights = (fits + dist.Normal(0.7, 0.3).log_prob(slopes)).softmax(0)
    mean = weights @ slopes
    return float(mean), float(weights @ (slopes - mean) ** 2) ** 0.5


METHODS = {
    "laplace": LAPLACE,
    "svi": SVI(steps=400, learning_rate=0.05, warm_start=50, draws=200, kl_weight=1),
    "nuts": NUTS(chains=1, warmup=60, draws=150, max_depth=3, warm_start=50),
}
FITS = [f"{name}/{method}" for name in NAMED for method in METHODS]


@pytest.mark.parametrize("case", mostly_slow(FITS, ["ZeroInflatedPoisson/laplace"]))
def test_a_fit_matches_quadrature_and_is_exported_and_saved(case, tmp_path):
    name, method = case.split("/")
    model, y = model_of(WORKING[name]), simulated(WORKING[name])
    posterior = quiet_fit(model, X, y, METHODS[method], **OPTIONS)
    mean, sd = grid_posterior(WORKING[name], y)
    assert posterior.draws["slope"].mean() == pytest.approx(mean, abs=0.5 * sd)
    assert posterior.draws["slope"].std() == pytest.approx(sd, rel=0.35)
    assert np.isfinite(posterior.to_arviz().posterior_predictive["y"]).all()
    posterior.save(tmp_path / "fit")
    loaded = load(tmp_path / "fit", model=model)
    np.testing.assert_allclose(
        loaded.predict(X[:2]).to_frame(), posterior.predict(X[:2]).to_frame()
    )


def test_missing_moments_are_integrated_without_the_noise_of_samples():
    loc = torch.linspace(-2, 2, 9).double()
    folded, exact = dist.FoldedDistribution(dist.Normal(loc, 1.0)), scipy.stats.foldnorm(loc.abs())
    np.testing.assert_allclose(moments.mean(folded), exact.mean(), atol=0.005)
    np.testing.assert_allclose(moments.variance(folded), exact.var(), atol=0.01)
    skewed, exact = dist.SkewLogistic(loc, 1.0, 2.0), scipy.stats.genlogistic(2.0, loc)
    np.testing.assert_allclose(moments.mean(skewed), exact.mean(), atol=1e-4)
    np.testing.assert_allclose(moments.variance(skewed), exact.var(), rtol=1e-4)
    heavy = transformed(dist.StudentT(4.0, loc), tr.ExpTransform())
    np.testing.assert_allclose(moments.mean(heavy), loc.exp())
    assert moments.variance(heavy).isinf().all()


def test_the_fisher_information_counts_a_transforms_parameters():
    def family(m):
        return transformed(dist.Normal(0 * m, 1.0), tr.AffineTransform(m, 0.5))

    program = FunctionProgram(model_of(family), T(X))
    outputs = program.outputs(T([[0.5]]), T(X))[0].double()
    assert information(program, outputs, 3)[:, 2, 2].mean() == pytest.approx(4, rel=0.06)


def test_a_mixtures_tail_is_exact_and_a_sampled_one_is_refused():
    law = mixture(dist.Normal(T([[0.0, 1.0]]).double(), 1.0))
    exact = np.log(scipy.stats.norm([0, 1]).sf(12) @ [0.3, 0.7])
    assert ObservationModel().log_tail(law, T([12.0]).double(), T(1.0)) == pytest.approx(exact)
    y = simulated(WORKING["Beta"])
    prediction = quiet_fit(model_of(WORKING["Beta"]), X, y, Given(), **OPTIONS).predict(X)
    with pytest.raises(ValueError, match="Beta has no distribution function"):
        prediction.log_prob(y, censored=1)
    with pytest.raises(ValueError, match="come from samples"):
        prediction.quantile(1e-5)


def test_laplace_refuses_a_support_that_moves():
    model = model_of(lambda m: dist.Uniform(m - 3, m + 3))
    with pytest.raises(ValueError, match="range of y depends"):
        quiet_fit(model, X, X[:, 0], LAPLACE, **OPTIONS)
    with pytest.raises(ValueError, match="support depends on the parameters"):
        quiet_fit(model, X, 9 * X[:, 0], Given(), **OPTIONS)


@pytest.mark.parametrize("name", mostly_slow(NAMED, ["Binomial"]))
def test_a_users_likelihood_may_give_any_distribution(name):
    class Own(likelihoods.Likelihood):
        def distribution(self, heads, parameters):
            return WORKING[name](heads.squeeze(-1))

    y = simulated(WORKING[name])
    posterior = quiet_fit(MLP((), prior="normal", likelihood=Own()), X, y, LAPLACE, gradient="pyro")
    frame = posterior.predict(X).to_frame()
    assert np.isfinite(frame.to_numpy()).all()
    assert np.mean((frame["lower"] <= y) & (y <= frame["upper"])) > 0.75


@pytest.mark.parametrize("has_predictors", [False, True])
def test_only_a_model_with_predictors_can_collapse(has_predictors):
    def model(x, y=None):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(level * (x[:, 0] if has_predictors else 1), 1.0), obs=y)

    diagnosis = quiet_fit(model, X, 3 * X[:, 0] ** 2, LAPLACE, **OPTIONS).diagnose()
    assert ("collapsed" in str(diagnosis)) == has_predictors


def test_laplace_takes_a_function_that_indexes_through_numpy():
    def model(x, y=None):
        levels = pyro.sample("levels", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(levels[x[:, 0].long().numpy()], 1.0), obs=y)

    group = (X > 0).astype(float)
    prediction = quiet_fit(model, group, X[:, 0], LAPLACE, **OPTIONS).predict([[0.0], [1.0]])
    np.testing.assert_allclose(
        prediction.mean, [X[X < 0].sum() / 21, X[X > 0].sum() / 21], atol=1e-3
    )
    np.testing.assert_allclose(prediction.epistemic_std, 21**-0.5, rtol=1e-3)
