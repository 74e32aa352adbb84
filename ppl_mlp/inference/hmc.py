"""Hamiltonian Monte Carlo with a fixed number of steps."""

from typing import NamedTuple

import torch
from torch import Tensor

from ppl_mlp._internal.settings import Count, settings
from ppl_mlp.density import State, Target
from ppl_mlp.inference.mcmc.hamiltonian import Hamiltonian
from ppl_mlp.inference.mcmc.leapfrog import DIVERGENCE, draw_momentum, energy, leapfrog
from ppl_mlp.inference.traits import Traits

_JITTER = 0.3
"""The step size's relative jitter. A heuristic: more avoids periodicity, but lowers acceptance."""


class HMCInfo(NamedTuple):
    """The statistics of one transition, under ArviZ's names. Each field is ``(chains,)``."""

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

    def _transition(
        self, target: Target, state: State, stride: Tensor, generator: torch.Generator
    ) -> tuple[State, HMCInfo]:
        momentum = draw_momentum(state, generator)
        jitter, chance = torch.rand(2, len(stride), generator=generator, dtype=stride.dtype)
        stride = stride * (1 + _JITTER * (2 * jitter[:, None] - 1))
        proposal, final_momentum = leapfrog(target, state, momentum, stride, self.steps)
        before, after = energy(state, momentum), energy(proposal, final_momentum)
        acceptance = (before - after).exp().clamp(max=1.0)
        accepted = chance < acceptance
        info = HMCInfo(
            acceptance, after - before > DIVERGENCE, torch.where(accepted, after, before)
        )
        return proposal.where(accepted, state), info
