"""The predictive checks. Each computes a statistic of the rows and of every replicate of them.

To add one, write a function that yields `Statistic`s, and list it in `OF_A_COLUMN`. The tolerances
say how large a gap must be to matter. They were set on half of `benchmarks/wrong_models.py`.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ppl_mlp.diagnostics.checks.censoring import kaplan_meier
from ppl_mlp.diagnostics.checks.replicates import Column
from ppl_mlp.rows.frames import Floats, Mask

Cause = Literal["repeats", "likelihood", "exposure", "time", "function", "targets"]

_ALL: tuple[str, Mask | slice] = "", slice(None)
_FEWEST_TO_SPLIT = 45
"""With fewer rows, a third of them is too small to check."""
_REPETITION = 1.75
"""If each input appears this often, 90% intervals that treat copies as evidence cover 79%."""


class Statistic(NamedTuple):
    name: str
    values: Floats
    """The statistic of the observed rows, and then that of each replicate."""
    cause: Cause
    """The likeliest cause of a gap."""
    below: float
    above: float
    """The observed value may lie this far below or above the expected one without mattering."""
    form: str = ".0%"


def _thirds(column: Column, key: Floats, of: str) -> Iterator[tuple[str, Mask | slice]]:
    """Yield the name and a mask of the rows in each third by `key`. Ties stay together."""
    if len(key) >= _FEWEST_TO_SPLIT:
        cuts = np.quantile(key, [1 / 3, 2 / 3], weights=column.rows.weight, method="inverted_cdf")
        thirds = np.searchsorted(cuts, key)
        for i, level in enumerate(("low", "middle", "high")):
            if _FEWEST_TO_SPLIT / 3 <= (thirds == i).sum() < len(key):
                yield f", {level} {of}", thirds == i


def _by_prediction(column: Column) -> Iterator[tuple[str, Mask | slice]]:
    # Leaving a row out moves its prediction away from it. So unless the predictions vary for
    # better reasons, sorting by them would sort by the residuals.
    noise = np.median(np.abs(column.observed - column.prediction))
    if column.prediction.std() > 0.25 * min(noise, column.sd):
        yield from _thirds(column, column.prediction, "predictions")


def _by_exposure(column: Column) -> Iterator[tuple[str, Mask | slice]]:
    if (offset := column.rows.batch.offset) is not None:
        yield from _thirds(column, offset.numpy(), "exposure or offset")


def _is_plain_number(column: Column) -> bool:
    return column.kind == "number" and not column.rows.censored.any()


def repeats(column: Column) -> Iterator[Statistic]:
    """Rows with the same inputs should differ by the noise. Copies and weights do not."""
    first = np.unique(column.rows.inputs, return_index=True)[1]
    first = first[~np.isnan(column.rows.agreement[first])]
    if column.kind != "share" and column.rows.repetition >= _REPETITION and len(first):
        own = column.rounded(column.censored[0][1:, first])
        same = np.vstack([column.rows.agreement[first], own == np.roll(own, 1, axis=0)]).mean(1)
        name, gap = "share of repeated inputs with identical targets", 0.75 * (1 - same[1:].mean())
        yield Statistic(name, same, "repeats", math.inf, gap)


def plain_range(column: Column) -> Iterator[Statistic]:
    """A fit should not predict negative amounts, shares over 1, or values past a ceiling."""
    y, margin = column.observed, column.step / 2
    if column.kind != "number":
        return
    for sign, word, usual in ((-1, "below", [0.0]), (1, "above", [1.0, 100.0])):
        end = sign * (sign * y).max()
        is_pile = len(np.unique(y)) > 20 and column.mean(y == end) > 0.05
        near = [b for b in usual if y.min() >= 0 and sign * b >= sign * end and end >= b / 2]
        bounds = [end] if is_pile else near
        if sign < 0 and column.floored and (y == 0).sum() > 1:  # The share of zeros judges it.
            continue
        if bounds and not (column.rows.censored[y == end] == sign).any():
            beyond = column.mean(sign * (column.values - bounds[0]) > margin + 1e-9 * column.sd)
            if beyond.any():
                name = f"share {word} {bounds[0]:g}"
                yield Statistic(name, beyond, "likelihood", 0.025, math.inf)


def zeros(column: Column) -> Iterator[Statistic]:
    y, margin = column.observed, column.step / 2
    if _is_plain_number(column) and ((y == 0).sum() > 1 or (column.step == 1 and y.min() >= 0)):
        is_zero = (column.values if y.min() >= 0 else np.abs(column.values)) <= margin
        gap = 0.05 if y.min() >= 0 else 0.12  # Among signed values, rounding makes zeros too.
        yield Statistic("share of zeros", column.mean(is_zero), "likelihood", gap, gap)
        for where, rows in _by_exposure(column):
            share = column.mean(is_zero, rows)
            yield Statistic(f"share of zeros{where}", share, "exposure", 0.07, 0.07)


def survival(column: Column) -> Iterator[Statistic]:
    """Compare Kaplan-Meier estimates, at times that the uncensored rows span."""
    events = column.observed[column.rows.censored == 0]
    if column.rows.censored.any() and len(events) >= 10:
        values, sides = column.censored
        times, curves = kaplan_meier(values, sides <= 0, column.rows.weight)
        curves = np.pad(curves, ((0, 0), (1, 0)), constant_values=1.0)
        for time in np.unique(np.quantile(events, [0.1, 0.35, 0.65, 0.9])):
            found = curves[np.arange(len(curves)), (times <= time).sum(1)]
            name = f"share that outlast {float(f'{time:.3g}'):,g}"
            yield Statistic(name, found, "likelihood", 0.04, 0.04)


def totals(column: Column) -> Iterator[Statistic]:
    """An amount's total matters to 5%, and any other mean to a tenth of the targets' sd."""
    if not _is_plain_number(column):
        return
    groups: list[tuple[str, Mask | slice, Cause, float]] = [(*_ALL, "likelihood", 1)]
    groups += [(*each, "exposure", 3) for each in _by_exposure(column)]
    groups += [(*each, "function", 3) for each in _by_prediction(column)]
    for where, rows, cause, slack in groups:
        count = column.rows.weight[rows].sum()
        means, gap = column.mean(column.values, rows), 0.1 * column.sd
        if column.observed.min() >= 0:
            gap = min(gap, 0.05 * max(float(means[0]), float(column.mean(column.observed)) / 3))
        gap *= slack * count
        yield Statistic(f"total{where}", count * means, cause, gap, gap, ".4g")


def calibration(column: Column) -> Iterator[Statistic]:
    if column.kind != "number":
        for where, rows in [_ALL, *_by_exposure(column), *_by_prediction(column)]:
            share = column.mean(column.values, rows)
            # A fit that has seen the rows is right more often than it expects, which is no fault.
            is_high, surplus = np.median(share[1:]) > 0.5, 0.07 if column.left_out else math.inf
            below, above = (0.07, surplus) if is_high else (surplus, 0.07)
            cause: Cause = "exposure" if "exposure" in where else "function"
            yield Statistic(f"class frequency{where}", share, cause, below, above)


def coverage(column: Column) -> Iterator[Statistic]:
    if column.kind != "number":
        return
    miss, surplus = np.abs(2 * column.pit - 1), 0.1 if column.left_out else math.inf
    share = column.mean(miss < 0.5)
    yield Statistic("coverage of 50% intervals", share, "likelihood", 0.1, surplus)
    for where, rows in [_ALL, *_by_prediction(column)]:
        share = column.mean(miss < 0.9, rows)
        name = f"coverage of 90% intervals{where}"
        yield Statistic(name, share, "likelihood", 0.1 if where else 0.06, math.inf)


def skewness(column: Column) -> Iterator[Statistic]:
    """A tail that is too long on one side biases the mean, yet may leave the coverage right."""
    if column.kind == "number":
        z = column.residuals - column.mean(column.residuals)[:, None]
        values = column.mean(z * z * z) / column.mean(z * z) ** 1.5
        yield Statistic("skewness of the quantile residuals", values, "likelihood", 0.5, 0.5, ".2f")


def serial_correlation(column: Column) -> Iterator[Statistic]:
    """Dates interleave a panel's series, which the table's own order may keep apart."""
    rows, kept = column.rows, column.without_copies
    is_frequency_table = len(np.unique(rows.inputs)) < 0.8 * len(kept) < 0.64 * len(rows.inputs)
    if len(kept) <= 15 or is_frequency_table:
        return
    orders, by_row = {"time": kept} if rows.dated else {}, kept[rows.places[kept].argsort()]
    if not rows.is_sorted and not (rows.dated and (by_row == kept).all()):
        orders["row"] = by_row
    for order, chosen in orders.items():
        z, name = column.residuals[:, chosen], f"lag-1 correlation of residuals, in {order} order"
        yield Statistic(name, _correlation(z[:, 1:], z[:, :-1]), "time", math.inf, 0.12, ".2f")


def correlation_between(columns: Sequence[Column]) -> Iterator[Statistic]:
    """Test the pair of numeric targets whose residuals are most strongly correlated."""
    found = []
    for a, b in itertools.combinations([c for c in columns if c.kind == "number"][:10], 2):
        shared, i, j = np.intersect1d(a.rows.places, b.rows.places, return_indices=True)
        if len(shared) >= 15:
            values = _correlation(a.residuals[:, i], b.residuals[:, j])
            name = f"correlation of the residuals of {a.name} and {b.name}"
            found.append(Statistic(name, values, "targets", 0.25, 0.25, ".2f"))
    yield from sorted(found, key=lambda each: abs(each.values[0] - each.values[1:].mean()))[-1:]


def _correlation(a: Floats, b: Floats) -> Floats:
    a, b = a - a.mean(1, keepdims=True), b - b.mean(1, keepdims=True)
    return (a * b).sum(1) / np.sqrt((a * a).sum(1) * (b * b).sum(1) + 1e-300)


OF_A_COLUMN = (
    repeats,
    plain_range,
    zeros,
    survival,
    totals,
    coverage,
    skewness,
    calibration,
    serial_correlation,
)
"""If several fail for one cause, the gravest is reported, or among equals the first here."""
