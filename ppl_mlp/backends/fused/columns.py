"""How inputs are packed into the first units of the kernel's stack, which `plan` describes."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_mlp.backends.fused.plan import LEVEL
from ppl_mlp.backends.native.arrays import Floats, Reals, Table, tiled_rows
from ppl_mlp.density import MLPProgram
from ppl_mlp.models.layers import INPUT, LINEAR

_FEWEST_LEVELS, _FEWEST_GATHERED = 10, 40
"""Dense products are as quick for a smaller category, or for fewer one-hot columns in all."""


class Columns:
    """With `gather`, large categories that are plainly one-hot in `x` become indices."""

    def __init__(self, program: MLPProgram, x: Tensor, *, gather: bool) -> None:
        self._layers = program.network.layers
        self._low, self._high = x.aminmax(dim=0)
        spans = [
            range(first, first + count)
            for first, count, is_index in self._layers.categories
            if gather and not is_index and count >= _FEWEST_LEVELS
        ]
        spans = [span for span in spans if self._is_one_hot(x, span)]
        self.spans = spans if sum(map(len, spans)) >= _FEWEST_GATHERED else []
        hot = {i for span in self.spans for i in span}
        self.dense = [i for i in range(self._layers.units[INPUT]) if i not in hot]

    def _is_one_hot(self, x: Tensor, span: range) -> bool:
        own, low, high = (each[..., span.start : span.stop] for each in (x, self._low, self._high))
        return bool(((own == low) | (own == high)).all() and ((own != low).sum(1) <= 1).all())

    def can_pack(self, x: Tensor) -> bool:
        return all(self._is_one_hot(x, span) for span in self.spans)

    @cached_property
    def first(self) -> dict[Any, int]:
        """Return where each kind of column begins. The observed ones come last."""
        sizes = {None: 1, INPUT: len(self.dense)}
        sizes |= {"gathered": len(self.spans), "cosines": len(self._layers.embedding.inputs)}
        sizes[LINEAR] = len(self._layers.linear)
        sizes |= dict.fromkeys([*self._layers.lookups, "observed"], 1)
        return dict(zip(sizes, np.cumsum([0, *sizes.values()]).tolist(), strict=False))

    @property
    def levels(self) -> Table:
        low, height = self._low.tolist(), (self._high - self._low).tolist()
        return np.array([(i, low[i], height[i]) for span in self.spans for i in span], LEVEL)

    def pack(self, x: Tensor, observed: Sequence[Reals] = ()) -> Floats:
        layers = self._layers
        dense = layers.embedding.extended(layers.dense(x), x)
        fields = (
            torch.ones(len(x)),
            dense[:, self.dense] if self.spans else dense,
            *self._indices(x),
            layers.embedding.angles(x.double()).cos() if layers.embedding.inputs else None,
            x[:, layers.linear] if layers.linear else None,
            *(x[:, i] for i, _ in layers.lookups.values()),
        )
        return tiled_rows([*(each.numpy() for each in fields if each is not None), *observed])

    def _indices(self, x: Tensor) -> list[Tensor]:
        indices, before = [], 1
        for span in self.spans:
            hot, level = (x[:, span.start : span.stop] != self._low[span.start : span.stop]).max(1)
            indices.append((before + level) * hot)
            before += len(span)
        return indices
