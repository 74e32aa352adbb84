"""Compiled twins of HMC's and NUTS's inner loops, for one chain. They work in place.

A *point* is a ``(3, dim)`` array of position, gradient and momentum.
"""

import math

import numpy as np

from ppl_mlp.backends.native.arrays import Doubles, Floats
from ppl_mlp.backends.native.calls import Problem, log_density
from ppl_mlp.backends.native.jit import entry, vectorised
from ppl_mlp.backends.native.vectors import add_product, add_scaled, copy, copy_rows, squared_norm

POINTS = 4
"""The points that `nuts_tree` needs: the chosen one, both ends of the tree, and a candidate."""


@vectorised
def _step(problem: Problem, point: Floats, stride: Floats, sign: float) -> float:
    position, gradient, momentum = point[0], point[1], point[2]
    add_product(momentum, 0.5 * sign, stride, gradient)
    add_product(position, sign, stride, momentum)
    value = log_density(problem, position, gradient, 1.0, 1.0)
    add_product(momentum, 0.5 * sign, stride, gradient)
    return value


@entry
def leapfrog(problem: Problem, point: Floats, value: Doubles, stride: Floats, steps: int) -> None:
    for _ in range(steps):
        value[0] = _step(problem, point, stride, 1.0)


@vectorised
def _join(a: Floats, b: Floats) -> bool:
    """Extend the span `a` by `b`, and say whether the two make a U-turn.

    A span of a trajectory is its first momentum, its last momentum, and the sum of its momenta.
    """
    whole0 = whole1 = early0 = early1 = late0 = late1 = np.float32(0)
    for i in range(a.shape[1]):
        whole, early, late = a[2, i] + b[2, i], a[2, i] + b[0, i], a[1, i] + b[2, i]
        whole0, whole1 = whole0 + whole * a[0, i], whole1 + whole * b[1, i]
        early0, early1 = early0 + early * a[0, i], early1 + early * b[0, i]
        late0, late1 = late0 + late * a[1, i], late1 + late * b[1, i]
    copy(a[1], b[1])
    add_scaled(a[2], 1.0, b[2])
    return bool(min(whole0, whole1, early0, early1, late0, late1) <= 0)


@vectorised
def _log_add(a: float, b: float) -> float:
    return max(a, b) + math.log1p(math.exp(-abs(a - b)))


@entry
def nuts_tree(
    problem: Problem,
    points: Floats,
    value: Doubles,
    spans: Floats,
    results: Doubles,
    stride: Floats,
    doublings: Doubles,
    leaves: Doubles,
    divergence: float,
) -> None:
    """All `points` start as the current one. `spans` is room for a stack of `_join`'s spans."""
    chosen, left, right, candidate = points[0], points[1], points[2], points[3]
    copy(spans[0, 2], chosen[2])
    initial = 0.5 * squared_norm(chosen[2]) - value[0]
    steps = depth = accepted = log_weight = candidate_value = 0.0
    growing, diverged = True, False
    for level in range(len(doublings)):
        edge, sign = (right, 1.0) if doublings[level, 0] < 0.5 else (left, -1.0)
        momentum, sub_weight, top = edge[2], -math.inf, 0
        copy(spans[0, 0], (left if sign > 0 else right)[2])
        copy(spans[0, 1], momentum)
        depth += 1
        for leaf in range(1 << level):
            reached = _step(problem, edge, stride, sign)
            gain = initial + reached - 0.5 * squared_norm(momentum)
            steps += 1
            if not -divergence <= gain < math.inf:
                growing, diverged = False, True
                break
            accepted += math.exp(min(gain, 0.0))
            sub_weight = _log_add(sub_weight, gain)
            if leaves[(1 << level) + leaf] < math.exp(gain - sub_weight):
                copy_rows(candidate, edge)
                candidate_value = reached
            top, waiting = top + 1, leaf
            for part in range(3):
                copy(spans[top, part], momentum)
            while waiting & 1 and growing:
                top, waiting = top - 1, waiting >> 1
                growing = not _join(spans[top], spans[top + 1])
            if not growing:
                break
        if growing and doublings[level, 1] < math.exp(sub_weight - log_weight):
            copy_rows(chosen, candidate)
            value[0] = candidate_value
        log_weight = _log_add(log_weight, sub_weight)
        growing = growing and not _join(spans[0], spans[1])
        if not growing:
            break
    results[0], results[1], results[2] = steps, depth, accepted
    results[3], results[4] = diverged, growing
    results[5] = 0.5 * squared_norm(chosen[2]) - value[0]
