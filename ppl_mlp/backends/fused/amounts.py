"""Quantiles of a mixture of amounts, perhaps under a hurdle, from those of their logarithms."""

from typing import Any

import numpy as np
import scipy.special

from ppl_mlp import likelihoods
from ppl_mlp.backends.fused import mixtures
from ppl_mlp.backends.fused.mixtures import GUMBEL, LOG_GAMMA, NORMAL
from ppl_mlp.backends.native.arrays import Doubles, aligned_zeros
from ppl_mlp.backends.native.simd import TILE

FAMILIES: dict[type, Any] = {
    likelihoods.Gamma: lambda own: (LOG_GAMMA, own.mean.log(), own.concentration.rsqrt()),
    likelihoods.LogNormal: lambda own: (NORMAL, own.loc, own.scale),
    likelihoods.Weibull: lambda own: (GUMBEL, own.log_scale, own.noise),
}
"""Each maps a distribution to the family, the location and the scale of its logarithm."""

SMALLEST_TAIL, SMALLEST_NOISE = 4e-3, 0.05
"""Beyond these, a distribution function in single precision has too few digits."""


def quantiles(kind: type, components: Any, levels: Any) -> Doubles:
    """Return ``(levels, rows)`` for `components` of shape ``(draws, rows)``, up to a tile."""
    base = getattr(components, "base", components)
    family, loc, scales = FAMILIES[kind](base)
    (draws, rows), scales = loc.shape, scales[:, 0].numpy()
    padded, heads = np.arange(TILE) % rows, aligned_zeros(draws, 2, TILE)
    heads[:, 0], noise = loc.numpy()[:, padded], mixtures.Noise(family, scales.astype(np.float32))
    within = np.asarray(levels)[:, None] * np.ones(TILE)  # These are levels among the amounts.
    if base is not components:
        kept = 1 / (1 + np.exp(components.logits.numpy()[:, padded])) + 1e-30
        noise = noise._replace(shares=(kept / kept.mean(0)).astype(np.float32).ravel())
        within = 1 - (1 - within) / kept.mean(0)
    goal = np.where(within > 0, within, 0.5)
    low = high = scipy.special.ndtri(goal) if family == NORMAL else np.log(-np.log1p(-goal))
    if family == LOG_GAMMA:  # Its standard quantiles depend on the draw, so they are bounded.
        shape, ends = scales**-2, np.array([scales.min(), scales.max()])[:, None, None]
        ends = np.log((scipy.special.gammaincinv(ends**-2, goal) * ends**2).clip(min=1e-300)) / ends
        low, high = ends.min(0) - 1, ends.max(0) + 1
        log_height = shape * (np.log(shape) - 1) - scipy.special.gammaln(shape)
        constants = np.column_stack([log_height, np.log1p(7 * scales + 17 / shape)])
        noise = noise._replace(gamma=constants.astype(np.float32).ravel())
    found, goals = aligned_zeros(3 + len(goal), TILE), mixtures.packed_goals(goal, low, high)
    mixtures.summarise(noise, heads.ravel(), goals, False, found.ravel())
    return (np.exp(found[3:], dtype=float) * (within > 0))[:, :rows]
