"""Tables of kernel functions, which compiled code calls by number."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from ppl_mlp.backends.native.jit import F, inline


class Entry(NamedTuple):
    index: int  # type: ignore[assignment]
    """What a plan holds to select the function."""
    constants: Callable[..., Any]
    """Reads the numbers that the function needs from the part of the model, by their field."""


class KernelTable:
    """The kernel function for each class or name of one kind. Their order has no meaning."""

    def __init__(self, name: str) -> None:
        self.rows: dict[Any, Entry] = {}
        self._name = name
        self.functions: list[Any] = []

    def fuses(
        self, *keys: Hashable, constants: Callable[..., Any] = lambda *_: {}
    ) -> Callable[[F], F]:
        """Register the decorated function for `keys`."""

        def register(function: F) -> F:
            if function not in self.functions:
                self.functions.append(function)
            self.rows |= dict.fromkeys(keys, Entry(self.functions.index(function), constants))
            return function

        return register

    def switch(self) -> Callable[..., Any]:
        """Return a compiled ``call(index, *arguments)`` over the functions registered so far."""
        call = self._branch(0, None)
        for index in range(1, len(self.functions)):
            call = self._branch(index, call)
        return call

    def _branch(self, own: int, otherwise: Any) -> Any:
        function = self.functions[own]

        def first(index: int, *arguments: Any) -> Any:
            return function(*arguments)

        def later(index: int, *arguments: Any) -> Any:
            return function(*arguments) if index == own else otherwise(index, *arguments)

        branch = first if otherwise is None else later
        branch.__qualname__ = f"{self._name}_branch{own}"  # Numba names machine code after this.
        return inline(branch)
