"""Setting a network's learned scales and noise by the evidence (MacKay 1992).

Under Laplace's approximation the log evidence of the scales is the log joint density at the
weights' mode, less half the log determinant of the curvature. Each update replaces that
determinant by its tangent and maximises the sum with the weights held fixed. With flat
hyperpriors this is MacKay's fixed point: ``variance = sum(w^2) / gamma`` and
``noise^2 = sum(residual^2) / (rows - gamma)``, for gamma well-determined weights.

The updates are local, and can lower the evidence, since they ignore how the mode moves. So the
search starts from several initial scales, which take their rounds in turn, and keeps the best
evidence it sees.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_mlp._internal.progress import Progress
from ppl_mlp.density.networks.weights import Weights
from ppl_mlp.inference import defaults
from ppl_mlp.inference.curvature.determinant import Determinant, determinant
from ppl_mlp.inference.optim.config import Optimizer, OptimizerConfig, OptimizeResult
from ppl_mlp.inference.optim.scales import ScaleUpdate
from ppl_mlp.inference.optim.starts import CLOSE, LOOSE, RIGID, STIFF
from ppl_mlp.inference.traits import Traits
from ppl_mlp.likelihoods import NOISE_HEAD, role

_STARTS = (LOOSE, CLOSE, STIFF, RIGID)
"""A search with fewer starts takes the first of these."""
_SMALLEST_GAIN = 0.05
"""A gain of fewer nats counts as none. A heuristic: 5% of the evidence."""
_MOST_ROWS = 3000
"""The most rows used to estimate the curvature. A heuristic that trades accuracy for time."""
_SILENT = Progress(enabled=False)


class _Fit(NamedTuple):
    log_evidence: float
    position: Tensor
    history: Tensor
    path: tuple[Tensor, ...]
    """The position that began each round so far, which holds that round's scales."""


class EvidenceSearch:
    """Alternates an optimiser of a network's weights with updates of its scales."""

    def __init__(self, optimizer: Optimizer, config: OptimizerConfig, network: Weights) -> None:
        self._target, self._network, traits = config.target, network, Traits.of(config.target)
        self._optimizer, self._config = optimizer, replace(config, progress=_SILENT)
        self._rows = torch.arange(count := config.target.rows)
        if count > _MOST_ROWS:
            self._rows = torch.randperm(count, generator=config.generator)[:_MOST_ROWS]
        rows = None if defaults.fits_scales_on_all_rows(traits) else self._rows
        self._update = ScaleUpdate(config.target, network, rows)
        self._structure = defaults.evidence_curvature(traits, len(self._rows) * network.heads)

    def run(
        self, positions: Tensor, starts: int, rounds: int, progress: Progress
    ) -> OptimizeResult:
        """Search from the first position, then fit the others along the winner's path of scales."""
        begun, others = [positions[:1]], positions[1:]
        if not self._target.resumed:
            scales = sorted(_STARTS[:starts])
            begun = [self._network.with_scales(begun[0], self._target.data, *s) for s in scales]
        runs = [(self._follow(each[0]), list[_Fit]()) for each in begun]
        going = runs
        for done in progress(range(1, rounds + 1), "setting scales"):
            for rest, fits in going:
                fits.append(next(rest))
            best = max((fit for _, fits in runs for fit in fits), key=lambda fit: fit.log_evidence)
            going = [run for run in going if _may_win(run[1], best, rounds - done)]
        for number, first in enumerate(progress(best.path, "optimising") if len(others) else ()):
            others = self._optimize(self._network.rescaled(others, first), number).positions
        return OptimizeResult(torch.cat([best.position[None], others]), best.history)

    def with_corrected_noise(self, positions: Tensor) -> Tensor:
        """Return `positions` with the noise set by the evidence, and the weights unchanged.

        A noise head undoes each update of the noise, since at the mode it fits the training
        residuals as they are. So the last update must come after the last step of the weights.
        """
        own = self._network.likelihood_coordinates
        if NOISE_HEAD not in map(role, self._network.resolved.layers.heads) or not len(own):
            return positions
        positions = positions.to(self._target.x)
        first = self._update.of_noise(positions[0], self._determinant(positions[0]))
        return positions.index_copy(1, own, first[own].expand(len(positions), -1))

    def _follow(self, position: Tensor) -> Iterator[_Fit]:
        """Yield the fit of each round from one start, without end."""
        history, path = torch.empty(0), tuple[Tensor, ...]()
        while True:
            (mode,), more = self._optimize(position[None], len(path))
            history, path = torch.cat([history, more]), (*path, position)
            value, found = float(self._target.one_value_and_grad(mode)[0]), self._determinant(mode)
            yield _Fit(value - 0.5 * found.log, mode, history, path)
            position = self._update.of_prior(self._update.of_noise(mode, found), found)

    def _optimize(self, positions: Tensor, number: int) -> OptimizeResult:
        steps = math.ceil(self._config.steps / 2) if number else self._config.steps
        found = self._optimizer(replace(self._config, steps=steps), positions)
        return found._replace(positions=found.positions.to(self._target.x))

    def _determinant(self, mode: Tensor) -> Determinant:
        return determinant(self._target, mode, self._rows, self._structure, self._config.generator)


def _may_win(fits: list[_Fit], best: _Fit, rounds: int) -> bool:
    """Say whether a start is worth another of the `rounds` that are left.

    Gains shrink from round to round, so one that could not catch up at its last pace is given up.
    The leader goes on until two rounds have gained nothing.
    """
    evidences = [fit.log_evidence for fit in fits]
    if any(fit is best for fit in fits):
        return len(fits) < 3 or max(evidences[-2:]) > max(evidences[:-2]) + _SMALLEST_GAIN
    gain = evidences[-1] - evidences[-2] if len(fits) > 1 else math.inf
    return gain > _SMALLEST_GAIN and evidences[-1] + rounds * gain > best.log_evidence
