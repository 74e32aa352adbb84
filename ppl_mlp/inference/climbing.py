"""What every optimiser is handed, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_mlp.inference.batches import Batches, batches
from ppl_mlp.progress import Progress
from ppl_mlp.target import Target

Watcher = Callable[[Tensor, int], bool]
"""Is shown the positions and the steps taken so far, and says whether to stop."""


@dataclass(frozen=True)
class Climb:
    """Up `target`'s log density, along the coordinates `moving`."""

    target: Target
    moving: Tensor
    steps: int
    generator: torch.Generator
    progress: Progress = Progress(enabled=False)
    learning_rate: float | None = None
    """None has plain gradient steps take it from the curvature."""
    batch_size: int | None = None
    tau: float = torch.inf
    watcher: Watcher | None = None

    @property
    def full_batch(self) -> bool:
        return self.batch_size is None or self.batch_size >= self.target.rows

    @property
    def stride(self) -> int:
        """The steps of a first-order optimiser between two showings: at least an epoch."""
        if self.watcher is None:
            return 100
        return max(10, self.target.rows // (self.batch_size or self.target.rows))

    def batches(self) -> Batches:
        return batches(self.target.rows, self.batch_size, self.generator)

    def mask(self, like: Tensor) -> Tensor:
        return like.new_zeros(self.target.dim).index_fill(0, self.moving, 1.0)

    def stops(self, positions: Tensor, steps: int) -> bool:
        return self.watcher is not None and self.watcher(positions, steps)


class Climbed(NamedTuple):
    positions: Tensor
    history: Tensor
    """The first position's log density at each step."""


Optimizer = Callable[[Climb, Tensor], Climbed]


def one_at_a_time(optimize: Callable[[Climb, Tensor], tuple[Tensor, list[float]]]) -> Optimizer:
    """An optimiser of a batch of positions, from one of a single position."""

    def each(climb: Climb, positions: Tensor) -> Climbed:
        ends = [optimize(climb, position) for position in climb.progress(positions, "optimising")]
        return Climbed(torch.stack([end for end, _ in ends]), torch.tensor(ends[0][1]).double())

    return each
