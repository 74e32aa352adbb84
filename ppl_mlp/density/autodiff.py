"""Values and gradients of a Pyro model, for a batch of chains."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ppl_mlp._internal.batching import over_draws
from ppl_mlp._internal.handlers import unvalidated
from ppl_mlp._internal.torch_internals import record_graph
from ppl_mlp._internal.warning import warn
from ppl_mlp.density.recording import RecordingError, has_dynamic_shapes, recordable
from ppl_mlp.rows import Rows

Evaluation = Callable[..., tuple[Tensor, Tensor]]

CALLS_BEFORE_RECORDING = 200
"""A graph is recorded at this many calls of one shape.

It is a heuristic: recording has a fixed cost, which a short run would not earn back.
"""
_READS_A_VALUE = "get value out of a tracing tensor"
"""With these words the recorder refuses a model that uses `.item()`, or an `if` on a tensor."""
_VALUE_TOLERANCE, _GRADIENT_TOLERANCE = 1e-6, 1e-3
"""A replay runs Pyro's own operations, so only the order of a sum may differ."""


class BatchedGradient:
    """Differentiates ``function(position, *data)`` at each row of a batch of positions.

    On small tables Pyro's handlers and `vmap` cost far more than the arithmetic. So once
    arguments of some shape keep coming, their tensor operations are recorded and replayed.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self.calls_before_recording = CALLS_BEFORE_RECORDING
        self._calls: Counter[object] = Counter()
        self._replays: dict[object, Evaluation] = {}

    def __call__(self, positions: Tensor, *data: Any) -> tuple[Tensor, Tensor]:
        shape = (positions.shape, positions.dtype, data[0].rows)
        if shape not in self._replays:
            self._calls[shape] += 1
            if self._calls[shape] < self.calls_before_recording:
                return self._eager(positions, *data)
            self._replays[shape] = self._record(positions, *data)
        with torch.no_grad():
            return self._replays[shape](positions.contiguous(), *data)

    @property
    def is_static(self) -> bool:
        """Return whether the function is known to run the same operations on any values."""
        return bool(self._replays) and self._eager not in self._replays.values()

    def _eager(self, positions: Tensor, *data: Rows | Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            positions = positions.detach().requires_grad_()
            values = over_draws(lambda position: self._function(position, *data), positions)
            (gradient,) = torch.autograd.grad(values.sum(), positions)
        return values.detach(), gradient

    def _record(self, positions: Tensor, *data: Any) -> Evaluation:
        try:
            with unvalidated(), recordable():
                graph = record_graph(self._eager, positions.contiguous(), *data)
            if has_dynamic_shapes(graph.graph):
                return self._eager
            graph.graph.eliminate_dead_code()
            graph.recompile()
            if (agrees := self._agrees(graph.forward, positions, *data)) is not False:
                return graph.forward if agrees else self._eager
            fault = "the recording disagrees with Pyro"
        except Exception as error:  # A fault of the model's own recurs when it is run afresh.
            if isinstance(error, RecordingError) or _READS_A_VALUE in str(error):
                return self._eager
            fault = repr(error)
        warn(f"Pyro's gradient is not recorded, so is slower: {fault}.")
        return self._eager

    def _agrees(
        self, replay: Evaluation, positions: Tensor, batch: Rows, weights: Tensor
    ) -> bool | None:
        """Compare a recording with Pyro at other positions, on other rows, under other weights.

        Return None if Pyro is not finite at any of them, so that nothing can be said.
        """
        generator = torch.Generator().manual_seed(0)
        shuffled = torch.randperm(batch.rows, generator=generator, device="cpu")
        resampled = torch.randint(batch.rows, (batch.rows,), generator=generator, device="cpu")
        results = []
        for rows in (shuffled, resampled):
            noise = torch.randn(positions.shape, generator=generator, device="cpu").to(positions)
            moved = (positions + 0.1 * noise).contiguous()
            arguments = (moved, batch.take(rows.to(positions.device)), weights + 0.5)
            with torch.no_grad():
                results.append((*self._eager(*arguments), *replay(*arguments)))
        value, gradient, replayed_value, replayed_gradient = map(
            torch.cat, zip(*results, strict=True)
        )
        if not (finite := value.isfinite() & gradient.isfinite().all(1)).any():
            return None
        # A coordinate's gradient may cancel at one position, so its scale is taken over them all.
        scale = gradient[finite].abs().amax(0)
        allowed = _GRADIENT_TOLERANCE * scale + _VALUE_TOLERANCE * scale.max()
        same_value = (replayed_value - value).abs() <= _VALUE_TOLERANCE * (value.abs() + batch.rows)
        same_gradient = ((replayed_gradient - gradient).abs() <= allowed).all(1)
        return bool((same_value & same_gradient)[finite].all())
