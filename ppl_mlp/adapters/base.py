"""What every kind of model must do, and the problem that it makes of a user's rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import pandas as pd

from ppl_mlp.density import MLPProgram, Program, Target
from ppl_mlp.density.program import Model
from ppl_mlp.density.target import Start
from ppl_mlp.density.validation import Validation
from ppl_mlp.diagnostics.diagnosis import Diagnosis
from ppl_mlp.encoding.extent import Extent
from ppl_mlp.encoding.inputs import NO_ENCODING, Encoding
from ppl_mlp.encoding.options import RowEncoding
from ppl_mlp.inference.method import Method
from ppl_mlp.inference.results import Approximation
from ppl_mlp.io.values import ParseOptions
from ppl_mlp.models.mlp import MLP
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows import Rows

Parts = Mapping[str, Any]
"""The contents of a saved fit, by the keys in docs/format.md."""


@dataclass(frozen=True, eq=False)
class Preparation:
    """Holds the options of `fit` that say how to encode the rows, and how to validate on them."""

    options: RowEncoding = RowEncoding()
    standardize: bool | None = None
    whiten: bool = False
    squash: bool | None = None
    validation: Any = 0.2
    shuffle: bool = True
    test: Any = None
    """If this or `validation` is ``(X, y)``, a likelihood is chosen that allows those targets."""
    left_out: Mapping[Hashable, str] = field(default_factory=dict)
    parse_options: ParseOptions = ParseOptions()
    """This and `left_out` carry over from a whole table to each of its splits."""

    @property
    def scaling(self) -> dict[str, Any]:
        standardize = self.standardize is None or self.standardize
        return {"standardize": standardize, "whiten": self.whiten, "squash": bool(self.squash)}


@dataclass(frozen=True, eq=False)
class Problem:
    """A user's model and data, checked and encoded, ready for any method."""

    adapter: "Adapter"
    model: Any
    """The model as the user should see it: resolved, and in their units."""
    program: Program
    data: Rows
    account: str
    encoding: Encoding = NO_ENCODING
    extent: Extent | None = None
    given: Rows = Rows()
    """The user's own rows behind `data`."""
    reasons: tuple[str, ...] = ()
    """A sentence for each likelihood that was chosen because no training target is negative."""
    validation: Validation = Validation()
    start: Start | None = None
    tuning: pd.DataFrame | None = None
    """The scores of the candidates that `model` was chosen from."""

    def target(self) -> Target:
        return Target(self.program, self.data, self.validation, self.start)

    def state(self, found: Approximation, path: str) -> FitState:
        known = self.program, self.encoding, found, self.data, self.extent
        return FitState(*known, fused=path == "fused")

    def changed(self, **fields: Any) -> Self:
        """Return a problem with the same data, and an `MLP` whose `fields` are replaced."""
        program = MLPProgram(cast(MLP, self.program.model)._replace(**fields), self.data.x)
        return replace(self, model=self.model._replace(**fields), program=program)


@dataclass(frozen=True, eq=False)
class Adapter(ABC):
    """Wraps a `model` as the user gave it."""

    kind: ClassVar[str]
    """Its name in a saved fit."""

    model: Any

    @abstractmethod
    def check_arguments(self, function: Callable[..., Any], given: Mapping[str, Any]) -> None:
        """Refuse those arguments of `fit` or `compare` that this kind of model would ignore."""

    @abstractmethod
    def read(self, X: Any, y: Any, options: RowEncoding, given: Mapping[str, Any]) -> Rows:
        """Pair the user's inputs, targets and row options."""

    @abstractmethod
    def prepare(self, rows: Rows, how: Preparation) -> Problem:
        """Resolve the model, and learn an encoding from the `rows`."""

    @abstractmethod
    def resume(self, model: Model, earlier: FitState, rows: Rows, how: Preparation) -> Problem:
        """Go on from an `earlier` fit, of the resolved `model`, in that fit's units."""

    @abstractmethod
    def diagnose(self, state: FitState, method: Method) -> Diagnosis: ...

    @abstractmethod
    def saved(self, state: FitState) -> Parts:
        """Return what a file needs to know of the resolved model, and of its fit's `state`."""

    @classmethod
    def parsed(cls, parts: Parts) -> Parts:
        """Build those of a file's `parts` that need nothing from the user."""
        return {}

    @classmethod
    @abstractmethod
    def load(cls, path: Path, parts: Parts, given: Any) -> tuple[Model, FitState]:
        """Rebuild the model and the state. A file holds no code, so a user's own is `given`."""

    def tunable(self, model: Any) -> MLP:
        """Return the resolved `model`, if `tune` can change it."""
        raise ValueError(
            "`tune` changes an MLP's layers and prior; it cannot change your own model."
        )

    def for_every_split(self, whole: Problem) -> Self:
        """Fix what the `whole` table says of the model, and one of its splits may not show."""
        return self


def name_of(model: Any) -> str:
    return str(getattr(model, "__name__", type(model).__name__))
