"""The same fit with fewer draws."""

import math
import numbers
from dataclasses import replace

import torch
from torch import Tensor

from ppl_mlp.inference.results import Draws, Seeded
from ppl_mlp.prediction.joint import JointState
from ppl_mlp.prediction.state import DRAWS_FOR_NEW_LEVELS, FitState

ENOUGH = 100
"""So many independent draws give an sd to within about 7%."""
TOO_FEW = (
    f"Fewer than {ENOUGH} draws may well understate the function's uncertainty, and fewer than "
    f"{DRAWS_FOR_NEW_LEVELS} leave out that of an unseen level. Keep more."
)
_THINNED = "Thinned to "


def thinned(state: FitState | JointState, draws: int) -> FitState | JointState:
    found, total = state.approximation, state.draws
    is_whole = isinstance(draws, numbers.Integral) and not isinstance(draws, bool)
    if not (is_whole and 1 <= draws <= total):
        raise ValueError(
            f"Got draws={draws!r}; expected a whole number from 1 to the fit's {total:,}."
        )
    if (draws := int(draws)) == total:
        return state
    if isinstance(found, Seeded) and isinstance(state, FitState):
        # Fresh draws keep their antithetic pairs. Whitening needs enough of those.
        can_whiten = draws // 2 >= 2 * len(found.mean)
        scheme = "antithetic" if found.scheme == "whitened" and not can_whiten else found.scheme
        return replace(state, approximation=replace(found, draws=draws, scheme=scheme))
    kept = (2 * torch.arange(draws) + 1) * total // (2 * draws)
    shape = (1, draws) if draws % found.shape[0] else (found.shape[0], -1)

    def of(values: Tensor) -> Tensor:
        return values.flatten(0, 1)[kept].unflatten(0, shape)

    if not isinstance(found, Draws):
        evidence, _ = found.evidence()
        found = Draws(found.sample(), kind=found.kind, scales=found.scales, log_evidence=evidence)
    stats = {name: of(values) for name, values in found.stats.items()}
    found = replace(found, positions=of(found.positions), stats=stats)
    if isinstance(state, JointState):
        named = {name: values[kept] for name, values in state.named.items()}
        return replace(state, approximation=found, saved=None if state.program else named)
    return replace(state, approximation=found)


def with_note(notes: tuple[str, ...], draws: int) -> tuple[str, ...]:
    note = (
        f"{_THINNED}{draws:,} draws, which adds an error of about {1 / math.sqrt(draws):.2f} "
        "epistemic sds to a mean, and as much to that sd. The figures are of all the draws."
    )
    return *(each for each in notes if not each.startswith(_THINNED)), note
