"""The No-U-Turn sampler, for chains in lockstep."""

from typing import Annotated, NamedTuple

import pydantic
import torch
from torch import Tensor

from ppl_mlp.inference.hamiltonian import DIVERGENCE, Hamiltonian, draw_momentum, energy, leapfrog
from ppl_mlp.settings import Fraction, settings
from ppl_mlp.target import NetworkProgram, State, Target, inner_loop


@settings
class NUTS(Hamiltonian):
    """HMC that doubles each trajectory until it turns back on itself.

    After Hoffman and Gelman 2014, with the multinomial choice of Betancourt 2017.

    Args:
        chains: Independent chains.
        warmup: Iterations that tune each chain's step size and diagonal mass, and are dropped.
        draws: Iterations kept from each chain.
        warm_start: Adam steps that move each chain towards a mode first. 0 starts at random.
        target_accept: Nearer 1 takes smaller steps, which cures divergences.
        max_depth: A trajectory has fewer than ``2 ** max_depth`` steps.
    """

    target_accept: Fraction = 0.9
    max_depth: Annotated[int, pydantic.Field(ge=1, le=16)] = 10

    def _full_gradients(self, target: Target) -> int:
        deep = isinstance(target.program, NetworkProgram) and target.program.layers.hidden
        return 2 ** (self.max_depth if deep else min(self.max_depth, 6))

    def _transition(
        self, target: Target, state: State, stride: Tensor, generator: torch.Generator
    ) -> tuple[State, dict[str, Tensor]]:
        momentum = draw_momentum(state, generator)
        doublings = torch.rand(len(stride), self.max_depth, 2, generator=generator).double()
        leaves = torch.rand(len(stride), 2**self.max_depth, generator=generator).double()
        state, tally = nuts_tree(target, state, momentum, stride, doublings, leaves, DIVERGENCE)
        steps, depth, accepted, diverged, open_ended, chosen_energy = tally.unbind(1)
        return state, {
            "acceptance_rate": accepted / steps,
            "diverging": diverged > 0,
            "energy": chosen_energy,
            "n_steps": steps.long(),
            "tree_depth": depth.long(),
            "reached_max_treedepth": open_ended > 0,
        }


class _Point(NamedTuple):
    state: State
    momentum: Tensor

    def where(self, keep: Tensor, other: "_Point") -> "_Point":
        momentum = torch.where(keep[:, None], self.momentum, other.momentum)
        return _Point(self.state.where(keep, other.state), momentum)


def _turned(first: Tensor, last: Tensor, total: Tensor) -> Tensor:
    """Whether a stretch with these end momenta and this sum of momenta has begun to return."""
    span = total - 0.5 * (first + last)
    return ((span * first).sum(-1) <= 0) | ((span * last).sum(-1) <= 0)


@inner_loop
def nuts_tree(
    target: Target,
    state: State,
    momentum: Tensor,
    stride: Tensor,
    doublings: Tensor,
    leaves: Tensor,
    divergence: float,
) -> tuple[State, Tensor]:
    """One transition. A chain whose tree is complete waits for the others.

    `doublings` holds two uniforms for each depth, for its direction and for moving to its
    subtree; `leaves` holds one for each step. Returns the chosen state and a ``(chains, 6)``
    tally: steps, depth, summed acceptance, divergence, running out of depth, and energy.
    """
    left = right = chosen = _Point(state, momentum)
    initial, total = energy(state, momentum), momentum
    steps, depth, accepted, log_weight = torch.zeros(4, len(initial), dtype=torch.float64)
    growing = torch.ones_like(initial, dtype=torch.bool)
    diverged = ~growing
    for level in range(doublings.shape[1]):
        forward = doublings[:, level, 0] < 0.5
        signed = torch.where(forward[:, None], stride, -stride)
        edge = candidate = right.where(forward, left)
        sub_weight, sub_total = torch.full_like(initial, -torch.inf), torch.zeros_like(total)
        # For each size of subtree still open: its first momentum, and the sum before it.
        opened: dict[int, tuple[Tensor, Tensor]] = {}
        depth = depth + growing
        for leaf in range(2**level):
            edge = _Point(*leapfrog(target, *edge, signed * growing[:, None], 1))
            gain = initial - energy(*edge)
            steps = steps + growing
            accepted = accepted + growing * gain.clamp(max=0).exp()
            diverged = diverged | (growing & (-gain > divergence))
            sub_weight = torch.logaddexp(sub_weight, gain)
            take = leaves[:, 2**level + leaf] < (gain - sub_weight).exp()
            candidate = edge.where(take, candidate)
            sizes = [2**k for k in range(1, level + 1)]
            opened |= {size: (edge.momentum, sub_total) for size in sizes if leaf % size == 0}
            sub_total = sub_total + edge.momentum
            growing = growing & ~diverged
            for first, before in (opened[size] for size in sizes if (leaf + 1) % size == 0):
                growing = growing & ~_turned(first, edge.momentum, sub_total - before)
            if growing.is_cpu and not growing.any():  # A device is asked once for each doubling.
                break
        move = growing & (doublings[:, level, 1] < (sub_weight - log_weight).exp())
        chosen = candidate.where(move, chosen)
        right, left = edge.where(growing & forward, right), edge.where(growing & ~forward, left)
        log_weight, total = torch.logaddexp(log_weight, sub_weight), total + sub_total
        growing = growing & ~_turned(left.momentum, right.momentum, total)
        if not growing.any():
            break
    tally = [steps, depth, accepted, diverged, growing, energy(*chosen)]
    return chosen.state, torch.stack([column.double() for column in tally], dim=1)
