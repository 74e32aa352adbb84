"""Predictive checks: whether the model could have produced the rows that it was fitted to.

A statistic of the rows is compared with the same statistic of replicates from the fit (Gelman, Meng
and Stern 1996). A check fails only if the gap is both beyond chance and large enough to matter.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri
from torch import Tensor

from ppl_mlp.diagnostics.checks.causes import drifts, likeliest_cause
from ppl_mlp.diagnostics.checks.replicates import Column, replicate
from ppl_mlp.diagnostics.checks.rows import CheckedRows
from ppl_mlp.diagnostics.checks.statistics import OF_A_COLUMN, Cause, Statistic, correlation_between
from ppl_mlp.findings import Finding
from ppl_mlp.prediction.state import FitState

_FEWEST_ROWS = 10
_LEVEL = 0.002
"""Each check's false alarm rate. It is divided among several targets (Bonferroni)."""
_GRAVE = 4.0
"""A gap of this many tolerances, or this many repeats of each row, makes the fit unreliable."""
_OF_ONE_TARGET = ("likelihood", "exposure", "function")


def no_checks() -> pd.DataFrame:
    return pd.DataFrame(columns=_Result._fields).astype(float).astype({"passed": bool})


@dataclass(frozen=True)
class Checks:
    table: pd.DataFrame = field(default_factory=no_checks)
    findings: dict[tuple[Cause, str | None], Finding] = field(default_factory=dict)
    """There is one for each cause and target that a failed check points to, largest gap first."""
    time: int | None = None
    """If the noise is serially correlated, this is the index of the encoded input that is time."""

    @property
    def causes(self) -> set[Cause]:
        return {cause for cause, _ in self.findings}


def run_checks(state: FitState, chains: Tensor | slice = slice(None)) -> Checks:
    if state.data.rows < _FEWEST_ROWS or not state.likelihood.is_generative:
        return Checks()
    rows = CheckedRows.of(state)
    try:
        columns = [c for c in replicate(state, rows, chains) if len(c.observed) >= _FEWEST_ROWS]
    except (NotImplementedError, RuntimeError):  # Not every distribution can be sampled.
        return Checks()
    with np.errstate(all="ignore"):
        each = [(s, c, c.name) for check in OF_A_COLUMN for c in columns for s in check(c)]
        each += [(statistic, columns[0], None) for statistic in correlation_between(columns)]
        table, failed = {}, defaultdict[tuple[Cause, str | None], list[tuple[float, Finding]]](list)
        for statistic, column, target in each:
            name = statistic.name if target is None else f"{target}: {statistic.name}"
            table[name] = row = _judged(statistic, _LEVEL / len(columns))
            if not row.passed:
                key = statistic.cause, target if statistic.cause in _OF_ONE_TARGET else None
                failed[key].append((row.excess, _finding(name, statistic, row, column, state)))
    findings = {
        key: min((finding for _, finding in own), key=lambda each: not each.is_grave)
        for key, own in sorted(failed.items(), key=lambda pair: -max(e for e, _ in pair[1]))
    }
    persists = ("time", None) in findings or any(drifts(column, state) for column in columns)
    results = pd.DataFrame(table.values(), list(table)) if table else no_checks()
    return Checks(results, findings, rows.time if persists else None)


class _Result(NamedTuple):
    observed: float
    expected: float
    lower: float
    upper: float
    passed: bool

    @property
    def excess(self) -> float:
        """Return the gap, as a multiple of the largest that would pass."""
        bound = self.upper if self.observed > self.expected else self.lower
        return abs(self.observed - self.expected) / (abs(bound - self.expected) + 1e-300)


def _judged(statistic: Statistic, level: float) -> _Result:
    """There are too few replicates for so small a `level`, so extrapolate their central 95%."""
    stretch, observed = ndtri(level / 2) / ndtri(0.025), float(statistic.values[0])
    points = np.quantile(statistic.values[1:], [0.025, 0.5, 0.975])
    is_share = statistic.form == ".0%"
    if is_share:  # A share is nearer to Gaussian on the arcsine scale.
        points = np.arcsin(points.clip(0, 1) ** 0.5)
    points = points[1] + stretch * (points - points[1])
    if is_share:
        points = np.sin(points.clip(0, np.pi / 2)) ** 2
    low, expected, high = points.tolist()
    lower, upper = min(low, expected - statistic.below), max(high, expected + statistic.above)
    if is_share:
        lower, upper = max(lower, 0.0), min(upper, 1.0) + 1e-9
    return _Result(observed, expected, lower, upper, not (observed < lower or observed > upper))


def _finding(
    name: str, statistic: Statistic, row: _Result, column: Column, state: FitState
) -> Finding:
    gap = row.observed - row.expected
    if statistic.cause == "repeats":
        is_grave = column.rows.repetition > _GRAVE
    else:
        is_grave = statistic.cause not in ("time", "targets") and (
            abs(gap) > _GRAVE * (statistic.above if gap > 0 else statistic.below)
        )
    code, figures = likeliest_cause(statistic.cause, column, state)
    figures |= {"observed": row.observed, "expected": row.expected, "form": statistic.form}
    return Finding.fault(code, grave=is_grave, check=name, **figures)
