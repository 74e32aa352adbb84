"""A vector type for Numba: `TILE` numbers that live in registers.

Numba's own loops reload their accumulators from memory, and its `np.dot` is only as fast as the
BLAS that SciPy ships. Explicit vectors avoid both. A tile spans `PARTS` hardware registers of
`LANES` numbers, and takes ``+ - * /`` with tiles and scalars. LLVM lowers it for any processor.

A tile has the precision of the array that it was loaded from, and `fill` gives single precision. An
operation computes in the precision of its widest tile. Double precision takes twice the registers.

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
from numba.extending import lower_builtin, lower_cast, models, register_model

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

_INT = ir.IntType(32)


class _TileType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"tile{TILE}_{dtype}")

    def unify(self, context: Any, other: Any) -> Any:
        """A variable that is assigned both precisions has the wider."""
        return _DOUBLE if isinstance(other, _TileType) else None


@register_model(_TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: Any) -> None:
        number = manager.lookup(tile.dtype).get_value_type()
        super().__init__(manager, tile, ir.VectorType(number, TILE))


_SINGLE, _DOUBLE = _TileType(types.float32), _TileType(types.float64)


@lower_cast(_TileType, _TileType)
def _convert(context: Any, builder: Builder, given: Any, wanted: Any, tile: Value) -> Value:
    convert = builder.fpext if wanted == _DOUBLE else builder.fptrunc
    return convert(tile, context.get_value_type(wanted))


def _pick(builder: Builder, a: Value, b: Value, indices: Iterable[int]) -> Value:
    mask = list(indices)
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_INT, len(mask)), mask))


def _precision(arguments: Any) -> _TileType:
    """Return the tile in which an operation computes: its array's, or else its widest."""
    arrays = [each for each in arguments if isinstance(each, types.Array)]
    return _TileType(arrays[0].dtype) if arrays else _DOUBLE if _DOUBLE in arguments else _SINGLE


def _coerce(context: Any, builder: Builder, tile: Any, kind: str, given: Any, value: Any) -> Value:
    if kind == "array":
        return context.make_array(given)(context, builder, value).data
    if kind == "index":
        return context.cast(builder, value, given, types.intp)
    if isinstance(given, _TileType):
        return context.cast(builder, value, given, tile)
    return _broadcast(builder, context.cast(builder, value, given, tile.dtype))


def _broadcast(builder: Builder, scalar: Value) -> Value:
    empty = ir.Constant(ir.VectorType(scalar.type, TILE), None)
    first = builder.insert_element(empty, scalar, _INT(0))
    return _pick(builder, first, first, [0] * TILE)


def _operation(
    kinds: str, returns: Any = None, symbol: Any = None
) -> Callable[[Callable[..., Value]], Any]:
    """Let compiled code call an emitter, by its name or as the operator `symbol`.

    `kinds` lists its arguments: an ``array``, an ``index``, or a ``tile`` or scalar. It returns a
    tile, unless `returns` gives another type. If that is a tile too, it computes in that one.
    """

    def define(emit: Callable[..., Value]) -> Any:
        class Typing(AbstractTemplate):
            key = staticmethod(symbol or emit)

            def generic(self, args: Any, options: Any) -> Any:
                result = _precision(args) if returns is None else returns
                applies = symbol is None or _SINGLE in args or _DOUBLE in args
                return result(*args) if applies else None

        def lower(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
            tile = returns if isinstance(returns, _TileType) else _precision(signature.args)
            given = zip(kinds.split(), signature.args, args, strict=True)
            result = emit(builder, *(_coerce(context, builder, tile, *arg) for arg in given))
            return context.get_dummy_value() if returns == types.none else result

        infer_global(Typing.key, types.Function(Typing))
        mixed = [(_TileType, _TileType), (_TileType, types.Number), (types.Number, _TileType)]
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
    vector = ir.VectorType(array.type.pointee, width)
    return builder.bitcast(builder.gep(array, [index]), vector.as_pointer())


def _registers(builder: Builder, array: Value, at: Value, step: Value, count: int) -> list[Value]:
    """Return the addresses of `count` runs of `LANES` numbers, which begin `step` apart."""
    starts = [builder.add(at, builder.mul(step, step.type(i))) for i in range(count)]
    return [_address(builder, array, start, LANES) for start in starts]


@_operation("tile", returns=_SINGLE)
def fill(builder: Builder, value: Value) -> Value:
    """Return a tile in single precision, from one number or from another tile."""
    return value


@_operation("tile", returns=_DOUBLE)
def widened(builder: Builder, value: Value) -> Value:
    """Do as `fill` does, in double precision."""
    return value


@_operation("", returns=types.none)
def keep_rolled(builder: Builder) -> None:
    """Keep LLVM from unrolling the enclosing loop, which would spill its addresses to the stack.

    It emits no instruction, but counts as a call.
    """
    nothing = ir.InlineAsm(ir.FunctionType(ir.VoidType(), []), "", "", side_effect=True)
    builder.call(nothing, [], attrs=["convergent"])


def _bits(tile: Value) -> int:
    return 64 if tile.type.element == ir.DoubleType() else 32


@_operation("tile", returns=types.boolean)
def is_double(builder: Builder, tile: Value) -> Value:
    """This is a constant, so a branch on it costs nothing."""
    return ir.IntType(1)(_bits(tile) == 64)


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
    parts = [builder.load(p, align=4) for p in _registers(builder, array, index, stride, PARTS)]
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [_pick(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
    return parts[0]


@_operation("array index index array index index", returns=types.none)
def transpose(
    builder: Builder, into: Value, at: Value, step: Value, values: Value, start: Value, gap: Value
) -> None:
    """Copy ``values[start + i * gap + j]`` to ``into[at + j * step + i]``, up to `LANES`."""
    lines = [builder.load(p, align=4) for p in _registers(builder, values, start, gap, LANES)]
    half = LANES // 2
    orders = [[first + i // 2 + i % 2 * LANES for i in range(LANES)] for first in (0, half)]
    for _ in range(LANES.bit_length() - 1):  # Each round interleaves the two halves.
        pairs = zip(lines[:half], lines[half:], strict=True)
        lines = [_pick(builder, a, b, order) for a, b in pairs for order in orders]
    for line, place in zip(lines, _registers(builder, into, at, step, LANES), strict=True):
        builder.store(line, place, align=4)


def _fold(builder: Builder, tile: Value, groups: int) -> Value:
    """Sum `groups` equal runs of a tile, by adding the halves of each run to each other."""
    while (count := tile.type.count) > groups:
        half = count // groups // 2
        low, high = ([i for i in range(count) if i // half % 2 == side] for side in (0, 1))
        tile = builder.fadd(_pick(builder, tile, tile, low), _pick(builder, tile, tile, high))
    return tile


@_operation("tile", returns=types.UniTuple(types.float64, PARTS))
def part_sums(builder: Builder, tile: Value) -> Value:
    """Return the sum of each register."""
    sums = _fold(builder, tile, PARTS)
    parts = (builder.extract_element(sums, _INT(part)) for part in range(PARTS))
    return cgutils.pack_array(builder, [builder.fpext(each, ir.DoubleType()) for each in parts])


@_operation("tile", returns=types.float64)
def total(builder: Builder, tile: Value) -> Value:
    return builder.fpext(builder.extract_element(_fold(builder, tile, 1), _INT(0)), ir.DoubleType())


@_operation("tile tile tile tile")
def if_less(builder: Builder, a: Value, b: Value, then: Value, otherwise: Value) -> Value:
    """Return ``then if a < b else otherwise``, number by number."""
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@_operation("tile tile tile tile")
def if_equal(builder: Builder, a: Value, b: Value, then: Value, otherwise: Value) -> Value:
    """Return ``then if a == b else otherwise``, number by number."""
    return builder.select(builder.fcmp_ordered("==", a, b), then, otherwise)


@_operation("tile", returns=types.boolean)
def all_zero(builder: Builder, tile: Value) -> Value:
    others = builder.fcmp_unordered("!=", tile, tile.type(None))
    mask = builder.bitcast(others, ir.IntType(TILE))
    return builder.icmp_unsigned("==", mask, mask.type(0))


def _llvm_function(name: str) -> Any:
    def emit(builder: Builder, tile: Value) -> Value:
        kind = ir.FunctionType(tile.type, [tile.type])
        full_name = f"llvm.{name}.v{TILE}f{_bits(tile)}"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, full_name), [tile])

    return _operation("tile")(emit)


floor, sqrt, absolute = map(_llvm_function, ("floor", "sqrt", "fabs"))


@_operation("tile")
def truncate(builder: Builder, tile: Value) -> Value:
    """Round towards zero."""
    return builder.sitofp(builder.fptosi(tile, ir.VectorType(_INT, TILE)), tile.type)


def _format(tile: Value) -> tuple[Value, Value]:
    """Return tiles of the mantissa's length, and of a float whose low bits are the exponent's bias.

    Adding a whole number to that float adds it to those bits, which saves a conversion.
    """
    length, bias = (52, 1023) if _bits(tile) == 64 else (23, 127)
    integers = ir.VectorType(ir.IntType(_bits(tile)), TILE)
    return integers([length] * TILE), tile.type([2.0**length + bias] * TILE)


@_operation("tile")
def power_of_two(builder: Builder, whole: Value) -> Value:
    """Return ``2 ** whole``, for whole numbers at which that is a normal float."""
    length, biased = _format(whole)
    bits = builder.bitcast(builder.fadd(whole, biased), length.type)
    return builder.bitcast(builder.shl(bits, length), whole.type)


@_operation("tile")
def exponent(builder: Builder, positive: Value) -> Value:
    """Return ``floor(log2(positive))``."""
    length, biased = _format(positive)
    field = builder.lshr(builder.bitcast(positive, length.type), length)
    unit = builder.shl(builder.lshr(builder.bitcast(biased, length.type), length), length)
    return builder.fsub(builder.bitcast(builder.or_(field, unit), positive.type), biased)
