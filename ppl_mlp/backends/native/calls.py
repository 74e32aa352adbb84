"""Calling any kernel through one signature, so that each inner loop is compiled only once.

A kernel's ``log_density(context, data, tiles, position, gradient, prior_weight, weight)`` takes
pointers. It returns ``prior_weight * log prior + weight * log likelihood``, for `tiles` tiles of
rows, and overwrites the gradient. It is called by Numba's own convention, in which an exception
reaches the caller. A C callback would print the exception, and return 0.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ppl_mlp.backends.native.arrays import Reals, Table
from ppl_mlp.backends.native.jit import address_of, entry, inline
from ppl_mlp.backends.native.simd import TILE
from ppl_mlp.rows import Rows


class Kernel(Protocol):
    """A compiled log density, with its tables."""

    path: str
    log_density: Callable[..., float]
    row_dtype: Any
    row_cost: int
    """The time that a row takes, as the number of weights of a network that is as slow."""

    def context(self) -> Any:
        """Return the kernel's tables, and fresh working memory for one thread."""

    def can_pack(self, batch: Rows) -> bool:
        """Say whether the kernel, which was built for other rows, can take these too."""

    def pack(self, batch: Rows, call: Callable[..., object]) -> Reals:
        """Return the rows as ``(tiles, columns, TILE)``. `call` runs any compiled function."""


class BoundDensity(NamedTuple):
    """A kernel with all that it needs besides the position. The first three are addresses."""

    function: int
    context: int
    data: int
    tiles: int
    weight: float
    """This multiplies the weight of the log likelihood, to temper it."""


@intrinsic
def call_at(_: Any, address: Any, arguments: Any) -> Any:
    """Call a function that returns a float, and was compiled for just these types of arguments.

    An integer address may stand for a pointer.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        real, convention, kinds = types.float64, context.call_conv, tuple(signature.args[1])
        callee = builder.inttoptr(args[0], convention.get_function_type(real, kinds).as_pointer())
        values = cgutils.unpack_tuple(builder, args[1])
        status, value = convention.call_function(builder, callee, real, kinds, values)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return value

    return types.float64(types.int64, arguments), emit


@inline
def log_density(
    density: BoundDensity, position: Reals, gradient: Reals, prior_weight: float, weight: float
) -> float:
    """Call the kernel on contiguous arrays."""
    function, context, data, tiles, own_weight = density
    at, out = position.ctypes.data, gradient.ctypes.data
    weights = np.float64(prior_weight), own_weight * weight
    return call_at(function, (context, data, tiles, at, out, *weights))


@intrinsic
def as_array(_: Any, pointer: Any, size: Any) -> Any:
    """Do what `numba.carray` does, which needs the reference counting that kernels turn off."""
    kind = types.Array(pointer.dtype, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        step = context.get_constant(types.intp, pointer.dtype.bitwidth // 8)
        context.populate_array(
            array, data=args[0], shape=[args[1]], strides=[step], itemsize=step, meminfo=None
        )
        return array._getvalue()

    return kind(pointer, types.intp), emit


@entry
def evaluate(
    density: BoundDensity, position: Reals, gradient: Reals, prior_weight: float, weight: float
) -> float:
    return log_density(density, position, gradient, prior_weight, weight)


@intrinsic
def _store(_: Any, address: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[1], builder.inttoptr(args[0], args[1].type.as_pointer()))
        return context.get_dummy_value()

    return types.none(address, value), emit


@entry
def _pin(address: int, context: Any) -> None:
    _store(address, context)


class Pinned:
    """A kernel's `context`, laid out at an `address` that stays valid while this lives."""

    def __init__(self, context: Any) -> None:
        self.context, self._memory = context, np.zeros(_MOST_FIELDS, np.int64)
        self.address = self._memory.ctypes.data
        _pin(self.address, context)


_MOST_FIELDS = 512
"""The 64-bit words kept for a context: ample for twenty arrays of seven words each."""


def compile_density(kernel: Kernel, context: Any, dtype: Any) -> int:
    """Return the address of the kernel's machine code, for positions of a NumPy `dtype`."""
    rows, vector = (types.CPointer(numba.from_dtype(each)) for each in (kernel.row_dtype, dtype))
    pointer, real = types.CPointer(numba.typeof(context)), types.float64
    signature = real(pointer, rows, types.int64, vector, vector, real, real)
    return address_of(kernel.log_density, signature)


def compile_quadratic(context: Any) -> int:
    """Return the address of `_with_quadratic_prior`. It passes the rows' address on, unread."""
    kind, real, whole = numba.typeof(context), types.float64, types.int64
    vector = types.CPointer(kind[2].dtype)
    signature = real(types.CPointer(kind), whole, whole, vector, vector, real, real)
    return address_of(_with_quadratic_prior, signature)


def _with_quadratic_prior(
    context: Any, data: int, tiles: int, at: Any, out: Any, prior_weight: float, weight: float
) -> float:
    """Evaluate any kernel's likelihood under a `Quadratic` prior, as a kernel that loops can call.

    `context` holds the addresses of the kernel and of its context, and then the prior's arrays.
    """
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


class Steps(NamedTuple):
    """The steps that one call of a loop takes. Later calls go on from its arrays."""

    start: int
    stop: int
    stride: int
    """The bytes from one step's rows to the next one's, or 0 if each step reads all the rows."""


@inline
def at_step(density: BoundDensity, steps: Steps, step: int) -> BoundDensity:
    data = density.data + (step - steps.start) * steps.stride
    return BoundDensity(density.function, density.context, data, density.tiles, density.weight)


@entry
def gather(table: Reals, rows: Table, into: Reals) -> None:
    """Copy ``(steps, size)`` `rows` of `table` into ``(steps, tiles, columns, TILE)``."""
    for step in range(rows.shape[0]):
        for i in range(rows.shape[1]):
            row, tile = table[rows[step, i]], into[step, i // TILE]
            for column in range(len(row)):
                tile[column, i % TILE] = row[column]
