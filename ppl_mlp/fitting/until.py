"""Sampling on until the diagnostics are good enough, or time is up."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Annotated

import pydantic
import torch

from ppl_mlp._internal.settings import Positive, settings
from ppl_mlp.diagnostics.diagnosis import Diagnosis
from ppl_mlp.findings import Finding
from ppl_mlp.inference.results import Draws

RHat = Annotated[float, pydantic.Field(gt=1)]

_GROWTH_BETWEEN_CHECKS = 1.3
"""The chains grow by this factor between diagnoses.

It is a heuristic: a smaller factor overshoots the goal less, and spends longer diagnosing.
"""


@settings
class Until:
    """Sets a goal for a sampler's function-space diagnostics: ``fit(..., until=Until(ess=400))``.

    The sampler runs its usual length, and then on in stretches of `draws`, until every figure
    given is met or another stretch would overrun `seconds`. `Diagnosis.goal_reached` says which.

    Args:
        ess, r_hat: The goals for the median quantity, as in `Diagnosis`.
        ess_worst, r_hat_worst: The goals for the worst 5%.
        seconds: The budget for the whole fit. With no other goal, it is all used.
    """

    ess: Positive | None = None
    r_hat: RHat | None = None
    ess_worst: Positive | None = None
    r_hat_worst: RHat | None = None
    seconds: Positive = 300.0

    def _goals(self) -> dict[str, float]:
        names = ("ess", "r_hat", "ess_worst", "r_hat_worst")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def _unmet(self, diagnosis: Diagnosis) -> list[tuple[str, float, float]]:
        """List each figure that falls short, with its value and its goal."""
        unmet = []
        for name, goal in self._goals().items():
            found = getattr(diagnosis, name) or math.nan
            if not (found >= goal if name.startswith("ess") else found <= goal):
                unmet.append((name, found, goal))
        return unmet


def sample_until(
    until: Until,
    segments: Iterator[Draws],
    diagnose: Callable[[Draws], Diagnosis],
    clock: Callable[[], float],
) -> tuple[Draws, Diagnosis]:
    """Join `segments` until the goal or the budget is reached. `clock` gives the seconds spent."""
    before = clock()
    chains = _Thinned(next(segments), least=4 * max(until.ess or 0, until.ess_worst or 0))
    next_check = 1.0
    while True:
        now = clock()
        out_of_time = 2 * now - before > until.seconds
        if out_of_time or (until._goals() and chains.segments >= next_check):
            diagnosis = diagnose(chains.draws)
            if out_of_time or not until._unmet(diagnosis):
                return chains.draws, _conclude(until, diagnosis, chains.segments)
            next_check = chains.segments * _GROWTH_BETWEEN_CHECKS
        before = clock()
        chains.extend(next(segments))


def _conclude(until: Until, diagnosis: Diagnosis, segments: int) -> Diagnosis:
    if unmet := until._unmet(diagnosis):
        found = Finding.fault("goal_missed", seconds=until.seconds, segments=segments, unmet=unmet)
    elif until._goals():
        found = Finding.note("goal_reached", segments=segments)
    else:
        return diagnosis.adding(Finding.note("budget_spent", segments=segments))
    return replace(diagnosis.adding(found), goal_reached=not unmet)


class _Thinned:
    """Keeps growing chains in bounded memory, by thinning them by 2 whenever they get too long."""

    def __init__(self, first: Draws, least: float) -> None:
        self.draws, self.segments, self._stride = first, 1, 1
        chains, self._length = first.positions.shape[:2]
        self._most = 2 * max(2 * self._length, least / chains)

    def extend(self, segment: Draws) -> None:
        kept = self.draws
        skip = -self.segments * self._length % self._stride
        count = kept.positions.shape[1] + len(range(skip, self._length, self._stride))
        thin = 2 if count > self._most else 1

        def joined(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
            return torch.cat([old, new[:, skip :: self._stride]], dim=1)[:, ::thin].contiguous()

        stats = {name: joined(values, segment.stats[name]) for name, values in kept.stats.items()}
        self.draws = replace(kept, positions=joined(kept.positions, segment.positions), stats=stats)
        self.segments += 1
        self._stride *= thin
