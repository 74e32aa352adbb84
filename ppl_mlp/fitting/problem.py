"""From the arguments of `fit` to a problem that is ready for any method."""

from collections.abc import Mapping
from typing import Any

from ppl_mlp.adapters import adapter_for
from ppl_mlp.adapters.base import Preparation, Problem
from ppl_mlp.encoding.options import RowEncoding, WeightType
from ppl_mlp.posterior import Posterior
from ppl_mlp.rows import OPTIONS
from ppl_mlp.rows.alignment import warn_if_pair_is_reordered, warn_if_reordered

PREPARATION = ("standardize", "whiten", "squash", "validation", "shuffle")
"""The arguments of `fit` and `compare` that are fields of a `Preparation`."""


def prepare(
    model: Any,
    X: Any = None,
    y: Any = None,
    *,
    data: Mapping[str, Any] | None = None,
    start: Posterior | None = None,
    weight_type: WeightType = "frequency",
    **options: Any,
) -> Problem:
    """`options` are row options, and the fields of a `Preparation`."""
    given = {name: options.pop(name, None) for name in OPTIONS}
    how, adapter = (
        Preparation(RowEncoding.of(given, weight_type), **options),
        adapter_for(model, data),
    )
    warn_if_reordered(X, y=y, **given)
    warn_if_pair_is_reordered(how.validation, "validation")
    rows = adapter.read(X, y, how.options, given)
    if start is None:
        return adapter.prepare(rows, how)
    if not isinstance(start, Posterior):
        raise ValueError(f"Got start={start!r}; expected the Posterior of an earlier fit.")
    return adapter.resume(start.model, start._state, rows, how)
