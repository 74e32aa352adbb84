"""The rows on which a method or a search validates its choices."""

from dataclasses import dataclass

import numpy as np
import torch

from ppl_mlp.rows import Rows
from ppl_mlp.rows.splits import Indices, Splitter

_MOST_HELD_OUT = 10_000
"""More rows than this are better spent on training.

At an sd of 1 nat a row, they fix a mean log density to ``1 / sqrt(10_000) = 0.01``.
"""


@dataclass(frozen=True, eq=False)
class Validation:
    """Holds the validation rows `given` by the user, or a `fraction` of the training rows.

    Cuts keep a batch's groups whole. Without `shuffle` they keep its order too.
    """

    fraction: float = 0.2
    given: Rows | None = None
    shuffle: bool = True

    def split(self, data: Rows, generator: torch.Generator) -> tuple[Rows, Rows]:
        """Return the rows to train on, and those to validate on."""
        if self.given is not None:
            return data, self.given
        count = min(max(2, round(self.fraction * data.rows)), data.rows - 1, _MOST_HELD_OUT)

        def permute(size: int) -> Indices:
            # A splitter holds out the end of its order, and these are the first rows drawn.
            return np.roll(_permutation(size, generator), -count)

        train, held = self._splitter(data).holdout(count / data.rows, permute)
        if not len(held):
            what = "row" if data.group is None else "group"
            raise ValueError(
                f"A single {what} cannot be split for validation; pass validation=(X, y)."
            )
        return data.take(train), data.take(held)

    def folds(self, data: Rows, count: int, generator: torch.Generator) -> list[tuple[Rows, Rows]]:
        """Return the training and validation rows of each of `count` folds."""
        parts = self._splitter(data).folds(count, lambda size: _permutation(size, generator))
        return [(data.take(train), data.take(held)) for train, held in parts]

    def _splitter(self, data: Rows) -> Splitter:
        groups = None if data.group is None else data.group.numpy(force=True)
        return Splitter(data.rows, self.shuffle, groups)


def _permutation(size: int, generator: torch.Generator) -> Indices:
    return torch.randperm(size, generator=generator).numpy(force=True)
