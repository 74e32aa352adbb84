"""A fully specified network, and its Pyro statements."""

from dataclasses import dataclass

import pyro
from torch import Tensor

from ppl_mlp.models.layers import Layers
from ppl_mlp.models.likelihoods import Likelihood
from ppl_mlp.models.priors import Prior
from ppl_mlp.models.sites import latent


@dataclass(frozen=True)
class Network:
    """What an `MLP` is once its number of inputs is known and nothing is left ``"auto"``."""

    layers: Layers
    prior: Prior
    likelihood: Likelihood
    outputs: int

    def __call__(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        weights, parameters = self.sample_parameters(x)
        heads = self.layers.forward(weights, x).outputs
        likelihood = self.likelihood.distribution(heads, parameters).to_event(int(self.outputs > 1))
        if y is not None:
            y = y.to(x.dtype).reshape(len(x), *likelihood.event_shape)
        with pyro.plate("rows", len(x)):
            return pyro.sample("y", likelihood, obs=y)

    def sample_parameters(self, like: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Run the priors' statements.

        Returns the weights, and the likelihood's parameters as ``(..., 1, outputs)``.
        """
        weights = self.prior.sample(self.layers.links, like)
        parameters = {
            site: latent(site, prior.distribution(like).expand([self.outputs])).unsqueeze(-2)
            for site, prior in self.likelihood.priors().items()
        }
        return weights, parameters
