"""The scalar operations behind one row's log likelihood, the log prior, and their gradient.

Every scalar has an integer *id*, and equal expressions share one. A tensor is an integer array of
*codes*: each holds an id, and a tag that says which traced row the element belongs to, if any. So
the rows' copies of an expression are one id, a parameter that was broadcast over the rows is one
id, and an operation that mixes rows is seen at once.
"""

import math
from collections import defaultdict
from enum import IntFlag
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ppl_mlp.backends.compiled.operations import Op
from ppl_mlp.density.recording import RecordingError

Codes = NDArray[np.int64]
_Groups = dict[tuple[Op, int], list[tuple[int, ...]]]
"""For each operation and stage, the ids of each new result and of its arguments."""

ROWS = 2
"""The rows that are traced. Two are enough to tell a row's elements from shared ones."""
_TAG_BITS = 2
_COMPARISONS = frozenset({Op.LESS, Op.LESS_EQUAL, Op.EQUAL})
_MOST_SCALARS = 1_000_000
"""Tracing more takes over ten seconds, and such a model spends its time in torch's products."""


class Stage(IntFlag):
    """What a scalar depends on, which says when it is computed."""

    CONSTANT = 0
    SHARED = 1
    """It is computed from the position, once for each gradient."""
    DATA = 2
    """It is computed from a row's data, once for each fit."""
    ROW = SHARED | DATA
    TOTAL = SHARED | 4
    """It is computed from sums over the rows, at the end."""


class Node(NamedTuple):
    """One operation on several scalars. Elementwise ones have an input for each output."""

    op: Op
    stage: int
    outputs: Codes
    inputs: tuple[Codes, ...]
    single: bool = False
    """Whether torch would round the results to single precision."""
    tanh: bool = False
    """Whether a layer ends in this activation."""


def ids_of(codes: Codes) -> Codes:
    return np.asarray(codes >> _TAG_BITS)


def tags_of(codes: Codes) -> Codes:
    return np.asarray(codes & (1 << _TAG_BITS) - 1)


def coded(ids: ArrayLike, tags: ArrayLike = 0) -> Codes:
    return np.asarray(np.asarray(ids, np.int64) << _TAG_BITS | np.asarray(tags))


class Graph:
    """Collects nodes in an order in which they can run. The constant 0 has the code 0."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.stages: list[int] = []
        self.constants: dict[int, float] = {}
        self.single = True
        """The precision of the operation that is being traced."""
        self.sums_rows = False
        """Whether sums over rows are allowed. They are in the backward pass, not in the model."""
        self.bounds: dict[int, float] = {}
        """The largest magnitude of each scalar that is piecewise constant in the position."""
        self._known: dict[object, int] = {}
        self._definitions: dict[int, tuple[int, ...]] = {}
        self._zero, self.one = ids_of(self.constant([0.0, 1.0])).tolist()
        self._minus_one = int(ids_of(self.constant(-1.0)))

    def new(self, stage: int, count: int) -> Codes:
        """Return the ids of `count` new scalars."""
        if (first := len(self.stages)) + count > _MOST_SCALARS:
            raise RecordingError(f"takes over {_MOST_SCALARS:,} operations for each row")
        self.stages += [int(stage)] * count
        if stage == Stage.DATA:
            self.bounds |= dict.fromkeys(range(first, first + count), math.inf)
        return np.arange(first, first + count)

    def bound(self, codes: Codes) -> float:
        """Return a magnitude that none of the `codes` can exceed, which may be infinite."""
        ids = ids_of(codes).ravel().tolist()
        return max((self.bounds.get(i, math.inf) for i in ids), default=0.0)

    def stage(self, codes: Codes) -> int:
        """Return the union of the stages of the `codes`."""
        return reduce(or_, {self.stages[i] for i in ids_of(codes).ravel().tolist()}, 0)

    def constant(self, values: ArrayLike) -> Codes:
        values = np.asarray(values, np.float64) + 0.0  # This turns -0 into 0.
        distinct, places = np.unique(values, return_inverse=True)
        for value in distinct.tolist():
            if repr(value) not in self._known:
                self._known[repr(value)] = new = int(self.new(Stage.CONSTANT, 1)[0])
                self.constants[new] = value
                self.bounds[new] = math.inf if math.isnan(value) else abs(value)
        ids = np.array([self._known[repr(value)] for value in distinct.tolist()], np.int64)
        return coded(ids[places.ravel()].reshape(values.shape))

    def apply(self, op: Op, *operands: Codes) -> Codes:
        """Return the elementwise `op` of the `operands`, which broadcast."""
        codes = np.stack(np.broadcast_arrays(*operands))
        tags = common_tags(codes, axis=0)
        groups: _Groups = defaultdict(list)
        arguments = list(zip(*ids_of(codes).reshape(len(codes), -1).tolist(), strict=True))
        found = {each: self._scalar(op, each, groups) for each in dict.fromkeys(arguments)}
        # A shared scalar may feed a row's, so it comes first.
        for (own, stage), rows in sorted(groups.items(), key=lambda group: group[0][1]):
            outputs, *inputs = np.array(rows).T
            self.nodes.append(Node(own, stage, outputs, tuple(inputs), self.single))
        ids = np.array([found[each] for each in arguments], np.int64).reshape(tags.shape)
        by_row = [self.stages[i] & Stage.DATA.value for i in ids.ravel().tolist()]
        return coded(ids, np.where(np.reshape(by_row, tags.shape), tags, 0))

    def _scalar(self, op: Op, arguments: tuple[int, ...], groups: _Groups) -> int:
        """Return the id of one result, after any simplification, and note it if it is new."""
        a, b = arguments[0], arguments[-1]
        zero, one = self._zero, self.one
        if (op, b) in ((Op.ADD, zero), (Op.SUB, zero), (Op.MUL, one), (Op.DIV, one)):
            return a
        if (op, a) in ((Op.ADD, zero), (Op.MUL, one)):
            return b
        if (simpler := self._without_signs(op, a, b, groups)) is not None:
            return simpler
        if op == Op.WHERE and a in self.constants:
            return arguments[1 if self.constants[a] else 2]
        stage = 0
        for argument in arguments:
            stage |= self.stages[argument]
        if stage > Stage.TOTAL:
            raise RecordingError("mixes its rows")
        # A piecewise constant value must round as in torch, since it may be compared or floored.
        if (bound := self._bound_of(op, arguments)) is None:
            op, arguments = self._faster(op, arguments, stage, groups)
        key = (op, *arguments, self.single)
        if key not in self._known:
            self._known[key] = new = int(self.new(stage or Stage.SHARED, 1)[0])
            self._definitions[new] = (op, *arguments)
            if bound is not None:
                self.bounds[new] = bound
            groups[op, self.stages[new]].append((new, *arguments))
        return self._known[key]

    def _without_signs(self, op: Op, a: int, b: int, groups: _Groups) -> int | None:
        """Cancel negations, so that, say, ``logsigmoid(x)`` and ``logsigmoid(-x)`` share work."""
        inner, *operands = self._definitions.get(a, (None,))
        is_negated = inner == Op.MUL and operands[1] == self._minus_one
        if is_negated and op == Op.ABS:
            return self._scalar(op, (operands[0],), groups)
        if is_negated and (op, b) == (Op.MUL, self._minus_one):
            return operands[0]
        if op == Op.ABS and inner == Op.SUB:
            opposite = self._known.get((inner, *operands[::-1], self.single))
            return self._known.get((op, opposite, self.single))
        return None

    def _bound_of(self, op: Op, arguments: tuple[int, ...]) -> float | None:
        """Return a result's entry in `bounds`, or None if it varies smoothly with the position."""
        if op in _COMPARISONS:
            return 1.0
        if op == Op.FLOOR:
            return self.bounds.get(arguments[0], math.inf) + 1
        if arguments[-1] not in self.bounds or not all(i in self.bounds for i in arguments):
            return None
        sizes = [self.bounds[i] for i in arguments]
        match op:
            case Op.ADD | Op.SUB:
                return sum(sizes)
            case Op.MUL:
                return math.prod(sizes) if all(sizes) else 0.0
            case Op.WHERE | Op.MAXIMUM | Op.MINIMUM | Op.ABS | Op.COPY:
                return max(sizes[-2:])
            case Op.FMOD:
                return min(sizes)
        return math.inf

    def _faster(
        self, op: Op, arguments: tuple[int, ...], stage: int, groups: _Groups
    ) -> tuple[Op, tuple[int, ...]]:
        """Combine shared factors once rather than in every row, and fuse products into sums."""
        if op == Op.DIV and self.stages[arguments[1]] < min(stage, Stage.DATA):
            reciprocal = self._scalar(op, (self.one, arguments[1]), groups)
            op, arguments = Op.MUL, (arguments[0], reciprocal)
        if op not in (Op.MUL, Op.ADD) or stage != Stage.ROW:
            return op, arguments
        first, second = sorted(arguments, key=self.stages.__getitem__, reverse=True)
        for product, other in ((first, second), (second, first)):
            inner, *factors = self._definitions.get(product, (None,))
            if inner == Op.MUL and self.stages[product] == Stage.ROW:
                if op == Op.ADD:
                    return Op.FMA, (*factors, other)
                if max(self.stages[factors[1]], self.stages[other]) <= Stage.SHARED:
                    return op, (factors[0], self._scalar(op, (factors[1], other), groups))
        return op, (first, second)

    def node(self, op: Op, stage: int, count: int, *inputs: Codes) -> Codes:
        """Add an operation that is not elementwise, on ids, and return its outputs' ids."""
        self.nodes.append(Node(op, stage, self.new(stage, count), inputs, self.single))
        return self.nodes[-1].outputs

    def fold(self, op: Op, codes: Codes) -> Codes:
        """Reduce the last axis by `op`, pairwise. Its elements must be of one row."""
        while (count := codes.shape[-1]) > 1:
            half = count // 2
            paired = self.apply(op, codes[..., :half], codes[..., half : 2 * half])
            codes = np.concatenate([paired, codes[..., 2 * half :]], axis=-1)
        return codes[..., 0]

    def sum(self, codes: Codes) -> Codes:
        """Sum the last axis. A sum over the traced rows stands for one over all the rows."""
        if codes.shape[-1] == 0:
            return np.zeros(codes.shape[:-1], np.int64)
        if not spans_rows(codes, axis=-1):
            return self.fold(Op.ADD, codes)
        ids, tags = ids_of(codes), tags_of(codes)
        first, second = (np.sort(np.where(tags == tag, ids, 0)) for tag in (1, 2))
        terms = self.of_one_row(first, second, strays=codes[tags == 0])
        used = terms.any(tuple(range(terms.ndim - 1)))
        return self.total(ids_of(self.fold(Op.ADD, coded(terms[..., used], 1))))

    def total(self, ids: Codes) -> Codes:
        """Return the sum of each of a row's scalars over all the rows."""
        distinct, places = np.unique(ids, return_inverse=True)
        sums, some = np.zeros_like(distinct), distinct != self._zero
        sums[some] = self.node(Op.SUM, Stage.TOTAL, int(some.sum()), distinct[some])
        return coded(sums[places].reshape(ids.shape))

    def of_one_row(self, first: Codes, second: Codes, strays: ArrayLike = 0) -> Codes:
        """Check that the two rows add the same terms to a sum, and that nothing else does."""
        if not self.sums_rows or np.any(strays) or not np.array_equal(first, second):
            raise RecordingError("mixes its rows")
        return first


def spans_rows(codes: Codes, axis: int) -> bool:
    """Return whether any line along `axis` holds elements of both traced rows."""
    return bool((np.bitwise_or.reduce(tags_of(codes), axis=axis) > ROWS).any())


def common_tags(codes: Codes, axis: int) -> Codes:
    if spans_rows(codes, axis):
        raise RecordingError("mixes its rows")
    return np.asarray(tags_of(codes).max(axis, initial=0))
