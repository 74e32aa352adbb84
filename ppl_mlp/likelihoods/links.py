"""A log link that extrapolates linearly, so that a far input cannot overflow the mean."""

import math

from torch import Tensor

_LOG_SPAN = 40.0
"""The link is exact over this range of logarithms, which is a factor of 2e17."""


def log_range(high: float | None) -> tuple[float, float]:
    """Return the logarithms between which the link is exact."""
    return (-math.inf, math.inf) if high is None else (math.log(high) - _LOG_SPAN, math.log(high))


def limited(log_mean: Tensor, high: float | None) -> Tensor:
    """Make a mean grow linearly above `high`, and fall like a reciprocal far below it."""
    if high is None:
        return log_mean
    inside = log_mean.clamp(*log_range(high))
    return inside + (log_mean - inside).relu().log1p() - (inside - log_mean).relu().log1p()
