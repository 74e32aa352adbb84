"""Statistics of rows that are repeated `weight` times. A `weight` of None counts each row once."""

from typing import Any

import numpy as np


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


def median(values: Any, counts: Any = None) -> float:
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
