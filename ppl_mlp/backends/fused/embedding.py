"""Periodic embeddings. Chebyshev's recurrence gives each cosine from the last two."""

import numpy as np

from ppl_mlp.backends.fused.plan import Plan, Scratch
from ppl_mlp.backends.native.arrays import Floats
from ppl_mlp.backends.native.jit import kernel
from ppl_mlp.backends.native.simd import TILE, fill, fill_from, load, store, total


@kernel
def prepare_embeddings(plan: Plan, weights: Floats, inverse: bool) -> None:
    """Divide each weight by its frequency, or undo that."""
    for each in plan.embedded:
        own = weights[each.offset : each.offset + each.frequencies]
        for k in range(len(own)):
            own[k] = own[k] * np.float32(k + 1) if inverse else own[k] / np.float32(k + 1)


@kernel
def embed(plan: Plan, stack: Floats, tile: int, weights: Floats) -> None:
    """Sum the odd and the even frequencies side by side, each by Clenshaw's recurrence."""
    for each in plan.embedded:
        cosine, count = load(stack, tile + each.cosine * TILE), each.frequencies
        twice = cosine * cosine * 4.0 - 2.0
        odd = fill_from(weights, each.offset + count - 1) if count % 2 else fill(0.0)
        even = last_even = last_odd = fill(0.0)
        for at in range(each.offset + count - count % 2 - 2, each.offset - 1, -2):
            odd, last_odd = twice * odd + (fill_from(weights, at) - last_odd), odd
            even, last_even = twice * even + (fill_from(weights, at + 1) - last_even), even
        shift = cosine * (odd - last_odd) + (0.5 * twice * even - last_even)
        store(stack, tile + each.input * TILE, load(stack, tile + each.input * TILE) + shift)


@kernel
def add_embedding_gradients(plan: Plan, scratch: Scratch, tiles: int) -> None:
    """Take the tiles in pairs, which halves the writes to the sums."""
    stack, sums = scratch.stack, scratch.sums
    for each in plan.embedded:
        for k in range(each.frequencies):
            store(sums, k * TILE, fill(0.0))
        for t in range(0, tiles, 2):
            one, two = t * plan.stride, min(t + 1, tiles - 1) * plan.stride
            last_a = last_b = fill(0.0)
            for product in plan.products[each.outgoing : each.end]:
                for k in range(product.terms):
                    weight = fill_from(scratch.weights, product.offset + k * product.per_term)
                    last_a += load(stack, one + (product.source + k) * TILE) * weight
                    last_b += load(stack, two + (product.source + k) * TILE) * weight
            if one == two:
                last_b = fill(0.0)
            a, b = load(stack, one + each.cosine * TILE), load(stack, two + each.cosine * TILE)
            twice_a, twice_b, a, b = a + a, b + b, a * last_a, b * last_b
            for k in range(each.frequencies):
                store(sums, k * TILE, load(sums, k * TILE) + (a + b))
                last_a, a = a, twice_a * a - last_a
                last_b, b = b, twice_b * b - last_b
        for k in range(each.frequencies):
            scratch.gradients[each.offset + k] += total(load(sums, k * TILE)) / (k + 1)
