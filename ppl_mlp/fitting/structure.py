"""Preparing the inputs of an `MLP` that has linear or monotone columns."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from ppl_mlp._internal.batching import over_draws
from ppl_mlp._internal.progress import Progress
from ppl_mlp.backends.selection import select_backend
from ppl_mlp.data.batch import Batch
from ppl_mlp.data.checks import Floats
from ppl_mlp.data.encoding import Inputs
from ppl_mlp.data.first_stage import FirstStage
from ppl_mlp.data.repeats import row_codes
from ppl_mlp.data.rows import mean_and_sd
from ppl_mlp.data.wording import listed
from ppl_mlp.density import NetworkProgram, Target
from ppl_mlp.inference.mclmc import MCLMC
from ppl_mlp.inference.names import default_sampler
from ppl_mlp.models.layers import INPUT, OUTPUT, layer_names
from ppl_mlp.models.likelihoods import Gaussian
from ppl_mlp.models.mlp import MLP, WIDE_SCALE
from ppl_mlp.models.roles import Roles, roles_of

_DRAWS, _HIDDEN = 32, (16, 16)
_BRIEF = MCLMC(chains=4, warmup=60, draws=40, steps=30)
"""Only the first stage's mean is wanted, and not its spread."""


def with_structure(
    model: MLP, inputs: Inputs, unscaled: Floats, targets: pd.DataFrame, weight: Floats | None
) -> tuple[MLP, Inputs]:
    roles, scale = roles_of(inputs, model.linear, dict(model.monotone)), WIDE_SCALE
    if linear := [i for i, role in enumerate(roles) if role == "linear"]:
        x = inputs.scaled(unscaled)
        if not inputs.scaling.rescales:  # The prior must be wide in the user's units too.
            spreads = x[:, linear].std(0)
            largest = np.nanmax([1.0, *targets.select_dtypes("number").std(ddof=0)])
            scale *= largest / min(1.0, *spreads[spreads > 0], 1.0)
        if (stage := _first_stage(model, inputs, roles, x, weight)) is not None:
            inputs, roles = (
                replace(inputs, first_stage=stage),
                (*roles, *(roles[i] for i in linear)),
            )
    return replace(model, roles=roles, linear_scale=float(scale)), inputs


def describe_structure(model: object) -> Iterator[str]:
    if not isinstance(model, MLP):
        return
    if model.linear:
        yield f"Linear terms, on the scale of the likelihood's link: {listed(model.linear, 8)}"
    for sign, verb in ((1, "falls"), (-1, "rises")):
        if columns := [column for column, own in dict(model.monotone).items() if own == sign]:
            yield f"The prediction never {verb} along: {listed(columns, 8)}"


def _first_stage(
    model: MLP, inputs: Inputs, roles: Roles, x: Floats, weight: Floats | None
) -> FirstStage | None:
    """Fit the linear inputs to the free ones. Monotone inputs are left out, to stay monotone."""
    linear = tuple(i for i, role in enumerate(roles) if role == "linear")
    left_out = [
        i
        for first, count, is_index in inputs.categories
        if is_index or (count > 2 and _decides(x[:, first : first + count], x[:, linear]))
        for i in range(first, first + (1 if is_index else count))
    ]
    free = tuple(i for i, role in enumerate(roles) if role == "free" and i not in left_out)
    if not free:
        return None
    # It is fitted in standard units, whatever `standardize` says.
    loc, sd = mean_and_sd(x, weight)
    sd = np.where(sd > 0, sd, 1.0) if not inputs.scaling.rescales else np.ones_like(sd)
    z = torch.tensor((x - loc) / sd, dtype=torch.float32)
    categories = tuple((free.index(i), n, False) for i, n, _ in inputs.categories if i in free)
    hidden = () if model.hidden == () else _HIDDEN
    network = MLP(
        hidden, skip=True, likelihood=Gaussian(), outputs=len(linear), categories=categories
    )
    data = Batch(z[:, free], z[:, linear].squeeze(1))
    data = data if weight is None else data._replace(weight=torch.tensor(weight).float())
    program, silent = NetworkProgram(network, data.x), Progress(enabled=False)
    target = select_backend(Target(program, data), required=False, progress=silent)
    sampler = _BRIEF if isinstance(usual := default_sampler(target), MCLMC) else usual
    found = sampler.run(target, generator=torch.Generator().manual_seed(0), progress=silent)
    positions = found.take(torch.linspace(0, math.prod(found.shape) - 1, _DRAWS).long())
    named = {
        k: v.double().numpy() for k, v in over_draws(program.network.weights, positions).items()
    }
    layers = [
        [named[f"{name}_weight"].swapaxes(1, 2), named[f"{name}_bias"][:, None]]
        for name in layer_names(len(hidden))[1:]
    ]
    skip = named.get(f"{OUTPUT}_from_{INPUT}", np.zeros((1, len(linear), len(free)))).mean(0).T
    centre, gain, unit = loc[list(free)], 1 / sd[list(free), None], sd[list(linear)]
    layers[0][0], skip = gain * layers[0][0], gain * skip
    layers[0][1] -= (centre @ layers[0][0])[:, None]
    layers[-1] = [unit * layers[-1][0], unit * (layers[-1][1] - centre @ skip)]
    return FirstStage(linear, free, tuple((w, b) for w, b in layers), unit * skip)


def _decides(category: Floats, linear: Floats) -> bool:
    """Say whether a linear input is constant within each level, as when whole groups are treated.

    Predicting it from the category would leave nothing to estimate its effect from.
    """
    return bool((pd.DataFrame(linear).groupby(row_codes(category)).nunique() == 1).all().any())
