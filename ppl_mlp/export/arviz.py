"""A fit as ArviZ's groups."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ppl_mlp._internal import limits
from ppl_mlp._internal.batching import chunks, over_draws
from ppl_mlp._internal.handlers import isolated, unvalidated
from ppl_mlp._internal.warning import warn
from ppl_mlp.density.functions.joint import JointProgram
from ppl_mlp.density.prior_draws import prior_draws
from ppl_mlp.diagnostics import arviz_compat
from ppl_mlp.diagnostics.joint_loo import MOST_VALUES, exported_rows, log_likelihoods
from ppl_mlp.inference.results import Draws
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows import Rows

_PRIOR_DRAWS = 200


class _Observations(NamedTuple):
    """Holds what ArviZ leaves out one at a time: each row, or each copy of a weighted row."""

    batch: Rows
    rows: Tensor
    """These are the positions among the training rows that they are copies of."""
    dim: str
    """This is "row" if there is exactly one for each row, and otherwise "observation"."""


def to_arviz(state: FitState, attrs: Mapping[str, str | int | float], most_draws: int = 0) -> Any:
    """Export a fit to ArviZ, with classes as integer codes.

    Predictions, log likelihoods and observations are in the user's units. With `most_draws`, the
    export is for a file: each chain is thinned evenly, and single precision serves where it can.
    """
    export, found = _Export(), state.approximation
    name = "prior" if found.kind == "prior" else "posterior"
    export.add(
        "sample_stats", state, {k: v.flatten(0, 1) for k, v in getattr(found, "stats", {}).items()}
    )
    if state.data.rows:
        (export.add_rows if state.program.predicts else export.add_sites)(name, state)
    export.add(name, state, state.named)
    if state.data.rows and name == "posterior":
        program = state.program.on(state.data)
        export.add("log_prior", state, program.over_prior(program.site_log_priors, state.positions))
    groups = export.groups
    if 0 < (kept := len(export.coords.get("row", ()))) < state.data.rows and not most_draws:
        warn(
            f"The export holds a random {kept:,} of the {state.data.rows:,} rows, which its `row` "
            "coordinate names, so totals such as arviz.loo's are of those alone. For more rows, "
            "export thinned(draws)."
        )
    if "log_likelihood" in groups and _is_scaled(state) and not most_draws:
        warn(
            "The model scales its observations, so each exported term stands for several, and "
            "arviz.loo leaves them out together. To leave out one, repeat the rows instead."
        )
    if most_draws:
        for name in groups.keys() - arviz_compat.UNSAMPLED:
            is_aside = name.startswith("prior") and "posterior" in groups
            most = most_draws // 4 if is_aside else most_draws
            groups[name] = {k: _compact(_thinned(v, max(most, 1))) for k, v in groups[name].items()}
    attrs = {**attrs, "temperature": float(found.temperature), "kl_weight": float(found.kl_weight)}
    return arviz_compat.inference_data(groups, export.dims, export.coords, attrs)


def _is_scaled(state: FitState) -> bool:
    program = state.program
    return program.is_weighted and bool((program.row_weights(*state.data[:2]) > 1).any())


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


class _Export:
    """Collects the groups, the dimensions of each one's variables, and the coordinates of those."""

    def __init__(self) -> None:
        self.groups: dict[str, dict[str, Any]] = {}
        self.dims: dict[str, dict[str, list[str]]] = {}
        self.coords: dict[str, Any] = {}

    def add(
        self, group: str, state: FitState | None, variables: Mapping[str, Any], *dims: str
    ) -> None:
        """Add `variables`, which are ``(draws, ...)`` of a `state`, or else constants."""
        for name, values in variables.items():
            values = values.numpy(force=True).copy() if torch.is_tensor(values) else values
            own = values.shape[1:] if state else values.shape
            name = name.replace("/", "_")  # netCDF keeps the slash for its own groups.
            name += "_" * (name in ("chain", "draw"))  # ArviZ would drop a variable so named.
            leading = state.approximation.shape if state else ()
            self.groups.setdefault(group, {})[name] = values.reshape(leading + own)
            self.dims.setdefault(group, {})[name] = list(dims[: len(own)])

    def add_sites(self, name: str, state: FitState) -> None:
        """Add what the observed sites of a fit with `data` give."""
        program = cast(JointProgram, state.program)
        self.add("observed_data", None, program.observations)
        if name == "posterior":
            self._add_terms(program, state)
        if not program.discrete and state.draws * state.data.rows * program.row_size <= MOST_VALUES:
            with contextlib.suppress(NotImplementedError):  # A user's distribution may not sample.
                self.add(f"{name}_predictive", state, program.simulated(state.positions))

    def _add_terms(self, program: JointProgram, state: FitState) -> None:
        """Add the pointwise log likelihood, with coordinates for a site that lacks some terms."""
        rows = exported_rows(state)
        for site, terms in log_likelihoods(state).items():
            dims = ["row"] * (site in program.by_row and len(rows) < state.data.rows)
            self.coords |= dict.fromkeys(dims, rows.numpy())
            counts = terms.any(0)  # A masked observation's term is always 0.
            if not counts.all() and site in program.observations:
                places = counts.nonzero()
                places[:, :1] = rows[places[:, :1]] if dims else places[:, :1]
                dims, terms = [f"{site}_observation"], terms[:, counts]
                labels = places[:, 0].numpy() if counts.dim() == 1 else map(str, places.tolist())
                self.coords[dims[0]] = list(labels)
            if terms.numel():
                self.add("log_likelihood", state, {site: terms}, *dims)

    def add_rows(self, name: str, state: FitState) -> None:
        """Add what the training rows of a table give, and the same under the prior."""
        targets, program = state.encoding.targets, state.program.on(state.data)
        most = max(1, MOST_VALUES // (state.draws * state.columns))
        rows = state.some_rows(most).sort().values
        batch, observations = state.weighted.take(rows), _observations(state, rows, most)
        observed, dim = observations.batch, observations.dim
        self.coords |= {"row": rows.numpy(), "output": [str(column) for column in targets.columns]}
        self._add_predictions(name, state, batch, observations)
        if name == "posterior":
            self.add("log_likelihood", state, {"y": state.log_likelihoods(observed)}, dim)
            # The prior is left out if it is improper, or its draws are too large.
            if not limits.is_wide(program.dim) and "a proper prior" not in program.unmet:
                positions = prior_draws(program, _PRIOR_DRAWS, 0)
                prior = replace(state, approximation=Draws(positions[None], kind="prior"))
                self._add_predictions("prior", prior, batch, observations)
                self.add("prior", prior, prior.named)
        y = targets.in_units(observed.y[None].double().numpy())[0]
        self.add("observed_data", None, {"y": y}, dim, "output")
        self.add("constant_data", None, state.encoding.rows.decode(batch), "row")
        if dim != "row":
            self.add("constant_data", None, {"observation_row": observations.rows}, dim)
        if observed.censored is not None:
            self.coords["censored"] = (dim, observed.censored.long().numpy())

    def _add_predictions(
        self, group: str, state: FitState, batch: Rows, observations: _Observations
    ) -> None:
        targets, functions = state.encoding.targets, state.predict_encoded(batch).function_draws
        tasks = functions if targets.has_tasks else {None: functions}
        for part, (column, values) in zip(targets.parts, tasks.items(), strict=True):
            prefix = "" if column is None else f"{column}.".replace("/", "_")
            last = f"{prefix}class" if part.is_labels else "output"
            if part.is_labels:
                self.coords[last] = [str(label) for label in part.classes]
            self.add(group, state, {f"{prefix}prediction": _compact(values[None])[0]}, "row", last)
        with torch.no_grad():
            for site, values in _deterministic(state, batch).items():
                self.add(
                    group, state, {site: values}, *["row"] * (values.shape[1:2] == (batch.rows,))
                )
        try:
            with isolated(0), unvalidated():
                simulated = targets.in_units(state.components(observations.batch).sample().numpy())
        except RuntimeError as error:  # A vague prior's rates and probabilities may overflow.
            warn(f"The {group} predictive is left out of the export: {error}")
        else:
            self.add(f"{group}_predictive", state, {"y": simulated}, observations.dim, "output")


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


def _deterministic(state: FitState, batch: Rows) -> dict[str, Tensor]:
    """Return the value of each `pyro.deterministic` site on `batch`, as ``(draws, ...)``."""
    program, positions = state.program, state.positions
    x, y, *_ = batch.to(positions)

    def values(position: Tensor) -> dict[str, Tensor]:
        messages = program.execute(
            position, x, y if program.needs_all_rows else None
        ).messages.items()
        return {n: m["value"] for n, m in messages if m["infer"].get("_deterministic")}

    if not values(positions[0]):
        return {}
    parts = [over_draws(values, positions[p]) for p in chunks(state.draws, len(x) * program.width)]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
