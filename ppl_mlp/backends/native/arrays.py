"""The arrays that kernels read."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ppl_mlp.backends.native.simd import TILE
from ppl_mlp.rows import Rows

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Reals = NDArray[Any]
"""An array in either precision."""
Table = NDArray[Any]
Record = np.record


def record(whole: str, real: str = "") -> np.dtype[Any]:
    """Return the dtype of a table's rows, from the names of its integer and real fields."""
    fields = [(name, "i8") for name in whole.split()]
    return np.dtype(fields + [(name, "f8") for name in real.split()])


def aligned_zeros(*shape: int, dtype: type = np.float32) -> Reals:
    """Return zeros that start on a cache line, as torch's arrays do and NumPy's do not."""
    zeros = torch.empty(shape, dtype=getattr(torch, np.dtype(dtype).name)).numpy()
    zeros.fill(0)
    return zeros


def runs(places: NDArray[np.int64]) -> Iterator[tuple[int, int, int]]:
    """Yield the index, the first place and the length of each run of consecutive `places`."""
    starts = np.flatnonzero(np.diff(places, prepend=-2) != 1)
    return zip(starts, places[starts], np.diff(starts, append=len(places)), strict=True)


def observed(batch: Rows) -> dict[str, Tensor]:
    """Return the targets and each row option that a likelihood may read, with the weights last."""
    others = batch._replace(x=None, group=None, outside=None, unseen=None, weight=None)._asdict()
    weight = batch.x.new_ones(batch.rows) if batch.weight is None else batch.weight
    return {name: each for name, each in others.items() if each is not None} | {"weight": weight}


def tiled_rows(blocks: Sequence[Reals], dtype: type = np.float32) -> Reals:
    """Join `blocks` of one or more columns as ``(tiles, columns, TILE)``, padded with zeros."""
    blocks = [each if each.ndim == 2 else each[:, None] for each in blocks]
    rows, column = len(blocks[0]), 0
    data = aligned_zeros(math.ceil(rows / TILE), sum(b.shape[1] for b in blocks), TILE, dtype=dtype)
    whole, rest = divmod(rows, TILE)
    for values in blocks:
        width = values.shape[1]
        by_row = data[:, column : column + width].transpose(0, 2, 1)
        by_row[:whole] = values[: whole * TILE].reshape(whole, TILE, width)
        by_row[whole:, :rest] = values[whole * TILE :]
        column += width
    return data
