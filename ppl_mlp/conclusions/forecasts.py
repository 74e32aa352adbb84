"""A warning for predictions of later times, from a fit whose errors persist over time."""

from typing import Any

from ppl_mlp._internal.warning import silenced
from ppl_mlp.findings import Finding, show
from ppl_mlp.prediction.state import FitState


def warn_if_forecast(state: FitState, time: int | None, X: Any) -> None:
    """Warn if rows of `X` lie after the training rows, along the encoded input `time`."""
    if time is None or state.extent is None:
        return
    inputs = state.encoding.inputs
    with silenced():  # Predicting gave them.
        later = inputs.unscaled(inputs.table(X))[:, time] > state.extent.high[time]
    if later.any():
        column = inputs.names[time]
        show(Finding.fault("forecast", later=later.sum(), rows=len(later), column=column))
