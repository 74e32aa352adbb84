"""Minibatches of rows, random numbers, and the options that the gradient methods share."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_mlp._internal.settings import Auto, Count, Positive, known, settings
from ppl_mlp.density import Target
from ppl_mlp.inference.method import BuiltIn

Batches = Iterator[Tensor | None]
"""An endless iterator over each step's row indices, where None means all the rows."""
ALL_ROWS: Batches = itertools.repeat(None)


class Budget(NamedTuple):
    steps: int
    batch_size: int
    """This never exceeds the number of rows."""


@settings
class GradientMethod(BuiltIn):
    """The options of a method that takes gradient steps."""

    steps: Count | Auto | None = "auto"
    epochs: Count | None = None
    learning_rate: Positive | Auto | None = "auto"
    batch_size: Count | Auto | None = "auto"

    def __post_init__(self) -> None:
        if self.epochs is not None and self.steps not in ("auto", None):
            raise ValueError("Got both `steps` and `epochs`; give one of them.")

    def budget(self, rows: int) -> Budget:
        """Count the resolved options in steps and rows, for a table of so many `rows`."""
        size = min(known(self.batch_size) or rows, rows)
        return Budget(known(self.steps) or (self.epochs or 1) * (rows // size), size)

    @property
    def _rate(self) -> float:
        return known(self.learning_rate) or 0.0


def batches(rows: int, size: int | None, generator: torch.Generator) -> Batches:
    """Yield shuffled batches of row indices, dropping each epoch's incomplete last batch."""
    while size is not None and size < rows:
        yield from torch.randperm(rows, generator=generator)[: rows - rows % size].split(size)
    yield from ALL_ROWS


def normals(
    target: Target, steps: int, count: int, generator: torch.Generator, *, reuse: bool
) -> Iterable[Tensor]:
    """Return an iterable of `steps` standard normal tensors, each ``(count, dim)``.

    With `reuse` they are windows on one long draw, at distinct offsets, so that no coordinate gets
    the same number twice. Each coordinate also has a random sign of its own. Without that,
    overlapping windows would have nearly the same sum over a run of weights, and the noise in a
    unit's pre-activation would persist.
    """
    if not reuse:
        return torch.randn(steps, count, target.dim, generator=generator).to(target.x)
    # The 64 is a heuristic: more slack spreads the offsets further, for a longer draw.
    slack = 64 * steps * count
    pool = torch.randn(target.dim + slack, generator=generator).to(target.x)
    offsets = torch.randperm(slack, generator=generator)[: steps * count].reshape(steps, count)
    signs = torch.randn(target.dim, generator=generator).to(target.x).sign_()
    windows = ([pool[at : at + target.dim] for at in row] for row in offsets.tolist())
    return (torch.stack(row).mul_(signs) for row in windows)
