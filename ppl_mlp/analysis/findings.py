"""Faults of the fitted function: it is not finite, is flat, or leaves structure unexplained."""

import math
from collections.abc import Iterator

from ppl_mlp.analysis.finding import Finding
from ppl_mlp.analysis.probes import Probes
from ppl_mlp.analysis.residuals import residual_structure
from ppl_mlp.density.weights import MLPWeights
from ppl_mlp.prediction.state import FitState

_COLLAPSED, _CLEAR_SIGNAL = 0.005, 2.0
"""A collapsed fit explains less of the targets' variance, and varies by fewer epistemic sds."""
_SUSPECT_P, _CERTAIN_P, _LEAST_SHARE = 0.02, 0.001, 0.1
_GOOD_RATIO, _USABLE_RATIO = 1.25, 1.8
"""An error of so many epistemic sds leaves about 80% and 60% of rows within a 90% band."""


def has_collapsed(probes: Probes) -> bool:
    """Many rows can show a small effect clearly, as on a rare outcome, and that is no collapse."""
    return probes.explained < _COLLAPSED and not _CLEAR_SIGNAL < probes.signal < math.inf


def check_predictions(probes: Probes) -> Iterator[Finding]:
    if not probes.finite:
        yield Finding(
            "unreliable",
            "Some predictions are not finite. Lower the learning rate or check the data's scale.",
            "predictions",
        )
    elif has_collapsed(probes):
        yield Finding(
            "unreliable",
            "The fit has collapsed to a near constant. Either the inputs say nothing about the "
            "target, or the method missed it: compare with a sampler, or widen the prior.",
            "predictions",
        )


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
    where, terms = "among neighbouring rows", "products of inputs"
    if worst.along is not None:
        where = f"along the input {state.encoding.inputs.names[worst.along]!r}"
        terms = "splines of that input (scikit-learn's SplineTransformer)"
    network = state.program.network
    is_linear = isinstance(network, MLPWeights) and not network.depth
    layers = "Add a hidden layer, or give" if is_linear else "Give"
    yield Finding(
        "unreliable" if grave else "rough",
        f"The residuals have structure {where}: about {min(worst.share, 1):.0%} of what the fit "
        f"calls noise can be predicted (p {chance}). It has missed a mode, or the "
        f"model cannot bend that way. {layers} the model {terms} as further columns.",
        "predictions",
    )
