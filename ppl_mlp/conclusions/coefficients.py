"""A fit's interpretable parameters, in the user's units."""

from collections.abc import Hashable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppl_mlp._internal.batching import chunks, over_draws
from ppl_mlp.density.networks.weights import MLPWeights, of_mlp
from ppl_mlp.encoding.columns import Categories, Dates
from ppl_mlp.findings import Finding, show
from ppl_mlp.inference.results import Linearized
from ppl_mlp.likelihoods.base import NOISE, NOISE_HEAD, Likelihood
from ppl_mlp.likelihoods.hurdle import ZERO_HEAD
from ppl_mlp.models.layers import INPUT, LINEAR, WeightBlock, plain_product
from ppl_mlp.prediction.base import tails
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats

_FRESH_LEVELS = 128
"""A category's sd is that of at least so many simulated levels. It is exact for a linear model."""


class Term(NamedTuple):
    kind: Literal["linear", "category", "likelihood"]
    name: Hashable
    output: Hashable
    scale: str
    draws: Floats


class _Link(NamedTuple):
    weights: Floats
    """These form a linear predictor from all the heads' units."""
    scale: str


def coefficients(state: FitState, level: float) -> pd.DataFrame:
    found = terms(state)
    return tabulated(found, level).assign(scale=[term.scale for term in found])


def terms(state: FitState) -> list[Term]:
    network = of_mlp(state.program.network, "`coefficients`", "Read `draws` instead.")
    links = _links(state, network)
    found = [*_linear_terms(state, network, links), *_category_sds(state, network, links)]
    found += _parameters(state, network, {term.name for term in found})
    if not found:
        raise ValueError(
            "This model has no linear term, no category with a learned sd, and no parameter in its "
            "likelihood. Give columns a coefficient with MLP(linear=[...])."
        )
    is_warped = any(task.likelihood.link_name == "warped" for task in network.resolved.tasks)
    if is_warped and found[0].kind != "likelihood":
        show(Finding.fault("warped_coefficients"))
    return found


def tabulated(found: list[Term], level: float) -> pd.DataFrame:
    """Summarise each term. One that the method held at one value has no sd and no interval."""
    ends = tails(level)
    rows = [
        [draws.mean(), draws.std(ddof=1), *np.quantile(draws, ends)]
        if np.ptp(draws) > 1e-9 * np.abs(draws).max()
        else [draws.mean(), np.nan, np.nan, np.nan]
        for *_, draws in found
    ]
    index = pd.MultiIndex.from_tuples([term[1:3] for term in found], names=["column", "output"])
    table = pd.DataFrame(rows, index, ["mean", "sd", "lower", "upper"])
    return table if len({term.output for term in found}) > 1 else table.droplevel("output")


def _links(state: FitState, network: MLPWeights) -> dict[Hashable, _Link]:
    """Describe each linear predictor, by its name."""
    found, start = dict[Hashable, _Link](), 0
    for task, targets in zip(network.resolved.tasks, state.encoding.targets.parts, strict=True):
        for name, own in task.likelihood.predictors(targets, bool(task.prefix)).items():
            is_of_zeros = own[-1] and ZERO_HEAD in task.likelihood.heads(1)
            scale = "logit" if is_of_zeros else _scale_of(task.likelihood)
            found[name] = _Link(np.pad(own, (start, network.heads - start - len(own))), scale)
        start += sum(task.likelihood.heads(len(targets.columns)).values())
    return found


def _scale_of(likelihood: Likelihood) -> str:
    name = likelihood.link_name
    return "target's units" if name == "identity" else name or "network's output"


def _linear_terms(
    state: FitState, network: MLPWeights, links: dict[Hashable, _Link]
) -> Iterator[Term]:
    layers, inputs = network.layers, state.encoding.inputs
    if not layers.linear:
        return

    def of_heads(position: Tensor) -> Tensor:
        weights = network.weights(position)
        none = {k: position.new_zeros(n, len(layers.linear)) for k, n in layers.heads.items()}
        return torch.cat([weights.get(f"{head}_from_{LINEAR}", none[head]) for head in none])

    weights = torch.cat([over_draws(of_heads, some) for some in state.some_positions()]).numpy()
    for column, span in inputs.spans.items():
        encoder = inputs.used[column]
        is_binary = isinstance(encoder, Categories) and len(encoder.levels) == 2
        for i in (i for i in span if i in layers.linear):
            name = column if is_binary and i == span[0] else inputs.names[i]
            own = weights[..., layers.linear.index(i)] / inputs.scaling.scale[i]
            per = ", per second" if i == span[0] and getattr(encoder, "is_duration", False) else ""
            per = ", per day" if i == span[0] and isinstance(encoder, Dates) else per
            for output, link in links.items():
                yield Term("linear", name, output, link.scale + per, own @ link.weights)


def _average_row(state: FitState) -> Floats:
    """Return the mean of the encoded training rows before scaling, with no level's index."""
    inputs = state.encoding.inputs
    row = np.array(inputs.scaling.loc if state.extent is None else state.extent.centre)[None]
    row[:, inputs._indices] = -1
    return row


def _category_sds(
    state: FitState, network: MLPWeights, links: dict[Hashable, _Link]
) -> Iterator[Term]:
    inputs, found = state.encoding.inputs, state.approximation
    to_predictors = np.transpose([link.weights for link in links.values()])
    for column, encoder in inputs.used.items():
        if isinstance(encoder, Categories) and encoder.fresh and len(encoder.levels) > 2:
            row, span = _average_row(state), inputs.spans[column]
            if span[0] not in inputs._indices:
                row[:, span] = 0
            x, height = torch.from_numpy(inputs.scaled(row)), 1 / inputs.scaling.scale[span[0]]
            # Laplace's draws mean nothing to the network itself, only to its linearisation.
            parts = [found.mean[None]] if isinstance(found, Linearized) else state.some_positions()
            sds = [
                (heads.numpy() @ to_predictors).std(axis=1)
                for some in parts
                for heads in _of_fresh_levels(network, some.double(), x, span[0], height)
            ]
            for output, draws in zip(links, np.concatenate(sds).T, strict=True):
                yield Term("category", column, output, links[output].scale, draws)


def _of_fresh_levels(
    network: MLPWeights, positions: Tensor, x: Tensor, first: int, height: float
) -> Iterator[Tensor]:
    """Yield the heads at the row `x` under new levels, in chunks of ``(draws, levels, units)``.

    The levels' coordinates are whitened, so that a linear model's sd has no Monte Carlo error.
    """
    layers = network.layers
    lookup = next((name for name, (i, _) in layers.lookups.items() if i == first), None)
    blocks = [block for block in layers.blocks if block.source == (lookup or INPUT)]
    sizes = [block.units for block in blocks]
    levels = max(_FRESH_LEVELS, 2 * sum(sizes))
    normals = np.random.default_rng(0).normal(size=(levels, sum(sizes)))
    white = torch.from_numpy(np.linalg.qr(normals - normals.mean(0))[0] * levels**0.5)
    weights = over_draws(network.weights, positions)
    sds = over_draws(network.block_multipliers, positions)
    for part in chunks(len(positions), levels * sum(layers.units.values())):
        effects = {
            block.name: own * (sds[block.name][part, :1, 0 if lookup else first, None])
            for block, own in zip(blocks, white.split(sizes, dim=1), strict=True)
        }

        def product(
            block: WeightBlock, own: Tensor, source: Tensor | None, effects: Any = effects
        ) -> Tensor:
            effect = effects.get(block.name, 0.0) * (1.0 if lookup else float(height))
            return plain_product(block, own, source) + effect

        some = {name: each[part] for name, each in weights.items()}
        yield layers.forward(some, x.expand(levels, -1), product).outputs


def _parameters(state: FitState, network: MLPWeights, taken: set[Hashable]) -> Iterator[Term]:
    """Yield the likelihood's learned parameters, under the names of its options."""
    for i, task in enumerate(network.resolved.tasks):
        targets = state.encoding.targets.parts[i]
        for site in task.likelihood.priors():
            span = state.program.sites[task.prefix + site].span
            draws = torch.cat([some[:, span].exp() for some in state.some_positions()]).numpy()
            if site == NOISE and task.prefix + NOISE_HEAD in network.layers.heads:
                draws = _noise_at_average_row(state, i)
            scale = _scale_of(task.likelihood)
            if not task.likelihood.is_ordered:
                scale = {"log": "relative"}.get(scale, scale) if site == NOISE else "unitless"
            for name, output, own in task.likelihood.reported(site, draws, targets):
                name = f"{name} of the likelihood" if name in taken else name
                yield Term("likelihood", name, output, scale, own)


def _noise_at_average_row(state: FitState, task: int) -> Floats:
    """The site alone is not identified where the noise has a head, which multiplies it."""
    x = torch.from_numpy(state.encoding.inputs.scaled(_average_row(state)))
    likelihood, part = state.likelihood.parts(state.components(Rows(x)))[task]
    symmetric: Any = likelihood.symmetric(part, x.new_zeros(1))[1]
    return symmetric.scale.reshape(state.draws, -1).numpy()
