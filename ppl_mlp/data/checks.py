"""Users' arrays, tensors and frames as checked DataFrames."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray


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


def as_examples(X: Any, y: Any) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Inputs and targets as tables of equal, non-zero length, with no missing target."""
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
    _refuse_cells(
        (targets.isna() | targets.isin([np.inf, -np.inf])).to_numpy(),
        targets,
        "y",
        "Drop those rows",
    )
    return inputs, targets


def as_numbers(frame: pd.DataFrame, role: str) -> NDArray[np.float64]:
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
