"""Steps between a network's heads and a likelihood's function, and their chain rules.

Each forward step overwrites the head that the function reads. Its backward step then turns the
delta that the function stored into the deltas of the network's own heads.
"""

import math

from ppl_mlp.backends.fused.plan import ABSENT
from ppl_mlp.backends.native import elementary
from ppl_mlp.backends.native.arrays import Floats, Record
from ppl_mlp.backends.native.elementary import absolute, exp, log, sigmoid, softplus
from ppl_mlp.backends.native.jit import inline, kernel
from ppl_mlp.backends.native.simd import TILE, Tile, fill, if_equal, if_less, load, store, total
from ppl_mlp.likelihoods.hurdle import LARGEST_LOG_EVENTS


@inline
def target(term: Record, stack: Floats, tile: int, present: int) -> tuple[Tile, Tile]:
    """Return the targets and the rows' weights, which are 0 where a target is missing."""
    y, mask = load(stack, tile + term.target * TILE), load(stack, tile + present)
    return if_less(y, math.inf, y, 0.0), if_less(y, math.inf, mask, 0.0)


@inline
def _excess(term: Record, head: Tile) -> Tile:
    """Return how far the log mean lies outside the range in which the link is exact."""
    log_mean = head * term.spread + term.log_baseline
    below = if_less(log_mean, term.low, log_mean - term.low, 0.0)
    return if_less(term.high, log_mean, log_mean - term.high, below)


@kernel
def limit(term: Record, stack: Floats, starts: range) -> None:
    """Apply `likelihoods.positive.limited` to the head."""
    for tile in starts:
        head = load(stack, tile + term.head * TILE)
        excess = _excess(term, head)
        kept = elementary.log1p(absolute(excess))
        edge = if_less(0.0, excess, term.high + kept, term.low - kept)
        limited = if_equal(excess, 0.0, head, (edge - term.log_baseline) * (1 / term.spread))
        store(stack, tile + term.head * TILE, limited)


@kernel
def limit_backward(term: Record, stack: Floats, starts: range, deltas: int) -> None:
    for tile in starts:
        head = tile + term.head * TILE
        slope = exp(0.0 - absolute(_excess(term, load(stack, head))))
        store(stack, head + deltas, load(stack, head + deltas) * slope)


@inline
def _zeros(term: Record, stack: Floats, tile: int, present: int) -> tuple[Tile, Tile]:
    """Return 1 for each exact zero, and the weights. Hide zeros from the base as if missing."""
    y, mask = target(term, stack, tile, present)
    store(stack, tile + term.target * TILE, if_less(0.0, y, y, math.nan))
    zero = if_less(0.0, y, 0.0, 1.0)
    if term.censored != ABSENT:
        zero = if_equal(load(stack, tile + term.censored * TILE), 0.0, zero, 0.0)
    return zero, mask


@kernel
def hurdle(term: Record, stack: Floats, starts: range, present: int, deltas: int) -> float:
    """Score a hurdle's zeros by their logit."""
    value = 0.0
    for tile in starts:
        head, (zero, mask) = tile + term.hurdle * TILE, _zeros(term, stack, tile, present)
        logit = load(stack, head)
        store(stack, head + deltas, mask * (zero - sigmoid(logit)))
        value += total(mask * (zero * logit - softplus(logit)))
    return value


@inline
def _events(term: Record, head: Tile) -> tuple[Tile, Tile, Tile, Tile, Tile]:
    """Return the expected number of events, its logarithm, and the log probability of any.

    Then come that log probability's slope by the logarithm, and the logarithm's by the `head`.
    """
    free = head + term.log_rate
    log_count = elementary.clamp(free, LARGEST_LOG_EVENTS)
    count = exp(log_count)
    some = elementary.one_less_exp(count)
    slope = if_less(count, 50.0, count * exp(0.0 - count) / some, 0.0)
    return count, log_count, log(some), slope, if_equal(free, log_count, 1.0, 0.0)


@kernel
def events(term: Record, stack: Floats, starts: range, present: int, deltas: int) -> float:
    """Score zeros by the expected number of events, and add that number's share to the size."""
    value = 0.0
    for tile in starts:
        head, size = tile + term.events * TILE, tile + term.head * TILE
        zero, mask = _zeros(term, stack, tile, present)
        count, log_count, log_some, slope, inside = _events(term, load(stack, head))
        value += total(mask * if_less(0.5, zero, 0.0 - count, log_some))
        store(stack, head + deltas, inside * mask * if_less(0.5, zero, 0.0 - count, slope))
        store(stack, size, load(stack, size) + (log_count - log_some) * (1 / term.spread))
    return value


@kernel
def events_backward(term: Record, stack: Floats, starts: range, deltas: int) -> None:
    for tile in starts:
        head, size = tile + term.events * TILE, tile + term.head * TILE
        _, _, _, slope, inside = _events(term, load(stack, head))
        through_size = inside * (1.0 - slope) * (1 / term.spread) * load(stack, size + deltas)
        store(stack, head + deltas, load(stack, head + deltas) + through_size)


@inline
def add_zeros(
    term: Record, stack: Floats, tile: int, deltas: int, side: Tile, mask: Tile, misfit: Tile
) -> tuple[Tile, Tile]:
    """Add a hurdle's odds of a zero to each lower tail of its base, which is ``exp(-misfit)``.

    Those rows were scored as above zero. Returns the new misfit, and the base's share of the sum.
    """
    head = tile + (term.events if term.hurdle == ABSENT else term.hurdle) * TILE
    logit, by_head = load(stack, head), fill(1.0)
    if term.hurdle == ABSENT:
        count, _, log_some, slope, inside = _events(term, logit)
        logit, by_head = 0.0 - count - log_some, (0.0 - count - slope) * inside
    gap = logit + misfit
    zeros = if_less(side, 0.0, sigmoid(gap), 0.0)
    store(stack, head + deltas, load(stack, head + deltas) + mask * zeros * by_head)
    both = if_less(0.0, gap, 0.0 - logit, misfit) - softplus(0.0 - absolute(gap))
    share = if_less(gap, 50.0, sigmoid(0.0 - gap), 0.0)
    return if_less(side, 0.0, both, misfit), if_less(side, 0.0, share, 1.0)
