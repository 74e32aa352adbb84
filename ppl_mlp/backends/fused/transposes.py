"""Transposing a square of `LANES` registers, without leaving them."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ppl_mlp.backends.native.simd import LANES


@intrinsic
def transpose(_: Any, into: Any, at: Any, step: Any, values: Any, start: Any, stride: Any) -> Any:
    """Copy ``values[start + i * stride + j]`` to ``into[at + j * step + i]``, up to `LANES`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def register(first: int, line: int) -> Any:
            array, offset, gap = args[first : first + 3]
            data = context.make_array(signature.args[first])(context, builder, array).data
            place = builder.gep(data, [builder.add(offset, builder.mul(gap, gap.type(line)))])
            return builder.bitcast(place, ir.VectorType(ir.FloatType(), LANES).as_pointer())

        lines, half = [builder.load(register(3, i), align=4) for i in range(LANES)], LANES // 2
        orders = [[first + i // 2 + i % 2 * LANES for i in range(LANES)] for first in (0, half)]
        masks = [ir.Constant(ir.VectorType(ir.IntType(32), LANES), order) for order in orders]
        for _ in range(LANES.bit_length() - 1):  # Each round interleaves the two halves.
            pairs = zip(lines[:half], lines[half:], strict=True)
            lines = [builder.shuffle_vector(a, b, mask) for a, b in pairs for mask in masks]
        for i, line in enumerate(lines):
            builder.store(line, register(0, i), align=4)
        return context.get_dummy_value()

    return types.none(into, types.intp, types.intp, values, types.intp, types.intp), emit
