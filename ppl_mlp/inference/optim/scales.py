"""One update of a network's learned scales and noise, with its weights held fixed."""

from typing import NamedTuple

import torch
from torch import Tensor

from ppl_mlp._internal.batching import chunks, over_draws
from ppl_mlp.density import Target
from ppl_mlp.density.networks.weights import Weights
from ppl_mlp.inference.curvature.determinant import Determinant
from ppl_mlp.inference.optim.quasi_newton import Objective, maximize

_LARGEST_LOG_CHANGE = 1.0
"""An update changes a scale by at most a factor of e. A heuristic trust region for the tangent."""
_STEPS, _TOLERANCE = 8, 0.02
"""L-BFGS takes so many steps, or stops at this slope in nats for each unit of a log scale."""
_NUDGE, _FAR = 1e-5, 8.0
"""Shifts of a log scale: a small one for a finite difference, and a large one to test linearity."""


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
