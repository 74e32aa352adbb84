"""The known-truth check: how often a method's credible bands cover a known function.

It is a relative of posterior simulation-based calibration (Sailynoja et al. 2025).
"""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from ppl_mlp._internal.batching import chunks
from ppl_mlp._internal.handlers import isolated, unvalidated
from ppl_mlp.findings import Verdict
from ppl_mlp.prediction.base import tails
from ppl_mlp.prediction.scores import LEVEL, standard_error
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats

GOOD_COVERAGE, USABLE_COVERAGE = 0.8, 0.6
"""For a Gaussian error, 90% bands with these coverages are 1.3 and 2 times too narrow."""
_MOST_ROWS = 500
"""Rows share one function, so more of them would barely sharpen a trial's coverage."""


class Truth(NamedTuple):
    """One true function, and the targets that it gave at the training inputs."""

    targets: pd.DataFrame
    """They are in the user's units and labels."""
    rows: torch.Tensor
    function: Floats
    """Its means or class probabilities at `rows`, as ``(rows, columns)``."""
    far: tuple[Rows, Floats] | None = None
    """Encoded rows away from the data, and the function there."""


@dataclass(frozen=True, eq=False, repr=False)
class Check:
    """The result of `Posterior.check`. Print it.

    Attributes:
        coverage: The share of rows at which the central 90% band of the function covered the truth.
        coverage_se: Its standard error over the trials; NaN for a single one.
        verdict: ``"good"`` from a coverage of 80%. Below that it is ``"rough"``, and below 60%
            ``"unreliable"``; but ``"unchecked"`` if the trials are too few to tell it from 90%.
    """

    coverage: float
    coverage_se: float
    verdict: Verdict
    _coverages: tuple[float, ...]
    _remarks: tuple[str, ...]

    @classmethod
    def _of(cls, coverages: Sequence[float], remarks: Sequence[str] = ()) -> "Check":
        coverage, error = float(np.mean(coverages)), standard_error(np.array(coverages))
        return cls(coverage, error, verdict_of(coverage, error), tuple(coverages), tuple(remarks))

    @property
    def summary(self) -> str:
        """What the check found, and what it cannot see, in plain sentences."""
        each = ", ".join(f"{coverage:.0%}" for coverage in self._coverages)
        found = (
            f"Refitted to targets simulated from a known function, its {LEVEL:.0%} bands held the "
            f"truth at {self.coverage:.0%} of rows (by trial: {each})."
        )
        limits = (
            "The truths are the model's own draws, so this tests the method, and says nothing of "
            "whether the model suits the rows. It cannot see a mode that the sampler missed, bands "
            "that are too wide, or faults away from the training rows."
        )
        return " ".join([found, _MEANINGS[self.verdict], *self._remarks, limits])

    def __repr__(self) -> str:
        return textwrap.fill(self.summary, 96)


_MEANINGS: dict[Verdict, str] = {
    "good": "That is what they promise, or near it.",
    "unchecked": "The trials vary too much to tell that from 90%; ask for more `trials`.",
    "rough": "They are somewhat too narrow.",
    "unreliable": "Do not trust this fit's bands.",
}


def verdict_of(coverage: float, error: float) -> Verdict:
    if coverage >= GOOD_COVERAGE:
        return "good"
    if coverage + 2 * error >= LEVEL and coverage >= USABLE_COVERAGE - error:
        return "unchecked"
    return "rough" if coverage >= USABLE_COVERAGE else "unreliable"


def draw_truths(
    source: FitState, batch: Rows, far: Rows | None, trials: int, seed: int
) -> list[Truth]:
    """Take draws of `source`, spread over its chains, as true functions of the `batch`."""
    encoding, truths = source.encoding.targets, []
    with isolated(seed), unvalidated():
        rows = torch.randperm(batch.rows)[:_MOST_ROWS]
        for draw in ((torch.arange(trials) + torch.rand(trials)) * source.draws / trials).long():
            draws = draw.clamp(max=source.draws - 1)[None]
            parts = map(batch.take, chunks(batch.rows, source.program.width))
            simulated = torch.cat([source.components(p, draws).sample() for p in parts], dim=1)
            values = encoding.decode(simulated.numpy())
            frame = {k: v[0] for k, v in values.items()} if isinstance(values, dict) else values[0]
            function = _functions(source, batch.take(rows), draws)[0]
            away = None if far is None else (far, _functions(source, far, draws)[0])
            truths.append(Truth(pd.DataFrame(frame), rows, function, away))
    return truths


def coverage_of(truth: Truth, refit: FitState) -> list[float]:
    """Return the share of `truth` within the refit's central band: near the data, and any far."""
    found = []
    for rows, function in filter(None, [(refit.data.take(truth.rows), truth.function), truth.far]):
        draws = _functions(refit, rows)
        if draws.shape[1:] != function.shape:
            raise ValueError("`truth` predicts other targets or classes than this fit does.")
        low, high = np.quantile(draws, tails(LEVEL), axis=0)
        found.append(float(np.mean((low <= function) & (function <= high))))
    return found


def _functions(state: FitState, batch: Rows, draws: torch.Tensor | None = None) -> Floats:
    """Join every task's function, in the user's units: ``(draws, rows, columns)``."""
    values = state.predict_encoded(batch)._of_draws(draws).function_draws
    tasks = values.values() if isinstance(values, dict) else [values]
    return np.concatenate([task.reshape(*task.shape[:2], -1) for task in tasks], axis=2)
