"""The No-U-Turn transition, for chains in lockstep."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_mlp.density import State, Target, inner_loop
from ppl_mlp.inference.mcmc.leapfrog import energy, leapfrog
from ppl_mlp.inference.mcmc.transitions import Block, in_turn


class NUTSInfo(NamedTuple):
    """The statistics of each chain's transitions, under ArviZ's names."""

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


class _Subtree(NamedTuple):
    """A stretch of trajectory, the log of its points' total weight, and the point drawn from it."""

    span: _Span
    log_weight: Tensor
    candidate: _Point


def _merged(a: _Subtree, b: _Subtree, chance: Tensor) -> tuple[_Subtree, Tensor]:
    """Join two halves, keep a candidate by their weights, and say whether they make a U-turn."""
    (span, turned), log_weight = _joined(a.span, b.span), a.log_weight.logaddexp(b.log_weight)
    candidate = b.candidate.where(chance < (b.log_weight - log_weight).exp(), a.candidate)
    return _Subtree(span, log_weight, candidate), turned


def nuts_tree(
    target: Target,
    state: State,
    momentum: Tensor,
    stride: Tensor,
    uniforms: Tensor,
    divergence: float,
) -> tuple[State, NUTSInfo]:
    """Make one transition. A chain whose tree is complete waits for the others.

    `uniforms` is ``(chains, max_depth, 3)``. Each depth has one for its doubling's direction, one
    for moving to the new subtree, and one for choosing between any two halves of that depth. All
    such pairs can share it, because the point that is finally chosen lies in only one of them.
    """
    directions, moves, choices = uniforms.unbind(2)
    left = right = chosen = _Point(state, momentum)
    initial, total = energy(state, momentum), momentum
    steps, depth, accepted, log_weight = torch.zeros(4, len(initial), dtype=torch.float64)
    growing = torch.ones_like(initial, dtype=torch.bool)
    diverged = ~growing
    for level in range(uniforms.shape[1]):
        forward = directions[:, level] < 0.5
        signed = torch.where(forward[:, None], stride, -stride)
        edge = right.where(forward, left)
        inner = edge.momentum
        finished: list[_Subtree] = []  # Subtrees that wait for their other half, largest first.
        depth = depth + growing
        for leaf in range(2**level):
            edge = _Point(*leapfrog(target, *edge, signed * growing[:, None], 1))
            gain = initial - energy(*edge)
            steps = steps + growing
            accepted = accepted + growing * gain.clamp(max=0).exp()
            diverged = diverged | (growing & (-gain > divergence))
            growing, new = growing & ~diverged, _Subtree(_Span(*[edge.momentum] * 3), gain, edge)
            for height in range((leaf ^ (leaf + 1)).bit_length() - 1):
                new, turned = _merged(finished.pop(), new, choices[:, height])
                growing = growing & ~turned
            finished.append(new)
            if growing.is_cpu and not growing.any():  # A GPU synchronises only once per doubling.
                break
        new = finished[0]
        move = growing & (moves[:, level] < (new.log_weight - log_weight).exp())
        chosen = new.candidate.where(move, chosen)
        outer = left.where(forward, right).momentum
        right, left = edge.where(growing & forward, right), edge.where(growing & ~forward, left)
        whole, turned = _joined(_Span(outer, inner, total), new.span)
        log_weight, total = log_weight.logaddexp(new.log_weight), whole.total
        growing = growing & ~turned
        if not growing.any():
            break
    info = NUTSInfo(
        accepted / steps, diverged, energy(*chosen), steps.long(), depth.long(), growing
    )
    return chosen.state, info


@inner_loop
def nuts_transitions(
    target: Target, state: State, block: Block, uniforms: Tensor, divergence: float
) -> tuple[State, NUTSInfo]:
    """Make a block of `nuts_tree`'s transitions, as `in_turn` does."""
    transition = partial(nuts_tree, target, divergence=divergence)
    return in_turn(transition, state, block, uniforms)
