"""Minibatches of rows, and the default step budget of the gradient methods."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_mlp._internal.settings import Auto, Count, Positive, settings
from ppl_mlp.density import Target

Batches = Iterator[Tensor | None]
"""An endless iterator over each step's row indices, where None means all the rows."""

LARGE_BATCH = 4096
"""The default batch size of a costly model. A heuristic: larger is less noisy, but slower."""
_COSTLY = 2e8
"""The rows times weights above which a model is costly, and is minibatched. A heuristic."""
_WIDE_BATCH, _WIDE_EPOCHS, _WIDE_STEPS, _WIDE_LEARNING_RATE = 128, 20, 2000, 0.001
"""The defaults of a wide network. The batch size is that of Blundell et al. 2015 on MNIST, and the
rate is Adam's default. The length, the greater of the epochs and the steps, is a heuristic.
"""
_WIDE_NON_CENTRED_RATE = 0.01
"""Under learned scales the coordinates are standard normal, so far larger than the weights."""


def is_costly(target: Target) -> bool:
    """Return whether thousands of full-batch steps would take too long."""
    return target.program.wide or target.rows * target.dim > _COSTLY


class Budget(NamedTuple):
    steps: int
    learning_rate: float
    batch_size: int
    """This never exceeds the number of rows."""


@settings
class GradientMethod:
    """The options of a method that takes gradient steps."""

    steps: Count | Auto = "auto"
    epochs: Count | None = None
    learning_rate: Positive | Auto = "auto"
    batch_size: Count | Auto | None = "auto"

    def __post_init__(self) -> None:
        if self.epochs is not None and self.steps != "auto":
            raise ValueError("Got both `steps` and `epochs`; give one of them.")

    def _budget(
        self, target: Target, steps: int, learning_rate: float, batch_size: int | None = None
    ) -> Budget:
        """Resolve the options. The arguments replace ``"auto"`` unless the network is wide."""
        if target.program.wide:
            non_centred, batch_size = target.program.learns_prior, _WIDE_BATCH
            learning_rate = _WIDE_NON_CENTRED_RATE if non_centred else _WIDE_LEARNING_RATE
        elif is_costly(target):
            batch_size = batch_size or LARGE_BATCH
        batch_size = batch_size if self.batch_size == "auto" else self.batch_size
        batch_size = min(batch_size or target.rows, target.rows)
        epoch = target.rows // batch_size
        if self.epochs is not None:
            steps = self.epochs * epoch
        elif self.steps != "auto":
            steps = self.steps
        elif target.program.wide:
            steps = max(_WIDE_STEPS, _WIDE_EPOCHS * epoch)
        rate = learning_rate if self.learning_rate == "auto" else self.learning_rate
        return Budget(steps, rate, batch_size)


def batches(rows: int, size: int | None, generator: torch.Generator) -> Batches:
    """Yield shuffled batches of row indices, dropping each epoch's incomplete last batch."""
    if size is None or size >= rows:
        yield from itertools.repeat(None)
        return
    while True:
        yield from torch.randperm(rows, generator=generator)[: rows - rows % size].split(size)


def normals(target: Target, steps: int, count: int, generator: torch.Generator) -> Any:
    """Return an iterable of `steps` standard normal tensors, each ``(count, dim)``.

    For a wide network, drawing them would cost more than the gradient. They are then windows on one
    long draw, at distinct offsets, so that no coordinate gets the same number twice. Each
    coordinate also has a random sign of its own. Without it, overlapping windows would have nearly
    the same sum over a run of weights, and the noise in a unit's pre-activation would persist.
    """
    if not target.program.wide:
        return torch.randn(steps, count, target.dim, generator=generator).to(target.x)
    # The 64 is a heuristic: more slack spreads the offsets further, for a longer draw.
    slack = 64 * steps * count
    pool = torch.randn(target.dim + slack, generator=generator).to(target.x)
    offsets = torch.randperm(slack, generator=generator)[: steps * count].reshape(steps, count)
    signs = torch.randn(target.dim, generator=generator).to(target.x).sign_()
    windows = ([pool[at : at + target.dim] for at in row] for row in offsets.tolist())
    return (torch.stack(row).mul_(signs) for row in windows)
