"""The distributions that Pyro lacks, and that serve more than one module."""

from collections.abc import Callable, Sequence

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch.distributions import Distribution, constraints

from ppl_mlp.likelihoods.cdfs import inner_value, is_discrete

Shape = torch.Size | list[int] | tuple[int, ...]


class Unchecked(dist.TorchDistribution):
    """Skips torch's validation, since settings and encodings have checked the inputs.

    Besides torch's methods, a family's distribution may define these, which are then preferred to
    the general, numerical ones:

    - ``log_tail(value, side)``, as in `tails`, for values inside the support;
    - ``capped_mean(cap)``, which is ``E min(Y, cap)`` for a positive `cap`;
    - ``with_precision(precision)``, which divides each row's noise variance.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support: constraints.Constraint = constraints.real

    def __init__(self, batch_shape: Sequence[int], event_shape: Sequence[int] = ()) -> None:
        super().__init__(torch.Size(batch_shape), torch.Size(event_shape), validate_args=False)


class Joint(Unchecked):
    """Joins independent scalar `parts` in a vector. A NaN is missing, and adds 0 to `log_prob`."""

    def __init__(self, parts: Sequence[Distribution]) -> None:
        super().__init__(parts[0].batch_shape, (len(parts),))
        self.parts = parts

    def log_prob(self, value: Tensor) -> Tensor:
        terms = [
            torch.where(y.isnan(), 0.0, part.log_prob(y.where(~y.isnan(), inner_value(part))))
            for part, y in zip(self.parts, value.unbind(-1), strict=True)
        ]
        return sum(terms[1:], terms[0])

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return torch.stack([part.sample(sample_shape).double() for part in self.parts], dim=-1)


class SoftCategorical(dist.OneHotCategorical):
    """Scores a vector of class probabilities by its cross-entropy."""

    def log_prob(self, value: Tensor) -> Tensor:
        return (value * self.logits).sum(-1)


class Censored(Unchecked):
    """Scores a value by its density under `base`, or by the tail on its `side` if that is not 0."""

    def __init__(self, base: Distribution, side: Tensor, log_tail: Callable[..., Tensor]) -> None:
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
