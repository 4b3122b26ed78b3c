"""The writing end of a stream of chunks."""

import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import NamedTuple, Self

import torch

from millpond_core import codec
from millpond_core.arrays import Array
from millpond_core.chunk import Chunk
from millpond_core.client.connection import Connection
from millpond_core.client.steps import Steps, as_row
from millpond_core.client.stream import Stream
from millpond_core.compression import Choice
from millpond_core.errors import ChunkError, MillpondError, RunFinishedError
from millpond_core.limits import Limits
from millpond_core.pieces import Joiner, Parts, split
from millpond_core.proto import replay_pb2 as pb
from millpond_core.spec import Spec, refuse
from millpond_core.tree import Tree, map_tree
from millpond_core.weights import load_weights

# How far a writer runs ahead of the server's acks.
_MAX_CHUNKS_AHEAD = 48
_MAX_BYTES_AHEAD = 64 << 20
_BUNDLED = 10


class PolicyVersion(NamedTuple):
    version: int
    weights: dict[str, torch.Tensor]


@dataclass
class _Sent:
    """A chunk that is kept until it has its answer."""

    head: pb.WriteRequest.Chunk
    payload: bytes
    lineage: int | None = None  # of the first server that it went to


class Writer:
    """Sends one set of lanes to one or more tables. Made by `Client.writer`; for one thread.

    ```
    while (newest := writer.next_policy()) is not None:
        policy.load_state_dict(newest.weights)
        writer.write(collect(steps=writer.credit))
    ```
    """

    def __init__(
        self,
        connection: Connection,
        tables: Sequence[str],
        *,
        name: str,
        policy: str,
        lanes: int | None,
        chunk_length: int,
        timeout: float | None,
        env_failures: int = 0,
    ) -> None:
        self.credit = 0
        """Steps a lane that the last `next_policy` allowed and that are not yet written."""
        self._connection, self._tables, self._policy = connection, list(tables), policy
        self._lanes, self._chunk_length, self._timeout = lanes, chunk_length, timeout
        self._specs: dict[str, Spec] = {}
        self._appended = Steps()
        self._sequence = self._lineage = self._version_had = self._held_back = 0
        self._limits = Limits()
        self._compress: Choice = "auto"
        self._unanswered: deque[_Sent] = deque()
        self._ahead = 0  # the bytes of those
        self._refusals: deque[ChunkError] = deque()
        self._newest: PolicyVersion | None = None
        self._grant: tuple[pb.WriteResponse.Credit, Array] | None = None
        self._want: pb.WriteRequest | None = None
        self._opened = self._finished = self._closed = False
        self._opening = pb.WriteRequest.Open(
            writer_id=str(uuid.uuid4()),
            tables=tables,
            policy=policy,
            name=name,
            resumes=True,
            env_failures=env_failures,
        )
        self._stream = Stream(connection, "Write", self._greet, self._receive)
        self._stream.start(lambda: self._opened)

    def write(
        self, columns: Tree, *, version: int | None = None, state: Tree | None = None
    ) -> None:
        """Copies a chunk of [T, B, ...] arrays and sends it in the background.

        `version` is by default that of the last `next_policy`. `state` is the recurrent state from
        before the chunk's first step, [B, ...]. A chunk that this call refuses leaves the writer as
        it was. Only the server can see that there is no room for one; a later call raises that.
        """
        chunk = Chunk.of(columns, state, self._version(version))
        self._send_appended()
        self._send(chunk)

    def append(self, step: Tree, *, version: int | None = None, state: Tree | None = None) -> None:
        """Copies one step of [B, ...] arrays; `state` is the one from before it.

        A chunk leaves when it has `chunk_length` steps or uses up the credit.
        """
        self._check_open()
        row = Chunk.of(map_tree(as_row, step), state, self._version(version))
        self._check(row)
        if self._appended.rows:
            self._appended.spec.check(row.spec, self._tables[0])
        if row.version != self._appended.version:
            self._send_appended()
        completes = len(self._appended.rows) + 1 >= (self.credit or self._chunk_length)
        if completes:
            self._wait_for_window()  # before the step is kept, so that a timeout can be retried
        self._appended.add(row)
        self._lanes = row.lanes
        if completes:
            self._send_appended()

    def next_policy(self) -> PolicyVersion | None:
        """Waits for credit, and gives the newest policy, or None once the run has finished."""
        self._send_appended()
        if not (self._want or self._finished):
            want = pb.WriteRequest.WantCredit(
                lanes=self._lanes or 1, length=self._chunk_length, after_sequence=self._sequence
            )
            with self._stream.lock:
                self._want = pb.WriteRequest(want_credit=want)
                if self._opened:
                    self._stream.send(self._want)
        self._wait(lambda: self._grant or self._finished, "credit")
        if self._grant is None:
            return None
        with self._stream.lock:
            (credit, payload), self._grant, self._want = self._grant, None, None
        if self._newest is None or self._newest.version != credit.version:
            self._newest = PolicyVersion(credit.version, load_weights(payload.tobytes()))
        self.credit = credit.length
        return self._newest

    def flush(self) -> None:
        """Sends what was appended, and waits until every table has every chunk."""
        self._send_appended()
        self._wait(lambda: not self._unanswered, "room")

    def close(self) -> None:
        """Flushes, and ends the lanes: the server closes their open paths."""
        self._close(flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        # With an exception on its way, neither wait for ever nor raise another over it.
        self._close(flush=kind is None)

    def _close(self, flush: bool) -> None:
        if self._closed:
            return
        self._closed, answered = True, False
        try:
            if self._appended.rows:
                self._enqueue(self._appended.chunk())
            if flush:
                # A refusal is raised only once the chunks behind it have their answers too.
                answered = self._stream.wait(lambda: not self._unanswered, self._timeout)
                self._conclude(answered, "room")
        finally:
            self._stream.send_all([pb.WriteRequest(leave={})])
            self._stream.close(None if answered else 1.0)

    def _version(self, version: int | None) -> int | None:
        return self._newest.version if version is None and self._newest else version

    def _send_appended(self) -> None:
        self._check_open()
        if self._appended.rows:
            # Room comes first, so that a timeout leaves the steps here.
            self._wait_for_window()
            chunk, self._appended = self._appended.chunk(), Steps()
            self._send(chunk)

    def _check_open(self) -> None:
        if self._closed:
            raise MillpondError("this writer is closed")
        self._stream.check()

    def _check(self, chunk: Chunk) -> None:
        if chunk.lanes != (self._lanes or chunk.lanes):
            refuse(f"this writer has {self._lanes} lanes, but this chunk has {chunk.lanes}")
        chunk.check_limits(self._limits)
        for table, spec in self._specs.items():
            spec.check(chunk.spec, table)

    def _wait_for_window(self) -> None:
        def is_open() -> bool:
            return len(self._unanswered) < _MAX_CHUNKS_AHEAD and self._ahead < _MAX_BYTES_AHEAD

        self._wait(is_open, "room")

    def _send(self, chunk: Chunk) -> None:
        self._check(chunk)
        self._wait_for_window()
        self._enqueue(chunk)
        if len(self._specs) < len(self._tables):
            # Only the server can say whether a table takes this chunk as its first.
            answered = self._stream.wait(lambda: not self._unanswered, self._timeout)
            self._raise_refusal()
            if answered:
                self._specs = dict.fromkeys(self._tables, chunk.spec)
        self._lanes = chunk.lanes
        self.credit = max(self.credit - chunk.length, 0)

    def _enqueue(self, chunk: Chunk) -> None:
        envelope, payload = codec.encode_chunk(chunk, self._compress)
        self._limits.check("max_message_bytes", len(payload), "chunk", refuse)
        with self._stream.lock:
            self._sequence += 1
            head = pb.WriteRequest.Chunk(
                sequence=self._sequence, version=chunk.version, envelope=envelope
            )
            self._unanswered.append(_Sent(head, payload))
            self._ahead += len(payload)
            if self._opened:
                self._held_back += 1
                hurry = self._is_due()
                self._stream.send_all(self._pieces(self._unanswered[-1], self._lineage), hurry)

    def _is_due(self) -> bool:
        """While the server has enough to do, chunks wait to leave together."""
        due = self._held_back >= _BUNDLED or len(self._unanswered) - self._held_back < _BUNDLED
        if due:
            self._held_back = 0
        return due

    @staticmethod
    def _pieces(sent: _Sent, lineage: int) -> Iterator[Parts]:
        """A generator, so that a chunk counts as sent only once it starts to leave."""
        sent.lineage = lineage if sent.lineage is None else sent.lineage
        sent.head.in_doubt |= sent.lineage != lineage
        yield from split(pb.WriteRequest(chunk=sent.head), sent.payload)

    def _wait(self, done: Callable[[], object], what: str) -> None:
        self._conclude(self._stream.wait(lambda: done() or self._refusals, self._timeout), what)

    def _conclude(self, met: bool, what: str) -> None:
        self._raise_refusal()
        if not met:
            raise TimeoutError(f"no {what} within {self._timeout:g} s: {self._obstacle(what)}")

    def _raise_refusal(self) -> None:
        if self._refusals:
            raise self._refusals.popleft()

    def _obstacle(self, what: str) -> str:
        if self._stream.interrupted:
            return self._stream.interrupted
        status = self._connection.status(brief=True, retry=False)
        if what == "credit" and self._policy not in status["policy_versions"]:
            return f'table "{self._tables[0]}" is waiting for a first policy "{self._policy}"'
        return "; ".join(
            f'table "{name}" is {table["fill_ratio"]:.0%} full, with {table["credited_steps"]} '
            "steps promised, and is waiting for a sampler to take steps"
            + (" and for the next policy" if what == "credit" else "")
            for name, table in status["tables"].items()
            if name in self._tables
        )

    def _greet(self) -> None:
        self._opened = False
        self._joiner: Joiner[pb.WriteResponse] = Joiner()
        self._opening.answered = self._sequence - len(self._unanswered)
        self._opening.version = self._version_had
        self._stream.send(pb.WriteRequest(open=self._opening))

    def _resume(self, opened: pb.WriteResponse.Opened) -> None:
        self._specs = {name: codec.decode_spec(spec) for name, spec in opened.specs.items()}
        self._limits = Limits.model_construct(**opened.limits)  # type: ignore[arg-type]
        self._compress = tuple(opened.compress.names) if opened.HasField("compress") else "auto"
        self._opened, self._lineage = True, opened.lineage
        refusals = {each.sequence: each for each in opened.refusals}
        while self._unanswered and self._unanswered[0].head.sequence <= opened.last_sequence:
            self._answered(refusals.get(self._unanswered[0].head.sequence))
        for sent in self._unanswered:
            self._stream.send_all(self._pieces(sent, opened.lineage))
        if self._want and not (self._grant or self._finished):
            self._stream.send(self._want)

    def _answered(self, refusal: pb.WriteResponse.Refusal | None) -> None:
        self._ahead -= len(self._unanswered.popleft().payload)
        if refusal is not None:
            kind = RunFinishedError if refusal.run_finished else ChunkError
            self._refusals.append(kind(refusal.reason))

    def _receive(self, piece: pb.WriteResponse, data: memoryview | None) -> None:
        if (whole := self._joiner.feed(piece, data)) is None:
            return
        message, payload = whole
        match message.WhichOneof("kind"):
            case "opened":
                self._resume(message.opened)
            case "ack":
                while (
                    self._unanswered and self._unanswered[0].head.sequence <= message.ack.sequence
                ):
                    self._answered(None)
            case "refusal":
                self._answered(message.refusal)
            case "credit":
                self._grant, self._version_had = (message.credit, payload), message.credit.version
            case "finished":
                self._finished = True
        if self._held_back and self._is_due():
            self._stream.send_all(())
