"""Running torch code on two rows, while a `Graph` notes what it computes.

Each storage that depends on the position or the data has a twin that holds codes. A tensor's codes
are the same view of that twin, so views, and writes through them, need no rules. Tensors without a
twin are constants, which torch has folded by the time that they are read.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ppl_mlp.backends.compiled.decompositions import decomposition_of
from ppl_mlp.backends.compiled.graph import Codes, Graph, Stage
from ppl_mlp.backends.compiled.rules import MOVERS, RULES
from ppl_mlp.density.recording import RecordingError


class Tracer(TorchDispatchMode):
    """Sees every ATen operation, those of the backward pass included."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self.needs_double = False
        """Whether the model computes anything for each row in double precision."""
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}
        self._outer: list[str] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing here runs under `torch.compile`, whose import would take seconds."""
        return False

    def read(self, value: Any) -> Codes:
        """Return the codes of a tensor, or of a number in the current operation's precision."""
        if not isinstance(value, Tensor):
            with np.errstate(over="ignore"):
                return self.graph.constant(np.float32(value) if self.graph.single else value)
        if _key(value) not in self._twins:
            return self.graph.constant(value.detach().double().numpy())
        return self._view(value).numpy().copy()

    def write(self, tensor: Tensor, codes: Codes) -> None:
        """Give `tensor` these codes. The rest of its storage keeps its constants."""
        if _key(tensor) not in self._twins:
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            whole = tensor.detach().as_strided((size,), (1,), 0)
            old = np.zeros(size, np.int64) if size == tensor.numel() else self.read(whole)
            self._twins[_key(tensor)] = tensor, torch.from_numpy(old)
        self._view(tensor).copy_(torch.from_numpy(np.array(codes)))

    def varies(self, value: Any) -> bool:
        """Return whether `value` depends on the position or the data."""
        traced = isinstance(value, Tensor) and _key(value) in self._twins
        return traced and self.graph.stage(self.read(value)) != Stage.CONSTANT

    def _view(self, tensor: Tensor) -> Tensor:
        twin = self._twins[_key(tensor)][1]
        return twin.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise RecordingError(f"draws random numbers, in {name}")
        if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            return self._again(func.decompose, *args, **kwargs)  # `reshape` may view, or copy.
        only_shapes = name.endswith("_like") or name.startswith("new_")
        is_view = func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags
        if only_shapes or is_view or not any(_key(each) in self._twins for each in inputs):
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
        if func._schema.is_mutable or func.namespace != "aten":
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
        try:
            codes = (
                self._moved(func, args, kwargs)
                if name in MOVERS
                else RULES[name](self, *args, **kwargs)
            )
        except NotImplementedError:
            raise self._unknown() from None
        self.needs_double |= not self.graph.single and self.graph.stage(codes) == Stage.ROW
        self.write(result, np.reshape(codes, result.shape))
        return result

    def _moved(self, func: Any, args: Any, kwargs: Any) -> Codes:
        """An operation that only rearranges elements does the same to their codes."""
        args = tree_map_only(Tensor, lambda each: torch.from_numpy(self.read(each)), args)
        return func(*args, **kwargs).numpy()

    def _again(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Trace a function of simpler operations."""
        with self:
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


def _key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata
