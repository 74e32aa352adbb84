"""The compiled twin of SGHMC's inner loop, for one chain. It works in place."""

import math

import numpy as np

from ppl_mlp.backends.native.arrays import Doubles, Floats, Table
from ppl_mlp.backends.native.calls import Problem, log_density
from ppl_mlp.backends.native.jit import entry, vectorised
from ppl_mlp.backends.native.minibatches import Steps, at_step
from ppl_mlp.backends.native.noise import fill_normal
from ppl_mlp.backends.native.vectors import add_product, copy


@vectorised
def _baoab(
    packed: Floats,
    stride: Floats,
    extra_variance: Floats,
    noise: Floats,
    kick: float,
    size: float,
    kept: float,
) -> float:
    """Take one step, and return the sum of the squared momenta."""
    position, momentum, gradient, squares = packed[0], packed[1], packed[2], packed[3]
    half, variance, total = np.float32(size / 2), np.float32(1 - kept**2), np.float32(0)
    for i in range(len(position)):
        squares[i] += gradient[i] * gradient[i]
        before = momentum[i] + np.float32(kick) * stride[i] * gradient[i]
        spread = math.sqrt(variance + np.float32(size * size) * extra_variance[i])
        momentum[i] = np.float32(kept) * before + spread * noise[i]
        position[i] += half * stride[i] * (before + momentum[i])
        total += momentum[i] * momentum[i]
    return float(total)


@entry
def langevin_steps(
    problem: Problem,
    steps: Steps,
    packed: Floats,
    stride: Floats,
    extra_variance: Floats,
    work: Floats,
    values: Doubles,
    temperatures: Doubles,
    seeds: Table,
    sizes: Doubles,
    kept: float,
    lookahead: float,
) -> None:
    """`work` has room for a position and a tile to spare."""
    for step in range(steps.start, steps.stop):
        size, ahead = sizes[step], work[: len(stride)]
        copy(ahead, packed[0])
        add_product(ahead, lookahead * size, stride, packed[1])
        values[step] = log_density(at_step(problem, steps, step), ahead, packed[2], 1.0, 1.0)
        fill_normal(work, seeds[step, 0])
        kick = size if step else size / 2
        total = _baoab(packed, stride, extra_variance, work, kick, size, kept)
        temperatures[step] = total / len(stride)
