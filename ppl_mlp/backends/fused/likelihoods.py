"""Log likelihoods of a block of tiles, for one target column.

Each function returns its sum, stores its heads' deltas, and adds the gradient by the logarithms of
its parameters to the scratch's. Heads and parameters come in the order of `Likelihood.heads` and
`Likelihood.parameters`. A constant is one number, or one for each output.
"""

import math
from typing import Any

import numpy as np

from ppl_mlp.backends.fused import links
from ppl_mlp.backends.fused.links import one_less_exp, target
from ppl_mlp.backends.fused.plan import ABSENT, Plan, Scratch
from ppl_mlp.backends.native import elementary
from ppl_mlp.backends.native.arrays import Floats, Record
from ppl_mlp.backends.native.elementary import absolute, exp, log, maximum, sigmoid, softplus
from ppl_mlp.backends.native.jit import inline, kernel
from ppl_mlp.backends.native.simd import TILE, Tile, fill, if_equal, if_less, load, store, total
from ppl_mlp.backends.native.special import digamma, log_t_centre
from ppl_mlp.backends.native.table import KernelTable
from ppl_mlp.models import likelihoods

LIKELIHOODS = KernelTable("likelihood")

_LARGEST_LOG = 300.0
"""Beyond this log mean a negative binomial's log density is linear, and the mean may overflow."""


@inline
def _if_class(y: Tile, index: int, then: Tile, otherwise: Tile) -> Tile:
    return if_less((y - index) * (y - index), 0.25, then, otherwise)


@LIKELIHOODS.fuses(likelihoods.Bernoulli)
@kernel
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
@kernel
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
@kernel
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
@kernel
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


def takes_censoring(likelihood: Any, sides: Any) -> bool:
    """Return whether the likelihood's function takes rows that are censored on these `sides`."""
    if type(likelihood) is likelihoods.Warped:
        return takes_censoring(likelihood.base, sides)
    if type(likelihood) is likelihoods.Hurdle:  # A lower tail would include the zeros.
        return bool((sides >= 0).all()) and takes_censoring(likelihood.base, sides)
    if type(likelihood) in (likelihoods.Gaussian, likelihoods.Heteroscedastic):
        return likelihood.tails is None
    return type(likelihood) in (likelihoods.LogNormal, likelihoods.Weibull)


@inline
def _gaussian(
    term: Record, stack: Floats, tile: int, z: Tile, mask: Tile
) -> tuple[Tile, Tile, Tile]:
    """Return minus the slope and minus the log density of a standard normal at `z`, weighted.

    Censored rows use the tail's probability. The third result is `mask` without those rows.
    """
    if term.censored == ABSENT:
        return mask * z, 0.5 * mask * z * z, mask
    side = load(stack, tile + term.censored * TILE)
    log_tail, hazard = elementary.log_normal_cdf(0.0 - side * z)
    pull = if_equal(side, 0.0, z, side * hazard)
    misfit = if_equal(side, 0.0, 0.5 * z * z, 0.0 - log_tail)
    return mask * pull, mask * misfit, if_equal(side, 0.0, mask, 0.0)


@inline
def _gumbel(term: Record, stack: Floats, tile: int, z: Tile, mask: Tile) -> tuple[Tile, Tile, Tile]:
    """Return what `_gaussian` does, for the logarithm of a standard exponential variable."""
    hazard, side = exp(z), fill(0.0)
    if term.censored != ABSENT:
        side = load(stack, tile + term.censored * TILE)
    exact = if_equal(side, 0.0, 1.0, 0.0)
    pull, misfit = hazard - exact, absolute(hazard - exact * z)  # Positive where `exp` clamps z.
    if total(if_less(side, 0.0, 1.0, 0.0)):
        below = one_less_exp(hazard)
        slope = if_less(hazard, 50.0, hazard * exp(0.0 - hazard) / below, 0.0)
        pull = if_less(side, 0.0, 0.0 - slope, pull)
        misfit = if_less(side, 0.0, 0.0 - if_less(z, -20.0, z, log(below)), misfit)
    return mask * pull, mask * misfit, mask * exact


def _log_baseline(likelihood: Any) -> tuple[Any]:
    return (np.log(likelihood.baseline or 1.0),)


def _log_link(likelihood: Any) -> tuple[Any, ...]:
    kind = type(likelihood)
    return *_log_baseline(likelihood), kind is likelihoods.Weibull, kind is likelihoods.Gamma


@LIKELIHOODS.fuses(
    likelihoods.LogNormal, likelihoods.Gamma, likelihoods.Weibull, constants=_log_link
)
@kernel
def _positive(term: Record, scratch: Scratch, starts: range, present: int, deltas: int) -> float:
    stack, spread, is_weibull, is_gamma = scratch.stack, term.spread, term.second, term.third
    noise = spread * math.exp(np.float64(scratch.weights[term.parameter]))
    shape, value, by_noise, count = 1 / noise**2, 0.0, 0.0, 0.0
    for tile in starts:
        head, (y, mask) = tile + term.head * TILE, target(term, stack, tile, present)
        log_y = log(if_less(0.0, mask, y, 1.0))
        r = if_less(0.0, mask, log_y - term.first - spread * load(stack, head), 0.0)
        if is_gamma:
            series = r * r * (((r * (1 / 120) + 1 / 24) * r + 1 / 6) * r + 0.5)
            direct = absolute(exp(r) - 1.0 - r)  # It stays positive where `exp` clamps r.
            excess = if_less(absolute(r), 0.1, series, direct)
            pull, misfit, exact = mask * shape * (excess + r), mask * shape * excess, mask
            by_noise += 2 * total(misfit)
        else:
            if is_weibull:
                pull, misfit, exact = _gumbel(term, stack, tile, r * (1 / noise), mask)
            else:
                pull, misfit, exact = _gaussian(term, stack, tile, r * (1 / noise), mask)
            pull *= 1 / noise
            by_noise += total(pull * r)
        store(stack, head + deltas, spread * pull)
        value -= total(misfit + exact * log_y)
        count += total(exact)
    if not is_gamma:
        scratch.gradients[term.parameter] += by_noise - count
        return value - count * math.log(noise if is_weibull else noise * math.sqrt(2 * math.pi))
    slope = -2 * shape * (math.log(shape) - digamma(shape))
    scratch.gradients[term.parameter] += by_noise + count * slope
    return value + count * (shape * (math.log(shape) - 1) - math.lgamma(shape))


@LIKELIHOODS.fuses(likelihoods.Ordinal, constants=lambda ordinal: (ordinal.count,))
@kernel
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
@kernel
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
            pull, misfit, exact = _gaussian(term, stack, tile, z, mask)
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
@kernel
def _counts(term: Record, scratch: Scratch, starts: range, present: int, deltas: int) -> float:
    """Score Poisson or negative binomial counts, in double precision, since large terms cancel."""
    stack, poisson = scratch.stack, term.parameter == ABSENT
    r = 1.0 if poisson else math.exp(np.float64(scratch.weights[term.parameter]))
    log_r, log_gamma_r, digamma_r = math.log(r), math.lgamma(r), digamma(r)
    value = by_r = 0.0
    for tile in starts:
        for row in range(tile, tile + TILE):
            head, y = row + term.head * TILE, np.float64(stack[row + term.target * TILE])
            if stack[row + present] == 0 or math.isnan(y):
                stack[head + deltas] = 0.0
                continue
            weight, log_mean = stack[row + present], stack[head] + term.first
            mean = math.exp(log_mean)
            log_prob = y * log_mean - math.lgamma(y + 1)
            if poisson:
                log_zero, zero_by_mean, zero_by_r = -mean, -mean, 0.0
                log_prob, by_mean, own_by_r = log_prob - mean, y - mean, 0.0
            else:
                beyond = max(log_mean - _LARGEST_LOG, 0.0)
                mean = math.exp(_LARGEST_LOG) if beyond else mean
                spread, share = math.log1p(mean / r) + beyond, mean / (r + mean)
                log_zero, zero_by_mean, zero_by_r = -r * spread, -r * share, share - spread
                log_prob += math.lgamma(y + r) - log_gamma_r - y * log_r - (y + r) * spread
                surprise = (y - mean) / (r + mean)
                by_mean, own_by_r = r * surprise, digamma(y + r) - digamma_r - spread - surprise
            if term.hurdle != ABSENT:  # The count is truncated at zero.
                odds = 1 / math.expm1(-log_zero)
                log_prob += math.log1p(odds)
                by_mean, own_by_r = by_mean + odds * zero_by_mean, own_by_r + odds * zero_by_r
            value += weight * log_prob
            by_r += weight * own_by_r
            stack[head + deltas] = weight * by_mean
    if not poisson:
        scratch.gradients[term.parameter] += r * by_r
    return value


_log_term = LIKELIHOODS.switch()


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
        value += _log_term(term.kind, term, scratch, starts, present, deltas)
        if term.high < math.inf:
            links.limit_backward(term, stack, starts, deltas)
        if has_events:
            links.events_backward(term, stack, starts, deltas)
    return value
