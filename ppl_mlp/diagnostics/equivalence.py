"""Whether two fits give one posterior: a test of equivalence that allows for Monte Carlo error.

It is the two one-sided tests of Schuirmann 1987, at 5% each, on the means and the sds of many
quantities at once. Their errors come from batch means, so they include what is shared between
quantities, and what chains in different modes disagree on.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self, cast

import numpy as np
import scipy

from ppl_mlp.rows.frames import Floats

SHIFT = 0.2
"""Means may differ by so many sds, in root mean square. A 90% interval then covers 89.3%."""
SPREAD = 1.1
"""Sds may differ by this factor in geometric mean. A 90% interval then covers 86.5% to 93%."""
_SCATTER = 2 * math.log(SPREAD)
"""Errors in single sds may cancel in that mean, so their root mean square is bounded too."""
_LEVEL = 0.95
_BATCHES, _FEWEST_CHAINS, _APART = 16, 3, 1.5
"""Chains are cut into so many batches in all, unless whole chains show this much more variance.

They then have not forgotten their starts, and only they are independent.
"""
_TAILS = 0.01
"""Draws are winsorised at this quantile, since a heavy tail leaves the sd itself too noisy."""
_NO_SPREAD = 1e-3

Fault = Literal["too narrow", "too wide", "shifted", "uneven"]


class Moments(NamedTuple):
    """Each quantity's mean and sd, and their Monte Carlo errors.

    For either `errors`, ``errors.T @ errors`` is the covariance of the estimates. Those of the sds
    are relative.
    """

    mean: Floats
    sd: Floats
    mean_errors: Floats
    sd_errors: Floats

    @classmethod
    def of(cls, draws: Floats) -> Self:
        """Summarise ``(chains, draws, quantities)``."""
        chains, length, _ = draws.shape
        flat = draws.reshape(chains * length, -1)
        flat = flat.clip(*np.quantile(flat, [_TAILS, 1 - _TAILS], axis=0))
        mean, sd = flat.mean(0), flat.std(0, ddof=min(1, len(flat) - 1))
        centred, variance = flat - mean, np.where(sd > 0, sd**2, 1)

        def errors(count: int) -> tuple[Floats, Floats]:
            batches = np.array_split(centred, count := min(count, len(flat)))
            found = np.array([[own.mean(0), np.square(own).mean(0) / 2] for own in batches])
            found = (found - found.mean(0)) / max(1, count * (count - 1)) ** 0.5
            return found[:, 0], found[:, 1] / variance

        def noise(own: tuple[Floats, Floats]) -> float:
            return float((np.square(own[0]) / variance + np.square(own[1])).sum())

        cut, whole = errors(chains * math.ceil(_BATCHES / chains)), errors(chains)
        are_apart = chains >= _FEWEST_CHAINS and noise(whole) > _APART * noise(cut)
        return cls(mean, sd, *(whole if are_apart else cut))


class Estimate(NamedTuple):
    value: float
    margin: float
    """The truth lies less than this above the value with 95% confidence, and likewise below."""


class Discrepancy(NamedTuple):
    """How a fit differs from a reference over some quantities, net of Monte Carlo error."""

    squared_shift: Estimate
    """The mean square of the means' difference, in the reference's sds."""
    log_spread: Estimate
    """The mean of the log ratio of the sds."""
    squared_scatter: Estimate
    """The mean square of that log ratio."""

    @classmethod
    def of(cls, ours: Moments, theirs: Moments) -> Self | None:
        """Compare the quantities that vary under the reference, `theirs`, if any do."""
        varies = theirs.sd > 1e-12 * np.abs(theirs.mean)
        if not varies.any():
            return None
        ours, theirs = (Moments(*(each[..., varies] for each in own)) for own in (ours, theirs))
        shifts = (ours.mean - theirs.mean) / theirs.sd
        logs = np.log(np.maximum(ours.sd / theirs.sd, _NO_SPREAD))
        of_means = [ours.mean_errors / theirs.sd, theirs.mean_errors / theirs.sd]
        of_sds = [ours.sd_errors, theirs.sd_errors]
        return cls(_mean_square(shifts, of_means), _mean(logs, of_sds), _mean_square(logs, of_sds))

    @classmethod
    def of_noise(cls, own: Moments) -> Self | None:
        """Return how far Monte Carlo error alone may have put a fit from what it converges to."""
        if not (varies := own.sd > 1e-12 * np.abs(own.mean)).any():
            return None
        of_means, of_sds = own.mean_errors[:, varies] / own.sd[varies], own.sd_errors[:, varies]
        shift, scatter = (Estimate(0.0, np.square(e).sum(0).mean()) for e in (of_means, of_sds))
        return cls(shift, _mean(np.zeros(1), [of_sds]), scatter)

    @classmethod
    def pooled(cls, each: Sequence[Self]) -> Self:
        """Average the discrepancies of independent runs."""
        values, margins = np.moveaxis(np.array(each), 2, 0)
        return cls(*map(Estimate, values.mean(0), np.hypot.reduce(margins) / len(each)))

    @property
    def shift(self) -> float:
        return math.sqrt(max(0.0, self.squared_shift.value))

    @property
    def spread(self) -> float:
        found = math.exp(self.log_spread.value)
        return 0.0 if math.isclose(found, _NO_SPREAD) else found

    @property
    def scatter(self) -> float:
        return math.sqrt(max(0.0, self.squared_scatter.value))

    @property
    def is_within_tolerance(self) -> bool:
        """Whether the two are shown to agree. Failing to show a difference is not enough."""
        return max(self.in_tolerances(margins=1).values()) <= 1

    def in_tolerances(self, margins: int) -> dict[Fault, float]:
        """Measure each fault by its tolerance, with so many `margins` added to its size."""
        shift, spread, scatter = self
        sds = {"too narrow": -spread.value, "too wide": spread.value}
        found = {k: (v + margins * spread.margin) / math.log(SPREAD) for k, v in sds.items()}
        for name, own, tolerance in (("shifted", shift, SHIFT), ("uneven", scatter, _SCATTER)):
            # An estimate below 0 is luck, and must not pay for the margin.
            square = max(0.0, own.value) + margins * own.margin
            found[name] = math.sqrt(max(0.0, square)) / tolerance
        return cast(dict[Fault, float], found)


def _mean(values: Floats, errors: Sequence[Floats]) -> Estimate:
    """Average `values`, with Welch's interval over the independent fits that `errors` are of."""
    variances = np.array([np.square(each.mean(1)).sum() for each in errors]) + 1e-100
    freedom = np.array([max(1, len(each) - 1) for each in errors])
    quantile = scipy.stats.t.ppf(_LEVEL, variances.sum() ** 2 / (variances**2 / freedom).sum())
    return Estimate(float(values.mean()), float(quantile * variances.sum() ** 0.5))


def _mean_square(values: Floats, errors: Sequence[Floats]) -> Estimate:
    """Estimate the mean square of what `values` measure, less the part that their noise adds.

    For Gaussian noise of covariance C around d, the sum of squares has a mean of ``d'd + tr(C)``
    and a variance of ``2 tr(C C) + 4 d'C d``.
    """
    joined, total = np.vstack(errors), np.square(values).sum()
    net = total - np.square(joined).sum()
    share = max(0.0, net) / total if total else 0.0
    variance = 2 * np.square(joined @ joined.T).sum() + 4 * share * np.square(joined @ values).sum()
    margin = scipy.stats.norm.ppf(_LEVEL) * variance**0.5
    return Estimate(float(net / len(values)), float(margin / len(values)))
