"""A logarithm with linear tails, and the distribution of a variable that it makes symmetric."""

import math
from functools import cached_property
from types import EllipsisType
from typing import NamedTuple, Self

import numpy as np
import scipy.special
import torch
from torch import Tensor
from torch.distributions import Normal, StudentT

from ppl_mlp.data.checks import Floats
from ppl_mlp.models.distributions import Shape, Unchecked

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(16)
"""Gauss-Hermite quadrature. It gives a mean to about 0.1% of the sd."""

_Open = float | None


class Warp(NamedTuple):
    """Maps y to ``(log(y - low + width) - centre) / spread`` from `low` to `high`."""

    low: float
    high: float
    width: float
    centre: float = 0.0
    spread: float = 1.0

    @classmethod
    def learn(cls, y: Floats, low: _Open = None, high: _Open = None, width: _Open = None) -> Self:
        """Fill what is None from the targets `y`, and standardise their images."""
        low, high = float(y.min() if low is None else low), float(y.max() if high is None else high)
        if not (high > low and (y > low).any()):
            raise ValueError(f"A warp needs targets above low={low:g}, and high={high:g} above it.")
        width = float(width or np.median(y[y > low] - low))
        z = cls(low, high, width).forward(torch.tensor(y))[0].numpy()
        return cls(low, high, width, float(z.mean()), float(z.std()) or 1.0)

    def standardized(self, loc: float, scale: float) -> Self:
        """Return the same warp of ``(y - loc) / scale``."""
        low, high, centre = (self.low - loc) / scale, (self.high - loc) / scale, self.centre
        return type(self)(low, high, self.width / scale, centre - math.log(scale), self.spread)

    def forward(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the image of `y`, and the logarithm of the slope there."""
        inside = y.clamp(self.low, self.high)
        amount = inside - self.low + self.width
        log = amount.log()
        image = (log + (y - inside) / amount - self.centre) / self.spread
        return image, -log - math.log(self.spread)

    def inverse(self, z: Tensor) -> Tensor:
        return self.amount(z * self.spread + self.centre) + (self.low - self.width)

    @property
    def log_range(self) -> tuple[float, float]:
        return math.log(self.width), math.log(self.high - self.low + self.width)

    def amount(self, log: Tensor) -> Tensor:
        """Return ``y - low + width`` from the image of y before `centre` and `spread`."""
        inside = log.clamp(*self.log_range)
        return inside.exp() * (log - inside + 1)


def standard_nodes(df: float | Floats | None) -> tuple[Floats, Floats]:
    """Return quadrature nodes and weights for a standard normal, or a Student-t of `df`."""
    weights = _WEIGHTS / _WEIGHTS.sum()
    if df is None:
        return _NODES, weights
    tails = scipy.special.stdtrit(np.asarray(df)[..., None], scipy.special.ndtr(-abs(_NODES)))
    return -np.sign(_NODES) * tails, weights


class Unwarped(Unchecked):
    """The image of this variable under `warp` follows `base`, a normal or a Student-t."""

    def __init__(self, base: Normal | StudentT, warp: Warp) -> None:
        super().__init__(base.batch_shape)
        self.base, self.warp = base, warp

    def log_prob(self, value: Tensor) -> Tensor:
        image, log_slope = self.warp.forward(value)
        return self.base.log_prob(image) + log_slope

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self.warp.inverse(self.base.sample(sample_shape))

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        base, warp = self.base, self.warp
        df = getattr(base, "df", None)
        values, places = (None, ...) if df is None else _distinct(df)
        nodes, weights = standard_nodes(values)
        loc, scale = base.loc * warp.spread + warp.centre, base.scale * warp.spread
        median, first, second = warp.amount(loc), torch.zeros_like(loc), torch.zeros_like(loc)
        for node, weight in zip(loc.new_tensor(nodes).unbind(-1), weights.tolist(), strict=True):
            gap = warp.amount(loc + scale * node[places]) - median
            first, second = first.add(gap, alpha=weight), second.addcmul(gap, gap, value=weight)
        return median + first + (warp.low - warp.width), second - first**2

    @property
    def mean(self) -> Tensor:
        return self._moments[0]

    @property
    def variance(self) -> Tensor:
        return self._moments[1]


def _distinct(df: Tensor) -> tuple[float | Floats, Tensor | EllipsisType]:
    """Return the distinct degrees of freedom, and where each element is among them."""
    if df.min() == df.max():
        return float(df.min()), ...
    values, places = df.detach().unique(return_inverse=True)
    return values.numpy(force=True), places
