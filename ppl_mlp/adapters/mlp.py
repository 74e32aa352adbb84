"""An `MLP`, some of whose columns may be linear or monotone."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ppl_mlp._internal.warning import DataWarning, warn
from ppl_mlp._internal.wording import listed
from ppl_mlp.adapters.base import Parts, Preparation
from ppl_mlp.adapters.neural import NeuralAdapter
from ppl_mlp.adapters.table import Built, as_tensor, loaded_state, sites_of
from ppl_mlp.density import MLPProgram, Program
from ppl_mlp.density.program import Model
from ppl_mlp.encoding.columns import Categories
from ppl_mlp.encoding.first_stage import FirstStage
from ppl_mlp.encoding.inputs import Inputs
from ppl_mlp.models.mlp import MLP, MODELS, WIDE_SCALE, ModelInputs
from ppl_mlp.models.priors import LearnedScales
from ppl_mlp.models.roles import Roles, roles_of
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats
from ppl_mlp.rows.weighted import row_codes
from ppl_mlp.storage.schema import plain

_MOST_INFLATION = 100


@dataclass(frozen=True, eq=False)
class MLPAdapter(NeuralAdapter):
    kind, reads_columns = "mlp", False

    model: MLP

    def _build(self, rows: Rows, how: Preparation) -> Built:
        model, values = self.model, how.options.values(rows)
        inputs, unscaled, wild = self._learn_inputs(
            rows,
            how,
            groups=isinstance(model.prior, LearnedScales) and not how.whiten,
            linear=model.linear,
            monotone=dict(model.monotone),
            bends=how.squash is None and model.hidden != (),
        )
        known, inputs = _with_roles(model, inputs, unscaled, rows.y, values.weight)
        scaled = inputs.scaled(unscaled)
        x = as_tensor(scaled, model._dtype)
        model, reasons = model._resolve(scaled, rows.y, known, values, how.options.columns)
        inner, encoding, hint = self._with_targets(model, rows, how, inputs, wild)
        return Built(model, MLPProgram(inner, x), encoding, x, unscaled, wild, reasons, hint=hint)

    def _resumed(
        self, program: Program, inputs: Inputs, unscaled: Floats, rows: Rows, weight: Any
    ) -> tuple[Program, Inputs]:
        if inputs.first_stage:
            model = self.tunable(program.model)
            inputs = _with_first_stage(model, model._inputs.roles, inputs, unscaled, weight)
        return super()._resumed(program, inputs, unscaled, rows, weight)

    def _describe(self, model: MLP, inputs: Inputs) -> Iterator[str]:
        def named(columns: Iterable[Hashable], direction: str) -> str:
            found = [
                f"{name} ({direction} {own.levels[0]})" if isinstance(own, Categories) else name
                for name, own in ((name, inputs.used[name]) for name in columns)
            ]
            return listed(found, 8)

        if model.linear:
            terms = named(model.linear, "against")
            yield f"Linear terms, on the scale of the likelihood's link: {terms}"
        for sign, verb in ((1, "falls"), (-1, "rises")):
            if columns := [column for column, own in dict(model.monotone).items() if own == sign]:
                yield f"The prediction never {verb} along: {named(columns, 'from')}"

    def tunable(self, model: Any) -> MLP:
        return model

    def saved(self, state: FitState) -> Parts:
        models = {"model": plain(self.model), "scaled_model": plain(state.program.model)}
        return {**super().saved(state), **models, "model_inputs": self.model._inputs}

    @classmethod
    def parsed(cls, parts: Parts) -> Parts:
        known = parts["model_inputs"]
        model, scaled = (MODELS.parse(parts[key])._with(known) for key in ("model", "scaled_model"))
        x = torch.zeros(1, len(parts["encoding"].inputs.names), dtype=torch.float32)
        if sites_of(program := MLPProgram(scaled, x)) != parts["sites"]:
            raise ValueError("its arrays do not belong to its model")
        return {"model": model, "state": loaded_state(program, parts)}

    @classmethod
    def load(cls, path: Path, parts: Parts, given: Any) -> tuple[Model, FitState]:
        if not isinstance(given, MLP | None):
            raise ValueError(f"{path} is a fit of an MLP, not of a function; leave `model` out.")
        return parts["model"], parts["state"]


def _with_roles(
    model: MLP, inputs: Inputs, unscaled: Floats, targets: pd.DataFrame, weight: Floats | None
) -> tuple[ModelInputs, Inputs]:
    roles, scale = roles_of(inputs, model.linear, dict(model.monotone)), WIDE_SCALE
    if linear := [i for i, role in enumerate(roles) if role == "linear"]:
        if not inputs.scaling.rescales:  # The prior must be wide in the user's units too.
            largest = np.nanmax([1.0, *targets.select_dtypes("number").std(ddof=0)])
            spreads = unscaled[:, linear].std(0)
            scale *= largest / min([1.0, *spreads[spreads > 0]])
        inputs = _with_first_stage(model, roles, inputs, unscaled, weight)
        roles += tuple(roles[i] for i in linear if inputs.first_stage)
    return ModelInputs(roles, float(scale), inputs.categories), inputs


def _with_first_stage(
    model: MLP, roles: Roles, inputs: Inputs, unscaled: Floats, weight: Floats | None
) -> Inputs:
    """Return `inputs` with the first stage of these rows, if any input is free to predict from."""
    whole = x = replace(inputs, first_stage=None).scaled(unscaled)
    roles = roles[: x.shape[1]]
    linear = tuple(i for i, role in enumerate(roles) if role == "linear")
    if free := _predictors(inputs, roles, x, linear):
        stage = FirstStage.learn(x, linear, free, weight, curved=model.hidden != ())
        inputs, x = replace(inputs, first_stage=stage), stage.split(torch.from_numpy(x)).numpy()
    # The inverse's diagonal is each input's variance inflation factor.
    rest = (x[:, linear] - x[:, linear].mean(0)) / (whole[:, linear].std(0) + 1e-300)
    inflation = np.linalg.inv(rest.T @ rest / len(rest) + 1e-9 * np.eye(len(linear))).diagonal()
    _warn_if_decided([inputs.names[i] for i in np.array(linear)[inflation > _MOST_INFLATION]])
    return inputs


def _predictors(
    inputs: Inputs, roles: Roles, x: Floats, linear: tuple[int, ...]
) -> tuple[int, ...]:
    """Return the inputs of the first stage. A monotone one would no longer be monotone."""
    left_out = [
        i
        for first, count, is_index in inputs.categories
        if is_index or (count > 2 and _decides(x[:, first : first + count], x[:, linear]))
        for i in range(first, first + (1 if is_index else count))
    ]
    return tuple(i for i, role in enumerate(roles) if role == "free" and i not in left_out)


def _decides(category: Floats, linear: Floats) -> bool:
    """Say whether a linear input is constant within each level, as when whole groups are treated.

    Predicting it from the category would leave nothing to estimate its effect from.
    """
    return bool((pd.DataFrame(linear).groupby(row_codes(category)).nunique() == 1).all().any())


def _warn_if_decided(names: list[object]) -> None:
    if names:
        warn(
            f"The other columns predict {listed(names, 8)} almost exactly, so the rows say little "
            "of its own effect. Drop the columns that it is computed from, or that follow from it.",
            DataWarning,
        )
