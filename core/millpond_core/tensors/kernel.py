"""Compiles loops with numba. Each is cached, if some folder can be written.

Numba runs Python code to return a new array, and turns a stop signal there into a `SystemError`.
So a table's kernels run with the signals held back.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar, cast

import numba
from numba.core import event

from millpond_core.system.stopping import is_main_thread, saving

F = TypeVar("F", bound=Callable[..., Any])


class _HoldsStopSignals(event.Listener):  # type: ignore[misc]
    """Holds stop signals back while numba compiles, since LLVM's callbacks would swallow them."""

    def __init__(self) -> None:
        self._holding = ExitStack()
        self._depth = 0

    def on_start(self, _: object) -> None:
        if is_main_thread():
            self._depth += 1
            if self._depth == 1:
                self._holding.enter_context(saving(loss=None))

    def on_end(self, _: object) -> None:
        if is_main_thread():
            self._depth -= 1
            if self._depth == 0:
                self._holding.close()


event.register("numba:compiler_lock", _HoldsStopSignals())


def kernel(function: F) -> F:
    """Compiles a function that keeps the GIL, since handing it over would take longer."""
    return _compiled(function)


def inlined(function: F) -> F:
    """Compiles a helper into each kernel that calls it, where its constant arguments vanish."""
    return cast(F, numba.njit(inline="always")(function))


def long_kernel(function: F) -> F:
    """Compiles a function that may take milliseconds, to run without the GIL."""
    return _compiled(function, nogil=True)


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
