"""The operations of a tape. `scalar` defines each elementwise one, and `tiled` is its fast twin."""

import math
from enum import IntEnum

import numpy as np

from ppl_mlp.backends.compiled import unbounded
from ppl_mlp.backends.native import elementary
from ppl_mlp.backends.native.elementary import digamma
from ppl_mlp.backends.native.jit import inline
from ppl_mlp.backends.native.simd import Tile, absolute, floor, if_equal, if_less, is_double, sqrt

# Truth values are 0 and 1, and whole numbers are floats. Code compares members by this order.
Op = IntEnum(
    "Op",
    # These are elementwise, and have a tiled twin.
    "ADD SUB MUL FMA COPY DIV MAXIMUM MINIMUM LESS LESS_EQUAL EQUAL WHERE ABS FLOOR SQRT "
    "EXP EXPM1 LOG LOG1P TANH TANH_BACKWARD THRESHOLD_BACKWARD SIGMOID SIGMOID_BACKWARD "
    # Their twins take only positive numbers.
    "LGAMMA DIGAMMA "
    # Their twins are accurate only to single precision.
    "GELU GELU_BACKWARD ERF ERFC SIN COS "
    # These are elementwise, and run one number at a time.
    "POW FMOD ATAN ASINH "
    # These are not elementwise.
    "LINEAR GATHER BROADCAST MASK SUM OUTER SCATTER",
)


@inline
def _arithmetic(op: int, a: Tile, b: Tile, c: Tile) -> Tile:
    """Compute the operations that are written alike for numbers and tiles."""
    match op:
        case Op.ADD:
            return a + b
        case Op.SUB:
            return a - b
        case Op.MUL:
            return a * b
        case Op.FMA:
            return a * b + c
        case Op.DIV:
            return a / b
        case Op.SIGMOID_BACKWARD:
            return a * (1.0 - b) * b
    return a


@inline
def scalar(op: int, a: float, b: float, c: float) -> float:
    match op:
        case Op.MAXIMUM:
            return np.maximum(a, b)
        case Op.MINIMUM:
            return np.minimum(a, b)
        case Op.LESS:
            return 1.0 if a < b else 0.0
        case Op.LESS_EQUAL:
            return 1.0 if a <= b else 0.0
        case Op.THRESHOLD_BACKWARD:
            return 0.0 if b <= c else a
        case Op.EQUAL:
            return 1.0 if a == b else 0.0
        case Op.WHERE:
            return b if a != 0 else c
        case Op.ABS:
            return abs(a)
        case Op.FLOOR:
            return np.floor(a)
        case Op.SQRT:
            return math.sqrt(a)
        case Op.EXP:
            return math.exp(a)
        case Op.EXPM1:
            return math.expm1(a)
        case Op.LOG:
            return math.log(a)
        case Op.LOG1P:
            return math.log1p(a)
        case Op.TANH:
            return math.tanh(a)
        case Op.TANH_BACKWARD:
            return a * (1.0 - b * b)
        case Op.SIGMOID:
            return 1 / (1 + math.exp(-a))
        case Op.GELU:
            return 0.5 * a * math.erfc(-a * 0.5**0.5)
        case Op.GELU_BACKWARD:
            density = math.exp(-0.5 * b * b) * (2 * math.pi) ** -0.5
            return a * (0.5 * math.erfc(-b * 0.5**0.5) + b * density)
        case Op.ERF:
            return math.erf(a)
        case Op.SIN:
            return math.sin(a)
        case Op.COS:
            return math.cos(a)
        case Op.POW:
            return math.pow(a, b)
        case Op.FMOD:
            return np.fmod(a, b)
        case Op.LGAMMA:
            return math.lgamma(a)
        case Op.DIGAMMA:
            return digamma(a)
        case Op.ERFC:
            return math.erfc(a)
        case Op.ATAN:
            return math.atan(a)
        case Op.ASINH:
            return math.asinh(a)
    return _arithmetic(op, a, b, c)


@inline
def tiled(op: int, a: Tile, b: Tile, c: Tile) -> Tile:
    match op:
        case Op.MAXIMUM:
            return if_equal(b, b, if_less(a, b, b, a), b)
        case Op.MINIMUM:
            return if_equal(b, b, if_less(b, a, b, a), b)
        case Op.LESS:
            return if_less(a, b, 1.0, 0.0)
        case Op.LESS_EQUAL:
            return if_less(a, b, 1.0, if_equal(a, b, 1.0, 0.0))
        case Op.THRESHOLD_BACKWARD:
            return if_less(b, c, 0.0, if_equal(b, c, 0.0, a))
        case Op.EQUAL:
            return if_equal(a, b, 1.0, 0.0)
        case Op.WHERE:
            return if_equal(a, 0.0, c, b)
        case Op.ABS:
            return absolute(a)
        case Op.FLOOR:
            return floor(a)
        case Op.SQRT:
            return sqrt(a)
        case Op.EXP:
            return unbounded.exp(a)
        case Op.EXPM1:
            return unbounded.expm1(a)
        case Op.LOG:
            return unbounded.log(a)
        case Op.LOG1P:
            return unbounded.log1p(a)
        case Op.TANH:
            return unbounded.tanh(a)
        case Op.TANH_BACKWARD:
            return a * (1.0 - b * b if is_double(b) else elementary.tanh_slope(b))
        case Op.SIGMOID:
            return 1.0 / (1.0 + unbounded.exp(0.0 - a))
        case Op.GELU:
            return a * elementary.normal_cdf(a)
        case Op.GELU_BACKWARD:
            return a * (elementary.normal_cdf(b) + b * elementary.normal_density(b))
        case Op.ERF:
            return elementary.erf(a)
        case Op.ERFC:
            return unbounded.erfc(a)
        case Op.SIN:
            return unbounded.sine(a, 0.0)
        case Op.COS:
            return unbounded.sine(a, 0.5)
    return _arithmetic(op, a, b, c)
