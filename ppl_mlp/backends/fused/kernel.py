"""The log density of one position and its gradient, in a single pass over the rows."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numba
import numpy as np
from numba import types

from ppl_mlp.backends.fused.backprop import add_weight_gradients, backward, forward
from ppl_mlp.backends.fused.columns import Columns
from ppl_mlp.backends.fused.embedding import add_embedding_gradients, embed, prepare_embeddings
from ppl_mlp.backends.fused.gather import add_table_gradients, fill_table, gather, look_up, scatter
from ppl_mlp.backends.fused.plan import Plan, Scratch, make_scratch
from ppl_mlp.backends.fused.planner import make_plan
from ppl_mlp.backends.fused.priors import log_prior
from ppl_mlp.backends.fused.scales import add_gradients, scale_weights
from ppl_mlp.backends.native.arrays import Floats, Reals
from ppl_mlp.backends.native.calls import Pinned, as_array, call_at
from ppl_mlp.backends.native.jit import address_of, inline
from ppl_mlp.backends.native.simd import TILE, load, store
from ppl_mlp.density import MLPProgram
from ppl_mlp.rows import Rows


class Step(Protocol):
    """The step from a network's heads to the log likelihood, which the kernel calls by address."""

    log_likelihood: Callable[..., float]
    """Takes a pointer to a `context`, the plan, the scratch and a number of tiles in its stack.

    It returns their sum, stores the heads' deltas, and adds the gradient by the logarithms of the
    likelihood's parameters to the scratch's.
    """
    columns: int
    """The number of observed columns in the stack."""
    constants: Sequence[float]
    """These follow the weights in the scratch."""
    row_cost: int

    def context(self, plan: Plan) -> Any:
        """Return the step's tables, and fresh working memory for one thread."""

    def pack(self, batch: Rows, call: Callable[..., object]) -> Sequence[Reals]:
        """Return the observed columns, in blocks of ``(rows,)`` or ``(rows, columns)``."""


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
    plan, scratch, step, step_context = context[0]
    dim, size = plan.dim, plan.columns * TILE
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
        look_up(plan, stack, tiles, weights, backward=False)
        value += call_at(step, (step_context, plan, scratch, tiles))
        look_up(plan, stack, tiles, scratch.gradients, backward=True)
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

    def __init__(self, program: MLPProgram, data: Rows, step: Step) -> None:
        self._columns, self._step = Columns(program, data.x, gather=True), step
        self._plan = plan = make_plan(program, self._columns, step.columns)
        self._step_contexts: list[Pinned] = []
        terms = plan.panels["units"] @ plan.panels["columns"] + plan.embedded["frequencies"].sum()
        self.row_cost = step.row_cost + int(terms) + len(plan.gathered) * len(plan.fed)

    def context(self) -> Any:
        self._step_contexts.append(own := Pinned(self._step.context(self._plan)))
        scratch = make_scratch(self._plan, self._step.constants)
        pointer, plan, memory = map(numba.typeof, (own.context, self._plan, scratch))
        signature = types.float64(types.CPointer(pointer), plan, memory, types.int64)
        return self._plan, scratch, address_of(self._step.log_likelihood, signature), own.address

    def can_pack(self, batch: Rows) -> bool:
        return self._columns.can_pack(batch.x)

    def pack(self, batch: Rows, call: Callable[..., Any]) -> Floats:
        return self._columns.pack(batch.x, self._step.pack(batch, call))
