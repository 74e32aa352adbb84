"""The tensors within nested tuples, lists, mappings and dataclasses."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor


def map_tensors(function: Callable[[Tensor], object], value: Any) -> Any:
    """Return a copy of `value` in which `function` has replaced each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([map_tensors(function, v) for v in value])
    if isinstance(value, Mapping):
        return {key: map_tensors(function, each) for key, each in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        return dataclasses.replace(value, **map_tensors(function, fields))
    return value


def tensors_in(value: object) -> list[Tensor]:
    """List the tensors within nested tuples and lists."""
    if isinstance(value, tuple | list):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []
