"""The distribution of a user's observed site, as unconstrained numbers for each row."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from pyro.distributions import MaskedDistribution
from torch import Tensor
from torch.distributions import Distribution, Independent, Transform, transform_to
from torch.distributions.transforms import identity_transform

# Other spellings of `logits` and `scale_tril`.
_REDUNDANT = {
    "probs": "logits",
    "covariance_matrix": "scale_tril",
    "precision_matrix": "scale_tril",
}


@dataclass(frozen=True)
class Family:
    """Holds a distribution class, and the shape and transform of each parameter for one row."""

    cls: type[Distribution]
    shapes: dict[str, tuple[int, ...]]
    transforms: dict[str, Transform]
    row_shape: tuple[int, ...]
    """This is the shape of one row's target."""

    @classmethod
    def of(cls, distribution: Distribution, rows: int) -> Self:
        base = unwrapped(distribution)
        shape = base.batch_shape + base.event_shape
        if base.batch_shape[:1] != (rows,) or shape[1:2] == (rows,):
            raise ValueError(
                f"The observed site has shape {tuple(shape)} for {rows} rows; expected "
                f"({rows},) or ({rows}, outputs). A (rows, 1) mean may be broadcasting against "
                "(rows,): squeeze its last dimension."
            )
        constraints = base.arg_constraints
        shapes, transforms = {}, {}
        for name, constraint in constraints.items():
            if _REDUNDANT.get(name) not in constraints:
                value = getattr(base, name)
                event = value.shape[value.dim() - constraint.event_dim :]
                shapes[name] = tuple(base.batch_shape[1:] + event)
                fixed = constraint.is_discrete
                transforms[name] = identity_transform if fixed else transform_to(constraint)
        family = cls(type(base), shapes, transforms, tuple(shape[1:]))
        try:
            family.build(family.pack(base, rows), validate_args=False)
        except (TypeError, RuntimeError) as error:
            raise ValueError(
                f"The observed site has a {type(base).__name__}, which cannot be rebuilt from its "
                "parameters. Use a plain distribution, such as Normal, StudentT or Categorical."
            ) from error
        return family

    @property
    def row_size(self) -> int:
        return math.prod(self.row_shape)

    @property
    def columns(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())

    def spread(self, weights: Tensor) -> Tensor:
        """Repeat the `weights` of a row's targets for each of their parameters' columns."""
        rows, weights = len(weights), weights.reshape(len(weights), -1, 1)
        each = (
            weights.expand(rows, -1, math.prod(s) // weights.shape[1]) for s in self.shapes.values()
        )
        return torch.cat([part.flatten(1) for part in each], dim=1)

    def pack(self, distribution: Distribution, rows: int) -> Tensor:
        """Return the distribution's unconstrained parameters, as ``(rows, columns)``."""
        base = unwrapped(distribution)
        free = (
            self.transforms[name].inv(getattr(base, name).expand(rows, *shape))
            for name, shape in self.shapes.items()
        )
        return torch.cat([value.reshape(rows, -1) for value in free], dim=-1)

    def build(self, packed: Tensor, validate_args: bool | None = None) -> Distribution:
        """Rebuild the distribution from what `pack` returns, with any leading dimensions."""
        pieces = packed.split([math.prod(shape) for shape in self.shapes.values()], dim=-1)
        parameters = {
            name: self.transforms[name](piece.reshape(packed.shape[:-1] + shape))
            for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)
        }
        return self.cls(**parameters, validate_args=validate_args)


def unwrapped(distribution: Distribution) -> Distribution:
    while isinstance(distribution, Independent | MaskedDistribution):
        distribution = distribution.base_dist
    return distribution


def _factors(site: Mapping[str, Any]) -> Iterator[tuple[Any, int]]:
    """Yield each scale and mask of a Pyro site, with the dimensions that it leaves to its right."""
    distribution = site["fn"]
    inner = len(unwrapped(distribution).batch_shape)
    yield from ((site[key], inner - len(distribution.batch_shape)) for key in ("scale", "mask"))
    while isinstance(distribution, Independent | MaskedDistribution):
        yield getattr(distribution, "_mask", None), inner - len(distribution.batch_shape)
        distribution = distribution.base_dist


def has_weights(site: Mapping[str, Any]) -> bool:
    return any(
        isinstance(factor, Tensor) or factor not in (None, 1) for factor, _ in _factors(site)
    )


def site_weights(site: Mapping[str, Any]) -> Tensor:
    """Return the product of a site's scales and masks, for each of its independent targets."""
    weights = torch.ones(unwrapped(site["fn"]).batch_shape, dtype=torch.float64)
    for factor, spare in _factors(site):
        if factor is not None:
            weights = weights * torch.as_tensor(factor)[(..., *[None] * spare)]
    return weights
