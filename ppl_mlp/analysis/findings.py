"""Faults of the fitted function: it is not finite, is flat, or leaves structure unexplained."""

import math
from collections.abc import Iterator

import torch

from ppl_mlp.analysis.finding import Finding
from ppl_mlp.analysis.probes import Probes, is_network
from ppl_mlp.analysis.residuals import residual_structure
from ppl_mlp.density.weights import MLPWeights
from ppl_mlp.prediction.state import FitState

_COLLAPSED, _CLEAR_SIGNAL = 0.005, 2.0
"""A collapsed fit explains less of the targets' variance, and varies by fewer epistemic sds."""
_SUSPECT_P, _CERTAIN_P, _LEAST_SHARE = 0.02, 0.001, 0.1
_SUPPORT_ROWS, _SUPPORT_DRAWS = 5000, 50
_GOOD_RATIO, _USABLE_RATIO = 1.25, 1.8
"""An error of so many epistemic sds leaves about 80% and 60% of rows within a 90% band."""


def has_collapsed(probes: Probes) -> bool:
    """Many rows can show a small effect clearly, as on a rare outcome, and that is no collapse."""
    is_flat = probes.explained < _COLLAPSED and not _CLEAR_SIGNAL < probes.signal < math.inf
    return is_flat and probes.has_predictors


def check_predictions(probes: Probes) -> Iterator[Finding]:
    if not probes.finite:
        remedy = "Check the data's scale" + (
            ", and that the model is defined over the whole range of the inputs."
            if probes.is_sampled
            else ", or lower the learning rate."
        )
        yield Finding("unreliable", f"Some predictions are not finite. {remedy}", "predictions")
    elif has_collapsed(probes):
        cause = (
            "The inputs most likely say too little about the target for this model to find. Check "
            "that the rows of X and y are paired, and that the prior allows a large enough effect."
            if probes.is_sampled
            else "Either the inputs say nothing about the target, or the method missed it: "
            "compare with a sampler."
        )
        yield Finding(
            "unreliable", f"The fit has collapsed to a near constant. {cause}", "predictions"
        )


def outside_support(site: str, share: float) -> Finding:
    return Finding(
        "unreliable",
        f"Under {share:.0%} of the draws, site {site!r} observes a value outside its support, "
        "where torch's log_prob is not -inf. Correct the value or, if the support depends on a "
        "parameter, bound that parameter's prior so that every observation is possible.",
        "predictions",
    )


def check_support(state: FitState) -> Iterator[Finding]:
    """A user's distribution may have a support that moves with its parameters."""
    if state.program.network is not None:
        return
    batch = state.unmasked(_SUPPORT_ROWS)
    draws = torch.linspace(0, state.draws - 1, min(state.draws, _SUPPORT_DRAWS)).long()
    components = state.components(batch, draws, linearize=False)
    y = batch.y.reshape((components.batch_shape + components.event_shape)[1:])
    outside = ~state.likelihood.support(components).check(y).expand(components.batch_shape)
    if batch.censored is not None:
        outside = outside & (batch.censored == 0)
    if share := float(outside.flatten(1).any(1).float().mean()):
        yield outside_support(state.program.observed, share)


def check_residuals(state: FitState) -> Iterator[Finding]:
    """Find structure that the fit calls noise, and that its bands are too narrow to hold."""
    found = [
        each
        for each in residual_structure(state)
        if each.p < _SUSPECT_P and each.share > _LEAST_SHARE and each.ratio > _GOOD_RATIO
    ]
    if not found:
        return
    # A single point has no band to measure the structure by.
    grave = [s for s in found if s.p < _CERTAIN_P and s.ratio > _USABLE_RATIO and state.draws > 1]
    worst = min(grave or found, key=lambda each: (each.along is None, each.p))
    chance = "< 0.001" if worst.p < _CERTAIN_P else f"= {worst.p:.1g}"
    where = "among neighbouring rows"
    if worst.along is not None:
        where = f"along the input {state.encoding.inputs.names_in_x[worst.along]!r}"
    yield Finding(
        "unreliable" if grave else "rough",
        f"The residuals have structure {where}: about {min(worst.share, 1):.0%} of what the fit "
        f"calls noise can be predicted (p {chance}). {_cause_of_structure(state, worst.along)}",
        "predictions",
    )


def _cause_of_structure(state: FitState, along: int | None) -> str:
    network = state.program.network
    if is_network(state) and state.approximation.kind != "chains":
        return "The method has most likely underfitted: compare with a sampler."
    if not isinstance(network, MLPWeights):
        term = "an interaction" if along is None else "a term in that input"
        return f"Your model most likely lacks {term}, or else the fit has missed a mode."
    if along is None:
        terms = "products of inputs"
    elif state.encoding.inputs.indicators[along : along + 1].any():
        terms = "indicators of that input's levels (pandas.get_dummies)"
    else:
        terms = "splines of that input (scikit-learn's SplineTransformer)"
    if not network.depth:
        return f"A linear model cannot follow it. Add a hidden layer, or {terms} as columns."
    return f"Most chains have missed it. Give the model {terms} as further columns."
