"""Compiles loops with numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F, releases_gil: bool = False) -> F:
    """Compiles a function. It is cached if some folder can be written.

    Handing the GIL to another thread and back takes longer than most kernels do, so they keep it.
    """
    try:
        return cast(F, numba.njit(nogil=releases_gil, cache=True)(function))
    except RuntimeError:
        return cast(F, numba.njit(nogil=releases_gil)(function))


def long_kernel(function: F) -> F:
    """Compiles a function that may take milliseconds, to run without the GIL."""
    return kernel(function, releases_gil=True)
