"""Setting a network's learned scales and noise by the evidence (MacKay 1992).

Under Laplace's approximation the log evidence of the scales is the log joint density at the
weights' mode, less half the log determinant of the curvature. Each update replaces that
determinant by its tangent and maximises the sum with the weights held fixed. With flat
hyperpriors this is MacKay's fixed point: ``variance = sum(w^2) / gamma`` and
``noise^2 = sum(residual^2) / (rows - gamma)``, for gamma well-determined weights.

The updates are local, and can lower the evidence, since they ignore how the mode moves. So the
search starts from several initial scales and keeps the best evidence it sees.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_mlp._internal.progress import Progress
from ppl_mlp.density.weights import Weights
from ppl_mlp.inference import defaults
from ppl_mlp.inference.curvature.gauss_newton import Curvature
from ppl_mlp.inference.curvature.precisions import Precision
from ppl_mlp.inference.optim.config import Optimizer, OptimizerConfig, OptimizeResult
from ppl_mlp.inference.optim.quasi_newton import Objective, maximize
from ppl_mlp.inference.optim.starts import CLOSE, LOOSE, RIGID, STIFF
from ppl_mlp.inference.traits import Traits
from ppl_mlp.models.likelihoods import NOISE_HEAD, role

_STARTS = (LOOSE, CLOSE, STIFF, RIGID)
"""A search with fewer starts takes the first of these."""
_SMALLEST_GAIN = 0.01
"""The search stops once two rounds gain fewer nats than this. A heuristic: 1% of the evidence."""
_MOST_ROWS = 3000
"""The most rows used to estimate the curvature. A heuristic that trades accuracy for time."""
_LARGEST_LOG_CHANGE = 1.0
"""An update changes a scale by at most a factor of e. A heuristic trust region for the tangent."""
_SILENT = Progress(enabled=False)


class _Fit(NamedTuple):
    log_evidence: float
    positions: Tensor
    history: Tensor


class EvidenceSearch:
    """Alternates an optimiser of a batch of networks with updates of their shared scales."""

    def __init__(self, optimizer: Optimizer, config: OptimizerConfig, network: Weights) -> None:
        self._target, self._network, traits = config.target, network, Traits.of(config.target)
        self._optimizer, self._config = optimizer, replace(config, progress=_SILENT)
        self._rows = torch.randperm(config.target.rows, generator=config.generator)[:_MOST_ROWS]
        self._update_rows = None if defaults.fits_scales_on_all_rows(traits) else self._rows
        self._structure = defaults.curvature(traits)

    def run(
        self, positions: Tensor, starts: int, rounds: int, progress: Progress
    ) -> OptimizeResult:
        """Return the positions whose first member has the best evidence, and their history."""
        begun = [positions]
        if not self._target.resumed:
            scales = sorted(_STARTS[:starts])
            begun = [self._network.with_scales(positions, self._target.data, *s) for s in scales]
        fits = [self._follow(each, rounds, progress) for each in begun]
        return OptimizeResult(*max(fits, key=lambda fit: fit.log_evidence)[1:])

    def with_corrected_noise(self, positions: Tensor) -> Tensor:
        """Return `positions` with the noise set by the evidence, and the weights unchanged.

        A noise head undoes each update of the noise, since at the mode it fits the training
        residuals as they are. So the last update must come after the last step of the weights.
        """
        target, network = self._target, self._network
        own = network.likelihood_coordinates
        if NOISE_HEAD not in map(role, network.resolved.layers.heads) or not len(own):
            return positions
        positions = positions.to(target.x)
        curvature = Curvature(target, positions[0], self._rows)
        tangent = self._tangent(positions[0], curvature, curvature.precision(self._structure))

        def surrogate(position: Tensor) -> tuple[Tensor, Tensor]:
            value, gradient = target.one_value_and_grad(position)
            return value + tangent.double() @ position.double(), gradient + tangent

        return self._improved(positions, surrogate, own)

    def _follow(self, positions: Tensor, rounds: int, progress: Progress) -> _Fit:
        target, config = self._target, self._config
        fits: list[_Fit] = []
        history = torch.empty(0)
        for _ in progress(range(rounds), "setting scales"):
            steps = math.ceil(config.steps / 2) if fits else config.steps
            positions, more = self._optimizer(replace(config, steps=steps), positions)
            positions, history = positions.to(target.x), torch.cat([history, more])
            value = float(target.one_value_and_grad(positions[0])[0])
            curvature = Curvature(target, positions[0], self._rows)
            precision = curvature.precision(self._structure)
            fits.append(_Fit(value - 0.5 * precision.log_determinant(), positions, history))
            evidences = [fit.log_evidence for fit in fits]
            stalled = len(fits) > 2 and max(evidences[-2:]) < max(evidences[:-2]) + _SMALLEST_GAIN
            if stalled or len(fits) == rounds:
                break
            positions = self._update(positions, curvature, precision)
        return max(fits, key=lambda fit: fit.log_evidence)

    def _tangent(self, position: Tensor, curvature: Curvature, precision: Precision) -> Tensor:
        """Return the gradient of ``-log det(precision) / 2`` in the likelihood's parameters.

        It has shape ``(dim,)``, and is zero in every other coordinate.
        """
        tangent, own = torch.zeros_like(position), self._network.likelihood_coordinates
        if len(own):
            tangent[own] = -0.5 * curvature.log_determinant_gradient(precision)[own].to(position)
        return tangent

    def _update(self, positions: Tensor, curvature: Curvature, precision: Precision) -> Tensor:
        """Return `positions` after one update of the scales, with the weights unchanged."""
        target, network, first = self._target, self._network, positions[0]
        determined = (1 - target.program.prior_precision(first) * precision.variances()).to(first)
        tangent = self._tangent(first, curvature, precision)
        weights = positions[0, network.coordinates] * network.multipliers(first)

        def surrogate(scales: Tensor) -> tuple[Tensor, Tensor]:
            with torch.enable_grad():
                multipliers = network.multipliers(scales.requires_grad_())
                moved = scales.index_copy(0, network.coordinates, weights / multipliers)
                value, gradient = target.value_and_grad(
                    moved.detach()[None], rows=self._update_rows
                )
                occam = (tangent * scales).sum() - (determined * multipliers.log()).double().sum()
                (by_scales,) = torch.autograd.grad(occam + (moved * gradient[0]).sum(), scales)
            return value[0] + occam.detach(), by_scales

        return self._improved(positions, surrogate, network.scale_coordinates)

    def _improved(self, positions: Tensor, surrogate: Objective, moving: Tensor) -> Tensor:
        """Maximise `surrogate` over the scales in `moving`, within bounds, keeping the weights."""
        now = positions[0, moving].double().numpy(force=True)
        bounds = (now - _LARGEST_LOG_CHANGE, now + _LARGEST_LOG_CHANGE)
        best = maximize(surrogate, positions[0], moving, 8, bounds=bounds)
        return self._network.rescaled(positions, best)
