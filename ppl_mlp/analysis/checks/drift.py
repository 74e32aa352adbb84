"""Whether a time series wanders, which a network can follow but not foresee.

Its residuals then look independent, so no predictive check fails, and yet a forecast goes wrong.
"""

import re

import numpy as np

from ppl_mlp.analysis.checks.replicates import Column
from ppl_mlp.prediction.state import FitState

_TIME = re.compile(r"time|date|year|quarter|month|week|day|hour|period|^t$", re.IGNORECASE)
_NOTABLE, _STANDARD_ERRORS = 0.3, 3.0
"""A lag-1 correlation counts if it exceeds both of these. They are heuristics."""


def drifts(column: Column, state: FitState) -> bool:
    """Say whether the targets are serially correlated around a linear function of the inputs."""
    rows, kept = column.rows, column.without_copies
    if column.kind != "number" or rows.time is None or not _is_time(column, rows.time, state):
        return False
    x, y = rows.batch.x.double().numpy()[kept], column.observed[kept]
    x = np.column_stack([np.ones(len(x)), x if x.shape[1] < len(x) / 3 else x[:, rows.time]])
    errors = y - x @ np.linalg.lstsq(x, y)[0]
    bound = max(_NOTABLE, _STANDARD_ERRORS / len(y) ** 0.5)
    return bool(errors[1:] @ errors[:-1] > bound * errors @ errors)


def _is_time(column: Column, time: int, state: FitState) -> bool:
    """Any sorted input rises from row to row. Time is a date, is named so, or counts the rows."""
    span = 0 if state.extent is None else state.extent.high[time] - state.extent.low[time]
    is_named = _TIME.search(str(state.encoding.inputs.names[time])) is not None
    return column.rows.dated or is_named or span == state.data.rows - 1
