"""Rows of inputs and targets, and the table of the options that each row may carry.

To add an option, give it a field of `Rows` and an entry in `OPTIONS`, and apply it where the
likelihood is evaluated. Reading, checking, splitting, saving and exporting follow the table.
"""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, Self, TypeVar

import numpy as np

if TYPE_CHECKING:  # The command line reads the table for its help, which must not wait for torch.
    import torch
    from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")


class Rows(NamedTuple):
    """Holds everything that has a value for each row, so that all of it is sliced alike.

    As the user gave them, `x` and `y` are DataFrames and the rest are arrays. An `Encoding` turns
    them into the tensors that a model sees. A field that does not apply is None.

    Attributes:
        x: The inputs, as ``(rows, inputs)``.
        y: The targets, as ``(rows,)`` or ``(rows, outputs)``. Rows to predict have none.
        group: A label for each row. Rows that share one stay on one side of any split.
        weight: Multiplies the log likelihood of each row, or of each of its targets.
        offset: Adds to the network's first output. Once encoded, it is in that output's units.
        exposure: Encoding adds its logarithm to the offset.
        censored: 1 where the true target is above `y`, -1 where it is below, and else 0.
        trials: The number of trials whose successes `y` counts.
        precision: Divides the variance of the row's noise.
        outside: For rows to predict, whether each lies beyond the training rows.
        unseen: For rows to predict, ``(rows, categories)``: a hash of each level that the training
            rows lacked, and 0 for any other.
    """

    x: Any = None
    y: Any = None
    group: Any = None
    weight: Any = None
    offset: Any = None
    exposure: Any = None
    censored: Any = None
    trials: Any = None
    precision: Any = None
    outside: Tensor | None = None
    unseen: Tensor | None = None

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
        needed = (own.field for own in (*OPTIONS.values(), PRECISION) if own.neutral is not None)
        return [values for field in needed if (values := getattr(self, field)) is not None]

    def options(self, names: Collection[str]) -> dict[str, Any]:
        """Return those of the named options that the user gave, as keyword arguments."""
        fields = [*((name, OPTIONS[name].field) for name in names), ("weights", PRECISION.field)]
        found = ((name, getattr(self, field)) for name, field in fields if name in names)
        return {name: values for name, values in found if values is not None}

    def take(self, rows: Any) -> Self:
        """Return the rows that a slice, a mask or indices select, or all for None."""
        if rows is None:
            return self
        fields: Any = (None if own is None else getattr(own, "iloc", own)[rows] for own in self)
        return type(self)(*fields)

    def to(self, like: Tensor | torch.dtype) -> Self:
        """Return the rows with their floating-point fields in a dtype, or in that of a tensor."""
        fields: Any = (v.to(like) if v is not None and v.is_floating_point() else v for v in self)
        return type(self)(*fields)


@dataclass(frozen=True)
class RowOption:
    field: str
    """The field of `Rows` that holds it."""
    meaning: str
    expected: str = ""
    """Describes its values, if they are numbers. The next three fields define them."""
    least: float = -math.inf
    most: float = math.inf
    is_whole: bool = False
    neutral: float | None = None
    """If predictions need the option, this is its value for a plain row."""
    as_offset: Callable[[Tensor], Tensor] | None = None
    """If the option shifts the linear predictor, this gives the shift."""
    account: str = ""
    """What `Posterior.account` says of a fit that has it."""

    def accepts(self, values: Any) -> Any:
        is_within = np.isfinite(values) & (values >= self.least) & (values <= self.most)
        return is_within & (values == values.round()) if self.is_whole else is_within


_POSITIVE = sys.float_info.min

OPTIONS = {
    "weights": RowOption(
        "weight", "Multiplies each row's log likelihood.", "a number from 0 up", least=0
    ),
    "offset": RowOption(
        "offset",
        "Adds to the linear predictor.",
        "a finite number",
        neutral=0.0,
        as_offset=lambda offset: offset,
    ),
    "exposure": RowOption(
        "exposure",
        "Multiplies the mean of a count or an amount.",
        "a positive number",
        least=_POSITIVE,
        neutral=1.0,
        as_offset=lambda exposure: exposure.log(),
    ),
    "censored": RowOption(
        "censored",
        "1 if the true target is higher, -1 if lower, else 0.",
        "1 (above y), -1 (below y) or 0",
        least=-1,
        most=1,
        is_whole=True,
    ),
    "trials": RowOption(
        "trials",
        "The number of trials whose successes the target counts.",
        "a whole number from 1",
        least=1,
        is_whole=True,
        neutral=1.0,
        account="The target counts successes out of the trials, under a binomial likelihood",
    ),
    "groups": RowOption("group", "Rows that share its value stay together."),
}
"""Each option under its keyword."""

PRECISION = RowOption(
    "precision",
    "Divides the variance of each row's noise.",
    "a positive precision, since 0 would make the noise infinite",
    least=_POSITIVE,
    neutral=1.0,
)
"""This is what `weights` means under ``weight_type="precision"``."""

FOR_SCORES = tuple(name for name, own in OPTIONS.items() if own.expected)
FOR_PREDICTIONS = tuple(name for name, own in OPTIONS.items() if own.neutral is not None)
SHIFTS = tuple(name for name, own in OPTIONS.items() if own.as_offset)


def with_row_options(*names: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make these options a function's keywords, in place of its ``**rows``. Each defaults to None.

    The signature that `help` shows lists them, and any other keyword raises the usual TypeError.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Any)
            for name in names
        ]
        signature = signature.replace(parameters=[*own, *added])

        @functools.wraps(function)
        def call(*args: P.args, **options: P.kwargs) -> R:
            for name in options.keys() - signature.parameters.keys():
                raise TypeError(
                    f"{function.__qualname__}() got an unexpected keyword argument {name!r}"
                )
            filled: Any = dict.fromkeys(names) | options
            return function(*args, **filled)

        vars(call)["__signature__"] = signature
        return call

    return decorate
