"""Rows that are repeated `weight` times. A `weight` of None counts each row once."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

Indices = NDArray[np.intp]


def are_counts(weight: Any) -> bool:
    """Say whether the weights are whole numbers, but for rounding."""
    return bool(np.allclose(weight, np.round(weight), rtol=1e-9, atol=0))


def as_counts(weight: Any, rows: int) -> Any:
    """Return how many rows each stands for. Weights that are not whole are scaled to average 1."""
    if weight is None:
        return np.ones(rows)
    return weight if (weight == weight.round()).all() else weight / weight.mean()


def ranked(values: Any, ranks: Any, counts: Any) -> Any:
    """Return the positions of the `values` that have these `ranks`, from 0, once repeated."""
    if (counts == 1).all():  # This takes linear time.
        whole = np.asarray(ranks).astype(int)
        return np.argpartition(values, whole)[whole]
    order = np.argsort(values)
    found = np.searchsorted(np.cumsum(counts[order]), ranks, side="right")
    return order[np.minimum(found, len(order) - 1)]


def median(values: Any, counts: Any) -> float:
    if counts is None or (counts == 1).all():
        return float(np.median(values))
    half = counts.sum() / 2
    return float(values[ranked(values, [np.nextafter(half, 0), half], counts)].mean())


def nanmean(values: Any, weight: Any = None) -> Any:
    """Return the mean of each column of ``(rows, columns)``, over the cells that are not NaN."""
    if weight is None:
        return np.nanmean(values, axis=0)
    return np.nansum(values * weight[:, None], axis=0) / (weight @ ~np.isnan(values))


def nanstd(values: Any, weight: Any = None) -> Any:
    return np.sqrt(nanmean((values - nanmean(values, weight)) ** 2, weight))


def mean_and_sd(values: Any, weight: Any = None) -> tuple[Any, Any]:
    """Return each column's mean and sd, as of rows that were repeated `weight` times."""
    if weight is None:
        return values.mean(axis=0), values.std(axis=0)
    mean = np.average(values, axis=0, weights=weight)
    return mean, np.sqrt(np.average((values - mean) ** 2, axis=0, weights=weight))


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
