"""What HMC and NUTS share: the adaptation of step sizes and masses, and the sampling loop."""

from abc import abstractmethod
from collections.abc import Iterator
from itertools import pairwise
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
from ppl_mlp.inference.mcmc.transitions import Block, StepSizes
from ppl_mlp.inference.method import Remedies
from ppl_mlp.inference.results import Draws

_BLOCK_WORK, _LONGEST_BLOCK = 2_000_000, 250
"""Two caps on a block: its transitions times rows times parameters, and its transitions alone.

Compiled trajectories of 1,000 steps then return to the progress bar within about half a second.
"""


@settings
class Hamiltonian(Sampler):
    target_accept: Fraction | Auto = 0.8  # This is Pyro's default.

    _defaults = defaults.hamiltonian

    @abstractmethod
    def _transitions(
        self, target: Target, state: State, block: Block, generator: torch.Generator
    ) -> tuple[State, Any]:
        """Return a block's states, and a named tuple of their statistics under ArviZ's names."""

    @property
    def remedies(self) -> Remedies:
        return Remedies(f"target_accept={max(0.9, 1 - (1 - known(self.target_accept)) / 10):.4g}")

    def _stream(
        self, target: Target, generator: torch.Generator, progress: Progress
    ) -> Iterator[Draws]:
        state = self._start(target, generator, progress)
        state, step_size, scale = self._warm_up(target, state, generator, progress)

        def advance(length: int) -> tuple[State, dict[str, Tensor]]:
            nonlocal state
            step_sizes = StepSizes.fixed(step_size, length)
            state, visited, info = self._advance(target, state, scale, step_sizes, generator)
            return visited, info._asdict() | {"step_size": step_sizes.planned}

        return self._collect(advance, progress, list(map(len, _blocks(target, 0, self.draws))))

    def _advance(
        self,
        target: Target,
        state: State,
        scale: Tensor,
        step_sizes: StepSizes,
        generator: torch.Generator,
    ) -> tuple[State, State, Any]:
        """Run one block. Return its last state, all its states, and their statistics."""
        shape = (*step_sizes.planned.shape, target.dim)
        momenta = torch.randn(shape, generator=generator, dtype=scale.dtype)
        block = Block(scale, step_sizes, momenta)
        visited, info = self._transitions(target, state, block, generator)
        return State._make(field[:, -1] for field in visited), visited, info

    def _warm_up(
        self, target: Target, state: State, generator: torch.Generator, progress: Progress
    ) -> tuple[State, Tensor, Tensor]:
        scale = torch.ones_like(state.position)
        accept = known(self.target_accept)
        tuner = DualAveraging(_first_step_size(target, state, scale, generator), accept)
        pending, variance = windows(self.warmup), RunningVariance()
        edges = sorted({0, self.warmup, *(end for w in pending for end in (w.start, w.stop))})
        for block in progress(_blocks(target, *edges), "warming up"):
            step_sizes = tuner.plan(len(block))
            state, visited, info = self._advance(target, state, scale, step_sizes, generator)
            tuner.update(info.acceptance_rate)
            if pending and block.start in pending[0]:
                variance.add(visited.position, visited.gradient)
                if block.stop == pending[0].stop:
                    scale, variance, pending = variance.scale(scale), RunningVariance(), pending[1:]
                    step_size = _first_step_size(target, state, scale, generator)
                    tuner = DualAveraging(step_size, accept)
        return state, tuner.settled, scale


def _blocks(target: Target, *edges: int) -> list[range]:
    """Cut the iterations into blocks that cross none of the `edges`. Each is one inner loop."""
    size = min(max(1, _BLOCK_WORK // (target.size * target.dim)), _LONGEST_BLOCK)
    stretches = [range(start, stop) for start, stop in pairwise(edges)]
    return [each[i : i + size] for each in stretches for i in range(0, len(each), size)]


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
