"""A likelihood for a skewed target, whose noise is symmetric on a logarithmic scale."""

# mypy: disable-error-code="override"
import math
from dataclasses import field, replace
from functools import cached_property
from types import EllipsisType
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pydantic
import pyro.distributions as dist
import scipy.special
import torch
from torch import Tensor

from ppl_mlp._internal.settings import Positive, Registry, settings
from ppl_mlp.encoding.targets import Numbers, Targets
from ppl_mlp.likelihoods.base import Encoded, Likelihood, Parameters, Reported, Wrapper
from ppl_mlp.likelihoods.cdfs import is_users
from ppl_mlp.likelihoods.continuous import Gaussian, Heteroscedastic, LocationScale, StudentT
from ppl_mlp.likelihoods.distributions import Shape, Unchecked
from ppl_mlp.likelihoods.observation import Symmetric
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats, as_numbers

_BASES: Registry[LocationScale] = Registry(
    "base of a warped likelihood",
    Gaussian | StudentT | Heteroscedastic,
    {"gaussian": Gaussian, "student_t": StudentT, "heteroscedastic": Heteroscedastic},
)
_Base = Annotated[Any, pydantic.BeforeValidator(_BASES.parse)]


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

    def __init__(self, base: Any, warp: Warp) -> None:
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


@settings
class Warped(Wrapper):
    """`base` models ``(log(y - low + width) - centre) / spread`` (Snelson et al. 2003).

    That curve goes on as a straight line below `low` and above `high`, so any number is a possible
    target, every moment of `base` survives, and predictions extrapolate linearly. Means, intervals
    and densities are in the target's own units. The options of `base` are on the warped scale, but
    its `nonnegative` applies to the target itself.

    Args:
        base: A Gaussian, Student-t or heteroscedastic likelihood.
        width: The smaller it is, the stronger the warp. By default, the median less `low`.
        low, high: By default, the range of the training targets.
        centre, spread: By default, these standardise the warped training targets.
    """

    base: _Base = field(default=Heteroscedastic(df=8), kw_only=False)
    width: Positive | None = None
    low: float | None = None
    high: float | None = None
    centre: float | None = field(default=None, repr=False)
    spread: Positive | None = field(default=None, repr=False)

    link_name, short_name = "warped", "symmetric noise on a log scale"

    @property
    def warp(self) -> Warp:
        return Warp(*(getattr(self, name) for name in Warp._fields))

    @property
    def floored(self) -> bool | tuple[bool, ...]:
        return self.base.floored

    @property
    def is_resolved(self) -> bool:
        return None not in self.warp

    def resolve(self, targets: pd.DataFrame) -> Likelihood:
        resolved: Any = Wrapper.resolve(self, targets)
        found = Warp.learn(as_numbers(targets, "y")[:, 0], self.low, self.high, self.width)
        options = {k: v for k, v in found._asdict().items() if getattr(self, k) is None}
        return replace(resolved, **options)

    def check_rows(self, rows: Rows, targets: Targets) -> None:
        if rows.offset is not None:
            raise ValueError(
                'An offset has no meaning on a warped scale. Use likelihood="gaussian" to add it '
                'to the mean, or "gamma" or "log_normal" to add it to the logarithm.'
            )
        Wrapper.check_rows(self, rows, targets)

    def encoding(self, targets: pd.DataFrame, standardize: bool, rows: Rows = Rows()) -> Encoded:
        encoding = Numbers.learn(targets, standardize=standardize, rows=rows)
        warp = self.warp.standardized(float(encoding.loc[0]), float(encoding.scale[0]))
        return replace(self, base=self.base.standardized(np.ones(1)), **warp._asdict()), encoding

    def limited_to(self, y: Floats) -> Likelihood:
        images = self.response(torch.tensor(y)).numpy()
        return replace(self, base=self.base.limited_to(images))

    def allowing(self, targets: pd.DataFrame) -> Likelihood:
        base = self.base.allowing(targets)
        return self if base is self.base else replace(self, base=base)

    def heads(self, outputs: int) -> dict[str, int]:
        return self.base.heads(outputs)

    def link_units(self, encoding: Targets) -> Floats:
        return np.ravel(self.spread or 1.0)

    def reported(self, site: str, draws: Floats, encoding: Targets) -> Reported:
        warped = Numbers(encoding.columns, encoding.loc, self.link_units(encoding))
        return self.base.reported(site, draws, warped)

    def distribution(self, heads: Tensor, parameters: Parameters) -> dist.TorchDistribution:
        return Unwarped(self.base.distribution(heads, parameters), self.warp)

    def response(self, y: Tensor) -> Tensor:
        return self.warp.forward(y)[0]

    def symmetric(self, distribution: Unwarped, y: Tensor) -> Symmetric:
        return self.base, distribution.base, self.response(y)

    def divergence(self, p: Unwarped, q: Unwarped) -> Tensor:
        return self.base.divergence(p.base, q.base)

    def cdf(self, distribution: Unwarped, value: Tensor) -> Tensor:
        return self.base.cdf(distribution.base, self.response(value))

    def _log_tail(self, distribution: Unwarped, value: Tensor, side: Tensor) -> Tensor:
        return self.base.log_tail(distribution.base, self.response(value), side)

    def quantile(self, distribution: Unwarped, level: float) -> Tensor:
        if is_users(self.cdf):
            return super().quantile(distribution, level)
        return self.warp.inverse(self.base.quantile(distribution.base, level))
