"""What HMC and NUTS share: the leapfrog integrator, warm-up, and the sampling loop.

Momenta are standard normal. The diagonal mass enters through the `stride`, a ``(chains, dim)``
tensor that is the step size times each coordinate's scale.
"""

from abc import abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from ppl_mlp.inference.adaptation import DualAveraging, Spread, windows
from ppl_mlp.inference.results import Draws
from ppl_mlp.inference.sampler import Sampler
from ppl_mlp.progress import Progress
from ppl_mlp.settings import Fraction, settings
from ppl_mlp.target import State, Target, inner_loop

DIVERGENCE = 1000.0
"""An energy error beyond this is a divergence, as in Stan."""


@inner_loop
def leapfrog(
    target: Target, state: State, momentum: Tensor, stride: Tensor, steps: int
) -> tuple[State, Tensor]:
    for _ in range(steps):
        momentum = momentum.addcmul(stride, state.gradient, value=0.5)
        state = target.state(state.position.addcmul(stride, momentum))
        momentum = momentum.addcmul(stride, state.gradient, value=0.5)
    return state, momentum


def energy(state: State, momentum: Tensor) -> Tensor:
    """The Hamiltonian, with infinity in place of NaN."""
    total = 0.5 * momentum.double().square().sum(-1) - state.log_density
    return total.nan_to_num(torch.inf, torch.inf, torch.inf)


def draw_momentum(state: State, generator: torch.Generator) -> Tensor:
    return torch.randn(state.position.shape, generator=generator, dtype=state.position.dtype)


@settings
class Hamiltonian(Sampler):
    target_accept: Fraction = 0.8

    @abstractmethod
    def _transition(
        self, target: Target, state: State, stride: Tensor, generator: torch.Generator
    ) -> tuple[State, dict[str, Tensor]]:
        """The next state, and its statistics under ArviZ's names."""

    def _stream(
        self, target: Target, generator: torch.Generator, progress: Progress
    ) -> Iterator[Draws]:
        state = self._start(target, generator, progress)
        state, step_size, scale = self._warm_up(target, state, generator, progress)
        stride = step_size[:, None].to(scale) * scale

        def advance() -> tuple[State, dict[str, Tensor]]:
            nonlocal state
            state, stats = self._transition(target, state, stride, generator)
            return state, {**stats, "step_size": step_size}

        return self._segments(advance, progress)

    def _warm_up(
        self, target: Target, state: State, generator: torch.Generator, progress: Progress
    ) -> tuple[State, Tensor, Tensor]:
        scale = torch.ones_like(state.position)
        tuner = DualAveraging(_first_step_size(target, state, scale, generator), self.target_accept)
        pending, spread = windows(self.warmup), Spread()
        for iteration in progress(range(self.warmup), "warming up"):
            stride = tuner.step_size[:, None].to(scale) * scale
            state, stats = self._transition(target, state, stride, generator)
            tuner.update(stats["acceptance_rate"])
            if pending and iteration in pending[0]:
                spread.add(state.position[:, None], state.gradient[:, None])
                if iteration == pending[0][-1]:
                    scale, spread, pending = spread.scale(scale), Spread(), pending[1:]
                    step_size = _first_step_size(target, state, scale, generator)
                    tuner = DualAveraging(step_size, self.target_accept)
        return state, tuner.settled, scale


def _first_step_size(
    target: Target, state: State, scale: Tensor, generator: torch.Generator
) -> Tensor:
    """Halve from 1 until two steps keep the energy error small."""
    step_size = torch.ones_like(state.log_density)
    momentum = draw_momentum(state, generator)
    before = energy(state, momentum)
    for _ in range(40):
        after = energy(*leapfrog(target, state, momentum, step_size[:, None].to(scale) * scale, 2))
        too_long = (after - before).abs() > 0.5
        if not too_long.any():
            break
        step_size = torch.where(too_long, step_size / 2, step_size)
    return step_size
