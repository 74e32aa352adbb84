"""The compiled twin of MCLMC's inner loop, for one chain. It works in place."""

import math

import numpy as np

from ppl_mlp.backends.native import vectors
from ppl_mlp.backends.native.arrays import Doubles, Floats
from ppl_mlp.backends.native.calls import Problem, log_density
from ppl_mlp.backends.native.jit import entry, vectorised
from ppl_mlp.backends.native.vectors import add_product, add_scaled, rescale, squared_norm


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
    problem: Problem,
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
        vectors.copy_rows(saved, point)
        kinetic = _turn(velocity, gradient, scale, half)
        if step % period == 0:
            add_product(position, half, scale, velocity)
            add_scaled(velocity, 1.0, kicks[step // period])
            rescale(velocity, 1 / math.sqrt(squared_norm(velocity)))
            add_product(position, half, scale, velocity)
        else:
            add_product(position, step_size, scale, velocity)
        reached = log_density(problem, position, gradient, 1.0, 1.0)
        error = kinetic + _turn(velocity, gradient, scale, half) - (reached - value[0])
        if abs(error) < divergence:
            errors[step], value[0] = error, reached
        else:
            errors[step] = math.nan
            vectors.copy_rows(point, saved)
            rescale(velocity, -1.0)
