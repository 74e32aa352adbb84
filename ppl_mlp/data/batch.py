"""Encoded rows, as a model sees them."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ppl_mlp._internal.nested import map_tensors


class Batch(NamedTuple):
    """A batch holds every per-row tensor, so that all of them are sliced alike.

    Attributes:
        x: The inputs, as ``(rows, inputs)``.
        y: The targets, as ``(rows,)`` or ``(rows, outputs)``. Rows to predict have None.
        group: An integer for each row. Rows that share one stay on one side of any split.
        outside: For rows to predict, whether each lies beyond the training rows.
        weight: Multiplies the log likelihood of each row, or of each of its targets.
        offset: Adds to the network's first output, and is in that output's units.
        censored: 1 where the true target is above `y`, -1 where it is below, and else 0.
        unseen: For rows to predict, ``(rows, categories)``: a hash of each level that the training
            rows lacked, and 0 for any other.
        trials: The number of trials whose successes `y` counts.
        precision: Divides the variance of the row's noise.
    """

    x: Tensor
    y: Any = None
    group: Tensor | None = None
    outside: Tensor | None = None
    weight: Tensor | None = None
    offset: Tensor | None = None
    censored: Tensor | None = None
    unseen: Tensor | None = None
    trials: Tensor | None = None
    precision: Tensor | None = None

    @property
    def rows(self) -> int:
        return len(self.x)

    @property
    def densities(self) -> Any:
        """Return how many densities each row counts as. A censored row gives a probability."""
        count = 1.0 if self.weight is None else self.weight.reshape(self.rows, -1).mean(1)
        return count if self.censored is None else count * (self.censored == 0)

    @property
    def conditions(self) -> list[Tensor]:
        """Return whatever a row's distribution depends on, besides its inputs."""
        return [each for each in (self.offset, self.trials, self.precision) if each is not None]

    def take(self, rows: Any) -> Self:
        """Return the rows that a slice or a tensor of indices selects, or all for None."""
        if rows is None:
            return self
        fields: Any = (None if field is None else field[rows] for field in self)
        return type(self)(*fields)

    def to(self, like: Tensor | torch.dtype) -> Self:
        """Return the batch with its floating-point fields in a dtype, or in that of a tensor."""
        return map_tensors(lambda each: each.to(like) if each.is_floating_point() else each, self)
