"""Compiled twins of MCLMC's and SGHMC's inner loops, for one chain. They work in place."""

import math

import numpy as np

from ppl_mlp.backends.native.arrays import Doubles, Floats, Table
from ppl_mlp.backends.native.calls import BoundDensity, Steps, at_step, log_density
from ppl_mlp.backends.native.jit import entry, vectorised
from ppl_mlp.backends.native.noise import fill_normal
from ppl_mlp.backends.native.vectors import (
    add_product,
    add_scaled,
    copy,
    copy_rows,
    rescale,
    squared_norm,
)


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
            add_scaled(velocity, 1.0, kicks[step // period])
            rescale(velocity, 1 / math.sqrt(squared_norm(velocity)))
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
            rescale(velocity, -1.0)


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
