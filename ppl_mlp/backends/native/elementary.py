"""Elementary functions of tiles, each within a few units of single precision. NaN stays NaN.

Given a tile in double precision, `expm1_near_zero` and `log` are accurate to that. The last two
functions, which Numba lacks, take one number in double precision.
"""

import math

import numpy as np

from ppl_mlp.backends.native import simd
from ppl_mlp.backends.native.jit import inline, kernel
from ppl_mlp.backends.native.simd import Tile, absolute, if_less, is_double, power_of_two

_LOG_2 = math.log(2)


@inline
def clamp(x: Tile, bound: float) -> Tile:
    x = if_less(x, -bound, -bound, x)
    return if_less(bound, x, bound, x)


@inline
def maximum(a: Tile, b: Tile) -> Tile:
    return if_less(a, b, b, a)


@inline
def tanh(x: Tile) -> Tile:
    """Evaluate a minimax rational function on [-8, 8], with a relative error of 1.6e-7."""
    x = clamp(x, 8.0)
    s = x * x
    above = ((1.14751486e-05 * s + 0.00295581095) * s + 0.129303578) * s + 1.0
    below = (((2.47324377e-07 * s + 0.000239315384) * s + 0.0238357987) * s + 0.46263612) * s + 1.0
    return x * above / below


@inline
def tanh_slope(value: Tile) -> Tile:
    """Return tanh's derivative from its value, and 0 where it is saturated.

    `tanh` stops just short of 1, and large inputs would magnify the slope that this leaves.
    """
    slope = 1.0 - value * value
    return if_less(slope, 8e-7, 0.0, slope)


@inline
def expm1_near_zero(r: Tile) -> Tile:
    series = r * (1 / 5040)
    if is_double(r):
        series = ((r * (1 / 479001600) + 1 / 39916800) * r + 1 / 3628800) * r + 1 / 362880
        series = ((series * r + 1 / 40320) * r + 1 / 5040) * r
    series = ((series + 1 / 720) * r + 1 / 120) * r + 1 / 24
    return (((series * r + 1 / 6) * r + 0.5) * r + 1.0) * r


@inline
def exp(x: Tile) -> Tile:
    """Clamp x to [-60, 60] first, which keeps later products clear of slow subnormal numbers."""
    x = clamp(x, 60.0)
    known = if_less(x, 61.0, x, 0.0)  # A NaN cannot be made a whole number.
    whole = simd.truncate(known * (1 / _LOG_2) + 128.5) - 128.0
    r = x - whole * _LOG_2
    return (expm1_near_zero(r) + 1.0) * power_of_two(whole)


@inline
def one_less_exp(x: Tile) -> Tile:
    """Return ``1 - exp(-x)`` for a positive `x`, accurately even near 0."""
    near = 0.0 - expm1_near_zero(0.0 - if_less(x, 0.3, x, 0.0))
    return if_less(x, 0.3, near, 1.0 - exp(0.0 - x))


@inline
def log(x: Tile) -> Tile:
    """For positive x, sum ``2 atanh((m - 1) / (m + 1))`` for a mantissa m near 1."""
    whole = clamp(simd.exponent(x * math.sqrt(2)), 1022.0 if is_double(x) else 126.0)
    mantissa = x * power_of_two(0.0 - whole)
    t = (mantissa - 1.0) / (mantissa + 1.0)
    s = t * t
    series = s * (2 / 9)
    if is_double(x):
        series = ((((s * (2 / 17) + 2 / 15) * s + 2 / 13) * s + 2 / 11) * s + 2 / 9) * s
    return t * ((((series + 2 / 7) * s + 2 / 5) * s + 2 / 3) * s + 2.0) + whole * _LOG_2


@inline
def log1p(x: Tile) -> Tile:
    """The second term restores what rounding ``1 + x`` lost."""
    rounded = 1.0 + x
    return log(rounded) + if_less(x, 1.0, x - (rounded - 1.0), 0.0)


@inline
def sigmoid(x: Tile) -> Tile:
    odds = exp(0.0 - absolute(x))
    return if_less(x, 0.0, odds, 1.0) / (1.0 + odds)


@inline
def softplus(x: Tile) -> Tile:
    return if_less(x, 0.0, 0.0, x) + log1p(exp(0.0 - absolute(x)))


@inline
def erf(x: Tile) -> Tile:
    """Evaluate a rational function that was fitted on [-4, 4], to a relative error of 3e-8."""
    x = clamp(x, 4.0)
    s = x * x
    above = ((1.98677752e-06 * s + 0.000284567273) * s + 0.00388339283) * s + 0.0531018976
    below = ((3.74201966e-05 * s + 0.00118558349) * s + 0.0152073488) * s + 0.11535046
    above, below = (above * s + 0.193546161) * s + 1.12837914, (below * s + 0.504858375) * s + 1.0
    return if_less(15.0, s, if_less(x, 0.0, -1.0, 1.0), x * above / below)


@inline
def scaled_erfc(x: Tile) -> tuple[Tile, Tile]:
    """Return t and p such that ``erfc(x) = t * exp(p - x * x)`` for x from 0 up, to 1e-7."""
    t = 2.0 / (2.0 + x)
    high = (((0.00816601034 * t + 0.130042902) * t - 0.735390839) * t + 1.38644894) * t - 1.06264747
    middle = ((high * t + 0.246948155) * t - 0.177740296) * t + 0.095469744
    return t, ((middle * t + 0.37419456) * t + 1.00002058) * t - 1.26551221


@inline
def normal_cdf(x: Tile) -> Tile:
    return 0.5 + 0.5 * erf(x * 0.5**0.5)


@inline
def normal_density(x: Tile) -> Tile:
    return if_less(10.0, absolute(x), 0.0, exp(x * x * -0.5) * (2 * math.pi) ** -0.5)


@inline
def log_normal_cdf(x: Tile) -> tuple[Tile, Tile]:
    """Return the normal's log CDF and its derivative, in which ``x * x / 2`` cancels."""
    t, fitted = scaled_erfc(absolute(x) * 0.5**0.5)
    scaled, half_square = fitted + log(0.5 * t), 0.5 * x * x
    tail = scaled - half_square
    upper = log(1.0 - exp(tail))
    log_slope = if_less(x, 0.0, scaled, upper + half_square) * -1.0 - 0.5 * math.log(2 * math.pi)
    return if_less(x, 0.0, tail, upper), exp(log_slope)


@kernel
def digamma(x: float) -> float:
    """Use the reflection below 0, the recurrence up to 6, and then the asymptotic series."""
    value = 0.0
    if x < 0:
        value, x = math.nan if x == np.floor(x) else -math.pi / math.tan(math.pi * x), 1 - x
    while 0 <= x < 6:
        value -= 1 / x
        x += 1
    s = 1 / (x * x)
    return value + math.log(x) - 0.5 / x - s * (1 / 12 - s * (1 / 120 - s * (1 / 252 - s / 240)))


@kernel
def log_t_centre(df: float) -> float:
    """Return the log of the standard Student-t density at 0."""
    return math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - 0.5 * math.log(df * math.pi)
