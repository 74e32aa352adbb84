"""Inputs that reach a module as they are, in their own shape: images, sequences and token ids."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch

from ppl_mlp.encoding.inputs import Encoders, Inputs
from ppl_mlp.encoding.outliers import WildCells
from ppl_mlp.encoding.scaling import Scaling
from ppl_mlp.io.values import ParseOptions
from ppl_mlp.rows.frames import Floats, Mask, as_frame, as_numbers, unwrapped

_SHAPE = "ppl_mlp.row_shape"
"""This key of a frame's `attrs` holds the shape that its rows had before they were flattened."""


def flattened(values: Any) -> pd.DataFrame:
    """Return `values` as a table, with each row of any shape flattened. See `row_shape`."""
    values = unwrapped(values)
    if isinstance(values, pd.DataFrame):
        return values
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    elif isinstance(values, list | tuple):
        if len({np.shape(row) for row in values}) > 1:
            raise ValueError("The rows of X differ in shape. Pad or resize them to one.")
        values = np.asarray(values)
    if not isinstance(values, np.ndarray) or not values.ndim:
        return as_frame(values, "X")
    frame = as_frame(values.reshape(len(values), math.prod(values.shape[1:])), "X")
    frame.attrs[_SHAPE] = values.shape[1:] or (1,)
    return frame


def row_shape(frame: pd.DataFrame) -> tuple[int, ...]:
    shape = frame.attrs.get(_SHAPE, ())
    return shape if shape and math.prod(shape) == frame.shape[1] else (frame.shape[1],)


def numbers_of(frame: pd.DataFrame) -> Any:
    """Return a table of finite numbers as one array, in their own dtype."""
    values = frame.to_numpy()
    is_plain = values.dtype.kind in "biuf" and np.isfinite(values).all()
    return values if is_plain else as_numbers(frame, "X")


@dataclass(frozen=True, eq=False)
class ShapedInputs(Inputs):
    """Has no columns of its own. Its encoded columns are the module's `features` of each row."""

    columns: tuple[Hashable, ...] = ()
    encoders: Encoders = ()
    scaling: Scaling = field(default_factory=lambda: Scaling(np.zeros(1), np.ones(1)))
    parse_options: ParseOptions = field(default_factory=ParseOptions)
    shape: tuple[int, ...] = ()

    @property
    def names(self) -> list[Hashable]:
        return self.names_in_x

    @property
    def indicators(self) -> Mask:
        return self.indicators_in_x

    def wild_cells(self, values: Floats, targets: pd.DataFrame, weight: Floats | None) -> WildCells:
        """A pixel or a module's feature is never wild."""
        return WildCells.find(values, np.ones(values.shape[1], bool), targets, weight)

    def table(self, values: Any) -> pd.DataFrame:
        frame = flattened(values)
        if row_shape(frame) not in (self.shape, (math.prod(self.shape),)):
            raise ValueError(
                f"The rows of X have shape {row_shape(frame)}, but the fit's had {self.shape}. "
                "The first axis counts the rows, so give a single row as X[None]."
            )
        return frame

    def select(self, values: Any) -> pd.DataFrame:
        raise ValueError(
            f"This needs a table of columns, and the fit's rows have shape {self.shape}."
        )

    def unscaled(self, values: Any) -> Floats:
        assert self.frozen is not None
        return self.frozen.features(numbers_of(self.table(values)))

    def scaled(self, values: Floats) -> Floats:
        return values

    def unseen(self, values: Any) -> Any:
        return np.zeros((len(self.table(values)), 0), np.int64)
