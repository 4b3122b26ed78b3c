"""A bidirectional call that runs in the background, and is made again if it breaks."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import grpc

from millpond_core.client.connection import Connection, Outage
from millpond_core.client.outgoing import Outgoing
from millpond_core.errors import MillpondError


class Stream:
    """`greet` runs as each call begins, and must send again whatever had no answer.

    It and `receive` run on a background thread, with the lock that `wait` holds for its test.
    """

    def __init__(
        self,
        connection: Connection,
        method: str,
        greet: Callable[[], None],
        receive: Callable[[Any, memoryview | None], None],
    ) -> None:
        self.lock = threading.RLock()
        self.ended = False
        self.interrupted = ""  # why, while there is no call that works
        self._connection, self._method = connection, connection.streaming(method)
        self._bundles = method != "Publish"
        self._greet, self._receive = greet, receive
        self._received = threading.Condition(self.lock)
        self._outgoing, self._closing = Outgoing(False), threading.Event()
        self._call: Any = None
        self._error: Exception | None = None
        self._reader = threading.Thread(target=self._run, name="millpond-stream", daemon=True)

    def start(self, opened: Callable[[], object]) -> None:
        self._reader.start()
        try:
            self.wait(opened)
        except BaseException:
            self.close(0)
            raise

    def send(self, message: Any) -> None:
        """Sends one small message, ahead of any payload that is still queued."""
        with self.lock, self._outgoing.changed:
            self._outgoing.urgent.append(message)
            self._outgoing.changed.notify()

    def send_all(self, messages: Iterable[Any], hurry: bool = True) -> None:
        """With no `hurry` they may wait for the next that has one."""
        with self.lock, self._outgoing.changed:
            self._outgoing.bulk.append(iter(messages))
            if hurry:
                self._outgoing.changed.notify()

    def wait(self, done: Callable[[], object], timeout: float | None = None) -> bool:
        """Whether `done` held before the timeout or a clean end. Raises if the stream failed."""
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
        with self.lock:
            self._closing.set()
            self._outgoing.end()
        try:
            self._reader.join(0 if self.interrupted else timeout)
        finally:
            if self._call:
                self._call.cancel()

    def _run(self) -> None:
        outage, error = Outage(), None
        try:
            while True:
                try:
                    self._converse(outage)
                    break
                except grpc.RpcError as failure:
                    with self.lock:
                        self.interrupted = str(self._connection.translate(failure))
                        self._outgoing.end(discard=True)
                    self._connection.back_off(outage, failure, self._closing)
        except MillpondError as failure:
            error = failure
        except Exception as failure:
            error = MillpondError(f"could not read the server's message: {failure}")
            error.__cause__ = failure
        if error and self._call:
            self._call.cancel()
        with self._received:
            self._outgoing.end(discard=True)
            self._error, self.ended = error, True
            self._received.notify_all()

    def _converse(self, outage: Outage) -> None:
        connection = self._connection
        connection.remind()
        with self.lock:
            if self._closing.is_set():
                return
            self._outgoing = Outgoing(self._bundles)
            self._greet()
            self._call = self._method(iter(self._outgoing), metadata=connection.metadata)
        for ((message, data),) in self._call:
            connection.note_answer(outage)
            with self._received:
                self.interrupted = ""
                self._receive(message, data)
                self._received.notify_all()
