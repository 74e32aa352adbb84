"""Microcanonical Langevin Monte Carlo."""

import math
from collections.abc import Iterator
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ppl_mlp.inference.adaptation import Spread, windows
from ppl_mlp.inference.isokinetic import isokinetic_steps
from ppl_mlp.inference.results import Draws
from ppl_mlp.inference.sampler import Sampler
from ppl_mlp.progress import Progress
from ppl_mlp.settings import Count, CountOrZero, Positive, settings
from ppl_mlp.target import NetworkProgram, State, Target

_LENGTHS_PER_RADIUS = 4.0
_HOT_START = 10.0
"""Warm-up begins with this many times the energy variance, to leave the starting point sooner."""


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
        steps: Steps in an iteration. Each costs one gradient. ``"auto"`` is 80 for an `MLP`,
            falling to 20 as rows times weights grow, and 20 for a function.
        energy_variance: The variance of a step's energy error, per dimension, that sets the
            step size. Lower means less bias and slower mixing.
    """

    chains: Count = 8
    warmup: CountOrZero = 150
    draws: Count = 250
    steps: Count | Literal["auto"] = "auto"
    energy_variance: Positive = 0.003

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
        chains = _Chains(target, self._start(target, generator, progress), generator)
        steps = self._full_gradients(target)
        self._warm_up(chains, steps, progress)
        tuned = chains.step_size

        def advance() -> tuple[State, dict[str, Tensor]]:
            errors = chains.advance(steps)
            undone = errors.isnan().sum(1)
            # A chain in a region too stiff for its step would turn back for ever.
            chains.step_size = tuned.minimum(chains.step_size * torch.where(undone > 0, 0.8, 1.02))
            return chains.state, {
                "diverging": undone > 0,
                "steps_undone": undone,
                "energy_variance": errors.square().nanmean(1) / target.dim,
                "step_size": chains.step_size,
            }

        return self._segments(advance, progress)

    def _full_gradients(self, target: Target) -> int:
        return _auto_steps(target) if self.steps == "auto" else self.steps

    def _warm_up(self, chains: "_Chains", steps: int, progress: Progress) -> None:
        pending, spread, updates = windows(self.warmup), Spread(), 0
        for iteration in progress(range(self.warmup), "warming up"):
            heat = _HOT_START ** max(0.0, 1 - iteration / (0.7 * self.warmup))
            updates += 1
            errors = chains.advance(steps)
            chains.steer(errors, heat * self.energy_variance, gain=max(0.2, updates**-0.5))
            if pending and iteration in pending[0]:
                spread.add(chains.state.position[:, None], chains.state.gradient[:, None])
                if iteration == pending[0][-1]:
                    chains.precondition(spread)
                    spread, pending, updates = Spread(), pending[1:], 0


def _auto_steps(target: Target) -> int:
    if not isinstance(target.program, NetworkProgram):
        return 20
    return round(min(80, max(20, 80 * math.sqrt(1e6 / (target.rows * target.dim)))))


class _Chains:
    """The chains' state and tuning. Lengths are in coordinates divided by `scale`."""

    def __init__(self, target: Target, state: State, generator: torch.Generator) -> None:
        self.target, self.state, self.generator = target, state, generator
        self.velocity = normalize(self._normal(*state.position.shape))
        self.scale = torch.ones_like(state.position)
        self.step_size = torch.full_like(state.log_density, 0.01)
        self.length = torch.full_like(state.log_density, math.sqrt(target.dim))

    def advance(self, steps: int) -> Tensor:
        """Returns each step's energy error."""
        chains, dim = self.velocity.shape
        memory = (self.length / self.step_size).clamp(min=1)
        # A few larger kicks decorrelate as well as one in every step, for fewer random numbers.
        count = math.ceil(steps / max(1, int(memory.median() / 8)))
        period = math.ceil(steps / count)
        size = (torch.expm1(2 * steps / count / memory) / dim).sqrt().to(self.scale)
        kicks = self._normal(chains, count, dim) * size[:, None, None]
        self.state, self.velocity, errors = isokinetic_steps(
            self.target,
            self.state,
            self.velocity,
            self.scale,
            self.step_size,
            kicks,
            steps,
            period,
            10 * math.sqrt(dim),
        )
        return errors

    def steer(self, errors: Tensor, goal: float, gain: float) -> None:
        """The energy error's variance grows with the sixth power of the step size."""
        variance = errors.square().nanmean(1).nan_to_num(math.inf) / self.target.dim
        change = (goal / variance).pow(1 / 6).clamp(0.3, 2) ** gain
        diverged = errors.isnan().any(1)
        self.step_size = self.step_size * torch.where(diverged, change.clamp(max=0.8), change)

    def precondition(self, spread: Spread) -> None:
        """Set the scales, and the decorrelation length from the radius of what was visited."""
        positions, gradients = spread.variances()
        scale = spread.scale(self.scale)
        old_force, new_force = ((gradients * s**2).sum(1).sqrt() for s in (self.scale, scale))
        radius = (positions / scale**2).sum(1).sqrt()
        moved = (radius > 0) & (new_force > 0)
        self.step_size = torch.where(moved, self.step_size * old_force / new_force, self.step_size)
        self.length = torch.where(moved, _LENGTHS_PER_RADIUS * radius, self.length)
        self.scale = scale

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=self.state.position.dtype)
