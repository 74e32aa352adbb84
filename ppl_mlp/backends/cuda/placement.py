"""Moving a fit's work to a device, and its result back."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ppl_mlp._internal.nested import map_tensors
from ppl_mlp.backends.cuda.target import DeviceTarget
from ppl_mlp.density import Target

CPU = torch.device("cpu")


def find_device(name: str | torch.device) -> torch.device:
    kind, _, number = str(name).partition(":")
    if kind not in ("cpu", "cuda") or not (number or "0").isdigit():
        raise ValueError(f'Got device={name!r}; expected "cpu", "cuda" or the like of "cuda:1".')
    if kind == "cpu":
        return CPU
    if int(number or 0) >= (count := torch.cuda.device_count()):
        cause = f"finds {count} CUDA devices" if torch.version.cuda else "was built without CUDA"
        raise ValueError(
            f'Got device={name!r}, but this torch ({torch.__version__}) {cause}. Use device="cpu".'
        )
    return torch.device("cuda", int(number or 0))


@contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """Create new tensors on `device`, and keep matrix products in full single precision.

    TF32 rounds at a thousandth, which is the size of the energy errors that tune a sampler.
    """
    if device == CPU:
        yield
        return
    with _full_precision(), device, torch.cuda.device(device if device.type == "cuda" else -1):
        yield


@contextmanager
def _full_precision() -> Iterator[None]:
    """Torch has two settings for this, and refuses the older once the newer has been used."""
    matmul = torch.backends.cuda.matmul
    with ExitStack() as restore:
        restore.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        try:
            before = torch.get_float32_matmul_precision()
        except RuntimeError:
            before = "highest"
        if before != "highest":
            restore.callback(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision("highest")
        matmul.fp32_precision = "ieee"
        yield


def generator_on(device: torch.device, seed: int) -> torch.Generator:
    return torch.Generator(device if device.type == "cuda" else CPU).manual_seed(seed)


def target_on(device: torch.device, target: Target) -> Target:
    data, holdout, start = moved((target.data, target.holdout, target.start), device)
    model: Any = target.program.model
    if isinstance(model, torch.nn.Module):
        with _CopyingTo(device):
            model = copy.deepcopy(model).to(device)
    with working_on(device):
        program = type(target.program)(model, data.x).checked_as(target.program)
        return DeviceTarget(program, data, holdout, start)


class _CopyingTo(TorchFunctionMode):
    """Makes `deepcopy` move the tensors that `Module.to` misses, such as those of a prior."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__:
            return args[0].detach().to(self._device)
        return func(*args, **kwargs or {})


def results_on_cpu(results: Iterator[Any], device: torch.device) -> Iterator[Any]:
    """Compute each of `results` on `device`, and yield it on the CPU."""
    while True:
        with working_on(device):
            result = next(results)
        yield moved(result, CPU)


def moved(value: Any, device: torch.device) -> Any:
    """Return `value` with all its tensors on `device`, through dataclasses, mappings and tuples."""
    return map_tensors(lambda tensor: tensor.to(device), value)
