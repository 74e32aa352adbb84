"""The No-U-Turn transition, for chains in lockstep."""

from typing import NamedTuple

import torch
from torch import Tensor

from ppl_mlp.density import State, Target, inner_loop
from ppl_mlp.inference.mcmc.leapfrog import energy, leapfrog


class NUTSInfo(NamedTuple):
    """The statistics of one transition, under ArviZ's names. Each field is ``(chains,)``."""

    acceptance_rate: Tensor
    diverging: Tensor
    energy: Tensor
    n_steps: Tensor
    tree_depth: Tensor
    reached_max_treedepth: Tensor


class _Point(NamedTuple):
    state: State
    momentum: Tensor

    def where(self, keep: Tensor, other: "_Point") -> "_Point":
        momentum = torch.where(keep[:, None], self.momentum, other.momentum)
        return _Point(self.state.where(keep, other.state), momentum)


class _Span(NamedTuple):
    """The momenta at the ends of a stretch of trajectory, and the sum of all of them."""

    first: Tensor
    last: Tensor
    total: Tensor

    @property
    def turned(self) -> Tensor:
        return ((self.total * self.first).sum(-1) <= 0) | ((self.total * self.last).sum(-1) <= 0)


def _joined(a: _Span, b: _Span) -> tuple[_Span, Tensor]:
    """Join two subtrees, and say whether they make a U-turn.

    As in Stan, each is also tested together with the nearest point of the other. Without that, a
    trajectory whose length is nearly a whole period looks as if it had not turned.
    """
    whole = _Span(a.first, b.last, a.total + b.total)
    between = _Span(a.first, b.first, a.total + b.first), _Span(a.last, b.last, a.last + b.total)
    return whole, whole.turned | between[0].turned | between[1].turned


@inner_loop
def nuts_tree(
    target: Target,
    state: State,
    momentum: Tensor,
    stride: Tensor,
    doublings: Tensor,
    leaves: Tensor,
    divergence: float,
) -> tuple[State, NUTSInfo]:
    """Make one transition. A chain whose tree is complete waits for the others.

    `doublings` holds two uniforms for each depth, for its direction and for moving to its
    subtree; `leaves` holds one for each step.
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
        sub_weight, inner = torch.full_like(initial, -torch.inf), edge.momentum
        finished: list[_Span] = []  # Subtrees that wait for their other half, largest first.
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
            growing, span = growing & ~diverged, _Span(*[edge.momentum] * 3)
            for _ in range((leaf ^ (leaf + 1)).bit_length() - 1):
                span, turned = _joined(finished.pop(), span)
                growing = growing & ~turned
            finished.append(span)
            if growing.is_cpu and not growing.any():  # A GPU synchronises only once per doubling.
                break
        move = growing & (doublings[:, level, 1] < (sub_weight - log_weight).exp())
        chosen = candidate.where(move, chosen)
        outer = left.where(forward, right).momentum
        right, left = edge.where(growing & forward, right), edge.where(growing & ~forward, left)
        whole, turned = _joined(_Span(outer, inner, total), finished[0])
        log_weight, total = torch.logaddexp(log_weight, sub_weight), whole.total
        growing = growing & ~turned
        if not growing.any():
            break
    info = NUTSInfo(
        accepted / steps, diverged, energy(*chosen), steps.long(), depth.long(), growing
    )
    return chosen.state, info
