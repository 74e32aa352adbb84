"""A vector type for Numba: `TILE` single-precision numbers that live in registers.

Numba's own loops reload their accumulators from memory, and its `np.dot` is only as fast as the
BLAS that SciPy ships. Explicit vectors avoid both. A tile spans `PARTS` hardware registers of
`LANES` numbers, and takes ``+ - * /`` with tiles and scalars. LLVM lowers it for any processor.

Each operation below emits LLVM instructions through `builder`, which callers do not pass.
Nothing here checks an index.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, config
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

Tile = Any
"""For annotations only: a tile exists in compiled code alone."""

Value = Any
Builder = Any


def _register_shape() -> tuple[int, int]:
    """Four tiles of accumulators take half of the vector registers."""
    features = config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten()
    if "+avx512f" in features:
        return 16, 4
    return (8, 2) if "+avx" in features else (4, 4)


LANES, PARTS = _register_shape()
TILE = LANES * PARTS

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_VECTOR, _BITS = ir.VectorType(_FLOAT, TILE), ir.VectorType(_INT, TILE)


class _TileType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"tile{TILE}")


@register_model(_TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_TILE = _TileType()


def _pick(builder: Builder, a: Value, b: Value, indices: Iterable[int]) -> Value:
    mask = list(indices)
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_INT, len(mask)), mask))


def _coerce(context: Any, builder: Builder, kind: str, given: Any, value: Value) -> Value:
    if kind == "array":
        return context.make_array(given)(context, builder, value).data
    if kind == "index":
        return context.cast(builder, value, given, types.intp)
    if given == _TILE:
        return value
    return _broadcast(builder, context.cast(builder, value, given, types.float32))


def _broadcast(builder: Builder, scalar: Value) -> Value:
    first = builder.insert_element(ir.Constant(_VECTOR, None), scalar, _INT(0))
    return _pick(builder, first, first, [0] * TILE)


def _operation(
    kinds: str, returns: Any = _TILE, symbol: Any = None
) -> Callable[[Callable[..., Value]], Any]:
    """Let compiled code call an emitter, by its name or as the operator `symbol`.

    `kinds` lists its arguments: a float32 ``array``, an ``index``, or a ``tile`` or scalar.
    """

    def define(emit: Callable[..., Value]) -> Any:
        class Typing(AbstractTemplate):
            key = staticmethod(symbol or emit)

            def generic(self, args: Any, options: Any) -> Any:
                return returns(*args) if symbol is None or _TILE in args else None

        def lower(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
            given = zip(kinds.split(), signature.args, args, strict=True)
            result = emit(builder, *(_coerce(context, builder, *arg) for arg in given))
            return context.get_dummy_value() if returns == types.none else result

        infer_global(Typing.key, types.Function(Typing))
        mixed = [(_TILE, _TILE), (_TILE, types.Number), (types.Number, _TILE)]
        for arguments in mixed if symbol else [(types.VarArg(types.Any),)]:
            lower_builtin(symbol or emit, *arguments)(lower)
        return emit

    return define


def _arithmetic(instruction: str, *symbols: Any) -> None:
    for symbol in symbols:
        _operation("tile tile", symbol=symbol)(
            lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])
        )


_arithmetic("fadd", operator.add, operator.iadd)
_arithmetic("fsub", operator.sub, operator.isub)
_arithmetic("fmul", operator.mul, operator.imul)
_arithmetic("fdiv", operator.truediv)


def _address(builder: Builder, array: Value, index: Value, width: int) -> Value:
    return builder.bitcast(builder.gep(array, [index]), ir.VectorType(_FLOAT, width).as_pointer())


@_operation("tile")
def fill(builder: Builder, value: Value) -> Value:
    """Return a tile of one number."""
    return value


@_operation("array index")
def fill_from(builder: Builder, array: Value, index: Value) -> Value:
    """Return a tile of ``array[index]``."""
    return _broadcast(builder, builder.load(builder.gep(array, [index])))


@_operation("array index")
def load(builder: Builder, array: Value, index: Value) -> Value:
    return builder.load(_address(builder, array, index, TILE), align=4)


@_operation("array index tile", returns=types.none)
def store(builder: Builder, array: Value, index: Value, tile: Value) -> None:
    builder.store(tile, _address(builder, array, index, TILE), align=4)


@_operation("array index array index", returns=types.none)
def add_register(builder: Builder, into: Value, at: Value, values: Value, index: Value) -> None:
    """Add `LANES` numbers of `values` to those of `into`."""
    here, there = _address(builder, into, at, LANES), _address(builder, values, index, LANES)
    builder.store(builder.fadd(*(builder.load(p, align=4) for p in (here, there))), here, align=4)


@_operation("array index index")
def load_parts(builder: Builder, array: Value, index: Value, stride: Value) -> Value:
    """Return a tile whose register p holds the `LANES` numbers at ``index + p * stride``."""
    starts = [builder.add(index, builder.mul(stride, stride.type(p))) for p in range(PARTS)]
    parts = [builder.load(_address(builder, array, start, LANES), align=4) for start in starts]
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [_pick(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
    return parts[0]


def _fold(builder: Builder, tile: Value, groups: int) -> Value:
    """Sum `groups` equal runs of a tile, by adding the halves of each run to each other."""
    while (count := tile.type.count) > groups:
        half = count // groups // 2
        low, high = ([i for i in range(count) if i // half % 2 == side] for side in (0, 1))
        tile = builder.fadd(_pick(builder, tile, tile, low), _pick(builder, tile, tile, high))
    return tile


@_operation("tile", returns=types.UniTuple(types.float32, PARTS))
def part_sums(builder: Builder, tile: Value) -> Value:
    """Return the sum of each register."""
    sums, result = _fold(builder, tile, PARTS), ir.Constant(ir.ArrayType(_FLOAT, PARTS), None)
    for part in range(PARTS):
        result = builder.insert_value(result, builder.extract_element(sums, _INT(part)), part)
    return result


@_operation("tile", returns=types.float64)
def total(builder: Builder, tile: Value) -> Value:
    single = builder.extract_element(_fold(builder, tile, 1), _INT(0))
    return builder.fpext(single, ir.DoubleType())


@_operation("tile tile tile tile")
def if_less(builder: Builder, a: Value, b: Value, then: Value, otherwise: Value) -> Value:
    """Return ``then if a < b else otherwise``, number by number."""
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@_operation("tile tile tile tile")
def if_equal(builder: Builder, a: Value, b: Value, then: Value, otherwise: Value) -> Value:
    """Return ``then if a == b else otherwise``, number by number."""
    return builder.select(builder.fcmp_ordered("==", a, b), then, otherwise)


def _llvm_function(name: str) -> Any:
    kind, full_name = ir.FunctionType(_VECTOR, [_VECTOR]), f"llvm.{name}.v{TILE}f32"

    def emit(builder: Builder, tile: Value) -> Value:
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, full_name), [tile])

    return _operation("tile")(emit)


floor, sqrt = _llvm_function("floor"), _llvm_function("sqrt")


_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127


def _bits(value: int) -> Value:
    return ir.Constant(_BITS, [value] * TILE)


@_operation("tile")
def truncate(builder: Builder, tile: Value) -> Value:
    """Round towards zero."""
    return builder.sitofp(builder.fptosi(tile, _BITS), _VECTOR)


@_operation("tile")
def power_of_two(builder: Builder, whole: Value) -> Value:
    """Return ``2 ** whole``, for whole numbers from -126 to 127."""
    biased = builder.add(builder.fptosi(whole, _BITS), _bits(_EXPONENT_BIAS))
    return builder.bitcast(builder.shl(biased, _bits(_MANTISSA_BITS)), _VECTOR)


@_operation("tile")
def exponent(builder: Builder, positive: Value) -> Value:
    """Return ``floor(log2(positive))``."""
    biased = builder.lshr(builder.bitcast(positive, _BITS), _bits(_MANTISSA_BITS))
    return builder.sitofp(builder.sub(biased, _bits(_EXPONENT_BIAS)), _VECTOR)
