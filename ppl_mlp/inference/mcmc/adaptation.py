"""Tuning of step sizes and coordinate scales. Each chain is tuned on its own."""

import torch
from torch import Tensor

from ppl_mlp.inference.mcmc.transitions import StepSizes


class DualAveraging:
    """Adapts step sizes to a mean acceptance of `goal` (Hoffman and Gelman 2014, section 3.2).

    After ``t`` transitions the log step size is ``mu + sqrt(t) / gamma / (t + t0) * surplus``,
    where the surplus is the sum of their ``acceptance - goal``. The constants are the paper's, and
    Pyro's: ``gamma = 0.05``, ``t0 = 10``, ``kappa = 0.75`` and ``mu = log(10 * step_size)``.
    """

    def __init__(self, step_size: Tensor, goal: float) -> None:
        self._first, self._goal = step_size[:, None], goal
        self._surplus = torch.zeros_like(self._first)
        """Column ``t`` holds the surplus after ``t`` transitions."""

    def plan(self, count: int) -> StepSizes:
        """Return the step sizes of the next `count` transitions."""
        times = self._times(self._surplus.shape[1] - 1, count)
        planned = self._log_step_sizes(times, self._surplus[:, -1:]).exp()
        return StepSizes(planned, self._gains(times), self._goal)

    def update(self, acceptance: Tensor) -> None:
        """Record the acceptance rates of more transitions, as ``(chains, count)``."""
        later = self._surplus[:, -1:] + (acceptance - self._goal).cumsum(1)
        self._surplus = torch.cat([self._surplus, later], dim=1)

    @property
    def settled(self) -> Tensor:
        """Return the running average, to which step size ``t`` added the share ``t ** -kappa``."""
        times = self._times(0, self._surplus.shape[1])
        shares = times.clamp(min=1) ** -0.75
        kept = torch.cat([1 - shares[1:], shares.new_ones(1)]).flip(0).cumprod(0).flip(0)
        return (self._log_step_sizes(times, self._surplus) @ (shares * kept)).exp()

    def _times(self, first: int, count: int) -> Tensor:
        return torch.arange(first, first + count).to(self._first)

    def _gains(self, times: Tensor) -> Tensor:
        return times.sqrt() / 0.05 / (times + 10)

    def _log_step_sizes(self, times: Tensor, surplus: Tensor) -> Tensor:
        anchor = torch.where(times > 0, 10 * self._first, self._first).log()
        return anchor + self._gains(times) * surplus


class RunningVariance:
    """Running variances of the positions and gradients that chains have visited."""

    def __init__(self) -> None:
        self._count = 0

    def add(self, positions: Tensor, gradients: Tensor) -> None:
        """Accumulate `positions` and `gradients`, each of shape ``(chains, draws, dim)``."""
        values = torch.stack([positions, gradients]).double()
        if self._count == 0:
            self._origin = values[:, :, :1]
            self._sum = self._squares = torch.zeros_like(values[:, :, 0])
        values = values - self._origin
        self._sum, self._squares = self._sum + values.sum(2), self._squares + values.square().sum(2)
        self._count += values.shape[2]

    def variances(self) -> Tensor:
        """Return the variances of the positions and of the gradients, as ``(2, chains, dim)``."""
        return self._squares / self._count - (self._sum / self._count).square()

    def scale(self, previous: Tensor) -> Tensor:
        """Return ``(var(position) / var(gradient)) ** (1/4)``, the root of the inverse mass.

        This is nutpie's diagonal estimator. It is exact for independent Gaussians after only a few
        draws, and needs no shrinkage towards a fixed unit. A chain that did not move keeps its
        `previous` scale.
        """
        position, gradient = self.variances()
        scale = (position / gradient).pow(0.25).to(previous)
        return torch.where(scale.isfinite() & (scale > 0), scale, previous)


def windows(warmup: int) -> list[range]:
    """Return the warm-up windows, after each of which the mass matrix is re-estimated.

    As in Stan, they double in length, between two buffers in which only the step size adapts.
    Stan's initial buffer, first window and final buffer are 75, 25 and 50 iterations; the fractions
    of `warmup` used here are heuristics.
    """
    start, end = warmup // 20, warmup - max(warmup // 8, 10)
    size, found = max(warmup // 25, 8), []
    while start + size <= end:
        stop = end if start + 3 * size > end else start + size
        found.append(range(start, stop))
        start, size = stop, 2 * size
    return found
