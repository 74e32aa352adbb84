"""Keeping SciPy's idle BLAS threads from spinning against those that compute the gradient."""

import functools
from typing import Any

import threadpoolctl


def one_blas_thread() -> Any:
    """Return a context in which NumPy's and SciPy's BLAS run on one thread."""
    return _libraries().limit(limits=1, user_api="blas")


@functools.cache
def _libraries() -> threadpoolctl.ThreadpoolController:
    """Finding them takes milliseconds. SciPy has loaded its own before a solver is called."""
    return threadpoolctl.ThreadpoolController()
