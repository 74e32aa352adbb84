"""Hamiltonian Monte Carlo with a fixed number of steps."""

from typing import NamedTuple

import torch
from torch import Tensor

from ppl_mlp._internal.settings import Count, settings
from ppl_mlp.density import State, Target, inner_loop
from ppl_mlp.inference.mcmc.hamiltonian import Hamiltonian
from ppl_mlp.inference.mcmc.leapfrog import DIVERGENCE, energy, leapfrog
from ppl_mlp.inference.mcmc.transitions import Block, in_turn
from ppl_mlp.inference.traits import Traits

_JITTER = 0.3
"""The step size's relative jitter. A heuristic: more avoids periodicity, but lowers acceptance."""


class HMCInfo(NamedTuple):
    """The statistics of each chain's transitions, under ArviZ's names."""

    acceptance_rate: Tensor
    diverging: Tensor
    energy: Tensor


@settings
class HMC(Hamiltonian):
    """Leapfrog trajectories with a Metropolis correction (Neal 2011).

    Each trajectory's step size is jittered by up to 30%, so that it cannot lock onto a period
    of the posterior.

    Args:
        chains, warmup, draws, warm_start, temperature, target_accept: As in `NUTS`.
        steps: Leapfrog steps in a trajectory. A network needs hundreds; a linear model, ten.
    """

    steps: Count = 256

    def full_gradients(self, traits: Traits) -> int:
        return self.steps

    def _transitions(
        self, target: Target, state: State, block: Block, generator: torch.Generator
    ) -> tuple[State, HMCInfo]:
        planned = block.step_sizes.planned
        jitter, chances = torch.rand(2, *planned.shape, generator=generator).double()
        jittered = block.step_sizes._replace(planned=planned * (1 + _JITTER * (2 * jitter - 1)))
        block = block._replace(step_sizes=jittered)
        return hmc_transitions(target, state, block, chances, self.steps, DIVERGENCE)


@inner_loop
def hmc_transitions(
    target: Target, state: State, block: Block, uniforms: Tensor, steps: int, divergence: float
) -> tuple[State, HMCInfo]:
    """Make a block of transitions, as `in_turn` does. Each has one uniform, for its acceptance."""

    def transition(
        state: State, momentum: Tensor, stride: Tensor, chance: Tensor
    ) -> tuple[State, HMCInfo]:
        proposal, final_momentum = leapfrog(target, state, momentum, stride, steps)
        before, after = energy(state, momentum), energy(proposal, final_momentum)
        acceptance = (before - after).exp().clamp(max=1.0)
        accepted = chance < acceptance
        info = HMCInfo(acceptance, after - before > divergence, after.where(accepted, before))
        return proposal.where(accepted, state), info

    return in_turn(transition, state, block, uniforms)
