"""A target whose gradient and integrator steps are replayed as CUDA graphs."""

import gc
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_mlp._internal.nested import map_tensors, tensors_in
from ppl_mlp.density import Target
from ppl_mlp.density.target import Work
from ppl_mlp.inference.mcmc.isokinetic import isokinetic_steps
from ppl_mlp.inference.mcmc.leapfrog import leapfrog
from ppl_mlp.rows import Rows

_CALLS_BEFORE_CAPTURE = 4
"""The eager calls before a capture. A heuristic that avoids capturing rarely used shapes."""
_MOST_GRAPHS = 16
"""The most graphs cached. A heuristic bound, since each keeps its working memory."""


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    result: object
    work: Work


class DeviceTarget(Target):
    """A target that captures repeated computations as CUDA graphs, and replays them.

    A step is many small kernels, so launching them one by one would take most of its time.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._gradient.calls_before_recording = 2
        self._graphs: dict[object, _Graph | None] = {}
        self._calls: Counter[object] = Counter()
        self._within = False
        loops: tuple[Any, ...] = (leapfrog, isokinetic_steps)
        self.loops = {loop.__name__: _replayed(loop.__wrapped__) for loop in loops}

    def _on(self, data: Rows) -> Target:
        return DeviceTarget(self.program, data, super()._on(data).holdout, self.start)

    def _differentiate(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        return self.replay(Target._differentiate, *arguments)

    def replay(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return ``function(self, *arguments)``, from a graph once the same signature recurs.

        A graph freezes every Python number that `function` reads. Those among the `arguments` are
        part of the signature. Any other that can change must be passed as a tensor.
        """
        if self._within or self.x.is_cpu:
            return function(self, *arguments)
        key = (function, map_tensors(lambda tensor: (tensor.shape, tensor.dtype), arguments))
        if key not in self._graphs:
            self._calls[key] += 1
            if self._calls[key] <= _CALLS_BEFORE_CAPTURE or not self._gradient.is_static:
                return function(self, *arguments)
            if len(self._graphs) >= _MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[key] = self._capture(function, arguments)
        if (graph := self._graphs[key]) is None:
            return function(self, *arguments)
        for held, given in zip(graph.inputs, tensors_in(arguments), strict=True):
            held.copy_(given)
        graph.graph.replay()
        self.work.gradients += graph.work.gradients
        self.work.rows += graph.work.rows
        return map_tensors(Tensor.clone, graph.result)

    def _capture(self, function: Callable[..., object], arguments: object) -> _Graph | None:
        """Capture `function` as a graph, or return None if the model synchronises with the host.

        A boolean mask or a Cholesky factorisation does that, for example. A failed capture leaves
        the stream and the random generator unusable, so a plain run looks for such waits first.
        """
        held = map_tensors(Tensor.clone, arguments)
        before, self.work, self._within = self.work, Work(), True
        try:
            if waits_for_host(lambda: function(self, *held)):
                return None
            self.work, graph = Work(), torch.cuda.CUDAGraph()
            stream = torch.cuda.Stream(self.x.device)
            # The outer context restores the caller's stream even if the capture fails.
            capture = torch.cuda.graph(graph, stream=stream)
            with _no_collection(), torch.cuda.stream(stream), capture:
                result = function(self, *held)
            return _Graph(graph, tensors_in(held), result, self.work)
        finally:
            self._within, self.work = False, before


def waits_for_host(run: Callable[[], object]) -> bool:
    """Say whether `run` synchronises. Any other fault recurs when it is run plainly."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # Torch calls the mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return False


@contextmanager
def _no_collection() -> Iterator[None]:
    """Keep the collector from freeing an earlier fit's graph, which would spoil a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _replayed(loop: Callable[..., object]) -> Callable[..., object]:
    """Replay an inner loop, with the temperature as an input: SMC changes it at every stage."""

    def at_temperature(target: Target, temperature: Any, *arguments: object) -> object:
        before, target.temperature = target.temperature, temperature
        try:
            return loop(target, *arguments)
        finally:
            target.temperature = before

    def replayed(target: DeviceTarget, *arguments: object) -> object:
        temperature = target.x.new_full((), target.temperature, dtype=torch.float64)
        return target.replay(at_temperature, temperature, *arguments)

    return replayed
