"""Elementary functions of tiles over the whole line, with infinities and NaNs where torch has them.

Those of `native.elementary` clamp their arguments instead, which is a little faster. `sine` and
`erfc` are accurate to single precision, and the rest to that of their tile. The gamma functions
need a tile in double precision.
"""

import math

from ppl_mlp.backends.native import elementary, simd
from ppl_mlp.backends.native.elementary import absolute, clamp, expm1_near_zero
from ppl_mlp.backends.native.jit import inline
from ppl_mlp.backends.native.simd import Tile, floor, if_equal, if_less, is_double, power_of_two

# Each constant is split in parts whose products with a whole number are exact (Cody and Waite).
_LOG_2 = (0.693359375, math.log(2) - 0.693359375)
_PI = (3.140625, 0.0009675025939941406, math.pi - 3.140625 - 0.0009675025939941406)

GAMMA_LIMIT = 1e30
"""Beyond this, a product of eight factors may overflow in double precision."""


@inline
def exp(x: Tile) -> Tile:
    """The power of two is applied in halves, so that it overflows and underflows as it should."""
    x = clamp(x, 750.0 if is_double(x) else 110.0)
    whole = floor(x * (1 / math.log(2)) + 0.5)
    half, rest = floor(0.5 * whole), x - whole * _LOG_2[0] - whole * _LOG_2[1]
    return (expm1_near_zero(rest) + 1.0) * power_of_two(half) * power_of_two(whole - half)


@inline
def expm1(x: Tile) -> Tile:
    return if_less(absolute(x), 0.35, expm1_near_zero(x), exp(x) - 1.0)


@inline
def log(x: Tile) -> Tile:
    normal = elementary.log(x * if_less(x, 1e-30, 2.0**64, 1.0))
    value = if_less(x, math.inf, normal - if_less(x, 1e-30, 64 * math.log(2), 0.0), x)
    return if_less(0.0, x, value, if_equal(x, 0.0, -math.inf, math.nan))


@inline
def log1p(x: Tile) -> Tile:
    """The second term restores what rounding ``1 + x`` lost. A clamp often leaves only zeros."""
    if simd.all_zero(x):
        return x
    rounded = 1.0 + x
    return log(rounded) + if_less(absolute(x), 0.5, (x - (rounded - 1.0)) * (1.0 - x), 0.0)


@inline
def tanh(x: Tile) -> Tile:
    if is_double(x):
        growth = expm1(2.0 * clamp(x, 20.0))
        return growth / (growth + 2.0)
    return if_less(9.0, absolute(x), if_less(x, 0.0, -1.0, 1.0), clamp(elementary.tanh(x), 1.0))


@inline
def erfc(x: Tile) -> Tile:
    t, fitted = elementary.scaled_erfc(absolute(x))
    tail = t * exp(fitted - x * x)
    return if_less(x, 0.0, 2.0 - tail, tail)


@inline
def lgamma(x: Tile) -> Tile:
    """For x from 0 to `GAMMA_LIMIT`, step down from Stirling's series at ``x + 8``."""
    z, u = x + 8.0, x * (x + 7.0)
    w = 1.0 / z
    s = w * w
    series = (((s * (-691 / 360360) + 1 / 1188) * s - 1 / 1680) * s + 1 / 1260) * s - 1 / 360
    leading = (z - 0.5) * elementary.log(z) - z
    at_z = leading + (series * s + 1 / 12) * w + 0.5 * math.log(2 * math.pi)
    return at_z - elementary.log(u * (u + 6.0) * (u + 10.0) * (u + 12.0))  # x (x + 1) ... (x + 7)


@inline
def digamma(x: Tile) -> Tile:
    """This is the derivative of `lgamma`, term by term."""
    z, u = x + 8.0, x * (x + 7.0)
    w = 1.0 / z
    s = w * w
    series = (((s * (691 / 32760) - 1 / 132) * s + 1 / 240) * s - 1 / 252) * s + 1 / 120
    at_z = elementary.log(z) - 0.5 * w + (series * s - 1 / 12) * s
    product = u * (u + 6.0) * (u + 10.0) * (u + 12.0)
    return at_z - (x + x + 7.0) * (((4.0 * u + 84.0) * u + 504.0) * u + 720.0) / product


@inline
def sine(x: Tile, shift: float) -> Tile:
    """Return ``sin(x + shift * pi)``. Its error grows with `x`, but stays below `x`'s own."""
    turns = floor(x * (1 / math.pi) + (shift + 0.5))
    k = turns - shift
    r = clamp(x - k * _PI[0] - k * _PI[1] - k * _PI[2], 2.0)
    s = r * r
    series = (((s * (1 / 6227020800) - 1 / 39916800) * s + 1 / 362880) * s - 1 / 5040) * s + 1 / 120
    return ((series * s - 1 / 6) * s * r + r) * (1.0 - 2.0 * (turns - 2.0 * floor(0.5 * turns)))
