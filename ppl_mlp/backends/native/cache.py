"""Numba's cache of machine code, in which a stale or damaged file counts as a missing one."""

import functools
import hashlib
import pickle
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core import caching, serialize

_ALWAYS = ("jit.py", "simd.py")
"""These set the compiler's options and define the tiles' operators, which code uses unnamed."""


def digest(function: FunctionType) -> str:
    """Hash all that a function's machine code depends on. Numba watches only its own file."""
    sources = [_source(Path(__file__).with_name(name)) for name in _ALWAYS]
    return hashlib.sha256(b"".join([*sources, *_dependencies(function, {})])).hexdigest()


def _dependencies(value: Any, seen: dict[int, object]) -> Iterator[bytes]:
    """Yield the source of each function and class that `value` reaches, and each constant.

    Numba freezes a global's value into the machine code, whichever module it came from.
    """
    value = getattr(value, "__wrapped__", value)  # This finds what Numba's decorators were given.
    if isinstance(value, int | float | str | np.generic | np.ndarray):
        yield repr(np.asarray(value).tolist()).encode()
    elif isinstance(value, tuple):
        for each in value:
            yield from _dependencies(each, seen)
    elif isinstance(value, FunctionType | type) and id(value) not in seen:
        seen[id(value)] = value
        if value.__module__.startswith("ppl_mlp."):
            yield _source(Path(str(sys.modules[value.__module__].__file__)))
            if isinstance(value, FunctionType):
                yield from _dependencies(_referred_to(value), seen)


def _referred_to(function: FunctionType) -> tuple[object, ...]:
    """Return the globals, modules' attributes, closure, defaults and types that it mentions."""
    names = _names(function.__code__)
    found = [function.__globals__.get(name) for name in names]
    modules = [vars(each) for each in found if isinstance(each, ModuleType)]
    found += [module.get(name) for module in modules for name in names]
    found += [cell.cell_contents for cell in function.__closure__ or ()]
    return *found, function.__defaults__, *function.__annotations__.values()


def _names(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


@functools.cache
def _source(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


class _WithChecksum(caching.CompileResultCacheImpl):
    """Damaged machine code may still unpickle, and would then crash the process."""

    def reduce(self, compiled: Any) -> tuple[int, bytes]:
        data = serialize.dumps(super().reduce(compiled))
        return zlib.crc32(data), data

    def rebuild(self, context: Any, stored: tuple[int, bytes]) -> Any:
        checksum, data = stored
        return (
            super().rebuild(context, pickle.loads(data)) if zlib.crc32(data) == checksum else None
        )


class CheckedCache(caching.FunctionCache):
    _impl_class = _WithChecksum

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return *super()._index_key(signature, codegen), digest(self._py_func)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # Unpickling a damaged file can raise anything.
            self.flush()
            return None
