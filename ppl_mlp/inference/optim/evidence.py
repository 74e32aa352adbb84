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

from ppl_mlp._internal.batching import chunks, over_draws
from ppl_mlp._internal.progress import Progress
from ppl_mlp.density import Target
from ppl_mlp.density.networks.weights import Weights
from ppl_mlp.inference import defaults
from ppl_mlp.inference.curvature.determinant import Determinant, determinant
from ppl_mlp.inference.optim.config import Optimizer, OptimizerConfig, OptimizeResult
from ppl_mlp.inference.optim.quasi_newton import Objective, maximize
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
_LARGEST_LOG_CHANGE = 1.0
"""An update changes a scale by at most a factor of e. A heuristic trust region for the tangent."""
_STEPS, _TOLERANCE = 8, 0.02
"""L-BFGS takes so many steps, or stops at this slope in nats for each unit of a log scale."""
_NUDGE, _FAR = 1e-5, 8.0
"""Shifts of a log scale: a small one for a finite difference, and a large one to test linearity."""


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


class _Slopes(NamedTuple):
    """The sparse Jacobian of the weights' log multipliers in the prior's log scales."""

    weights: Tensor
    scales: Tensor
    values: Tensor

    def times(self, change: Tensor, like: Tensor) -> Tensor:
        return torch.zeros_like(like).index_add_(0, self.weights, self.values * change[self.scales])


class ScaleUpdate:
    """Maximises the log joint density less half the tangent of the curvature's log determinant.

    Given the weights, that is a term in the prior's scales plus one in the likelihood's parameters.
    The second is estimated from `rows`, if they are given.
    """

    def __init__(self, target: Target, network: Weights, rows: Tensor | None) -> None:
        self._target, self._network, self._rows = target, network, rows
        self._scales = network.prior_coordinates
        self._constant_slopes: _Slopes | None = None

    def of_noise(self, position: Tensor, determinant: Determinant) -> Tensor:
        """Return `position` with the likelihood's parameters updated."""
        own = self._network.likelihood_coordinates
        tangent = torch.zeros_like(position).index_copy(0, own, determinant.gradient.to(position))

        def surrogate(at: Tensor) -> tuple[Tensor, Tensor]:
            value, gradient = self._target.value_and_grad(at[None], rows=self._rows)
            return value[0] - tangent @ (at - position) / 2, gradient[0] - tangent / 2

        # The curvature grows with the rows, so this slope is a fixed share of a standard error.
        # L-BFGS-B clips a slope at the distance to its bound, and would take no step above that.
        tolerance = min(_TOLERANCE * self._target.rows**0.5, 0.9 * _LARGEST_LOG_CHANGE)
        return _improved(surrogate, position, own, tolerance) if len(own) else position

    def of_prior(self, position: Tensor, determinant: Determinant) -> Tensor:
        """Return `position` with the prior's scales updated, and the coordinates to match.

        Running the prior's Pyro statements at each step would be most of a small fit's time, so
        the log multipliers are taken to be linear in the log scales. That is exact unless the prior
        has a slab, and then the slopes are measured anew for each update.
        """
        if not len(self._scales):
            return position
        network, determined = self._network, determinant.determined.to(position)
        slopes = self._constant_slopes or self._measure_slopes(position)
        coordinates = position[network.coordinates]

        def surrogate(at: Tensor) -> tuple[Tensor, Tensor]:
            growth = slopes.times(at - position, coordinates)
            shrunk = coordinates / growth.exp()
            moved = at.index_copy(0, network.coordinates, shrunk)
            value, gradient = self._target.prior_value_and_grad(moved[None])
            by_growth = determined.addcmul(shrunk, gradient[0, network.coordinates])
            by_scales = -slopes.values * by_growth[slopes.weights]
            gradient[0].index_add_(0, slopes.scales, by_scales)
            return value[0] - determined @ growth, gradient[0]

        best = _improved(surrogate, position, self._scales, _TOLERANCE)
        if not self._constant_slopes:
            return network.rescaled(position[None], best)[0]
        growth = slopes.times(best - position, coordinates)
        return best.index_copy(0, network.coordinates, coordinates / growth.exp())

    def _measure_slopes(self, position: Tensor) -> _Slopes:
        """Take finite differences, and keep the slopes if they hold far away in both directions."""
        at, found = position.double(), []
        far = torch.zeros_like(at).index_fill(0, self._scales, _FAR)
        here, *there = over_draws(self._network.multipliers, torch.stack([at, at + far, at - far]))
        for part in chunks(len(self._scales), len(at)):
            scales = self._scales[part]
            nudged = at + _NUDGE * (scales[:, None] == torch.arange(len(at))).double()
            slopes = (over_draws(self._network.multipliers, nudged) / here).log() / _NUDGE
            which, weights = (slopes.abs() > 1e-6).nonzero().unbind(1)
            found.append((weights, scales[which], slopes[which, weights].to(position)))
        measured = _Slopes(*map(torch.cat, zip(*found, strict=True)))
        growth = measured.times(far, here).exp()
        if torch.allclose(torch.stack([there[0] / here, here / there[1]]), growth, rtol=1e-3):
            self._constant_slopes = measured
        return measured


def _improved(surrogate: Objective, position: Tensor, moving: Tensor, tolerance: float) -> Tensor:
    now = position[moving].double().numpy(force=True)
    bounds = (now - _LARGEST_LOG_CHANGE, now + _LARGEST_LOG_CHANGE)
    return maximize(surrogate, position, moving, _STEPS, bounds=bounds, tolerance=tolerance)
