"""Following a policy without taking credit."""

import threading
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, Self

import grpc

from millpond_core.client.connection import Connection, Outage
from millpond_core.client.stream import GRACE_SECONDS
from millpond_core.client.writer import PolicyVersion
from millpond_core.data.arrays import Array
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.forks import Owner
from millpond_core.wire.transport import Assembler

Versions = Generator[PolicyVersion, None, None]
LoadWeights = Callable[[Array], dict[str, Any]]


def versions_of(connection: Connection, name: str, load_weights: LoadWeights) -> Versions:
    """Yields a policy's newest version, and then each newer one, until the run finishes."""
    outage = Outage()
    version = 0
    while True:
        try:
            for newest in versions_of_one_call(connection, name, version, load_weights):
                connection.end_outage(outage)
                version = newest.version
                yield newest
            return
        except grpc.RpcError as error:
            connection.back_off(outage, error)
            # A server with no newer policy sends nothing to show that it is back.
            connection.status(brief=True)
            connection.end_outage(outage)


def versions_of_one_call(
    connection: Connection, name: str, after: int, load_weights: LoadWeights
) -> Versions:
    """Yields the versions above `after`. If the call breaks, it raises gRPC's error."""
    request = pb.WatchPolicyRequest(name=name, after_version=after)
    call = connection.stub.WatchPolicy(request, metadata=connection.metadata)
    try:
        for head, payload in filter(None, map(Assembler().feed, call)):
            yield PolicyVersion(head.version, load_weights(payload))
            connection.owner.check()
    finally:
        if not connection.owner.is_elsewhere:
            call.cancel()


class TimedWatcher:
    """An iterator of versions whose `next` may time out, and can then be called again.

    A thread receives the versions, and keeps the newest. So a timeout of 0 polls.
    """

    def __init__(self, versions: Versions, name: str, timeout: float) -> None:
        self._name = name
        self._timeout = timeout
        self._inbox = _Inbox()
        self._owner = Owner()
        # The thread has only the inbox, so that a watcher that its user has dropped is closed.
        threading.Thread(
            target=self._inbox.fill_from, args=[versions], name="millpond-watch", daemon=True
        ).start()

    def wait_for_the_first(self, is_on_its_way: Callable[[], object]) -> None:
        """Waits for as long as a version is known to exist, so that a first poll finds it."""
        inbox = self._inbox
        while is_on_its_way():
            with inbox.changed:
                if inbox.changed.wait_for(lambda: inbox.newest or inbox.ended, GRACE_SECONDS):
                    return

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> PolicyVersion:
        self._owner.check()
        inbox = self._inbox
        with inbox.changed:
            if not inbox.changed.wait_for(lambda: inbox.newest or inbox.ended, self._timeout):
                raise TimeoutError(
                    f'no new version of policy "{self._name}" within {self._timeout:g} s'
                )
            newest = inbox.newest
            inbox.newest = None
        if newest is None:
            raise inbox.error or StopIteration
        return newest

    def close(self) -> None:
        """Stops following the policy."""
        self._inbox.ended = True

    __del__ = close


class _Inbox:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.newest: PolicyVersion | None = None
        self.ended = False
        self.error: Exception | None = None

    def fill_from(self, versions: Versions) -> None:
        try:
            with closing(versions):
                for version in versions:
                    with self.changed:
                        if self.ended:
                            return
                        self.newest = version
                        self.changed.notify_all()
        except Exception as error:
            self.error = error
        with self.changed:
            self.ended = True
            self.changed.notify_all()
