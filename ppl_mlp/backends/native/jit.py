"""How kernels are compiled and cached.

Kernels follow IEEE arithmetic: a division by zero gives an infinity or NaN. Write ``1 / x**2`` and
never ``x**-2``, which Numba compiles under Python's rules, whatever the caller's.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numba
from numba import types

from ppl_mlp.backends.native.cache import CheckedCache

F = TypeVar("F", bound=Callable[..., Any])

# Kernels allocate nothing, so reference counting is off: its atomic counters on shared arrays
# would make the threads wait for each other.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "nogil": True, "no_cfunc_wrapper": True}
_INNER = _OPTIONS | {"no_cpython_wrapper": True}


def _cached_if_possible(function: Any, options: dict[str, Any]) -> Any:
    """Where no folder is writable, as in a read-only container, each process compiles anew."""
    dispatcher = numba.njit(function, **options)
    try:
        dispatcher._cache = CheckedCache(function)
    except RuntimeError as error:
        if "cannot cache" not in str(error):
            raise
    return dispatcher


def _inner(function: Any, **options: Any) -> Any:
    """Numba would compile it again for each literal argument, which LLVM folds in any case."""
    dispatcher: Any = numba.njit(function, **options, **_INNER)
    typed = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kws: typed(tuple(map(types.unliteral, args)), kws)
    return dispatcher


def inline(function: F) -> F:
    """Compile a piece that is merged into its callers."""
    return _inner(function, forceinline=True)


def kernel(function: F) -> F:
    """Compile a function that only other compiled functions call."""
    return _inner(function)


def vectorised(function: F) -> F:
    """Compile plain loops, whose sums may be reordered. NaN and infinity keep their meaning."""
    return _inner(function, fastmath={"contract", "reassoc"})


def entry(function: F) -> F:
    """Compile a function that Python calls. Its machine code is cached on disk."""
    return _cached_if_possible(function, _OPTIONS)


@functools.cache
def address_of(function: Any, signature: Any) -> int:
    """Compile a function that is called by its address. Its machine code is cached on disk."""
    dispatcher = _addressed(function)
    dispatcher.compile(signature)
    compiled = dispatcher.overloads[signature.args]
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


@functools.cache
def _addressed(function: Any) -> Any:
    """Return the function's one dispatcher, which keeps its machine code alive."""
    return _cached_if_possible(function, _INNER)
