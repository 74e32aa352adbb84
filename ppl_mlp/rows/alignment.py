"""Rows are paired by position. Where pandas' labels would pair them otherwise, that is refused."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd


def labels_of(rows: Any) -> pd.Index | None:
    """Return the index that a user's rows carry, or None for an array, which has none."""
    if isinstance(rows, Mapping) and any(isinstance(each, pd.Series) for each in rows.values()):
        rows = pd.DataFrame(rows)
    if isinstance(rows, pd.Series | pd.DataFrame):
        return rows.index
    return None


def refuse_reordered(X: Any, /, **paired: Any) -> None:
    """Refuse any of `paired` whose index holds the labels of `X` in another order.

    `X` is the rows, or their index. If it has none, the first of `paired` with one takes its place.
    """
    found = {"X": X if isinstance(X, pd.Index) else labels_of(X)}
    found |= {name: labels_of(values) for name, values in paired.items()}
    indexes = [(name, index) for name, index in found.items() if index is not None]
    for name, index in indexes[1:]:
        first, reference = indexes[0]
        if _is_reordered(index, reference):
            remedy = f"pass {name}.loc[{first}.index]"
            if index.has_duplicates or set(index) != set(reference):
                remedy = "take both from one table"
            raise ValueError(
                f"The index of {name} holds the labels of {first} in another order, but rows are "
                f"paired by position. To align them by label, {remedy}. If the positions are "
                f"right, pass {name}.to_numpy()."
            )


def is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def refuse_reordered_pair(pair: Any, role: str) -> None:
    """Check held-out rows given as ``(X, y)``. Anything else, such as a fraction, passes."""
    if is_pair(pair):
        refuse_reordered(None, **{f"X_{role}": pair[0], f"y_{role}": pair[1]})


def _is_reordered(one: pd.Index, other: pd.Index) -> bool:
    if len(one) != len(other) or one.equals(other):
        return False
    labels = np.concatenate([one.to_numpy(object), other.to_numpy(object)])
    first, second = np.split(pd.factorize(labels, use_na_sentinel=False)[0], 2)
    in_second, in_first = np.isin(first, second), np.isin(second, first)
    if in_second.all() and in_first.all():
        return not np.array_equal(first, second)
    # A reset index overlaps any other by chance, and a lagged one keeps the shared labels' order.
    if in_second.mean() <= 0.5 or any(i.equals(pd.RangeIndex(len(i))) for i in (one, other)):
        return False
    return not np.array_equal(pd.unique(first[in_second]), pd.unique(second[in_first]))
