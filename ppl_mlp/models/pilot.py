"""A quick kernel regression on the training rows, which the rules for ``"auto"`` consult."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ppl_mlp.data.checks import Floats

_MOST_ROWS, _MOST_INPUTS = 500, 2000
"""An eigendecomposition of this many rows takes a few hundredths of a second."""
_PENALTIES = torch.logspace(-4, 2, 13, dtype=torch.float64, device="cpu")


class Pilot:
    """Ridge regression under the sum of a linear and a Gaussian kernel, scored leave-one-out.

    The rows `x` must be distinct, since a copy of a row would predict it. Each has a `weight`.
    """

    def __init__(self, x: Floats, weight: Floats) -> None:
        self._rows = np.random.RandomState(0).permutation(len(x))[:_MOST_ROWS]
        self._x, self.inputs, self.weight = x, x.shape[1], weight
        self._shares = torch.tensor(weight[self._rows] / weight[self._rows].mean())

    @cached_property
    def _spectrum(self) -> tuple[Tensor, Tensor]:
        x = torch.tensor(self._x[self._rows, :_MOST_INPUTS]).double()
        x = x - x.mean(0)
        x = x / x.square().sum(1).mean().sqrt().clamp(min=1e-30)
        kernel = 10 + x @ x.T + (-0.5 * torch.cdist(x, x).square()).exp()
        values, vectors = torch.linalg.eigh(kernel * self._shares.outer(self._shares).sqrt())
        return values.clamp(min=0), vectors

    def residual_variance(self, y: Floats) -> float:
        """Return the mean squared leave-one-out error of `y`, under the best penalty."""
        (values, vectors), own = self._spectrum, torch.tensor(y[self._rows])
        inverses = 1 / (values[:, None] + _PENALTIES)
        centred = (own - (self._shares * own).mean()) * self._shares.sqrt()
        errors = vectors @ (inverses * (centred @ vectors)[:, None])
        return float((errors / (vectors.square() @ inverses)).square().mean(0).min())

    def log_density(self, images: Floats, log_slopes: Floats) -> float:
        """Score a transformation of the targets, per row and up to a constant (Box and Cox)."""
        variance = self.residual_variance(images) + 1e-300
        return float(
            (self._shares.numpy() * log_slopes[self._rows]).mean() - 0.5 * np.log(variance)
        )

    @property
    def rows(self) -> int:
        return len(self._rows)
