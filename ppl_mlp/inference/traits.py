"""The few facts about a problem that a method's defaults may depend on."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ppl_mlp._internal import limits
from ppl_mlp.density import Program, Target
from ppl_mlp.density.networks.weights import MLPWeights

_COSTLY = 2e8
"""At so many rows times parameters, a thousand full-batch gradients take about a minute."""


def lasso_rates(program: Program) -> Tensor:
    """Return each coordinate's L1 penalty: the slope of a Laplace prior's kink at 0, or else 0."""
    rates = torch.zeros(program.dim, dtype=program.dtype)
    if network := program.network:
        for block in network.blocks:
            rates[network.span(block)] = network.resolved.prior_of(block).lasso_rate(block)
    return rates


class Traits(NamedTuple):
    """Describes a model and its rows. The defaults are those of a user's own function."""

    rows: int
    dim: int
    """The number of parameters."""
    weights: int
    """The number of parameters that curvature covers: all but a network's scales and noise."""
    resumed_kl_weight: float | None = None
    """The KL weight of the fit that this one goes on from, or None for a fresh start."""
    is_network: bool = False
    """Whether it is an `MLP` or a `Network`, even one without hidden layers."""
    depth: int = 0
    learns_prior: bool = False
    learns_noise: bool = False
    """Whether a network's likelihood has parameters to learn."""
    has_lasso: bool = False
    hidden_units: int = 0
    widest_layer: int | None = None
    """The most units on either side of a Kronecker factor of a network's curvature."""
    needs_all_rows: bool = False
    """Whether a minibatch would change the model."""
    reuse: float = 1.0
    """How often a row uses the average weight: more than once under a convolution."""
    is_pretrained: bool = False

    @classmethod
    def of(cls, target: Target) -> Self:
        start, program, network = target.start, target.program, target.program.network
        kl_weight = start.kl_weight if start and start.resumed else None
        shared = target.rows, target.dim, len(program.linear), kl_weight
        if not network:
            return cls(*shared, needs_all_rows=program.needs_all_rows)
        return cls(
            *shared,
            is_network=True,
            depth=network.depth,
            learns_prior=network.learns_prior,
            learns_noise=len(network.likelihood_coordinates) > 0,
            has_lasso=bool(lasso_rates(program).any()),
            hidden_units=sum(network.layers.hidden) if isinstance(network, MLPWeights) else 0,
            widest_layer=max(map(max, network.factor_shapes)),
            reuse=network.reuse,
            is_pretrained=network.is_pretrained,
        )

    @property
    def resumed(self) -> bool:
        return self.resumed_kl_weight is not None

    @property
    def wide(self) -> bool:
        return limits.is_wide(self.dim)

    @property
    def costly(self) -> bool:
        """Return whether thousands of full-batch steps would take too long."""
        return self.wide or self.rows * self.dim * self.reuse > _COSTLY
