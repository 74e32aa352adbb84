"""Minibatches of rows, and the options that the gradient methods share."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_mlp._internal.settings import Auto, Count, Positive, known, settings
from ppl_mlp.inference.method import BuiltIn
from ppl_mlp.rows import Rows

_HEAVY = 3.0
"""A row is heavy if it counts for this many average rows, so copies add at most a third."""


class Batches(Iterator[Tensor | None]):
    """Yields each step's row indices without end, or None if a step reads all the rows.

    Each epoch is shuffled anew, and its incomplete last batch is dropped. The first `dealt` rows
    go to its batches in turn, so that neighbours among them never share one.
    """

    def __init__(
        self, rows: int, size: int | None, generator: torch.Generator | None, dealt: int = 0
    ) -> None:
        self.size = size if size is not None and size < rows else None
        self._rows, self._generator, self._dealt = rows, generator, dealt
        self._left = torch.empty(0, self.size or 0, dtype=torch.long)

    def __next__(self) -> Tensor | None:
        return self.take(1)[0] if self.size else None

    def take(self, steps: int) -> Tensor:
        """Return the next `steps` minibatches, as ``(steps, size)``."""
        assert self.size
        if (lacking := steps - len(self._left)) > 0:
            each = self._rows // self.size
            epochs = [self._epoch(each, self.size) for _ in range(math.ceil(lacking / each))]
            rows = torch.cat([self._left.flatten().to(epochs[0]), *epochs])
            self._left = rows.view(-1, self.size)
        taken, self._left = self._left[:steps], self._left[steps:]
        return taken

    def _epoch(self, batches: int, size: int) -> Tensor:
        order = self._dealt + torch.randperm(self._rows - self._dealt, generator=self._generator)
        if not self._dealt:
            return order[: batches * size]
        order = torch.cat([torch.arange(self._dealt), order])[: batches * size]
        shuffled = torch.randperm(batches, generator=self._generator)
        return order.view(size, batches).T[shuffled].ravel()


def with_heavy_rows_split(data: Rows, size: int) -> tuple[Rows, int]:
    """Split each row that would dominate a minibatch into copies that share its weight.

    The likelihood stays the same. The copies come first, and their number is returned too. A row
    has at most one for each batch of `size` in an epoch.
    """
    factors = [each for each in (data.weight, data.trials, data.precision) if each is not None]
    influence = math.prod(factors, start=torch.ones(data.rows))
    copies = (influence / (_HEAVY * influence.mean())).ceil().clamp(1, max(1, data.rows // size))
    if (copies == 1).all():
        return data, 0
    order = copies.argsort(descending=True, stable=True)
    weight = (1.0 if data.weight is None else data.weight) / copies.to(data.x)
    split = data._replace(weight=weight).take(order.repeat_interleave(copies[order].long()))
    return split, int(copies[copies > 1].sum())


ALL_ROWS = Batches(0, None, None)


class IndependentBatches(Batches):
    """Draws every row with replacement, so that one step's noise says nothing of the next one's."""

    def take(self, steps: int) -> Tensor:
        assert self.size
        return torch.randint(self._rows, (steps, self.size), generator=self._generator)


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
        steps = known(self.steps)
        return Budget((self.epochs or 1) * (rows // size) if steps is None else steps, size)

    @property
    def _rate(self) -> float:
        return known(self.learning_rate) or 0.0
