"""Elementary functions of tiles over the whole line, with infinities and NaNs where torch has them.

Those of `native.elementary` clamp their arguments instead, which is a little faster.
"""

import math

from ppl_mlp.backends.native import elementary
from ppl_mlp.backends.native.elementary import absolute, clamp, expm1_near_zero
from ppl_mlp.backends.native.jit import inline
from ppl_mlp.backends.native.simd import Tile, floor, if_equal, if_less, power_of_two

# Each constant is split in parts whose products with a whole number are exact (Cody and Waite).
_LOG_2 = (0.693359375, math.log(2) - 0.693359375)
_PI = (3.140625, 0.0009675025939941406, math.pi - 3.140625 - 0.0009675025939941406)


@inline
def exp(x: Tile) -> Tile:
    """The power of two is applied in halves, so that it overflows and underflows as it should."""
    x = clamp(x, 110.0)
    whole = floor(if_equal(x, x, x, 0.0) * (1 / math.log(2)) + 0.5)
    half, rest = floor(0.5 * whole), x - whole * _LOG_2[0] - whole * _LOG_2[1]
    return (expm1_near_zero(rest) + 1.0) * power_of_two(half) * power_of_two(whole - half)


@inline
def expm1(x: Tile) -> Tile:
    return if_less(absolute(x), 0.35, expm1_near_zero(x), exp(x) - 1.0)


@inline
def log(x: Tile) -> Tile:
    normal = elementary.log(x * if_less(x, 1e-30, 2.0**32, 1.0))
    value = if_less(x, math.inf, normal - if_less(x, 1e-30, 32 * math.log(2), 0.0), x)
    return if_less(0.0, x, value, if_equal(x, 0.0, -math.inf, math.nan))


@inline
def log1p(x: Tile) -> Tile:
    """The second term restores what rounding ``1 + x`` lost."""
    rounded = 1.0 + x
    return log(rounded) + if_less(absolute(x), 0.5, (x - (rounded - 1.0)) / rounded, 0.0)


@inline
def tanh(x: Tile) -> Tile:
    return if_less(9.0, absolute(x), if_less(x, 0.0, -1.0, 1.0), clamp(elementary.tanh(x), 1.0))


@inline
def sine(x: Tile, shift: float) -> Tile:
    """Return ``sin(x + shift * pi)``. Its error grows with `x`, but stays below `x`'s own."""
    turns = floor(x * (1 / math.pi) + (shift + 0.5))
    k = turns - shift
    r = clamp(x - k * _PI[0] - k * _PI[1] - k * _PI[2], 2.0)
    s = r * r
    series = (((s * (1 / 6227020800) - 1 / 39916800) * s + 1 / 362880) * s - 1 / 5040) * s + 1 / 120
    return ((series * s - 1 / 6) * s * r + r) * (1.0 - 2.0 * (turns - 2.0 * floor(0.5 * turns)))
