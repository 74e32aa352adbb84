"""The protocol that every inference method implements."""

from typing import Protocol, runtime_checkable

import torch

from ppl_mlp._internal.progress import Progress
from ppl_mlp.density import Program, Target
from ppl_mlp.inference.results import Approximation
from ppl_mlp.models.requirements import Requirement


@runtime_checkable
class Method(Protocol):
    """Any object with this `run` method works in `fit` and `compare`."""

    def run(
        self, target: Target, *, generator: torch.Generator, progress: Progress
    ) -> Approximation | torch.Tensor:
        """Approximate the posterior of `target`, taking all randomness from `generator`.

        Returns `Draws`, or just their positions as a ``(chains, draws, dim)`` tensor.
        """


def draw_seed(generator: torch.Generator) -> int:
    return int(torch.randint(2**31, (), generator=generator))


def refuse_unsuited(method: Method, program: Program) -> None:
    """Refuse a model that lacks what the method requires: by default, a proper prior."""
    unmet = program.unmet()
    requires: tuple[Requirement, ...] = getattr(method, "_requires", ("a proper prior",))
    for requirement in requires:
        if requirement in unmet:
            raise ValueError(
                f"{type(method).__name__} needs {requirement}, and {unmet[requirement]}"
            )
