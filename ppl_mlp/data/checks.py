"""Users' arrays, tensors and frames as checked DataFrames."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from numpy.typing import NDArray

from ppl_mlp.data.rows import check_values, unmasked, values_of

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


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


class Examples(NamedTuple):
    """These are a user's rows before encoding. `extras` holds per-row options, like groups."""

    inputs: pd.DataFrame
    targets: pd.DataFrame
    extras: pd.DataFrame

    def take(self, rows: Any) -> "Examples":
        return Examples(*(frame.iloc[rows] for frame in self))


def as_examples(X: Any, y: Any, *, gaps: bool = False, **extras: Any) -> tuple[Examples, Mask]:
    """Return the rows that have their targets, or with `gaps` some, and a mask of those rows.

    Each of `extras` is None, one value for each row, or the name of a column of `X`. A row whose
    weight is 0 is left out too.
    """
    inputs, targets = as_frame(X, "X"), trimmed(as_frame(y, "y"))
    if len(inputs) != len(targets):
        raise ValueError(
            f"X has {len(inputs)} rows and y has {len(targets)}; give one target for each row."
        )
    if inputs.empty or targets.empty:
        raise ValueError(
            f"The data are empty: X has shape {inputs.shape} and y has shape {targets.shape}. "
            "Give at least one row, one input and one target."
        )
    _refuse_cells(targets.isin([np.inf, -np.inf]).to_numpy(bool), targets, "y", "Drop those rows")
    present = targets.notna().to_numpy()
    kept: Any = present.any(axis=1) if gaps else present.all(axis=1)
    if not kept.any():
        as_tasks = ", or give each column its own likelihood" if targets.shape[1] > 1 else ""
        raise ValueError(f"Every row of y has a missing target. Fill them in{as_tasks}.")
    given = {k: values_of(k, value, inputs) for k, value in extras.items() if value is not None}
    targets = targets.set_axis(inputs.index)
    examples = Examples(inputs, targets, pd.DataFrame(given, index=inputs.index))
    if "weights" in given:
        kept = kept & ~examples.extras["weights"].isin([0]).to_numpy()
        if not kept.any():
            raise ValueError("All the weights are zero; give some rows a positive weight.")
    check_values(examples.extras[kept])
    if not kept.all():
        examples = examples.take(kept)._replace(targets=targets.loc[kept].infer_objects())
    return examples, kept


def trimmed(targets: pd.DataFrame) -> pd.DataFrame:
    """Strip the whitespace around text labels, and treat an empty label as missing."""
    targets = targets.copy(deep=False)
    for i, (_, column) in enumerate(targets.items()):
        if column.dtype.kind == "O":
            seen = (v for v in column.dropna().unique() if isinstance(v, str))
            if padded := {v: v.strip() or None for v in seen if (v.strip() or None) != v}:
                targets.isetitem(i, column.astype(object).replace(padded).to_numpy())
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
    _refuse_cells(~np.isfinite(numbers), frame, role, "Fill them or drop those rows")
    return numbers


def _refuse_cells(bad: Mask, frame: pd.DataFrame, role: str, remedy: str) -> None:
    if bad.any():
        row, column = np.argwhere(bad)[0]
        raise ValueError(
            f"{role} has {bad.sum()} missing (NaN) or infinite values, the first in row "
            f"{frame.index[row]} of column {frame.columns.tolist()[column]!r}. {remedy}."
        )
