"""Compiled twins of the optimisers' inner loops, for one chain. They work in place."""

import math

import numpy as np

from ppl_mlp.backends.native.arrays import Doubles, Floats, Table
from ppl_mlp.backends.native.calls import Problem, log_density
from ppl_mlp.backends.native.elementary import log, sigmoid, softplus
from ppl_mlp.backends.native.jit import entry, vectorised
from ppl_mlp.backends.native.minibatches import Steps, at_step
from ppl_mlp.backends.native.noise import fill_normal
from ppl_mlp.backends.native.simd import TILE, load, store
from ppl_mlp.backends.native.vectors import summed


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
    problem: Problem,
    steps: Steps,
    state: Floats,
    gradient: Floats,
    values: Doubles,
    moving: Floats,
    rates: Doubles,
    decays: tuple[float, float],
) -> None:
    for step in range(steps.start, steps.stop):
        values[step] = log_density(at_step(problem, steps, step), state[0], gradient, 1.0, 1.0)
        for i in range(len(gradient)):
            gradient[i] *= moving[i]
        _adam(state, gradient, rates[step], decays)


@entry
def elbo_steps(
    problem: Problem,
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
        for i in range(dim):
            sd[i] = rho[i]
        _softplus(sd, log_sd, rising, dim)
        kl_weight = kl_weights[step]
        value = kl_weight * (summed(log_sd[:dim]) + 0.5 * dim * math.log(2 * math.pi * math.e))
        for i in range(dim):
            by_mu[i], by_rho[i] = 0.0, np.float32(kl_weight) * rising[i] / sd[i]
        for sample in range(samples):
            fill_normal(eps, seeds[step, sample])
            for i in range(dim):
                position[i] = mu[i] + sd[i] * eps[i]
            value += (
                log_density(at_step(problem, steps, step), position, gradient, kl_weight, 1.0)
                / samples
            )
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
