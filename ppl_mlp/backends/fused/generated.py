"""The step from heads to log likelihood, as a tape that is traced from the likelihood itself.

It serves any likelihood and any row option whose torch operations the tape knows.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numba import uint64
from torch import Tensor

from ppl_mlp.backends.compiled import interpreter
from ppl_mlp.backends.compiled.kernel import compile_tape, prepared, row_cost
from ppl_mlp.backends.fused.plan import Plan, Scratch
from ppl_mlp.backends.native.arrays import Reals
from ppl_mlp.backends.native.simd import TILE, if_equal, load, store, widened
from ppl_mlp.density import MLPProgram
from ppl_mlp.rows import Rows


def log_likelihood(context: Any, plan: Plan, scratch: Scratch, tiles: int) -> float:
    """Do as `kernel.Step` says, by copying heads to the tape's stack and their deltas back."""
    tape, memory = context[0]
    (scalars, _, slots), stack = memory, scratch.stack
    first = plan.dim - (len(tape.results) - 1)
    interpreter.begin(tape, memory, scratch.weights[first : plan.dim], 0.0, 1.0, tiles)
    for start in range(0, tiles, tape.tiles):
        count = min(tape.tiles, tiles - start)
        for t in range(count):
            tile, own = (start + t) * plan.stride, t * tape.stride
            for i in range(tape.columns):
                at = tile + (plan.observed + i) * TILE
                value = widened(load(stack, at)) + load(stack, at + tape.columns * TILE)
                store(slots, own + i * TILE, value)
            for i in range(len(tape.deltas)):
                head = load(stack, tile + (plan.heads + i) * TILE)
                store(slots, own + (tape.columns + i) * TILE, head)
        interpreter.run_block(tape, memory, count)
        for t in range(count):
            tile, own = (start + t) * plan.stride, t * tape.stride
            weight = load(slots, own + (tape.columns - 1) * TILE)
            for i in range(len(tape.deltas)):
                delta = if_equal(weight, 0.0, 0.0, load(slots, own + tape.deltas[i] * TILE))
                store(stack, tile + (plan.heads + plan.deltas + i) * TILE, delta)
    interpreter.run_scalars(tape.after, scalars)
    for i in range(first, plan.dim):
        scratch.gradients[i] += scalars[uint64(tape.results[i - first])]
    return scalars[tape.results[-1]]


class GeneratedStep:
    """A user's likelihood runs in double precision, since nothing says that it keeps its digits."""

    log_likelihood = staticmethod(log_likelihood)
    constants: Sequence[float] = ()

    def __init__(self, program: MLPProgram, data: Rows) -> None:
        def densities(logs: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
            outputs = torch.cat([rows.x, logs.expand(rows.rows, -1)], dim=1)
            return torch.zeros(()), program.log_likelihoods(outputs[None], rows)[0]

        network = program.network
        modules = [type(task.likelihood).__module__ for task in network.resolved.tasks]
        is_built_in = all(each.startswith("ppl_mlp.") for each in modules)
        logs = torch.zeros(len(network.likelihood_coordinates))
        logs, self._heads = logs.float() if is_built_in else logs.double(), network.heads
        example = self._with_heads(data.take(slice(1))).to(logs)
        self._compiled = compile_tape(densities, logs, example, heads=True)
        self.columns, self.row_cost = 2 * self._compiled.tape.columns, row_cost(self._compiled.tape)

    def _with_heads(self, batch: Rows) -> Rows:
        return batch._replace(x=torch.zeros(batch.rows, self._heads))

    def context(self, plan: Plan) -> Any:
        return self._compiled.tape, self._compiled.memory()

    def pack(self, batch: Rows, call: Callable[..., object]) -> list[Reals]:
        """Split the tape's columns in two, so that single precision holds 48 bits of each."""
        exact = prepared(self._compiled, self._with_heads(batch), call)
        with np.errstate(all="ignore"):
            rounded = exact.astype(np.float32)
            return [rounded, np.where(np.isfinite(rounded), exact - rounded, 0)]
