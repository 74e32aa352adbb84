"""The protocol that every inference method implements, and what the built-in ones add to it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Protocol, Self, runtime_checkable

import torch

from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.requirements import Requirement
from ppl_mlp.density import Program, Target
from ppl_mlp.inference.results import Approximation
from ppl_mlp.inference.traits import Traits


@runtime_checkable
class Method(Protocol):
    """Any object with this `run` method works in `fit` and `compare`."""

    def run(
        self, target: Target, *, generator: torch.Generator, progress: Progress
    ) -> Approximation | torch.Tensor:
        """Approximate the posterior of `target`, taking all randomness from `generator`.

        Returns `Draws`, or just their positions as a ``(chains, draws, dim)`` tensor.
        """


class Remedies(NamedTuple):
    """A method's own advice, which the diagnosis quotes."""

    smaller_steps: str | None = None
    """The setting that cures divergences, as a user would write it."""
    more_mixing: str | None = None
    """A sentence on what to do if the chains disagree."""


class BuiltIn(ABC):
    """A dataclass of options, whose ``"auto"`` values are resolved before its algorithm runs."""

    requires: ClassVar[tuple[Requirement, ...]] = ("a proper prior",)
    """A model that lacks one of these is refused."""

    def run(
        self, target: Target, *, generator: torch.Generator, progress: Progress
    ) -> Approximation:
        return self.resolved(Traits.of(target))._run(target, generator, progress)

    def resolved(self, traits: Traits) -> Self:
        """Return this method with the values that its rule in `defaults` gives for `traits`."""
        return self.replaced(self._defaults(traits))

    def replaced(self, options: Mapping[str, object]) -> Self:
        """Return a copy with these `options`. A user's subclass may have its own `__init__`."""
        other = copy.copy(self)
        vars(other).update({name: new for name, new in options.items() if name in vars(self)})
        return other

    @property
    def remedies(self) -> Remedies:
        return Remedies()

    def _defaults(self, traits: Traits) -> Mapping[str, object]:
        return {}

    @abstractmethod
    def _run(self, target: Target, generator: torch.Generator, progress: Progress) -> Approximation:
        """Run the algorithm. Options that its trial fits decide go in the result's `chosen`."""


def draw_seed(generator: torch.Generator) -> int:
    return int(torch.randint(2**31, (), generator=generator))


def refuse_unsuited(method: Method, program: Program) -> None:
    """Refuse a model that lacks what the method requires: by default, a proper prior."""
    for requirement in (method if isinstance(method, BuiltIn) else BuiltIn).requires:
        if why := program.unmet.get(requirement):
            raise ValueError(f"{type(method).__name__} needs {requirement}, and {why}")
