"""A torch module as a function of its inferred parameters and of flat rows of numbers."""

import hashlib
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ppl_mlp._internal.batching import chunks
from ppl_mlp._internal.handlers import isolated, unvalidated
from ppl_mlp.models.modules.head import Head, on_device_of
from ppl_mlp.models.modules.operations import Operations
from ppl_mlp.rows.frames import Floats

_FEW, _MORE = 3, 5
"""The rows of the two recorded passes. They are primes, so that only their multiples scale."""
_INPUTS_AT_ONCE = 2**18
"""Input values in one pass of the frozen layers. A heuristic: their activations are far larger."""
_MOST_REMEMBERED = 2**24
"""The size limit of the feature cache, which serves repeated rows, as in a comparison's fits."""


class Reading(NamedTuple):
    """Says how a module takes a row."""

    shape: tuple[int, ...] | None = None
    """This is None for a flat row of any length."""
    integers: str | None = None
    """This names torch's dtype, if the module takes integers or truth values."""


FLAT = Reading()


class FlatModule(nn.Module):
    """Runs `module`, which it owns, with other values of the parameters that are `inferred`.

    Given two `example` rows, it is split: `features` computes all that the other parameters
    decide, and `run` goes on from there. Otherwise the features are the rows themselves.
    """

    def __init__(
        self,
        module: nn.Module,
        inferred: Collection[str],
        reading: Reading = FLAT,
        example: Tensor | None = None,
        *,
        is_split: bool = False,
    ) -> None:
        super().__init__()
        self.module, self.reading, self.example, self.is_split = module, reading, example, is_split
        self.given = {k: v.detach() for k, v in module.named_parameters() if k in inferred}
        self.dtype = precision_of(module)
        self._remembered: dict[bytes, NDArray[Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Pickle without the head, which holds functions that have no name to import."""
        return {k: v for k, v in vars(self).items() if k != "_head"}

    def _rows(self, count: int) -> Tensor:
        assert self.example is not None
        return self.example[torch.arange(count, device="cpu") % len(self.example)]

    def _read(self, x: Tensor) -> Tensor:
        shape, integers = self.reading
        x = x if shape is None else x.reshape(len(x), *shape)
        return x.to(getattr(torch, integers)) if integers else x.clone()

    def _record(self, x: Tensor) -> tuple[Operations, Any]:
        with unvalidated(), torch.no_grad(), torch.device("cpu"):
            own = {k: v for k, v in self.module.named_parameters() if k in self.given}
            rows = self._read(x)
            with Operations(own, len(x)) as recorded:
                return recorded, self.module(rows)

    @cached_property
    def _head(self) -> Head:
        (few, result), (more, _) = (self._record(self._rows(count)) for count in (_FEW, _MORE))
        if not isinstance(result, Tensor):
            raise ValueError("it returns no tensor")
        return Head(few, more, few.slot(result))

    def operations_on(self, x: Tensor) -> Operations:
        """Record what `run` does with some rows of features."""
        x = x[torch.arange(_FEW, device=x.device) % len(x)]
        values = {name: value.to(x, copy=True) for name, value in self.given.items()}
        with torch.no_grad(), Operations(values, len(x)) as recorded:
            self.run(values, x)
        return recorded

    def check_split(self) -> bool:
        """Return whether the split saves work. Raise ValueError, with the cause, if it is wrong."""
        with isolated(0), torch.no_grad():
            x, order = self._rows(4), torch.tensor([1, 1, 0, 3, 2, 0])
            features = self._compute(x)
            moved = {k: v + 0.1 * torch.randn_like(v) for k, v in self.given.items()}
            if not _agree(self.run(moved, features[order]), self._whole(moved, x[order])):
                raise ValueError("it writes in place to what they compute, or mixes the rows")
        return not torch.equal(features, x)

    @property
    def width(self) -> int:
        """Count the features of one row."""
        return self._head.width if self.is_split else self._rows(1).shape[1]

    def features(self, values: NDArray[Any]) -> Floats:
        """Map flat rows of inputs to the rows that `run` takes."""
        if self.reading.integers:
            self._check_integers(values)
        if not self.is_split:
            return values.astype(np.float64)
        found = np.empty((len(values), self.width))
        for part in chunks(len(values), values.shape[1], _INPUTS_AT_ONCE):
            x = torch.tensor(np.ascontiguousarray(values[part]), dtype=self.dtype)
            keys = [hashlib.sha256(row).digest() for row in x.numpy()]
            new = [i for i, key in enumerate(keys) if key not in self._remembered]
            computed = self._compute(x[new]).numpy() if new else ()
            fresh = dict(zip((keys[i] for i in new), computed, strict=True))
            found[part] = [fresh[key] if key in fresh else self._remembered[key] for key in keys]
            if (len(self._remembered) + len(fresh)) * max(64, self.width) <= _MOST_REMEMBERED:
                self._remembered |= fresh
        return found

    def _check_integers(self, values: NDArray[Any]) -> None:
        x = torch.tensor(np.ascontiguousarray(values), dtype=torch.float64)
        if (lost := self._read(x.to(self.dtype)).reshape(x.shape) != x).any():
            raise ValueError(
                f"X holds {float(x[lost][0])}, but the module takes {self.reading.integers}. Give "
                "whole numbers in that range; beyond 2**24 they need a module in float64."
            )

    def _compute(self, x: Tensor) -> Tensor:
        """Return the features of `x`, and check that the head reproduces the module from them."""
        recorded, result = self._record(x)
        features = self._head.features(recorded, self.dtype)
        if not features.isfinite().all():
            raise ValueError("what the frozen layers compute is not finite")
        with torch.no_grad():
            if not _agree(self._head(self.given, features), result):
                raise ValueError("its operations change with the values of its inputs")
        return features

    def run(self, parameters: Mapping[str, Tensor], x: Tensor) -> Any:
        """Return the module's result for rows of `features`."""
        return self._head(parameters, x) if self.is_split else self._whole(parameters, x)

    def _whole(self, parameters: Mapping[str, Tensor], x: Tensor) -> Any:
        with unvalidated():  # Its lock keeps threads from swapping parameters at once.
            held = [*self.module.named_parameters(), *self.module.named_buffers()]
            fixed = {k: on_device_of(x, v.detach()) for k, v in held if k not in parameters}
            return torch.func.functional_call(self.module, {**fixed, **parameters}, self._read(x))


def precision_of(module: nn.Module) -> torch.dtype:
    double = any(each.dtype == torch.float64 for each in module.parameters())
    return torch.float64 if double else torch.float32


def _agree(one: Tensor, other: Tensor) -> bool:
    """Allow for rounding, which differs with the shape of a product."""
    allowed = 1e-4 * float(other.abs().nan_to_num(0, 0, 0).max()) + 1e-6
    return one.shape == other.shape and one.allclose(other, 1e-4, allowed, equal_nan=True)
