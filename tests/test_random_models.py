"""Small random Pyro models, against brute force on a grid and against Pyro's own algorithms.

Each has two continuous sites, `mu` and `theta`, and perhaps a discrete `shift` and a discrete `z`
for each row. The rows are normal around ``theta * x + shift + 2 * z``.
"""

from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import seeded
from pyro import poutine
from pyro.infer import Predictive, TraceEnum_ELBO
from pyro.infer.reparam import LocScaleReparam
from scipy import special, stats

from ppl_mlp import SMC, fit
from ppl_mlp.density.functions.joint import JointProgram

ROWS, PARALLEL = 6, {"enumerate": "parallel"}
GRID = np.meshgrid(*[np.linspace(-7, 7, 281)] * 2)


@dataclass
class RandomModel:
    reparam: bool
    factor: bool
    has_shift: bool
    has_z: bool
    plate: str
    scale: str
    mask: str

    @classmethod
    def of(cls, seed):
        generator = seeded(seed)

        def one_of(*options):
            return options[torch.randint(len(options), (), generator=generator)]

        flags = [one_of(False, True) for _ in range(4)]
        plate = one_of("vectorised", "vectorised", "sequential", "event")
        plate = "vectorised" if plate == "event" and flags[3] else plate
        masks = ["none", "handler", "method"] + ["obs_mask"] * (not any(flags[2:]))
        scales = ["none", "none"] + ["number", "rows"] * (not flags[2])
        scales = scales[:3] if plate != "vectorised" else scales
        model = cls(*flags, plate, one_of(*scales), one_of(*masks[: 4 if plate != "event" else 1]))
        x, y, weight = torch.randn(3, ROWS, generator=generator)
        weight = {"none": 1 + 0 * x, "number": 2 + 0 * x, "rows": 0.5 + weight.abs()}[model.scale]
        seen = (torch.arange(ROWS) % 3 > 0) | (model.mask == "none")
        return model, {"x": x, "weight": weight, "seen": seen, "y": y + x}

    def __call__(self, x, weight, seen, y=None):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with poutine.reparam(config={"theta": LocScaleReparam(0.0)} if self.reparam else {}):
            theta = pyro.sample("theta", dist.Normal(mu, 0.7))
        pyro.deterministic("total", mu + theta)
        if self.factor:
            pyro.factor("penalty", -0.5 * (mu - 1) ** 2)
        shift = pyro.sample("shift", dist.Bernoulli(0.3), infer=PARALLEL) if self.has_shift else 0
        if self.plate == "sequential":
            for i in pyro.plate("rows", len(x)):
                self._observe(i, theta * x[i] + shift, weight[i], seen[i], y if y is None else y[i])
        elif self.plate == "event":
            self._observe("", theta * x + torch.as_tensor(shift)[..., None], weight, seen, y)
        else:
            with pyro.plate("rows", len(x)):
                self._observe("", theta * x + shift, weight, seen, y)

    def _observe(self, suffix, mean, weight, seen, y):
        with ExitStack() as handlers:
            if self.scale != "none":
                handlers.enter_context(poutine.scale(scale=weight if self.scale == "rows" else 2.0))
            if self.mask == "handler":
                handlers.enter_context(poutine.mask(mask=seen))
            if self.has_z:
                mean = mean + 2 * pyro.sample(f"z{suffix}", dist.Bernoulli(0.4), infer=PARALLEL)
            fn = dist.Normal(mean, 1.0).to_event(int(self.plate == "event"))
            gaps = seen if self.mask == "obs_mask" and y is not None else None
            fn = fn.mask(seen) if self.mask == "method" else fn
            pyro.sample(f"y{suffix}", fn, obs=y, obs_mask=gaps)

    def exact(self, mu, theta, x, weight, seen, y):
        """Return the log prior, the factor, and each row's term under each `shift`."""
        prior = stats.norm.logpdf(mu) + stats.norm(mu, 0.7).logpdf(theta)
        means = np.multiply.outer(theta, x.numpy())[..., None, :] + [[0.0], [1.0]]
        density = stats.norm(means).pdf(y)
        if self.has_z:
            density = 0.6 * density + 0.4 * stats.norm(means + 2).pdf(y)
        rows = np.log(density + 1e-300) * (weight * seen).numpy()
        return prior, -0.5 * (mu - 1) ** 2 * self.factor, rows

    def joint(self, mu, theta, **data):
        """Return the log joint density of `mu`, `theta` and each `shift`."""
        prior, factor, rows = self.exact(mu, theta, **data)
        chances = np.log([0.7, 0.3]) if self.has_shift else [0.0, -np.inf]
        return (prior + factor)[..., None] + rows.sum(-1) + chances


@pytest.mark.filterwarnings("ignore:TraceEnum_ELBO found no")
@pytest.mark.parametrize("seed", range(40))
def test_the_log_density_and_its_terms(seed):
    model, data = RandomModel.of(seed)
    program = JointProgram(model, data)
    position = torch.randn(1, program.dim, generator=seeded(seed))
    sites = program.named(position) | program.derived(position)
    mu, theta = (sites[name][0].numpy() for name in ("mu", "theta"))
    assert sites["total"].item() == pytest.approx(mu + theta, abs=1e-5)
    found = sum(program.log_densities(position)).item()
    if model.mask == "obs_mask":  # Its latent values integrate to 1, as the evidence shows below.
        found = program.log_densities(position)[1].item()
        _, factor, rows = model.exact(mu, theta, **data)
        assert found == pytest.approx(factor + rows[0].sum(), abs=1e-3)
        return
    jacobian = np.log(0.7) * model.reparam
    expected = special.logsumexp(model.joint(mu, theta, **data)) + jacobian
    assert found == pytest.approx(expected, abs=1e-3)
    # Pyro counts the values of a masked discrete site too, and takes one scale for all rows.
    if not model.has_z or (model.mask != "handler" and model.scale != "rows"):
        given = poutine.condition(model, {name: sites[name][0].float() for name in program.sites})
        loss = TraceEnum_ELBO(max_plate_nesting=1).loss(given, lambda **_: None, **data)
        assert found == pytest.approx(-loss, abs=1e-3)
    if model.plate != "sequential" and not model.has_shift:
        terms = program.terms(position[0], program.data.x).likelihood["y"]
        np.testing.assert_allclose(terms, model.exact(mu, theta, **data)[2][0], atol=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_the_evidence_the_draws_and_the_predictive(seed):
    model, data = RandomModel.of(seed)
    joint = model.joint(*GRID, **data)
    shares = special.softmax(joint)
    posterior = fit(model, data=data, method=SMC(runs=4, particles=500), progress=False)
    assert posterior.log_evidence == pytest.approx(
        special.logsumexp(joint) + 2 * np.log(0.05), abs=0.2
    )
    for name, values in zip(("mu", "theta"), GRID, strict=True):
        mean = (shares.sum(-1) * values).sum()
        sd = np.sqrt((shares.sum(-1) * (values - mean) ** 2).sum())
        assert posterior.draws[name].mean() == pytest.approx(mean, abs=0.15 * sd)
        assert posterior.draws[name].std() == pytest.approx(sd, rel=0.12)
    if model.has_shift:
        assert posterior.draws["shift"].mean() == pytest.approx(shares[..., 1].sum(), abs=0.06)
    new = data | {"x": torch.full((ROWS,), 2.0), "y": None}
    site = "y1" if model.plate == "sequential" else "y"
    found = posterior.predictive(new)[site]
    expected = 2 * mean + shares[..., 1].sum() + 0.8 * model.has_z
    np.testing.assert_allclose(found.mean(0), expected, atol=0.25)
    names = [
        name for name in ("mu", "theta", "theta_decentered", "shift") if name in posterior.draws
    ]
    draws = {name: torch.tensor(posterior.draws[name]).flatten()[::4].float() for name in names}
    np.testing.assert_allclose(found.std(), Predictive(model, draws)(**new)[site].std(), 0.15)
