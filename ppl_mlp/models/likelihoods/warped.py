"""A likelihood for a skewed target, whose noise is symmetric on a logarithmic scale."""

# mypy: disable-error-code="override"
from dataclasses import field, replace
from typing import Annotated

import numpy as np
import pandas as pd
import pydantic
import pyro.distributions as dist
from torch import Tensor

from ppl_mlp._internal.settings import Positive, Registry, settings
from ppl_mlp.data.checks import Floats, as_numbers
from ppl_mlp.data.rows import RowValues
from ppl_mlp.data.targets import Numbers, Targets
from ppl_mlp.models.cdfs import is_users
from ppl_mlp.models.likelihoods.base import Likelihood, Parameter, Parameters, Reported
from ppl_mlp.models.likelihoods.continuous import Gaussian, Heteroscedastic, LocationScale, StudentT
from ppl_mlp.models.observation import Symmetric
from ppl_mlp.models.warping import Unwarped, Warp

_BASES: Registry[LocationScale] = Registry(
    "base of a warped likelihood",
    Gaussian | StudentT | Heteroscedastic,
    {"gaussian": Gaussian, "student_t": StudentT, "heteroscedastic": Heteroscedastic},
)
_Base = Annotated[Likelihood | str, pydantic.BeforeValidator(_BASES.parse)]


@settings
class Warped(Likelihood):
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

    link_name = "warped"

    @property
    def _base(self) -> LocationScale:
        return _BASES.parse(self.base)

    inner = _base

    @property
    def warp(self) -> Warp:
        return Warp(*(getattr(self, name) for name in Warp._fields))

    @property
    def floored(self) -> bool | tuple[bool, ...]:
        return self._base.floored

    @property
    def is_resolved(self) -> bool:
        return None not in self.warp

    def resolve(self, targets: pd.DataFrame) -> Likelihood:
        self._require_one_target(targets)
        found = Warp.learn(as_numbers(targets, "y")[:, 0], self.low, self.high, self.width)
        options = {k: v for k, v in found._asdict().items() if getattr(self, k) is None}
        return replace(self, base=self._base.resolve(targets), **options)

    def encoding(
        self, targets: pd.DataFrame, standardize: bool, rows: RowValues = RowValues()
    ) -> tuple[Likelihood, Targets]:
        if rows.offset is not None:
            raise ValueError(
                'An offset has no meaning on a warped scale. Use likelihood="gaussian" to add it '
                'to the mean, or "gamma" or "log_normal" to add it to the logarithm.'
            )
        encoding = Numbers.learn(targets, standardize=standardize, rows=rows)
        warp = self.warp.standardized(float(encoding.loc[0]), float(encoding.scale[0]))
        return replace(self, base=self._base.standardized(np.ones(1)), **warp._asdict()), encoding

    def allowing(self, targets: pd.DataFrame) -> Likelihood:
        base = self._base.allowing(targets)
        return self if base is self.base else replace(self, base=base)

    def heads(self, outputs: int) -> dict[str, int]:
        return self._base.heads(outputs)

    def parameters(self) -> dict[str, Parameter]:
        return self._base.parameters()

    def link_units(self, encoding: Targets) -> Floats:
        return np.ravel(self.spread or 1.0)

    def reported(self, site: str, draws: Floats, encoding: Targets) -> Reported:
        return self._base.reported(site, draws, replace(encoding, scale=self.link_units(encoding)))  # type: ignore[type-var]

    def distribution(self, heads: Tensor, parameters: Parameters) -> dist.TorchDistribution:
        return Unwarped(self._base.distribution(heads, parameters), self.warp)

    def response(self, y: Tensor) -> Tensor:
        return self.warp.forward(y)[0]

    def symmetric(self, distribution: Unwarped, y: Tensor) -> Symmetric:
        return self._base, distribution.base, self.response(y)

    def divergence(self, p: Unwarped, q: Unwarped) -> Tensor:
        return self._base.divergence(p.base, q.base)

    def cdf(self, distribution: Unwarped, value: Tensor) -> Tensor:
        return self._base.cdf(distribution.base, self.response(value))

    def _log_tail(self, distribution: Unwarped, value: Tensor, side: Tensor) -> Tensor:
        return self._base.log_tail(distribution.base, self.response(value), side)

    def quantile(self, distribution: Unwarped, level: float) -> Tensor:
        if is_users(self.cdf):
            return super().quantile(distribution, level)
        return self.warp.inverse(self._base.quantile(distribution.base, level))
