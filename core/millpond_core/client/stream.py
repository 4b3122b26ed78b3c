"""A bidirectional call that sends and receives in the background."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import grpc

from millpond_core.client.connection import Connection
from millpond_core.errors import MillpondError


class Stream:
    """`receive` runs on a background thread, with the lock that `wait` holds for its test."""

    def __init__(self, connection: Connection, method: Any, receive: Callable[[Any], None]) -> None:
        self.lock = threading.RLock()
        self._received = threading.Condition(self.lock)
        self._queued = threading.Condition()
        self._urgent: deque[Any] = deque()
        self._bulk: deque[Iterator[Any]] = deque()
        self._sending = True
        self._error: Exception | None = None
        self.ended = False
        self._call = method(self._requests(), metadata=connection.metadata)
        self._reader = threading.Thread(
            target=self._read, args=(connection, receive), name="millpond-stream", daemon=True
        )
        self._reader.start()

    def send(self, message: Any) -> None:
        """Sends one small message, ahead of any payload that is still queued."""
        with self._queued:
            self._urgent.append(message)
            self._queued.notify()

    def send_all(self, messages: Iterable[Any]) -> None:
        with self._queued:
            self._bulk.append(iter(messages))
            self._queued.notify()

    def wait(self, done: Callable[[], object], timeout: float | None = None) -> bool:
        """Whether `done` held before the timeout or a clean end. Raises if the call broke."""
        with self._received:
            self._received.wait_for(lambda: done() or self.ended, timeout)
            if done():
                return True
            self.check()
            return False

    def check(self) -> None:
        if self._error:
            raise self._error

    def close(self, timeout: float | None) -> None:
        """Half-closes, gives the server `timeout` to end the call, and then cancels it."""
        self._stop_sending()
        try:
            self._reader.join(timeout)
        finally:
            self._call.cancel()
        self._reader.join()

    def _stop_sending(self) -> None:
        with self._queued:
            self._sending = False
            self._queued.notify()

    def _requests(self) -> Iterator[Any]:
        while True:
            with self._queued:
                self._queued.wait_for(lambda: self._urgent or self._bulk or not self._sending)
                if self._urgent:
                    message = self._urgent.popleft()
                elif not self._bulk:
                    return
                elif (message := next(self._bulk[0], None)) is None:
                    self._bulk.popleft()
                    continue
            yield message

    def _read(self, connection: Connection, receive: Callable[[Any], None]) -> None:
        error: Exception | None = None
        try:
            for message in self._call:
                with self._received:
                    receive(message)
                    self._received.notify_all()
        except grpc.RpcError as failure:
            error = connection.translate(failure)
        except Exception as failure:
            self._call.cancel()
            error = MillpondError(f"could not read the server's message: {failure}")
            error.__cause__ = failure
        self._stop_sending()
        with self._received:
            self._error, self.ended = error, True
            self._received.notify_all()
