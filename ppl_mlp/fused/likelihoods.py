"""Log likelihoods of a block of tiles. Each stores its heads' deltas and returns its sum."""

import math
from typing import Any

from ppl_mlp.fused.elementary import exp, log, log1p, maximum, tanh
from ppl_mlp.fused.jit import inline, kernel
from ppl_mlp.fused.plan import ABSENT, BERNOULLI, CATEGORICAL, Floats, Plan, Scratch
from ppl_mlp.fused.simd import TILE, fill, if_less, load, store, total


@kernel
def log_likelihood(plan: Plan, scratch: Scratch, tiles: int) -> float:
    """Also adds the gradient by the likelihood's own parameters to the slopes."""
    value = 0.0
    present, deltas = (plan.columns - 1) * TILE, plan.deltas * TILE
    for index in range(len(plan.terms)):
        term = plan.terms[index]
        starts = range(0, tiles * plan.stride, plan.stride)
        if term.kind == BERNOULLI:
            value += _bernoulli(term, scratch.stack, starts, present, deltas)
        elif term.kind == CATEGORICAL:
            value += _categorical(term, scratch.stack, starts, present, deltas)
        else:
            value += _location_scale(term, scratch, starts, present, deltas)
    return value


@inline
def _bernoulli(term: Any, stack: Floats, starts: range, present: int, deltas: int) -> float:
    value = 0.0
    for tile in starts:
        head = tile + term.head * TILE
        logit, y = load(stack, head), load(stack, tile + term.target * TILE)
        mask = load(stack, tile + present)
        odds = exp(if_less(logit, 0.0, logit, 0.0 - logit))
        chance = if_less(logit, 0.0, odds, 1.0) / (1.0 + odds)
        store(stack, head + deltas, mask * (y - chance))
        value += total(mask * (y * logit - maximum(logit, fill(0.0)) - log1p(odds)))
    return value


@inline
def _categorical(term: Any, stack: Floats, starts: range, present: int, deltas: int) -> float:
    value = 0.0
    for tile in starts:
        head = tile + term.head * TILE
        y, mask = load(stack, tile + term.target * TILE), load(stack, tile + present)
        top = load(stack, head)
        for k in range(1, term.units):
            top = maximum(top, load(stack, head + k * TILE))
        mass = observed = fill(0.0)
        for k in range(term.units):
            logit = load(stack, head + k * TILE) - top
            weight = exp(logit)
            store(stack, head + k * TILE + deltas, weight)
            mass += weight
            observed += if_less((y - k) * (y - k), 0.25, logit, 0.0)
        share = mask / mass
        for k in range(term.units):
            at = head + k * TILE + deltas
            store(stack, at, if_less((y - k) * (y - k), 0.25, mask, 0.0) - load(stack, at) * share)
        value += total(mask * (observed - log(mass)))
    return value


@inline
def _location_scale(term: Any, scratch: Scratch, starts: range, present: int, deltas: int) -> float:
    stack, heavy, varying = scratch.stack, term.df != ABSENT, term.shift != ABSENT
    variance = math.exp(2.0 * float(scratch.weights[term.noise]))
    log_noise = 0.5 * math.log(variance + term.min_variance)
    excess = math.exp(scratch.weights[term.df]) if heavy else 1.0
    df, precision = term.min_df + excess, math.exp(-log_noise)
    value = 0.0
    rows = by_noise = by_df = fill(0.0)
    for tile in starts:
        head, mask = tile + term.head * TILE, load(stack, tile + present)
        inverse_scale, bent = mask * precision, fill(0.0)
        if varying:
            bent = tanh(load(stack, tile + term.shift * TILE) * (1 / term.bound))
            inverse_scale *= exp(bent * -term.bound)
        z = (load(stack, tile + term.target * TILE) - load(stack, head)) * inverse_scale
        if heavy:
            spread = log1p(z * z * (1 / df))
            pull, misfit = z * (df + 1) / (df + z * z), spread * (0.5 * (df + 1))
            by_df += pull * z * (0.5 / df) - 0.5 * spread
        else:
            pull, misfit = z, 0.5 * z * z
        by_log_scale = pull * z - mask
        store(stack, head + deltas, pull * inverse_scale)
        if varying:
            store(stack, tile + term.shift * TILE + deltas, by_log_scale * (1.0 - bent * bent))
            misfit += mask * bent * term.bound
        value -= total(misfit)
        by_noise += by_log_scale
        rows += mask
    count = total(rows)
    scratch.slopes[term.noise] += total(by_noise) * variance / (variance + term.min_variance)
    if not heavy:
        return value - count * (log_noise + 0.5 * math.log(2 * math.pi))
    slope = (_t_constant(df * 1.0001) - _t_constant(df / 1.0001)) / (df * 1.0001 - df / 1.0001)
    scratch.slopes[term.df] += excess * (total(by_df) + count * slope)
    return value + count * (_t_constant(df) - log_noise)


@inline
def _t_constant(df: float) -> float:
    """The log of the Student-t density at its centre. Numba has no digamma for its slope."""
    return math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - 0.5 * math.log(df * math.pi)
