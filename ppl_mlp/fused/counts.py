"""The log likelihood of counts, row by row: their large terms cancel, and need double precision."""

import math
from typing import Any

import numpy as np

from ppl_mlp.fused.jit import kernel
from ppl_mlp.fused.plan import POISSON, Scratch
from ppl_mlp.fused.simd import TILE
from ppl_mlp.fused.special import digamma


@kernel
def log_count_likelihood(
    term: Any, scratch: Scratch, starts: range, present: int, deltas: int
) -> float:
    """Poisson, or negative binomial of concentration r."""
    stack, poisson = scratch.stack, term.kind == POISSON
    r = 1.0 if poisson else math.exp(np.float64(scratch.weights[term.noise]))
    log_r, log_gamma_r, digamma_r = math.log(r), math.lgamma(r), digamma(r)
    value = by_r = 0.0
    for tile in starts:
        for row in range(tile, tile + TILE):
            head, y = row + term.head * TILE, np.float64(stack[row + term.target * TILE])
            if stack[row + present] == 0 or math.isnan(y):
                stack[head + deltas] = 0.0
                continue
            log_mean = stack[head] + term.log_factor
            mean = math.exp(log_mean)
            value += y * log_mean - math.lgamma(y + 1)
            if poisson:
                value -= mean
                stack[head + deltas] = y - mean
                continue
            spread, surprise = math.log1p(mean / r), (y - mean) / (r + mean)
            value += math.lgamma(y + r) - log_gamma_r - y * log_r - (y + r) * spread
            by_r += digamma(y + r) - digamma_r - spread - surprise
            stack[head + deltas] = r * surprise
    if not poisson:
        scratch.slopes[term.noise] += r * by_r
    return value
