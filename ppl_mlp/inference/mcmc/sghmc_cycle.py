"""One cycle of stochastic-gradient Hamiltonian dynamics."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_mlp.density import State, Target, inner_loop
from ppl_mlp.inference.noise import normals
from ppl_mlp.inference.optim.batches import Batches


class SGHMCState(NamedTuple):
    point: State
    """Its log density and gradient are those of the last minibatch."""
    momentum: Tensor


class Damping(NamedTuple):
    """What removes the heat that minibatch noise adds."""

    friction: float | Tensor
    """One number, or one for each coordinate."""
    lookahead: float = 0.0
    """The gradient is taken so many steps ahead, which damps each direction by its curvature."""

    def kept(self, like: Tensor) -> Tensor:
        """Return the share of each coordinate's momentum that a step keeps, as ``(dim,)``."""
        return 1 - self.friction * like.new_ones(like.shape[-1])


class SGHMCInfo(NamedTuple):
    """The statistics of one cycle."""

    squared_gradient: Tensor
    """The squared gradient averaged over the cycle's steps, as ``(chains, dim)``."""
    stable: Tensor
    """This is False for each chain that diverged, and whose cycle was undone."""


def cycle_sizes(steps: int, held: float = 0.0) -> Tensor:
    """Return sizes that are 1 for a share `held` of the steps, then fall to 0 along a cosine."""
    passed = torch.arange(steps, device="cpu").double() / steps
    return torch.cos(0.5 * math.pi * ((passed - held) / (1 - held)).clamp(min=0)) ** 2


def sghmc_cycle(
    target: Target,
    state: SGHMCState,
    stride: Tensor,
    prior_precision: Tensor,
    sizes: Tensor,
    *,
    damping: Damping,
    stream: Batches,
    generator: torch.Generator,
    reuse_noise: bool,
) -> tuple[SGHMCState, SGHMCInfo]:
    """Take BAOAB steps of `stride` times each of `sizes`, and undo them where a chain blows up."""
    before, zeros = state.point, torch.zeros_like(stride)
    noises = normals(target, len(sizes), len(stride), generator, reuse=reuse_noise)
    packed = torch.stack([before.position, state.momentum, zeros, zeros], dim=1)
    # Looking ahead also damps by the prior's curvature, which no minibatch noise offsets.
    extra_variance = 2 * damping.lookahead * prior_precision * stride.square()
    packed, value, hottest = langevin_steps(
        target, packed, stride, extra_variance, noises, sizes, damping, stream
    )
    position, momentum, gradient, squares = packed.unbind(1)
    # The right temperature is 1. A chain that blew up midway has cooled by the cycle's end.
    # The bound is a heuristic, looser in few dimensions, where a reading's variance is 2 / dim.
    stable = (hottest < 5 + 100 / target.dim) & value.isfinite() & squares.sum(1).isfinite()
    fresh = torch.randn(stride.shape, generator=generator).to(stride)
    after = SGHMCState(
        State(position, value, gradient).where(stable, before),
        momentum.where(stable[:, None], fresh),
    )
    squares = (squares / len(sizes)).where(stable[:, None], before.gradient.square())
    return after, SGHMCInfo(squares, stable)


@inner_loop
def langevin_steps(
    target: Target,
    packed: Tensor,
    stride: Tensor,
    extra_variance: Tensor,
    noises: Iterable[Tensor],
    sizes: Tensor,
    damping: Damping,
    stream: Batches,
) -> tuple[Tensor, Tensor, Tensor]:
    """Take a BAOAB step for each of `sizes`, which multiply `stride`.

    `packed` is ``(chains, 4, dim)``: the position, the momentum, the last gradient, and the sum of
    the squared gradients. A step of size 1 injects `extra_variance`, beyond the friction's.
    Returns the new `packed`, the last log density and the highest kinetic temperature.
    """
    packed, kept, speeds = packed.clone(), damping.kept(stride), []
    position, momentum, last, squares = packed.unbind(1)
    for step, (size, noise) in enumerate(zip(sizes.tolist(), noises, strict=True)):
        ahead, spread = position, (1 - kept**2).sqrt()
        if damping.lookahead:
            ahead = position.addcmul(stride, momentum, value=damping.lookahead * size)
            spread = (1 - kept**2 + size**2 * extra_variance).sqrt()
        value, gradient = target.value_and_grad(ahead, rows=next(stream))
        squares.addcmul_(gradient, gradient)
        momentum.addcmul_(stride, gradient, value=size if step else size / 2)
        position.addcmul_(stride, momentum, value=size / 2)
        momentum.mul_(kept).addcmul_(noise, spread)
        position.addcmul_(stride, momentum, value=size / 2)
        speeds.append(torch.linalg.vector_norm(momentum, dim=1))
    last.copy_(gradient)
    return packed, value, torch.stack(speeds).amax(0).double().square() / target.dim
