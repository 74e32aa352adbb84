"""A program's log density and gradient, traced and planned as a tape."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ppl_mlp.backends.compiled import interpreter
from ppl_mlp.backends.compiled.graph import ROWS, Graph, Stage, coded, ids_of, tags_of
from ppl_mlp.backends.compiled.operations import Op
from ppl_mlp.backends.compiled.planner import plan
from ppl_mlp.backends.compiled.tape import Compiled, Memory, Tape
from ppl_mlp.backends.compiled.tracing import Rewriting, Tracer
from ppl_mlp.backends.native.arrays import Doubles, Reals, observed, tiled_rows
from ppl_mlp.density.recording import RecordingError, recordable
from ppl_mlp.rows import Rows

Densities = Callable[[Tensor, Rows], tuple[Tensor, Tensor]]

_TILED_COST, _SCALAR_COST = 3, 300
"""The time of an operation with and without a tiled twin, relative to one weight of a layer."""


class CompiledKernel:
    """Runs `densities`, which gives a position's log prior and each row's log likelihood."""

    path = "compiled"
    log_density = staticmethod(interpreter.log_density)

    def __init__(self, densities: Densities, position: Tensor, example: Rows) -> None:
        self._compiled = compile_tape(densities, position, example)
        self.row_dtype, self.row_cost = self._compiled.dtype, row_cost(self._compiled.tape)

    def context(self) -> tuple[Tape, Memory]:
        return self._compiled.tape, self._compiled.memory()

    def can_pack(self, batch: Rows) -> bool:
        return True

    def pack(self, batch: Rows, call: Callable[..., object]) -> Reals:
        return tiled_rows([prepared(self._compiled, batch, call)], self.row_dtype)


def prepared(compiled: Compiled, batch: Rows, call: Callable[..., object]) -> Doubles:
    """Return the ``(rows, columns)`` that a tape reads, which depend on the data alone."""
    table = np.empty((compiled.table_size, batch.rows))
    given = (batch.x, *observed(batch).values())
    fields = [each.numpy().reshape(batch.rows, -1).T for each in given]
    filled = sum(map(len, fields))
    np.concatenate(fields, out=table[:filled])
    table[filled : filled + len(compiled.constants)] = compiled.constants[:, None]
    if len(compiled.preparation):
        call(interpreter.prepare, compiled.preparation, table.ravel(), batch.rows)
    return table[compiled.kept].T


def row_cost(tape: Tape) -> int:
    """Estimate `Kernel.row_cost`. Each weight is in a forward and a backward layer."""
    ops, layers = tape.rows["op"], tape.layers
    costs = np.select([ops < Op.POW, ops < Op.LINEAR], [_TILED_COST, _SCALAR_COST], 0)
    units = np.repeat(layers["units"], layers["end"] - layers["incoming"])
    return int(costs @ tape.rows["count"] + units @ tape.products["terms"] // 2)


def compile_tape(
    densities: Densities, position: Tensor, example: Rows, *, heads: bool = False
) -> Compiled:
    """Trace `densities` and their gradient, on a row like those of `example`.

    With `heads`, `x` holds a network's outputs. They change with the position, so the
    caller writes them to the stack for every gradient, and the tape gives their gradient too.
    """
    graph, batch = Graph(), example.take(torch.zeros(ROWS, dtype=torch.long))
    tracer, position = Tracer(graph), position.detach().clone().requires_grad_()
    inputs, data = graph.new(Stage.SHARED, len(position) + 2), []
    tracer.write(position, coded(inputs[:-2]))
    for field in (batch.x, *observed(batch).values()):
        stage = Stage.ROW if heads and field is batch.x else Stage.DATA
        data.append(graph.new(stage, field[0].numel()))
        tracer.write(field, coded(data[-1], np.arange(1, ROWS + 1)[:, None]).reshape(field.shape))
    varying = [position, batch.x.requires_grad_()] if heads else [position]
    with torch.enable_grad(), recordable(tracer.varies), Rewriting(), tracer.mode:
        parts = densities(position, batch._replace(weight=None))
    log_prior, by_row = map(tracer.read, parts)
    if graph.stage(log_prior) > Stage.SHARED:
        raise RecordingError("has a prior or a factor that depends on the rows")
    if tags_of(by_row).tolist() != [1, 2] or np.ptp(ids_of(by_row)):
        raise RecordingError("treats its rows differently")

    # The backward pass starts from the weights of the prior and of each row.
    graph.single, graph.sums_rows = False, True
    weight = graph.apply(Op.MUL, coded(data[-1], [1, 2]), coded(inputs[-1]))
    log_likelihood = graph.sum(graph.apply(Op.MUL, by_row, weight))
    value = graph.apply(Op.ADD, graph.apply(Op.MUL, log_prior, coded(inputs[-2])), log_likelihood)
    seeds = [torch.ones_like(part) for part in parts]
    for seed, codes in zip(seeds, (coded(inputs[-2]), weight), strict=True):
        tracer.write(seed, codes)
    outputs = [part for part in parts if part.requires_grad]
    seeds = [seed for seed, part in zip(seeds, parts, strict=True) if part.requires_grad]
    with tracer.mode:
        gradient, *by_heads = torch.autograd.grad(outputs, varying, seeds, materialize_grads=True)
    results = ids_of(np.append(tracer.read(gradient), value))
    deltas = [ids_of(tracer.read(each))[0] for each in by_heads]
    copies = graph.node(Op.COPY, Stage.ROW, len(data[0]), *deltas) if heads else results[:0]
    dtype = np.float64 if tracer.needs_double else np.float32
    return plan(graph, inputs, np.concatenate(data), results, copies, dtype)
