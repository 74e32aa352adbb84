"""Running torch code on two rows, while a `Graph` notes what it computes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl_mlp._internal.nested import map_tensors, tensors_in
from ppl_mlp._internal.torch_internals import Operator, dispatching_to, is_mutable
from ppl_mlp.backends.compiled import dtypes
from ppl_mlp.backends.compiled.decompositions import decomposition_of
from ppl_mlp.backends.compiled.graph import Codes, Graph, Stage
from ppl_mlp.backends.compiled.rules import MOVERS, RULES
from ppl_mlp.backends.compiled.trace import Trace
from ppl_mlp.density.recording import RecordingError

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_PROMOTING = ("cat", "stack", "sum", "prod", "cumsum", "cumprod")
"""Like pointwise operations, these first convert their operands to the dtype of their result."""
_MASK_AT = {"where": 0, "masked_fill": 1}
_SELECTING = MOVERS | {"_to_copy", "amax", "amin", "index", "maximum", "minimum", "where"}
"""These make no whole number that single precision did not already hold."""


class Tracer(Trace):
    """Within `mode`, sees every ATen operation, those of the backward pass included."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.mode = dispatching_to(self._dispatch)
        self.needs_double = False
        """Whether the model computes anything for each row in double precision."""
        self._outer: list[str] = []
        """The names of the operations being traced, outermost first."""

    def _dispatch(self, func: Operator, /, *args: Any, **kwargs: Any) -> Any:
        name, inputs = func.overloadpacket.__name__, tensors_in((*args, *kwargs.values()))
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise RecordingError(f"draws random numbers, in {name}")
        if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            return self._again(func.decompose, *args, **kwargs)  # `reshape` may view, or copy.
        only_shapes = name.endswith("_like") or name.startswith("new_")
        is_view = func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags
        if func is torch.ops.aten.view.dtype and self.holds(args[0]):
            raise RecordingError("views a tensor's bits as another dtype")
        if only_shapes or is_view or not any(map(self.holds, inputs)):
            return func(*args, **kwargs)
        self._outer.append(name)
        try:
            return self._traced(func, name, inputs, args, kwargs)
        finally:
            self._outer.pop()

    def _traced(self, func: Any, name: str, inputs: list[Tensor], args: Any, kwargs: Any) -> Any:
        if name == "copy_":
            codes = self.read(self._cast(args[1], args[0].dtype))
            self.write(args[0], codes)
            return func(*args, **kwargs)
        if name.endswith("_") and hasattr(torch.ops.aten, name[:-1]):
            result = self._again(getattr(torch.ops.aten, name[:-1]), *args, **kwargs)
            return self._again(torch.Tensor.copy_, args[0], result)
        if is_mutable(func) or func.namespace != "aten":
            raise self._unknown()
        if not any(map(self.varies, inputs)):
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        for each in (*inputs, *tensors_in(result)):
            if each.dtype not in dtypes.KNOWN:
                raise RecordingError(f"computes in {each.dtype}")
        dtype = torch.result_type(*args) if name in _COMPARISONS else getattr(result, "dtype", None)
        if name in _COMPARISONS or _is_arithmetic(func, dtype):
            args = self._promoted(name, [dtypes.overflowed(each, dtype) for each in args], dtype)
        elif name in _PROMOTING:
            args = self._promoted(name, args, dtype)
        decomposition = decomposition_of(func) or (lambda *_, **__: NotImplemented)
        if (found := self._again(decomposition, *args, **kwargs)) is not NotImplemented:
            return self._cast(found, result.dtype) if isinstance(result, Tensor) else found
        if name not in RULES and name not in MOVERS:
            raise self._unknown()
        self.graph.single = dtype == torch.float32
        if name in MOVERS:  # An operation that only rearranges elements does so to their codes.
            moved = map_tensors(lambda each: torch.from_numpy(self.read(each)), args)
            codes = func(*moved, **kwargs).numpy()
        else:
            codes = RULES[name](self, *args, **kwargs)
        self.needs_double |= self._outgrows_single(name, inputs, codes, dtype)
        if name not in MOVERS:
            codes = dtypes.wrapped(self.graph, codes, result.dtype)
        self.write(result, np.reshape(codes, result.shape))
        return result

    def _cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        return tensor if tensor.dtype == dtype else self._again(Tensor.to, tensor, dtype)

    def _promoted(self, name: str, args: Any, dtype: Any) -> list[Any]:
        """Convert the operands to the dtype in which torch computes. A mask stays as it is."""
        return [
            each if i == _MASK_AT.get(name) else map_tensors(lambda x: self._cast(x, dtype), each)
            for i, each in enumerate(args)
        ]

    def _outgrows_single(self, name: str, inputs: list[Tensor], codes: Codes, dtype: Any) -> bool:
        """Say whether these results are computed for each row, and need double precision."""
        if dtype in (torch.bool, torch.float32) or self.graph.stage(codes) != Stage.ROW:
            return False
        if dtype == torch.float64:
            return True
        if name in _SELECTING or name in _COMPARISONS:
            return dtypes.EXACT_IN_SINGLE < self.graph.bound(codes) < np.inf
        operands = inputs[:1] + inputs[-1:] if name == "index_put" else inputs
        largest = max(map(self.graph.bound, (codes, *map(self.read, operands))))
        return largest > dtypes.EXACT_IN_SINGLE

    def _again(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Trace a function of simpler operations."""
        with self.mode:
            return function(*args, **kwargs)

    def _unknown(self) -> RecordingError:
        if self._outer[-1] in ("_local_scalar_dense", "is_nonzero", "equal", "item"):
            return RecordingError("reads a tensor's value in Python, as `.item()` or `if` do")
        return RecordingError(f"uses torch's {self._outer[0].strip('_')}")


def _is_arithmetic(func: Operator, dtype: Any) -> bool:
    """Say whether an operation is pointwise, and gives numbers rather than truth values."""
    pointwise = torch.Tag.pointwise in func.tags or func.overloadpacket.__name__ == "floor_divide"
    return pointwise and dtype not in (None, torch.bool)


class Rewriting(TorchFunctionMode):
    """Replaces `one_hot`, whose check of its indices would read them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_one_hot if func is torch.nn.functional.one_hot else func)(*args, **kwargs or {})


def _one_hot(indices: Tensor, num_classes: int = -1) -> Tensor:
    count = int(indices.max()) + 1 if num_classes < 0 else num_classes
    return (indices[..., None] == torch.arange(count)).long()
