"""Hand-written log likelihoods of a block of tiles, for one target column.

Each function returns its sum, stores its heads' deltas, and adds the gradient by the logarithms of
its parameters to the scratch's. Its `constants` fill fields of TERM, with one number or one for
each output. A likelihood that is not listed here gets a `generated` step.
"""

import math
from typing import Any

import numpy as np

from ppl_mlp import likelihoods
from ppl_mlp.backends.fused import gamma, links
from ppl_mlp.backends.fused.links import target
from ppl_mlp.backends.fused.plan import ABSENT, Scratch
from ppl_mlp.backends.native import elementary
from ppl_mlp.backends.native.arrays import Floats, Record, record
from ppl_mlp.backends.native.elementary import absolute, digamma, exp, log, sigmoid, softplus
from ppl_mlp.backends.native.jit import inline
from ppl_mlp.backends.native.simd import TILE, Tile, fill, if_equal, if_less, load, store, total
from ppl_mlp.backends.native.table import KernelTable

LIKELIHOODS = KernelTable("likelihood")

# One target column, whose function is at `address`. `parameter` and `excess_df` are the places of
# logarithms in the weights, and the other integers are places in the stack. `hurdle` is the head of
# exact zeros. Under a Poisson link, `events` is the head of their number instead, and `head` that
# of their size. A log link is ``log_baseline + spread * head``, and is exact from `low` to `high`.
TERM = record(
    "address target head noise_head parameter excess_df offset censored hurdle events",
    "classes min_variance min_df bound gain log_ceiling is_gamma is_weibull "
    "log_baseline spread log_rate low high",
)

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


@LIKELIHOODS.fuses(likelihoods.Categorical, constants=lambda own: {"classes": own.count})
def _categorical(term: Record, scratch: Scratch, starts: range, present: int, deltas: int) -> float:
    stack, classes, value = scratch.stack, int(term.classes), 0.0
    for tile in starts:
        head, (y, mask) = tile + term.head * TILE, target(term, stack, tile, present)
        top = load(stack, head)
        for k in range(1, classes):
            top = elementary.maximum(top, load(stack, head + k * TILE))
        mass = observed = fill(0.0)
        for k in range(classes):
            logit = load(stack, head + k * TILE) - top
            weight = exp(logit)
            store(stack, head + k * TILE + deltas, weight)
            mass += weight
            observed += _if_class(y, k, 1.0, 0.0) * logit
        inverse = 1.0 / mass
        for k in range(classes):
            at = head + k * TILE + deltas
            store(stack, at, mask * (_if_class(y, k, 1.0, 0.0) - load(stack, at) * inverse))
        value += total(mask * (observed - log(mass)))
    return value


def takes_censoring(own: Any) -> bool:
    """Say whether the function of a listed likelihood takes censored rows."""
    if type(own) in (likelihoods.Gaussian, likelihoods.Heteroscedastic):
        return own.tails is None
    return type(own) in (likelihoods.LogNormal, likelihoods.Gamma, likelihoods.Weibull)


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
        below = elementary.one_less_exp(hazard)
        slope = if_less(hazard, 50.0, hazard * exp(0.0 - hazard) / below, 0.0)
        pull = if_less(side, 0.0, 0.0 - slope, pull)
        misfit = if_less(side, 0.0, 0.0 - if_less(z, -20.0, z, log(below)), misfit)
    return pull, misfit


def _log_link(own: Any) -> dict[str, Any]:
    return {
        "log_baseline": np.log(own.baseline or 1.0),
        "spread": getattr(own, "spread", None) or 1.0,
        "is_gamma": type(own) is likelihoods.Gamma,
        "is_weibull": type(own) is likelihoods.Weibull,
    }


@LIKELIHOODS.fuses(
    likelihoods.LogNormal, likelihoods.Gamma, likelihoods.Weibull, constants=_log_link
)
def _positive(term: Record, scratch: Scratch, starts: range, present: int, deltas: int) -> float:
    stack, spread, is_weibull, is_gamma = scratch.stack, term.spread, term.is_weibull, term.is_gamma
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
        r = if_less(0.0, mask, log_y - term.log_baseline - spread * load(stack, head), 0.0)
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


@LIKELIHOODS.fuses(likelihoods.Ordinal, constants=lambda own: {"classes": own.count})
def _ordinal(term: Record, scratch: Scratch, starts: range, present: int, deltas: int) -> float:
    """Class k lies between cuts k - 1 and k. The parameters are the log gaps between cuts."""
    stack, last, value = scratch.stack, int(term.classes) - 1, 0.0
    log_gaps = scratch.weights[max(term.parameter, 0) :][: last - 1]
    for tile in starts:
        head, (y, mask) = tile + term.head * TILE, target(term, stack, tile, present)
        below, width = fill(0.0), fill(0.0)
        for k in range(1, last):
            gap = math.exp(log_gaps[k - 1]) * 4 / term.classes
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
            gap = math.exp(log_gaps[k - 1]) * 4 / term.classes
            count = total(_if_class(y, k, inner, 0.0))
            moved = total(if_less(k + 0.5, y, -0.5, 0.5) * by_head + _if_class(y, k, by_upper, 0.0))
            scratch.gradients[term.parameter + k - 1] += gap * (moved + count / math.expm1(gap))
            value += count * math.log(-math.expm1(-gap))
    return value


def _noise(own: Any) -> dict[str, Any]:
    return {
        "min_variance": np.square(getattr(own, "rounding", 0.0)) / 12,
        "min_df": own.min_df,
        "bound": getattr(own, "bound", 0.0),
        "gain": getattr(own, "gain", 1.0),
        "log_ceiling": np.log(getattr(own, "ceiling", None) or math.inf),
    }


@LIKELIHOODS.fuses(
    likelihoods.Gaussian, likelihoods.StudentT, likelihoods.Heteroscedastic, constants=_noise
)
def _location_scale(
    term: Record, scratch: Scratch, starts: range, present: int, deltas: int
) -> float:
    stack, min_variance, bound = scratch.stack, term.min_variance, term.bound
    heavy, varying = term.excess_df != ABSENT, term.noise_head != ABSENT
    variance = math.exp(2.0 * float(scratch.weights[term.parameter]))
    log_noise = 0.5 * math.log(variance + min_variance)
    excess = math.exp(scratch.weights[term.excess_df]) if heavy else 1.0
    df, precision = term.min_df + excess, math.exp(-log_noise)
    value = 0.0
    rows = by_noise = by_df = fill(0.0)
    for tile in starts:
        head, (y, mask) = tile + term.head * TILE, target(term, stack, tile, present)
        scale_head = tile + term.noise_head * TILE
        inverse_scale, bent = if_less(0.0, mask, precision, 0.0), fill(0.0)
        free = fill(1.0)
        if varying:
            bent = elementary.tanh(load(stack, scale_head) * (term.gain / bound))
            most = (term.log_ceiling - log_noise) / bound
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
            by_head = by_log_scale * term.gain * elementary.tanh_slope(bent)
            store(stack, scale_head + deltas, by_head)
            misfit += exact * bent * bound
        value -= total(misfit)
        by_noise += by_log_scale
        rows += exact
    count = total(rows)
    scratch.gradients[term.parameter] += total(by_noise) * variance / (variance + min_variance)
    if not heavy:
        return value - count * (log_noise + 0.5 * math.log(2 * math.pi))
    slope = 0.5 * (digamma((df + 1) / 2) - digamma(df / 2) - 1 / df)
    scratch.gradients[term.excess_df] += excess * (total(by_df) + count * slope)
    return value + count * (elementary.log_t_centre(df) - log_noise)


@LIKELIHOODS.fuses(likelihoods.NegativeBinomial, constants=_log_link)
def _counts(term: Record, scratch: Scratch, starts: range, present: int, deltas: int) -> float:
    """Score negative binomial counts by their deviance, as Loader 2000 does.

    The terms of the usual formula grow with the count, and would cancel in single precision.
    """
    stack, r = scratch.stack, math.exp(np.float64(scratch.weights[term.parameter]))
    rest_of_r, slope_of_r = math.lgamma(r) - r * (math.log(r) - 1), r * (digamma(r) - math.log(r))
    low, high = -_LARGEST_LOG - term.log_baseline, _LARGEST_LOG - term.log_baseline
    root_baseline, value, by_log_r = math.exp(0.5 * term.log_baseline), 0.0, 0.0
    for tile in starts:
        head, (y, mask) = tile + term.head * TILE, target(term, stack, tile, present)
        free = if_less(0.0, mask, load(stack, head), 0.0)
        kept = if_less(free, low, low, if_less(high, free, high, free))
        root, some = exp(0.5 * kept) * root_baseline, if_less(0.0, y, y, 1.0)
        mean, rest = root * root, gamma.log_gamma_rest(some)[0] + log(some)
        inverse, (rest_of_sum, slope) = 1.0 / (mean + r), gamma.log_gamma_rest(some + r)
        surprise = (y - mean) * inverse
        by_mean, rest = surprise * r, rest + rest_of_r - rest_of_sum
        failures = _log_near_one((y + r) * inverse, surprise)
        successes = _log_near_one(mean * inverse * ((some + r) / some), (0.0 - by_mean) / some)
        log_prob = failures * r + y * successes - if_less(0.0, y, rest, 0.0)
        by_r = (failures - surprise) * r + if_less(0.0, y, slope * r - slope_of_r, 0.0)
        by_r += (free - kept) * by_mean * (mean * inverse)
        if term.hurdle != ABSENT:  # The count is truncated at zero.
            pull, ratio = mean * (r / (mean + r)), mean * (1 / r)
            # This is minus the log probability of 0, and `pull` is its slope.
            hazard = if_less(ratio, 1e-7, mean, elementary.log1p(ratio) * r)
            above = elementary.one_less_exp(hazard)
            odds = if_less(hazard, 50.0, exp(0.0 - hazard) / above, 0.0)
            log_prob -= log(above)
            by_mean, by_r = by_mean - odds * pull, by_r + odds * (pull - hazard)
        value += total(mask * (log_prob + (free - kept) * by_mean))
        by_log_r += total(mask * by_r)
        store(stack, head + deltas, mask * by_mean)
    scratch.gradients[term.parameter] += by_log_r
    return value
