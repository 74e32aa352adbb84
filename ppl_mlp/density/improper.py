"""Latent sites under a flat prior, from which nothing can be drawn."""

from typing import Any

import torch
from pyro.distributions import ImproperUniform, MaskedDistribution
from pyro.poutine.messenger import Messenger
from torch.distributions import Independent, biject_to


def is_flat(distribution: Any) -> bool:
    """Say whether a prior is `ImproperUniform`, or is masked out whole."""
    while isinstance(distribution, Independent | MaskedDistribution):
        if getattr(distribution, "_mask", None) is False:
            return True
        distribution = distribution.base_dist
    return isinstance(distribution, ImproperUniform)


class AtOrigin(Messenger):
    """Sets each such site to its unconstrained origin. A handler further out may overrule that."""

    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is None and is_flat(fn := msg["fn"]) and not fn.support.is_discrete:
            transform = biject_to(fn.support)
            msg["value"] = transform(torch.zeros(transform.inverse_shape(fn.shape())))
