"""Torch's dtypes on a tape, which holds truth values and whole numbers as floats."""

from typing import Any

import torch

from ppl_mlp.backends.compiled.graph import Codes, Graph
from ppl_mlp.backends.compiled.operations import Op

INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
KNOWN = (torch.bool, *INTEGERS, torch.float32, torch.float64)
EXACT_IN_SINGLE = 2**24
"""Single precision holds every whole number up to this."""


def converted(graph: Graph, codes: Codes, source: torch.dtype, dtype: torch.dtype) -> Codes:
    """Return the codes after a cast. A cast to a narrow integer must still be `wrapped`."""
    zero = graph.constant(0)
    if dtype == source or source == torch.bool:
        return codes
    if dtype == torch.bool:
        return _nonzero(graph, codes)
    if dtype == torch.float32:
        exact = source in INTEGERS and graph.bound(codes) <= EXACT_IN_SINGLE
        return codes if exact else graph.apply(Op.COPY, codes)
    if dtype == torch.float64 or source in INTEGERS:
        return codes
    size = graph.apply(Op.FLOOR, graph.apply(Op.ABS, codes))
    negative = graph.apply(Op.LESS, codes, zero)
    return graph.apply(Op.WHERE, negative, graph.apply(Op.SUB, zero, size), size)


def wrapped(graph: Graph, codes: Codes, dtype: torch.dtype) -> Codes:
    """Bring exact results into the range of `dtype`: True + True is True, and integers overflow."""
    if dtype == torch.bool and graph.bound(codes) > 1:
        return _nonzero(graph, codes)
    if dtype not in INTEGERS or dtype == torch.int64:
        return codes
    limits = torch.iinfo(dtype)
    if dtype.is_signed and graph.bound(codes) <= limits.max:
        return codes
    lowest, period = graph.constant(-0.5 if dtype.is_signed else 0), graph.constant(2**limits.bits)
    share = graph.apply(Op.DIV, codes, period)
    turns = graph.apply(Op.FLOOR, graph.apply(Op.SUB, share, lowest))
    return graph.apply(Op.SUB, codes, graph.apply(Op.MUL, turns, period))


def overflowed(value: object, dtype: Any) -> object:
    """Return an operand as torch reads it: beside uint8, the Python integer -3 is 253."""
    if dtype in INTEGERS and isinstance(value, int):
        return int(torch.tensor(value).to(dtype))
    return value


def _nonzero(graph: Graph, codes: Codes) -> Codes:
    zero = graph.constant(0)
    return graph.apply(Op.EQUAL, graph.apply(Op.EQUAL, codes, zero), zero)
