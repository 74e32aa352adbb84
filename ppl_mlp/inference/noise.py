"""The random numbers that inner loops are handed.

A loop that needs many gets a seed for each step. Its `i`-th number is a hash of that seed and `i`
(a counter-based generator, as in Salmon et al. 2011), so a compiled twin can make the same numbers.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ppl_mlp.density import Target

STRIDE, MULTIPLIERS = 0x1E3779B9, (0x21F0AAAD, 0x735A2D97)
"""Odd numbers below 2^31. The multipliers are those of Wellons's hash prospector."""
BITS = 23
"""A uniform number is an odd multiple of ``2 ** -(BITS + 1)``, which single precision holds."""
_LOW = 2**32 - 1


def draw_seeds(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randint(2**32, shape, generator=generator)


def uniforms(seeds: Tensor, count: int) -> Tensor:
    """Return `count` numbers strictly between 0 and 1 for each seed, as ``(*seeds, count)``."""
    bits = seeds[..., None] ^ (torch.arange(count, device=seeds.device) * STRIDE & _LOW)
    for shift, multiplier in zip((16, 15), MULTIPLIERS, strict=True):
        bits = (bits ^ bits >> shift) * multiplier & _LOW
    return (2 * ((bits ^ bits >> 15) >> (32 - BITS)) + 1).float() * 2.0 ** -(BITS + 1)


@dataclass(frozen=True)
class Normals:
    """Yields standard normals ``(count, dim)`` for each row of `seeds`, in the dtype of `like`."""

    seeds: Tensor
    dim: int
    like: Tensor

    def __iter__(self) -> Iterator[Tensor]:
        for seeds in self.seeds.split(max(1, 2**18 // (self.dim * self.seeds.shape[1]))):
            yield from (math.sqrt(2) * (2 * uniforms(seeds, self.dim) - 1).erfinv()).to(self.like)


@dataclass(frozen=True)
class Masks:
    """Yields the ``(dim,)`` factors of inverted dropout for each seed. See `DropoutMasks`."""

    seeds: Tensor
    sources: Tensor
    rates: Tensor
    gaussian: bool

    def __iter__(self) -> Iterator[Tensor]:
        rates, chances = self.rates, uniforms(self.seeds, len(self.rates))
        if self.gaussian:
            factors = 1 + (2 * chances - 1).erfinv() * (2 * rates / (1 - rates)).sqrt()
        else:
            factors = (chances >= rates) / (1 - rates)
        return (each.index_select(0, self.sources) for each in factors)


def normals(
    target: Target, steps: int, count: int, generator: torch.Generator, *, reuse: bool
) -> Iterable[Tensor]:
    """Return an iterable of `steps` standard normal tensors, each ``(count, dim)``.

    With `reuse` they are windows on one long draw, at distinct offsets, so that no coordinate gets
    the same number twice. Each coordinate also has a random sign of its own. Without that,
    overlapping windows would have nearly the same sum over a run of weights, and the noise in a
    unit's pre-activation would persist.
    """
    if not reuse:
        return Normals(draw_seeds(generator, steps, count), target.dim, target.x)
    # The 64 is a heuristic: more slack spreads the offsets further, for a longer draw.
    slack = 64 * steps * count
    pool = torch.randn(target.dim + slack, generator=generator).to(target.x)
    offsets = torch.randperm(slack, generator=generator)[: steps * count].reshape(steps, count)
    signs = torch.randn(target.dim, generator=generator).to(target.x).sign_()
    windows = ([pool[at : at + target.dim] for at in row] for row in offsets.tolist())
    return (torch.stack(row).mul_(signs) for row in windows)
