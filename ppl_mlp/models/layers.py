"""The shape of a network: layers, and the blocks of weights that link them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

INPUT = "input"

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"tanh": torch.tanh, "relu": torch.relu}


@dataclass(frozen=True)
class Link:
    """One block of weights into `layer`: a matrix from `source`, or biases if that is None."""

    name: str
    layer: str
    source: str | None
    units: int
    fan_in: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.units,) if self.source is None else (self.units, self.fan_in)


class Pass(NamedTuple):
    """A forward pass. Each tensor is ``(..., rows, units)``."""

    outputs: Tensor
    """The heads, side by side."""
    sums: dict[str, Tensor]
    """Each layer before its activation."""
    activations: dict[str, Tensor]
    """The inputs, and each hidden layer after its activation."""


@dataclass(frozen=True)
class Layers:
    """A stack of hidden layers under one or more linear `heads`, given as name to units."""

    inputs: int
    hidden: Sequence[int]
    heads: Mapping[str, int]
    activation: str
    bias: bool
    skip: bool

    @cached_property
    def units(self) -> dict[str, int]:
        """The size of every layer, from the inputs to the heads."""
        hidden = {f"hidden{depth}": units for depth, units in enumerate(self.hidden, start=1)}
        return {INPUT: self.inputs, **hidden, **self.heads}

    @cached_property
    def links(self) -> tuple[Link, ...]:
        """Every block of weights, in the order of the layers that they feed."""
        links = []
        below = INPUT
        for layer, units in list(self.units.items())[1:]:
            links.append(Link(f"{layer}_weight", layer, below, units, self.units[below]))
            if self.skip and layer in self.heads and below != INPUT:
                links.append(Link(f"{layer}_from_input", layer, INPUT, units, self.inputs))
            if self.bias:
                links.append(Link(f"{layer}_bias", layer, None, units, 1))
            if layer not in self.heads:
                below = layer
        return tuple(links)

    def forward(self, weights: Mapping[str, Tensor], x: Tensor) -> Pass:
        """Run rows `x` through the network. Weights may share leading batch dimensions."""
        sums: dict[str, Tensor] = {}
        activations = {INPUT: x}
        for link in self.links:
            if link.source is None:
                term = weights[link.name].unsqueeze(-2)
            else:
                if link.source not in activations:
                    activations[link.source] = ACTIVATIONS[self.activation](sums[link.source])
                term = activations[link.source] @ weights[link.name].mT
            sums[link.layer] = sums[link.layer] + term if link.layer in sums else term
        return Pass(torch.cat([sums[head] for head in self.heads], dim=-1), sums, activations)
