"""Running ``model(**data)`` under each draw of a fit."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

import torch
from pyro import poutine
from pyro.distributions import Unit
from pyro.infer import Predictive, infer_discrete
from torch import Tensor

from ppl_mlp._internal.handlers import isolated, unvalidated
from ppl_mlp._internal.warning import DataWarning, warn
from ppl_mlp.density.functions.arguments import Arguments, checked_data
from ppl_mlp.density.functions.enumeration import first_free_dim
from ppl_mlp.density.functions.joint import JointProgram, callable_of, sample_nodes
from ppl_mlp.prediction.state import FitState


def predictive(state: FitState, data: Any, seed: int) -> dict[str, Tensor]:
    values, x = state.parameters, torch.zeros(1, 1)
    program, data = cast(JointProgram, state.program), checked_data(state.program.model, data)
    function, _ = callable_of(program.model, Arguments(data), x)
    with isolated(seed), unvalidated():
        nodes = sample_nodes(poutine.trace(function).get_trace(x, None))
        for name in values.keys() & nodes.keys():
            if (shape := nodes[name]["value"].shape) != values[name].shape[1:]:
                raise ValueError(
                    f"Latent site {name!r} has shape {tuple(shape)} under these data, but was "
                    f"fitted with {tuple(values[name].shape[1:])}. To predict new rows or "
                    "groups, sample their latent values at a site of another name."
                )
        given = {k: v.to(nodes[k]["value"].dtype) for k, v in values.items() if k in nodes}
        plates = {k: {frame.name for frame in v["cond_indep_stack"]} for k, v in nodes.items()}
        of_rows = [plates[name] for name in nodes.keys() - state.named.keys() if plates[name]]
        is_new = not program.was_given(data)
        for name in (name for name in given if is_new and plates[name] in of_rows):
            warn(
                f"Latent site {name!r} has a value for each fitted row, so these data are taken "
                "for the same rows. For new rows, sample their values at a site of another name.",
                DataWarning,
            )
        for name in (name for name in program.discrete if name in nodes):
            drawn, like = state.named[name], nodes[name]["value"]
            is_local = plates[name] in of_rows or "_markov_scope" in nodes[name]["infer"]
            if not (is_local and is_new) and drawn[0].numel() == like.numel():
                given[name] = drawn.reshape(-1, *like.shape).to(like.dtype)
        left = {k: v for k, v in nodes.items() if not (v["is_observed"] or k in given)}
        if left and all(node["infer"].get("enumerate") for node in left.values()):
            given |= _inferred(partial(function, x, None), given, left, first_free_dim(nodes))
        sites = [name for name, node in nodes.items() if not isinstance(node["fn"], Unit)]
        return Predictive(function, given, num_samples=state.draws, return_sites=sites)(x, None)


def _inferred(
    model: Callable[[], Any], given: Mapping[str, Tensor], sites: Mapping[str, Any], first_dim: int
) -> dict[str, Tensor]:
    """Draw the discrete `sites` of new observations given those, under each `given` draw."""
    found: dict[str, list[Tensor]] = {name: [] for name in sites}
    for values in zip(*given.values(), strict=True):
        conditioned = poutine.condition(model, dict(zip(given, values, strict=True)))
        nodes: Any = poutine.trace(infer_discrete(conditioned, first_dim)).get_trace().nodes
        for name, node in sites.items():
            found[name].append(nodes[name]["value"].reshape(node["value"].shape))
    return {name: torch.stack(draws) for name, draws in found.items()}
