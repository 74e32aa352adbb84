"""What every inference method is."""

from typing import Protocol, runtime_checkable

import torch

from ppl_mlp.inference.results import Approximation
from ppl_mlp.progress import Progress
from ppl_mlp.target import Target


@runtime_checkable
class Method(Protocol):
    """Anything with this one operation works in `fit` and `compare`."""

    def run(
        self, target: Target, *, generator: torch.Generator, progress: Progress
    ) -> Approximation | torch.Tensor:
        """Approximate the posterior of `target`, taking all randomness from `generator`.

        Returns `Draws`, or just their positions as a ``(chains, draws, dim)`` tensor.
        """


def draw_seed(generator: torch.Generator) -> int:
    return int(torch.randint(2**31, (), generator=generator))
