"""A target whose gradient and inner loops are compiled."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_mlp.backends.native import optimizer_twins, sampler_twins
from ppl_mlp.backends.native.arrays import Reals, aligned_zeros
from ppl_mlp.backends.native.calls import Steps, evaluate, gather
from ppl_mlp.backends.native.runner import KernelRunner
from ppl_mlp.backends.native.simd import TILE
from ppl_mlp.density import Target
from ppl_mlp.inference.noise import Normals
from ppl_mlp.inference.optim.batches import Batches
from ppl_mlp.rows import Rows

_SHARD_TILES = 4096 // TILE
"""A gradient is split over rows in fixed shards, whatever the number of threads."""

_LARGEST_FOR_LOOPS = 2e7
"""Above this many rows times weights, full-batch loops stay in torch, so threads can share rows."""
_GATHERED_BYTES = 2**22
"""Minibatches are gathered this many bytes at a time, which stay in the cache for every chain."""
_FIXED_WORK = 20_000
"""The fixed cost of a step, about a microsecond, in units of rows times weights."""


class NativeTarget(Target):
    """Runs the fused kernel or a tape, whichever its runner holds."""

    def __init__(self, target: Target, runner: KernelRunner) -> None:
        super().__init__(target.program, target.data, target.holdout, target.start)
        self.notes = target.notes
        self._runner, self.path = runner, runner.kernel.path
        self._data = runner.kernel.pack(self.data, runner.call)
        self.tree_size = math.inf
        """The mean steps of NUTS's last trees, which says whether the next are worth threads."""
        self._shares_rows = self.rows * runner.kernel.row_cost > _LARGEST_FOR_LOOPS
        twins = [*optimizer_twins.IN_ANY_PRECISION]
        if self.x.dtype == torch.float32:
            twins += [*optimizer_twins.IN_SINGLE_PRECISION, sampler_twins.langevin_steps]
        twins += [] if self._shares_rows else sampler_twins.FULL_BATCH
        self.loops = {twin.__name__: twin for twin in twins}

    @property
    def compile_seconds(self) -> float:
        return self._runner.compile_seconds

    def _on(self, data: Rows) -> Target:
        plain = super()._on(data)
        return NativeTarget(plain, self._runner) if self._runner.kernel.can_pack(data) else plain

    def _evaluate(
        self, position: Tensor, batch: Rows, weight: float, prior_weight: float
    ) -> tuple[Tensor, Tensor]:
        runner = self._runner
        data = self._data if batch is self.data else runner.kernel.pack(batch, runner.call)
        positions, starts = _array(position.to(self.x.dtype)), range(0, len(data), _SHARD_TILES)
        gradients = np.empty((len(positions), len(starts), self.dim), positions.dtype)
        shards = [data[start : start + _SHARD_TILES] for start in starts]
        tasks = [  # Only the first shard adds the prior.
            (shard, at, gradients[chain, i], 0.0 if i else float(prior_weight), float(weight))
            for chain, at in enumerate(positions)
            for i, shard in enumerate(shards)
        ]
        values = runner.run(evaluate, tasks, len(positions) * self._work(batch.rows))
        value = np.array(values).reshape(len(positions), -1).sum(1)
        return torch.from_numpy(value), torch.from_numpy(gradients.sum(1)).to(position.dtype)

    def _loop(self, function: Any, tasks: list[Any], work: float, weight: float) -> None:
        self._runner.run(function, tasks, work, weight, [*map(_array, self.prior or ())])

    def _work(self, rows: int) -> int:
        return rows * self._runner.kernel.row_cost + _FIXED_WORK

    def each_chain(
        self, function: Any, own: Iterable[Tensor], shared: Iterable[object], gradients: float
    ) -> None:
        """Call a compiled loop on each chain's row of the tensors `own`, which it may write to.

        `gradients` is about how many each chain will take.
        """
        tasks = [(self._data, *arguments) for arguments in _by_chain(own, shared)]
        work = len(tasks) * gradients * self._work(self.rows)
        self._loop(function, tasks, work, 1 / self.temperature)

    def compiles(self, stream: Batches, noise: object = None) -> bool:
        """Say whether a compiled loop should take these minibatches and this noise."""
        is_seeded = noise is None or isinstance(noise, Normals)
        return is_seeded and (stream.size is not None or not self._shares_rows)

    def each_chain_on(
        self,
        stream: Batches,
        steps: int,
        function: Any,
        own: Iterable[Tensor],
        shared: Iterable[object],
        samples: int = 1,
    ) -> None:
        """As `each_chain`, for a loop that first takes `Steps`, and reads a minibatch in each.

        It counts `samples` gradients for each chain and step.
        """
        chains, size = _by_chain(own, shared), stream.size or self.rows
        work, weight = len(chains) * self._work(size), self.rows / size / self.temperature
        for data, part in self._minibatches(stream, steps):
            tasks = [(data, part, *arguments) for arguments in chains]
            self._loop(function, tasks, work * (part.stop - part.start), weight)
        self.work.add(len(chains) * steps * samples, size)

    def _minibatches(self, stream: Batches, steps: int) -> Iterator[tuple[Reals, Steps]]:
        """Yield the first minibatch of each stretch of steps. The rest follow it in memory."""
        if stream.size is None:
            yield self._data, Steps(0, steps, 0)
            return
        shape = math.ceil(stream.size / TILE), *self._data.shape[1:]
        stride = math.prod(shape) * self._data.itemsize
        most = min(steps, max(1, _GATHERED_BYTES // stride))
        gathered = aligned_zeros(most, *shape, dtype=self._data.dtype.type)
        for start in range(0, steps, most):
            rows = _array(stream.take(min(most, steps - start)))
            self._runner.call(gather, self._by_row, rows, gathered)
            yield gathered[0], Steps(start, start + len(rows), stride)

    @cached_property
    def _by_row(self) -> Reals:
        return np.ascontiguousarray(self._data.transpose(0, 2, 1)).reshape(-1, self._data.shape[1])


def _array(tensor: Tensor) -> Reals:
    return tensor.detach().contiguous().numpy()


def _by_chain(own: Iterable[Tensor], shared: Iterable[object]) -> list[tuple[Any, ...]]:
    common = [_array(value) if isinstance(value, Tensor) else value for value in shared]
    return [(*rows, *common) for rows in zip(*map(_array, own), strict=True)]
