"""A fit as ArviZ's groups."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppl_mlp.analysis import bridge
from ppl_mlp.data.targets import Labels, Numbers, SoftLabels, Targets, TaskColumns
from ppl_mlp.handlers import isolated, unvalidated
from ppl_mlp.inference.results import Draws
from ppl_mlp.record import Record

MOST_VALUES = 20_000_000
"""Beyond this many draws times rows, a fixed random choice of the rows is exported."""


def named_draws(record: Record) -> dict[str, NDArray[Any]]:
    """Each site's constrained values, as ``(chain, draw, ...)``."""
    leading = record.approximation.shape
    named = record.program.named(record.positions)
    return {
        name: values.detach().to(record.program.dtype).unflatten(0, leading).numpy().copy()
        for name, values in named.items()
    }


def to_arviz(record: Record, attrs: Mapping[str, str | int | float]) -> Any:
    """Predictions, log likelihoods and observations are in the user's units; classes are codes."""
    sites = {_safe(name): values for name, values in named_draws(record).items()}
    sampled: dict[str, dict[str, Any]] = {}
    if isinstance(record.approximation, Draws) and record.approximation.stats:
        stats = record.approximation.stats
        sampled["sample_stats"] = {name: values.numpy().copy() for name, values in stats.items()}
    if not len(record.x):
        group = "prior" if record.approximation.kind == "prior" else "posterior"
        return bridge.inference_data({group: sites} | sampled, {}, {}, attrs)
    targets, leading = record.encoding.targets, record.approximation.shape
    rows = record.some_rows(max(1, MOST_VALUES // (record.draws * record.columns))).sort().values

    def by_chain(values: NDArray[Any]) -> NDArray[Any]:
        return values.reshape(leading + values.shape[1:])

    with isolated(0), unvalidated():
        simulated = _in_units(targets, record.components(record.x[rows]).sample().numpy())
    dims = {"y": ["row", "output"][: simulated.ndim - 1]}
    coords = {"row": rows.numpy(), "output": [str(column) for column in targets.columns]}
    functions = record.predict_encoded(record.x[rows]).function_draws
    tasks: Any = [("", targets, functions)]
    if isinstance(targets, TaskColumns):
        prefixes = [_safe(f"{column}.") for column in targets.columns]
        tasks = zip(prefixes, targets.parts, functions.values(), strict=True)
    posterior = {}
    for prefix, part, values in tasks:
        last = f"{prefix}class" if isinstance(part, Labels) else "output"
        if isinstance(part, Labels):
            coords[last] = [str(label) for label in part.classes]
        posterior[f"{prefix}prediction"] = by_chain(values.astype(np.float32))
        dims[f"{prefix}prediction"] = ["row", last][: values.ndim - 1]
    groups: dict[str, dict[str, Any]] = {
        "posterior": posterior | sites,
        "posterior_predictive": {"y": by_chain(simulated)},
        "log_likelihood": {"y": by_chain(record.log_likelihoods(rows).numpy())},
        "observed_data": {"y": _in_units(targets, record.y[rows][None].double().numpy())[0]},
    } | sampled
    if record.approximation.kind == "prior":
        groups["prior"], groups["prior_predictive"] = map(groups.pop, list(groups)[:2])
        del groups["log_likelihood"]
    return bridge.inference_data(groups, dims, coords, attrs)


def _safe(name: str) -> str:
    """netCDF keeps "/" for its own groups."""
    return name.replace("/", "_")


def _in_units(targets: Targets, values: NDArray[Any]) -> NDArray[Any]:
    match targets:
        case TaskColumns(parts=parts):
            each = [
                part.decode(column) if isinstance(part, Numbers) else column
                for part, column in zip(parts, np.moveaxis(values, -1, 0), strict=True)
            ]
            return np.stack(each, axis=-1)
        case Numbers():
            return targets.decode(values)
        case SoftLabels():
            return values
    return values.reshape(values.shape[:2]).astype(int)
