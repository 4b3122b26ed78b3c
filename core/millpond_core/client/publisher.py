"""The sending end of a policy's weights."""

import threading
import time
import uuid
from collections.abc import Callable

from millpond_core.client.connection import Connection
from millpond_core.client.stream import POLL_SECONDS, Stream
from millpond_core.errors import MillpondError
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.interrupts import uninterrupted
from millpond_core.wire.transport import PIECE_BYTES

_CLOSE_SECONDS = 5.0


class Publisher:
    """Holds a Publish call open, because that keeps other publishers off the policy's name.

    After a break it sends its newest policy again, which a new server would otherwise lack.

    Attributes:
        version: The version that the server has given, or is to give, to the last weights sent.
        answered_version: The newest version that it knows to have been given out.
    """

    def __init__(
        self, connection: Connection, name: str, after_version: int, resumes: bool
    ) -> None:
        """`resumes` says that its first weights may be those that the server has already."""
        self.version = self.answered_version = after_version
        self._resumes = resumes
        self._one_at_a_time = threading.Lock()
        self._name = name
        self._id = str(uuid.uuid4())
        self._sequence = 0
        self._weights = b""
        self._chosen_version = 0
        self._is_last = False
        self._unanswered = 0
        self._stream = Stream(
            connection,
            "Publish",
            on_connect=self._on_connect,
            on_message=self._on_message,
            bundles=False,
            # A larger policy is several messages, and the server answers only the last.
            first_message_gets_an_answer=lambda: len(self._weights) <= PIECE_BYTES,
        )

    @property
    def ended(self) -> bool:
        """Whether its stream has failed or was closed."""
        return self._stream.ended

    def publish(self, weights: bytes, most_unanswered: int = 0, is_last: bool = False) -> int:
        """Sends a safetensors file, and returns the version that the server gave it.

        With `most_unanswered`, it returns sooner, with the version that the server should give.
        """
        with self._one_at_a_time:
            self.send(weights, is_last=is_last)
            self.wait_for_answers(most_unanswered)
            return self.version

    def wait_for_answers(self, most_unanswered: int = 0, seconds: float | None = None) -> bool:
        """Waits until at most this many publishes lack an answer, even while the server is away.

        Returns False if the time is up first.
        """
        if self._stream.wait(lambda: self._unanswered <= most_unanswered, seconds):
            return True
        if self.ended:
            self._stream.check()
            raise MillpondError("this client is closed")
        return False

    @uninterrupted
    def send(self, weights: bytes, version: int = 0, is_last: bool = False) -> None:
        """Starts to publish. The server chooses the version, unless one is given."""
        with self._stream.lock:
            self._sequence += 1
            self.version = version or self.version + 1
            self._weights = weights
            self._chosen_version = version
            self._is_last = is_last
            self._send()
        if self._sequence == 1:
            self._stream.start(lambda: True)

    def has_arrived(self, most_unanswered: int, seconds: float) -> bool | None:
        """Waits a while for answers. Returns None if the server is away."""
        if self._stream.interrupted:
            return None
        return self._stream.wait(lambda: self._unanswered <= most_unanswered, seconds)

    def close(self) -> None:
        """Gives up the policy's name."""
        self._stream.close(_CLOSE_SECONDS, timeout=0.0)

    def _send(self) -> None:
        self._unanswered += 1
        head = pb.PublishRequest(
            name=self._name,
            publisher_id=self._id,
            sequence=self._sequence,
            # Weights that are sent again keep their place, even if those before them never came.
            after_version=0 if self._chosen_version else self.version - 1,
            resumes=self._resumes and self._sequence == 1,
            version=self._chosen_version,
            is_last=self._is_last,
        )
        self._stream.send_payload(lambda: head, self._weights)

    def _on_connect(self) -> None:
        self._unanswered = 0
        self._send()

    def _on_message(self, message: pb.PublishResponse, payload: object) -> None:
        self._unanswered -= 1
        self.answered_version = message.version
        self.version = message.version + self._unanswered


class SharedPublisher:
    """Publishes to every shard under one version. One that is away gets the newest on its return.

    Args:
        publishers: One for each shard.
        after_version: The highest version so far.
        wait_for_a_shard: Returns once any shard is up, and raises if none comes.
    """

    def __init__(
        self,
        publishers: list[Publisher],
        after_version: int,
        wait_for_a_shard: Callable[[], object],
    ) -> None:
        self.version = after_version
        self._publishers = publishers
        self._wait_for_a_shard = wait_for_a_shard
        self._one_at_a_time = threading.Lock()

    @property
    def ended(self) -> bool:
        return any(each.ended for each in self._publishers)

    @property
    def answered_version(self) -> int:
        return max(each.answered_version for each in self._publishers)

    def publish(self, weights: bytes, most_unanswered: int = 0, is_last: bool = False) -> int:
        """Does what `Publisher.publish` does, on each shard that is up."""
        with self._one_at_a_time:
            self.version = max(self.version, *(each.version for each in self._publishers)) + 1
            for each in self._publishers:
                each.send(weights, self.version, is_last)
            self.wait_for_answers(most_unanswered)
            return self.version

    def wait_for_answers(self, most_unanswered: int = 0) -> None:
        """Waits until at most this many publishes lack an answer, on each shard that is up."""
        while True:
            arrived = [p.has_arrived(most_unanswered, POLL_SECONDS) for p in self._publishers]
            if True in arrived and False not in arrived:
                return
            if self.ended:
                raise MillpondError("this client is closed")
            if set(arrived) == {None}:
                self._wait_for_a_shard()
                time.sleep(POLL_SECONDS)

    def close(self) -> None:
        for each in self._publishers:
            each.close()
