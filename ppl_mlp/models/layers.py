"""The shape of a network: its layers, and the weight blocks that connect them."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_mlp.likelihoods.base import NOISE_HEAD, OUTPUT
from ppl_mlp.models.activations import ACTIVATIONS
from ppl_mlp.models.embedding import Embedding
from ppl_mlp.models.roles import SIGNS, Roles

INPUT = "input"
LINEAR = "linear"
"""The source of the inputs that have one coefficient each."""
EMBEDDING, PERIODIC = "embedding", "periodic"
"""The layer that shifts the embedded inputs, and its source: the cosines that it sums."""

_EMBEDDING_GAIN = 0.1
"""At scales of 1, an embedding shifts its input by about this many sds. Set on validation rows."""

Skips = tuple[tuple[str, str], ...]
"""A skip connection names a lower and a higher layer. `OUTPUT` stands for every head."""

Categories = tuple[tuple[int, int, bool], ...]
"""Each gives a category's first input, its levels, and whether that input is a level's index."""


def layer_names(depth: int) -> list[str]:
    return [INPUT, *(f"hidden{number}" for number in range(1, depth + 1)), OUTPUT]


@dataclass(frozen=True)
class WeightBlock:
    """Describes weights into `layer`: a matrix from `source`, or the biases if that is None."""

    name: str
    layer: str
    source: str | None
    units: int
    fan_in: int
    is_lookup: bool = False
    """Whether its source is a category's index, which picks one column of the matrix."""
    scale_of: tuple[int, ...] | None = None
    """The index of each source unit's scale, if some share one, as a category's levels do."""

    @property
    def gain(self) -> float:
        """Return the sd of weights that keeps a unit's pre-activation at unit variance."""
        if self.source == PERIODIC:
            return _EMBEDDING_GAIN
        return 1.0 if self.is_lookup else self.fan_in**-0.5

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.units,) if self.source is None else (self.units, self.fan_in)


Product = Callable[[WeightBlock, Tensor, Tensor | None], Tensor]
"""Computes a weight block's term in its layer's pre-activations, as ``(..., rows, units)``.

It takes the block, its weights, and its source's activations, which are None for biases.
"""


def plain_product(block: WeightBlock, weights: Tensor, source: Tensor | None) -> Tensor:
    if source is None:
        return weights.unsqueeze(-2)
    if block.is_lookup:  # An index of -1 has no effect.
        return weights.mT[..., source.long().clamp(min=0), :] * (source >= 0)[:, None]
    if block.source == PERIODIC:
        by_input = weights.reshape(*weights.shape[:-2], *source.shape[1:])
        if by_input.dim() == 2:
            return (source * by_input).sum(-1)
        return torch.einsum("rik,...ik->...ri", source, by_input)
    return source @ weights.mT


class ForwardPass(NamedTuple):
    """Holds the results of a forward pass. Each tensor is ``(..., rows, units)``."""

    outputs: Tensor
    """The heads, concatenated along the last axis."""
    preactivations: dict[str, Tensor]
    """The pre-activations of each hidden layer and head."""
    activations: dict[str, Tensor]
    """The inputs, and the activations of each hidden layer."""


@dataclass(frozen=True)
class Layers:
    """Stacks hidden layers under one or more linear `heads`, which map names to sizes."""

    inputs: int
    hidden: Sequence[int]
    heads: Mapping[str, int]
    activation: str
    bias: bool
    skips: Skips
    categories: Categories = ()
    embedding: Embedding = Embedding()
    roles: Roles = ()
    head_signs: Mapping[str, int | None] = field(default_factory=dict)
    """Under monotone inputs: 1 for a head that follows them, -1 for one that opposes them, 0 for
    one that must ignore them, and None for one that is free.
    """

    @cached_property
    def linear(self) -> list[int]:
        return [i for i, role in enumerate(self.roles) if role == "linear"]

    @cached_property
    def signs(self) -> dict[str, list[list[float]]]:
        """Map each constrained block to its weights' signs: 1, -1, 0 for none, or NaN for any.

        The first half of each hidden layer rises with the monotone inputs, and the rest never sees
        them. All of it may do anything with the other inputs.
        """
        if not (monotone := [SIGNS.get(role, 0) for role in self.roles]) or not any(monotone):
            return {}
        share = 2 if "free" in self.roles else 1
        hidden = list(self.units.items())[1 : 1 + len(self.hidden)]
        own: dict[str, Sequence[int | None]] = {INPUT: monotone + [0] * self.embedding.further}
        own |= {name: [int(share * i < units) for i in range(units)] for name, units in hidden}
        own |= {name: [self.head_signs[name]] * units for name, units in self.heads.items()}
        return {
            block.name: [
                [to * of if of and to is not None else math.nan for of in own[block.source]]
                for to in own[block.layer]
            ]
            for block in self.blocks
            if block.source in own
        }

    def constrained(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Give each weight its sign. Its prior is symmetric, so this folds it at 0."""
        found = dict(weights)
        for name, table in self.signs.items():
            signs = found[name].new_tensor(table)
            found[name] = found[name].where(signs.isnan(), signs.nan_to_num() * found[name].abs())
        return found

    @cached_property
    def lookups(self) -> dict[str, tuple[int, int]]:
        """Map the source of each category that is given by index to its input and its levels."""
        indexed = ((first, count) for first, count, is_index in self.categories if is_index)
        return {f"levels{number}": pair for number, pair in enumerate(indexed, start=1)}

    @cached_property
    def scale_of(self) -> tuple[int, ...] | None:
        """Return the index of each input's scale, or None if no one-hot columns share a scale."""
        one_hot = [(first, count) for first, count, is_index in self.categories if not is_index]
        later = {i for first, count in one_hot for i in range(first + 1, first + count)}
        starts = itertools.accumulate(i not in later for i in range(self.units[INPUT]))
        return tuple(count - 1 for count in starts) if later else None

    def dense(self, x: Tensor) -> Tensor:
        """Return the inputs as the weight matrices see them, with 0 in place of the others."""
        indices = [first for first, _ in self.lookups.values()]
        indices += [i for i, role in enumerate(self.roles) if role in ("linear", "reference")]
        return x * x.new_tensor([i not in indices for i in range(self.inputs)]) if indices else x

    @cached_property
    def units(self) -> dict[str, int]:
        """Return the size of every layer, from the inputs to the heads."""
        names = layer_names(len(self.hidden))[:-1]
        sources = self.inputs + self.embedding.further
        return {**dict(zip(names, [sources, *self.hidden], strict=True)), **self.heads}

    @cached_property
    def blocks(self) -> tuple[WeightBlock, ...]:
        """Return every weight block, in the order of the layers that they feed."""
        blocks = []
        if embedded := len(self.embedding.inputs):
            own = tuple(i for i in range(embedded) for _ in range(self.embedding.frequencies))
            name = f"{EMBEDDING}_weight"
            blocks.append(WeightBlock(name, EMBEDDING, PERIODIC, 1, len(own), scale_of=own))
        below = INPUT
        for layer, units in list(self.units.items())[1:]:
            blocks.append(WeightBlock(f"{layer}_weight", layer, below, units, self.units[below]))
            for low, high in self.skips:
                if high == (OUTPUT if layer in self.heads else layer):
                    name = f"{layer}_from_{low}"
                    blocks.append(WeightBlock(name, layer, low, units, self.units[low]))
            if layer in self.heads and not layer.endswith(NOISE_HEAD):
                for source, (_, levels) in self.lookups.items():
                    name = f"{layer}_from_{source}"
                    blocks.append(WeightBlock(name, layer, source, units, levels, is_lookup=True))
                if self.linear:
                    name = f"{layer}_from_{LINEAR}"
                    blocks.append(WeightBlock(name, layer, LINEAR, units, len(self.linear)))
            if self.bias:
                blocks.append(WeightBlock(f"{layer}_bias", layer, None, units, 1))
            if layer not in self.heads:
                below = layer
        return tuple(replace(b, scale_of=self.scale_of) if b.source == INPUT else b for b in blocks)

    def forward(
        self, weights: Mapping[str, Tensor], x: Tensor, product: Product = plain_product
    ) -> ForwardPass:
        """Run rows `x` through the network. Weights may share leading batch dimensions."""
        preactivations: dict[str, Tensor] = {}
        activations = {INPUT: self.embedding.extended(self.dense(x), x)}
        activations |= {k: x[:, i] for k, (i, _) in self.lookups.items()}
        weights = self.constrained(weights)
        if self.linear:
            activations[LINEAR] = x[:, x.new_tensor(self.linear).long()]
        if self.embedding.inputs:
            activations[PERIODIC] = self.embedding.features(x)
        activation = ACTIVATIONS[self.activation].function
        for block in self.blocks:
            layer, source = block.layer, block.source
            if source is not None and source not in activations:
                activations[source] = activation(preactivations[source])
            term = product(block, weights[block.name], activations.get(source or ""))
            earlier = preactivations.get(layer)
            preactivations[layer] = term if earlier is None else earlier + term
            if layer == EMBEDDING:
                activations[INPUT] = self.embedding.added(activations[INPUT], term)
        outputs = torch.cat([preactivations[head] for head in self.heads], dim=-1)
        return ForwardPass(outputs, preactivations, activations)
