"""What a failed predictive check most likely means, and what to do about it."""

import re
from collections.abc import Hashable
from typing import Any

import numpy as np

from ppl_mlp.diagnostics.checks.replicates import Column
from ppl_mlp.diagnostics.checks.statistics import Cause
from ppl_mlp.encoding.columns import Categories, Indices
from ppl_mlp.likelihoods import LIKELIHOODS, Likelihood
from ppl_mlp.likelihoods.hurdle import ZERO_HEAD
from ppl_mlp.prediction.state import FitState

_TIME = re.compile(r"time|date|year|quarter|month|week|day|hour|period|^t$", re.IGNORECASE)
_NOTABLE, _STANDARD_ERRORS = 0.3, 3.0
"""A lag-1 correlation counts if it exceeds both of these. They are heuristics."""


def likeliest_cause(cause: Cause, column: Column, state: FitState) -> tuple[str, dict[str, Any]]:
    """Return the code of the finding on a failed check, and the figures that its remedy needs."""
    y, network = column.observed, state.program.network
    own = None if network is None else network.resolved.likelihood.of_column(column.position)
    match cause:
        case "repeats":
            if state.data.weight is None or state.encoding.rows.weight_type != "frequency":
                return "duplicates", {}
            are_shares = column.kind == "number" and y.min() >= 0 and y.max() <= 1
            return "weights_are_trials" if are_shares else "weights_repeat", {}
        case "likelihood":
            if found := _bound(column):
                return found
            is_sampled = state.approximation.kind == "chains"
            code = "wrong_likelihood" if is_sampled else "likelihood_or_method"
            return code, _other_likelihoods(column, own)
        case "exposure":
            spares_zeros = own and ZERO_HEAD in own.heads(1) and not _are_whole(column)
            return "exposure_of_zeros" if spares_zeros else "exposure", {}
        case "time":
            if (group := _group_of_neighbours(column, state)) is not None:
                return "varying_effects", {"group": group}
            return "serial_correlation", {}
        case "targets":
            is_modelled = state.likelihood.correlates_targets
            return "non_gaussian_targets" if is_modelled else "correlated_targets", {}
    others = _other_likelihoods(column, own) if column.kind == "number" else {}
    is_linear = network is not None and not network.depth
    return "stiff_mean", {"options": (), "hints": (), "is_linear": is_linear} | others


def _bound(column: Column) -> tuple[str, dict[str, Any]] | None:
    """Find a bound other than 0 that the targets pile up at, or a limit of 100 that they near."""
    y = column.observed
    if column.kind != "number" or column.rows.censored.any() or len(np.unique(y)) <= 20:
        return None
    for side, end in ((1, y.max()), (-1, y.min())):
        if abs(end) > 1e-6 * column.sd and column.mean(y == end) > 0.05:
            return "piled_at_bound", {"bound": float(end), "side": side}
    if y.min() >= 0 and 100 - column.sd / 2 < y.max() <= 100 + 1e-3:
        return "percentages", {}
    return None


def _group_of_neighbours(column: Column, state: FitState) -> Hashable:
    """Name a category whose level most rows share with the next one, if there is one."""
    inputs, x = state.encoding.inputs, column.rows.batch.x.numpy()
    for name, encoder in inputs.used.items() if not inputs.frozen else ():
        if isinstance(encoder, Categories) and len(encoder.levels) > 4:
            # A first stage shifts a linear category's columns, so only their largest is kept.
            own = x[:, inputs.spans[name][: len(encoder.levels)]]
            levels = own[:, 0] if isinstance(encoder, Indices) else own.argmax(1)
            if (np.diff(levels) == 0).mean() > 0.6:
                return name
    return None


def _other_likelihoods(column: Column, own: Likelihood | None) -> dict[str, Any]:
    """List the likelihoods that suit the observed values, apart from the one that failed.

    That is `own`, or None for a user's function.
    """
    y = column.observed
    if own and own.takes_trials:
        return {"options": (), "hints": ("dependent trials",)}
    has_precision = column.rows.batch.precision is not None
    if y.min() < 0 or (column.rows.censored < 0).any() or has_precision:
        names = ["student_t", "heteroscedastic"]
    elif column.rows.censored.any() and y.min() > 0:
        names = ["weibull", "log_normal"]
    elif _are_whole(column):
        names = ["negative_binomial", "hurdle" if y.min() == 0 else "log_normal"]
    elif y.min() == 0:
        names = ["hurdle"]
    elif column.sd > 0.3 * y.mean():
        names = ["gamma", "log_normal"]
    else:
        names = ["student_t", "heteroscedastic"]
    if y.min() > 0 and y.max() < 1 and not has_precision:
        names = ["beta", *names]
    if own is None:
        names = [names[0], "beta-binomial"] if names[0] == "negative_binomial" else names
        return {"options": names, "hints": ("own model",)}
    options = [f'"{name}"' for name in names if name != LIKELIHOODS.name_of(own)]
    if "negative_binomial" in names:
        of_counts = 'likelihoods.Hurdle("negative_binomial")'
        options = [of_counts if each == '"hurdle"' else each for each in options]
    if not options:  # Only a hurdle would do, and it was one.
        base = "log_normal" if LIKELIHOODS.name_of(own.inner) == "gamma" else "gamma"
        link = "" if ZERO_HEAD in own.heads(1) else ', link="poisson"'
        options = [f'likelihoods.Hurdle("{base}"{link})']
    has_offset = column.rows.batch.offset is not None
    hints = ["exposure"] if own.link_name == "identity" and has_offset and y.min() >= 0 else []
    hints += ["trials"] if "negative_binomial" in names else []
    return {"options": options, "hints": hints, "target": column.name}


def _are_whole(column: Column) -> bool:
    return np.allclose(column.observed, column.observed.round(), rtol=0, atol=1e-3)


def drifts(column: Column, state: FitState) -> bool:
    """Say whether the targets are serially correlated around a linear function of the inputs.

    A network can follow such a drift, so no check fails, and yet its forecasts go wrong.
    """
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
