"""Running a function of one draw on many, in bounded memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

CHUNK = 2**21
"""A working array holds this many floats: a heuristic size, meant to stay in a shared cache."""


def chunks(count: int, floats_each: int, budget: int = CHUNK) -> list[slice]:
    """Return at least one slice, so as to cover `count` items in chunks within the `budget`."""
    size = max(1, budget // max(1, floats_each))
    return [slice(start, min(start + size, count)) for start in range(0, max(count, 1), size)]


def spaced(count: int, most: int) -> Tensor:
    """Return at most `most` evenly spaced indices below `count`."""
    return torch.linspace(0, count - 1, min(count, most)).long()


def over_draws(function: Callable[[Tensor], Any], draws: Tensor) -> Any:
    """Stack ``function(draw)``, a tensor or a dict of them, over the first axis of `draws`."""
    try:
        return torch.vmap(function, chunk_size=1024)(draws)
    except RuntimeError:
        # vmap refuses .item(), in-place writes and the like. A real fault recurs in the loop.
        results = [function(draw) for draw in draws]
    if isinstance(results[0], dict):
        return {name: torch.stack([result[name] for result in results]) for name in results[0]}
    return torch.stack(results)
