"""A fit of ``model(**data)`` as ArviZ's groups, and its pointwise log likelihood."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_mlp.analysis import arviz_compat, loo
from ppl_mlp.analysis.export import MOST_VALUES, by_chain, sample_stats
from ppl_mlp.density.family import site_weights
from ppl_mlp.prediction.joint import JointState

_FEWEST_POINTS = 3


def to_arviz(state: JointState, attrs: Mapping[str, str | int | float]) -> Any:
    found, program = state.approximation, state.program
    name = "prior" if found.kind == "prior" else "posterior"
    sampled = {name: state.named}
    if program is not None and found.kind != "prior":
        sampled["log_prior"] = program.over_prior(program.site_log_priors, state.positions)
        sampled["log_likelihood"] = log_likelihoods(state)
    if program is not None and not program.discrete and _is_small(state):
        with contextlib.suppress(NotImplementedError):  # A user's distribution may not sample.
            sampled[f"{name}_predictive"] = program.simulated(state.positions)
    groups = {group: by_chain(found, values) for group, values in sampled.items()}
    groups["sample_stats"] = sample_stats(found)
    if program is not None:
        observed = program.observations.items()
        groups["observed_data"] = {k.replace("/", "_"): v.detach().numpy() for k, v in observed}
    return arviz_compat.inference_data({k: v for k, v in groups.items() if v}, {}, {}, attrs)


def _is_small(state: JointState) -> bool:
    assert state.program is not None
    return state.draws * state.program.data.rows * state.program.row_size <= MOST_VALUES


def log_likelihoods(state: JointState) -> dict[str, Tensor]:
    """Return each observed site's and factor's terms, as ``(draws, ...)``.

    Of many rows, they are those of a fixed random choice.
    """
    program = state.program
    assert program is not None
    order = torch.randperm(program.data.rows, generator=torch.Generator().manual_seed(0))
    x = program.data.x[order[: max(1, MOST_VALUES // state.draws)].sort().values]
    if not program.terms(state.positions[0], x).likelihood:
        return {}
    return program.over_data(
        lambda position: program.terms(position, x).likelihood, state.positions
    )


def psis_loo(state: JointState) -> loo.Pointwise | None:
    """Leave out each observation in turn, or return None if the likelihood is not pointwise."""
    program = state.program
    assert program is not None
    approximation, log_q = state.approximation, state.approximation.log_q()
    if not loo.applies(approximation) or (approximation.kind != "chains" and log_q is None):
        return None
    sites = program.execute(state.positions[0], program.data.x).messages
    scales = (site_weights(sites[name]) for name in program.observations if not program.discrete)
    if any(((scale != 0) & (scale != 1)).any() for scale in scales):
        return None
    terms = [
        term.reshape(state.draws, -1)
        for name, term in log_likelihoods(state).items()
        if program.is_pointwise(name, term[0])
    ]
    pointwise = torch.cat(terms, 1).T.double().numpy() if terms else np.empty((0, 0))
    pointwise = pointwise[pointwise.any(1)]  # A masked observation's term is always 0.
    if len(pointwise) < _FEWEST_POINTS:
        return None
    pointwise = pointwise[:: -(-len(pointwise) // loo.MOST_ROWS)]
    log_ratios = -pointwise
    if approximation.kind != "chains" and log_q is not None:
        log_prior, log_likelihood = program.log_densities(state.positions)
        log_ratios = log_ratios + (log_prior + log_likelihood - log_q.flatten()).numpy()
    return loo.smoothed(pointwise, log_ratios, approximation)
