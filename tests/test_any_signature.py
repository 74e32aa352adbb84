"""Pyro models that are fitted as ``model(**data)``, against closed forms and quadrature."""

import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import config_enumerate
from pyro.infer.autoguide import AutoMultivariateNormal
from scipy import special, stats
from torch.distributions import constraints

from ppl_mlp import (
    HMC,
    MAP,
    MCLMC,
    MLP,
    NUTS,
    SGHMC,
    SMC,
    SVI,
    Ensemble,
    FitWarning,
    Laplace,
    PyroSVI,
    Until,
    compare,
    fit,
    load,
)
from ppl_mlp.density.functions.joint import JointProgram

SLOW = pytest.mark.slow
RNG = np.random.default_rng(0)
X = torch.tensor(RNG.normal(size=40), dtype=torch.float32)
Y = 1 + 2 * X + torch.tensor(RNG.normal(size=40), dtype=torch.float32)
LINE = {"x": X, "n": 40, "noise": 1.0, "y": Y}
DESIGN = np.column_stack([np.ones(40), X.double()])
COVARIANCE = np.linalg.inv(DESIGN.T @ DESIGN + np.eye(2) / 9)
MEAN, SD = COVARIANCE @ DESIGN.T @ Y.double().numpy(), np.diag(COVARIANCE) ** 0.5
SCHOOLS = {
    "y": torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12]),
    "sigma": torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18]),
}


def line(x, n, noise, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 3.0).expand([2]).to_event(1))
    mean = pyro.deterministic("mean", w[0] + w[1] * x)
    with pyro.plate("rows", n):
        pyro.sample("obs", dist.Normal(mean, noise), obs=y)


def schools(sigma, y, centred):
    mu, tau = pyro.sample("mu", dist.Normal(0.0, 5.0)), pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", len(sigma)):
        if centred:
            theta = pyro.sample("theta", dist.Normal(mu, tau))
        else:
            theta = pyro.deterministic("theta", mu + tau * pyro.sample("z", dist.Normal(0.0, 1.0)))
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


# The default's draws, after a shorter search for starts, which is most of a small fit's time.
BRISK = {"warm_start": 100}
SAMPLER = NUTS(warmup=150, draws=1000, **BRISK)


def quiet(model, data, method=SAMPLER, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", FitWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        return fit(model, data=data, method=method, progress=False, **options)


def assert_moments(draws, mean, sd, within=0.12):
    np.testing.assert_array_less(np.abs(draws.mean((0, 1)) - mean) / sd, within)
    np.testing.assert_allclose(draws.std((0, 1)), sd, rtol=within)


@pytest.fixture(scope="module")
def fitted():
    return quiet(line, LINE, "auto")


def test_the_default_is_exact_and_takes_the_tape_row_by_row(fitted):
    assert_moments(fitted.draws["w"], MEAN, SD)
    assert (fitted.diagnose().verdict, fitted.gradient_path) == ("good", "compiled")
    assert fitted._state.program.data.rows == 40
    np.testing.assert_allclose(fitted.draws["mean"], fitted.draws["w"] @ DESIGN.T, atol=1e-5)


@pytest.mark.parametrize(
    "method",
    [
        MCLMC(**BRISK),
        HMC(steps=5, draws=1500, **BRISK),
        SMC(runs=4, particles=256),
        SGHMC(steps=40, draws=400, batch_size=20, **BRISK),
        SVI(steps=8000, **BRISK),
        Laplace(steps=200),
        pytest.param(PyroSVI(AutoMultivariateNormal, steps=600, samples=2, draws=600), marks=SLOW),
    ],
    ids=lambda method: type(method).__name__,
)
def test_each_method_finds_the_posterior(method):
    found = quiet(line, LINE, method)
    assert_moments(found.draws["w"], MEAN, SD, 0.2)
    if isinstance(method, SMC | Laplace):
        evidence = stats.multivariate_normal(cov=9 * DESIGN @ DESIGN.T + np.eye(40)).logpdf(Y)
        assert found.log_evidence == pytest.approx(evidence, abs=0.15)


@pytest.mark.parametrize("method", ["map", Ensemble(members=200), "ivon", "swag"])
def test_the_other_methods_find_its_centre(method):
    found = quiet(line, LINE, method).draws["w"].mean((0, 1))
    np.testing.assert_array_less(np.abs(found - MEAN) / SD, 0.3)


def test_predictive_is_pyros_on_new_data(fitted):
    new = {"x": torch.tensor([0.0, 5.0]), "n": 2, "noise": 0.5}
    found = fitted.predictive(new, seed=1)
    assert set(found) == {"w", "mean", "obs"}
    design = np.array([[1, 0.0], [1, 5]])
    sd = np.sqrt(np.diag(design @ COVARIANCE @ design.T) + 0.25)
    assert_moments(found["obs"].numpy()[None], design @ MEAN, sd)


def test_the_export_has_each_term_of_the_density(fitted):
    exported, w = fitted.to_arviz(), fitted.draws["w"]
    terms = stats.norm(w @ DESIGN.T).logpdf(Y)
    np.testing.assert_allclose(exported["log_likelihood"]["obs"], terms, atol=1e-4)
    np.testing.assert_allclose(exported["log_prior"]["w"], stats.norm(0, 3).logpdf(w).sum(-1))
    np.testing.assert_array_equal(exported["observed_data"]["obs"], Y)
    assert np.std(exported["posterior_predictive"]["obs"].values - w @ DESIGN.T) == pytest.approx(
        1, abs=0.02
    )


def test_a_saved_fit_has_its_draws_and_predicts_alike(tmp_path):
    posterior = quiet(line, LINE, NUTS(warmup=100, draws=20, **BRISK))
    posterior.save(tmp_path / "fit")
    loaded, new = load(tmp_path / "fit", model=line), LINE | {"y": None}
    np.testing.assert_equal(dict(loaded.draws), dict(posterior.draws))
    torch.testing.assert_close(loaded.predictive(new), posterior.predictive(new), rtol=0, atol=0)
    assert repr(loaded.diagnose()) == repr(posterior.diagnose())
    assert "w" in loaded.to_arviz()["posterior"]
    with pytest.raises(ValueError, match="model=line"):
        load(tmp_path / "fit").predictive(new)


def test_a_fit_goes_on_from_a_start_and_to_a_goal(fitted):
    later = quiet(line, LINE, NUTS(warmup=100, draws=100), start=fitted, until=Until(ess=900))
    assert later.diagnose().goal_reached


def test_one_parameter_and_no_inputs():
    def coin():
        p = pyro.sample("p", dist.Beta(2.0, 2.0))
        pyro.sample("heads", dist.Binomial(10, p), obs=torch.tensor(9.0))

    found = quiet(coin, {}, "auto")
    assert_moments(found.draws["p"], stats.beta(11, 3).mean(), stats.beta(11, 3).std())
    assert found.diagnose().verdict == "good"


def test_no_observed_site_gives_the_prior():
    found = quiet(lambda: pyro.sample("rate", dist.Gamma(4.0, 2.0)), {})
    assert_moments(found.draws["rate"], 2.0, 1.0)


def test_a_flat_prior_a_factor_and_two_observed_sites():
    def model(a, b):
        mu = pyro.sample("mu", dist.ImproperUniform(constraints.real, (), ()))
        pyro.factor("penalty", -2 * mu**2)
        pyro.sample("a", dist.Normal(mu, 1.0).expand([len(a)]).to_event(1), obs=a)
        pyro.sample("b", dist.Normal(mu, 2.0), obs=b)

    data, precision = {"a": Y[:12], "b": Y[12:20]}, 4 + 12 + 8 / 4
    mean = float(Y[:12].sum() + Y[12:20].sum() / 4) / precision
    found = quiet(model, data)
    assert_moments(found.draws["mu"], mean, precision**-0.5)
    assert found.predictive(data)["mu"].shape[0] == 4000
    assert quiet(model, data, "laplace").log_evidence is None
    with pytest.raises(ValueError, match="'mu' has an improper"):
        quiet(model, data, "smc")


def test_a_latent_for_each_row_and_the_funnel_that_centring_makes():
    tau = np.linspace(0, 200, 20_001)
    variances = (np.diag(SCHOOLS["sigma"] ** 2 + t**2) + 25 for t in tau[::10])
    density = [stats.multivariate_normal(cov=v).pdf(SCHOOLS["y"]) for v in variances]
    weights = np.interp(tau, tau[::10], density) * stats.halfcauchy(0, 5).pdf(tau)
    found = quiet(
        schools, SCHOOLS | {"centred": False}, NUTS(draws=2000, target_accept=0.997, **BRISK)
    )
    assert (found.draws["tau"] < 1).mean() == pytest.approx(
        weights[:100].sum() / weights.sum(), 0.12
    )
    assert found.diagnose().verdict == "good"
    for method in ("auto", "mclmc", "laplace", "svi", "map"):
        verdict = quiet(schools, SCHOOLS | {"centred": True}, method).diagnose().verdict
        assert verdict in ("rough", "unreliable"), method
    with pytest.raises(ValueError, match=r"'z' has shape \(3,\)"):
        found.predictive({"sigma": torch.ones(3), "y": None, "centred": False})


def neals_funnel(centred):
    sd = (pyro.sample("v", dist.Normal(0.0, 3.0)) / 2).exp()
    pyro.sample("x", dist.Normal(0.0, sd if centred else 1.0).expand([9]).to_event(1))


@pytest.mark.parametrize("centred", [True, False])
def test_mclmc_says_so_if_it_misses_the_neck_of_a_funnel(centred):
    found = quiet(neals_funnel, {"centred": centred}, MCLMC(draws=500))
    in_neck = (found.draws["v"] < -4.5).mean() / stats.norm.cdf(-1.5)
    assert in_neck < 0.6 if centred else in_neck == pytest.approx(1, abs=0.3)
    assert ("neck of a funnel" in " ".join(found.diagnose().findings)) == centred


def test_mclmc_is_not_doubted_on_the_non_centred_schools():
    found = quiet(schools, SCHOOLS | {"centred": False}, MCLMC(draws=1000, **BRISK))
    assert found.diagnose().verdict == "good"


@pytest.mark.parametrize(("rows", "path"), [(8, "compiled"), pytest.param(30, "pyro", marks=SLOW)])
def test_a_gaussian_process(rows, path):
    def process(x, y):
        length = pyro.sample("length", dist.LogNormal(0.0, 1.0))
        covariance = torch.exp(-0.5 * ((x[:, None] - x) / length) ** 2) + 0.1 * torch.eye(len(x))
        pyro.sample("y", dist.MultivariateNormal(torch.zeros(len(x)), covariance), obs=y)

    x, logs = X[:rows], np.linspace(-5, 5, 400)
    y, gaps = torch.sin(2 * x), (x[:, None] - x).double().numpy()
    covariances = (np.exp(-0.5 * (gaps / np.exp(at)) ** 2) + 0.1 * np.eye(rows) for at in logs)
    fits = [stats.multivariate_normal(cov=each).logpdf(y) for each in covariances]
    weights = special.softmax(fits - logs**2 / 2)
    found = quiet(process, {"x": x, "y": y}, NUTS(warmup=100, draws=400, **BRISK))
    mean = weights @ logs
    assert_moments(np.log(found.draws["length"]), mean, (weights @ (logs - mean) ** 2) ** 0.5, 0.2)
    assert found.gradient_path == path


@config_enumerate
def mixture(y):
    share = pyro.sample("share", dist.Beta(1.0, 1.0))
    with pyro.plate("rows", len(y)):
        z = pyro.sample("z", dist.Bernoulli(share))
        pyro.sample("y", dist.Normal(3 * z, 1.0), obs=y)


def test_an_enumerated_mixture_and_its_discrete_draws():
    share, low, high = np.linspace(0, 1, 2001)[:, None], *stats.norm([[0], [3]]).pdf(Y)
    each = share * high + (1 - share) * low
    weights = special.softmax(np.log(each).sum(1))
    mean, found = weights @ share[:, 0], quiet(mixture, {"y": Y})
    assert_moments(found.draws["share"], mean, (weights @ (share[:, 0] - mean) ** 2) ** 0.5)
    np.testing.assert_allclose(
        found.draws["z"].mean((0, 1)), weights @ (share * high / each), 0, 0.04
    )
    assert found.to_arviz()["log_likelihood"]["y"].shape == (4, 1000, 40)
    assert found.gradient_path == "compiled"


def test_an_enumerated_markov_chain_has_the_forward_algorithms_density():
    def chain(y):
        stay, state = pyro.sample("stay", dist.Beta(1.0, 1.0)), 0
        moves = torch.stack([torch.stack([stay, 1 - stay]), torch.stack([1 - stay, stay])])
        for t in pyro.markov(range(len(y))):
            state = pyro.sample(
                f"z{t}", dist.Categorical(moves[state]), infer={"enumerate": "parallel"}
            )
            pyro.sample(f"y{t}", dist.Normal(3.0 * state, 1.0), obs=y[t])

    program, stay, alpha = JointProgram(chain, {"y": Y[:9]}), special.expit(0.7), np.array([1.0, 0])
    for y in Y[:9]:
        alpha = alpha @ [[stay, 1 - stay], [1 - stay, stay]] * stats.norm([0, 3]).pdf(y)
    found = program.densities(torch.tensor([0.7]), program.data).log_likelihood
    assert float(found) == pytest.approx(np.log(alpha.sum()), abs=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        lambda x, y: line(x - x.mean(), len(x), 1.0, y),
        lambda x, y: line(x, len(x), y.std(), y),
        lambda x, y: line(x.roll(1), len(x), 1.0, y),
        lambda x, y: line(torch.arange(len(x)), len(x), 1.0, y),
        lambda x, y: line(X, len(x), 1.0, y),
    ],
)
def test_rows_that_depend_on_one_another_are_not_split(model):
    program = JointProgram(model, {"x": X, "y": Y})
    assert program.data.rows == 1
    with pytest.raises(ValueError, match="SWAG needs independent rows"):
        quiet(model, {"x": X, "y": Y}, "swag")


def test_double_precision_data_and_ordinary_parameters():
    def model(table):
        level = pyro.param("level", torch.tensor(0.0))
        pyro.sample("y", dist.Normal(level, 1.0), obs=torch.as_tensor(table["y"]))

    found = quiet(model, {"table": {"y": Y.double().numpy()}}, Laplace(steps=50))
    assert_moments(found.draws["level"], float(Y.mean()), 40**-0.5, 0.02)


@pytest.mark.parametrize("as_table", [False, True])
def test_lost_precision_is_noticed_and_mended(as_table):
    def learned(x, y=None):
        level, size = (
            pyro.sample("level", dist.Normal(8.0, 1.0)),
            pyro.sample("size", dist.Gamma(2.0, 0.1)),
        )
        with pyro.plate("rows", len(x)):
            pyro.sample(
                "y", dist.NegativeBinomial(size, logits=level - size.log() + 0 * x[:, 0]), obs=y
            )

    y = np.random.default_rng(0).negative_binomial(20, 20 / 3020, 500).astype("float32")
    x = np.random.default_rng(1).normal(size=(500, 1)).astype("float32")
    if as_table:
        method = MCLMC(steps=10, warmup=60, **BRISK)
        found = fit(learned, x, y, method=method, standardize=False, progress=False)
    else:
        method = NUTS(warmup=100, draws=500, **BRISK)
        found = quiet(learned, {"x": torch.tensor(x), "y": torch.tensor(y)}, method)
    assert_moments(found.draws["level"], np.log(y.mean()), y.std() / y.mean() / 500**0.5, 0.15)
    assert found.diagnose().r_hat < 1.02
    assert any("in double precision" in note for note in found.diagnose().notes)


def test_a_comparison_ranks_by_loo_and_measures_distances(tmp_path):
    def flat(x, n, noise, y):
        line(0 * x, n, noise, y)

    methods = [SAMPLER, Laplace(steps=200), MAP(steps=200), "dropout"]
    with pytest.warns(FitWarning, match="line/dropout"):
        study = compare({"flat": flat, "line": line}, data=LINE, methods=methods, progress=False)
    table = study.table
    leverage = np.einsum("ri,ij,rj->r", DESIGN, COVARIANCE, DESIGN)
    errors = (Y.numpy() - DESIGN @ MEAN) / (1 - leverage)
    exact = stats.norm(0, (1 - leverage) ** -0.5).logpdf(errors).mean()
    assert table.loo[["line/nuts", "line/laplace"]].tolist() == pytest.approx([exact] * 2, abs=0.01)
    assert table.index[0].startswith("line/")
    assert table.distance["line/laplace"] < 0.1 < 0.7 < table.distance["line/map"]
    assert table.verdict[["line/laplace", "line/map"]].tolist() == ["good", "too narrow"]
    quickest = table.seconds[["line/nuts", "line/laplace"]].idxmin()
    assert study.summary.startswith(f"Use {quickest}")
    study.report(tmp_path / "report.html")
    assert "The posterior of w[1]" in (tmp_path / "report.html").read_text()


def test_predictive_keeps_a_discrete_sites_posterior():
    def change(n, y=None):
        level = pyro.sample("level", dist.Normal(0.0, 10.0))
        at = pyro.sample("at", dist.Categorical(torch.ones(n)), infer={"enumerate": "parallel"})
        with pyro.plate("times", n):
            pyro.sample("y", dist.Normal(level * (torch.arange(n) >= at), 1.0), obs=y)

    y = 9.0 * (torch.arange(12) >= 3)
    found = quiet(change, {"n": 12, "y": y}, Laplace(draws=200)).predictive({"n": 12})
    np.testing.assert_allclose(found["y"].mean(0), y, atol=0.3)


def test_a_penalty_is_no_observation_in_loo():
    def penalised(x, n, noise, y):
        pyro.factor("penalty", torch.zeros(7))
        line(x, n, noise, y)

    study = compare({"a": line, "b": penalised}, data=LINE, methods="laplace", progress=False)
    assert study.table.loo["a/laplace"] == pytest.approx(study.table.loo["b/laplace"])


@pytest.mark.parametrize("as_table", [False, True])
def test_draws_that_make_an_observation_impossible_are_unreliable(as_table):
    def model(x, y=None):
        least = pyro.sample("least", dist.Uniform(0.0, 3.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Pareto(least + 0 * x[:, 0], 2.0), obs=y)

    x, y, method = X[:10, None], 2.1 + torch.arange(10.0), NUTS(warmup=50, draws=50, **BRISK)
    given = {"X": x, "y": y, "standardize": False} if as_table else {"data": {"x": x, "y": y}}
    with pytest.warns(FitWarning, match="outside its support"):
        fit(model, **given, method=method, progress=False)


def test_obs_mask_imputes_what_is_missing():
    def model(y, seen):
        level = pyro.sample("level", dist.Normal(0.0, 100.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(level, 1.0), obs=y, obs_mask=seen)

    found = quiet(model, {"y": Y[:12], "seen": torch.arange(12) < 9})
    assert_moments(found.draws["level"], float(Y[:9].mean()), 1 / 3)
    assert found.diagnose().verdict == "good"


def _unmarked():
    pyro.sample("z", dist.Bernoulli(pyro.sample("p", dist.Beta(1.0, 1.0))))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit(line, X, Y, data=LINE), "both `data` and `X`"),
        (lambda: fit(line, data=LINE, weights=X), "both `data` and `weights`"),
        (lambda: compare(line, data=LINE, folds=3), "both `data` and `folds`"),
        (lambda: fit(line), "Got no X"),
        (lambda: fit(MLP(), data=LINE), "takes X and y"),
        (lambda: fit(line, data={"x": X}), r"takes \(x, n, noise, y\).*missing"),
        (lambda: fit(line, data=[X]), "expected a dict"),
        (lambda: fit(line, data=LINE | {"y": Y.where(X < 1, torch.nan)}), "'obs' observes NaN"),
        (lambda: fit(line, data=LINE | {"y": Y.numpy()}), "'obs' observes a ndarray"),
        (lambda: fit(_unmarked, data={}), "'z' is discrete. Mark it"),
        (lambda: quiet(line, LINE, "map").predict(X), r"predictive\(data\)"),
        (lambda: quiet(line, LINE, "map").check(), r"predictive\(data\)"),
    ],
)
def test_what_cannot_work_is_refused_with_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
