"""Minibatches of rows."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

Batches = Iterator[Tensor | None]
"""Without end: the indices of each step's rows, or None for all."""


def batches(rows: int, size: int | None, generator: torch.Generator) -> Batches:
    """Shuffled batches of one size. The few rows left over wait for another shuffle."""
    if size is None or size >= rows:
        yield from itertools.repeat(None)
        return
    while True:
        yield from torch.randperm(rows, generator=generator)[: rows - rows % size].split(size)
