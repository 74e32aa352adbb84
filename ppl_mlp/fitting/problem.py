"""From the arguments of `fit` to a problem that is ready for any method."""

from collections.abc import Mapping
from typing import Any

from ppl_mlp.adapters import adapter_for
from ppl_mlp.adapters.base import Preparation, Problem
from ppl_mlp.encoding.options import RowEncoding, WeightType
from ppl_mlp.posterior import Posterior
from ppl_mlp.rows import OPTIONS
from ppl_mlp.rows.alignment import refuse_reordered, refuse_reordered_pair

PREPARATION = ("standardize", "whiten", "squash", "validation", "shuffle")
"""The arguments of `fit` and `compare` that are fields of a `Preparation`."""


def prepare(
    model: Any,
    X: Any = None,
    y: Any = None,
    *,
    data: Mapping[str, Any] | None = None,
    start: Posterior | None = None,
    weight_type: WeightType = "auto",
    **options: Any,
) -> Problem:
    """`options` are row options, and the fields of a `Preparation`."""
    given = {name: options.pop(name, None) for name in OPTIONS}
    adapter = adapter_for(model, data)
    if not isinstance(start, Posterior | None):
        raise ValueError(f"Got start={start!r}; expected the Posterior of an earlier fit.")
    if start is not None and (earlier := start._state.encoding).rows.columns:
        has_weights = given["weights"] is not None
        given = earlier.rows.carried_over(earlier.inputs.table(X), given)
        if given["weights"] is not None and not has_weights:
            weight_type = earlier.rows.weight_type
    how = Preparation(RowEncoding.of(given, weight_type), **options)
    refuse_reordered(X, y=y, **given)
    refuse_reordered_pair(how.validation, "validation")
    rows = adapter.read(X, y, how.options, given)
    if start is None:
        return adapter.prepare(rows, how)
    return adapter.resume(start.model, start._state, rows, how)
