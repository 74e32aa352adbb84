"""The distribution of a user's observed site, as unconstrained numbers for each row."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from pyro.distributions import Delta, MaskedDistribution
from torch import Tensor
from torch.distributions import Distribution, Independent

from ppl_mlp._internal.handlers import isolated, unvalidated
from ppl_mlp.density.functions.blueprint import (
    Call,
    Placeholder,
    assemble,
    blueprint_of,
    tensors,
    unexpanded,
)
from ppl_mlp.likelihoods.moments import sample


@dataclass(frozen=True)
class Family:
    """Holds how to build a distribution, and the shape and transform of each of its tensors."""

    blueprint: Call
    slots: tuple[Placeholder, ...]
    row_shape: tuple[int, ...]
    """The shape of one row's target."""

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
        name = type(unexpanded(base)).__name__
        if isinstance(base, Delta):
            raise ValueError("The observed site has a Delta, which has no density; give y noise.")
        if len(base.event_shape) > 1 or not math.prod(shape):
            raise ValueError(
                f"The observed site has a {name}, whose values have shape "
                f"{tuple(base.event_shape)}; expected a number or a vector for each row. "
                "fit(model, data={...}) takes any shape."
            )
        try:
            with isolated(0), unvalidated():
                blueprint = blueprint_of(base)
                slots = tuple(slot for slot, _ in tensors(blueprint, base))
                family = cls(blueprint, slots, tuple(shape[1:]))
                family._try_out(family.pack(base, rows).detach(), base.batch_shape)
        except (TypeError, ValueError, RuntimeError, AssertionError, IndexError) as error:
            raise ValueError(
                f"The observed site has a {name}, which cannot be rebuilt from its parameters for "
                f"each draw and row: {str(error).rstrip('.')}. Predictions need that; "
                "fit(model, data={...}) does not."
            ) from error
        return family

    def _try_out(self, packed: Tensor, batch_shape: torch.Size) -> None:
        """Sample and score as predictions do: for several draws at once, in double precision."""
        rebuilt = self.build(packed.double().expand(2, -1, -1))
        try:
            values = sample(rebuilt, 3)
        except NotImplementedError:  # It can still be fitted, and give densities and moments.
            return
        if rebuilt.log_prob(values).shape != (3, 2, *batch_shape):
            raise TypeError("its parameters do not broadcast")

    @property
    def columns(self) -> int:
        return sum(self._sizes)

    @property
    def _sizes(self) -> list[int]:
        return [math.prod(slot.shape) for slot in self.slots]

    def spread(self, weights: Tensor) -> Tensor:
        """Repeat the `weights` of a row's targets for each of their parameters' columns."""
        rows, weights = len(weights), weights.reshape(len(weights), -1, 1)
        each = (weights.expand(rows, -1, size // weights.shape[1]) for size in self._sizes)
        return torch.cat([part.flatten(1) for part in each], dim=1)

    def pack(self, distribution: Distribution, rows: int) -> Tensor:
        """Return the distribution's unconstrained parameters, as ``(rows, columns)``."""
        free = (
            slot.transform.inv(value.expand(rows, *slot.shape))
            for slot, value in tensors(self.blueprint, unwrapped(distribution))
        )
        return torch.cat([value.reshape(rows, -1) for value in free], dim=-1)

    def build(self, packed: Tensor) -> Distribution:
        """Rebuild the distribution from what `pack` returns, with any leading dimensions."""
        values = (
            slot.transform(piece.reshape(packed.shape[:-1] + slot.shape)).contiguous()
            for slot, piece in zip(self.slots, packed.split(self._sizes, dim=-1), strict=True)
        )
        return assemble(self.blueprint, values)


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
