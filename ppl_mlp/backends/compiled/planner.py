"""Turning a graph into a tape: a place in memory for each scalar, and instructions for nodes."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ppl_mlp.backends.compiled.graph import Codes, Graph, Node, Stage
from ppl_mlp.backends.compiled.operations import Op
from ppl_mlp.backends.compiled.tape import INSTRUCTION, Compiled, Tape
from ppl_mlp.backends.fused.plan import ABSENT, LAYER, LINEAR, PRODUCT, TANH
from ppl_mlp.backends.native.arrays import runs
from ppl_mlp.backends.native.simd import PARTS, TILE

Instruction = tuple[int, ...]

_BLOCK_BYTES, _BLOCK_ROWS = 2**18, (512, 1024)
"""A block of rows stays in the second-level cache, and is long enough to hide the interpreter."""
_ROWS_FOR_HEADS = 256
"""A tape from heads has few slots, and shares the cache with the network's own block."""
_SUMS = (Op.SUM, Op.OUTER, Op.SCATTER)


def plan(
    graph: Graph, inputs: Codes, data: Codes, results: Codes, deltas: Codes, dtype: type
) -> Compiled:
    """Plan the tape that computes `results`, with rows in the precision `dtype`.

    The arrays hold ids. `inputs` are the position, the prior's weight and the likelihood's weight.
    `data` are the fields of a row, of which the last is the row's weight. If the first are a
    network's heads, `deltas` are their gradients, and the outputs of the graph's last node.
    """
    nodes, live = _live(graph, _joined([results, deltas, data[-1:]]))
    nodes = _fuse_layers(graph, nodes, activations=dtype == np.float32)
    stages = np.array(graph.stages)
    if len(deltas) and dtype == np.float64:  # Heads round otherwise than torch's in any case.
        nodes = [n._replace(single=False) if n.stage == Stage.ROW else n for n in nodes]
    live[graph.one] = True
    constants = np.flatnonzero(live & (stages == Stage.CONSTANT))
    sums = [node for node in nodes if node.op in _SUMS]
    before, prepared, rows, after = (
        [node for node in nodes if node.stage == stage and node.op not in _SUMS]
        for stage in (Stage.SHARED, Stage.DATA, Stage.ROW, Stage.TOTAL)
    )

    shared = _Places(len(stages), inputs, constants, nodes=before)
    first_sum, end_sum = shared.size, shared.add(n.outputs for n in sums)
    scalars = np.zeros(shared.add(n.outputs for n in after))
    scalars[shared.of[constants]] = [graph.constants[i] for i in constants.tolist()]

    fixed = np.intersect1d(constants, _joined(i for node in prepared for i in node.inputs))
    table = _Places(len(stages), data, fixed, nodes=prepared)
    read = np.setdiff1d(_joined(i for node in rows + sums for i in _slots_read(node)), data[-1])
    columns = np.append(read[stages[read] == Stage.DATA], data[-1])
    broadcast = read[stages[read] <= Stage.SHARED]
    stack = _Stack(shared, np.append(columns, data[: len(deltas)]), broadcast)
    by_row, over_rows = stack.run(rows, keep=sums), [i for node in sums for i in stack.sum(node)]
    stride = (stack.size + PARTS) * TILE
    block = np.clip(_BLOCK_BYTES * TILE // (stride * np.dtype(dtype).itemsize), *_BLOCK_ROWS)
    block = _ROWS_FOR_HEADS if len(deltas) else block
    masked = np.unique(stack.of[_joined(i for node in sums for i in node.inputs)])
    weights = _joined(stack.weights)
    tables = {
        "before": shared.instructions(before),
        "weights": _cut(Op.COPY, np.arange(len(weights)), [shared.of[weights]]),
        "broadcasts": stack.broadcasts,
        "rows": by_row,
        "masks": _cut(Op.MASK, masked, [masked]),
        "sums": over_rows,
        "after": shared.instructions(after),
    }
    tape = Tape(
        **{name: np.array(list(each), INSTRUCTION) for name, each in tables.items()},
        layers=np.array(stack.layers, LAYER),
        products=np.array(stack.products, PRODUCT),
        results=shared.of[results],
        first_sum=first_sum,
        end_sum=end_sum,
        columns=len(columns),
        deltas=stack.of[deltas],
        stride=stride,
        tiles=int(block) // TILE,
    )
    preparation = np.array(table.instructions(prepared), INSTRUCTION)
    values, kept = scalars[shared.of[fixed]], table.of[columns]
    return Compiled(tape, scalars, len(weights), dtype, preparation, values, table.size, kept)


def _live(graph: Graph, results: Codes) -> tuple[list[Node], NDArray[np.bool_]]:
    """Return the parts of the nodes that the `results` need, and a mask of their scalars."""
    live, nodes = np.zeros(len(graph.stages), bool), []
    live[results] = True
    for node in reversed(graph.nodes):
        if not (keep := live[node.outputs]).any():
            continue
        if node.op not in (Op.OUTER, Op.SCATTER):
            whole = node.inputs[:1] if node.op in (Op.LINEAR, Op.GATHER) else ()
            trimmed = (ids[keep] for ids in node.inputs[len(whole) :])
            node = node._replace(outputs=node.outputs[keep], inputs=(*whole, *trimmed))
        live[_joined(node.inputs)] = True
        nodes.append(node)
    return nodes[::-1], live


def _joined(arrays: Iterable[Codes]) -> Codes:
    return np.concatenate([np.empty(0, np.int64), *(array.ravel() for array in arrays)])


def _slots_read(node: Node) -> tuple[Codes, ...]:
    """Return the inputs that are on the stack. A layer's matrix or a lookup's table is not."""
    return node.inputs[:1] if node.op in (Op.LINEAR, Op.GATHER) else node.inputs


def _cut(op: Op, out: Codes, inputs: list[Codes], single: bool = False) -> Iterator[Instruction]:
    """Yield the instructions that compute ``out[i] = op(inputs[0][i], ...)`` on these places.

    One instruction covers a run of consecutive outputs whose inputs are evenly spaced.
    """
    operands = [*inputs, inputs[0], inputs[0]][:3]  # An unused operand repeats the first.
    places = list(zip(*(each.tolist() for each in (out, *operands)), strict=True))
    steps = [tuple(map(operator.sub, after, before)) for before, after in pairwise(places)]
    start, steps = 0, [*steps, (0, 0, 0, 0)]
    while start < len(places):
        step, count = steps[start], 1
        while step[0] == 1 and steps[start + count - 1] == step:
            count += 1
        first, a, b, c = places[start]
        yield op, single, count, first, a, step[1], b, step[2], c, step[3]
        start += count


class _Places:
    """Gives each scalar that is added the next place in one memory."""

    def __init__(self, count: int, *ids: Codes, nodes: Iterable[Node] = ()) -> None:
        self.of, self.size = np.full(count, ABSENT), 0
        self.add([*ids, *(node.outputs for node in nodes)])

    def add(self, ids: Iterable[Codes]) -> int:
        joined = _joined(ids)
        self.of[joined] = self.size + np.arange(len(joined))
        self.size += len(joined)
        return self.size

    def instructions(self, nodes: Iterable[Node]) -> list[Instruction]:
        found: list[Instruction] = []
        for op, _, outputs, inputs, single, _ in nodes:
            found += _cut(op, self.of[outputs], [self.of[i] for i in inputs], single)
        return found


class _Stack(_Places):
    """Gives a row's scalars their slots, and reuses those of nodes that are no longer needed."""

    def __init__(self, shared: _Places, columns: Codes, broadcast: Codes) -> None:
        super().__init__(len(shared.of), columns, broadcast)
        self.broadcasts = _cut(Op.BROADCAST, self.of[broadcast], [shared.of[broadcast]])
        self.layers: list[Instruction] = []
        self.products: list[Instruction] = []
        self.weights: list[Codes] = []
        self._shared = shared

    def run(self, nodes: Sequence[Node], keep: Sequence[Node]) -> list[Instruction]:
        """Return the instructions of `nodes`. Slots that `keep` reads are never reused."""
        last_read = np.zeros(len(self.of), int)
        for time, node in enumerate([*nodes, *keep]):
            last_read[_joined(_slots_read(node))] = time
        free: dict[int, list[int]] = defaultdict(list)
        ending: dict[int, list[Codes]] = defaultdict(list)
        instructions: list[Instruction] = []
        for time, node in enumerate(nodes):
            if spare := free[len(node.outputs)]:
                self.of[node.outputs] = spare.pop() + np.arange(len(node.outputs))
            else:
                self.add([node.outputs])
            instructions += self._of(node)
            ending[last_read[node.outputs].max()].append(node.outputs)
            for outputs in ending[time]:
                free[len(outputs)].append(self.of[outputs[0]])
        return instructions

    def _of(self, node: Node) -> list[Instruction]:
        if node.op not in (Op.LINEAR, Op.GATHER):
            return self.instructions([node])
        out, sources = self.of[node.outputs[0]], self.of[node.inputs[0]]
        units, width = node.inputs[1].shape
        offset = sum(each.size for each in self.weights)
        # A layer reads its matrix in whichever order lets it be copied in long runs.
        places = self._shared.of[node.inputs[1]]
        by_column = node.op == Op.LINEAR and units > 1 and places[1, 0] == places[0, 0] + 1
        self.weights.append(node.inputs[1].T if by_column else node.inputs[1])
        per_unit, per_term = (1, units) if by_column else (width, 1)
        if node.op == Op.GATHER:
            starts = enumerate(range(offset, offset + units * width, width))
            return [_instruction(node.op, width, out + i, sources[0], b=at) for i, at in starts]
        first = len(self.products)
        self.products += [
            (offset + k * per_term, per_unit, per_term, slot, terms)
            for k, slot, terms in runs(sources)
        ]
        activation, end = TANH if node.tanh else LINEAR, len(self.products)
        self.layers.append((out, units, activation, ABSENT, first, end, end, False))
        return [_instruction(node.op, units, out, len(self.layers) - 1)]

    def sum(self, node: Node) -> list[Instruction]:
        out, (a, *rest) = self._shared.of[node.outputs], (self.of[i] for i in node.inputs)
        if node.op == Op.SUM:
            return list(_cut(node.op, out, [a], node.single))
        (b,) = rest
        if node.op == Op.SCATTER:
            return [_instruction(node.op, len(out), out[0], a[0], b=b[0])]
        return [
            _instruction(node.op, lines, out[0] + i * len(b) + j, first, len(b), second, width)
            for i, first, lines in runs(a)
            for j, second, width in runs(b)
        ]


def _instruction(
    op: Op, count: int, out: int, a: int, a_step: int = 0, b: int = 0, c: int = 0
) -> Instruction:
    return op, False, count, out, a, a_step, b, 0, c, 0


def _fuse_layers(graph: Graph, nodes: Sequence[Node], *, activations: bool) -> list[Node]:
    """Fold a layer's bias and its tanh into its product, if nothing else reads the product."""
    stages, fused = np.array(graph.stages), list(nodes)
    read = _joined(ids for node in nodes for ids in node.inputs)
    readers, layers = np.bincount(read, minlength=len(stages)), dict[bytes, int]()
    merged = set()
    for index, node in enumerate(nodes):
        source = layers.get(node.inputs[0].tobytes())
        if source is not None and (readers[node.inputs[0]] == 1).all():
            layer = fused[source]
            (sources, matrix), bias = layer.inputs, node.inputs[-1]
            if node.op == Op.ADD and (stages[bias] <= Stage.SHARED).all():
                inputs = np.append(sources, graph.one), np.column_stack([matrix, bias])
                fused[index] = layer._replace(outputs=node.outputs, inputs=inputs)
                merged.add(source)
            elif node.op == Op.TANH and activations:
                fused[index] = layer._replace(outputs=node.outputs, tanh=True)
                merged.add(source)
        if fused[index].op == Op.LINEAR and not fused[index].tanh:
            layers[node.outputs.tobytes()] = index
    return [node for index, node in enumerate(fused) if index not in merged]
