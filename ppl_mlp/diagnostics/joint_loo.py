"""The pointwise log likelihood of a fit of ``model(**data)``, and its PSIS-LOO."""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from ppl_mlp.density.functions.joint import JointProgram
from ppl_mlp.diagnostics import loo
from ppl_mlp.prediction.state import FitState

MOST_VALUES = 20_000_000
"""Beyond this many draws times rows times columns, a fixed random subset of rows is exported.

It is a heuristic that keeps each array within 160 MB in float64.
"""
_FEWEST_POINTS = 3
_ROUNDING = 1e-5


def exported_rows(state: FitState) -> Tensor:
    """Return the indices of all the rows or, of very many, of a fixed random choice."""
    return state.some_rows(max(1, MOST_VALUES // state.draws)).sort().values


def log_likelihoods(state: FitState) -> dict[str, Tensor]:
    """Return each observed site's and factor's terms at `exported_rows`, as ``(draws, ...)``."""
    program = cast(JointProgram, state.program)
    x = program.data.x[exported_rows(state)]
    if not program.terms(state.positions[0], x).likelihood:
        return {}
    found = program.over_data(lambda at: program.terms(at, x).likelihood, state.positions)
    if not program.discrete:
        return found
    # Summing out a masked row's discrete value leaves log 1, but for rounding.
    return {name: t.where(t.abs().amax(0) > _ROUNDING, 0.0) for name, t in found.items()}


def psis_loo(state: FitState) -> loo.Pointwise | None:
    """Leave out each observation in turn, or return None if the likelihood is not pointwise."""
    program = cast(JointProgram, state.program)
    approximation, log_q = state.approximation, state.approximation.log_q()
    if not loo.applies(approximation) or (approximation.kind != "chains" and log_q is None):
        return None
    if program.is_weighted:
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
