"""Setting rows aside for testing."""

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
        if np.shape(groups) != (rows,):
            raise ValueError(
                f"groups has shape {np.shape(groups)}; expected one label a row: ({rows},)."
            )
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
