"""The leapfrog integrator of Hamiltonian dynamics.

Momenta are standard normal. The diagonal mass enters through the `stride`, a ``(chains, dim)``
tensor that is the step size times each coordinate's scale.
"""

import torch
from torch import Tensor

from ppl_mlp.density import State, Target, inner_loop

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
    """Return the Hamiltonian, ``(chains,)``, with infinity in place of any non-finite value."""
    total = 0.5 * momentum.double().square().sum(-1) - state.log_density
    return total.nan_to_num(torch.inf, torch.inf, torch.inf)


def draw_momentum(state: State, generator: torch.Generator) -> Tensor:
    return torch.randn(state.position.shape, generator=generator, dtype=state.position.dtype)
