"""Compiled twins of the samplers' inner loops, for one chain. They work in place.

A *point* is a ``(3, dim)`` array of position, gradient and momentum. A block of HMC's or NUTS's
transitions fills the rows of `visited`, each a position and its gradient, and of `records`, each a
log density and then the fields of the sampler's `Info`. Their first rows hold the starting state.
"""

import math

import numpy as np

from ppl_mlp.backends.native import vectors
from ppl_mlp.backends.native.arrays import Doubles, Floats, Table
from ppl_mlp.backends.native.calls import BoundDensity, Steps, at_step, log_density
from ppl_mlp.backends.native.jit import entry, inline, vectorised
from ppl_mlp.backends.native.noise import fill_normal
from ppl_mlp.backends.native.vectors import add_product, copy, copy_rows, squared_norm

_VALUE, _ACCEPTANCE, _DIVERGING, _ENERGY, _STEPS, _DEPTH, _UNFINISHED = range(7)

SUBTREE_VECTORS, SUBTREE_NUMBERS = 5, 3
"""A subtree has its candidate's position and gradient, and then its first and last momentum and the
sum of its momenta. Its numbers are the candidate's log density and energy, and its own log weight.
"""
_FIRST, _LAST, _TOTAL = 2, 3, 4


@vectorised
def _step(density: BoundDensity, point: Floats, stride: Floats, sign: float) -> float:
    position, gradient, momentum = point[0], point[1], point[2]
    add_product(momentum, 0.5 * sign, stride, gradient)
    add_product(position, sign, stride, momentum)
    value = log_density(density, position, gradient, 1.0, 1.0)
    add_product(momentum, 0.5 * sign, stride, gradient)
    return value


@entry
def leapfrog(
    density: BoundDensity, point: Floats, value: Doubles, stride: Floats, steps: int
) -> None:
    for _ in range(steps):
        value[0] = _step(density, point, stride, 1.0)


@vectorised
def _set_stride(stride: Floats, scale: Floats, step_size: float) -> None:
    for i in range(len(stride)):
        stride[i] = step_size * scale[i]


@inline
def _begin(point: Floats, state: Floats, momentum: Floats) -> None:
    copy_rows(point, state)
    copy(point[2], momentum)


@inline
def _energy(value: float, momentum: Floats) -> float:
    total = 0.5 * squared_norm(momentum) - value
    return total if math.isfinite(total) else math.inf


@entry
def hmc_transitions(
    density: BoundDensity,
    visited: Floats,
    records: Doubles,
    stride: Floats,
    scale: Floats,
    planned: Doubles,
    momenta: Floats,
    uniforms: Doubles,
    point: Floats,
    gains: Doubles,
    goal: float,
    steps: int,
    divergence: float,
) -> None:
    surplus = 0.0
    for t in range(len(gains)):
        _set_stride(stride, scale, planned[t] * math.exp(gains[t] * surplus))
        _begin(point, visited[t], momenta[t])
        record, value = records[t + 1], records[t, _VALUE]
        before, reached = _energy(value, momenta[t]), value
        for _ in range(steps):
            reached = _step(density, point, stride, 1.0)
        after = _energy(reached, point[2])
        record[_ACCEPTANCE] = math.exp(min(before - after, 0.0))
        record[_DIVERGING] = after - before > divergence
        accepted = uniforms[t] < record[_ACCEPTANCE]
        record[_VALUE], record[_ENERGY] = (reached, after) if accepted else (value, before)
        copy_rows(visited[t + 1], point[:2] if accepted else visited[t])
        surplus += record[_ACCEPTANCE] - goal


@vectorised
def _join(a: Floats, b: Floats) -> bool:
    """Extend the momenta of subtree `a` by those of `b`, and say whether the two make a U-turn."""
    whole0 = whole1 = early0 = early1 = late0 = late1 = np.float32(0)
    for i in range(a.shape[1]):
        whole = a[_TOTAL, i] + b[_TOTAL, i]
        early, late = a[_TOTAL, i] + b[_FIRST, i], a[_LAST, i] + b[_TOTAL, i]
        whole0, whole1 = whole0 + whole * a[_FIRST, i], whole1 + whole * b[_LAST, i]
        early0, early1 = early0 + early * a[_FIRST, i], early1 + early * b[_FIRST, i]
        late0, late1 = late0 + late * a[_LAST, i], late1 + late * b[_LAST, i]
        a[_LAST, i], a[_TOTAL, i] = b[_LAST, i], whole
    return bool(min(whole0, whole1, early0, early1, late0, late1) <= 0)


@inline
def _merge(trees: Floats, numbers: Doubles, top: int, chance: float) -> bool:
    """Merge subtree ``top + 1`` into `top`, and say whether they make a U-turn.

    Subtree 0 is the whole trajectory so far, against which the new candidate is favoured.
    """
    old, new = numbers[top, 2], numbers[top + 1, 2]
    ratio = math.exp(-abs(new - old))
    numbers[top, 2] = max(old, new) + math.log1p(ratio)
    if chance * (1 + ratio if top else 1.0) < (1.0 if new > old else ratio):
        copy_rows(trees[top], trees[top + 1, :2])
        numbers[top, 0], numbers[top, 1] = numbers[top + 1, 0], numbers[top + 1, 1]
    return _join(trees[top], trees[top + 1])


@inline
def _plant(tree: Floats, numbers: Doubles, point: Floats, value: float, initial: float) -> float:
    """Make a subtree of one point, and return its log weight, given the `initial` energy."""
    copy_rows(tree, point)
    copy(tree[_LAST], point[2])
    copy(tree[_TOTAL], point[2])
    energy = _energy(value, point[2])
    numbers[0], numbers[1], numbers[2] = value, energy, initial - energy
    return initial - energy


@entry
def nuts_transitions(
    density: BoundDensity,
    visited: Floats,
    records: Doubles,
    stride: Floats,
    scale: Floats,
    planned: Doubles,
    momenta: Floats,
    uniforms: Doubles,
    ends: Floats,
    trees: Floats,
    numbers: Doubles,
    gains: Doubles,
    goal: float,
    divergence: float,
) -> None:
    """`ends` is room for two points, and `trees` and `numbers` for a stack of subtrees."""
    surplus, left, right = 0.0, ends[0], ends[1]
    for t in range(len(gains)):
        _set_stride(stride, scale, planned[t] * math.exp(gains[t] * surplus))
        _begin(left, visited[t], momenta[t])
        copy_rows(right, left)
        initial = _energy(records[t, _VALUE], momenta[t])
        _plant(trees[0], numbers[0], left, records[t, _VALUE], initial)
        steps, depth, accepted, growing, diverged = 0, 0, 0.0, True, False
        while growing and depth < uniforms.shape[1]:
            edge, sign = (right, 1.0) if uniforms[t, depth, 0] < 0.5 else (left, -1.0)
            copy(trees[0, _FIRST], (left if sign > 0 else right)[2])
            copy(trees[0, _LAST], edge[2])
            top = leaf = 0
            while growing and leaf < 1 << depth:
                top, value = top + 1, _step(density, edge, stride, sign)
                gain = _plant(trees[top], numbers[top], edge, value, initial)
                accepted += math.exp(min(gain, 0.0))
                diverged = -gain > divergence
                growing, height = not diverged, 0
                while growing and leaf >> height & 1:
                    growing = not _merge(trees, numbers, top - 1, uniforms[t, height, 2])
                    top, height = top - 1, height + 1
                leaf += 1
            growing = growing and not _merge(trees, numbers, 0, uniforms[t, depth, 1])
            steps, depth = steps + leaf, depth + 1
        copy_rows(visited[t + 1], trees[0, :2])
        record = records[t + 1]
        record[_VALUE], record[_ENERGY] = numbers[0, 0], numbers[0, 1]
        record[_ACCEPTANCE], record[_DIVERGING] = accepted / steps, diverged
        record[_STEPS], record[_DEPTH], record[_UNFINISHED] = steps, depth, growing
        surplus += record[_ACCEPTANCE] - goal


@vectorised
def _turn(velocity: Floats, gradient: Floats, scale: Floats, time: float) -> float:
    """Bend the velocity towards the gradient, and return the change in kinetic energy."""
    squares = along = speed = 0.0
    for i in range(len(velocity)):
        force, moving = np.float64(gradient[i] * scale[i]), np.float64(velocity[i])
        squares += force * force
        along += force * moving
        speed += moving * moving
    norm, speed, freedom = math.sqrt(squares) + 1e-30, math.sqrt(speed), len(velocity) - 1
    cosine, rapidity = along / (norm * speed), time * norm / freedom
    decay = math.exp(-rapidity)
    total = 1 + cosine + (1 - cosine) * decay**2
    pull = np.float32((1 - decay) * (1 + decay + cosine * (1 - decay)) / (total * norm))
    keep = np.float32(2 * decay / (total * speed))
    for i in range(len(velocity)):
        velocity[i] = keep * velocity[i] + pull * gradient[i] * scale[i]
    return freedom * (rapidity + math.log(0.5 * total))


@entry
def isokinetic_steps(
    density: BoundDensity,
    point: Floats,
    saved: Floats,
    value: Doubles,
    errors: Doubles,
    scale: Floats,
    step_size: float,
    kicks: Floats,
    period: int,
    divergence: float,
) -> None:
    """`point` holds position, gradient and velocity."""
    position, gradient, velocity = point[0], point[1], point[2]
    half = 0.5 * step_size
    for step in range(len(errors)):
        copy_rows(saved, point)
        kinetic = _turn(velocity, gradient, scale, half)
        if step % period == 0:
            add_product(position, half, scale, velocity)
            vectors.add_scaled(velocity, 1.0, kicks[step // period])
            vectors.rescale(velocity, 1 / math.sqrt(squared_norm(velocity)))
            add_product(position, half, scale, velocity)
        else:
            add_product(position, step_size, scale, velocity)
        reached = log_density(density, position, gradient, 1.0, 1.0)
        error = kinetic + _turn(velocity, gradient, scale, half) - (reached - value[0])
        if abs(error) < divergence:
            errors[step], value[0] = error, reached
        else:
            errors[step] = math.nan
            copy_rows(point, saved)
            vectors.rescale(velocity, -1.0)


@vectorised
def _baoab(
    packed: Floats,
    stride: Floats,
    extra_variance: Floats,
    noise: Floats,
    kick: float,
    size: float,
    kept: Floats,
) -> float:
    """Take one step, and return the sum of the squared momenta."""
    position, momentum, gradient, squares = packed[0], packed[1], packed[2], packed[3]
    half, one, total = np.float32(size / 2), np.float32(1), np.float32(0)
    for i in range(len(position)):
        squares[i] += gradient[i] * gradient[i]
        before = momentum[i] + np.float32(kick) * stride[i] * gradient[i]
        variance = (one - kept[i]) * (one + kept[i])
        spread = math.sqrt(variance + np.float32(size * size) * extra_variance[i])
        momentum[i] = kept[i] * before + spread * noise[i]
        position[i] += half * stride[i] * (before + momentum[i])
        total += momentum[i] * momentum[i]
    return float(total)


@entry
def langevin_steps(
    density: BoundDensity,
    steps: Steps,
    packed: Floats,
    stride: Floats,
    extra_variance: Floats,
    work: Floats,
    values: Doubles,
    temperatures: Doubles,
    seeds: Table,
    sizes: Doubles,
    kept: Floats,
    lookahead: float,
) -> None:
    """`work` has room for a position and a tile to spare."""
    for step in range(steps.start, steps.stop):
        size, ahead = sizes[step], work[: len(stride)]
        copy(ahead, packed[0])
        add_product(ahead, lookahead * size, stride, packed[1])
        values[step] = log_density(at_step(density, steps, step), ahead, packed[2], 1.0, 1.0)
        fill_normal(work, seeds[step, 0])
        kick = size if step else size / 2
        total = _baoab(packed, stride, extra_variance, work, kick, size, kept)
        temperatures[step] = total / len(stride)
