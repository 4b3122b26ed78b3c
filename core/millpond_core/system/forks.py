"""Keeps a forked child from using what belongs to its parent."""

import os

from millpond_core.errors import MillpondError


class Owner:
    """The process that made a connection or a stream.

    A forked child has a copy of such a thing, but not the threads that serve it. It also shares its
    sockets and its memory, so anything that it sent would be taken for the parent's.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_elsewhere(self) -> bool:
        """Whether this is another process."""
        return os.getpid() != self._pid

    def check(self) -> None:
        """Raises `MillpondError` in any other process."""
        if self.is_elsewhere:
            raise MillpondError(
                "this client and its writers and samplers belong to the process that made them, "
                'and this is a forked child: start it by "spawn", and give it the client to open '
                "its own"
            )
