"""The library's warnings. Each is raised once in a public call, and points at the caller's line."""

import functools
import inspect
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class DataWarning(UserWarning):
    """Something in the data was guessed at, or may not be what it seems."""


class FitWarning(UserWarning):
    """A fit's predictions are usable, but its uncertainty is rough."""


class UnreliableFitWarning(FitWarning):
    """A fit should not be trusted."""


# Python's own filters are shared by all threads, and its rule against repeats is by source line.
_RAISED: ContextVar[set[str] | None] = ContextVar("raised", default=None)
_SILENCED = ContextVar("silenced", default=False)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called the library, unless this public call has said so already."""
    raised = _RAISED.get()
    if (_SILENCED.get() and issubclass(category, DataWarning)) or message in (raised or ()):
        return
    if raised is not None:
        raised.add(message)
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
    outermost = len(packages) - packages[::-1].index("ppl_mlp")
    warnings.warn(message, category, stacklevel=outermost + 1)


def public(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a call that users make, within which each warning is raised once."""

    @functools.wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> R:
        raised = _RAISED.get()
        token = _RAISED.set(set() if raised is None else raised)
        try:
            return function(*args, **options)
        finally:
            _RAISED.reset(token)

    return call


@contextmanager
def silenced() -> Iterator[None]:
    """Drop each `DataWarning`, as for rows that the library made up or has already warned of."""
    token = _SILENCED.set(True)
    try:
        yield
    finally:
        _SILENCED.reset(token)
