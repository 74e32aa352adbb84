"""The same fit with fewer draws."""

import numbers
from dataclasses import fields, replace

import torch
from torch import Tensor

from ppl_mlp.inference.results import Approximation, Draws, Seeded
from ppl_mlp.prediction.state import FitState

ENOUGH = 100
"""So many independent draws give an sd to within about 7%."""


def thinned(state: FitState, draws: int) -> FitState:
    found, total = state.approximation, state.draws
    is_whole = isinstance(draws, numbers.Integral) and not isinstance(draws, bool)
    if not (is_whole and 1 <= draws <= total):
        raise ValueError(
            f"Got draws={draws!r}; expected a whole number from 1 to the fit's {total:,}."
        )
    if (draws := int(draws)) == total:
        return state
    if isinstance(found, Seeded) and state.program.predicts:
        # Fresh draws keep their antithetic pairs. Whitening needs enough of those.
        can_whiten = draws // 2 >= 2 * len(found.mean)
        scheme = "antithetic" if found.scheme == "whitened" and not can_whiten else found.scheme
        return replace(state, approximation=replace(found, draws=draws, scheme=scheme))
    kept = (2 * torch.arange(draws) + 1) * total // (2 * draws)
    shape = (1, draws) if draws % found.shape[0] else (found.shape[0], -1)

    def of(values: Tensor) -> Tensor:
        return values.flatten(0, 1)[kept].unflatten(0, shape)

    if not isinstance(found, Draws):
        shared = {each.name: getattr(found, each.name) for each in fields(Approximation)}
        found = Draws(found.sample(), **shared, log_evidence=found.evidence()[0])
    stats = {name: of(values) for name, values in found.stats.items()}
    found = replace(found, positions=of(found.positions), stats=stats)
    # Discrete sites would be drawn anew, and a loaded fit with `data` cannot make its sites at all.
    named = None if state.program.predicts else {k: v[kept] for k, v in state.named.items()}
    return replace(state, approximation=found, saved=named)
