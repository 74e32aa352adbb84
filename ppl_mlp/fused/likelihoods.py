"""Log likelihoods of a block of tiles. Each stores its heads' deltas and returns its sum."""

import math
from typing import Any

from ppl_mlp.fused import plan as kinds
from ppl_mlp.fused.counts import log_count_likelihood
from ppl_mlp.fused.elementary import absolute, exp, log, log1p, maximum, sigmoid, softplus, tanh
from ppl_mlp.fused.jit import inline, kernel
from ppl_mlp.fused.plan import ABSENT, Floats, Plan, Scratch
from ppl_mlp.fused.simd import TILE, Tile, fill, if_less, load, store, total
from ppl_mlp.fused.special import digamma, log_t_centre


@kernel
def log_likelihood(plan: Plan, scratch: Scratch, tiles: int) -> float:
    """Also adds the gradient by the likelihood's own parameters to the slopes."""
    value = 0.0
    present, deltas = (plan.columns - 1) * TILE, plan.deltas * TILE
    for index in range(len(plan.terms)):
        term = plan.terms[index]
        starts = range(0, tiles * plan.stride, plan.stride)
        if term.kind == kinds.LOCATION_SCALE:
            value += _location_scale(term, scratch, starts, present, deltas)
        elif term.kind == kinds.MEDIAN:
            value += _laplace(term, scratch, starts, present, deltas)
        elif term.kind == kinds.BERNOULLI:
            value += _bernoulli(term, scratch.stack, starts, present, deltas)
        elif term.kind == kinds.HINGE:
            value += _hinge(term, scratch.stack, starts, present, deltas)
        elif term.kind in (kinds.CATEGORICAL, kinds.SHARES):
            value += _categorical(term, scratch.stack, starts, present, deltas)
        else:
            value += log_count_likelihood(term, scratch, starts, present, deltas)
    return value


@inline
def _target(term: Any, stack: Floats, tile: int, present: int) -> tuple[Tile, Tile]:
    """The targets, and a mask that is 0 where one is missing or pads the tile."""
    y, mask = load(stack, tile + term.target * TILE), load(stack, tile + present)
    return if_less(y, math.inf, y, 0.0), if_less(y, math.inf, mask, 0.0)


@inline
def _if_class(y: Tile, index: int, then: Any, otherwise: Any) -> Tile:
    return if_less((y - index) * (y - index), 0.25, then, otherwise)


@kernel
def _bernoulli(term: Any, stack: Floats, starts: range, present: int, deltas: int) -> float:
    value = 0.0
    for tile in starts:
        head, (y, mask) = tile + term.head * TILE, _target(term, stack, tile, present)
        logit = load(stack, head)
        gradient, log_probs = y - sigmoid(logit), y * logit - softplus(logit)
        store(stack, head + deltas, mask * gradient)
        value += total(mask * log_probs)
    return value


@kernel
def _categorical(term: Any, stack: Floats, starts: range, present: int, deltas: int) -> float:
    value = 0.0
    for tile in starts:
        head, (y, mask) = tile + term.head * TILE, _target(term, stack, tile, present)
        top = load(stack, head)
        for k in range(1, term.units):
            top = maximum(top, load(stack, head + k * TILE))
        mass = observed = fill(0.0)
        for k in range(term.units):
            logit = load(stack, head + k * TILE) - top
            weight = exp(logit)
            store(stack, head + k * TILE + deltas, weight)
            mass += weight
            observed += _share(term, stack, tile, y, k) * logit
        inverse = 1.0 / mass
        for k in range(term.units):
            at = head + k * TILE + deltas
            store(stack, at, mask * (_share(term, stack, tile, y, k) - load(stack, at) * inverse))
        value += total(mask * (observed - log(mass)))
    return value


@inline
def _share(term: Any, stack: Floats, tile: int, y: Tile, index: int) -> Tile:
    """How much of each row's target is the class `index`."""
    if term.kind == kinds.SHARES:
        return load(stack, tile + (term.target + index) * TILE)
    return _if_class(y, index, 1.0, 0.0)


@kernel
def _hinge(term: Any, stack: Floats, starts: range, present: int, deltas: int) -> float:
    value, penalty = 0.0, math.exp(term.log_factor)
    for tile in starts:
        y, mask = _target(term, stack, tile, present)
        for k in range(term.units):
            head = tile + (term.head + k) * TILE
            sign = _if_class(y, k + (term.units == 1), 1.0, -1.0)
            shortfall = mask * maximum(1.0 - sign * load(stack, head), fill(0.0))
            store(stack, head + deltas, if_less(0.0, shortfall, sign * penalty, 0.0))
            value -= penalty * total(shortfall)
    return value


@kernel
def _laplace(term: Any, scratch: Scratch, starts: range, present: int, deltas: int) -> float:
    stack, log_noise = scratch.stack, float(scratch.weights[term.noise])
    misfit, count, rate = 0.0, 0.0, math.exp(-log_noise)
    for tile in starts:
        head, (y, mask) = tile + term.head * TILE, _target(term, stack, tile, present)
        error = mask * (y - load(stack, head))
        store(stack, head + deltas, if_less(error, 0.0, -rate, if_less(0.0, error, rate, 0.0)))
        misfit += rate * total(absolute(error))
        count += total(mask)
    scratch.slopes[term.noise] += misfit - count
    return -misfit - count * (log_noise + math.log(2))


@kernel
def _location_scale(term: Any, scratch: Scratch, starts: range, present: int, deltas: int) -> float:
    stack, heavy, varying = scratch.stack, term.df != ABSENT, term.shift != ABSENT
    variance = math.exp(2.0 * float(scratch.weights[term.noise]))
    log_noise = 0.5 * math.log(variance + term.min_variance)
    excess = math.exp(scratch.weights[term.df]) if heavy else 1.0
    df, precision = term.min_df + excess, math.exp(-log_noise)
    value = 0.0
    rows = by_noise = by_df = fill(0.0)
    for tile in starts:
        head, (y, mask) = tile + term.head * TILE, _target(term, stack, tile, present)
        inverse_scale, bent = mask * precision, fill(0.0)
        if varying:
            bent = tanh(load(stack, tile + term.shift * TILE) * (1 / term.bound))
            inverse_scale *= exp(bent * -term.bound)
        z = (y - load(stack, head)) * inverse_scale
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
    slope = 0.5 * (digamma((df + 1) / 2) - digamma(df / 2) - 1 / df)
    scratch.slopes[term.df] += excess * (total(by_df) + count * slope)
    return value + count * (log_t_centre(df) - log_noise)
