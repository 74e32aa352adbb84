"""The private and experimental parts of torch that the library uses. No other file may use them.

Each is imported only when it is called for, and raises ImportError or AttributeError if torch has
dropped it. Only optimisations and `to_onnx` call for them, so a fit goes on with Pyro's gradient.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

Operator = Any
"""One overload of an ATen operation, such as ``torch.ops.aten.add.Tensor``."""

VALIDATE_ARGS = "_validate_args"
"""The attribute that says whether a distribution checks its arguments and values."""


def dispatching_to(handler: Callable[..., object]) -> AbstractContextManager[object]:
    """Return a context in which ``handler(operator, *args, **kwargs)`` runs each operation."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Guarding against `torch.compile` would import it, which takes seconds.

        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return handler(func, *args, **kwargs or {})

    return Mode()


def decomposition(operator: Operator) -> Callable[..., Any] | None:
    """Return torch's own definition of `operator` by simpler ones, if it has one."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(operator)


def is_mutable(operator: Operator) -> bool:
    return operator._schema.is_mutable


def record_graph(function: Callable[..., object], *arguments: object) -> torch.fx.GraphModule:
    """Run `function`, and return its tensor operations as a graph."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(lambda *given: function(*given))(*arguments)


def record_branch(
    function: Callable[..., object],
    arguments: Sequence[object],
    decompositions: Mapping[Operator, Callable[..., Any]],
) -> torch.fx.GraphModule:
    """As `record_graph`, but `function` may read tensors' values to choose a branch."""
    from torch.fx.experimental.proxy_tensor import make_fx

    record = make_fx(
        lambda *given: function(*given), decompositions, _error_on_data_dependent_ops=False
    )
    return record(*arguments)
