"""Maps between users' columns and a model's numbers, learned from training rows alone."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppl_mlp.data.checks import as_frame, as_numbers

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Numbers:
    """Numeric columns, encoded as ``(value - loc) / scale``."""

    role: str
    columns: tuple[Hashable, ...]
    loc: Floats
    scale: Floats

    @classmethod
    def learn(cls, frame: pd.DataFrame, role: str, *, standardize: bool) -> Self:
        if frame.columns.has_duplicates:
            name = frame.columns[frame.columns.duplicated()][0]
            raise ValueError(f"{role} has two columns named {name!r}; rename one.")
        values = as_numbers(frame, role)
        loc, scale = np.zeros(frame.shape[1]), np.ones(frame.shape[1])
        if standardize:
            loc = values.mean(axis=0)
            scale = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1.0)
        return cls(role, tuple(frame.columns), loc, scale)

    @property
    def log_jacobian(self) -> float:
        """What a row's log density gains on the way back to the user's units."""
        return -float(np.log(self.scale).sum())

    def decode(self, values: NDArray[Any]) -> Floats:
        """From ``(anything, rows, ...)``. A single column loses its axis."""
        return self.rescale(values) + self.loc

    def rescale(self, values: NDArray[Any]) -> Floats:
        """Like `decode`, for spreads."""
        columns = self.scale.shape if len(self.scale) > 1 else ()
        return values.reshape(values.shape[:2] + columns) * self.scale

    def encode(self, values: Any) -> Floats:
        """Shape ``(rows, columns)``. Named columns match by name, others by position."""
        frame = as_frame(values, self.role)
        if isinstance(values, pd.DataFrame) and _named(self.columns) and _named(frame.columns):
            missing = [name for name in self.columns if name not in frame.columns]
            if missing:
                raise ValueError(f"{self.role} lacks the columns {missing}, which the fit used.")
            frame = frame[list(self.columns)]
        if frame.shape[1] != len(self.columns):
            raise ValueError(
                f"{self.role} has {frame.shape[1]} columns, but the fit used {len(self.columns)}. "
                f"Pass a table of shape (rows, {len(self.columns)})."
            )
        return (as_numbers(frame, self.role) - self.loc) / self.scale


def _named(columns: Sequence[Hashable] | pd.Index) -> bool:
    return any(isinstance(name, str) for name in columns)


@dataclass(frozen=True, eq=False)
class Labels:
    """One column of labels, encoded as positions in `classes`."""

    columns: tuple[Hashable, ...]
    classes: NDArray[Any]

    log_jacobian = 0.0

    @classmethod
    def learn(cls, frame: pd.DataFrame, classes: int | Sequence[Any] | None = None) -> Self:
        """`classes` may fix the labels, or their number."""
        if frame.shape[1] != 1:
            raise ValueError(f"y has {frame.shape[1]} columns; class labels go in one column.")
        seen = pd.factorize(frame.iloc[:, 0].to_numpy(), sort=True)[1]
        if isinstance(classes, Sequence):
            seen = pd.Index(classes).unique().to_numpy()
        elif len(seen) < 2:
            raise ValueError(
                f"y holds the single class {seen.tolist()[0]!r}; classification needs rows of at "
                "least two classes."
            )
        elif classes is not None and len(seen) != classes:
            if not set(seen.tolist()) <= set(range(classes)):
                raise ValueError(
                    f"y holds {len(seen)} distinct labels, but the likelihood has {classes} "
                    "classes. Use a Categorical likelihood with the labels as its `classes`."
                )
            seen = np.arange(classes)
        return cls(tuple(frame.columns), seen)

    def encode(self, values: Any) -> Floats:
        """Shape ``(rows, 1)``."""
        labels = as_frame(values, "y").to_numpy().ravel()
        codes = pd.Index(self.classes, dtype=object).get_indexer(pd.Index(labels, dtype=object))
        if (codes < 0).any():
            raise ValueError(
                f"y holds the label {labels[codes < 0].tolist()[0]!r}, which is not among the "
                f"classes {self.classes.tolist()}. List every class in Categorical(classes=...)."
            )
        return codes.astype(np.float64)[:, None]

    def decode(self, values: NDArray[Any]) -> NDArray[Any]:
        """From ``(anything, rows, ...)``."""
        return self.classes[values.reshape(values.shape[:2]).astype(int)]


@dataclass(frozen=True)
class Encoding:
    """How a fit sees its inputs and its targets."""

    inputs: Numbers
    targets: Numbers | Labels
