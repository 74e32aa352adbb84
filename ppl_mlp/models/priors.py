"""Priors over a network's weights."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import field
from typing import ClassVar

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ppl_mlp._internal.requirements import Unmet
from ppl_mlp._internal.settings import Fraction, Positive, Registry, settings
from ppl_mlp.likelihoods.distributions import Shape, Unchecked
from ppl_mlp.likelihoods.scale_priors import HalfCauchy, LogNormal, ScalePrior
from ppl_mlp.models.layers import INPUT, PERIODIC, WeightBlock


def latent(name: str, distribution: dist.TorchDistribution) -> Tensor:
    """Sample a site whose whole shape is one event.

    Pyro's vectorised particles and draws may leave a last batch dimension of size 1 for the
    plate of rows. It is dropped, so that the value is always ``(*particles, *shape)``.
    """
    event_dims = len(distribution.batch_shape)
    value = pyro.sample(name, distribution.to_event(event_dims))
    return value.squeeze(-event_dims - 1) if value.dim() > event_dims + 1 else value


class Prior(ABC):
    """A prior samples one coordinate for each weight, and perhaps some learned scales.

    A weight is its coordinate times a multiplier that depends on the scales alone. The
    evidence, the starting points and the fused kernel all rest on that.
    """

    unmet: ClassVar[Unmet] = {}
    """The requirements of inference methods that this prior does not meet."""

    @abstractmethod
    def sample(self, blocks: Sequence[WeightBlock], like: Tensor) -> dict[str, Tensor]:
        """Run the Pyro statements and return each block's weights, in the dtype of `like`."""

    @abstractmethod
    def precision(self, block: WeightBlock, coordinates: Tensor) -> Tensor:
        """Return the positive precisions of Gaussians that mimic the prior near `coordinates`."""

    def site(self, block: WeightBlock) -> str:
        """Return the name of the site that holds the coordinates of `block`."""
        return block.name

    def lasso_rate(self, block: WeightBlock) -> float:
        """Return how steeply the log density falls away from a kink at 0, or 0 without one."""
        return 0.0


class Elementwise(Prior):
    """The weights are independent, and nothing is learned about their scale."""

    @abstractmethod
    def distribution(self, block: WeightBlock, zeros: Tensor) -> dist.TorchDistribution:
        """Return the prior of the weights of `block`, in the shape and dtype of `zeros`."""

    def sample(self, blocks: Sequence[WeightBlock], like: Tensor) -> dict[str, Tensor]:
        return {
            block.name: latent(block.name, self.distribution(block, like.new_zeros(block.shape)))
            for block in blocks
        }


@settings
class OneScale(Elementwise):
    scale: Positive = field(default=1.0, kw_only=False)
    fan_in: bool = True

    def scale_of(self, block: WeightBlock) -> float:
        return self.scale * block.fan_in**-0.5 if self.fan_in else self.scale


@settings
class Normal(OneScale):
    """Weights are independent zero-mean Gaussians of fixed sd. Under `MAP` this is weight decay.

    Weights have sd ``scale / sqrt(fan_in)`` and biases have sd `scale`. With ``fan_in=False``,
    every weight and bias has sd `scale`.
    """

    def distribution(self, block: WeightBlock, zeros: Tensor) -> dist.TorchDistribution:
        return dist.Normal(zeros, self.scale_of(block))

    def precision(self, block: WeightBlock, coordinates: Tensor) -> Tensor:
        return torch.full_like(coordinates, self.scale_of(block) ** -2)


@settings
class Laplace(OneScale):
    """Weights have density proportional to ``exp(-abs(w) / scale)``; `fan_in` is as in `Normal`.

    Under `MAP` this is the lasso's penalty, and weights that the data do not need are exactly 0.
    """

    unmet: ClassVar[Unmet] = {
        "a smooth mode": "a Laplace prior puts the mode on its kinks. Use a sampler or SVI, or "
        'prior="student_t".'
    }

    def lasso_rate(self, block: WeightBlock) -> float:
        return 1 / self.scale_of(block)

    def distribution(self, block: WeightBlock, zeros: Tensor) -> dist.TorchDistribution:
        return dist.Laplace(zeros, self.scale_of(block))

    def precision(self, block: WeightBlock, coordinates: Tensor) -> Tensor:
        # It has a kink and no curvature, so the Gaussian of the same variance stands in.
        return torch.full_like(coordinates, 0.5 * self.scale_of(block) ** -2)


@settings
class StudentT(OneScale):
    """Weights are Student-t with `df` degrees of freedom, whose heavy tails let a few be large.

    `scale` and `fan_in` are as in `Normal`.
    """

    df: Positive = 4.0

    def distribution(self, block: WeightBlock, zeros: Tensor) -> dist.TorchDistribution:
        return dist.StudentT(self.df, zeros, self.scale_of(block))

    def precision(self, block: WeightBlock, coordinates: Tensor) -> Tensor:
        # As a scale mixture of Gaussians: the expected precision, given the weight.
        return (self.df + 1) / (self.df * self.scale_of(block) ** 2 + coordinates**2)


class TwoGaussians(Unchecked):
    """A mixture of two zero-mean Gaussians, for each element of `like`."""

    def __init__(self, pi: float, scales: tuple[float, float], like: Tensor) -> None:
        super().__init__(like.shape)
        self.pi, self.scales, self._like = pi, scales, like

    def log_joint(self, value: Tensor) -> list[Tensor]:
        """Return ``log p(value, component)`` for each of the two components."""
        return [
            math.log(share / (scale * math.sqrt(2 * math.pi))) - 0.5 * (value / scale) ** 2
            for share, scale in zip((self.pi, 1 - self.pi), self.scales, strict=True)
        ]

    def log_prob(self, value: Tensor) -> Tensor:
        return torch.logaddexp(*self.log_joint(value))

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        like = self._like.expand(self._extended_shape(sample_shape))
        return torch.randn_like(like) * torch.where(torch.rand_like(like) < self.pi, *self.scales)


@settings
class ScaleMixture(Elementwise):
    """Weights follow ``pi * N(0, scale1) + (1 - pi) * N(0, scale2)`` (Blundell et al. 2015).

    This slab and spike is meant for `SVI`. The narrow spike forces a sampler to take tiny steps.
    """

    pi: Fraction = field(default=0.5, kw_only=False)
    scale1: Positive = field(default=1.0, kw_only=False)
    scale2: Positive = field(default=math.exp(-6), kw_only=False)

    def distribution(self, block: WeightBlock, zeros: Tensor) -> TwoGaussians:
        return TwoGaussians(self.pi, (self.scale1, self.scale2), zeros)

    def precision(self, block: WeightBlock, coordinates: Tensor) -> Tensor:
        first, second = self.distribution(block, coordinates).log_joint(coordinates)
        share = (first - second).sigmoid()
        return share / self.scale1**2 + (1 - share) / self.scale2**2


@settings
class Flat(Elementwise):
    """Sets no prior: maximum likelihood or, as `bias_prior`, weight decay on the weights alone.

    The posterior may then be improper, so the methods that need a proper one refuse it.
    """

    unmet: ClassVar[Unmet] = {
        "a proper prior": "under a flat one the posterior may not exist. Use MAP or Ensemble, or "
        "a wide prior such as Normal(10)."
    }

    def distribution(self, block: WeightBlock, zeros: Tensor) -> dist.TorchDistribution:
        return dist.Normal(zeros, 1.0).mask(False)

    def precision(self, block: WeightBlock, coordinates: Tensor) -> Tensor:
        return torch.full_like(coordinates, 1e-6)


class LearnedScales(Prior):
    """Weights are Gaussian with sd ``layer scale * unit scale / sqrt(fan_in)``, under a slab.

    Each weight block has a layer scale. A unit scale belongs to one input or hidden unit, and is
    shared by every weight that leaves it. The coordinates are standard normal (non-centred).
    """

    unit_prior: ClassVar[ScalePrior]
    slab: float = math.inf
    """The slab's width, which no weight's sd exceeds."""

    @abstractmethod
    def layer_prior(self, block: WeightBlock) -> ScalePrior | None:
        """Return the prior of the block's layer scale, or None if its sd is fixed."""

    def has_unit_scales(self, source: str) -> bool:
        return True

    def site(self, block: WeightBlock) -> str:
        return f"{block.name}_z"

    def precision(self, block: WeightBlock, coordinates: Tensor) -> Tensor:
        return torch.ones_like(coordinates)

    def sample(self, blocks: Sequence[WeightBlock], like: Tensor) -> dict[str, Tensor]:
        matrices = {b.source: b for b in blocks if b.source is not None}
        sources = {k: b.scale_of[-1] + 1 if b.scale_of else b.fan_in for k, b in matrices.items()}
        units = {
            source: latent(scale_site(source), self.unit_prior.distribution(like).expand([count]))
            for source, count in sources.items()
            if self.has_unit_scales(source)
        }
        weights = {}
        for block in blocks:
            sd = like.new_tensor(block.gain)
            if prior := self.layer_prior(block):
                sd = sd * latent(scale_site(block.name), prior.distribution(like))
            sd = sd.reshape(sd.shape + (1,) * len(block.shape))
            if block.source in units:
                own = units[block.source]
                sd = sd * (own[..., list(block.scale_of)] if block.scale_of else own).unsqueeze(-2)
                if self.slab < math.inf:
                    sd = sd * (1 + (sd / self.slab) ** 2).rsqrt()
            z = latent(self.site(block), dist.Normal(like.new_zeros(block.shape), 1.0))
            weights[block.name] = sd * z
        return weights


def scale_site(name: str) -> str:
    """Name the site of a weight block's layer scale, or of a layer's unit scales."""
    return f"{name}_scale"


@settings
class Hierarchical(LearnedScales):
    """Weights are Gaussian, with scales that are learned from the data.

    ``weight = z * layer_scale * input_scale / sqrt(fan_in)``, with standard normal ``z`` and
    LogNormal(0, 1) scales: one for each weight matrix and bias vector and, with `ard`
    (automatic relevance determination; Neal 1996), one for each input.
    """

    ard: bool = True

    unit_prior: ClassVar[ScalePrior] = LogNormal()

    def layer_prior(self, block: WeightBlock) -> ScalePrior:
        return self.unit_prior

    def has_unit_scales(self, source: str) -> bool:
        return self.ard and source in (INPUT, PERIODIC)


@settings
class Horseshoe(LearnedScales):
    """The regularised horseshoe (Piironen and Vehtari 2017) switches inputs and units off.

    A weight's variance is ``1 / (fan_in / (tau * lam)**2 + 1 / slab**2)``. Each matrix has a
    ``tau ~ HalfCauchy(scale)``, and each input and hidden unit a ``lam ~ HalfCauchy(1)`` for all
    the weights that leave it. Biases are standard normal.
    """

    scale: Positive = field(default=0.1, kw_only=False)
    slab: Positive = 2.0

    unit_prior: ClassVar[ScalePrior] = HalfCauchy()

    def layer_prior(self, block: WeightBlock) -> ScalePrior | None:
        return None if block.source is None else HalfCauchy(self.scale)


PRIORS: Registry[Prior] = Registry(
    "prior",
    Prior,
    {
        "normal": Normal,
        "hierarchical": Hierarchical,
        "laplace": Laplace,
        "student_t": StudentT,
        "scale_mixture": ScaleMixture,
        "horseshoe": Horseshoe,
        "flat": Flat,
    },
)
