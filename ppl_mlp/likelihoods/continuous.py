"""Likelihoods of real numbers."""

from dataclasses import field, replace
from typing import Annotated, ClassVar, Self

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from torch import Tensor

from ppl_mlp._internal.settings import NonNegative, Positive, settings
from ppl_mlp.encoding.targets import Numbers, Targets
from ppl_mlp.likelihoods.base import (
    NOISE,
    NOISE_HEAD,
    OUTPUT,
    Encoded,
    FixedOrLearned,
    Likelihood,
    OrPrior,
    Parameter,
    Parameters,
    PerOutput,
    Plain,
    Reported,
)
from ppl_mlp.likelihoods.scale_priors import LogNormal, ScalePrior
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats, as_numbers

EXCESS_DF = "excess_df"

MIN_DF = 2.0
"""Learned degrees of freedom are this plus the site `EXCESS_DF`, so that a variance exists."""

_Flags = Annotated[bool | tuple[bool, ...], Plain]


@settings
class LocationScale(Likelihood):
    """Models a real-valued target with additive noise. `fit` standardises such targets.

    With `nonnegative`, a prediction's means, quantiles and samples are raised to 0 where they would
    fall below it. The fit and its densities stay the same. A negative training target lifts this.
    """

    noise: FixedOrLearned = field(default=LogNormal(-1.5, 1.5), kw_only=False)
    nonnegative: _Flags = field(default=False, repr=False, compare=False)

    link_name, short_name = "identity", "symmetric noise"
    _per_output: ClassVar[tuple[str, ...]] = ("noise", "rounding", "nonnegative", "ceiling")

    @property
    def floored(self) -> bool | tuple[bool, ...]:
        return self.nonnegative

    def allowing(self, targets: pd.DataFrame) -> Likelihood:
        if not np.any(self.nonnegative):
            return self
        kept = (as_numbers(targets, "y") >= 0).all(0) & np.array(self.nonnegative)
        is_same = (kept == self.nonnegative).all()
        return self if is_same else replace(self, nonnegative=tuple(kept.tolist()))

    @property
    def tails(self) -> float | ScalePrior | None:
        """Return the Student-t degrees of freedom, their prior, or None for Gaussian noise."""
        return None

    @property
    def min_df(self) -> float:
        """Return the offset that is added to `EXCESS_DF` to give the degrees of freedom."""
        return MIN_DF if isinstance(self.tails, ScalePrior) else 0.0

    def parameters(self) -> dict[str, Parameter]:
        options = {NOISE: self.noise, EXCESS_DF: self.tails}
        return {site: value for site, value in options.items() if value is not None}

    def reported(self, site: str, draws: Floats, encoding: Targets) -> Reported:
        site, draws = ("df", draws + MIN_DF) if site == EXCESS_DF else (site, draws)
        return Likelihood.reported(self, site, draws, encoding)

    def encoding(self, targets: pd.DataFrame, standardize: bool, rows: Rows = Rows()) -> Encoded:
        encoding = Numbers.learn(targets, standardize=standardize, rows=rows)
        return self.standardized(encoding.scale), encoding

    def standardized(self, scale: Floats) -> Self:
        """Return the same likelihood for targets that were divided by `scale`."""
        if isinstance(self.noise, ScalePrior):
            return self
        return replace(self, noise=tuple(np.asarray(self.noise) / scale))

    def distribution(self, heads: Tensor, parameters: Parameters) -> dist.TorchDistribution:
        loc, scale = self._loc_and_scale(heads, parameters[NOISE])
        return self._around(loc.squeeze(-1), scale.squeeze(-1), parameters)

    def _around(self, loc: Tensor, scale: Tensor, parameters: Parameters) -> dist.TorchDistribution:
        if self.tails is None:
            return dist.Normal(loc, scale)
        return dist.StudentT(self.min_df + parameters[EXCESS_DF].squeeze(-1), loc, scale)

    def _loc_and_scale(self, heads: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        return heads, noise


@settings
class Gaussian(LocationScale):
    """The noise is Gaussian, with one sd for each output.

    A number (or one for each output) fixes the sd, in the target's own units. A prior, which
    applies to the standardised target, infers it.

    `rounding` is the step to which targets were rounded, such as 1 for integer grades. It adds
    ``rounding**2 / 12`` to the variance, so the noise cannot collapse onto those few values.
    """

    rounding: Annotated[NonNegative | tuple[NonNegative, ...], Plain] = 0.0

    def standardized(self, scale: Floats) -> Self:
        rounding = tuple(np.asarray(self.rounding) / scale)
        return replace(LocationScale.standardized(self, scale), rounding=rounding)

    def _loc_and_scale(self, heads: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        if np.any(self.rounding):
            noise = torch.hypot(noise, heads.new_tensor(self.rounding) / 12**0.5)
        return heads, noise


@settings
class StudentT(LocationScale):
    """The noise has heavy tails, so outliers matter little. `noise` is its scale: see `Gaussian`.

    A number fixes the degrees of freedom `df`. A prior infers them, and applies to ``df - 2``.
    """

    df: Annotated[Positive | ScalePrior, OrPrior] = LogNormal(2.0, 1.0)

    @property
    def tails(self) -> float | ScalePrior:
        return self.df


@settings
class Heteroscedastic(LocationScale):
    """The noise's scale depends on the inputs: ``noise * exp(bound * tanh(gain * g / bound))``.

    ``g`` is a second head of the network, and `bound` keeps the scale from collapsing onto a
    few rows. Under a tight bound, a low `gain` keeps the prior from saturating the tanh, where a
    sampler would stray. The noise is Gaussian if `df` is None, and otherwise as in `StudentT`.

    The rows fix only the product of the two factors, so `noise` alone can drift far up, and take
    the bound with it. The scale never exceeds `ceiling`, which is in the target's own units.
    """

    bound: Positive = 4.0
    gain: Positive = 1.0
    df: Annotated[Positive | ScalePrior | None, OrPrior] = None
    ceiling: PerOutput = field(default=None, repr=False, compare=False)

    @property
    def tails(self) -> float | ScalePrior | None:
        return self.df

    def heads(self, outputs: int) -> dict[str, int]:
        return {OUTPUT: outputs, NOISE_HEAD: outputs}

    def head_signs(self, outputs: int) -> dict[str, int | None]:
        """The noise leaves the mean alone, unless a floor or a subclass makes it skewed."""
        is_centred = type(self) is Heteroscedastic and not np.any(self.floored)
        return Likelihood.head_signs(self, outputs) | ({NOISE_HEAD: None} if is_centred else {})

    def limited_to(self, y: Floats) -> Self:
        ranges = np.ptp(y, axis=0)
        return replace(self, ceiling=tuple(ranges)) if ranges.all() else self

    def standardized(self, scale: Floats) -> Self:
        ceiling = self.ceiling and tuple(np.asarray(self.ceiling) / scale)
        return replace(LocationScale.standardized(self, scale), ceiling=ceiling)

    def _loc_and_scale(self, heads: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        loc, shift = heads.chunk(2, dim=-1)
        scale = noise * torch.exp(self.bound * torch.tanh(shift * (self.gain / self.bound)))
        return loc, scale if self.ceiling is None else scale.minimum(scale.new_tensor(self.ceiling))


@settings
class Laplace(LocationScale):
    """The noise's density falls as ``exp(-abs(error) / noise)``, so the network fits the median.

    `noise` is fixed or inferred as in `Gaussian`.
    """

    def _around(self, loc: Tensor, scale: Tensor, parameters: Parameters) -> dist.TorchDistribution:
        return dist.Laplace(loc, scale)
