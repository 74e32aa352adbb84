"""Stochastic-gradient Hamiltonian Monte Carlo."""

from collections.abc import Iterator
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.settings import Auto, Count, CountOrZero, Fraction, Positive, known, settings
from ppl_mlp.density import State, Target
from ppl_mlp.inference import defaults
from ppl_mlp.inference.curvature.gauss_newton import least_precision
from ppl_mlp.inference.mcmc.sampler import Sampler
from ppl_mlp.inference.mcmc.sghmc_cycle import sghmc_cycle
from ppl_mlp.inference.method import Remedies
from ppl_mlp.inference.optim.batches import Batches
from ppl_mlp.inference.results import Draws

_POWER_STEPS = 6
"""The power iterations that estimate lambda_max. A heuristic: each costs a gradient."""
_LARGEST_GROWTH = 3.0
"""The most that a step size grows in one warm-up cycle. A heuristic: faster risks divergence."""


@settings
class SGHMC(Sampler):
    """Stochastic-gradient HMC (Chen, Fox and Guestrin 2014) in cycles (Zhang et al. 2020).

    In each cycle the step falls to zero along a cosine, and the cycle's end is a draw. Long
    steps explore, and short ones let friction remove the energy that minibatch noise adds. Warm-up
    divides each coordinate by its gradient's root mean square, which keeps that noise below 1.
    Later on, steps can only shrink: for a coordinate whose gradient grows, and after a cycle whose
    kinetic temperature blows up, which is undone and counted as a divergence.

    Args:
        chains, warm_start, temperature: As in `MCLMC`.
        warmup, draws: The cycles that are dropped, and those that are kept.
        steps: Minibatches in a cycle.
        batch_size: Rows in a minibatch. None takes all.
        step_size: The longest step, relative to the lesser of ``1 / sqrt(lambda_max)``, which is
            half the limit of stability, and ``sqrt(friction)``.
        friction: The share of the momentum that each step replaces by noise.
        reuse_noise: As in `SVI`.
    """

    warmup: CountOrZero = 30
    draws: Count = 100
    steps: Count = 100
    batch_size: Count | None = 256
    step_size: Positive = 1.0
    friction: Fraction = 0.05
    reuse_noise: bool | Auto = "auto"

    _defaults = defaults.sghmc
    _notes: ClassVar[tuple[str, ...]] = (
        "SGHMC has no Metropolis correction, so its draws carry some bias.",
    )

    def _stream(
        self, target: Target, generator: torch.Generator, progress: Progress
    ) -> Iterator[Draws]:
        state = self._start(target, generator, progress)
        stream = Batches(target.rows, self.batch_size, generator)
        cycle = partial(
            sghmc_cycle,
            target,
            steps=self.steps,
            friction=self.friction,
            stream=stream,
            generator=generator,
            reuse_noise=known(self.reuse_noise),
        )
        scale = torch.ones_like(state.position)
        stride, squares = self._stride(target, state.position, scale, stream, generator), None
        _, at_rest = cycle(state, 0 * stride)
        stride = stride.fmin(self._bearable(at_rest.squared_gradient))
        for _ in progress(range(self.warmup), "warming up"):
            state, (seen, sound) = cycle(state, stride)
            squares = seen if squares is None else squares.lerp(seen, 0.3)
            scale = (squares + least_precision(target.program, state.position)).rsqrt()
            longest = stride * torch.where(sound, _LARGEST_GROWTH, 0.5)[:, None].to(stride)
            stride = self._stride(target, state.position, scale, stream, generator).fmin(longest)

        def advance() -> tuple[State, dict[str, Tensor]]:
            nonlocal state, stride
            state, (seen, sound) = cycle(state, stride)
            # A unit that was inactive in warm-up has far too large a step once it activates.
            stride = stride.fmin(2 * self._bearable(seen)).where(sound[:, None], stride / 2)
            return state, {"diverging": ~sound}

        return self._collect(advance, progress)

    @property
    def remedies(self) -> Remedies:
        return Remedies(f"step_size={self.step_size / 4:g}")

    def _bearable(self, squared_gradient: Tensor) -> Tensor:
        """Return the largest step sizes at which friction can offset this gradient noise."""
        return self.step_size * (self.friction / squared_gradient).sqrt()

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
        return self.step_size * reach.clamp(max=self.friction**0.5) * scale
