"""Users' arrays, tensors and frames as checked DataFrames."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def as_frame(values: Any, role: str) -> pd.DataFrame:
    """A table with one row for each observation. A vector is one column."""
    if isinstance(values, pd.DataFrame | pd.Series):
        return pd.DataFrame(values)
    if isinstance(values, pd.Categorical):
        return pd.DataFrame({0: values})
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
    # Left to itself, NumPy would turn a NaN in a list of text labels into the label "nan".
    array = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
    if array.ndim not in (1, 2):
        got = f"shape {array.shape}" if array.ndim else type(values).__name__
        raise ValueError(f"{role} must be a vector or a table of rows by columns; got {got}.")
    return pd.DataFrame(array, copy=False).infer_objects()


def as_examples(X: Any, y: Any, *, gaps: bool = False) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Inputs and targets as tables of equal, non-zero length. `gaps` allows missing targets."""
    inputs, targets = as_frame(X, "X"), as_frame(y, "y")
    if len(inputs) != len(targets):
        raise ValueError(
            f"X has {len(inputs)} rows and y has {len(targets)}; give one target for each row."
        )
    if inputs.empty or targets.empty:
        raise ValueError(
            f"The data are empty: X has shape {inputs.shape} and y has shape {targets.shape}. "
            "Give at least one row, one input and one target."
        )
    bad = targets.isin([np.inf, -np.inf]) | (targets.isna() & (not gaps))
    as_tasks = ", or give each column its own likelihood" * (targets.shape[1] > 1 and not gaps)
    _refuse_cells(bad.to_numpy(bool), targets, "y", f"Drop those rows{as_tasks}")
    return inputs, targets


def distinct_columns(frame: pd.DataFrame, role: str) -> tuple[Hashable, ...]:
    if frame.columns.has_duplicates:
        name = frame.columns[frame.columns.duplicated()][0]
        raise ValueError(f"{role} has two columns named {name!r}; rename one.")
    return tuple(frame.columns)


def select(values: Any, columns: Sequence[Hashable], role: str) -> pd.DataFrame:
    """The `columns` that a fit used. Named columns match by name, others by position."""
    frame = as_frame(values, role)
    if isinstance(values, pd.DataFrame) and _named(columns) and _named(frame.columns):
        missing = [name for name in columns if name not in frame.columns]
        if missing:
            raise ValueError(f"{role} lacks the columns {missing}, which the fit used.")
        frame = frame[list(columns)]
    if frame.shape[1] != len(columns):
        raise ValueError(
            f"{role} has {frame.shape[1]} columns, but the fit used {len(columns)}. "
            f"Pass a table of shape (rows, {len(columns)})."
        )
    return frame


def _named(columns: Sequence[Hashable] | pd.Index) -> bool:
    return any(isinstance(name, str) for name in columns)


def as_numbers(frame: pd.DataFrame, role: str) -> Floats:
    """The finite numbers in `frame`."""
    for name, column in frame.items():
        if len(column) and column.infer_objects().dtype.kind not in "biuf":
            words = column[pd.to_numeric(column, errors="coerce").isna()].dropna()
            example = (words if len(words) else column).iloc[0]
            raise ValueError(
                f"Column {name!r} of {role} holds {example!r}, where numbers were expected. "
                "Encode the column as numbers or leave it out."
            )
    numbers = frame.to_numpy(dtype=np.float64, na_value=np.nan)
    _refuse_cells(~np.isfinite(numbers), frame, role, "Fill them or drop those rows")
    return numbers


def _refuse_cells(bad: NDArray[np.bool_], frame: pd.DataFrame, role: str, remedy: str) -> None:
    if bad.any():
        row, column = np.argwhere(bad)[0]
        raise ValueError(
            f"{role} has {bad.sum()} missing (NaN) or infinite values, the first in row "
            f"{frame.index[row]} of column {frame.columns.tolist()[column]!r}. {remedy}."
        )
