"""What a recording of a model's tensor operations would get wrong.

A recording holds only what torch sees. Whatever leaves torch, or takes its shape from a tensor's
values, would be frozen as it was on the first run. These guards name the usual ways to do that, and
every recording is also compared with Pyro at other positions and on other rows.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl_mlp._internal.nested import tensors_in

_LEAVING = {
    "numpy": "`.numpy()`",
    "__array__": "a NumPy function",
    "tolist": "`.tolist()`",
    "data_ptr": "`.data_ptr()`",
    "__dlpack__": "DLPack",
    "__deepcopy__": "`copy.deepcopy`",
    "__float__": "`float()`",
    "__index__": "a Python integer",
}
_READING_LISTS = ("tensor", "as_tensor", "asarray", "new_tensor", "new")
"""These read each tensor in a list as a Python number, out of a recorder's sight."""


class RecordingError(RuntimeError):
    """The model cannot be recorded. The message completes the sentence "The model ..."."""


class recordable(TorchFunctionMode):
    """Raises `RecordingError` if the values of a tensor that `varies` leave torch."""

    def __init__(self, varies: Callable[[Tensor], bool] = lambda _: True) -> None:
        super().__init__()
        self._varies = varies

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if (way := _LEAVING.get(name)) and self._varies(args[0]):
            raise RecordingError(f"leaves torch, through {way}")
        if any(map(self._varies, _listed(name, (*args, *(kwargs or {}).values())))):
            raise RecordingError("makes a tensor from a list of tensors without `torch.stack`")
        return func(*args, **kwargs or {})


def _listed(name: str, arguments: tuple[Any, ...]) -> list[Tensor]:
    """Return the tensors that a call reads out of a list, as ``torch.tensor([a, b])`` does."""
    if name in ("__getitem__", "__setitem__"):
        arguments = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
    elif name not in _READING_LISTS:
        return []
    lists = [each for each in arguments if isinstance(each, list | tuple)]
    return [each for each in tensors_in(lists) if each.numel() == 1]


def has_dynamic_shapes(graph: torch.fx.Graph) -> bool:
    """Return whether a shape in an FX graph depends on values, as that of ``x[mask]`` does."""
    for node in graph.nodes:
        if node.target is torch.ops.aten.index.Tensor:
            if any(i is not None and i.meta["val"].dtype == torch.bool for i in node.args[1]):
                return True
        elif torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ()):
            return True
    return False
