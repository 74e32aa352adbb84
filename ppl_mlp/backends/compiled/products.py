"""Matrix products, as a layer, as a sum over the rows, or else as scalar operations."""

import numpy as np

from ppl_mlp.backends.compiled.graph import Codes, Graph, Stage, coded, ids_of, spans_rows, tags_of
from ppl_mlp.backends.compiled.operations import Op


def matmul(graph: Graph, a: Codes, b: Codes) -> Codes:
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
