"""Receives a link's messages, on the stream's thread or on that of the stream's owner."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from millpond_core.wire.shared_memory import Link, LinkClosedError

_QUICK_SECONDS = 0.001
_STAND_BACK_SECONDS = 0.02


class LinkReader:
    """Waking a thread, and handing it the GIL, costs more than decoding a small batch does.

    So while the owner keeps coming for messages that are quick to handle, it receives them itself,
    and the stream's thread stands back. Slow messages are handled ahead, in the background.

    Args:
        link: The link, which `run` closes at its end.
        handle: Takes each serialised message, whose bytes last only until it returns. It returns
            False for a piece of a payload that is not yet whole.
    """

    def __init__(self, link: Link, handle: Callable[[memoryview], bool]) -> None:
        self._link = link
        self._handle = handle
        self._receiving = threading.Lock()
        self._is_midway = False
        self._is_spoilt = False
        self._are_messages_quick = False
        self._is_owner_reading = False
        self._is_needed = threading.Event()

    def run(self) -> None:
        """Is the work of the stream's thread, until the link ends."""
        try:
            with suppress(LinkClosedError):
                self._receive_in_the_background()
        finally:
            self._link.cut()
            with self._receiving:
                self._link.close()

    def receive_until(self, done: Callable[[], object], seconds: float) -> None:
        """Receives on the caller's thread, if that pays, until `done` holds or the time is up."""
        self._is_owner_reading = self._are_messages_quick
        deadline = time.monotonic() + seconds
        if not (self._is_owner_reading and self._receiving.acquire(blocking=False)):
            return
        try:
            while self._are_messages_quick and not done():
                if not self._receive_one():
                    if (left := deadline - time.monotonic()) <= 0:
                        return
                    self._link.wait(left)
        except LinkClosedError:
            pass  # The stream's thread finds that out too.
        finally:
            self._receiving.release()

    def hand_back(self) -> None:
        """Has the stream's thread receive again at once."""
        self._is_owner_reading = False
        if not self._is_needed.is_set():
            self._is_needed.set()

    def _receive_in_the_background(self) -> None:
        while True:
            while self._is_owner_reading:
                self._is_owner_reading = False
                self._is_needed.wait(_STAND_BACK_SECONDS)
                self._is_needed.clear()
            self._link.wait(None)
            with self._receiving:
                self._receive_one()

    def _receive_one(self) -> bool:
        if self._is_spoilt:
            raise LinkClosedError
        was_midway = self._is_midway
        try:
            if (serialized := self._link.receive()) is None:
                return False
            # CPU time leaves out waits for the GIL, but reading it takes a system call.
            # So while messages are quick, they are timed by the cheaper wall clock.
            clock = time.perf_counter if self._are_messages_quick else time.thread_time
            started = clock()
            self._is_midway = not self._handle(serialized)
            self._link.finish()
        except BaseException:
            # A message may be lost, so none after it may be handled. A new call makes up for them.
            self._is_spoilt = True
            self._link.cut()
            raise
        is_alone = not (was_midway or self._is_midway)
        self._are_messages_quick = is_alone and clock() - started < _QUICK_SECONDS
        return True
