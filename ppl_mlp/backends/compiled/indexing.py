"""Reading, writing and adding at indices, which may depend on a row's data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_mlp.backends.compiled.graph import Codes, Stage, coded, ids_of, spans_rows, tags_of
from ppl_mlp.backends.compiled.operations import Op
from ppl_mlp.backends.compiled.trace import Trace
from ppl_mlp.density.recording import RecordingError

_index = torch.ops.aten.index


def _locate(trace: Trace, shape: Sequence[int], indices: Sequence[Any]) -> tuple[Codes, ...]:
    """Return `base`, `offsets` and `choice`, of which only the last depends on the data.

    Each indexed element lies at ``base + offsets[choice]`` in the flattened tensor.
    """
    graph, positions = trace.graph, torch.arange(int(np.prod(shape))).view(shape)
    varying = [dim for dim, index in enumerate(indices) if trace.varies(index)]
    if any(indices[dim].dtype in (torch.bool, torch.uint8) for dim in varying):
        raise RecordingError("selects elements by a mask, as `x[mask]` does")
    fixed = [torch.zeros_like(i) if dim in varying else i for dim, i in enumerate(indices)]
    base, offsets = _index(positions, fixed).numpy(), np.zeros(1, np.int64)
    choice = np.zeros_like(base)
    for dim in varying:
        # Indexing a tensor of the index's own codes broadcasts them to the result's shape.
        codes = torch.from_numpy(trace.read(indices[dim]))
        holder = codes.flatten().expand(*shape[:dim], *shape[dim + 1 :], -1).movedim(-1, dim)
        own = torch.arange(codes.numel()).view(codes.shape)
        index = _index(holder, [*fixed[:dim], own, *fixed[dim + 1 :]]).numpy()
        size, zero = graph.constant(shape[dim]), graph.constant(0)
        from_end = graph.apply(Op.LESS, index, zero)
        index = graph.apply(Op.WHERE, from_end, graph.apply(Op.ADD, index, size), index)
        if len(offsets) > 1:
            index = graph.apply(Op.ADD, graph.apply(Op.MUL, choice, size), index)
        choice = index
        offsets = np.add.outer(offsets, np.arange(shape[dim]) * positions.stride(dim)).ravel()
    return base, offsets, choice


def _if_chosen(trace: Trace, choice: Codes, count: int, values: Codes) -> Codes:
    """Return `values` where their last axis is the `choice`, and 0 elsewhere."""
    graph = trace.graph
    chosen = graph.apply(Op.EQUAL, choice[..., None], graph.constant(np.arange(count)))
    return graph.apply(Op.WHERE, chosen, values, graph.constant(0))


def take(trace: Trace, source: Tensor, indices: Sequence[Any]) -> Codes:
    graph, (base, offsets, choice) = trace.graph, _locate(trace, source.shape, indices)
    candidates = trace.read(source).ravel()[base[..., None] + offsets]
    if len(offsets) == 1:
        return candidates[..., 0]
    if not tags_of(choice).all() or graph.stage(candidates) > Stage.SHARED:
        return graph.sum(_if_chosen(trace, choice, len(offsets), candidates))
    lines = ids_of(np.column_stack([choice.ravel(), candidates.reshape(choice.size, -1)]))
    distinct, places = np.unique(lines, axis=0, return_inverse=True)
    found = np.empty(len(distinct), np.int64)
    for index in np.unique(distinct[:, 0]):
        own = distinct[:, 0] == index
        found[own] = graph.node(Op.GATHER, Stage.ROW, own.sum(), index[None], distinct[own, 1:])
    if graph.stage(candidates) == Stage.CONSTANT:
        graph.bounds |= dict.fromkeys(found.tolist(), graph.bound(candidates))
    return coded(found[places.reshape(choice.shape)], tags_of(choice))


def put(
    trace: Trace, into: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False
) -> Codes:
    """Add or assign `values` at the `indices`. Of assignments to one place, the last stands."""
    graph, (base, offsets, choice) = trace.graph, _locate(trace, into.shape, indices)
    result, terms = trace.read(into).ravel(), trace.read(values)
    if not base.size:
        return result
    trailing = terms.shape[max(0, terms.ndim - base.ndim) :]
    terms = np.broadcast_to(terms.reshape(trailing), base.shape)
    if not accumulate and len(offsets) == 1:
        result[base.ravel()] = terms.ravel()
        return result
    if not accumulate:
        for start, chosen, term in zip(base.flat, choice.flat, terms.flat, strict=True):
            hit = graph.apply(Op.EQUAL, np.asarray(chosen), graph.constant(np.arange(len(offsets))))
            places = start + offsets
            result[places] = graph.apply(Op.WHERE, hit, np.asarray(term), result[places])
        return result
    bases, choice, terms = _by_base(base.ravel(), choice.ravel(), terms.ravel())
    if len(offsets) == 1:
        sums = graph.sum(terms)[:, None]
    elif spans_rows(choice, axis=1):
        lines = zip(choice, terms, strict=True)
        sums = np.stack([_scattered(trace, *line, len(offsets)) for line in lines])
    else:
        sums = graph.sum(_if_chosen(trace, choice, len(offsets), terms[..., None]).swapaxes(1, 2))
    places = bases[:, None] + offsets
    result[places] = graph.apply(Op.ADD, result[places], sums)
    return result


def _by_base(base: Codes, choice: Codes, terms: Codes) -> tuple[Codes, Codes, Codes]:
    """Return the distinct bases, and a zero-padded line of choices and of terms for each."""
    order = base.argsort(kind="stable")
    bases, starts, counts = np.unique(base[order], return_index=True, return_counts=True)
    table = np.zeros((2, len(bases), counts.max()), np.int64)
    lines = np.repeat(np.arange(len(bases)), counts)
    table[:, lines, np.arange(len(base)) - starts[lines]] = choice[order], terms[order]
    return bases, table[0], table[1]


def _scattered(trace: Trace, choice: Codes, terms: Codes, count: int) -> Codes:
    """Sum the rows' `terms` into `count` totals, each into the one of its `choice`."""
    graph, tags, pairs = trace.graph, tags_of(choice), ids_of(np.column_stack([choice, terms]))
    pairs = graph.of_one_row(pairs[tags == 1], pairs[tags == 2], strays=terms[tags == 0])
    sums = [graph.node(Op.SCATTER, Stage.TOTAL, count, *pair[:, None]) for pair in pairs]
    return graph.sum(coded(np.stack(sums, axis=-1)))
