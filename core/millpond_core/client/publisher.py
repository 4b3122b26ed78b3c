"""A Publish call, held open because that keeps other publishers off the name."""

import uuid

from millpond_core.client.connection import Connection
from millpond_core.client.stream import Stream
from millpond_core.pieces import split
from millpond_core.proto import replay_pb2 as pb


class Publisher:
    """After a break it sends its newest policy again, which a new server would otherwise lack."""

    def __init__(self, connection: Connection, name: str) -> None:
        self._head = pb.PublishRequest(name=name, publisher_id=str(uuid.uuid4()))
        self._payload = b""
        self._unanswered, self._started = 0, False
        self.stream = Stream(connection, "Publish", self._greet, self._receive)

    def publish(self, payload: bytes, after_version: int) -> int:
        head = self._head
        with self.stream.lock:
            head.sequence += 1
            head.after_version, self._payload = max(head.after_version, after_version), payload
            self._send()
        if not self._started:
            self._started = True
            self.stream.start(lambda: self._unanswered == 0)
        self.stream.wait(lambda: self._unanswered == 0)
        return head.after_version

    def _greet(self) -> None:
        self._unanswered = 0
        self._send()

    def _send(self) -> None:
        self._unanswered += 1
        head = pb.PublishRequest()
        head.CopyFrom(self._head)
        self.stream.send_all(split(head, self._payload))

    def _receive(self, message: pb.PublishResponse, data: object) -> None:
        self._unanswered -= 1
        self._head.after_version = message.version
