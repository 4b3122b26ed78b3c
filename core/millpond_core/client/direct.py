"""What a client needs to reach a server in its own process, with no thread between them.

The services of an in-process run take turns on one thread. A request is carried out as it is sent,
and a service that has to wait lets the others run instead.
"""

from collections.abc import Callable
from typing import Protocol

from millpond_core.system.interrupts import InterruptibleCondition
from millpond_core.wire.fast_protobuf import Parts


class DirectCall(Protocol):
    """One Write, Sample or Publish call. It takes requests as a `Link` does."""

    def try_send(self, message: Parts) -> bool: ...

    def cut(self) -> None: ...

    def cancel(self) -> None: ...


class DirectLine(Protocol):
    """The way to such a server."""

    def call(
        self, method: str, receive: Callable[[bytes], None], end: Callable[[Exception | None], None]
    ) -> DirectCall:
        """Begins a call, whose responses and end are passed on while its service is paused."""

    def pause(self) -> None:
        """Gives each other service a turn."""


class PausingCondition(InterruptibleCondition):
    """Waits by pausing. Its lock stays held, since whoever notifies is on the same thread."""

    def __init__(self, line: DirectLine) -> None:
        super().__init__()
        self._line = line

    def wait(self, timeout: float | None = None) -> bool:
        self._line.pause()
        return True
