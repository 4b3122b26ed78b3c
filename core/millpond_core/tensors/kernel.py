"""Compiles loops with numba. Each is cached, if some folder can be written."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compiles a function that keeps the GIL, since handing it over would take longer."""
    return _compiled(function)


def long_kernel(function: F) -> F:
    """Compiles a function that may take milliseconds, to run without the GIL."""
    return _compiled(function, nogil=True)


def float_kernel(function: F) -> F:
    """Compiles arithmetic on floats into vector instructions. Dividing by zero does not raise."""
    return _compiled(function, nogil=True, error_model="numpy", fastmath={"contract"})


def start_compiler() -> None:
    """Does the half second of setting up that numba leaves to a process's first kernel."""
    kernel(_nothing)()


def _nothing() -> None:
    pass


def _compiled(function: F, **options: Any) -> F:
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:
        return cast(F, numba.njit(**options)(function))
