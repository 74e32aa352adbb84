"""Stochastic-gradient Hamiltonian Monte Carlo."""

from collections.abc import Iterator
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.settings import (
    Auto,
    Count,
    CountOrZero,
    Fraction,
    NonNegative,
    Positive,
    known,
    settings,
)
from ppl_mlp.density import State, Target
from ppl_mlp.inference import defaults
from ppl_mlp.inference.curvature.gauss_newton import least_precision
from ppl_mlp.inference.mcmc.sampler import Sampler
from ppl_mlp.inference.mcmc.sghmc_cycle import Damping, SGHMCState, cycle_sizes, sghmc_cycle
from ppl_mlp.inference.method import Remedies
from ppl_mlp.inference.optim.adam import adam
from ppl_mlp.inference.optim.batches import Batches, with_heavy_rows_split
from ppl_mlp.inference.optim.config import OptimizerConfig
from ppl_mlp.inference.results import Draws

_POWER_STEPS = 6
"""The power iterations that estimate lambda_max. A heuristic: each costs a gradient."""
_LARGEST_GROWTH = 3.0
"""The most that a step size grows in one warm-up cycle. A heuristic: faster risks divergence."""
_LOOKAHEAD_FRICTION, _LOOKAHEAD_PLATEAU = 0.01, 0.8
"""Lookahead damps a chain by itself. With it, steps are sized as if the friction were at least
0.01, and stay at full size for the first 80% of a cycle. Both were chosen on validation rows.
"""
_COEFFICIENT_FRICTION = 0.02
"""A coefficient swings by about so many radians in a step, so this damps it just enough."""
_FRICTION_PER_RADIAN, _RADIANS_PER_CYCLE = 0.25, 0.08
"""These too were chosen on validation rows."""


@settings
class SGHMC(Sampler):
    """Stochastic-gradient HMC (Chen, Fox and Guestrin 2014) in cycles (Zhang et al. 2020).

    In each cycle the step falls to zero along a cosine, and the cycle's end is a draw. Long
    steps explore, and short ones let friction remove the energy that minibatch noise adds. Warm-up
    divides each coordinate by its gradient's root mean square, which keeps that noise below 1.
    Later on, steps can only shrink: for a coordinate whose gradient grows, and after a cycle whose
    kinetic temperature blows up, which is undone and counted as a divergence. A row with a large
    weight, precision or number of trials is shared among the minibatches of an epoch.

    Args:
        chains, warm_start, temperature: As in `MCLMC`.
        warmup, draws: The cycles that are dropped, and those that are kept.
        steps: Minibatches in a cycle. ``"auto"`` is 100, or follows the size of a large table.
        most_steps: Where small steps would take too long to cross the prior, as under little
            noise, warm-up lengthens a cycle up to this. If `steps` is ``"auto"`` too, it is up to
            four times that.
        batch_size: Rows in a minibatch, also of the warm start. None takes all. ``"auto"`` is 256,
            or a 48th of the table if that is more.
        step_size: The longest step, relative to the lesser of half the limit of stability, and
            ``sqrt(friction)``. ``"auto"`` is 1, or 0.5 on a large table without hidden layers.
        friction: The share of the momentum that each step replaces by noise. ``"auto"`` is 0.05,
            and at most 0.005 on a large table.
        lookahead: Each gradient is taken so many steps ahead, as in Nesterov's method. That damps
            each direction by its curvature, as minibatch noise heats it, so the friction can be
            low, and flat directions are explored faster. ``"auto"`` is 2 wherever the friction is
            left to be low, and else 0.
        adapt_friction: Warm-up lowers the friction as the steps shrink, so that a chain still
            coasts across its prior, and raises that of an `MLP`'s coefficients. It also
            refits the noise between cycles. ``"auto"`` is True
            for hidden layers on a large table, unless `friction` is given.
        reuse_noise: As in `SVI`.
    """

    warmup: CountOrZero = 30
    draws: Count = 100
    steps: Count | Auto = "auto"
    most_steps: Count | Auto = "auto"
    batch_size: Count | Auto | None = "auto"
    step_size: Positive | Auto = "auto"
    friction: Fraction | Auto = "auto"
    lookahead: NonNegative | Auto = "auto"
    adapt_friction: bool | Auto = "auto"
    reuse_noise: bool | Auto = "auto"

    _defaults = defaults.sghmc
    _notes: ClassVar[tuple[str, ...]] = (
        "SGHMC has no Metropolis correction, so its draws carry some bias.",
    )

    def _stream(
        self, target: Target, generator: torch.Generator, progress: Progress
    ) -> Iterator[Draws]:
        whole, size = target, known(self.batch_size)
        rows, copies = with_heavy_rows_split(whole.data, size or whole.rows)
        target = whole.with_rows(rows) if copies else whole
        point = self._start(target, generator, progress, size)
        stream = Batches(target.rows, size, generator, dealt=copies)
        damping = Damping(known(self.friction), known(self.lookahead))
        cycle = partial(
            sghmc_cycle,
            target,
            damping=damping,
            stream=stream,
            generator=generator,
            reuse_noise=known(self.reuse_noise),
        )
        plateau = _LOOKAHEAD_PLATEAU if self.lookahead else 0.0
        sizes = cycle_sizes(known(self.steps), plateau)
        scale = torch.ones_like(point.position)
        state = SGHMCState(point, torch.randn(scale.shape, generator=generator).to(scale))
        prior = least_precision(target.program, point.position)
        stride, squares = self._stride(target, point.position, scale, stream, generator), None
        _, at_rest = cycle(state, 0 * stride, prior, sizes[:100])
        stride = stride.fmin(self._longest_steps(at_rest.squared_gradient))
        for number in progress(range(self.warmup), "warming up"):
            state, (latest, stable) = cycle(state, stride, prior, sizes)
            position = state.point.position
            if self.adapt_friction and number < 0.75 * self.warmup:  # The rest forget Adam's error.
                position = _with_noise_refitted(target, position, size, generator)
                state = state._replace(point=state.point._replace(position=position))
            squares = latest if squares is None else squares.lerp(latest, 0.3)
            prior = least_precision(target.program, position)
            scale = (squares + prior).rsqrt()
            longest = stride * torch.where(stable, _LARGEST_GROWTH, 0.5)[:, None].to(stride)
            stride = self._stride(target, position, scale, stream, generator).fmin(longest)
            # In a step, its prior swings the typical coordinate by this many radians.
            frequency = float((stride * prior.sqrt()).nan_to_num(0.0).median()) + 1e-12
            if self.adapt_friction:
                friction = self._frictions(target, frequency)
                cycle = partial(cycle, damping=damping._replace(friction=friction))
            steps = min(round(_RADIANS_PER_CYCLE / frequency), known(self.most_steps))
            sizes = cycle_sizes(max(steps, known(self.steps)), plateau)

        def advance(_: int) -> tuple[State, dict[str, Tensor]]:
            nonlocal state, stride
            state, (latest, stable) = cycle(state, stride, prior, sizes)
            # A unit that was inactive in warm-up has far too large a step once it activates.
            stride = stride.fmin(2 * self._longest_steps(latest)).where(stable[:, None], stride / 2)
            return state.point, {"diverging": ~stable}

        return self._collect(advance, progress)

    def _frictions(self, target: Target, frequency: float) -> Tensor:
        """Return each coordinate's friction.

        Where the noise is small, so are the steps, and a chain that often forgets its momentum
        never crosses the directions that the rows leave open. What a user reads as a coefficient
        is well determined instead, and under so little friction lookahead would cool it.
        """
        typical = min(known(self.friction), _FRICTION_PER_RADIAN * frequency)
        found = target.x.new_full((target.dim,), typical)
        if network := target.program.network:
            found[network.coefficients] = _COEFFICIENT_FRICTION
        return found

    @property
    def remedies(self) -> Remedies:
        return Remedies(f"step_size={known(self.step_size) / 4:g}")

    @property
    def _noise_budget(self) -> float:
        """The variance that minibatch noise may add to a momentum in one step."""
        return max(known(self.friction), _LOOKAHEAD_FRICTION if self.lookahead else 0.0)

    def _longest_steps(self, squared_gradient: Tensor) -> Tensor:
        """Return the largest step sizes at which the damping can offset this gradient noise."""
        return known(self.step_size) * (self._noise_budget / squared_gradient).sqrt()

    def _stride(
        self,
        target: Target,
        position: Tensor,
        scale: Tensor,
        stream: Batches,
        generator: torch.Generator,
    ) -> Tensor:
        """Return each coordinate's largest step size, as ``(chains, dim)``.

        Power iteration on finite differences of the gradient estimates lambda_max.
        """
        rows = next(stream)
        here = target.value_and_grad(position, rows=rows)[1]
        change = normalize(torch.randn(position.shape, generator=generator).to(position))
        reach = position.new_full((len(position), 1), 0.01)
        for _ in range(_POWER_STEPS):
            there = target.value_and_grad(position + reach * scale * change, rows=rows)[1]
            change = scale * (here - there) / reach
            largest = change.norm(dim=1, keepdim=True).nan_to_num(1e12, 1e12).clamp(min=1e-12)
            change = (change / largest).nan_to_num(0.0, 0.0, 0.0)
            reach = largest.rsqrt().clamp(max=1)
        limit = reach / (1 + 2 * known(self.lookahead)) ** 0.5
        return known(self.step_size) * limit.clamp(max=self._noise_budget**0.5) * scale


def _with_noise_refitted(
    target: Target, position: Tensor, size: int | None, generator: torch.Generator
) -> Tensor:
    """Take a few steps of Adam in the likelihood's parameters alone.

    A wrong noise has a steep gradient, and so gets steps that are far too short to correct it.
    """
    network, quiet = target.program.network, Progress(enabled=False)
    if not network or not len(moving := network.likelihood_coordinates):
        return position
    return adam(
        OptimizerConfig(target, moving, 16, generator, quiet, 0.05, size), position
    ).positions
