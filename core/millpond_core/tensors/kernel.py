"""Compiles loops with numba. Each is cached, where a folder allows that.

Numba runs Python code to return a new array, and turns a stop signal there into a `SystemError`.
So a table's kernels run with the signals held back.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.core.caching import FunctionCache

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


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    """Counts as empty if it is damaged or its disk is full, where numba's own cache raises."""

    def load_overload(self, sig: object, target_context: object) -> object:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # Unpickling a damaged file may raise anything.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: object, data: object) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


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
    compiled = numba.njit(**options)(function)
    with suppress(RuntimeError):  # No folder can be written.
        compiled._cache = _OptionalCache(function)
    return cast(F, compiled)
