"""Users' arrays, tensors and frames as checked DataFrames."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


def scalar(value: Any) -> Any:
    """Return a NumPy scalar, or an array or tensor without axes, as Python's number or text."""
    if isinstance(value, torch.Tensor) and not value.dim():
        return value.item()
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        return np.asarray(value)[()] if value.dtype.kind in "Mm" else value.item()
    return value


def unmasked(values: Any) -> Any:
    """Return a masked array with NaN in place of its masked cells, and anything else as it is."""
    if not np.ma.is_masked(values):
        return values
    cells = values.data.astype(float if values.dtype.kind == "f" else object)
    return np.where(values.mask, np.nan, cells)


def unwrapped(values: Any) -> Any:
    """Return a Polars or Arrow table as pandas', and a masked array with NaN where it is masked."""
    if type(values).__module__.partition(".")[0] in ("polars", "pyarrow"):
        return values.to_pandas() if hasattr(values, "to_pandas") else values
    return unmasked(values)


def as_frame(values: Any, role: str) -> pd.DataFrame:
    """Return `values` as a table with one row for each observation. A vector is one column."""
    values = unwrapped(values)
    if isinstance(values, pd.DataFrame | pd.Series):
        return pd.DataFrame(values)
    if scipy.sparse.issparse(values):
        raise ValueError(f"{role} is sparse; pass {role}.toarray().")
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


def is_ordered(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.CategoricalDtype) and bool(column.dtype.ordered)


def trimmed(targets: pd.DataFrame) -> pd.DataFrame:
    """Strip the whitespace around text labels, and treat an empty label as missing."""
    targets = targets.copy(deep=False)
    for i, (_, column) in enumerate(targets.items()):
        if column.dtype.kind == "O":
            seen = (v for v in column.dropna().unique() if isinstance(v, str))
            if padded := {v: v.strip() or None for v in seen if (v.strip() or None) != v}:
                mended: Any = column.astype(object).replace(padded).to_numpy()
                if is_ordered(column):
                    order = column.cat.categories.to_series().replace(padded).dropna().unique()
                    mended = pd.Categorical(mended, order, ordered=True)
                targets.isetitem(i, mended)
    return targets


def distinct_columns(frame: pd.DataFrame, role: str) -> tuple[Hashable, ...]:
    if frame.columns.has_duplicates:
        name = frame.columns[frame.columns.duplicated()][0]
        raise ValueError(f"{role} has two columns named {name!r}; rename one.")
    return tuple(frame.columns)


def select(values: Any, columns: Sequence[Hashable], role: str) -> pd.DataFrame:
    """Select the `columns` that a fit used: by name if both have names, else by position."""
    frame = as_frame(values, role)
    if max(len(columns), frame.shape[1]) > 1 and is_named(columns) and is_named(frame.columns):
        missing = [name for name in columns if name not in frame.columns]
        if missing:
            raise ValueError(f"{role} lacks the columns {missing}, which the fit used.")
        frame = frame[list(columns)]
        distinct_columns(frame, role)
    if frame.shape[1] != len(columns):
        raise ValueError(
            f"{role} has {frame.shape[1]} columns, but the fit used {len(columns)}. "
            f"Pass a table of shape (rows, {len(columns)})."
        )
    return frame


def is_named(columns: Sequence[Hashable] | pd.Index) -> bool:
    """Return whether the columns have names other than an array's 0, 1, 2 and so on."""
    return list(columns) != list(range(len(columns)))


def as_numbers(frame: pd.DataFrame, role: str) -> Floats:
    """Return `frame` as a float64 array, refusing text and missing or infinite values."""
    for name, column in frame.items():
        if len(column) and column.infer_objects().dtype.kind not in "biuf":
            words = column[pd.to_numeric(column, errors="coerce").isna()].dropna()
            example = (words if len(words) else column).iloc[0]
            raise ValueError(
                f"Column {name!r} of {role} holds {example!r}, where numbers were expected. "
                "Encode the column as numbers or leave it out."
            )
    numbers = frame.to_numpy(dtype=np.float64, na_value=np.nan)
    refuse_cells(~np.isfinite(numbers), frame, role, "Fill them or drop those rows")
    return numbers


def refuse_cells(bad: Mask, frame: pd.DataFrame, role: str, remedy: str) -> None:
    if bad.any():
        row, column = np.argwhere(bad)[0]
        raise ValueError(
            f"{role} has {bad.sum()} missing (NaN) or infinite values, the first in row "
            f"{frame.index[row]} of column {frame.columns.tolist()[column]!r}. {remedy}."
        )
