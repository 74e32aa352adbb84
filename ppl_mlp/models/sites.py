"""Sampling a network's latent sites."""

import pyro
from pyro.distributions import TorchDistribution
from torch import Tensor


def latent(name: str, distribution: TorchDistribution) -> Tensor:
    """Sample a site whose whole shape is one event.

    Pyro's vectorised particles and draws may leave a last batch dimension of size 1 for the
    plate of rows. It is dropped, so that the value is always ``(*particles, *shape)``.
    """
    event_dims = len(distribution.batch_shape)
    value = pyro.sample(name, distribution.to_event(event_dims))
    return value.squeeze(-event_dims - 1) if value.dim() > event_dims + 1 else value
