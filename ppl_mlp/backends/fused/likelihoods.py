"""Log likelihoods of a block of tiles, for one target column.

Each function returns its sum, stores its heads' deltas, and adds the gradient by the logarithms of
its parameters to the scratch's. Heads and parameters come in the order of `Likelihood.heads` and
`Likelihood.parameters`. A constant is one number, or one for each output.
"""

import math
from typing import Any

import numba
import numpy as np
from numba import types

from ppl_mlp.backends.fused import gamma, links
from ppl_mlp.backends.fused.links import one_less_exp, target
from ppl_mlp.backends.fused.plan import ABSENT, Plan, Scratch
from ppl_mlp.backends.native import elementary
from ppl_mlp.backends.native.arrays import Floats, Record
from ppl_mlp.backends.native.calls import call_at
from ppl_mlp.backends.native.elementary import absolute, exp, log, maximum, sigmoid, softplus
from ppl_mlp.backends.native.jit import address_of, inline, kernel
from ppl_mlp.backends.native.simd import TILE, Tile, fill, if_equal, if_less, load, store, total
from ppl_mlp.backends.native.special import digamma, log_t_centre
from ppl_mlp.backends.native.table import KernelTable
from ppl_mlp.models import likelihoods

LIKELIHOODS = KernelTable("likelihood")

_LARGEST_LOG = 60.0
"""Beyond this log mean a negative binomial's log density is linear, and the mean may overflow."""


@inline
def _log_near_one(x: Tile, less_one: Tile) -> Tile:
    """Return ``log(x)``, with the digits that rounding took from `x` but not from `less_one`."""
    return log(x) + if_less(absolute(less_one), 0.5, (less_one - (x - 1.0)) / x, 0.0)


@inline
def _if_class(y: Tile, index: int, then: Tile, otherwise: Tile) -> Tile:
    return if_less((y - index) * (y - index), 0.25, then, otherwise)


@LIKELIHOODS.fuses(likelihoods.Bernoulli)
def _bernoulli(term: Record, scratch: Scratch, starts: range, present: int, deltas: int) -> float:
    stack, value = scratch.stack, 0.0
    for tile in starts:
        head, (y, mask) = tile + term.head * TILE, target(term, stack, tile, present)
        logit = load(stack, head)
        gradient, log_probs = y - sigmoid(logit), y * logit - softplus(logit)
        store(stack, head + deltas, mask * gradient)
        value += total(mask * log_probs)
    return value


@LIKELIHOODS.fuses(likelihoods.Categorical, constants=lambda _: (False,))
@LIKELIHOODS.fuses(likelihoods.Shares, constants=lambda _: (True,))
def _categorical(term: Record, scratch: Scratch, starts: range, present: int, deltas: int) -> float:
    stack, value = scratch.stack, 0.0
    for tile in starts:
        head, (y, mask) = tile + term.head * TILE, target(term, stack, tile, present)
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
def _share(term: Record, stack: Floats, tile: int, y: Tile, index: int) -> Tile:
    """Return each row's share of the class `index`. Soft targets have a column for each."""
    if term.first:
        return load(stack, tile + (term.target + index) * TILE)
    return _if_class(y, index, 1.0, 0.0)


@LIKELIHOODS.fuses(likelihoods.Hinge, constants=lambda hinge: (hinge.penalty,))
def _hinge(term: Record, scratch: Scratch, starts: range, present: int, deltas: int) -> float:
    stack, value, penalty = scratch.stack, 0.0, term.first
    for tile in starts:
        y, mask = target(term, stack, tile, present)
        for k in range(term.units):
            head = tile + (term.head + k) * TILE
            sign = _if_class(y, k + (term.units == 1), 1.0, -1.0)
            shortfall = mask * maximum(1.0 - sign * load(stack, head), fill(0.0))
            store(stack, head + deltas, if_less(0.0, shortfall, mask * sign * penalty, 0.0))
            value -= penalty * total(shortfall)
    return value


@LIKELIHOODS.fuses(likelihoods.Laplace)
def _laplace(term: Record, scratch: Scratch, starts: range, present: int, deltas: int) -> float:
    stack, log_noise = scratch.stack, float(scratch.weights[term.parameter])
    misfit, count, rate = 0.0, 0.0, math.exp(-log_noise)
    for tile in starts:
        head, (y, mask) = tile + term.head * TILE, target(term, stack, tile, present)
        error = mask * (y - load(stack, head))
        slope = if_less(error, 0.0, -rate, if_less(0.0, error, rate, 0.0))
        store(stack, head + deltas, mask * slope)
        misfit += rate * total(absolute(error))
        count += total(mask)
    scratch.gradients[term.parameter] += misfit - count
    return -misfit - count * (log_noise + math.log(2))


def takes_censoring(likelihood: Any) -> bool:
    """Return whether the likelihood's function takes censored rows."""
    if type(likelihood) in (likelihoods.Warped, likelihoods.Hurdle):
        return takes_censoring(likelihood.base)
    if type(likelihood) in (likelihoods.Gaussian, likelihoods.Heteroscedastic):
        return likelihood.tails is None
    return type(likelihood) in (likelihoods.LogNormal, likelihoods.Gamma, likelihoods.Weibull)


@inline
def _sides(term: Record, stack: Floats, tile: int) -> Tile:
    return fill(0.0) if term.censored == ABSENT else load(stack, tile + term.censored * TILE)


@inline
def _gaussian(term: Record, z: Tile, side: Tile) -> tuple[Tile, Tile]:
    """Return minus the slope and minus the log density of a standard normal at `z`.

    Censored rows use the probability of the tail on their `side`.
    """
    if term.censored == ABSENT:
        return z, 0.5 * z * z
    log_tail, hazard = elementary.log_normal_cdf(0.0 - side * z)
    return if_equal(side, 0.0, z, side * hazard), if_equal(side, 0.0, 0.5 * z * z, 0.0 - log_tail)


@inline
def _gumbel(z: Tile, side: Tile) -> tuple[Tile, Tile]:
    """Return what `_gaussian` does, for the logarithm of a standard exponential variable."""
    hazard, exact = exp(z), if_equal(side, 0.0, 1.0, 0.0)
    pull, misfit = hazard - exact, absolute(hazard - exact * z)  # Positive where `exp` clamps z.
    if total(if_less(side, 0.0, 1.0, 0.0)):
        below = one_less_exp(hazard)
        slope = if_less(hazard, 50.0, hazard * exp(0.0 - hazard) / below, 0.0)
        pull = if_less(side, 0.0, 0.0 - slope, pull)
        misfit = if_less(side, 0.0, 0.0 - if_less(z, -20.0, z, log(below)), misfit)
    return pull, misfit


def _log_baseline(likelihood: Any) -> tuple[Any]:
    return (np.log(likelihood.baseline or 1.0),)


def _log_link(likelihood: Any) -> tuple[Any, ...]:
    kind = type(likelihood)
    return *_log_baseline(likelihood), kind is likelihoods.Weibull, kind is likelihoods.Gamma


@LIKELIHOODS.fuses(
    likelihoods.LogNormal, likelihoods.Gamma, likelihoods.Weibull, constants=_log_link
)
def _positive(term: Record, scratch: Scratch, starts: range, present: int, deltas: int) -> float:
    stack, spread, is_weibull, is_gamma = scratch.stack, term.spread, term.second, term.third
    noise = spread * math.exp(np.float64(scratch.weights[term.parameter]))
    shape, value, by_noise = 1 / noise**2, 0.0, 0.0
    # This is the log density of a log amount at its location, and its slope by the log noise.
    height, rise = -math.log(noise if is_weibull else noise * math.sqrt(2 * math.pi)), -1.0
    if is_gamma:
        height = shape * (math.log(shape) - 1) - math.lgamma(shape)
        rise = -2 * shape * (math.log(shape) - digamma(shape))
    for tile in starts:
        head, (y, mask) = tile + term.head * TILE, target(term, stack, tile, present)
        log_y = log(if_less(0.0, mask, y, 1.0))
        side = if_less(0.0, mask, _sides(term, stack, tile), 0.0)
        r = if_less(0.0, mask, log_y - term.first - spread * load(stack, head), 0.0)
        if is_gamma:
            pull, misfit, widening = gamma.misfit(r, side, shape, height, rise)
        else:
            z = r * (1 / noise)
            pull, misfit = _gumbel(z, side) if is_weibull else _gaussian(term, z, side)
            pull, widening = pull * (1 / noise), pull * z
        if term.censored != ABSENT and (term.hurdle != ABSENT or term.events != ABSENT):
            misfit, share = links.add_zeros(term, stack, tile, deltas, side, mask, misfit)
            pull, widening = pull * share, widening * share
        exact = if_equal(side, 0.0, mask, 0.0)
        store(stack, head + deltas, spread * mask * pull)
        count = total(exact)
        value += count * height - total(mask * misfit + exact * log_y)
        by_noise += count * rise + total(mask * widening)
    scratch.gradients[term.parameter] += by_noise
    return value


@LIKELIHOODS.fuses(likelihoods.Ordinal, constants=lambda ordinal: (ordinal.count,))
def _ordinal(term: Record, scratch: Scratch, starts: range, present: int, deltas: int) -> float:
    """Class k lies between cuts k - 1 and k. The parameters are the log gaps between cuts."""
    stack, last, value = scratch.stack, int(term.first) - 1, 0.0
    log_gaps = scratch.weights[max(term.parameter, 0) :][: last - 1]
    for tile in starts:
        head, (y, mask) = tile + term.head * TILE, target(term, stack, tile, present)
        below, width = fill(0.0), fill(0.0)
        for k in range(1, last):
            gap = math.exp(log_gaps[k - 1]) * 4 / term.first
            below += if_less(k + 0.5, y, 0.5 * gap, -0.5 * gap)
            width += _if_class(y, k, gap, 0.0)
        lower = load(stack, head) - below
        upper, inner = width - lower, if_less(0.0, width, mask, 0.0)
        has_lower, has_upper = if_less(0.5, y, mask, 0.0), if_less(y, last - 0.5, mask, 0.0)
        by_upper = has_upper * sigmoid(0.0 - upper)
        by_head = has_lower * sigmoid(0.0 - lower) - by_upper
        store(stack, head + deltas, by_head)
        value -= total(has_lower * softplus(0.0 - lower) + has_upper * softplus(0.0 - upper))
        for k in range(1, last):
            gap = math.exp(log_gaps[k - 1]) * 4 / term.first
            count = total(_if_class(y, k, inner, 0.0))
            moved = total(if_less(k + 0.5, y, -0.5, 0.5) * by_head + _if_class(y, k, by_upper, 0.0))
            scratch.gradients[term.parameter + k - 1] += gap * (moved + count / math.expm1(gap))
            value += count * math.log(-math.expm1(-gap))
    return value


def _varying(likelihood: Any) -> tuple[Any, ...]:
    return 0.0, likelihood.min_df, likelihood.bound, np.log(likelihood.ceiling or math.inf)


@LIKELIHOODS.fuses(likelihoods.Gaussian, constants=lambda g: (np.square(g.rounding) / 12,))
@LIKELIHOODS.fuses(likelihoods.StudentT, constants=lambda t: (0.0, t.min_df))
@LIKELIHOODS.fuses(likelihoods.Heteroscedastic, constants=_varying)
def _location_scale(
    term: Record, scratch: Scratch, starts: range, present: int, deltas: int
) -> float:
    min_variance, min_df, bound, log_ceiling = term.first, term.second, term.third, term.fourth
    stack = scratch.stack
    heavy, varying = term.second_parameter != ABSENT, term.second_head != ABSENT
    variance = math.exp(2.0 * float(scratch.weights[term.parameter]))
    log_noise = 0.5 * math.log(variance + min_variance)
    excess = math.exp(scratch.weights[term.second_parameter]) if heavy else 1.0
    df, precision = min_df + excess, math.exp(-log_noise)
    value = 0.0
    rows = by_noise = by_df = fill(0.0)
    for tile in starts:
        head, (y, mask) = tile + term.head * TILE, target(term, stack, tile, present)
        scale_head = tile + term.second_head * TILE
        inverse_scale, bent = if_less(0.0, mask, precision, 0.0), fill(0.0)
        free = fill(1.0)
        if varying:
            bent = elementary.tanh(load(stack, scale_head) * (1 / bound))
            most = (log_ceiling - log_noise) / bound
            free, bent = if_less(most, bent, 0.0, 1.0), if_less(most, bent, most, bent)
            inverse_scale *= exp(bent * -bound)
        z = (y - load(stack, head)) * inverse_scale
        if heavy:
            spread = elementary.log1p(z * z * (1 / df))
            pull, misfit = z * (df + 1) / (df + z * z), spread * (0.5 * (df + 1))
            by_df += mask * (pull * z * (0.5 / df) - 0.5 * spread)
            pull, misfit, exact = mask * pull, mask * misfit, mask
        else:
            side = _sides(term, stack, tile)
            pull, misfit = _gaussian(term, z, side)
            pull, misfit, exact = mask * pull, mask * misfit, if_equal(side, 0.0, mask, 0.0)
        by_log_scale = (pull * z - exact) * free
        store(stack, head + deltas, pull * inverse_scale)
        if varying:
            store(stack, scale_head + deltas, by_log_scale * elementary.tanh_slope(bent))
            misfit += exact * bent * bound
        value -= total(misfit)
        by_noise += by_log_scale
        rows += exact
    count = total(rows)
    scratch.gradients[term.parameter] += total(by_noise) * variance / (variance + min_variance)
    if not heavy:
        return value - count * (log_noise + 0.5 * math.log(2 * math.pi))
    slope = 0.5 * (digamma((df + 1) / 2) - digamma(df / 2) - 1 / df)
    scratch.gradients[term.second_parameter] += excess * (total(by_df) + count * slope)
    return value + count * (log_t_centre(df) - log_noise)


@LIKELIHOODS.fuses(likelihoods.Poisson, likelihoods.NegativeBinomial, constants=_log_baseline)
def _counts(term: Record, scratch: Scratch, starts: range, present: int, deltas: int) -> float:
    """Score Poisson or negative binomial counts by their deviance, as Loader 2000 does.

    The terms of the usual formula grow with the count, and would cancel in single precision.
    """
    stack, poisson = scratch.stack, term.parameter == ABSENT
    r = 1.0 if poisson else math.exp(np.float64(scratch.weights[term.parameter]))
    rest_of_r, slope_of_r = math.lgamma(r) - r * (math.log(r) - 1), r * (digamma(r) - math.log(r))
    low, high = -_LARGEST_LOG - term.first, _LARGEST_LOG - term.first
    root_baseline, value, by_log_r = math.exp(0.5 * term.first), 0.0, 0.0
    for tile in starts:
        head, (y, mask) = tile + term.head * TILE, target(term, stack, tile, present)
        free = if_less(0.0, mask, load(stack, head), 0.0)
        kept = if_less(free, low, low, if_less(high, free, high, free))
        root, some = exp(0.5 * kept) * root_baseline, if_less(0.0, y, y, 1.0)
        mean, rest = root * root, gamma.log_gamma_rest(some)[0] + log(some)
        if poisson:
            by_mean, by_r = y - mean, fill(0.0)
            log_prob = by_mean + y * _log_near_one(mean / some, (mean - some) / some)
        else:
            inverse, (rest_of_sum, slope) = 1.0 / (mean + r), gamma.log_gamma_rest(some + r)
            surprise = (y - mean) * inverse
            by_mean, rest = surprise * r, rest + rest_of_r - rest_of_sum
            failures = _log_near_one((y + r) * inverse, surprise)
            successes = _log_near_one(mean * inverse * ((some + r) / some), (0.0 - by_mean) / some)
            log_prob = failures * r + y * successes
            by_r = (failures - surprise) * r + if_less(0.0, y, slope * r - slope_of_r, 0.0)
            by_r += (free - kept) * by_mean * (mean * inverse)
        log_prob -= if_less(0.0, y, rest, 0.0)
        if term.hurdle != ABSENT:  # The count is truncated at zero.
            hazard = pull = mean  # These are minus the log probability of 0, and its slope.
            if not poisson:
                pull, ratio = mean * (r / (mean + r)), mean * (1 / r)
                hazard = if_less(ratio, 1e-7, mean, elementary.log1p(ratio) * r)
            above = one_less_exp(hazard)
            odds = if_less(hazard, 50.0, exp(0.0 - hazard) / above, 0.0)
            log_prob -= log(above)
            by_mean, by_r = by_mean - odds * pull, by_r + odds * (pull - hazard)
        value += total(mask * (log_prob + (free - kept) * by_mean))
        by_log_r += total(mask * by_r)
        store(stack, head + deltas, mask * by_mean)
    if not poisson:
        scratch.gradients[term.parameter] += by_log_r
    return value


def with_addresses(plan: Plan, scratch: Scratch) -> Plan:
    """Compile the functions that the plan's terms use, and no others, for `log_likelihood`."""
    terms, whole = plan.terms.copy(), types.int64
    given = numba.typeof(terms).dtype, numba.typeof(scratch), types.range_state64_type, whole, whole
    functions = (LIKELIHOODS.functions[kind] for kind in terms["kind"])
    terms["address"] = [address_of(function, types.float64(*given)) for function in functions]
    return plan._replace(terms=terms)


@kernel
def log_likelihood(plan: Plan, scratch: Scratch, tiles: int) -> float:
    """Sum the terms of all the target columns over the first `tiles` of the stack."""
    value = 0.0
    present, deltas = (plan.columns - 1) * TILE, plan.deltas * TILE
    if plan.log_slope != ABSENT:
        for tile in range(0, tiles * plan.stride, plan.stride):
            value += total(load(scratch.stack, tile + plan.log_slope * TILE))
    for index in range(len(plan.terms)):
        term, starts = plan.terms[index], range(0, tiles * plan.stride, plan.stride)
        stack, has_events = scratch.stack, term.events != ABSENT
        if term.offset != ABSENT:
            for tile in starts:
                head = tile + (term.events if has_events else term.head) * TILE
                store(stack, head, load(stack, head) + load(stack, tile + term.offset * TILE))
        if term.hurdle != ABSENT:
            value += links.hurdle(term, stack, starts, present, deltas)
        if has_events:
            value += links.events(term, stack, starts, present, deltas)
        if term.high < math.inf:
            links.limit(term, stack, starts)
        value += call_at(term.address, (term, scratch, starts, present, deltas))
        if term.high < math.inf:
            links.limit_backward(term, stack, starts, deltas)
        if has_events:
            links.events_backward(term, stack, starts, deltas)
    return value
