"""Eleven models of posteriordb, each written once for both Pyro and NumPyro."""

from collections.abc import Callable
from typing import Any


def models(ppl: Any, dist: Any, xp: Any, scan: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """`xp` is torch or jax.numpy. ``scan(step, state, ys)`` returns the states, stacked."""
    constraints = dist.constraints

    def flat(name: str, support: Any, *shape: int) -> Any:
        return ppl.sample(name, dist.ImproperUniform(support, (), shape))

    def normals(name: str, sd: float, count: int) -> Any:
        return ppl.sample(name, dist.Normal(0.0, sd).expand([count]).to_event(1))

    def observe(mean: Any, sigma: Any, y: Any) -> None:
        with ppl.plate("rows", len(y)):
            ppl.sample("y", dist.Normal(mean, sigma), obs=y)

    def ar_k(x: Any, y: Any) -> None:
        mean = ppl.sample("alpha", dist.Normal(0.0, 10.0)) + x @ normals("beta", 10.0, 5)
        observe(mean, ppl.sample("sigma", dist.HalfCauchy(2.5)), y)

    def sblrc(x: Any, y: Any) -> None:
        observe(x @ normals("beta", 10.0, 5), ppl.sample("sigma", dist.HalfNormal(10.0)), y)

    def arma11(y: Any) -> None:
        mu = ppl.sample("mu", dist.Normal(0.0, 10.0))
        phi, theta = (ppl.sample(name, dist.Normal(0.0, 2.0)) for name in ("phi", "theta"))
        sigma = ppl.sample("sigma", dist.HalfCauchy(2.5))
        rest = y - mu - phi * xp.concatenate([mu[None], y[:-1]])
        errors = scan(lambda error, own: own - theta * error, 0 * mu, rest)
        observe(y - errors, sigma, y)

    def earn_height(earn: Any, height: Any) -> None:
        beta = flat("beta", constraints.real_vector, 2)
        observe(beta[0] + beta[1] * height, flat("sigma", constraints.positive), earn)

    def eight_schools(y: Any, sigma: Any) -> None:
        mu, tau = ppl.sample("mu", dist.Normal(0.0, 5.0)), ppl.sample("tau", dist.HalfCauchy(5.0))
        observe(ppl.deterministic("theta", mu + tau * normals("z", 1.0, len(y))), sigma, y)

    def gp_regr(x: Any, y: Any) -> None:
        rho = ppl.sample("rho", dist.Gamma(25.0, 4.0))
        alpha = ppl.sample("alpha", dist.HalfNormal(2.0))
        noise = ppl.sample("sigma", dist.HalfNormal(1.0)) * xp.eye(len(x))
        covariance = alpha**2 * xp.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + noise
        ppl.sample("y", dist.MultivariateNormal(xp.zeros(len(x)), covariance), obs=y)

    def hmm_example(y: Any) -> None:
        rows = [ppl.sample(f"theta{k}", dist.Dirichlet(xp.ones(2))) for k in (1, 2)]
        mu, moves = flat("mu", constraints.positive_ordered_vector, 2), xp.log(xp.stack(rows))
        ppl.factor("prior", dist.Normal(xp.asarray([3.0, 10.0]), 1.0).log_prob(mu).sum())
        fits = dist.Normal(mu, 1.0).log_prob(y[:, None])

        def step(before: Any, fit: Any) -> Any:
            return xp.logaddexp(before[0] + moves[0], before[1] + moves[1]) + fit

        last = scan(step, fits[0], fits[1:])[-1]
        ppl.factor("y", xp.logaddexp(last[0], last[1]))

    def kidscore_momiq(kid_score: Any, mom_iq: Any) -> None:
        beta = flat("beta", constraints.real_vector, 2)
        observe(beta[0] + beta[1] * mom_iq, ppl.sample("sigma", dist.HalfCauchy(2.5)), kid_score)

    def kilpisjarvi(x: Any, y: Any, pmualpha: float, psalpha: float, psbeta: float) -> None:
        alpha = ppl.sample("alpha", dist.Normal(pmualpha, psalpha))
        beta = ppl.sample("beta", dist.Normal(0.0, psbeta))
        observe(alpha + beta * x, flat("sigma", constraints.positive), y)

    def low_dim_gauss_mix(y: Any) -> None:
        mu = flat("mu", constraints.ordered_vector, 2)
        ppl.factor("prior", dist.Normal(0.0, 2.0).log_prob(mu).sum())
        sigma = ppl.sample("sigma", dist.HalfNormal(2.0).expand([2]).to_event(1))
        theta = ppl.sample("theta", dist.Beta(5.0, 5.0))
        shares = dist.Categorical(xp.stack([theta, 1 - theta]))
        with ppl.plate("rows", len(y)):
            ppl.sample("y", dist.MixtureSameFamily(shares, dist.Normal(mu, sigma)), obs=y)

    def nes(
        partyid7: Any,
        real_ideo: Any,
        race_adj: Any,
        age_discrete: Any,
        educ1: Any,
        gender: Any,
        income: Any,
    ) -> None:
        ages = [1.0 * (age_discrete == band) for band in (2, 3, 4)]
        x = xp.stack([xp.ones_like(gender), real_ideo, race_adj, *ages, educ1, gender, income], 1)
        beta = flat("beta", constraints.real_vector, 9)
        observe(x @ beta, flat("sigma", constraints.positive), partyid7)

    same = (sblrc, arma11, earn_height, gp_regr, hmm_example, kidscore_momiq, kilpisjarvi)
    named = {"arK": ar_k, "eight_schools_noncentered": eight_schools}
    return named | {model.__name__: model for model in (*same, low_dim_gauss_mix, nes)}
