"""The No-U-Turn sampler."""

from typing import Annotated

import pydantic
import torch

from ppl_mlp._internal.settings import Auto, Fraction, settings
from ppl_mlp.density import State, Target
from ppl_mlp.inference.mcmc.hamiltonian import Hamiltonian
from ppl_mlp.inference.mcmc.leapfrog import DIVERGENCE
from ppl_mlp.inference.mcmc.nuts_tree import NUTSInfo, nuts_transitions
from ppl_mlp.inference.mcmc.transitions import Block
from ppl_mlp.inference.traits import Traits


@settings
class NUTS(Hamiltonian):
    """HMC that doubles each trajectory until it turns back on itself.

    After Hoffman and Gelman 2014, with the multinomial choice of Betancourt 2017.

    Args:
        chains: Independent chains.
        warmup: Iterations that tune each chain's step size and diagonal mass, and are dropped.
        draws: Iterations kept from each chain.
        warm_start: Adam steps that move each chain towards a mode first. 0 starts at random.
        temperature: The likelihood is raised to ``1 / temperature``. Below 1 is a cold posterior.
        target_accept: Nearer 1 takes smaller steps, which cures divergences. ``"auto"`` is 0.95
            for an `MLP` with hidden layers, and otherwise 0.9.
        max_depth: A trajectory has fewer than ``2 ** max_depth`` steps.
    """

    target_accept: Fraction | Auto = "auto"
    max_depth: Annotated[int, pydantic.Field(ge=1, le=16)] = 10  # This is Pyro's default.

    def full_gradients(self, traits: Traits) -> int:
        # For the runtime estimate, assume full trees for a network, and otherwise depth 6.
        return 2 ** (self.max_depth if traits.depth else min(self.max_depth, 6))

    def _transitions(
        self, target: Target, state: State, block: Block, generator: torch.Generator
    ) -> tuple[State, NUTSInfo]:
        shape = (*block.step_sizes.planned.shape, self.max_depth, 3)
        uniforms = torch.rand(shape, generator=generator).double()
        return nuts_transitions(target, state, block, uniforms, DIVERGENCE)
