"""Priors over a network's weights."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import field

import pyro.distributions as dist
from torch import Tensor

from ppl_mlp.models.layers import INPUT, Link
from ppl_mlp.models.sites import latent
from ppl_mlp.settings import Catalogue, Positive, settings

INPUT_SCALE = "input_scale"


class Prior(ABC):
    """A prior with one sampled coordinate for each weight, and perhaps some learned scales.

    A weight is its coordinate times a multiplier that depends on the scales alone. The
    evidence, the starting points and the fused kernel all rest on that.
    """

    @abstractmethod
    def sample(self, links: Sequence[Link], like: Tensor) -> dict[str, Tensor]:
        """Run the Pyro statements and return each link's weights, in the dtype of `like`."""

    def site(self, link: Link) -> str:
        """The name of the site that holds the coordinates of `link`."""
        return link.name


@settings
class Normal(Prior):
    """Independent zero-mean Gaussians of a fixed scale.

    Weights have sd ``scale / sqrt(fan_in)`` and biases have sd `scale`. With ``fan_in=False``,
    every weight and bias has sd `scale`.
    """

    scale: Positive = field(default=1.0, kw_only=False)
    fan_in: bool = True

    def sd(self, link: Link) -> float:
        return self.scale * link.fan_in**-0.5 if self.fan_in else self.scale

    def sample(self, links: Sequence[Link], like: Tensor) -> dict[str, Tensor]:
        return {link.name: _normal(link.name, link, self.sd(link), like) for link in links}


@settings
class Hierarchical(Prior):
    """Gaussian weights whose scales are learned from the data.

    ``weight = z * layer_scale * input_scale / sqrt(fan_in)``, with standard normal ``z`` and
    LogNormal(0, 1) scales: one for each weight matrix and bias vector and, with `ard`
    (automatic relevance determination; Neal 1996), one for each input.
    """

    ard: bool = True

    def site(self, link: Link) -> str:
        return f"{link.name}_z"

    def scale_site(self, link: Link) -> str:
        return f"{link.name}_scale"

    def sample(self, links: Sequence[Link], like: Tensor) -> dict[str, Tensor]:
        log_normal = dist.LogNormal(like.new_zeros(()), like.new_ones(()))
        if self.ard:
            relevance = latent(INPUT_SCALE, log_normal.expand([links[0].fan_in]))
        weights = {}
        for link in links:
            scale = latent(self.scale_site(link), log_normal) * link.fan_in**-0.5
            scale = scale.reshape(scale.shape + (1,) * len(link.shape))
            if self.ard and link.source == INPUT:
                scale = scale * relevance.unsqueeze(-2)
            weights[link.name] = scale * _normal(self.site(link), link, 1.0, like)
        return weights


def _normal(site: str, link: Link, sd: float, like: Tensor) -> Tensor:
    return latent(site, dist.Normal(like.new_zeros(link.shape), sd))


PRIORS: Catalogue[Prior] = Catalogue(
    "prior", Prior, {"normal": Normal, "hierarchical": Hierarchical}
)
