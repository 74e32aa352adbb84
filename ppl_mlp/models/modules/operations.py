"""The operations of a module's forward pass that depend on the parameters being inferred."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

_READS_VALUES = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"} | {
    f"__{name}__" for name in ("array", "bool", "contains", "float", "index", "int")
}


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor: a parameter by its name, or any other by a number."""

    key: str | int


class Operation(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    """The positional and the keyword arguments, with a `Slot` for each tensor."""
    results: tuple[Slot, ...]


def mapped(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to the matching leaves of arguments that are nested alike."""
    if any(isinstance(tree, tuple | list | dict | slice) and not _alike(tree, o) for o in others):
        raise ValueError("its operations change with the number of rows")
    if isinstance(tree, dict):
        return {key: mapped(function, tree[key], *(o[key] for o in others)) for key in tree}
    if isinstance(tree, slice):
        return slice(*mapped(function, *((s.start, s.stop, s.step) for s in (tree, *others))))
    if isinstance(tree, tuple | list):
        items = [mapped(function, *each) for each in zip(tree, *others, strict=True)]
        return items if isinstance(tree, list) else tuple(items)
    return function(tree, *others)


def _alike(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    return one.keys() == other.keys() if isinstance(one, dict) else True


def leaves(tree: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    mapped(lambda leaf: found.append(leaf) if isinstance(leaf, kind) else None, tree)
    return found


class Operations(TorchFunctionMode):
    """Records the torch calls whose arguments derive from `parameters`, in a pass over `rows`.

    Attributes:
        calls: Those calls, in order.
        given: A copy of each other tensor that they read, none of which depends on `parameters`.
        shapes: The shape of the tensor in each slot.
        reads_values: Whether Python read a value that depends on `parameters`, as an `if` does.
    """

    def __init__(self, parameters: Mapping[str, Tensor], rows: int) -> None:
        super().__init__()
        self.rows, self.reads_values = rows, False
        self.calls: list[Operation] = []
        self.given: dict[Slot, Tensor] = {}
        self.shapes = {Slot(name): value.shape for name, value in parameters.items()}
        # Each entry keeps its tensor alive, so that no other takes over its id.
        self._derived = {id(value): (Slot(name), value) for name, value in parameters.items()}
        self._read: dict[int, Slot] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if not any(id(each) in self._derived for each in leaves((args, kwargs), Tensor)):
            return func(*args, **kwargs)
        self.reads_values |= name in _READS_VALUES
        arguments = mapped(lambda a: self.slot(a) if isinstance(a, Tensor) else a, (args, kwargs))
        found = func(*args, **kwargs)
        if tensors := results_of(func, args, found):
            results = tuple(map(self._new_slot, tensors))
            self._derived |= {id(t): (slot, t) for slot, t in zip(results, tensors, strict=True)}
            self.calls.append(Operation(func, arguments, results))
        return found

    def slot(self, tensor: Tensor) -> Slot:
        if id(tensor) in self._derived:
            return self._derived[id(tensor)][0]
        known = self._read.get(id(tensor))
        if known is None or not torch.equal(self.given[known], tensor):
            known = self._read[id(tensor)] = self._new_slot(tensor)
            self.given[known] = tensor.detach().clone()
        return known

    def _new_slot(self, tensor: Tensor) -> Slot:
        self.shapes[slot := Slot(len(self.shapes))] = tensor.shape
        return slot

    def _uses(self) -> Iterator[tuple[str, Operation]]:
        for call in self.calls:
            slots = leaves(call.arguments, Slot)
            yield from ((slot.key, call) for slot in slots if isinstance(slot.key, str))

    @property
    def dense(self) -> frozenset[str]:
        """Name the weights and biases that serve once, in a linear layer with one input a row."""
        counts = Counter(name for name, _ in self._uses())
        return frozenset(
            name
            for name, (function, (args, _), (result, *_)) in self._uses()
            if function is linear and counts[name] == 1 and Slot(name) in args[1:]
            if self.shapes[result][:-1] == (self.rows,)
            if len(self.shapes[Slot(name)]) == (2 if args[1] == Slot(name) else 1)
            if self.shapes[Slot(name)][0] == self.shapes[result][-1]
        )

    @property
    def activations(self) -> int:
        """Count the numbers that are computed for each row."""
        sizes = (self.shapes[slot].numel() for call in self.calls for slot in call.results[:1])
        return sum(sizes) // self.rows

    @property
    def reuse(self) -> float:
        """Estimate how often a row uses the average weight: once, unless a layer shares them."""
        work: dict[str, float] = {}
        for name, call in self._uses():
            shape = self.shapes[Slot(name)]
            if len(shape) > 1:
                times = self.shapes[call.results[0]].numel() / (self.rows * shape[0])
                work[name] = work.get(name, 0.0) + max(1.0, times) * shape.numel()
        weights = sum(self.shapes[Slot(name)].numel() for name in work)
        return sum(work.values()) / weights if weights else 1.0


def results_of(function: Any, args: Any, returned: Any) -> list[Tensor]:
    """Return the tensors that a call made or wrote to."""
    is_write = getattr(function, "__name__", "") == "__setitem__"
    return leaves(args[0] if is_write else returned, Tensor)


class LinearLayers(TorchFunctionMode):
    """Notes the input and the output of the linear layer that takes each of `parameters`."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names = {id(value): name for name, value in parameters.items()}
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = func(*args, **kwargs or {})
        if func is not linear:
            return found
        for name in filter(None, (self._names.get(id(each)) for each in args[1:])):
            self.inputs[name], self.outputs[name] = args[0].detach().clone(), found
        return found.clone()  # An activation may work in place.
