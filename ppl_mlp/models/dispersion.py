"""Giving each row's distribution its own number of trials, or its own precision."""

from typing import Any

import pyro.distributions as dist
from torch import Tensor

from ppl_mlp.data.batch import Batch
from ppl_mlp.models.distributions import PreciseBinomial, PreciseGamma, UnrolledMultivariateNormal

_SCALED = (dist.Normal, dist.Laplace, dist.LogNormal)
WITH_NOISE_VARIANCE = (
    *_SCALED,
    dist.StudentT,
    dist.Gamma,
    PreciseGamma,
    UnrolledMultivariateNormal,
)
"""A precision can divide the variance of these exact types. A subclass may differ."""


def for_rows(distribution: Any, batch: Batch, row_dims: int) -> Any:
    """Apply the trials or precisions of `batch`. One row's target has `row_dims` dimensions."""
    by_row = (..., *[None] * (row_dims - len(distribution.event_shape)))
    if batch.trials is not None:
        logits = distribution.logits
        return PreciseBinomial(batch.trials.to(logits)[by_row], logits=logits, validate_args=False)
    if batch.precision is not None:
        return _with_precision(distribution, batch.precision[by_row])
    return distribution


def _with_precision(own: Any, precision: Tensor) -> Any:
    kind = type(own)
    if isinstance(own, dist.Gamma):
        return kind(own.concentration * precision, own.rate * precision, validate_args=False)
    shrink = precision.to(own.loc).rsqrt()
    if kind in _SCALED:
        return kind(own.loc, own.scale * shrink, validate_args=False)
    if kind is dist.StudentT:
        return kind(own.df, own.loc, own.scale * shrink, validate_args=False)
    return kind(own.loc, scale_tril=own.scale_tril * shrink[:, None, None], validate_args=False)
