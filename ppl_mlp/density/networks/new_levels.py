"""Predicting for levels of a category that the training rows did not hold.

Under each draw, a new level gets weights from the prior at that draw's scales. Their coordinates
are seeded by the level's label, so all its rows share them, in any call.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_mlp._internal.batching import over_draws
from ppl_mlp.density.networks.mlp import MLPProgram
from ppl_mlp.models.layers import INPUT, Product, WeightBlock, plain_product


class NewLevels(NamedTuple):
    """The unseen levels of one category, among some rows."""

    category: int
    """This is the category's place in the model's `categories`."""
    hashes: Tensor
    """This holds a hash of each distinct new level, and 0 for the known levels."""
    places: Tensor
    """This holds each row's place among the `hashes`."""
    height: float
    """This is the value of a level's own input, in the rows that have that level."""


def outputs_with(
    program: MLPProgram, positions: Tensor, draws: Tensor, x: Tensor, new: Sequence[NewLevels]
) -> Tensor:
    """Return `Program.outputs` with the `new` levels' effects. `draws` numbers the `positions`."""
    network = program.network
    multipliers = over_draws(network.block_multipliers, positions)
    effects: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for category, hashes, places, height in new:
        first, _, is_index = network.layers.categories[category]
        for number, block in enumerate(network.layers.blocks):
            own = block.is_lookup and network.layers.lookups[block.source or ""][0] == first
            if own or (block.source == INPUT and not is_index):
                precision = network.resolved.prior_of(block).precision(block, x.new_zeros(()))
                sd = multipliers[block.name][:, 0, 0 if own else first] * precision.rsqrt()
                noise = _normals(hashes, (category, number), draws, block.units).to(x)
                table = noise * (sd if own else sd * height)[:, None, None]
                effects.setdefault(block.name, []).append((table, places))

    def products(part: slice) -> Product:
        def product(block: WeightBlock, weights: Tensor, source: Tensor | None) -> Tensor:
            terms = (table[part][:, places] for table, places in effects.get(block.name, ()))
            return sum(terms, plain_product(block, weights, source))

        return product

    return program.outputs(positions, x, products)


def _normals(levels: Tensor, key: tuple[int, int], draws: Tensor, units: int) -> Tensor:
    """Return ``(draws, levels, units)``. Saved fits rely on NumPy keeping this stream."""
    shape = int(draws.max()) // 2 + 1, units
    pairs = [
        np.random.RandomState([level % 2**32, *key]).standard_normal(shape)
        if level
        else np.zeros(shape)
        for level in levels.tolist()
    ]
    # Antithetic pairs keep the effects' mean at 0.
    signs = 1 - 2 * (draws % 2)
    return torch.from_numpy(np.stack(pairs, axis=1))[draws // 2] * signs[:, None, None]
