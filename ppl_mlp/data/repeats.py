"""Rows that repeat, as one row with a weight. A weight of 2 and a repeated row then look alike."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

Indices = NDArray[np.intp]


def row_codes(
    x: NDArray[np.floating], y: NDArray[np.generic] | pd.DataFrame | None = None
) -> Indices:
    """Number the distinct rows of inputs `x`, or of `x` and `y`, in order of first appearance."""
    # Distinct rows almost surely differ along a random direction, which is quicker to compare.
    # Unlike a BLAS product, einsum rounds every row alike.
    key = pd.DataFrame(np.einsum("ri,i->r", x, np.random.RandomState(0).normal(size=x.shape[1])))
    if y is not None:
        key = pd.concat([key, pd.DataFrame(y).reset_index(drop=True)], axis=1)
    hashes = pd.util.hash_pandas_object(key.set_axis(range(key.shape[1]), axis=1), index=False)
    return pd.factorize(hashes.to_numpy())[0]


def merged(codes: Indices, weight: ArrayLike | None) -> tuple[Indices, NDArray[np.float64]]:
    """Return the first row that has each code, and the total weight of the rows that have it."""
    return np.unique(codes, return_index=True)[1], np.bincount(codes, weight).astype(float)
