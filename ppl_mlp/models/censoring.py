"""Scoring a target that is known only to lie beyond a value."""

from collections.abc import Callable

import torch
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch.distributions import Distribution, constraints

from ppl_mlp.models.cdfs import is_discrete
from ppl_mlp.models.distributions import Unchecked

LogTail = Callable[[Distribution, Tensor, Tensor], Tensor]


class Censored(Unchecked):
    """Scores a value by its density under `base`, or by the tail on its `side` if that is not 0."""

    def __init__(self, base: Distribution, side: Tensor, log_tail: LogTail) -> None:
        super().__init__(base.batch_shape)
        # A plate wraps a distribution that cannot expand itself, and hides its parameters.
        self.base = base.base_dist if isinstance(base, ExpandedDistribution) else base
        self.side, self.log_tail = side, log_tail

    def log_prob(self, value: Tensor) -> Tensor:
        side, limit = self.side.where(self.side != 0, 1.0), value
        # A target that is censored below is strictly less than `value`, whose own mass is left out.
        if is_discrete(self.base):
            limit = value.where(side > 0, value.ceil() - 1)
        elif self.base.support is constraints.nonnegative:
            limit = value.where((side > 0) | (value != 0), -1.0)
        tail = self.log_tail(self.base, limit, side)
        return torch.where(self.side == 0, self.base.log_prob(value), tail)
