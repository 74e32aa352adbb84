"""The configuration and the result type that all optimisers share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_mlp._internal.progress import Progress
from ppl_mlp.density import Target
from ppl_mlp.inference.optim.batches import Batches

Callback = Callable[[Tensor, int], bool]
"""A callback takes the positions and the number of steps so far, and returns True to stop."""


@dataclass(frozen=True)
class OptimizerConfig:
    """The settings for maximising `target`'s log density over the coordinate indices `moving`."""

    target: Target
    moving: Tensor
    steps: int
    generator: torch.Generator
    progress: Progress = Progress(enabled=False)
    learning_rate: float | None = None
    """If None, gradient descent uses 1 / lambda_max, from the Hessian's largest eigenvalue."""
    batch_size: int | None = None
    tau: float = torch.inf
    callback: Callback | None = None

    @property
    def block_length(self) -> int:
        """The number of first-order steps between callbacks: an epoch, and at least 10.

        Without a callback, the steps run in blocks of 100. Both numbers are heuristics that
        amortise the overhead of a block.
        """
        if self.callback is None:
            return 100
        return max(10, self.target.rows // (self.batch_size or self.target.rows))

    def batches(self) -> Batches:
        return Batches(self.target.rows, self.batch_size, self.generator)

    def mask(self, like: Tensor) -> Tensor:
        return like.new_zeros(self.target.dim).index_fill(0, self.moving, 1.0)

    def stops(self, positions: Tensor, steps: int) -> bool:
        return self.callback is not None and self.callback(positions, steps)


class OptimizeResult(NamedTuple):
    positions: Tensor
    history: Tensor
    """The log density of the batch's first position at each step, as ``(steps,)``."""


Optimizer = Callable[[OptimizerConfig, Tensor], OptimizeResult]


def stay(config: OptimizerConfig, positions: Tensor) -> OptimizeResult:
    """Take no steps."""
    return OptimizeResult(positions, config.target.value_and_grad(positions[:1])[0])


def one_at_a_time(
    optimize: Callable[[OptimizerConfig, Tensor], tuple[Tensor, list[float]]],
) -> Optimizer:
    """Turn an optimiser of one ``(dim,)`` position into one that loops over a batch of them."""

    def each(config: OptimizerConfig, positions: Tensor) -> OptimizeResult:
        ends = [optimize(config, position) for position in config.progress(positions, "optimising")]
        optima, histories = zip(*ends, strict=True)
        return OptimizeResult(torch.stack(optima), torch.tensor(histories[0]).double())

    return each
