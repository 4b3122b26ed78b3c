"""An object in a process of its own, so that it can neither slow a learner down nor crash it."""

import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeAlias

from millpond.launch import process
from millpond.launch.user_code import UserCode
from millpond_core.errors import MillpondError, how_it_ended

Make: TypeAlias = Callable[[Callable[[str], None]], object]
"""Makes the object. It is given a function with which another thread can fail the present call."""


class HelperEndedError(MillpondError):
    """A helper process has crashed, hung or failed to start, and takes no more calls."""


class _Fault(NamedTuple):
    text: str
    is_the_end: bool = False


class HelperProcess:
    """Starts the process, which loads the user's code and then calls `make`, which is pickled.

    The process ends with the thread that has made it.
    """

    def __init__(self, name: str, code: UserCode, make: Make) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as m; m.main({theirs.fileno()})"],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | dict.fromkeys(process.THREAD_VARIABLES, "1"),
                start_new_session=True,  # Ctrl-C is for the learner, which then ends this.
            )
        self._unsent: list[Any] = [(name, sys.path, code), make]

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, *arguments: Any, seconds: float | None = None) -> Any:
        """Calls a method of the object. If that takes longer than `seconds`, the process is killed.

        Raises:
            MillpondError: The method has raised an exception.
            HelperEndedError: The process has ended.
        """
        messages, self._unsent = [*self._unsent, (method, arguments)], []
        with suppress(ConnectionError):  # A process that could not start has sent the reason.
            for message in messages:
                self._connection.send(message)
        try:
            if not self._connection.poll(seconds):
                self.kill()
                raise HelperEndedError(f"it has not answered for {seconds:g} s")
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            ending = how_it_ended(self._process.wait())
            raise HelperEndedError(f"its process {ending}") from None
        if isinstance(answer, _Fault):
            raise (HelperEndedError if answer.is_the_end else MillpondError)(answer.text)
        return answer

    def kill(self) -> None:
        """Ends the process, and whatever it has started."""
        process.signal_group(self._process.pid, signal.SIGKILL)
        self._process.wait()


def main(descriptor: int) -> None:
    """Makes the object, and answers each call with its result or its fault."""
    process.die_with_parent(signal.SIGKILL)
    process.prepare(threads=1)
    connection = Connection(descriptor)
    try:
        name, paths, code = connection.recv()
        process.set_name(name)
        sys.path += [path for path in paths if path not in sys.path]
        code.load()
        make: Make = connection.recv()
        target = make(lambda text: connection.send(_Fault(text)))
    except Exception as error:
        return connection.send(_fault_of(error)._replace(is_the_end=True))
    while True:
        method, arguments = connection.recv()
        try:
            connection.send(getattr(target, method)(*arguments))
        except Exception as error:
            connection.send(_fault_of(error))


def _fault_of(error: Exception) -> _Fault:
    """Describes an exception in one line, which any traceback follows."""
    if isinstance(error, MillpondError):
        return _Fault("\n".join([str(error), *getattr(error, "__notes__", ())]))
    return _Fault(f"{type(error).__name__}: {error}\n{traceback.format_exc().rstrip()}")
