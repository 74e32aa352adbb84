"""How each basic ATen operation adds to the graph.

A rule takes the trace and the operation's arguments, and returns the codes of the result's
elements, in order and in any shape.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ppl_mlp.backends.compiled import dtypes, indexing
from ppl_mlp.backends.compiled.graph import Codes, Graph, Stage, coded, ids_of, spans_rows, tags_of
from ppl_mlp.backends.compiled.operations import Op
from ppl_mlp.backends.compiled.trace import Trace

Rule = Callable[..., Codes]
Dims = int | Sequence[int] | None

_MOVERS = (
    "cat clone diag_embed diagonal_backward flip repeat roll select_backward select_scatter "
    "slice_backward slice_scatter stack tril triu"
)
MOVERS = frozenset(_MOVERS.split())
"""These only rearrange elements, or fill with zeros."""


def _elementwise(op: Op) -> Rule:
    """The rule ignores keyword options, since `decompositions` has already applied them."""
    return lambda trace, *operands, **_: trace.graph.apply(op, *map(trace.read, operands))


def _lines(trace: Trace, x: Tensor, dim: Dims) -> Codes:
    """Return the codes of `x`, with the dimensions `dim`, or all, as one last axis."""
    dims = [dim] if isinstance(dim, int) else list(dim or range(x.dim()))
    codes = np.atleast_1d(trace.read(x))
    codes = np.moveaxis(codes, dims, range(-len(dims), 0)) if dims else codes[None]
    return codes.reshape(*codes.shape[: codes.ndim - max(1, len(dims))], -1)


def _sum(trace: Trace, x: Tensor, dim: Dims = None, *_: object, **__: object) -> Codes:
    return trace.graph.sum(_lines(trace, x, dim))


def _fold(op: Op, trace: Trace, x: Tensor, dim: Dims = None, *_: object, **__: object) -> Codes:
    return trace.graph.fold(op, _lines(trace, x, dim))


def _scan(op: Op, trace: Trace, x: Tensor, dim: int, **_: object) -> Codes:
    lines = np.moveaxis(np.atleast_1d(trace.read(x)), dim, 0)
    for i in range(1, len(lines)):
        lines[i] = trace.graph.apply(op, lines[i - 1], lines[i])
    return np.moveaxis(lines, 0, dim)


def _convert(trace: Trace, x: Tensor, dtype: torch.dtype | None = None, **_: object) -> Codes:
    return dtypes.converted(trace.graph, trace.read(x), x.dtype, dtype or x.dtype)


def _swapped(op: Op) -> Rule:
    return lambda trace, a, b: trace.graph.apply(op, trace.read(b), trace.read(a))


def _pow(trace: Trace, x: Tensor | float, power: Tensor | float) -> Codes:
    """A whole number's negative power is 0, unless the number is 1 or -1."""
    graph, base, exponent = trace.graph, trace.read(x), trace.read(power)
    found, zero = graph.apply(Op.POW, base, exponent), graph.constant(0)
    if torch.result_type(x, power).is_floating_point:
        return found
    is_unit = graph.apply(Op.EQUAL, graph.apply(Op.ABS, base), graph.constant(1))
    inverse = graph.apply(Op.WHERE, is_unit, found, zero)
    return graph.apply(Op.WHERE, graph.apply(Op.LESS, exponent, zero), inverse, found)


def _divmod(trace: Trace, a: Tensor | float, b: Tensor | float) -> tuple[Codes, Codes]:
    """Work from the exact `fmod`, as torch does: ``1 // 0.1`` is 9, though ``1 / 0.1`` is 10."""
    apply, zero, half = trace.graph.apply, trace.graph.constant(0), trace.graph.constant(0.5)
    x, y = trace.read(a), trace.read(b)
    rest = apply(Op.FMOD, x, y)
    negative = apply(Op.LESS, y, zero)
    opposed = apply(Op.WHERE, negative, apply(Op.LESS, zero, rest), apply(Op.LESS, rest, zero))
    nearly_whole = apply(Op.SUB, apply(Op.DIV, apply(Op.SUB, x, rest), y), opposed)
    below = apply(Op.FLOOR, nearly_whole)
    quotient = apply(Op.ADD, below, apply(Op.LESS, half, apply(Op.SUB, nearly_whole, below)))
    return (
        apply(Op.WHERE, y, quotient, apply(Op.DIV, x, y)),
        apply(Op.WHERE, opposed, apply(Op.ADD, rest, y), rest),
    )


def _pad(trace: Trace, x: Tensor, widths: Sequence[int], value: float = 0) -> Codes:
    codes = torch.from_numpy(trace.read(x))
    return torch.constant_pad_nd(codes, widths, int(trace.read(x.new_full((), value)))).numpy()


def _bmm(trace: Trace, a: Tensor, b: Tensor) -> Codes:
    graph, lefts, rights = trace.graph, trace.read(a), trace.read(b)
    if spans_rows(lefts, axis=0) or spans_rows(rights, axis=0):
        # Each row has its own product. As scalars, the rows' copies of it are merged.
        return graph.sum(graph.apply(Op.MUL, lefts[:, :, None], rights.swapaxes(1, 2)[:, None]))
    return np.stack([_matmul(graph, *pair) for pair in zip(lefts, rights, strict=True)])


_NAMED_ALIKE = (
    "abs add asinh atan cos digamma div erf erfc exp expm1 floor fmod gelu gelu_backward lgamma "
    "log log1p maximum minimum mul sigmoid sigmoid_backward sin sqrt sub tanh tanh_backward "
    "threshold_backward where"
)

RULES: dict[str, Rule] = {
    **{name: _elementwise(Op[name.upper()]) for name in _NAMED_ALIKE.split()},
    "lt": _elementwise(Op.LESS),
    "le": _elementwise(Op.LESS_EQUAL),
    "gt": _swapped(Op.LESS),
    "ge": _swapped(Op.LESS_EQUAL),
    "pow": _pow,
    "floor_divide": lambda *args: _divmod(*args)[0],
    "remainder": lambda *args: _divmod(*args)[1],
    "eq": _elementwise(Op.EQUAL),
    "_to_copy": _convert,
    "constant_pad_nd": _pad,
    "sum": _sum,
    "prod": functools.partial(_fold, Op.MUL),
    "amax": functools.partial(_fold, Op.MAXIMUM),
    "amin": functools.partial(_fold, Op.MINIMUM),
    "cumsum": functools.partial(_scan, Op.ADD),
    "cumprod": functools.partial(_scan, Op.MUL),
    "mm": lambda trace, a, b: _matmul(trace.graph, trace.read(a), trace.read(b)),
    "bmm": _bmm,
    "index": indexing.take,
    "index_put": indexing.put,
}


def _matmul(graph: Graph, a: Codes, b: Codes) -> Codes:
    """Multiply as a layer, as a sum over the rows, or else as scalar operations."""
    if _is_layer(graph, a, b):
        return _layer(graph, a, b)
    if _is_layer(graph, b.T, a.T):
        return _layer(graph, b.T, a.T).T
    tags = tags_of(a).max(0, initial=0)
    aligned = not spans_rows(np.concatenate([a, b.T]), axis=0)
    if aligned and tags.all() and spans_rows(tags, 0) and tags_of(b).max(1).all():
        return _over_rows(graph, a, b, tags)
    return graph.sum(graph.apply(Op.MUL, a[:, None], b.T))


def _is_layer(graph: Graph, sources: Codes, weights: Codes) -> bool:
    """Return whether each line of `sources` is one row's, and the `weights` are shared."""
    by_row = tags_of(sources).any(1).all() and not spans_rows(sources, axis=1)
    return bool(by_row and weights.size) and graph.stage(weights) <= Stage.SHARED


def _layer(graph: Graph, sources: Codes, weights: Codes) -> Codes:
    distinct, places = np.unique(ids_of(sources), axis=0, return_inverse=True)
    matrix = ids_of(weights.T)
    outputs = [graph.node(Op.LINEAR, Stage.ROW, len(matrix), line, matrix) for line in distinct]
    return coded(np.stack(outputs)[places.ravel()], tags_of(sources).max(1, keepdims=True))


def _over_rows(graph: Graph, a: Codes, b: Codes, tags: Codes) -> Codes:
    """This is a layer's weight gradient: the sum over rows of an outer product."""
    lines = ids_of(np.concatenate([a.T, b], axis=1))
    lines = graph.of_one_row(lines[tags == 1], lines[tags == 2])
    size = len(a) * b.shape[1]
    sums = [graph.node(Op.OUTER, Stage.TOTAL, size, *np.split(line, [len(a)])) for line in lines]
    return graph.sum(coded(np.stack(sums, axis=-1))).reshape(len(a), -1)
