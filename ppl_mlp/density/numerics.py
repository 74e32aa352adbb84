"""Running torch code in double precision, under `vmap`, and past a failed factorisation."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl_mlp._internal.nested import map_tensors

_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}


def in_double(wanted: bool = True) -> AbstractContextManager[object]:
    """Within this context, every operation takes and gives double in place of single precision."""
    return _Promoting() if wanted else nullcontext()


class _Promoting(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):  # An attribute, such as `shape`, needs no copy.
            return func(*args, **kwargs or {})
        # What is written to must stay the tensor that it is.
        own = int(name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")))
        rest, options = map_tensors(_promoted, (args[own:], kwargs or {}))
        result = func(*args[:own], *rest, **options)
        return result if own else map_tensors(_promoted, result)


def _promoted(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.dtype == torch.float32 else tensor


class lenient(TorchFunctionMode):
    """Gives NaN for a matrix that is not positive definite, so that a sampler can turn back.

    It also reads `.data`, as Pyro's enumeration does, in a way that `vmap` allows.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        if func is not torch.linalg.cholesky:
            return func(*args, **kwargs or {})
        root, failed = torch.linalg.cholesky_ex(*args, **kwargs or {})
        return root.where(failed[..., None, None] == 0, torch.nan)
