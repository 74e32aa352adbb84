"""Encoders between users' targets and a model's numbers, fitted on training rows alone.

Each encodes to ``(rows, columns)``, and decodes from ``(anything, rows, ...)``.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppl_mlp._internal import limits
from ppl_mlp.encoding.labels import folding_for, key_of, merges
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import (
    Floats,
    Mask,
    as_frame,
    as_numbers,
    distinct_columns,
    is_ordered,
    select,
    trimmed,
)
from ppl_mlp.rows.weighted import mean_and_sd


class Targets(ABC):
    """An encoding of the target columns. Its flags say what kind of target they are."""

    columns: tuple[Hashable, ...]
    classes: NDArray[Any] = np.empty(0)
    loc: Floats = np.zeros(1)
    scale: Floats = np.ones(1)

    task: ClassVar[str]
    expected: ClassVar[str]
    example: ClassVar[float] = 1.0
    """A value that the support of a numeric target includes."""
    is_numeric: ClassVar[bool] = False
    """Whether they are measurements or counts. Multi-label columns of 0 and 1 are not."""
    is_amount: ClassVar[bool] = False
    """Whether they are counts or amounts, which are never negative and suit a log scale."""
    is_labels: ClassVar[bool] = False
    """Whether each row belongs to one of `classes`."""
    is_soft: ClassVar[bool] = False
    """Whether the classes are given by their probabilities."""
    has_tasks: ClassVar[bool] = False
    """Whether each column has an encoding of its own. The other flags are then on the `parts`."""

    @property
    def parts(self) -> tuple["Targets", ...]:
        """Return each task's encoding."""
        return (self,)

    @property
    def by_column(self) -> list[tuple["Targets", int]]:
        """Return each column's encoding, and its position among that encoding's columns."""
        return [(part, i) for part in self.parts for i in range(len(part.columns))]

    @property
    def is_pseudo(self) -> bool:
        """Say whether any of the targets is modelled by a pseudo-likelihood."""
        return any(isinstance(part, ScoredLabels) for part in self.parts)

    @abstractmethod
    def encode(self, values: Any) -> Floats: ...

    @abstractmethod
    def decode(self, values: NDArray[Any]) -> Any: ...

    def in_units(self, values: NDArray[Any]) -> NDArray[Any]:
        """Decode numbers, but leave classes as their positions, so that the result is numeric."""
        return self.decode(values)

    def impossible(self, values: Any) -> Mask:
        """Mark the cells that the likelihood's support leaves out, as ``(rows, columns)``."""
        return np.zeros((len(as_frame(values, "y")), 1), bool)

    def describe_impossible(self, values: Any, cells: Mask) -> str:
        """Name the first of the `cells`, and what its likelihood expects."""
        row, column = np.argwhere(cells)[0].tolist()
        value = select(values, self.columns, "y").iloc[row, column]
        return f"y holds {value}, but its likelihood is for {self.by_column[column][0].expected}"

    def with_probabilities(self) -> "Targets":
        """Return the same encoding for a model that gives probabilities in place of scores."""
        return self

    def log_jacobian(self, encoded: Floats) -> Floats:
        """Return the term that converts each row's log density to the user's units."""
        return np.full(len(encoded), -np.log(self.scale).sum())


@dataclass(frozen=True, eq=False)
class Numbers(Targets):
    """Encodes numeric columns as ``(value - loc) / scale``. Subclasses limit the values."""

    task, expected, is_numeric = "regression", "numbers", True
    accepts: ClassVar[Any] = staticmethod(lambda values: np.full(values.shape, True))

    columns: tuple[Hashable, ...]
    loc: Floats = field()
    scale: Floats = field()

    @classmethod
    def learn(cls, frame: pd.DataFrame, *, standardize: bool = False, rows: Rows = Rows()) -> Self:
        values = as_numbers(frame, "y")
        loc, scale = np.zeros(frame.shape[1]), np.ones(frame.shape[1])
        if standardize:
            values = values if rows.offset is None else values - rows.offset[:, None]
            loc, sd = mean_and_sd(values, rows.weight)
            scale = np.where(np.ptp(values, axis=0) > 0, sd, 1.0)
        return cls(distinct_columns(frame, "y"), loc, scale)

    def encode(self, values: Any) -> Floats:
        return self.checked(self.scaled(values))

    def impossible(self, values: Any) -> Mask:
        return ~self.accepts(self.scaled(values)) if self.is_numeric else super().impossible(values)

    def scaled(self, values: Any) -> Floats:
        return (as_numbers(select(values, self.columns, "y"), "y") - self.loc) / self.scale

    @classmethod
    def checked(cls, values: Floats) -> Floats:
        if len(wrong := values[~cls.accepts(values)]):
            raise ValueError(f"y holds {wrong[0]:g}, but its likelihood is for {cls.expected}.")
        return values

    def decode(self, values: NDArray[Any]) -> Floats:
        """Map values back to the user's units. A single column loses its axis."""
        return self.rescale(values) + self.loc

    def rescale(self, values: NDArray[Any]) -> Floats:
        """Map sds back to the user's units: this is `decode` without the shift by `loc`."""
        columns = self.scale.shape if len(self.scale) > 1 else ()
        return values.reshape(values.shape[:2] + columns) * self.scale


class Counts(Numbers):
    expected, is_amount = "counts: 0, 1, 2 and so on", True
    accepts = staticmethod(lambda values: (values >= 0) & (values == values.round()))


class Positives(Numbers):
    expected, is_amount = "positive numbers; Hurdle takes zeros too", True
    accepts = staticmethod(lambda values: values > 0)


class Amounts(Numbers):
    expected, is_amount = "numbers from 0 up", True
    accepts = staticmethod(lambda values: values >= 0)


class Proportions(Numbers):
    expected = "shares strictly between 0 and 1; for successes out of a total, pass `trials`"
    example = 0.5
    # Fits run in single precision, where a share must not round to either end.
    accepts = staticmethod(lambda values: (values > 1e-38) & (values < 1 - 3e-8))


class Indicators(Numbers):
    """Encodes multi-label targets, with one column of 0, 1 or a probability for each label."""

    task, is_numeric = "multi-label classification", False
    expected = "0, 1 or probabilities between them"
    accepts = staticmethod(lambda values: (values >= 0) & (values <= 1))


@dataclass(frozen=True, eq=False)
class Labels(Targets):
    """Encodes one column of labels as their positions in `classes`."""

    task, is_labels = "classification", True

    columns: tuple[Hashable, ...]
    classes: NDArray[Any] = field()

    @classmethod
    def learn(cls, frame: pd.DataFrame, classes: int | Sequence[Any] | None = None) -> Self:
        """Find the classes, sorted or as ordered. `classes` may fix the labels, or their number."""
        if frame.shape[1] != 1:
            raise ValueError(f"y has {frame.shape[1]} columns; class labels go in one column.")
        column = frame.iloc[:, 0]
        seen = pd.factorize(column.to_numpy(), sort=True)[1]
        if is_ordered(column):
            seen = seen[column.cat.categories.get_indexer(pd.Index(seen)).argsort()]
        if isinstance(classes, Sequence):
            seen = pd.Index(classes).unique().to_numpy()
        elif len(seen) < 2:
            raise ValueError(
                f"y holds the single class {seen.tolist()[0]!r}; classification needs rows of at "
                "least two classes."
            )
        elif len(seen) > limits.CLASSES and classes != 2:
            raise ValueError(
                f"y holds {len(seen):,} distinct labels, and the limit is {limits.CLASSES:,} "
                "classes. Merge the rare ones, or check that it is the right column."
            )
        elif classes is not None and len(seen) != classes:
            if not set(seen.tolist()) <= set(range(classes)):
                raise ValueError(
                    f"y holds {len(seen)} distinct labels, but the likelihood has {classes} "
                    "classes. Use a Categorical likelihood with the labels as its `classes`."
                )
            seen = np.arange(classes)
        return cls(tuple(frame.columns), seen)

    def codes(self, values: Any) -> NDArray[Any]:
        """Return each label's position, or that of the one class that it misspells, or -1."""
        labels = trimmed(as_frame(values, "y")).to_numpy(object).ravel()
        codes = pd.Index(self.classes, dtype=object).get_indexer(pd.Index(labels, dtype=object))
        for folding in ("accents", "case") if (codes < 0).any() else ():
            places = {key_of(label, folding): i for i, label in enumerate(self.classes.tolist())}
            if len(places) == len(self.classes):
                codes[codes < 0] = [places.get(key_of(v, folding), -1) for v in labels[codes < 0]]
        return codes

    def encode(self, values: Any) -> Floats:
        codes = self.codes(values)
        if (codes < 0).any():
            labels = trimmed(as_frame(values, "y")).to_numpy(object).ravel()
            raise ValueError(
                f"y holds the label {labels[codes < 0].tolist()[0]!r}, which is not among the "
                f"classes {self.classes.tolist()}. List every class in Categorical(classes=...)."
            )
        return codes.astype(np.float64)[:, None]

    def decode(self, values: NDArray[Any]) -> NDArray[Any]:
        return self.classes[Labels.in_units(self, values)]

    def in_units(self, values: NDArray[Any]) -> NDArray[Any]:
        return values.reshape(values.shape[:2]).astype(int)

    def shares(self, values: Any) -> Floats:
        """Return the targets as class probabilities (one-hot for labels): ``(rows, classes)``."""
        return np.eye(len(self.classes))[Labels.encode(self, values)[:, 0].astype(int)]


class ScoredLabels(Labels):
    """Encodes labels that are predicted by a score, with no probability."""

    def with_probabilities(self) -> Targets:
        return Labels(self.columns, self.classes)


class SoftLabels(Labels):
    """Encodes soft labels: one column of P(class 1), or a column for each class's probability."""

    is_soft = True

    @classmethod
    def learn(cls, frame: pd.DataFrame, classes: int | Sequence[Any] | None = None) -> Self:
        columns = distinct_columns(frame, "y")
        names = classes if isinstance(classes, Sequence) else columns
        count = classes if isinstance(classes, int) else len(names)
        if len(columns) > 1 and count != len(columns):
            raise ValueError(
                f"y has {len(columns)} columns for {count} classes. Give one column of labels, "
                "or one column of probabilities for each class."
            )
        return cls(columns, pd.Index(names).to_numpy() if len(columns) > 1 else np.arange(2))

    def encode(self, values: Any) -> Floats:
        several = len(self.columns) > 1
        if several and as_frame(values, "y").shape[1] == 1:
            return Labels.shares(self, values)
        shares = Indicators.checked(as_numbers(select(values, self.columns, "y"), "y"))
        if not several:
            return shares.copy()
        sums = shares.sum(1, keepdims=True)
        if (off := np.abs(sums - 1) > 0.02).any():
            raise ValueError(
                f"A row of y sums to {sums[off][0]:g}; the probabilities of a row's classes must "
                'sum to 1. For labels that may occur together, use likelihood="bernoulli".'
            )
        return shares / sums

    def decode(self, values: NDArray[Any]) -> NDArray[Any]:
        return super().decode(values.argmax(-1) if len(self.columns) > 1 else values)

    def in_units(self, values: NDArray[Any]) -> NDArray[Any]:
        return values

    def shares(self, values: Any) -> Floats:
        shares = self.encode(values)
        return shares if len(self.columns) > 1 else np.hstack([1 - shares, shares])


@dataclass(frozen=True, eq=False)
class TaskColumns(Targets):
    """Gives each task's column an encoding of its own. A missing target stays NaN."""

    has_tasks = True

    columns: tuple[Hashable, ...]
    parts: tuple[Targets, ...] = ()

    def _by_task(self, method: str, values: Any, missing: float | bool) -> NDArray[Any]:
        """Call each part's `method` on the values that its column has."""
        frame = select(values, self.columns, "y")
        found = np.full(frame.shape, missing)
        for i, part in enumerate(self.parts):
            if (present := frame.iloc[:, i].notna().to_numpy()).any():
                found[present, i] = getattr(part, method)(frame.iloc[present, i])[:, 0]
        return found

    def encode(self, values: Any) -> Floats:
        return self._by_task("encode", values, np.nan)

    def impossible(self, values: Any) -> Mask:
        return self._by_task("impossible", values, False)

    def with_probabilities(self) -> Targets:
        return TaskColumns(self.columns, tuple(part.with_probabilities() for part in self.parts))

    def log_jacobian(self, encoded: Floats) -> Floats:
        gains = np.stack([part.log_jacobian(encoded) for part in self.parts], axis=1)
        return (gains * ~np.isnan(encoded)).sum(1)

    def decode(self, values: NDArray[Any]) -> dict[Hashable, Any]:
        return {name: self.parts[i].decode(values[..., i]) for i, name in enumerate(self.columns)}

    def in_units(self, values: NDArray[Any]) -> NDArray[Any]:
        pairs = zip(self.parts, np.moveaxis(values, -1, 0), strict=True)
        # A class is not cast to an integer, since a missing one is NaN.
        return np.stack([own if part.is_labels else part.decode(own) for part, own in pairs], -1)


def with_merged_labels(targets: pd.DataFrame, weight: Floats | None = None) -> pd.DataFrame:
    """Give each label of a column of text its commonest spelling, and warn if any had several."""
    for i, (name, column) in enumerate(targets.items()):
        is_text = column.dtype.kind == "O"
        if is_text and (merged := merges(name, column, folding_for(column, weight), weight)):
            mended: Any = column.astype(object).replace(merged)
            if isinstance(kind := column.dtype, pd.CategoricalDtype):
                kept = kind.categories.drop(list(merged))
                mended = mended.astype(pd.CategoricalDtype(kept, kind.ordered))
            targets = targets.copy()
            targets.isetitem(i, mended)
    return targets
