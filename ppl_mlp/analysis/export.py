"""A fit as ArviZ's groups."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ppl_mlp._internal import limits
from ppl_mlp._internal.batching import chunks, over_draws
from ppl_mlp._internal.handlers import isolated, unvalidated
from ppl_mlp._internal.warning import warn
from ppl_mlp.analysis import arviz_compat
from ppl_mlp.data.batch import Batch
from ppl_mlp.data.targets import Labels, Numbers, SoftLabels, Targets, TaskColumns
from ppl_mlp.density.prior_draws import prior_draws
from ppl_mlp.inference.results import Approximation, Draws
from ppl_mlp.prediction.state import FitState

MOST_VALUES = 20_000_000
"""Beyond this many draws times rows times columns, a fixed random subset of rows is exported.

It is a heuristic that keeps each array within 160 MB in float64.
"""
_PRIOR_DRAWS = 200


class _Observations(NamedTuple):
    """Holds what ArviZ leaves out one at a time: each row, or each copy of a weighted row."""

    batch: Batch
    rows: Tensor
    """These are the positions among the training rows that they are copies of."""
    dim: str
    """This is "row" if there is exactly one for each row, and otherwise "observation"."""


def named_draws(state: FitState) -> dict[str, NDArray[Any]]:
    """Return each site's constrained values, as ``(chain, draw, ...)``."""
    leading = state.approximation.shape
    named = state.program.on(state.data).named(state.positions)
    return {
        name: values.detach().to(state.program.dtype).unflatten(0, leading).numpy().copy()
        for name, values in named.items()
    }


def to_arviz(state: FitState, attrs: Mapping[str, str | int | float], most_draws: int = 0) -> Any:
    """Export a fit to ArviZ, with classes as integer codes.

    Predictions, log likelihoods and observations are in the user's units. With `most_draws`, the
    export is for a file: each chain is thinned evenly, and single precision serves where it can.
    """
    groups, dims, coords = _whole(state)
    if most_draws:
        for name in groups.keys() - arviz_compat.UNSAMPLED:
            is_aside = name.startswith("prior") and "posterior" in groups
            most = most_draws // 4 if is_aside else most_draws
            groups[name] = {k: _compact(_thinned(v, max(most, 1))) for k, v in groups[name].items()}
    found = state.approximation
    attrs = {**attrs, "temperature": float(found.temperature), "kl_weight": float(found.kl_weight)}
    return arviz_compat.inference_data(groups, dims, coords, attrs)


def _thinned(values: NDArray[Any], most: int) -> NDArray[Any]:
    return values[:, :: math.ceil(values.shape[0] * values.shape[1] / most)]


def _compact(values: NDArray[Any]) -> NDArray[Any]:
    """Round ``(chain, draw, ...)`` to single precision, unless that would blur its spread."""
    if values.dtype != np.float64:
        return values
    with np.errstate(all="ignore"):
        single, spread = values.astype(np.float32), values.std((0, 1))
        spread = np.where(spread > 0, spread, values.std())
        return values if (np.abs(single - values) > 1e-3 * spread).mean() > 0.01 else single


def sample_stats(found: Approximation) -> dict[str, NDArray[Any]]:
    stats = found.stats if isinstance(found, Draws) else {}
    return {name: values.numpy().copy() for name, values in stats.items()}


def by_chain(found: Approximation, sites: Mapping[str, Tensor]) -> dict[str, NDArray[Any]]:
    """Turn each site's ``(draws, ...)`` into ``(chain, draw, ...)``."""
    return {_safe(k): v.detach().unflatten(0, found.shape).numpy().copy() for k, v in sites.items()}


def _whole(state: FitState) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Return the groups, the dimensions of each one's variables, and the coordinates of those."""
    stats = sample_stats(state.approximation)
    sampled: dict[str, dict[str, Any]] = {"sample_stats": stats} if stats else {}
    if not state.data.rows:
        group = "prior" if state.approximation.kind == "prior" else "posterior"
        sites = {_safe(name): values for name, values in named_draws(state).items()}
        return {group: sites} | sampled, {}, {}
    targets = state.encoding.targets
    most = max(1, MOST_VALUES // (state.draws * state.columns))
    rows = state.some_rows(most).sort().values
    batch, groups = state.weighted.take(rows), sampled
    observations = _observations(state, rows, most)
    y = _in_units(targets, observations.batch.y[None].double().numpy())[0]
    dims: dict[str, list[str]] = {"y": [observations.dim, "output"][: y.ndim]}
    coords = {"row": rows.numpy(), "output": [str(column) for column in targets.columns]}
    is_prior = state.approximation.kind == "prior"
    fits = {"prior": state} if is_prior else {"posterior": state, "prior": _prior(state)}
    for group, fit in fits.items():
        if fit is not None:
            groups |= _groups(group, fit, batch, observations, dims, coords)
    if not is_prior:
        pointwise = state.log_likelihoods(observations.batch).numpy()
        groups["log_likelihood"] = {"y": _by_chain(state, pointwise)}
        program = state.program.on(state.data)
        log_priors = program.over_prior(program.site_log_priors, state.positions)
        groups["log_prior"] = by_chain(state.approximation, log_priors)
    groups["observed_data"] = {"y": y}
    by_group = dict.fromkeys(groups, dims)
    constants = _row_options(state, batch)
    # A site may be named "weights" too, so this group has dimensions of its own.
    by_group["log_prior"] = {}
    by_group["constant_data"] = {name: ["row"] for name in constants}
    if observations.dim != "row":
        constants["observation_row"] = observations.rows.numpy()
        by_group["constant_data"]["observation_row"] = [observations.dim]
    if (censored := observations.batch.censored) is not None:
        coords["censored"] = (observations.dim, censored.long().numpy())
    return groups | ({"constant_data": constants} if constants else {}), by_group, coords


def _observations(state: FitState, rows: Tensor, most: int) -> _Observations:
    """Repeat each of `rows` as often as its weight says, and keep `most` copies, evenly spaced.

    A weight of 2.5 gives two whole copies and one of weight 0.5. Leaving out the row as a whole
    would score 2.5 targets at once, by a posterior that has seen none of them.
    """
    batch, given = state.weighted.take(rows), state.data.take(rows).weight
    if batch.weight is None or state.encoding.rows.weight_type == "sampling":
        return _Observations(batch, rows, "row")
    weight = (torch.ones(len(rows)) if given is None else given).double()
    # The allowance keeps a whole weight's rounding error from becoming one more copy.
    copies = (weight - 1e-5).ceil().clamp(min=1)
    # A row that the model masks is no observation, and ArviZ 1.x refuses its constant likelihood.
    if (unmasked := batch.weight.reshape(len(rows), -1).any(1)).any():
        copies *= unmasked
    ends = copies.cumsum(0)
    count = min(int(ends[-1]), most)
    kept = ((torch.arange(count).double() + 0.5) * ends[-1] / count).floor()
    source = torch.searchsorted(ends, kept, right=True)
    share = (weight[source] - (kept - (ends - copies)[source])).clamp(max=1) / weight[source]
    # The model's own scales and masks, which may differ between a row's targets, stay in.
    scaled = (batch.weight[source].movedim(0, -1) * share).movedim(-1, 0)
    dim = "row" if (copies == 1).all() else "observation"
    return _Observations(batch.take(source)._replace(weight=scaled), rows[source], dim)


def _row_options(state: FitState, batch: Batch) -> dict[str, NDArray[Any]]:
    """Return the rows' weights, trials, offset or exposure, and censoring, in the user's units."""
    options, found = state.encoding.rows, {}
    if (weight := batch.weight if batch.precision is None else batch.precision) is not None:
        found["weights"] = weight.double() * options.weight_unit
    if batch.trials is not None:
        found["trials"] = batch.trials.long()
    if batch.offset is not None:
        offset = batch.offset.double() * options.unit
        found |= {"offset": offset} if "offset" in options.columns else {"exposure": offset.exp()}
    if batch.censored is not None:
        found["censored"] = batch.censored.long()
    return {name: values.numpy().copy() for name, values in found.items()}


def _prior(state: FitState) -> FitState | None:
    """Return the model under its prior, unless that is improper or its draws are too large."""
    program = state.program.on(state.data)
    if limits.is_wide(program.dim) or "a proper prior" in program.unmet:
        return None
    positions = prior_draws(program, _PRIOR_DRAWS, 0)
    return replace(state, approximation=Draws(positions[None], kind="prior"))


def _groups(
    name: str,
    state: FitState,
    batch: Batch,
    observations: _Observations,
    dims: dict[str, Any],
    coords: dict[str, Any],
) -> dict[str, dict[str, Any]]:
    """Return the group `name` and its predictive group, and add to `dims` and `coords`."""
    targets, functions = state.encoding.targets, state.predict_encoded(batch).function_draws
    tasks: Any = [("", targets, functions)]
    if isinstance(targets, TaskColumns):
        prefixes = [_safe(f"{column}.") for column in targets.columns]
        tasks = zip(prefixes, targets.parts, functions.values(), strict=True)
    found = {}
    for prefix, part, values in tasks:
        last = f"{prefix}class" if isinstance(part, Labels) else "output"
        if isinstance(part, Labels):
            coords[last] = [str(label) for label in part.classes]
        found[f"{prefix}prediction"] = _compact(_by_chain(state, values))
        dims[f"{prefix}prediction"] = ["row", last][: values.ndim - 1]
    found |= {_safe(site): values for site, values in named_draws(state).items()}
    with torch.no_grad():
        for site, values in _deterministic(state, batch).items():
            found[_safe(site)] = _by_chain(state, values.numpy().copy())
            dims[_safe(site)] = ["row"] if values.shape[1:2] == (batch.rows,) else []
    try:
        with isolated(0), unvalidated():
            simulated = _in_units(targets, state.components(observations.batch).sample().numpy())
    except RuntimeError as error:  # A vague prior's rates and probabilities may overflow.
        warn(f"The {name} predictive is left out of the export: {error}")
        return {name: found}
    return {name: found, f"{name}_predictive": {"y": _by_chain(state, simulated)}}


def _deterministic(state: FitState, batch: Batch) -> dict[str, Tensor]:
    """Return the value of each `pyro.deterministic` site on `batch`, as ``(draws, ...)``."""
    program, positions = state.program, state.positions
    x, y = batch.to(positions)[:2]

    def values(position: Tensor) -> dict[str, Tensor]:
        messages = program.execute(
            position, x, y if program.needs_all_rows else None
        ).messages.items()
        return {n: m["value"] for n, m in messages if m["infer"].get("_deterministic")}

    if not values(positions[0]):
        return {}
    parts = [over_draws(values, positions[p]) for p in chunks(state.draws, len(x) * program.width)]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _by_chain(state: FitState, values: NDArray[Any]) -> NDArray[Any]:
    return values.reshape(state.approximation.shape + values.shape[1:])


def _safe(name: str) -> str:
    """Replace "/" in a name, since netCDF keeps it for its own groups."""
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
