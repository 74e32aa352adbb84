"""Periodic embeddings, which let a network learn steps and ripples in single inputs.

An embedded input x becomes ``x + sum(w[k] * cos(k * pi * u) / k)`` over k from 1, where u is its
approximate rank among the training rows, from 0 to 1. With Gaussian weights that sum is a Brownian
motion in u, cut off at a frequency. Its terms are nearly orthogonal over the training rows, so
their weights are nearly independent in the posterior, and it is constant beyond those rows.

Each further channel is one more input of the first layer: the standardised rank, plus a sum of its
own. It is free of the input's long tails, and lets two inputs interact in fine detail. That rank
goes on rising where there are no rows.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ppl_mlp.rows.frames import Floats

Knots = tuple[tuple[int, tuple[float, ...], tuple[float, ...]], ...]
"""For each embedded input: its index, rising values of it, and their ranks. u interpolates."""

_FEWEST_VALUES = 6
"""An input with fewer values needs no embedding: the hidden layers can tell them apart."""
_MOST_KNOTS = 9


def embeddable(x: Floats, indices: list[int]) -> list[int]:
    """Return the inputs that take several values, apart from those that are `indices`."""
    counts = 1 + (np.diff(np.sort(x, axis=0), axis=0) > 0).sum(0)
    return [i for i in np.flatnonzero(counts >= _FEWEST_VALUES).tolist() if i not in indices]


def knots_of(x: Floats, inputs: list[int]) -> Knots:
    return tuple((i, *_rank_curve(np.unique(x[:, i]))) for i in inputs)


def _rank_curve(values: Floats) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Add knots where the curve is worst, until the rest is no more than sampling error.

    A kink at every chance gap between rows would distort a regular ripple.
    """
    ranks, knots = np.linspace(0, 1, len(values)), [0, len(values) - 1]
    while len(knots) < _MOST_KNOTS:
        errors = np.abs(np.interp(values, values[knots], ranks[knots]) - ranks)
        if errors.max() < min(1.63 / len(values) ** 0.5, 0.25):  # Kolmogorov's 1% bound.
            break
        knots = sorted([*knots, int(errors.argmax())])
    return tuple(values[knots].tolist()), tuple(ranks[knots].tolist())


def _rising_segments(values: Floats, ranks: Floats) -> tuple[Floats, ...]:
    """Make a rank curve rise across gaps in the rows, and beyond them.

    A rank is flat there, so a network that leaned on it would be too, with narrow bands. Returns
    each segment's start, its least and greatest distance from that, and its slope.
    """
    widths = np.diff(values)
    slopes = np.diff(ranks) / widths
    slopes = np.minimum(np.maximum.accumulate(slopes), np.maximum.accumulate(slopes[::-1])[::-1])
    slopes /= slopes @ widths
    before, after = np.minimum(slopes[[0, -1]], 1 / widths.sum())  # A dense end is very steep.
    low, high = np.r_[-np.inf, np.zeros(len(values))], np.r_[0, widths, np.inf]
    return np.r_[values[0], values], low, high, np.r_[before, slopes, after]


@dataclass(frozen=True)
class Embedding:
    knots: Knots = ()
    frequencies: int = 0
    channels: int = 1
    width: int = 0
    """The number of the network's inputs, which the further channels follow."""

    @property
    def columns(self) -> list[int]:
        """Return the input that each channel embeds."""
        return [i for i, _, _ in self.knots] * self.channels if self.frequencies else []

    @property
    def further(self) -> int:
        return len(self.columns) - len(self.columns) // self.channels

    @property
    def inputs(self) -> list[int]:
        """Return each channel's place among the first layer's sources."""
        own = self.columns[: len(self.knots)]
        return [*own, *range(self.width, self.width + self.further)]

    @cached_property
    def _segments(self) -> list[list[list[float]]]:
        """Return each segment's start, width and rise, as ``(3, channels, segments)``."""
        table = np.zeros((3, len(self.knots), max(len(values) for _, values, _ in self.knots) - 1))
        table[1] = 1.0
        for j, (_, values, ranks) in enumerate(self.knots):
            table[:, j, : len(values) - 1] = values[:-1], np.diff(values), np.diff(ranks)
        return np.tile(table, (1, self.channels, 1)).tolist()

    @cached_property
    def _rising(self) -> list[list[list[float]]]:
        """Return `_rising_segments` for the further channels, as ``(4, channels, segments)``."""
        table = np.zeros((4, len(self.knots), max(len(values) for _, values, _ in self.knots) + 1))
        for j, (_, values, ranks) in enumerate(self.knots):
            table[:, j, : len(values) + 1] = _rising_segments(np.array(values), np.array(ranks))
        return np.tile(table, (1, self.channels - 1, 1)).tolist()

    def angles(self, x: Tensor) -> Tensor:
        """Return ``pi * u``, as ``(rows, channels)``."""
        start, width, rise = x.new_tensor(self._segments)
        own = x[:, x.new_tensor(self.columns).long()]
        return math.pi * (((own[..., None] - start) / width).clamp(0, 1) * rise).sum(-1)

    def extended(self, dense: Tensor, x: Tensor) -> Tensor:
        """Append the further channels of the rows `x`, before their sums, to the `dense` inputs."""
        if not self.further:
            return dense
        start, low, high, slope = x.new_tensor(self._rising)
        own = x[:, x.new_tensor(self.columns[len(self.knots) :]).long()]
        ranks = ((own[..., None] - start).maximum(low).minimum(high) * slope).sum(-1)
        return torch.cat([dense, (ranks - 0.5) * 12**0.5], dim=-1)

    def features(self, x: Tensor) -> Tensor:
        """Return what the weights multiply, as ``(rows, channels, frequencies)``."""
        k = x.new_tensor(range(1, self.frequencies + 1))
        return (self.angles(x)[..., None] * k).cos() / k

    def added(self, x: Tensor, shifts: Tensor) -> Tensor:
        """Add ``(..., rows, channels)`` `shifts` to those inputs of `x`."""
        own = {i: j + 1 for j, i in enumerate(self.inputs)}
        padded = torch.nn.functional.pad(shifts, (1, 0))
        return x + padded[..., x.new_tensor([own.get(i, 0) for i in range(x.shape[-1])]).long()]
