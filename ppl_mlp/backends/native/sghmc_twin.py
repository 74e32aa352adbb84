"""The twin of SGHMC's inner loop in `inference`, whose docstring is its contract."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from ppl_mlp.backends.native import sghmc_loop
from ppl_mlp.backends.native.simd import TILE
from ppl_mlp.inference.mcmc.sghmc_cycle import Damping
from ppl_mlp.inference.noise import Normals
from ppl_mlp.inference.optim.batches import Batches

if TYPE_CHECKING:
    from ppl_mlp.backends.native.target import NativeTarget


def langevin_steps(
    target: NativeTarget,
    packed: Tensor,
    stride: Tensor,
    extra_variance: Tensor,
    noises: Normals,
    sizes: Tensor,
    damping: Damping,
    stream: Batches,
) -> Any:
    if not target.compiles(stream, noises):
        return NotImplemented
    packed, (values, temperatures) = packed.clone(), sizes.new_empty(2, len(packed), len(sizes))
    work = packed.new_zeros(len(packed), target.dim + TILE - 1)
    own = (packed, stride, extra_variance, work, values, temperatures, noises.seeds.T[..., None])
    shared = (sizes, 1.0 - damping.friction, float(damping.lookahead))
    target.each_chain_on(stream, len(sizes), sghmc_loop.langevin_steps, own, shared)
    target.gradient_evaluations += values.numel()
    return packed, values[:, -1], temperatures.amax(1)
