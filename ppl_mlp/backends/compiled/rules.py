"""How each basic ATen operation adds to the graph.

A rule takes the trace and the operation's arguments, and returns the codes of the result's
elements, in order and in any shape.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ppl_mlp.backends.compiled import indexing
from ppl_mlp.backends.compiled.graph import Codes
from ppl_mlp.backends.compiled.operations import Op
from ppl_mlp.backends.compiled.products import matmul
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
    graph, codes = trace.graph, trace.read(x)
    zero = graph.constant(0.0)
    if dtype == torch.bool and x.dtype != dtype:
        return graph.apply(Op.EQUAL, graph.apply(Op.EQUAL, codes, zero), zero)
    if dtype is None or dtype.is_floating_point or not x.is_floating_point():
        rounds = (x.dtype, dtype) == (torch.float64, torch.float32)
        return graph.apply(Op.COPY, codes) if rounds else codes
    size = graph.apply(Op.FLOOR, graph.apply(Op.ABS, codes))
    negative = graph.apply(Op.LESS, codes, zero)
    return graph.apply(Op.WHERE, negative, graph.apply(Op.SUB, zero, size), size)


def _pad(trace: Trace, x: Tensor, widths: Sequence[int], value: float = 0) -> Codes:
    codes = torch.from_numpy(trace.read(x))
    return torch.constant_pad_nd(codes, widths, int(trace.read(value))).numpy()


def _bmm(trace: Trace, a: Tensor, b: Tensor) -> Codes:
    pairs = zip(trace.read(a), trace.read(b), strict=True)
    return np.stack([matmul(trace.graph, left, right) for left, right in pairs])


_NAMED_ALIKE = (
    "abs asinh atan cos digamma erf erfc exp expm1 floor lgamma log log1p maximum minimum mul pow "
    "sigmoid sigmoid_backward sin sqrt tanh tanh_backward where add sub div gelu gelu_backward"
)

RULES: dict[str, Rule] = {
    **{name: _elementwise(Op[name.upper()]) for name in _NAMED_ALIKE.split()},
    "lt": _elementwise(Op.LESS),
    "le": _elementwise(Op.LESS_EQUAL),
    "threshold_backward": _elementwise(Op.THRESHOLD_BACKWARD),
    "eq": _elementwise(Op.EQUAL),
    "_to_copy": _convert,
    "constant_pad_nd": _pad,
    "sum": _sum,
    "prod": functools.partial(_fold, Op.MUL),
    "amax": functools.partial(_fold, Op.MAXIMUM),
    "amin": functools.partial(_fold, Op.MINIMUM),
    "cumsum": functools.partial(_scan, Op.ADD),
    "cumprod": functools.partial(_scan, Op.MUL),
    "mm": lambda trace, a, b: matmul(trace.graph, trace.read(a), trace.read(b)),
    "bmm": _bmm,
    "index": indexing.take,
    "index_put": indexing.put,
}
