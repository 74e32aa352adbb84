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

_LEAVING = {
    "numpy": "`.numpy()`",
    "__array__": "a NumPy function",
    "tolist": "`.tolist()`",
    "data_ptr": "`.data_ptr()`",
    "__dlpack__": "DLPack",
}
_TOLERANCE = 1e-3


class RecordingError(RuntimeError):
    """The model cannot be recorded. The message completes the sentence "The model ..."."""


class recordable(TorchFunctionMode):
    """Raises `RecordingError` if the values of a tensor that `varies` leave torch."""

    def __init__(self, varies: Callable[[Tensor], bool] = lambda _: True) -> None:
        super().__init__()
        self._varies = varies

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (way := _LEAVING.get(getattr(func, "__name__", ""))) and self._varies(args[0]):
            raise RecordingError(f"leaves torch, through {way}")
        return func(*args, **kwargs or {})


def has_dynamic_shapes(graph: torch.fx.Graph) -> bool:
    """Return whether a shape in an FX graph depends on values, as that of ``x[mask]`` does."""
    for node in graph.nodes:
        if node.target is torch.ops.aten.index.Tensor:
            if any(i is not None and i.meta["val"].dtype == torch.bool for i in node.args[1]):
                return True
        elif torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ()):
            return True
    return False


def disagreement(expected: tuple[Tensor, Tensor], found: tuple[Tensor, Tensor], rows: int) -> float:
    """Return the relative error of values and gradients at several positions, over the tolerance.

    Positions at which Pyro's own are not finite say nothing. If all are such, the result is NaN.
    """
    (value, gradient), finite = expected, expected[0].isfinite() & expected[1].isfinite().all(1)
    if not finite.any():
        return torch.nan
    in_value = (found[0] - value).abs() / (value.abs() + rows)
    error, size = (each.double().norm(dim=1) for each in (found[1] - gradient, gradient))
    in_gradient = error / (size + 1e-30)
    # Where rounding flips a ReLU, one point's gradient may rightly differ.
    errors = in_value[finite].max(), in_gradient[finite].nan_to_num(torch.inf).median()
    return float(torch.maximum(*errors).nan_to_num(torch.inf)) / _TOLERANCE
