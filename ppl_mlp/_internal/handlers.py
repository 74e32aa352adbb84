"""Running Pyro code without disturbing the caller's, another thread's or a forked process's."""

import copy
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from torch.distributions import Distribution

from ppl_mlp._internal.torch_internals import VALIDATE_ARGS

# Pyro keeps one stack of handlers for the whole process.
_HANDLER_STACK = threading.RLock()

# A forked child inherits OpenMP's pool without its threads, and would wait for them for ever.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


@contextmanager
def isolated(seed: int) -> Iterator[None]:
    """Run Pyro code on its own parameter store and random state, and restore the caller's."""
    cards = [device for device in [torch.get_default_device()] if device.type == "cuda"]
    with _HANDLER_STACK, torch.random.fork_rng(devices=cards), pyro.get_param_store().scope():
        torch.default_generator.manual_seed(seed)
        if cards:
            torch.cuda.manual_seed(seed)
        yield


@contextmanager
def unvalidated() -> Iterator[None]:
    """Turn off distributions' checks, which `vmap` cannot run and a diverging step would trip.

    The setting is process-wide, so this holds a lock that keeps other threads' Pyro code waiting.
    """
    with _HANDLER_STACK:
        torch_validates = getattr(Distribution, VALIDATE_ARGS, True)
        try:
            with pyro.validation_enabled(False):
                yield
        finally:
            Distribution.set_default_validate_args(torch_validates)


def unchecked(distribution: Any) -> Any:
    """Return a copy without the checks that a distribution built before `unvalidated` may keep."""
    own = vars(distribution)
    if not own.get(VALIDATE_ARGS) and "base_dist" not in own:
        return distribution
    distribution = copy.copy(distribution)
    setattr(distribution, VALIDATE_ARGS, False)
    if "base_dist" in own:
        distribution.base_dist = unchecked(own["base_dist"])
    return distribution
