"""A stand-in for a GPU: tensors that claim the meta device, and keep their values on the CPU.

Like a real device, it refuses to mix with CPU tensors or to become a NumPy array, and it counts
the times that the host has to wait for it. `Graph` stands in for a CUDA graph.
"""

from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

from ppl_mlp._internal.nested import map_tensors, tensors_in

DEVICE, CPU, aten = torch.device("meta"), torch.device("cpu"), torch.ops.aten
MAY_MIX = (aten.copy_, aten.index, aten.index_put_, aten.index_put)
WAITS = (aten._local_scalar_dense, aten.nonzero, aten.equal)


class Far(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        made = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        made.held = values
        return made

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return dispatch(function, args, kwargs or {})


class Graph:
    """Replays operations on the very tensors that they first ran on, with Python numbers frozen."""

    capturing, replays = None, 0

    def __init__(self):
        self.steps = []

    @contextmanager
    def capture(self, stream=None):
        Graph.capturing = self
        try:
            yield
        finally:
            Graph.capturing = None

    def record(self, function, *tensors):
        if not function.is_view and torch.Tag.inplace_view not in function.tags:
            self.steps.append((function, *map_tensors(torch.Tensor.detach, tensors)))

    def replay(self):
        Graph.replays += 1
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for function, args, kwargs, result in self.steps:
                found = function(*args, **kwargs)
                for old, new in zip(tensors_in(result), tensors_in(found), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def stand_in_for_graphs(monkeypatch):
    monkeypatch.setattr(Graph, "replays", 0)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", Graph.capture)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)


def held(tensor):
    return tensor.held if isinstance(tensor, Far) else tensor


def dispatch(function, args, kwargs):
    tensors = tensors_in((*args, *kwargs.values()))
    far, asked = any(isinstance(each, Far) for each in tensors), kwargs.get("device")
    if not far and asked != DEVICE:
        return function(*args, **kwargs)
    near = [each for each in tensors if not isinstance(each, Far) and each.dim()]
    indexes_near = function.overloadpacket in MAY_MIX[1:] and not isinstance(args[0], Far)
    if far and near and (function.overloadpacket not in MAY_MIX or indexes_near):
        raise TypeError(f"{function} mixes devices")
    plain, options = map_tensors(held, args), {k: map_tensors(held, v) for k, v in kwargs.items()}
    result = function(*plain, **(options | {"device": CPU} if asked else options))
    if Graph.capturing is not None:
        Graph.capturing.record(
            function, plain, options | ({"device": CPU} if asked else {}), result
        )
    if asked == CPU or (function.overloadpacket is aten.copy_ and not isinstance(args[0], Far)):
        return result
    result = map_tensors(Far, result)
    if function.is_view or function._schema.is_mutable:
        return return_and_correct_aliasing(function, args, kwargs, result)
    return result


class Kernels(TorchDispatchMode):
    waits = 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Importing it would take seconds.

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.waits += function.overloadpacket in WAITS and isinstance(args[0], Far)
        return dispatch(function, args, kwargs or {})


class Transfers(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.__getitem__:  # Torch would make a list a true meta tensor.
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            listed = partial(torch.tensor, device=CPU)
            parts = (listed(i) if isinstance(i, list | range) else i for i in index)
            return function(args[0], tuple(parts))
        if function is torch.Tensor.new_tensor and args[0].is_meta:
            return torch.tensor(args[1], dtype=args[0].dtype, device=CPU).to(DEVICE)
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            if isinstance(args[0], torch.Tensor):
                return args[0].to(DEVICE, kwargs.get("dtype"))
            return function(*args, **kwargs | {"device": CPU}).to(DEVICE)
        if function in (torch.Tensor.tolist, torch.Tensor.numpy) and args[0].is_meta:
            if function is torch.Tensor.numpy and not kwargs.get("force"):
                raise TypeError("a device's tensor cannot become a NumPy array")
            return function(args[0].cpu(), **kwargs)
        return function(*args, **kwargs)


@contextmanager
def second_device():
    with Transfers(), Kernels() as kernels:
        yield kernels
