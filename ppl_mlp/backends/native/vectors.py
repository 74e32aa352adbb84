"""Vector arithmetic in place, for loops that may not allocate."""

import numpy as np

from ppl_mlp.backends.native.arrays import Floats
from ppl_mlp.backends.native.jit import vectorised


@vectorised
def copy(into: Floats, values: Floats) -> None:
    for i in range(len(into)):
        into[i] = values[i]


@vectorised
def add_scaled(into: Floats, factor: float, values: Floats) -> None:
    for i in range(len(into)):
        into[i] += np.float32(factor) * values[i]


@vectorised
def add_product(into: Floats, factor: float, a: Floats, b: Floats) -> None:
    for i in range(len(into)):
        into[i] += np.float32(factor) * a[i] * b[i]


@vectorised
def summed(values: Floats) -> float:
    total = 0.0
    for i in range(len(values)):
        total += values[i]
    return total


@vectorised
def squared_norm(values: Floats) -> float:
    total = 0.0
    for i in range(len(values)):
        total += float(np.float64(values[i]) * np.float64(values[i]))
    return total


@vectorised
def copy_rows(into: Floats, rows: Floats) -> None:
    for row in range(len(rows)):
        copy(into[row], rows[row])


@vectorised
def rescale(values: Floats, factor: float) -> None:
    for i in range(len(values)):
        values[i] *= np.float32(factor)
