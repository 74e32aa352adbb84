"""Adapters that run any of Pyro's own guides and MCMC kernels as a method."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import field
from typing import Any, ClassVar

import pyro.infer
import pyro.optim
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoLaplaceApproximation, init_to_value
from torch import Tensor

from ppl_mlp._internal.handlers import isolated, unvalidated
from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.requirements import Requirement
from ppl_mlp._internal.settings import Count, CountOrZero, Positive, settings
from ppl_mlp.density import Target
from ppl_mlp.density.prior_draws import position_of
from ppl_mlp.density.program import Model
from ppl_mlp.inference.method import BuiltIn, draw_seed
from ppl_mlp.inference.optim.starts import warm_starts
from ppl_mlp.inference.results import Approximation, Draws


class PyroMethod(BuiltIn):
    """A method that runs the model through Pyro itself, so the fused kernel cannot serve it."""


def _counted(target: Target) -> Model:
    """Wrap the model to count each run that tracks gradients. Pyro's JIT replays are missed."""

    def model(x: Tensor, y: Tensor | None = None) -> Any:
        target.work.add(torch.is_grad_enabled(), target.rows)
        if y is not None and len(x) == target.rows:
            return target.program.run(target.data)
        return target.program.function(x, y)

    return model


@settings
class PyroSVI(PyroMethod):
    """Pyro's `SVI` with a guide of your choice: ``PyroSVI(AutoLowRankMultivariateNormal)``.

    Args:
        guide: Makes a guide from the model. If it takes an `init_loc_fn` that you have not
            bound, it starts where the other methods do rather than at zero.
        steps: Full-batch Adam steps.
        learning_rate: The first rate; it falls a hundredfold.
        samples: Draws of the weights in a step.
        warm_start: Adam steps towards the mode that set that start.
        draws: The number of draws behind a prediction.
    """

    guide: Callable[..., Any] = field(kw_only=False)
    steps: Count = 3000
    learning_rate: Positive = 0.02
    samples: Count = 1
    warm_start: CountOrZero = 500
    draws: Count = 1000

    requires: ClassVar[tuple[Requirement, ...]] = ("a proper prior", "continuous sites")

    def _run(self, target: Target, generator: torch.Generator, progress: Progress) -> Approximation:
        program, data, model = target.program, (target.x, target.y), _counted(target)
        start = program.named(warm_starts(target, 1, self.warm_start, generator, progress))
        with isolated(draw_seed(generator)), torch.enable_grad():
            guide = self._make_guide(model, {name: value[0] for name, value in start.items()})
            decay = 0.01 ** (1 / self.steps)
            optimizer = pyro.optim.ClippedAdam(
                {"lr": self.learning_rate, "lrd": decay, "clip_norm": 1e6, "betas": (0.9, 0.99)}
            )
            svi = pyro.infer.SVI(model, guide, optimizer, pyro.infer.Trace_ELBO(self.samples))
            history = [-svi.step(*data) for _ in progress(range(self.steps), "fitting")]
            if isinstance(guide, AutoLaplaceApproximation):
                guide = guide.laplace_approximation(*data)
            with torch.no_grad():
                drawn = [_draw(target, guide) for _ in progress(range(self.draws), "drawing")]
        positions, log_q = (torch.stack(column)[None] for column in zip(*drawn, strict=True))
        curve = torch.tensor(history)
        if self.draws > 1 and (positions == positions[:, :1]).all():
            return Draws(positions[:, :1], kind="points", scales="mode", history=curve)
        stats = {"log_q": log_q}
        return Draws(positions, kind="independent", scales="fitted", stats=stats, history=curve)

    def _make_guide(self, model: Model, start: dict[str, Tensor]) -> Any:
        bound = self.guide.keywords if isinstance(self.guide, functools.partial) else {}
        if "init_loc_fn" in inspect.signature(self.guide).parameters.keys() - bound.keys():
            return self.guide(model, init_loc_fn=init_to_value(values=start))
        return self.guide(model)


def _draw(target: Target, guide: Any) -> tuple[Tensor, Tensor]:
    """Draw a position from the guide, with its log density in the unconstrained space."""
    program, x, y = target.program, target.x, target.y
    guided: Any = poutine.trace(guide).get_trace(x, y)
    if missing := [name for name in program.sites if name not in guided.nodes]:
        raise ValueError(f"The guide does not sample the latent sites {missing}.")
    rows, replaying = program.prior_rows, poutine.replay(program.function, guided)
    position = position_of(program, poutine.trace(replaying).get_trace(rows.x, y[: rows.rows]))
    return position, guided.log_prob_sum() + program.execute_prior(position).log_jacobian()


@settings
class PyroMCMC(PyroMethod):
    """Pyro's `MCMC` with a kernel of your choice: ``PyroMCMC(pyro.infer.NUTS)``.

    Args:
        kernel: Makes a kernel from the model. Use `functools.partial` to set its options.
        chains, warmup, draws: As in `NUTS`. The chains run one after another.
    """

    kernel: Callable[..., Any] = field(kw_only=False)
    chains: Count = 4
    warmup: CountOrZero = 500
    draws: Count = 500

    def _run(self, target: Target, generator: torch.Generator, progress: Progress) -> Approximation:
        chains = [
            self._chain(target, start, draw_seed(generator), progress, f"chain {number}")
            for number, start in enumerate(target.initial(self.chains, generator), start=1)
        ]
        positions, diverging = (torch.stack(column) for column in zip(*chains, strict=True))
        return Draws(positions, stats={"diverging": diverging})

    def _chain(
        self, target: Target, start: Tensor, seed: int, progress: Progress, stage: str
    ) -> tuple[Tensor, Tensor]:
        # Driving the kernel directly keeps its draws unconstrained, as `Draws` wants them.
        sites, kernel = target.program.sites, self.kernel(_counted(target))
        params = {name: start[site.span].reshape(site.shape) for name, site in sites.items()}
        kept = []
        with isolated(seed), torch.enable_grad(), unvalidated():
            kernel.initial_params = params
            kernel.setup(self.warmup, target.x, target.y)
            for _ in progress(range(self.warmup + self.draws), stage):
                params = kernel.sample(params)
                kept.append(torch.cat([params[name].detach().reshape(-1) for name in sites]))
            divergences = kernel.diagnostics().get("divergences", [])
            kernel.cleanup()
        diverging = torch.zeros(self.draws, dtype=torch.bool)
        diverging[divergences] = True
        return torch.stack(kept[self.warmup :]), diverging
