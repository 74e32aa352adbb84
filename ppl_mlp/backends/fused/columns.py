"""How rows are packed into the first units of the kernel's stack, which `plan` describes."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_mlp.backends.fused.plan import LEVEL
from ppl_mlp.backends.native.arrays import Floats, Table, tiled_rows
from ppl_mlp.data.rows import Rows
from ppl_mlp.density import NetworkProgram
from ppl_mlp.models.layers import INPUT, LINEAR
from ppl_mlp.models.likelihoods import Warped

_FEWEST_LEVELS, _FEWEST_GATHERED = 10, 40
"""Dense products are as quick for a smaller category, or for fewer one-hot columns in all."""


class Columns:
    """With `gather`, large categories that are plainly one-hot in `data` become indices."""

    def __init__(self, program: NetworkProgram, data: Rows, *, gather: bool) -> None:
        self._layers, self._outputs = program.network.layers, program.network.resolved.outputs
        self._options = [name for name in ("offset", "censored") if getattr(data, name) is not None]
        likelihood = program.likelihood
        self._warp = likelihood.warp if isinstance(likelihood, Warped) else None
        self._low, self._high = data.x.aminmax(dim=0)
        spans = [
            range(first, first + count)
            for first, count, is_index in self._layers.categories
            if gather and not is_index and count >= _FEWEST_LEVELS
        ]
        spans = [span for span in spans if self._is_one_hot(data.x, span)]
        self.spans = spans if sum(map(len, spans)) >= _FEWEST_GATHERED else []
        hot = {i for span in self.spans for i in span}
        self.dense = [i for i in range(self._layers.inputs) if i not in hot]

    def _is_one_hot(self, x: Tensor, span: range) -> bool:
        own, low, high = (each[..., span.start : span.stop] for each in (x, self._low, self._high))
        return bool(((own == low) | (own == high)).all() and ((own != low).sum(1) <= 1).all())

    def can_pack(self, batch: Rows) -> bool:
        return all(self._is_one_hot(batch.x, span) for span in self.spans)

    @cached_property
    def first(self) -> dict[Any, int]:
        """Return where each kind of column begins. The weight comes last."""
        sizes = {None: 1, INPUT: len(self.dense), "targets": self._outputs}
        sizes |= {"gathered": len(self.spans), "cosines": len(self._layers.embedding.inputs)}
        sizes[LINEAR] = len(self._layers.linear)
        warp = ["log_slope"] if self._warp else []
        single = [*self._layers.lookups, *self._options, *warp, "weight"]
        sizes |= dict.fromkeys(single, 1)
        return dict(zip(sizes, np.cumsum([0, *sizes.values()]).tolist(), strict=False))

    @property
    def levels(self) -> Table:
        low, height = self._low.tolist(), (self._high - self._low).tolist()
        return np.array([(i, low[i], height[i]) for span in self.spans for i in span], LEVEL)

    def runs(self) -> list[tuple[int, int, int]]:
        """Return each stretch of dense inputs as its first input, its length and its first unit."""
        starts = [j for j, i in enumerate(self.dense) if j == 0 or self.dense[j - 1] != i - 1]
        ends = [*starts[1:], len(self.dense)]
        return [(self.dense[a], b - a, 1 + a) for a, b in zip(starts, ends, strict=False)]

    def pack(self, batch: Rows) -> Floats:
        layers, x, ones = self._layers, batch.x, torch.ones(batch.rows)
        weight = ones if batch.weight is None else batch.weight
        y, log_slope = torch.zeros(batch.rows, self._outputs) if batch.y is None else batch.y, None
        if self._warp:
            y, log_slope = self._warp.forward(y.double().reshape(-1))
            log_slope = log_slope * weight * (1 if batch.censored is None else batch.censored == 0)
        fields = (
            ones,
            layers.dense(x)[:, self.dense] if self.spans else layers.dense(x),
            y,
            *self._indices(x),
            layers.embedding.angles(x.double()).cos() if layers.embedding.inputs else None,
            x[:, layers.linear] if layers.linear else None,
            *(x[:, i] for i, _ in layers.lookups.values()),
            *(getattr(batch, name) for name in self._options),
            log_slope,
            weight,
        )
        arrays = (each.numpy() for each in fields if each is not None)
        return tiled_rows([a if a.ndim == 2 else a[:, None] for a in arrays])

    def _indices(self, x: Tensor) -> list[Tensor]:
        indices, before = [], 1
        for span in self.spans:
            hot, level = (x[:, span.start : span.stop] != self._low[span.start : span.stop]).max(1)
            indices.append((before + level) * hot)
            before += len(span)
        return indices
