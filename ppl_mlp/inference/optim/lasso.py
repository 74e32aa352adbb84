"""The kink that a Laplace prior puts at each weight's 0, which optimisers must treat apart."""

import torch
from torch import Tensor

from ppl_mlp.density import Program


def lasso_rates(program: Program) -> Tensor:
    """Return each coordinate's L1 penalty: its log prior's slope at a kink at 0, or else 0."""
    rates = torch.zeros(program.dim, dtype=program.dtype)
    if network := program.network:
        for block in network.blocks:
            rates[network.span(block)] = network.resolved.prior_of(block).lasso_rate(block)
    return rates
