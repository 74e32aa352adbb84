"""Runs a compiled function on many argument lists, on as many threads as torch uses."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numba
import torch
from numba.core import event

from ppl_mlp._internal.progress import Progress
from ppl_mlp.backends.native import calls
from ppl_mlp.backends.native.arrays import Reals
from ppl_mlp.backends.native.calls import BoundDensity, Pinned

_WORTH_A_THREAD = 2e6
"""The least work, in rows times weights, that repays waking a thread: about 0.1 ms."""


class Compiler:
    """Compiles functions on their first call, and counts the time that this takes."""

    def __init__(self, progress: Progress) -> None:
        self.compile_seconds, self._progress = 0.0, progress
        self._ready: set[object] = set()

    def call(self, function: Any, *arguments: Any) -> Any:
        """Call a compiled function on this thread."""
        self._compile(function, arguments)
        return function(*arguments)

    def _compile(self, function: Any, arguments: Sequence[object]) -> None:
        if function not in self._ready:
            with self._compiling():
                function.compile(tuple(map(numba.typeof, arguments)))
            self._ready.add(function)

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        started = time.perf_counter()
        with event.install_listener("numba:compile", _Notice(self._progress)):
            yield
        self.compile_seconds += time.perf_counter() - started


class KernelRunner(Compiler):
    """Each task runs on one thread from start to end, so results do not depend on their number."""

    def __init__(self, kernel: calls.Kernel, dtype: torch.dtype, progress: Progress) -> None:
        super().__init__(progress)
        self.kernel, self._dtype = kernel, torch.empty(0, dtype=dtype).numpy().dtype
        self._helpers = torch.get_num_threads() - 1
        self._pool = ThreadPoolExecutor(max(1, self._helpers))
        self._local, self._quadratic = threading.local(), 0

    def run(
        self,
        function: Any,
        tasks: Sequence[tuple[Any, ...]],
        work: float,
        weight: float = 1.0,
        prior: Sequence[Reals] = (),
    ) -> list[Any]:
        """Call ``function(density, *arguments)`` for each task ``(data, *arguments)``.

        `work` estimates the rows times weights of all the tasks, and `weight` is the density's.
        The arrays of a `Quadratic`, if given as `prior`, replace the kernel's own prior.
        """
        if function not in self._ready:
            self._compile(function, (self._bound(tasks[0][0], weight), *tasks[0][1:]))
        results: list[Any] = [None] * len(tasks)
        queue = iter(list(enumerate(tasks)))

        def drain() -> None:
            for index, (data, *arguments) in queue:
                density = self._bound(data, weight)
                if prior:
                    pinned = Pinned((density.function, density.context, *prior))
                    address = self._quadratic_address(pinned)
                    density = density._replace(function=address, context=pinned.address)
                results[index] = function(density, *arguments)

        helpers = min(self._helpers, len(tasks) - 1) if work > _WORTH_A_THREAD else 0
        helping = [self._pool.submit(drain) for _ in range(helpers)]
        drain()
        for future in helping:
            future.result()
        return results

    @cached_property
    def _address(self) -> int:
        with self._compiling():
            self._local.pinned = Pinned(self.kernel.context())
            return calls.compile_density(self.kernel, self._local.pinned.context, self._dtype)

    def _quadratic_address(self, pinned: Pinned) -> int:
        if not self._quadratic:
            with self._compiling():
                self._quadratic = calls.compile_quadratic(pinned.context)
        return self._quadratic

    def _bound(self, data: Reals, weight: float) -> BoundDensity:
        address = self._address
        if not hasattr(self._local, "pinned"):
            self._local.pinned = Pinned(self.kernel.context())
        context = self._local.pinned.address
        return BoundDensity(address, context, data.ctypes.data, len(data), weight)


class _Notice(event.Listener):
    """Tells the user, once in a process, that Numba is compiling what its cache lacks."""

    is_said = False

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def on_start(self, started: event.Event) -> None:
        if self._progress.enabled and not _Notice.is_said:
            _Notice.is_said = True
            self._progress.say(
                "Compiling the numerical kernels for this processor, which makes fits many times "
                "faster. It takes up to half a minute, and later runs reuse them."
            )

    def on_end(self, ended: event.Event) -> None:
        pass
