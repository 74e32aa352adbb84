"""Likelihoods of amounts, counts and times, and the choice among them."""

import numpy as np
import pandas as pd
import pytest
import scipy.special
import scipy.stats
import torch
from cases import SILENT, quiet_fit, seeded
from undiagnosed import state_of

from ppl_mlp import MAP, MCLMC, MLP, DataWarning, Network, compare, likelihoods, load
from ppl_mlp.backends.selection import select_backend
from ppl_mlp.fitting.problem import prepare
from ppl_mlp.likelihoods import (
    Gamma,
    Gaussian,
    Heteroscedastic,
    Hurdle,
    LogNormal,
    NegativeBinomial,
    Warped,
    Weibull,
)

BRIEF = MCLMC(chains=2, warmup=40, draws=250, steps=4, warm_start=300)
FEW_STEPS = MCLMC(chains=2, warmup=20, draws=20, steps=4, warm_start=300)


def table(rows=600):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 2))
    return rng, x, np.exp(0.6 * x[:, 0])


def claims(rng, mean):
    """Return compound Poisson totals, and their exposure."""
    exposure = rng.uniform(0.05, 2, len(mean))
    return rng.gamma(2.0 * rng.poisson(0.6 * mean * exposure), 150.0), exposure


def censor(rng, times):
    ends = rng.exponential(2.5 * times.mean(), len(times))
    return np.minimum(times, ends), (times > ends).astype(int)


def kind(likelihood):
    name = type(likelihood).__name__
    return f"{name} {kind(likelihood.base)}" if isinstance(likelihood, Hurdle) else name


def test_weibull_agrees_with_scipy():
    likelihood, truth = Weibull(0.4, baseline=3.0), scipy.stats.weibull_min(2.5, scale=3 * np.e)
    found = likelihood.given(torch.ones(1, 4, 1).double(), {})
    y = torch.tensor([1e-3, 4.0, 9.0, 90.0]).double()
    np.testing.assert_allclose(found.log_prob(y)[0], truth.logpdf(y))
    np.testing.assert_allclose(likelihood.cdf(found, y)[0], truth.cdf(y))
    above, below = (likelihood.log_tail(found, y, y.new_tensor(side))[0] for side in (1, -1))
    np.testing.assert_allclose(above, truth.logsf(y))
    np.testing.assert_allclose(below, truth.logcdf(y), atol=1e-15)
    np.testing.assert_allclose([found.mean[0, 0], found.variance[0, 0]], truth.stats())
    np.testing.assert_allclose(likelihood.quantile(found, 0.9), truth.ppf(0.9), rtol=1e-6)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        assert scipy.stats.kstest(found.sample([500]).ravel(), truth.cdf).pvalue > 0.01
    other = Weibull(0.7, baseline=2.0).given(torch.ones(1, 4, 1).double(), {})
    rival = scipy.stats.weibull_min(1 / 0.7, scale=2 * np.e)
    divergence = truth.expect(lambda t: truth.logpdf(t) - rival.logpdf(t), ub=60)
    np.testing.assert_allclose(likelihood.divergence(found, other), divergence, rtol=1e-6)


def test_a_poisson_link_has_poisson_zeros_and_a_mean_in_proportion_to_the_events():
    events = torch.tensor([1e-6, 0.3, 2.0, 50.0]).double()
    heads = torch.stack([events.log(), torch.full_like(events, 0.8)], dim=-1)
    likelihood = Hurdle(Gamma(0.5, baseline=7.0, spread=0.5), link="poisson", rate=0.2)
    found = likelihood.given(heads[None], {})
    np.testing.assert_allclose(found.log_prob(0 * events)[0], -0.2 * events, rtol=1e-9)
    np.testing.assert_allclose(found.mean[0], 0.2 * events * 7 * np.exp(0.4), rtol=1e-9)
    with pytest.raises(ValueError, match="expected one of amounts"):
        Hurdle("poisson", link="poisson")


@pytest.mark.parametrize(
    ("likelihood", "sides"),
    [
        (Weibull(), [0]),
        (Weibull(high=2.0), [-1, 0, 1]),
        (Gamma(high=0.5), [0]),
        (LogNormal(high=1e18), [-1, 0, 1]),
        (NegativeBinomial(high=1.5), [0]),
        (Hurdle(NegativeBinomial(high=1.5)), [0]),
        (Hurdle(Weibull(high=2.0)), [0, 1]),
        (Hurdle(Gamma(), link="poisson"), [0]),
        (Hurdle(LogNormal(high=1.0), link="poisson"), [0, 1]),
        (Gamma(high=2.0), [-1, 0, 1]),
        (Hurdle(Gamma()), [-1, 0, 1]),
        (Hurdle(Weibull(high=2.0)), [-1, 0, 1]),
        (Hurdle(Gamma(), link="poisson"), [-1, 0, 1]),
        (Hurdle(LogNormal(high=1.0), link="poisson"), [-1, 0, 1]),
        (Hurdle("poisson"), [0]),
        (Heteroscedastic(df=8, ceiling=1.0), [0]),
        (Heteroscedastic(ceiling=1.0), [-1, 0, 1]),
    ],
    ids=lambda each: str(each) if isinstance(each, list) else kind(each),
)
def test_the_fused_kernel_matches_pyro(likelihood, sides):
    rng, x, mean = table(150)
    y = np.ceil(rng.gamma(3, mean / 2)) * (
        rng.random(150) < 1 - 0.4 * isinstance(likelihood, Hurdle)
    )
    rows = {"weights": rng.uniform(0.5, 2, 150), "offset": 0.3 * x[:, 1]}
    rows |= {"censored": rng.choice(sides, 150)} if len(sides) > 1 else {}
    if -1 in sides:
        rows["censored"] = np.where(y == 0, rows["censored"].clip(min=0), rows["censored"])
    target = prepare(MLP((5,), likelihood=likelihood), x, y, **rows).target()
    fused = select_backend(target, required=True, progress=SILENT)
    positions = 0.5 * torch.randn(4, target.dim, generator=seeded())
    ours, pyros = (each.value_and_grad(positions) for each in (fused, target))
    for found, expected in zip(ours, pyros, strict=True):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5 * expected.abs().max())


def fused_log_likelihood(likelihood, y, log_mean, log_parameter, **rows):
    """Return one row's fused log likelihood, then its slopes by the two arguments."""
    model = MLP((), likelihood=likelihood, prior="normal", bias=False, skip=False)
    x, y = np.array([[1.0], [-1.0]]), np.array([y, 1.0])
    target = prepare(model, x, y, standardize=False, **rows).target()
    fused = select_backend(target, required=True, progress=SILENT)
    position = torch.full((1, target.dim), float(log_mean))
    position[:, (own := target.program.network.likelihood_coordinates)] = float(log_parameter)
    value, (gradient,) = fused._evaluate(position, target.data.take(slice(1)), 1.0, 0.0)
    return float(value), float(gradient.sum() - gradient[own].sum()), float(gradient[own].sum())


def with_slopes(function, a, b, step=1e-4):
    a, b = float(np.float32(a)), float(np.float32(b))
    by_a = function(a + step, b) - function(a - step, b)
    by_b = function(a, b + step) - function(a, b - step)
    return function(a, b), by_a / (2 * step), by_b / (2 * step)


@pytest.mark.parametrize("side", [-1, 1])
@pytest.mark.parametrize(
    ("noise", "y"), [(0.02, 0.97), (0.02, 1.2), (0.5, 1e-4), (0.5, 1.0), (0.5, 40.0), (3.0, 0.01)]
)
def test_fused_gamma_tails_agree_with_scipy(noise, y, side):
    def log_tail(log_mean, log_noise):
        shape = np.exp(-2 * log_noise)
        truth = scipy.stats.gamma(shape, scale=np.exp(log_mean) / shape)
        return truth.logsf(y) if side > 0 else truth.logcdf(y)

    found = fused_log_likelihood(Gamma(), y, 0.0, np.log(noise), censored=[side, 0])
    np.testing.assert_allclose(found, with_slopes(log_tail, 0, np.log(noise)), 1e-4, 1e-5)


@pytest.mark.parametrize("concentration", [0.05, 3.0, 1e4])
@pytest.mark.parametrize(("y", "mean"), [(0, 0.2), (1, 1e-5), (3, 900.0), (1_001_000, 1e6)])
def test_fused_counts_keep_their_digits(y, mean, concentration):
    def log_mass(log_ratio, log_count):
        count = np.exp(log_count)
        odds, ways = mean * np.exp(log_ratio) / count, -scipy.special.betaln(count, y + 1)
        return ways - np.log(count + y) - count * np.log1p(odds) - y * np.log1p(1 / odds)

    found = fused_log_likelihood(NegativeBinomial(baseline=mean), y, 0.0, np.log(concentration))
    expected = with_slopes(log_mass, 0, np.log(concentration))
    np.testing.assert_allclose(found, expected, 1e-3, 1e-4)


TARGETS = {
    "Gamma": lambda rng, mean: rng.gamma(0.5, 2 * mean),
    "LogNormal": lambda rng, mean: mean * rng.lognormal(0, 1.5, len(mean)),
    "Hurdle Gamma": lambda rng, mean: rng.gamma(1, mean) * (rng.random(len(mean)) < 0.7),
    "NegativeBinomial": lambda rng, mean: rng.poisson(rng.gamma(1, 2 * mean)).astype(float),
    "Heteroscedastic": lambda rng, mean: 9 + np.log(mean) + rng.normal(size=len(mean)),
}


@pytest.mark.parametrize("name", TARGETS)
def test_the_family_that_made_the_targets_is_chosen(name):
    rng, x, mean = table()
    assert kind(MLP().resolve(x, TARGETS[name](rng, mean)).likelihood) == name


@pytest.mark.parametrize("model", [MLP(), MLP(()), Network(torch.nn.Linear(2, 1))], ids=type)
def test_censored_times_choose_their_family_and_a_tobit_target_stays_gaussian(model):
    rng, x, mean = table()
    for name, noise in (("Weibull", rng.weibull(1.3, 600)), ("LogNormal", rng.lognormal(size=600))):
        y, censored = censor(rng, mean * noise)
        assert kind(prepare(model, x, y, censored=censored).model.likelihood) == name
    y = np.maximum(x[:, 0] + rng.normal(size=600), 0)
    if getattr(model, "hidden", ()) == ():
        assert prepare(model, x, y, censored=-1 * (y == 0)).model.likelihood == Gaussian()


def test_a_module_keeps_its_number_of_outputs():
    rng, x, mean = table()
    y, exposure = claims(rng, mean)
    models = MLP(()), Network(torch.nn.Linear(2, 1))
    found = [prepare(each, x, y.round(), exposure=exposure).model.likelihood for each in models]
    assert list(map(kind, found)) == ["Hurdle Gamma", "NegativeBinomial"]


def test_whole_weights_choose_as_repeated_rows_do():
    rng, x, mean = table(200)
    (y, censored), weights = censor(rng, rng.exponential(mean)), rng.integers(0, 4, 200)
    copies = np.repeat(np.arange(200), weights)
    for options in ({}, {"censored": censored}, {"exposure": mean}):
        weighted = prepare(MLP(), x, y, weights=weights, **options)
        repeated = prepare(
            MLP(), x[copies], y[copies], **{k: v[copies] for k, v in options.items()}
        )
        assert weighted.model == repeated.model and weighted.reasons == repeated.reasons != ()


def test_gamma_amounts_add_up_and_stay_finite_and_positive_at_any_input(tmp_path):
    rng, x, mean = table(400)
    y = pd.Series(rng.gamma(0.5, 2 * mean), name="cost")
    posterior = quiet_fit(MLP(), x, y, BRIEF)
    assert posterior.predict(x).mean.sum() == pytest.approx(y.sum(), rel=0.05)
    assert "Likelihood of cost: gamma." in posterior.account and "too high" in posterior.account
    posterior.save(tmp_path / "fit")
    far = load(tmp_path / "fit").predict(np.array([[-1e5, 0], [-30, 9], [30, 0], [1e9, 0]]))
    assert np.isfinite(far.to_frame()).all(axis=None) and (far.quantile([1e-9, 0.5]) >= 0).all()


def test_the_chance_of_no_claim_falls_with_the_exposure():
    rng, x, mean = table(800)
    y, exposure = claims(rng, mean)
    posterior = quiet_fit(MLP(()), x, y, MCLMC(chains=2), exposure=exposure)
    spans = np.array([0.05, 0.5, 2.0])
    prediction = posterior.predict(np.zeros((3, 2)), exposure=spans)
    np.testing.assert_allclose(prediction.cdf(0), np.exp(-0.6 * spans), atol=0.05)
    np.testing.assert_allclose(prediction.mean / spans, prediction.mean[1] / 0.5, rtol=1e-5)
    assert prediction.mean[1] == pytest.approx(0.5 * 0.6 * 300, rel=0.15)
    assert "falls with the exposure" in posterior.account


@pytest.mark.parametrize(
    "likelihood", [Gamma(), Gamma(0.06), Weibull(), Hurdle("log_normal")], ids=kind
)
def test_fused_quantiles_of_amounts_match_the_likelihoods_own(likelihood):
    rng, x, mean = table(70)
    y = rng.gamma(0.4, mean) * (rng.random(70) < 1 - 0.3 * isinstance(likelihood, Hurdle))
    prediction = state_of(MLP((), likelihood=likelihood), x, y, BRIEF).predict(2 * x[:35])
    levels = [0.4, 0.005, 0.4, 0.995]
    own = [prediction._mixture.likelihood.quantile(prediction._whole, each) for each in levels]
    np.testing.assert_allclose(prediction._fused(levels, moments=False)[3:], own, rtol=1e-3)


@pytest.mark.parametrize("size", [0.3, 60.0])
@pytest.mark.parametrize(
    "likelihood", ["poisson", NegativeBinomial(), Hurdle("poisson"), Hurdle("negative_binomial")]
)
def test_fused_quantiles_of_counts_are_the_likelihoods_own(likelihood, size):
    rng, x, mean = table(70)
    y = rng.poisson(size * rng.gamma(5, mean / 5)) * (rng.random(70) < 0.9)
    prediction = state_of(MLP((), likelihood=likelihood), x, y, BRIEF).predict(x[:35])
    levels = [0.4, 1e-5, 0.9, 0.99999]
    own = [prediction._mixture.likelihood.quantile(prediction._whole, each) for each in levels]
    np.testing.assert_array_equal(prediction._fused(levels, moments=False)[3:], own)


@pytest.mark.parametrize("likelihood", ["poisson", NegativeBinomial(2.0)])
def test_counts_too_large_to_add_up_still_get_quantiles(likelihood):
    rng, x, mean = table(20)
    posterior = state_of(MLP((), likelihood=likelihood), x, rng.poisson(1e5 * mean), BRIEF)
    prediction = posterior.predict(x[:3])
    assert prediction._fused([0.9], moments=False) is None
    np.testing.assert_allclose(prediction.cdf(prediction.quantile(0.9)), 0.9, atol=2e-3)


def test_predictions_are_clipped_at_zero_only_on_request():
    rng, x, mean = table(150)
    y = pd.DataFrame({"size": 9 + x[:, 0] + 0.2 * rng.normal(size=150), "signed": x[:, 1]})
    far, floor = np.array([[-50.0, -50.0]]), likelihoods.Gaussian
    one = state_of(MLP(likelihood=floor(nonnegative=True)), x, y["size"], FEW_STEPS).predict(far)
    assert one.mean == one.quantile(1e-9) == one.sample(9).min() == one.cdf(-1e-9) == 0 < one.cdf(0)
    several = state_of(MLP(likelihood=floor(nonnegative=(True, False))), x, y, FEW_STEPS)
    low = several.predict(far).quantile(0.01)[0]
    assert low[0] == 0 > low[1]
    y = y.assign(cost=np.where(x[:, 1] > 1, np.nan, rng.gamma(0.5, mean)))
    tasks = quiet_fit(MLP(likelihood=dict.fromkeys(y, "auto")), x, y, FEW_STEPS)
    assert kind(tasks.model.likelihood["cost"]) == "Gamma"
    samples = tasks.predict(far).sample(9)
    assert samples["size"].min() < 0 <= samples["cost"].min() and samples["signed"].min() < 0
    named = MLP(likelihood=Warped(Heteroscedastic()))
    assert state_of(named, x, y["size"], FEW_STEPS).predict(far).quantile(0.01) < 0


def test_negative_training_targets_lift_the_floor():
    rng, x, _ = table(100)
    y = 4 + x[:, 0] + 0.2 * rng.normal(size=100)
    first = quiet_fit(MLP(likelihood=Heteroscedastic(df=8, nonnegative=True)), x, y, FEW_STEPS)
    for model, start in ((first.model, None), (MLP(), first)):
        later = state_of(model, x, y - 4, MAP(steps=500, starts=1, rounds=1), start=start)
        assert later.predict(x).mean.min() < -1


def test_later_targets_beyond_the_chosen_support_raise_nothing():
    rng, x, mean = table(200)
    y = rng.gamma(0.5, mean)
    odd = np.concatenate([[0.0, -1.0], y[2:]])
    posterior = quiet_fit(MLP(), x, y, FEW_STEPS)
    with pytest.warns(DataWarning, match="y holds 0.0, .* -inf"):
        found = posterior.predict(x).log_prob(odd)
    assert found[:2].tolist() == [-np.inf] * 2
    np.testing.assert_array_equal(found[2:], posterior.predict(x).log_prob(y)[2:])
    with pytest.warns(DataWarning, match="-inf"), np.errstate(invalid="ignore"):
        assert np.isfinite(posterior.importance(x, odd)).all(axis=None)
    with pytest.warns(DataWarning, match="starts afresh"):
        prepare(MLP(), x, odd, start=posterior)


@pytest.mark.parametrize("last", [0.0, -1.0])
def test_a_comparison_allows_for_the_whole_tables_values(last):
    rng, x, mean = table(150)
    y = np.append(rng.gamma(0.5, mean)[:-1], last)
    options = {"methods": [FEW_STEPS], "shuffle": False, "baselines": False, "progress": False}
    assert np.isfinite(compare(MLP(), x, y, **options).table["lpd"]).all()


def test_no_draw_has_noise_wider_than_the_targets_range():
    _, x, mean = table(150)
    y = np.log(mean) + np.sin(9 * x[:, 1])
    likelihood = MLP().resolve(x, y).likelihood
    drifted = likelihood.given(torch.tensor([[0.0, 9.0]]), {"noise": torch.tensor([[20.0]])})
    assert float(drifted.scale) == pytest.approx(np.ptp(y))


def test_amounts_with_zeros_and_a_detection_limit_get_a_hurdle():
    rng, x, mean = table()
    y = mean * rng.lognormal(0, 1.2, len(x)) * (rng.random(len(x)) > 0.2)
    below = (y > 0) & (y < 0.3)
    model = prepare(MLP(), x, np.where(below, 0.3, y), censored=-1 * below).model
    assert isinstance(model.likelihood, Hurdle)
