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
def log_density(
    _: Any, density: Any, position: Any, gradient: Any, prior_weight: Any, weight: Any
) -> Any:
    """Call the kernel on contiguous arrays."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function, *leading, own = (builder.extract_value(args[0], i) for i in range(5))
        arrays = [context.make_array(signature.args[i])(context, builder, args[i]) for i in (1, 2)]
        pointers = [builder.inttoptr(each, cgutils.voidptr_t) for each in leading[:2]]
        vectors = [builder.bitcast(each.data, cgutils.voidptr_t) for each in arrays]
        values = [*pointers, leading[2], *vectors, args[3], builder.fmul(own, args[4])]
        pointer, real = types.voidptr, types.float64
        kinds = (pointer, pointer, types.int64, pointer, pointer, real, real)
        return _emit_call(context, builder, function, kinds, values)

    return types.float64(density, position, gradient, types.float64, types.float64), emit


@intrinsic
def call_at(_: Any, address: Any, arguments: Any) -> Any:
    """Call a function that returns a float, and was compiled for just these types of arguments."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = cgutils.unpack_tuple(builder, args[1])
        return _emit_call(context, builder, args[0], tuple(signature.args[1]), values)

    return types.float64(types.int64, arguments), emit


def _emit_call(context: Any, builder: Any, address: Any, kinds: Any, values: Any) -> Any:
    real, convention = types.float64, context.call_conv
    callee = builder.inttoptr(address, convention.get_function_type(real, kinds).as_pointer())
    status, value = convention.call_function(builder, callee, real, kinds, values)
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)
    return value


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
