"""Numba's cache of machine code, in which a damaged file counts as a missing one."""

import pickle
import zlib
from typing import Any

from numba.core import caching, serialize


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

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # Unpickling a damaged file can raise anything.
            self.flush()
            return None
