"""A fit as ArviZ's groups."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ppl_mlp.analysis import bridge
from ppl_mlp.data.encoding import Numbers
from ppl_mlp.handlers import isolated, unvalidated
from ppl_mlp.inference.results import Draws
from ppl_mlp.record import Record

MOST_VALUES = 50_000_000
"""Beyond this many draws times rows, a fixed random choice of the rows is exported."""


def named_draws(record: Record) -> dict[str, NDArray[Any]]:
    """Each site's constrained values, as ``(chain, draw, ...)``."""
    leading = record.chains.shape[:2]
    named = record.program.named(record.positions)
    return {
        name: values.detach().to(record.program.dtype).unflatten(0, leading).numpy().copy()
        for name, values in named.items()
    }


def to_arviz(record: Record, attrs: Mapping[str, str | int | float]) -> Any:
    """Predictions, log likelihoods and observations are in the user's units; classes are codes."""
    targets, leading = record.encoding.targets, tuple(record.chains.shape[:2])
    rows = record.some_rows(max(1, MOST_VALUES // (record.draws * record.columns))).sort().values

    def in_units(values: torch.Tensor) -> NDArray[Any]:
        if isinstance(targets, Numbers):
            return targets.decode(values.numpy())
        return values.reshape(values.shape[:2]).long().numpy()

    def by_chain(values: NDArray[Any]) -> NDArray[Any]:
        return values.reshape(leading + values.shape[1:])

    with isolated(0), unvalidated():
        simulated = in_units(record.components(record.x[rows]).sample())
    functions = record.predict_encoded(record.x[rows]).function_draws
    # netCDF keeps "/" for its own groups.
    posterior = {name.replace("/", "_"): draws for name, draws in named_draws(record).items()}
    groups: dict[str, dict[str, Any]] = {
        "posterior": {"prediction": by_chain(functions.astype(np.float32)), **posterior},
        "posterior_predictive": {"y": by_chain(simulated)},
        "log_likelihood": {"y": by_chain(record.log_likelihoods(rows).numpy())},
        "observed_data": {"y": in_units(record.y[rows][None].double())[0]},
    }
    if isinstance(record.approximation, Draws) and record.approximation.stats:
        stats = record.approximation.stats
        groups["sample_stats"] = {name: values.numpy().copy() for name, values in stats.items()}

    last = "output" if isinstance(targets, Numbers) else "class"
    labels = targets.columns if isinstance(targets, Numbers) else targets.classes
    dims = {
        "prediction": ["row", last][: functions.ndim - 1],
        "y": ["row", last][: simulated.ndim - 1],
    }
    coords = {"row": rows.numpy(), last: [str(label) for label in labels]}
    return bridge.inference_data(groups, dims, coords, attrs)
