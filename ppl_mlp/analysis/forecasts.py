"""A warning for predictions of later times, from a fit whose errors persist over time."""

from typing import Any

from ppl_mlp._internal.warning import FitWarning, silenced, warn
from ppl_mlp.prediction.state import FitState


def warn_if_forecast(state: FitState, time: int | None, X: Any) -> None:
    """Warn if rows of `X` lie after the training rows, along the encoded input `time`."""
    if time is None or state.extent is None:
        return
    inputs = state.encoding.inputs
    with silenced():  # Predicting gave them.
        later = inputs.unscaled(inputs.table(X))[:, time] > state.extent.high[time]
    if later.any():
        warn(
            f"{later.sum():,} of the {len(later):,} rows to predict come after the training rows "
            f"in {inputs.names[time]!r}, and this forecast's intervals are probably too narrow. "
            "The targets are serially correlated, so errors persist, but the model takes them as "
            "independent. Fit the change from one row to the next and add up samples of it, or "
            "use a time-series model. To measure the real error, compare with shuffle=False.",
            FitWarning,
        )
