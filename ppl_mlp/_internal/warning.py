"""Showing each warning once, in work that reads the same rows many times."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def distinct_warnings() -> Iterator[None]:
    """Python's own rule is by source line, and is reset whenever any code changes the filters."""
    show, shown = warnings.showwarning, set[str]()

    def show_if_new(message: Warning | str, *rest: Any, **named: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            show(message, *rest, **named)

    warnings.showwarning = show_if_new
    try:
        yield
    finally:
        warnings.showwarning = show
