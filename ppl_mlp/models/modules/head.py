"""The part of a module's forward pass that follows its frozen layers, recorded for replay."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ppl_mlp.models.modules.operations import Operation, Operations, Slot, mapped, results_of


@dataclass(frozen=True)
class _PerRow:
    """An argument that is this multiple of the number of rows, as in ``h.view(len(x), -1)``."""

    times: int


@dataclass(frozen=True)
class _Feature:
    """A tensor of the frozen part whose `axis` runs over the rows. `shape` is one row's share."""

    slot: Slot
    axis: int
    shape: torch.Size
    dtype: torch.dtype

    def flattened(self, tensor: Tensor) -> Tensor:
        return tensor.movedim(self.axis, 0).reshape(-1, self.shape.numel())

    def restored(self, columns: Tensor) -> Tensor:
        tensor = columns.reshape(-1, *self.shape[1:]).movedim(0, self.axis)
        dtype = columns.dtype if self.dtype.is_floating_point else self.dtype
        return tensor.to(dtype).clone(memory_format=torch.contiguous_format)


class Head:
    """Replays the operations that depend on inferred parameters, from the frozen part's features.

    Two recordings, of `few` and of `more` rows, tell features from constants, and sizes that count
    the rows from those that do not. The module's `result` is a slot of the first.

    Raises:
        ValueError: With a clause that says why the operations cannot be replayed.
    """

    def __init__(self, few: Operations, more: Operations, result: Slot) -> None:
        if few.reads_values:
            raise ValueError("it reads in Python a value that depends on the other parameters")
        self._rows, self._result = (few.rows, more.rows), result
        self._outline = _outline(few)
        if self._outline != _outline(more):
            raise ValueError("its operations change with the number of rows")
        self._calls = [
            Operation(a.function, mapped(self._argument, a.arguments, b.arguments), a.results)
            for a, b in zip(few.calls, more.calls, strict=True)
        ]
        self._constants: dict[Slot, Tensor] = {}
        self._features: list[_Feature] = []
        for slot, tensor in few.given.items():
            if torch.equal(tensor, more.given[slot]):
                self._constants[slot] = tensor
            else:
                self._features.append(self._feature(slot, tensor, more.given[slot]))
        if not self._features:
            raise ValueError("its result does not depend on its inputs")
        self._widths = [feature.shape.numel() for feature in self._features]
        self.width = sum(self._widths)

    def _argument(self, few: Any, more: Any) -> Any:
        if few is more or few == more:
            return few
        if isinstance(few, int) and divmod(few, self._rows[0]) == (more / self._rows[1], 0):
            return _PerRow(few // self._rows[0])
        raise ValueError("its operations change with the number of rows")

    def _feature(self, slot: Slot, few: Tensor, more: Tensor) -> _Feature:
        sizes = mapped(self._argument, tuple(few.shape), tuple(more.shape))
        axes = [axis for axis, size in enumerate(sizes) if isinstance(size, _PerRow)]
        if len(axes) != 1:
            raise ValueError("what they compute has no single axis of rows")
        shape = torch.Size([sizes[axes[0]].times, *few.movedim(axes[0], 0).shape[1:]])
        return _Feature(slot, axes[0], shape, few.dtype)

    def features(self, recorded: Operations, dtype: torch.dtype) -> Tensor:
        """Return what the head reads of a `recorded` pass, as ``(rows, width)``."""
        same = _outline(recorded) == self._outline and not recorded.reads_values
        same = same and all(torch.equal(recorded.given[k], v) for k, v in self._constants.items())
        if not same or any(
            recorded.given[f.slot].numel() != recorded.rows * f.shape.numel()
            for f in self._features
        ):
            raise ValueError("its operations change with the values of its inputs")
        return torch.cat([f.flattened(recorded.given[f.slot]).to(dtype) for f in self._features], 1)

    def __call__(self, parameters: Mapping[str, Tensor], x: Tensor) -> Tensor:
        values = {Slot(name): value for name, value in parameters.items()}
        values |= {slot: on_device_of(x, each).clone() for slot, each in self._constants.items()}
        for feature, columns in zip(self._features, x.split(self._widths, dim=1), strict=True):
            values[feature.slot] = feature.restored(columns)

        def filled(leaf: Any) -> Any:
            if isinstance(leaf, Slot):
                return values[leaf]
            if isinstance(leaf, _PerRow):
                return leaf.times * len(x)
            return x.device if isinstance(leaf, torch.device) else leaf

        for function, arguments, results in self._calls:
            args, kwargs = mapped(filled, arguments)
            found = results_of(function, args, function(*args, **kwargs))
            values.update(zip(results, found, strict=True))
        return values[self._result]


def _outline(recorded: Operations) -> tuple[object, ...]:
    return list(recorded.given), [(call.function, call.results) for call in recorded.calls]


def on_device_of(x: Tensor, tensor: Tensor) -> Tensor:
    """Move a fixed `tensor` to the device of `x`, and to its precision unless it is integral."""
    return tensor.to(x) if tensor.is_floating_point() else tensor.to(x.device)
