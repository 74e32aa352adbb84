"""Compiled twins of the optimisers' inner loops, for one chain. They work in place."""

import math

import numpy as np
from numba import uint64

from ppl_mlp.backends.native.arrays import Doubles, Floats, Table
from ppl_mlp.backends.native.calls import BoundDensity, Steps, at_step, log_density
from ppl_mlp.backends.native.elementary import log, sigmoid, softplus
from ppl_mlp.backends.native.jit import entry, vectorised
from ppl_mlp.backends.native.noise import fill_normal, fill_uniform
from ppl_mlp.backends.native.simd import TILE, load, store
from ppl_mlp.backends.native.vectors import add_product, add_scaled, copy, rescale, summed
from ppl_mlp.inference.ivon import LONGEST_STEP, MOMENTUM
from ppl_mlp.inference.optim.lbfgs import LEAST_GAIN, MEMORY, SHRINKAGE, TRIES


@vectorised
def _adam(state: Floats, gradient: Floats, rate: float, decays: tuple[float, float]) -> None:
    parameters, mean, square = state[0], state[1], state[2]
    fresh_mean, fresh_square = np.float32(1 - decays[0]), np.float32(1 - decays[1])
    for i in range(len(gradient)):
        slope = gradient[i] if abs(gradient[i]) < np.float32(np.inf) else np.float32(0)
        mean[i] += fresh_mean * (slope - mean[i])
        square[i] += fresh_square * (slope * slope - square[i])
        parameters[i] += np.float32(rate) * mean[i] / (math.sqrt(square[i]) + np.float32(1e-8))


@entry
def adam_steps(
    density: BoundDensity,
    steps: Steps,
    state: Floats,
    gradient: Floats,
    values: Doubles,
    moving: Floats,
    rates: Doubles,
    decays: tuple[float, float],
) -> None:
    for step in range(steps.start, steps.stop):
        values[step] = log_density(at_step(density, steps, step), state[0], gradient, 1.0, 1.0)
        for i in range(len(gradient)):
            gradient[i] *= moving[i]
        _adam(state, gradient, rates[step], decays)


@entry
def elbo_steps(
    density: BoundDensity,
    steps: Steps,
    state: Floats,
    work: Floats,
    values: Doubles,
    seeds: Table,
    rates: Doubles,
    kl_weights: Doubles,
    decays: tuple[float, float],
) -> None:
    """`work` has seven rows, each with room for twice the dimension and a tile to spare."""
    samples, dim = seeds.shape[1], state.shape[1] // 2
    eps = work[6][: dim + TILE - 1]
    mu, rho, share = state[0][:dim], state[0][dim:], np.float32(1 / samples)
    sd, log_sd, rising = work[0], work[1], work[2]
    position, gradient, slopes = work[3][:dim], work[4][:dim], work[5][: 2 * dim]
    by_mu, by_rho = slopes[:dim], slopes[dim:]
    for step in range(steps.start, steps.stop):
        copy(sd[:dim], rho)
        _softplus(sd, log_sd, rising, dim)
        minibatch, kl_weight = at_step(density, steps, step), kl_weights[step]
        value = kl_weight * (summed(log_sd[:dim]) + 0.5 * dim * math.log(2 * math.pi * math.e))
        for i in range(dim):
            by_mu[i], by_rho[i] = 0.0, np.float32(kl_weight) * rising[i] / sd[i]
        for sample in range(samples):
            fill_normal(eps, seeds[step, sample])
            for i in range(dim):
                position[i] = mu[i] + sd[i] * eps[i]
            value += log_density(minibatch, position, gradient, kl_weight, 1.0) / samples
            for i in range(dim):
                by_mu[i] += share * gradient[i]
                by_rho[i] += share * gradient[i] * eps[i] * rising[i]
        values[step] = value
        _adam(state, slopes, rates[step], decays)


@vectorised
def _softplus(values: Floats, logs: Floats, slopes: Floats, count: int) -> None:
    """Replace `values` by their softplus, and give its logarithm and its slope."""
    for at in range(0, count, TILE):
        x = load(values, at)
        result = softplus(x)
        store(values, at, result)
        store(logs, at, log(result))
        store(slopes, at, sigmoid(x))


@entry
def dropout_steps(
    density: BoundDensity,
    steps: Steps,
    state: Floats,
    work: Floats,
    values: Doubles,
    seeds: Table,
    sources: Table,
    chances: Floats,
    gaussian: bool,
    moving: Floats,
    rates: Doubles,
    decays: tuple[float, float],
) -> None:
    """`work` has five rows, each with room for the dimension, or for the units and a tile."""
    dim, units = state.shape[1], work[0][: len(chances) + TILE - 1]
    mask, position, gradient, by_prior = work[1][:dim], work[2][:dim], work[3][:dim], work[4][:dim]
    no_rows = BoundDensity(density.function, density.context, density.data, 0, density.weight)
    for step in range(steps.start, steps.stop):
        _fill_factors(units, seeds[step], chances, gaussian)
        for i in range(dim):
            mask[i] = units[uint64(sources[i])]
        for i in range(dim):
            position[i] = state[0, i] * mask[i]
        values[step] = log_density(at_step(density, steps, step), position, gradient, 0.0, 1.0)
        values[step] += log_density(no_rows, state[0], by_prior, 1.0, 0.0)
        for i in range(dim):
            gradient[i] = (gradient[i] * mask[i] + by_prior[i]) * moving[i]
        _adam(state, gradient, rates[step], decays)


@vectorised
def _fill_factors(units: Floats, seed: int, chances: Floats, gaussian: bool) -> None:
    one = np.float32(1)
    if gaussian:
        fill_normal(units, seed)
        for i in range(len(chances)):
            units[i] = one + units[i] * math.sqrt(chances[i] / (one - chances[i]))
    else:
        fill_uniform(units, seed)
        for i in range(len(chances)):
            units[i] = np.float32(units[i] >= chances[i]) / (one - chances[i])


@entry
def ivon_steps(
    density: BoundDensity,
    steps: Steps,
    state: Floats,
    work: Floats,
    values: Doubles,
    seeds: Table,
    schedule: Doubles,
    widest: Floats,
    weight: float,
) -> None:
    """`work` has three rows, each with room for the dimension and a tile."""
    dim = state.shape[1]
    eps, position, gradient = work[0][: dim + TILE - 1], work[1][:dim], work[2][:dim]
    for step in range(steps.start, steps.stop):
        fill_normal(eps, seeds[step, 0])
        for i in range(dim):
            position[i] = state[0, i] + state[1, i] * eps[i]
        values[step] = log_density(at_step(density, steps, step), position, gradient, 1.0, weight)
        _ivon(state, gradient, eps, schedule[step], widest)


@vectorised
def _ivon(state: Floats, gradient: Floats, eps: Floats, now: Doubles, widest: Floats) -> None:
    mean, sd, momentum = state[0], state[1], state[2]
    rate, forgotten, correction = np.float32(now[0]), np.float32(1 - now[1]), np.float32(now[2])
    one, longest = np.float32(1), np.float32(LONGEST_STEP)
    for i in range(len(gradient)):
        slope = gradient[i] if abs(gradient[i]) < np.float32(np.inf) else np.float32(0)
        momentum[i] += np.float32(1 - MOMENTUM) * (slope - momentum[i])
        d = one + min(max(-forgotten * (slope * eps[i] * sd[i] + one), -one), one)
        sd[i] = min(sd[i] / math.sqrt(np.float32(0.5) * (d * d + one)), widest[i])
        mean[i] += rate * sd[i] * min(max(momentum[i] * sd[i] * correction, -longest), longest)


@entry
def sgd_steps(
    density: BoundDensity,
    steps: Steps,
    position: Floats,
    gradient: Floats,
    iterates: Floats,
    rates: Floats,
    gap: int,
) -> None:
    for step in range(steps.start, steps.stop):
        log_density(at_step(density, steps, step), position, gradient, 1.0, 1.0)
        add_product(position, 1.0, rates, gradient)
        copy(iterates[step // gap], position)


@entry
def lbfgs_steps(
    density: BoundDensity,
    position: Floats,
    work: Floats,
    pairs: Floats,
    numbers: Doubles,
    moving: Floats,
    steps: int,
) -> None:
    """`work` has four rows, and `pairs` is a ring of ``(MEMORY, 2, dim)``.

    `numbers` has three rows of `MEMORY`. The last begins with a count of the gradients taken.
    """
    gradient, step, trial, slope = work[0], work[1], work[2], work[3]
    curvatures, shares, taken = numbers[0], numbers[1], numbers[2]
    value, stored = log_density(density, position, gradient, 1.0, 1.0), 0
    for i in range(len(gradient)):
        gradient[i] *= moving[i]
    scale, taken[0] = 1 / math.sqrt(_dot(gradient, gradient)), 1
    for _ in range(steps):
        copy(step, gradient)
        oldest = max(0, stored - MEMORY)
        for number in range(stored - 1, oldest - 1, -1):
            at = number % MEMORY
            shares[at] = _dot(pairs[at, 0], step) / curvatures[at]
            add_scaled(step, -shares[at], pairs[at, 1])
        rescale(step, scale)
        for number in range(oldest, stored):
            at = number % MEMORY
            add_scaled(step, shares[at] - _dot(pairs[at, 1], step) / curvatures[at], pairs[at, 0])
        for _ in range(TRIES):
            for i in range(len(trial)):
                trial[i] = position[i] + step[i]
            reached = log_density(density, trial, slope, 1.0, 1.0)
            taken[0] += 1
            if reached > value + LEAST_GAIN * abs(_dot(gradient, step)):
                value = reached
                break
            rescale(step, SHRINKAGE)
        else:
            return
        copy(position, trial)
        change = trial
        for i in range(len(gradient)):
            change[i] = gradient[i] - slope[i] * moving[i]
            gradient[i] = slope[i] * moving[i]
        curvature = _dot(step, change)
        if curvature > 0:
            at, stored = stored % MEMORY, stored + 1
            copy(pairs[at, 0], step)
            copy(pairs[at, 1], change)
            curvatures[at], scale = curvature, curvature / _dot(change, change)


@vectorised
def _dot(a: Floats, b: Floats) -> float:
    total = np.float32(0)
    for i in range(len(a)):
        total += a[i] * b[i]
    return float(total)
