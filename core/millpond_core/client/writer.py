"""The writing end of a stream of chunks."""

import uuid
from collections import deque
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import NamedTuple, Self

import numpy as np
import torch

from millpond_core import codec
from millpond_core.arrays import Array, to_numpy
from millpond_core.chunk import Chunk
from millpond_core.client.connection import Connection
from millpond_core.client.stream import Stream
from millpond_core.errors import ChunkError, MillpondError, RunFinishedError
from millpond_core.limits import check_size
from millpond_core.pieces import Joiner, split
from millpond_core.proto import replay_pb2 as pb
from millpond_core.spec import Spec, refuse
from millpond_core.tree import Path, Tree, map_tree
from millpond_core.weights import load_weights

# How far a writer runs ahead of the server's acks.
_MAX_CHUNKS_AHEAD = 16
_MAX_BYTES_AHEAD = 64 << 20


class PolicyVersion(NamedTuple):
    version: int
    weights: dict[str, torch.Tensor]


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
    ) -> None:
        self.credit = 0
        """Steps a lane that the last `next_policy` allowed and that are not yet written."""
        self._connection, self._tables, self._policy = connection, list(tables), policy
        self._lanes, self._chunk_length, self._timeout = lanes, chunk_length, timeout
        self._specs: dict[str, Spec] = {}
        self._appended = _Steps()
        self._sequence = 0
        self._unanswered: deque[int] = deque()  # sizes in bytes
        self._refusals: deque[ChunkError] = deque()
        self._newest: PolicyVersion | None = None
        self._grant: tuple[pb.WriteResponse.Credit, Array] | None = None
        self._opened = self._asking = self._finished = self._closed = False
        self._joiner: Joiner[pb.WriteResponse] = Joiner()
        self._stream = Stream(connection, connection.stub.Write, self._receive)
        opening = pb.WriteRequest.Open(
            writer_id=str(uuid.uuid4()), tables=tables, policy=policy, name=name
        )
        self._stream.send(pb.WriteRequest(open=opening))
        self._stream.wait(lambda: self._opened)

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
        row = Chunk.of(map_tree(_as_row, step), state, self._version(version))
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
        if not (self._asking or self._finished):
            self._asking = True
            want = pb.WriteRequest.WantCredit(
                lanes=self._lanes or 1, length=self._chunk_length, after_sequence=self._sequence
            )
            self._stream.send(pb.WriteRequest(want_credit=want))
        self._wait(lambda: self._grant or self._finished, "credit")
        if self._grant is None:
            return None
        (credit, payload), self._grant, self._asking = self._grant, None, False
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
            self._stream.close(None if answered else 1.0)

    def _version(self, version: int | None) -> int | None:
        return self._newest.version if version is None and self._newest else version

    def _send_appended(self) -> None:
        self._check_open()
        if self._appended.rows:
            # Room comes first, so that a timeout leaves the steps here.
            self._wait_for_window()
            chunk, self._appended = self._appended.chunk(), _Steps()
            self._send(chunk)

    def _check_open(self) -> None:
        if self._closed:
            raise MillpondError("this writer is closed")
        self._stream.check()

    def _check(self, chunk: Chunk) -> None:
        if chunk.lanes != (self._lanes or chunk.lanes):
            refuse(f"this writer has {self._lanes} lanes, but this chunk has {chunk.lanes}")
        for table, spec in self._specs.items():
            spec.check(chunk.spec, table)

    def _wait_for_window(self) -> None:
        ahead = self._unanswered
        self._wait(lambda: len(ahead) < _MAX_CHUNKS_AHEAD and sum(ahead) < _MAX_BYTES_AHEAD, "room")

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
        envelope, payload = codec.encode_chunk(chunk)
        check_size(len(payload))
        self._sequence += 1
        head = pb.WriteRequest.Chunk(
            sequence=self._sequence, version=chunk.version, envelope=envelope
        )
        with self._stream.lock:
            self._unanswered.append(len(payload))
        self._stream.send_all(split(pb.WriteRequest(chunk=head), payload))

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
        status = self._connection.status(brief=True)
        if what == "credit" and self._policy not in status["policy_versions"]:
            return f'table "{self._tables[0]}" is waiting for a first policy "{self._policy}"'
        return "; ".join(
            f'table "{name}" is {table["fill_ratio"]:.0%} full, with {table["credited_steps"]} '
            "steps promised, and is waiting for a sampler to take steps"
            + (" and for the next policy" if what == "credit" else "")
            for name, table in status["tables"].items()
            if name in self._tables
        )

    def _receive(self, piece: pb.WriteResponse) -> None:
        if (whole := self._joiner.feed(piece)) is None:
            return
        message, payload = whole
        match message.WhichOneof("kind"):
            case "opened":
                self._specs = {n: codec.decode_spec(s) for n, s in message.opened.specs.items()}
                self._opened = True
            case "ack":
                self._unanswered.popleft()
            case "refusal":
                self._unanswered.popleft()
                kind = RunFinishedError if message.refusal.run_finished else ChunkError
                self._refusals.append(kind(message.refusal.reason))
            case "credit":
                self._grant = message.credit, payload
            case "finished":
                self._finished = True


def _as_row(leaf: object) -> object:
    try:
        return to_numpy(leaf)[None]
    except (TypeError, ValueError, RuntimeError):
        return leaf  # for `Chunk.of` to refuse by name


class _Steps:
    """Copies of single steps, on their way to being a chunk."""

    def __init__(self) -> None:
        self.rows: list[dict[Path, Array]] = []
        self.version: int | None = None
        self.spec = Spec({})
        self._state: dict[Path, Array] = {}

    def add(self, row: Chunk) -> None:
        if not self.rows:
            self.version, self.spec = row.version, row.spec
            self._state = {path: array.copy() for path, array in row.state.items()}
        columns = {path: array[0].copy() for path, array in row.columns.items()}
        columns |= {path: sparse.values for path, sparse in row.sparse.items()}
        self.rows.append(columns | {("skip",): ~row.real[0]})

    def chunk(self) -> Chunk:
        columns = {path: np.stack([row[path] for row in self.rows]) for path in self.rows[0]}
        return Chunk(columns, {}, self._state, self.version)
