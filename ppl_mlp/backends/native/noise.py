"""The compiled twins of `inference.noise`. They fill an array with the numbers of one seed."""

import numpy as np
from numba import uint32

from ppl_mlp.backends.native.arrays import Floats
from ppl_mlp.backends.native.elementary import log
from ppl_mlp.backends.native.jit import kernel
from ppl_mlp.backends.native.simd import TILE, load, sqrt, store
from ppl_mlp.inference.noise import BITS, MULTIPLIERS, STRIDE


@kernel
def fill_uniform(into: Floats, seed: int) -> None:
    for i in range(len(into)):
        bits = uint32(uint32(seed) ^ uint32(i * STRIDE))
        bits = uint32(uint32(bits ^ uint32(bits >> 16)) * MULTIPLIERS[0])
        bits = uint32(uint32(bits ^ uint32(bits >> 15)) * MULTIPLIERS[1])
        odd = np.int32(2 * uint32(uint32(bits ^ uint32(bits >> 15)) >> (32 - BITS)) + 1)
        into[i] = np.float32(odd) * np.float32(2.0 ** -(BITS + 1))


@kernel
def fill_normal(into: Floats, seed: int) -> None:
    """Fill whole tiles, by a polynomial that was fitted to the normal's quantiles, to 4e-5."""
    fill_uniform(into, seed)
    for at in range(0, len(into) - TILE + 1, TILE):
        x = load(into, at) * 2.0 - 1.0
        s = sqrt(0.0 - log((1.0 - x) * (1.0 + x)) + 1e-6) * 0.5 - 1.0
        high = (((-0.063561692 * s - 0.089016639) * s + 0.23671079) * s + 0.29958456) * s
        middle = ((((high - 0.4303636) * s - 0.40783391) * s + 0.56667446) * s + 0.26982505) * s
        ratio = (((middle - 0.80478218) * s + 0.64043393) * s + 2.5837125) * s + 2.6286868
        store(into, at, x * ratio)
