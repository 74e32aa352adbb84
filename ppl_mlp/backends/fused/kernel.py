"""The log density of one position and its gradient, in a single pass over the rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ppl_mlp._internal import limits
from ppl_mlp.backends.fused.backprop import add_weight_gradients, backward, forward
from ppl_mlp.backends.fused.columns import Columns
from ppl_mlp.backends.fused.effects import add_effect_gradients, add_effects
from ppl_mlp.backends.fused.embedding import add_embedding_gradients, embed, prepare_embeddings
from ppl_mlp.backends.fused.gather import add_table_gradients, fill_table, gather, scatter
from ppl_mlp.backends.fused.likelihoods import log_likelihood, with_addresses
from ppl_mlp.backends.fused.plan import Plan, Scratch, make_scratch
from ppl_mlp.backends.fused.planner import make_plan
from ppl_mlp.backends.fused.priors import log_prior
from ppl_mlp.backends.fused.scales import add_gradients, scale_weights
from ppl_mlp.backends.native.arrays import Floats
from ppl_mlp.backends.native.calls import as_array
from ppl_mlp.backends.native.jit import inline
from ppl_mlp.backends.native.simd import TILE, load, store
from ppl_mlp.data.rows import Rows
from ppl_mlp.density import NetworkProgram


@inline
def forward_tile(plan: Plan, scratch: Scratch, tile: int, rows: Floats, start: int) -> None:
    """Copy the tile that begins at `start` of `rows` to the stack, and compute its units."""
    for i in range(0, plan.columns * TILE, TILE):
        store(scratch.stack, tile + i, load(rows, start + i))
    embed(plan, scratch.stack, tile, scratch.weights)
    if len(plan.gathered):
        gather(plan, scratch, tile)
    forward(plan.layers, plan.products, scratch.stack, tile, scratch.weights, plan.deltas)


def log_density(
    context: Any, data: Any, count: int, at: Any, out: Any, prior_weight: float, weight: float
) -> float:
    """Compute ``prior_weight * log prior + weight * log likelihood``, as `native.calls` says."""
    plan, scratch = context[0]
    dim, size = len(scratch.weights) - len(plan.constants), plan.columns * TILE
    position, gradient, rows = as_array(at, dim), as_array(out, dim), as_array(data, count * size)
    stack, weights = scratch.stack, scratch.weights
    scale_weights(plan, position, weights, scratch.factors)
    for i in range(len(scratch.gradients)):
        scratch.gradients[i] = 0.0
    prepare_embeddings(plan, weights, False)
    if len(plan.gathered):
        fill_table(plan, scratch)
    value = 0.0
    for start in range(0, count, plan.tiles):
        tiles = min(plan.tiles, count - start)
        for t in range(tiles):
            forward_tile(plan, scratch, t * plan.stride, rows, (start + t) * size)
        add_effects(plan, stack, tiles, weights)
        value += log_likelihood(plan, scratch, tiles)
        add_effect_gradients(plan, stack, tiles, scratch.gradients)
        for t in range(tiles):
            backward(plan.layers, plan.products, stack, t * plan.stride, weights, plan.deltas)
            if len(plan.gathered):
                scatter(plan, scratch, t * plan.stride)
        add_weight_gradients(plan, stack, tiles, scratch.gradients)
        add_embedding_gradients(plan, scratch, tiles)
    if len(plan.gathered):
        add_table_gradients(plan, scratch)
    prepare_embeddings(plan, weights, True)
    value = weight * value + log_prior(plan.priors, position, gradient, prior_weight)
    add_gradients(plan, scratch, gradient, weight)
    return value


class FusedKernel:
    path, row_dtype = "fused", np.float32
    log_density = staticmethod(log_density)

    def __init__(self, program: NetworkProgram, data: Rows) -> None:
        self._columns = Columns(program, data, gather=not limits.is_wide(program.dim))
        self._plan, self._dim = make_plan(program, self._columns), program.dim
        self.row_cost = int(self._plan.panels["units"] @ self._plan.panels["columns"])
        self.row_cost += int(self._plan.embedded["frequencies"].sum())
        self.row_cost += len(self._plan.gathered) * len(self._plan.fed)

    def context(self) -> Any:
        scratch = make_scratch(self._plan, self._dim)
        is_wide = limits.is_wide(self._dim)  # Its likelihood is torch's.
        return self._plan if is_wide else with_addresses(self._plan, scratch), scratch

    def can_pack(self, batch: Rows) -> bool:
        return self._columns.can_pack(batch)

    def pack(self, batch: Rows, call: Callable[..., Any]) -> Floats:
        return self._columns.pack(batch)
