"""Any kernel's likelihood under a `Quadratic` prior, as a kernel that every loop can call."""

from typing import Any

import numba
from numba import types

from ppl_mlp.backends.native.calls import BoundDensity, as_array, log_density
from ppl_mlp.backends.native.jit import address_of


def compile_quadratic(context: Any) -> int:
    """Return the address of `_with_quadratic_prior`. It passes the rows' address on, unread."""
    kind, real, whole = numba.typeof(context), types.float64, types.int64
    vector = types.CPointer(kind[2].dtype)
    signature = real(types.CPointer(kind), whole, whole, vector, vector, real, real)
    return address_of(_with_quadratic_prior, signature)


def _with_quadratic_prior(
    context: Any, data: int, tiles: int, at: Any, out: Any, prior_weight: float, weight: float
) -> float:
    """`context` holds the addresses of a kernel and of its context, and then the prior's arrays."""
    function, own, centre, slope, pairs, entries = context[0]
    position, gradient = as_array(at, len(centre)), as_array(out, len(centre))
    likelihood = BoundDensity(function, own, data, tiles, 1.0)
    value, log_prior = log_density(likelihood, position, gradient, 0.0, weight), 0.0
    for i in range(len(centre)):
        log_prior += slope[i] * (position[i] - centre[i])
        gradient[i] += prior_weight * slope[i]
    for k in range(len(entries)):
        i, j = pairs[0, k], pairs[1, k]
        pull = entries[k] * (position[j] - centre[j])
        log_prior -= 0.5 * pull * (position[i] - centre[i])
        gradient[i] -= prior_weight * pull
    return value + prior_weight * log_prior
