"""Microcanonical Langevin Monte Carlo."""

import math
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.settings import Auto, Count, CountOrZero, Positive, settings
from ppl_mlp.density import State, Target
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
from ppl_mlp.inference.results import Draws

_HOT_START = 10.0
"""Warm-up begins with this many times the energy variance, to leave the starting point sooner."""
_FEWEST_STEPS, _MOST_STEPS, _GROWTH = 8, 120, 3
_SETTLED = 0.005
"""In nats a row. On validation rows, runs with less `drift` gained about 1% from going on."""
_ENERGY_VARIANCE = 1e-4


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
        steps: Steps in an iteration. Each costs one gradient. ``"auto"`` is 20 for a function.
            A network starts with 8 to 27, and goes on with three times as many, up to twice, while
            the two halves of its draws predict differently. Only the last run's draws are kept.
        energy_variance: The variance of a step's energy error, per dimension, that sets the
            step size, in a typical iteration. Lower means less bias and slower mixing. A network is
            far stiffer where its noise is small or its scales are large, and a step tuned
            elsewhere expels the chain from there. Against NUTS on tables of 100 rows, 3e-3
            overstated the noise by 40-80%, 3e-4 by 20% and 3e-5 by 5%. ``"auto"`` is 1e-4, and up
            to 160 times less for a network with more weights than rows, whose error falls on the
            few directions that the rows constrain.
    """

    chains: Count = 8
    warmup: CountOrZero = 150
    draws: Count = 250
    steps: Count | Auto = "auto"
    energy_variance: Positive | Auto = "auto"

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
        point, lengths = self._start(target, generator, progress), self._lengths(target)
        direction = torch.randn(point.position.shape, generator=generator, dtype=target.x.dtype)
        state, steps = MCLMCState(point, normalize(direction)), lengths[0]
        parameters = tuned = initial_parameters(point)

        def advance() -> tuple[State, dict[str, Tensor]]:
            nonlocal state, parameters
            state, info = mclmc_step(target, state, parameters, steps, generator)
            parameters = back_off(parameters, info, tuned)
            more = {"diverging": info.steps_undone > 0, "step_size": parameters.step_size}
            more["n_steps"] = torch.full_like(info.steps_undone, steps)
            return state.point, info._asdict() | more

        segments = self._segments(advance, progress)
        for steps in lengths:
            state, tuned = self._warm_up(
                target, state, tuned, steps, generator, progress, first=steps == lengths[0]
            )
            parameters = tuned
            found = next(segments)
            if steps == lengths[-1] or drift(target, found.positions) < _SETTLED:
                break
        yield found
        yield from segments

    @property
    def _smaller_steps(self) -> str:
        given = _ENERGY_VARIANCE / 30 if self.energy_variance == "auto" else self.energy_variance
        return f"energy_variance={given / 30:.1g}"

    def _energy_variance(self, target: Target) -> float:
        if self.energy_variance != "auto":
            return self.energy_variance
        share = min(1.0, target.rows / target.dim) if target.program.depth else 1.0
        return _ENERGY_VARIANCE * max(share, 1 / 30) ** 1.5

    def _full_gradients(self, target: Target) -> int:
        return self._lengths(target)[-1]

    def _lengths(self, target: Target) -> list[int]:
        """Return the steps in an iteration of each run that may be needed, shortest first."""
        if self.steps != "auto" or not target.program.holds_scales:
            return [20 if self.steps == "auto" else self.steps]
        most = min(_MOST_STEPS, max(24, 80 * math.sqrt(1e6 / (target.rows * target.dim))))
        lengths = (round(most / _GROWTH**k) for k in (2, 1, 0))
        return [steps for steps in lengths if steps >= _FEWEST_STEPS]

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
            goal, gain = heat * self._energy_variance(target), max(0.2, updates**-0.5)
            parameters = adapt_step_size(parameters, info, goal, gain)
            if pending and iteration in pending[0]:
                visited.add(state.point.position[:, None], state.point.gradient[:, None])
                if iteration == pending[0][-1]:
                    parameters = adapt_preconditioner(parameters, visited)
                    visited, pending, updates = RunningVariance(), pending[1:], 0
        return state, parameters
