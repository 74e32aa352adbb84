"""Starting a network from known weights: a linear fit's, or a smaller network's."""

import torch
from torch import Tensor

from ppl_mlp._internal.batching import over_draws
from ppl_mlp.density.networks.weights import MLPWeights, Named, Weights
from ppl_mlp.density.program import Program
from ppl_mlp.models.layers import INPUT, OUTPUT
from ppl_mlp.rows import Rows

_COPIES = 16
"""A widened network gets at least this many starts, each with its own random new units.

It is a heuristic: chains beyond this number share a start.
"""


def copy_weights(network: Weights, positions: Tensor, given: Named) -> Tensor:
    """Return `positions` with the weight blocks `given`, each ``(copies, ...)``, taken in turn.

    A smaller block fills the leading corner of the full one, and its units get zero weight from
    the other sources. So a widened network starts as the same function.
    """
    positions = positions.clone()
    for chain, position in enumerate(positions):
        weights = network.weights(position.clone())
        for name, copies in given.items():
            block = copies[chain % len(copies)]
            weights[name][: len(block)] = 0.0
            weights[name][tuple(slice(size) for size in block.shape)] = block
        flat = torch.cat([block.reshape(-1) for block in weights.values()])
        position[network.coordinates] = flat / network.multipliers(position)
    return positions


def widened(
    small: Program, positions: Tensor, large: Program, generator: torch.Generator
) -> Tensor:
    """Return positions of the network `large` that compute what `positions` of `small` do."""
    assert small.network and large.network
    weights = over_draws(small.network.weights, positions.to(small.dtype))
    starts = large.initial(max(_COPIES, len(positions)), generator)
    return copy_weights(large.network, starts, weights)


def linear_fit(network: MLPWeights, data: Rows) -> Named:
    """Return the output weights that make the network the least-squares fit of its targets."""
    x, y, found = network.layers.dense(data.x), data.y, {}
    design = torch.cat([x, x.new_ones(len(x), int(network.layers.bias))], dim=1).double()
    for likelihood, columns, prefix in network.resolved.tasks:
        targets = y.reshape(len(y), -1)[:, columns].double()
        targets = targets if data.trials is None else targets / data.trials[:, None]
        rows = ~targets.isnan().any(1)
        offset = 0 if data.offset is None else data.offset[rows, None]
        response = likelihood.response(targets[rows]) - offset
        root = 1.0 if data.weight is None else data.weight[rows, None].sqrt()
        system = (root * design[rows]).cpu(), (root * response).cpu()
        solution = torch.linalg.lstsq(*system, rcond=1e-5, driver="gelsd").solution.to(x.device)
        blocks = {INPUT: solution[: x.shape[1]].T, None: solution[-1]}
        for block in network.layers.blocks:
            if block.layer == prefix + OUTPUT:
                found[block.name] = blocks.get(block.source, torch.zeros(block.shape))[None]
    return found
