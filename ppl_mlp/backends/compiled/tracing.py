"""Running torch code on two rows, while a `Graph` notes what it computes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl_mlp._internal.nested import map_tensors, tensors_in
from ppl_mlp._internal.torch_internals import Operator, dispatching_to, is_mutable
from ppl_mlp.backends.compiled.decompositions import decomposition_of
from ppl_mlp.backends.compiled.graph import Graph, Stage
from ppl_mlp.backends.compiled.rules import MOVERS, RULES
from ppl_mlp.backends.compiled.trace import Trace
from ppl_mlp.density.recording import RecordingError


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
        if only_shapes or is_view or not any(map(self.holds, inputs)):
            return func(*args, **kwargs)
        self._outer.append(name)
        try:
            return self._traced(func, name, inputs, args, kwargs)
        finally:
            self._outer.pop()

    def _traced(self, func: Any, name: str, inputs: list[Tensor], args: Any, kwargs: Any) -> Any:
        if name == "copy_":
            codes = self.read(self._again(torch.Tensor.to, args[1], args[0].dtype))
            self.write(args[0], codes)
            return func(*args, **kwargs)
        if name.endswith("_") and hasattr(torch.ops.aten, name[:-1]):
            result = self._again(getattr(torch.ops.aten, name[:-1]), *args, **kwargs)
            return self._again(torch.Tensor.copy_, args[0], result)
        if is_mutable(func) or func.namespace != "aten":
            raise self._unknown()
        if not any(map(self.varies, inputs)):
            return func(*args, **kwargs)
        decomposition = decomposition_of(func) or (lambda *_, **__: NotImplemented)
        if (result := self._again(decomposition, *args, **kwargs)) is not NotImplemented:
            return result
        if name not in RULES and name not in MOVERS:
            raise self._unknown()
        result = func(*args, **kwargs)
        typed = inputs if result.dtype == torch.bool else [result]
        self.graph.single = all(each.dtype != torch.float64 for each in typed)
        if name in MOVERS:  # An operation that only rearranges elements does so to their codes.
            moved = map_tensors(lambda each: torch.from_numpy(self.read(each)), args)
            codes = func(*moved, **kwargs).numpy()
        else:
            codes = RULES[name](self, *args, **kwargs)
        self.needs_double |= not self.graph.single and self.graph.stage(codes) == Stage.ROW
        self.write(result, np.reshape(codes, result.shape))
        return result

    def _again(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Trace a function of simpler operations."""
        with self.mode:
            return function(*args, **kwargs)

    def _unknown(self) -> RecordingError:
        if self._outer[-1] in ("_local_scalar_dense", "is_nonzero", "equal", "item"):
            return RecordingError("reads a tensor's value in Python, as `.item()` or `if` do")
        return RecordingError(f"uses torch's {self._outer[0].strip('_')}")


class Rewriting(TorchFunctionMode):
    """Replaces `one_hot`, whose check of its indices would read them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_one_hot if func is torch.nn.functional.one_hot else func)(*args, **kwargs or {})


def _one_hot(indices: Tensor, num_classes: int = -1) -> Tensor:
    count = int(indices.max()) + 1 if num_classes < 0 else num_classes
    return (indices[..., None] == torch.arange(count)).long()
