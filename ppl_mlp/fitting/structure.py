"""Preparing the inputs of an `MLP` that has linear or monotone columns."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from ppl_mlp._internal.warning import DataWarning, warn
from ppl_mlp.data.checks import Floats
from ppl_mlp.data.columns import Categories
from ppl_mlp.data.encoding import Inputs
from ppl_mlp.data.first_stage import FirstStage
from ppl_mlp.data.repeats import row_codes
from ppl_mlp.data.wording import listed
from ppl_mlp.models.mlp import MLP, WIDE_SCALE
from ppl_mlp.models.roles import Roles, roles_of

_MOST_INFLATION = 100


def with_structure(
    model: MLP, inputs: Inputs, unscaled: Floats, targets: pd.DataFrame, weight: Floats | None
) -> tuple[MLP, Inputs]:
    model = replace(model, roles=roles_of(inputs, model.linear, dict(model.monotone)))
    if not (linear := [i for i, role in enumerate(model.roles) if role == "linear"]):
        return model, inputs
    scale, spreads = WIDE_SCALE, unscaled[:, linear].std(0)
    if not inputs.scaling.rescales:  # The prior must be wide in the user's units too.
        largest = np.nanmax([1.0, *targets.select_dtypes("number").std(ddof=0)])
        scale *= largest / min([1.0, *spreads[spreads > 0]])
    inputs = with_first_stage(model, inputs, unscaled, weight)
    roles = model.roles + tuple(model.roles[i] for i in linear if inputs.first_stage)
    return replace(model, roles=roles, linear_scale=float(scale)), inputs


def with_first_stage(model: MLP, inputs: Inputs, unscaled: Floats, weight: Floats | None) -> Inputs:
    """Return `inputs` with the first stage of these rows, if any input is free to predict from."""
    whole = x = replace(inputs, first_stage=None).scaled(unscaled)
    roles = model.roles[: x.shape[1]]
    linear = tuple(i for i, role in enumerate(roles) if role == "linear")
    if free := _predictors(inputs, roles, x, linear):
        stage = FirstStage.learn(x, linear, free, weight, curved=model.hidden != ())
        inputs, x = replace(inputs, first_stage=stage), stage.split(x)
    # The inverse's diagonal is each input's variance inflation factor.
    rest = (x[:, linear] - x[:, linear].mean(0)) / (whole[:, linear].std(0) + 1e-300)
    inflation = np.linalg.inv(rest.T @ rest / len(rest) + 1e-9 * np.eye(len(linear))).diagonal()
    _warn_if_decided([inputs.names[i] for i in np.array(linear)[inflation > _MOST_INFLATION]])
    return inputs


def describe_structure(model: object, inputs: Inputs) -> Iterator[str]:
    def named(columns: Iterable[Hashable], direction: str) -> str:
        found = [(name, inputs.used[name]) for name in columns]
        return listed(
            [
                f"{name} ({direction.format(own.levels[0])})"
                if isinstance(own, Categories)
                else name
                for name, own in found
            ],
            8,
        )

    if not isinstance(model, MLP):
        return
    if model.linear:
        terms = named(model.linear, "against {}")
        yield f"Linear terms, on the scale of the likelihood's link: {terms}"
    for sign, verb in ((1, "falls"), (-1, "rises")):
        if columns := [column for column, own in dict(model.monotone).items() if own == sign]:
            yield f"The prediction never {verb} along: {named(columns, 'from {}')}"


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
