"""Setting rows aside for testing: once, or fold by fold."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Rows = NDArray[np.intp]


def holdout(
    rows: int,
    fraction: float,
    seed: int,
    *,
    shuffle: bool = True,
    groups: Any = None,
    classes: pd.Series | None = None,
) -> tuple[Rows, Rows]:
    """The indices of the training rows and of about `fraction` of the rows for testing.

    Without `shuffle` the last rows, or the last groups to appear, are the test. `groups` stay
    whole. Otherwise each of the `classes` is split in proportion, and keeps a training row.
    """
    generator = np.random.default_rng(seed)
    order = generator.permutation if shuffle else np.arange
    tested = np.zeros(rows, dtype=bool)
    if groups is not None:
        codes, labels = pd.factorize(pd.Series(groups), use_na_sentinel=False)
        last_first = order(len(labels))[::-1]
        sizes = np.cumsum(np.bincount(codes)[last_first])
        count = min(np.abs(sizes - fraction * rows).argmin() + 1, len(labels) - 1)
        tested = np.isin(codes, last_first[:count])
    elif classes is not None and shuffle:
        for members in classes.groupby(pd.factorize(classes)[0]).indices.values():
            count = min(round(fraction * len(members)), len(members) - 1)
            tested[generator.permutation(members)[:count]] = True
    else:
        tested[order(rows)[rows - round(fraction * rows) :]] = True
    if min(tested.sum(), (~tested).sum()) < 2:
        raise ValueError(
            f"Holding out {fraction:g} of {rows} rows leaves {tested.sum()} to test on and "
            f"{(~tested).sum()} to train on; each needs at least 2. Change `test`, or add rows"
            f"{'' if groups is None else ' and groups'}."
        )
    return np.flatnonzero(~tested), np.flatnonzero(tested)


def cross_validation(
    rows: int,
    folds: int,
    seed: int,
    *,
    shuffle: bool = True,
    groups: Any = None,
    classes: pd.Series | None = None,
) -> list[tuple[Rows, Rows]]:
    """As `holdout`, for each fold. Without `shuffle`, a fold is trained on the rows before it."""
    from sklearn import model_selection  # It takes a second.

    codes = (
        np.arange(rows)
        if groups is None
        else pd.factorize(pd.Series(groups), use_na_sentinel=False)[0]
    )
    units, least = codes.max() + 1, (folds + (not shuffle)) * (2 if groups is None else 1)
    if units < least:
        kind = "rows" if groups is None else "groups"
        raise ValueError(
            f"{folds} folds need {least} {kind}, and there are {units}. Lower `folds`."
        )
    labels = None if classes is None or groups is not None else pd.factorize(classes)[0]
    if not shuffle:
        splitter = model_selection.TimeSeriesSplit(folds)
    else:
        kind = model_selection.KFold if labels is None else model_selection.StratifiedKFold
        splitter = kind(folds, shuffle=True, random_state=seed)
    with warnings.catch_warnings(action="ignore"):  # Of a class with fewer rows than folds.
        parts = list(splitter.split(np.arange(units), labels))
    return [
        (np.flatnonzero(np.isin(codes, a)), np.flatnonzero(np.isin(codes, b))) for a, b in parts
    ]
