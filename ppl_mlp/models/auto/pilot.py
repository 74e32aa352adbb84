"""A quick kernel regression on the training rows, which the rules for ``"auto"`` consult."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ppl_mlp.rows.frames import Floats

_MOST_ROWS, _MOST_INPUTS = 500, 2000
"""An eigendecomposition of this many rows takes a few hundredths of a second."""
_PENALTIES = torch.logspace(-4, 2, 13, dtype=torch.float64, device="cpu")


class Pilot:
    """Ridge regression under the sum of a linear and a Gaussian kernel, scored leave-one-out.

    The rows `x` must be distinct, since a copy of a row would predict it. Each has a `weight`, and
    those of weight 0 are only predicted.
    """

    def __init__(self, x: Floats, weight: Floats) -> None:
        order = np.random.RandomState(0).permutation(len(x))
        self._rows = order[weight[order] > 0][:_MOST_ROWS]
        self.x, self.weight, self.rows, self.inputs = x, weight, len(self._rows), x.shape[1]
        self._shares = torch.tensor(weight[self._rows] / weight[self._rows].mean())

    def _kernel(self, rows: NDArray[np.intp] | slice) -> Tensor:
        """Return the kernel between `rows` and the rows that the pilot learns from."""
        x, own = (torch.tensor(self.x[each, :_MOST_INPUTS]).double() for each in (rows, self._rows))
        x, own = x - own.mean(0), own - own.mean(0)
        radius = own.square().sum(1).mean().sqrt().clamp(min=1e-30)
        x, own = x / radius, own / radius
        return 10 + x @ own.T + (-0.5 * torch.cdist(x, own).square()).exp()

    @cached_property
    def _spectrum(self) -> tuple[Tensor, Tensor]:
        kernel = self._kernel(self._rows) * self._shares.outer(self._shares).sqrt()
        values, vectors = torch.linalg.eigh(kernel)
        return values.clamp(min=0), vectors

    @cached_property
    def _to_all(self) -> Tensor:
        return self._kernel(slice(None)) * self._shares.sqrt()

    def _fit(self, y: Floats) -> tuple[Tensor, Tensor]:
        """Return the best penalty's coefficients and leave-one-out errors, times root weights."""
        (values, vectors), own = self._spectrum, torch.tensor(y[self._rows])
        inverses = 1 / (values[:, None] + _PENALTIES)
        centred = (own - (self._shares * own).mean()) * self._shares.sqrt()
        coefficients = vectors @ (inverses * (centred @ vectors)[:, None])
        errors = coefficients / (vectors.square() @ inverses)
        best = errors.square().mean(0).argmin()
        return coefficients[:, best], errors[:, best]

    def residual_variance(self, y: Floats) -> float:
        """Return the mean squared leave-one-out error of `y`, under the best penalty."""
        return float(self._fit(y)[1].square().mean())

    def unexplained(self, y: Floats) -> float:
        """Return `residual_variance` as a share of the variance."""
        return self.residual_variance(y) / float(np.cov(y, aweights=self.weight, ddof=0) + 1e-300)

    def noise_spread(self, y: Floats) -> float:
        """Return the sd of the errors' log size, as far as the other rows predict that size."""
        roots, logs = self._shares.sqrt().numpy(), np.zeros(len(y))
        sizes = np.abs(self._fit(y)[1].numpy()) / roots
        logs[self._rows] = np.log(sizes + 0.03 * np.average(sizes, weights=roots**2) + 1e-300)
        predicted = logs[self._rows] - self._fit(logs)[1].numpy() / roots
        return float(np.cov(predicted, aweights=roots**2, ddof=0)) ** 0.5

    def predict(self, y: Floats) -> Floats:
        """Predict each row's `y` from the other rows, within the range that those span."""
        (coefficients, errors), own = self._fit(y), y[self._rows]
        mean = np.average(own, weights=self._shares.numpy())
        found = (self._to_all @ coefficients).numpy() + mean
        found[self._rows] = own - (errors / self._shares.sqrt()).numpy()
        return found.clip(own.min(), own.max())

    def log_density(self, images: Floats, log_slopes: Floats) -> float:
        """Score a transformation of the targets, per row and up to a constant (Box and Cox)."""
        variance = self.residual_variance(images) + 1e-300
        log_jacobian = (self._shares.numpy() * log_slopes[self._rows]).mean()
        return float(log_jacobian - 0.5 * np.log(variance))
