"""Which columns of `x` a user's code reads, and how, as seen in one run of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl_mlp._internal.handlers import isolated
from ppl_mlp._internal.nested import tensors_in

_MOVING = {
    *("getitem", "select", "narrow", "index_select", "unbind", "split", "tensor_split", "chunk"),
    *("T", "mT", "t", "transpose", "permute", "reshape", "view", "flatten", "expand"),
    *("squeeze", "unsqueeze"),
}
"""These select or rearrange the cells of their first argument."""
_CASTING = {
    *("to", "type", "type_as", "as_tensor", "tensor", "long", "int", "short", "char", "byte"),
    *("bool", "float", "double", "clone", "contiguous", "detach", "data", "cpu"),
}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "round", "floor", "ceil", "clamp", "clip", "abs"}
"""With numbers as their other arguments, these leave each cell in its place, as casts do."""
_MATCHING = {"eq", "ne", "not_equal", "isin", "isclose"}
_DESCRIBING = {
    *("shape", "size", "len", "dim", "ndim", "ndimension", "numel", "dtype", "device", "layout"),
    *("is_floating_point", "is_cuda", "is_sparse", "is_nested", "requires_grad", "hash"),
}
"""These read no cell."""


class Read(NamedTuple):
    columns: frozenset[int]
    cast: bool
    """Whether the values were cast to whole numbers or truth values, as an index is."""
    matched: bool
    """Whether they were tested for equality, as a code is."""


class ColumnUse(NamedTuple):
    reads: list[Read]
    """There is one for each operation that computed with cells of `x`, in order."""
    error: Exception | None
    """This is what stopped the run, if anything."""
    result: object = None

    @property
    def columns(self) -> set[int]:
        return {column for read in self.reads for column in read.columns}

    @property
    def codes(self) -> set[int]:
        return {
            column for read in self.reads if read.cast or read.matched for column in read.columns
        }

    @property
    def indices(self) -> set[int]:
        return {column for read in self.reads if read.cast for column in read.columns}


def column_use(run: Callable[[Tensor], object], x: Tensor) -> ColumnUse:
    """Call ``run(x)``, and follow the columns of `x` through it."""
    following = _Following(x)
    try:
        with isolated(0), following:
            result = run(x)
    except Exception as error:  # The caller decides whether the columns are the cause.
        return ColumnUse(following.reads, error)
    return ColumnUse(following.reads, None, result)


class _Following(TorchFunctionMode):
    """Keeps, for each tensor that is made of cells of `x`, the column that each cell came from."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.reads: list[Read] = []
        # Holding each tensor keeps its id from being reused.
        self._origins = {id(x): (x, torch.arange(x.shape[1]).repeat(len(x), 1))}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in([*args, *kwargs.values()])
        followed = [each for each in tensors if id(each) in self._origins]
        name = _name_of(func)
        if not followed or name.startswith("new_") or name.endswith("_like"):
            return func(*args, **kwargs)
        alone = len(followed) == 1 and bool(args) and followed[0] is args[0]
        if alone and (name in _MOVING | _CASTING or (name in _ARITHMETIC and len(tensors) == 1)):
            result, origin = func(*args, **kwargs), self._origins[id(args[0])][1]
            origins = func(origin, *args[1:], **kwargs) if name in _MOVING else origin
            for each, own in zip(tensors_in(result), tensors_in(origins), strict=False):
                self._origins[id(each)] = each, own
            return result
        if name not in _DESCRIBING:
            matched = name in _MATCHING and len(followed) == 1
            for each in followed:
                if columns := frozenset(self._origins[id(each)][1].unique().tolist()):
                    self.reads.append(Read(columns, not each.is_floating_point(), matched))
        return func(*args, **kwargs)


def _name_of(func: Any) -> str:
    """Name a function, a method or an operator without its underscores, or a tensor's property."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name.strip("_")
