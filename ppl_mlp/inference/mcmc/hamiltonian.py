"""What HMC and NUTS share: the adaptation of step sizes and masses, and the sampling loop."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.settings import Auto, Fraction, known, settings
from ppl_mlp.density import State, Target
from ppl_mlp.inference import defaults
from ppl_mlp.inference.mcmc.adaptation import DualAveraging, RunningVariance, windows
from ppl_mlp.inference.mcmc.leapfrog import draw_momentum, energy, leapfrog
from ppl_mlp.inference.mcmc.sampler import Sampler
from ppl_mlp.inference.method import Remedies
from ppl_mlp.inference.results import Draws


@settings
class Hamiltonian(Sampler):
    target_accept: Fraction | Auto = 0.8  # This is Pyro's default.

    _defaults = defaults.hamiltonian

    @abstractmethod
    def _transition(
        self, target: Target, state: State, stride: Tensor, generator: torch.Generator
    ) -> tuple[State, Any]:
        """Return the next state, and a named tuple of its statistics under ArviZ's names."""

    @property
    def remedies(self) -> Remedies:
        return Remedies(f"target_accept={max(0.9, 1 - (1 - known(self.target_accept)) / 10):.4g}")

    def _stream(
        self, target: Target, generator: torch.Generator, progress: Progress
    ) -> Iterator[Draws]:
        state = self._start(target, generator, progress)
        state, step_size, scale = self._warm_up(target, state, generator, progress)
        stride = step_size[:, None].to(scale) * scale

        def advance() -> tuple[State, dict[str, Tensor]]:
            nonlocal state
            state, info = self._transition(target, state, stride, generator)
            return state, {**info._asdict(), "step_size": step_size}

        return self._collect(advance, progress)

    def _warm_up(
        self, target: Target, state: State, generator: torch.Generator, progress: Progress
    ) -> tuple[State, Tensor, Tensor]:
        scale = torch.ones_like(state.position)
        accept = known(self.target_accept)
        tuner = DualAveraging(_first_step_size(target, state, scale, generator), accept)
        pending, variance = windows(self.warmup), RunningVariance()
        for iteration in progress(range(self.warmup), "warming up"):
            stride = tuner.step_size[:, None].to(scale) * scale
            state, info = self._transition(target, state, stride, generator)
            tuner.update(info.acceptance_rate)
            if pending and iteration in pending[0]:
                variance.add(state.position[:, None], state.gradient[:, None])
                if iteration == pending[0][-1]:
                    scale, variance, pending = variance.scale(scale), RunningVariance(), pending[1:]
                    step_size = _first_step_size(target, state, scale, generator)
                    tuner = DualAveraging(step_size, accept)
        return state, tuner.settled, scale


def _first_step_size(
    target: Target, state: State, scale: Tensor, generator: torch.Generator
) -> Tensor:
    """Halve each chain's step size from 1 until two leapfrog steps keep the energy error small.

    The bound of 0.5, an acceptance of at least 61%, is a heuristic that dual averaging refines.
    """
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
