"""Microcanonical Langevin Monte Carlo."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.settings import Auto, Count, CountOrZero, Positive, known, settings
from ppl_mlp.density import State, Target
from ppl_mlp.inference import defaults
from ppl_mlp.inference.mcmc.adaptation import RunningVariance, windows
from ppl_mlp.inference.mcmc.isokinetic import MCLMCParameters, MCLMCState, mclmc_step
from ppl_mlp.inference.mcmc.isokinetic_adaptation import (
    adapt_preconditioner,
    adapt_step_size,
    back_off,
    initial_parameters,
)
from ppl_mlp.inference.mcmc.run_length import drift
from ppl_mlp.inference.mcmc.sampler import Sampler
from ppl_mlp.inference.method import Remedies
from ppl_mlp.inference.results import Draws
from ppl_mlp.inference.traits import Traits

_HOT_START = 10.0
"""Warm-up begins with this many times the energy variance, to leave the starting point sooner."""
_SETTLED = 0.005
"""A run is long enough if its `drift` is below this, since a longer one then gains about 1%."""


@settings
class MCLMC(Sampler):
    """Chains that move at constant speed, bent by the gradient and by a little noise.

    After Robnik, De Luca, Silverstein and Seljak 2023, from optimised starts as in Sommer et al.
    2025. Warm-up tunes each chain's step size, diagonal preconditioner and decorrelation length.
    There is no Metropolis correction, so the draws carry a bias that `energy_variance` controls.

    Args:
        chains: Independent chains.
        warmup: Iterations that tune the chains, and are dropped.
        draws: Iterations kept from each chain.
        warm_start: Adam steps that move each chain towards a mode first.
        temperature: The likelihood is raised to ``1 / temperature``. Below 1 is a cold posterior.
        steps: Steps in an iteration. Each costs one gradient. ``"auto"`` is 20 for a function, and
            24 to 120 for a network.
        trials: The `steps` of shorter runs that come first. Each run goes on from the last, and the
            first whose two halves predict alike is kept. If a network's `steps` are ``"auto"``,
            these are a ninth and a third of them.
        energy_variance: The variance of a step's energy error, per dimension, that sets the
            step size, in a typical iteration. Lower means less bias and slower mixing. A network is
            far stiffer where its noise is small or its scales are large, and a step tuned
            elsewhere expels the chain from there. On tables of 100 rows, 3e-3 overstates the
            noise by 40-80%, 3e-4 by 20% and 3e-5 by 5%. ``"auto"`` is 1e-4, and up to 160 times
            less for a network with more weights than rows.
    """

    chains: Count = 8
    warmup: CountOrZero = 150
    draws: Count = 250
    steps: Count | Auto = "auto"
    trials: tuple[Count, ...] | Auto = "auto"
    energy_variance: Positive | Auto = "auto"

    _defaults = defaults.mclmc
    _notes: ClassVar[tuple[str, ...]] = (
        "MCLMC has no Metropolis correction, so its draws carry some bias.",
    )

    def _stream(
        self, target: Target, generator: torch.Generator, progress: Progress
    ) -> Iterator[Draws]:
        if target.dim < 2:
            raise ValueError(
                "MCLMC moves at constant speed, which needs at least two parameters; this model "
                'has one. Use method="nuts".'
            )
        point = self._start(target, generator, progress)
        lengths = (*known(self.trials), known(self.steps))
        direction = torch.randn(point.position.shape, generator=generator, dtype=target.x.dtype)
        state, steps = MCLMCState(point, normalize(direction)), lengths[0]
        parameters = tuned = initial_parameters(point)

        def advance(_: int) -> tuple[State, dict[str, Tensor]]:
            nonlocal state, parameters
            state, info = mclmc_step(target, state, parameters, steps, generator)
            parameters = back_off(parameters, info, tuned)
            more = {"diverging": info.steps_undone > 0, "step_size": parameters.step_size}
            more["n_steps"] = torch.full_like(info.steps_undone, steps)
            return state.point, info._asdict() | more

        segments = self._collect(advance, progress)
        for number, steps in enumerate(lengths):
            state, tuned = self._warm_up(
                target, state, tuned, steps, generator, progress, first=number == 0
            )
            parameters = tuned
            found = next(segments)
            if number == len(lengths) - 1 or drift(target, found.positions) < _SETTLED:
                break
        yield replace(found, chosen={"steps": steps, "trials": lengths[:number]})
        yield from segments

    @property
    def remedies(self) -> Remedies:
        return Remedies(f"energy_variance={known(self.energy_variance) / 30:.1g}")

    def full_gradients(self, traits: Traits) -> int:
        return known(self.steps)

    def _warm_up(
        self,
        target: Target,
        state: MCLMCState,
        parameters: MCLMCParameters,
        steps: int,
        generator: torch.Generator,
        progress: Progress,
        *,
        first: bool,
    ) -> tuple[MCLMCState, MCLMCParameters]:
        """Tune the chains. After an earlier run they need less of it, and no hot start."""
        warmup = self.warmup if first else self.warmup // 2
        pending, visited, updates = windows(warmup), RunningVariance(), 0
        for iteration in progress(range(warmup), "warming up"):
            heat = _HOT_START ** max(0.0, first - iteration / (0.7 * warmup))
            updates += 1
            state, info = mclmc_step(target, state, parameters, steps, generator)
            goal, gain = heat * known(self.energy_variance), max(0.2, updates**-0.5)
            parameters = adapt_step_size(parameters, info, goal, gain)
            if pending and iteration in pending[0]:
                visited.add(state.point.position[:, None], state.point.gradient[:, None])
                if iteration == pending[0][-1]:
                    parameters = adapt_preconditioner(parameters, visited)
                    visited, pending, updates = RunningVariance(), pending[1:], 0
        return state, parameters
