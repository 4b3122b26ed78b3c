"""The writing end of a stream of chunks."""

import logging
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import TracebackType
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np

from millpond_core.client import frameworks, held_steps
from millpond_core.client.connection import Connection
from millpond_core.client.stream import Relocate, Stream
from millpond_core.data.arrays import Array
from millpond_core.data.chunk import Chunk
from millpond_core.data.compression import Choice
from millpond_core.data.continuity import Continuity
from millpond_core.data.pending_steps import OneLane, PendingSteps, as_chunk
from millpond_core.data.placed import Placed, only_gpu_of
from millpond_core.data.spec import Spec, refuse
from millpond_core.data.tree import Tree
from millpond_core.errors import (
    ChunkError,
    ConfigError,
    MillpondError,
    RunFinishedError,
    refuse_config,
)
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.interrupts import Uninterrupted, uninterrupted
from millpond_core.system.limits import Limits
from millpond_core.wire import codec
from millpond_core.wire.card_channel import Card
from millpond_core.wire.transport import Staged

log = logging.getLogger("millpond")

# A writer waits once this much has had no answer from the server.
_MAX_UNANSWERED_CHUNKS = 48
_MAX_UNANSWERED_BYTES = 64 << 20

_CHUNKS_PER_BUNDLE = 10

_Awaited: TypeAlias = Literal["credit", "room"]


class PolicyVersion(NamedTuple):
    """A published policy: its version, and its weights by name.

    The weights are tensors on the CPU, or NumPy arrays if that is the client's framework.
    """

    version: int
    weights: dict[str, Any]


@dataclass
class _Sent:
    """A chunk that is kept until it has its answer, in case it has to be sent again."""

    head: pb.WriteRequest.Chunk
    payload: Staged
    on_card: tuple[Card, Placed] | None  # The part of the payload that is on a GPU, if any.
    size: int  # The bytes of both parts, as they first were.
    number: int  # Its place among the writer's chunks, from 1. Unlike a sequence, it never leaps.
    steps: range  # Its places among the steps of each lane, from 0.
    # A lineage names a server's history. It stays the same through graceful restarts, and changes
    # when a server comes back from being killed. The chunk first went to a server of this one.
    lineage: int | None = None


class Writer:
    """Sends one set of lanes to one or more tables. Get one from `Client.writer`, for one thread.

    ```
    while (newest := writer.next_policy()) is not None:
        policy.load_state_dict(newest.weights)
        writer.write(collect(steps=writer.credit))
    ```

    A call that is refused or interrupted leaves a gap, across which no path or window runs. So does
    one that times out, unless the next call has the same steps.

    Some faults only the server can see, such as a chunk that a table will never have room for. A
    later call raises that `ChunkError`, which says in its message and its `chunk` which one it is
    about. That call's own steps are kept, and are not joined to those from before the gap. Every
    method can also raise `ServerUnavailableError`, once the server has been away for
    `reconnect_timeout`.

    Attributes:
        credit: The steps of each lane that the last `next_policy` allowed, less those written.
    """

    def __init__(
        self,
        connection: Connection,
        opening: pb.WriteRequest.Open,
        *,
        lanes: int | None,
        chunk_length: int,
        timeout: float | None,
        load_weights: Callable[[Array], dict[str, Any]],
        relocate: Relocate | None = None,
    ) -> None:
        opening.writer_id = str(uuid.uuid4())
        opening.resumes = True
        self.credit = 0
        self._connection = connection
        self._opening = opening
        self._tables = list(opening.tables)
        self._lanes = lanes
        self._chunk_length = chunk_length
        self._timeout = timeout
        self._load_weights = load_weights
        self._appended = PendingSteps()
        self._newest: PolicyVersion | None = None
        self._closed = False
        self._chunks_sent = 0
        self._steps_sent = 0  # This counts the steps of one lane.
        self._continuity = Continuity()
        self._is_after_a_gap = False

        # The server says these as each call opens.
        self._opened = False
        self._specs: dict[str, Spec] = {}
        self._limits = Limits()
        self._compress: Choice = "auto"
        self._lineage = 0
        self._servers_card = ""

        # The stream's lock guards what follows.
        # This is the last chunk's sequence number. Skipping one tells the server of a gap.
        self._sequence = 0
        self._unanswered: deque[_Sent] = deque()
        self._unanswered_bytes = 0
        self._held_back = 0  # How many of the unanswered chunks wait to leave as one bundle.
        self._refusals: deque[tuple[_Sent, pb.WriteResponse.Refusal]] = deque()
        self._notice = ""  # The server's reason for holding credit back, if it gave one.
        self._credit_request: pb.WriteRequest | None = None
        self._grant: tuple[pb.WriteResponse.Credit, Array] | None = None
        self._run_finished = False
        self._stream = Stream(
            connection,
            "Write",
            on_connect=self._on_connect,
            on_message=self._on_message,
            relocate=partial(self._move, relocate),
        )
        self._stream.start(lambda: self._opened, timeout)
        try:
            self._limits.check("max_lanes", lanes or 1, "writer", refuse_config)
        except ConfigError:
            self._close(flush=False)
            raise

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._closed

    def shares_gpu(self, device: Any) -> bool:
        """Says whether tensors on this torch device would reach the tables without leaving it."""
        return self._card_for(device) is not None

    def write(
        self,
        columns: Tree,
        *,
        version: int | None = None,
        state: Tree | None = None,
        priority: Any = None,
    ) -> None:
        """Copies a chunk, and sends it in the background.

        Args:
            columns: A mapping, nested or not, of field names to [T, B, ...] arrays or tensors: T
                steps of B lanes. It continues the lanes of this writer's last chunk.
            version: The version of the policy that acted; by default that of the last
                `next_policy`.
            state: The recurrent state from before the chunk's first step, [B, ...], nested or not.
            priority: For window tables, the first priority of the window that starts at each step,
                [T, B]. By default it is the table's highest so far.

        Raises:
            ChunkError: The chunk does not fit the tables. Or, if the error's `chunk` is a number,
                the server refused that chunk. Either leaves a gap.
            TimeoutError: The tables had no room within `timeout`. The call can be made again.
        """
        with self._continuity, Uninterrupted():
            chunk = Chunk.of(columns, state, self._version_or_default(version), priority)
            self._cut_if_steps_are_missing(chunk)
            self._send_appended()
            self._check(chunk)
            self._send(chunk)
            self._raise_refusal(own_chunk=self._chunks_sent)

    def append(
        self,
        step: Tree,
        *,
        version: int | None = None,
        state: Tree | None = None,
        priority: Any = None,
    ) -> None:
        """Copies one step of every lane into the chunk that is being gathered.

        That chunk leaves when it has `chunk_length` steps, uses up the credit, is as large as the
        server takes, or is followed by a step of another version. It also leaves if this thread
        has to wait for a batch from one of the writer's tables.

        Args:
            step: A mapping, nested or not, of field names to [B, ...] arrays or tensors.
            version: As for `write`.
            state: The recurrent state from before this step, [B, ...].
            priority: As for `write`, but [B].

        Raises:
            ChunkError: The step does not fit the tables. The steps before it are kept, and it
                leaves a gap. Or the server refused an earlier chunk.
            TimeoutError: The tables had no room within `timeout`. The call can be made again.
        """
        with self._continuity, Uninterrupted():
            self._append(as_chunk(step, state, self._version_or_default(version), priority))

    def add(
        self,
        step: Tree,
        *,
        version: int | None = None,
        state: Tree | None = None,
        priority: float | None = None,
    ) -> None:
        """Does what `append` does for a single environment, whose values have no axis of lanes.

        Args:
            step: A mapping, nested or not, of field names to arrays, tensors or plain numbers.
            version: As for `write`.
            state: The recurrent state from before this step.
            priority: The first priority of the window that starts at this step.
        """
        self.append(OneLane(step), version=version, state=state, priority=priority)

    @uninterrupted
    def next_policy(self) -> PolicyVersion | None:
        """Waits until the tables want more steps, and sets `credit` to how many of each lane.

        Returns:
            The newest policy as `(version, weights)`, or None once the run has finished.

        Raises:
            TimeoutError: No credit came within `timeout`. The call can be made again.
        """
        self._send_appended()
        self._ask_for_credit()
        self._wait(lambda: self._grant or self._run_finished, "credit")
        if self._grant is None:
            return None
        with self._stream.lock:
            credit, weights = self._grant
            self._grant = None
            self._credit_request = None
        if self._newest is None or self._newest.version != credit.version:
            self._newest = PolicyVersion(credit.version, self._load_weights(weights))
        self.credit = credit.length
        return self._newest

    @uninterrupted
    def flush(self) -> None:
        """Sends what was appended, and waits until every table has every chunk.

        Raises:
            TimeoutError: The tables had no room within `timeout`. The call can be made again.
        """
        self._send_appended()
        self._wait(lambda: not self._unanswered, "room")

    def close(self) -> None:
        """Flushes, and ends the lanes, so that the server closes their open paths and windows.

        Raises:
            TimeoutError: The tables had no room within `timeout`. The chunks that were not yet
                stored are given up.
        """
        self._close(flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        # With an exception on its way, neither wait for ever nor raise another over it.
        self._close(flush=kind is None)

    def _close(self, flush: bool) -> None:
        if self._closed or self._connection.owner.is_elsewhere:
            return
        self._closed = True
        held_steps.forget(self._send_held)
        answered = False
        try:
            if self._appended:
                self._enqueue(self._appended.chunk())
            if flush:
                # A refusal is raised only once the chunks behind it have their answers too.
                answered = self._stream.wait(lambda: not self._unanswered, self._timeout)
                self._raise_refusal()
                if not answered:
                    raise self._timeout_error("room")
        finally:
            self._stream.send_last(pb.WriteRequest(leave={}))
            self._stream.close(None if answered else 1.0, self._timeout if answered else 0.0)

    # Sending

    def _version_or_default(self, version: int | None) -> int | None:
        return self._newest.version if version is None and self._newest else version

    def _check_open(self) -> None:
        if self._closed:
            raise MillpondError("this writer is closed")
        self._stream.check()

    def _check(self, chunk: Chunk) -> None:
        if self._lanes not in (None, chunk.lanes):
            refuse(f"this writer has {self._lanes} lanes, but this chunk has {chunk.lanes}")
        chunk.check_limits(self._limits)
        for table, spec in self._specs.items():
            spec.check(chunk.spec, table)

    def _cut_if_steps_are_missing(self, steps: Chunk) -> None:
        if self._continuity.has_gap_before(steps):
            self._send_appended()
            self._is_after_a_gap = True
            self._continuity.note_cut()

    def _append(self, row: Chunk) -> None:
        self._check_open()
        self._cut_if_steps_are_missing(row)
        self._check(row)
        if self._appended:
            self._appended.spec.check(row.spec, self._tables[0])
        longest = _longest_chunk(row, self._limits)
        if row.version != self._appended.version or len(self._appended) >= longest:
            self._send_appended()
        if longest < 1:
            self._check_size_alone(row)
        completes_chunk = len(self._appended) + 1 >= (self.credit or self._chunk_length)
        if completes_chunk:
            # The wait comes before the step is kept, so that a call that times out can be repeated.
            self._wait_for_room()
        self._appended.add(row)
        self._lanes = row.lanes
        if completes_chunk:
            self._send_appended()
        else:
            held_steps.note(self._tables, self._send_held)
        self._raise_refusal()

    def _send_appended(self) -> None:
        self._check_open()
        if self._appended:
            self._send(self._appended.chunk())

    @uninterrupted
    def _send_held(self) -> None:
        """Sends the appended steps for a sampler that may need them, if that takes no waiting."""
        is_over = self._closed or self._stream.ended or self._connection.owner.is_elsewhere
        if self._appended and not is_over and self._has_room():
            self._send_appended()

    def _check_size_alone(self, step: Chunk) -> None:
        """Refuses a step that is too large even as a chunk of its own."""
        _, payload = codec.encode_chunk(step, self._compress)
        self._limits.check("max_message_bytes", payload.size, "step", refuse)

    def _send(self, chunk: Chunk) -> None:
        """Sends a chunk, and forgets the appended steps unless that fails.

        If there are any appended steps, `chunk` must be those.
        """
        self._wait_for_room()
        self._enqueue(chunk)
        if self._appended:
            self._appended = PendingSteps()
            held_steps.forget(self._send_held)
        if len(self._specs) < len(self._tables):
            # Only the server can say whether a table takes this chunk as its first.
            answered = self._stream.wait(lambda: not self._unanswered, self._timeout)
            if self._refusals and self._refusals[-1][0].number == self._chunks_sent:
                return  # A refused chunk sets no spec. `_raise_refusal` reports it.
            if answered:
                self._specs = dict.fromkeys(self._tables, chunk.spec)
        self._lanes = chunk.lanes
        self.credit = max(self.credit - chunk.length, 0)

    def _enqueue(self, chunk: Chunk) -> None:
        envelope, payload, on_card = self._encode(chunk)
        size = payload.size + payload.card_size
        self._limits.check("max_message_bytes", size, "chunk", refuse)
        staged = payload.copy()
        with self._stream.lock:
            self._sequence += 2 if self._is_after_a_gap else 1
            self._is_after_a_gap = False
            head = pb.WriteRequest.Chunk(
                sequence=self._sequence, version=chunk.version, envelope=envelope
            )
            steps = range(self._steps_sent, self._steps_sent + chunk.length)
            self._steps_sent = steps.stop
            self._chunks_sent += 1
            sent = _Sent(head, staged, on_card, size, self._chunks_sent, steps)
            self._unanswered.append(sent)
            self._unanswered_bytes += size
            self._before_sending(head)
            if self._opened:
                self._held_back += 1
                self._transmit(sent, flush=self._release_bundle())

    def _before_sending(self, head: pb.WriteRequest.Chunk) -> None:
        """Lets `ActorWriter` add to a chunk's head, or send a message ahead of the chunk."""

    def _encode(
        self, chunk: Chunk
    ) -> tuple[pb.Envelope, codec.Payload, tuple[Card, Placed] | None]:
        """Encodes a chunk. If its tensors can stay on their GPU, it also returns a copy there."""
        if not chunk.is_on_host:
            envelope, payload = codec.encode_in_place(chunk)
            card = self._card_for(only_gpu_of(tensor for _, tensor in payload.on_card))
            # The host compresses, so a chunk that is too large here may yet pass there.
            if card and payload.size + payload.card_size <= self._limits.max_message_bytes:
                with suppress(RuntimeError):  # The GPU has no room for the copy.
                    card.write(copy := card.empty(payload.card_size), payload.on_card)
                    return envelope, payload, (card, copy)
        return *codec.encode_chunk(chunk, self._compress), None

    def _card_for(self, gpu: Any) -> Card | None:
        if not (gpu and self._servers_card and self._stream.may_use_card):
            return None
        card = frameworks.card_of(gpu)
        return card if card and card.name == self._servers_card else None

    def _ask_for_credit(self) -> None:
        """Asks for the steps that follow the last chunk, unless it has asked already."""
        if self._credit_request or self._run_finished:
            return
        wanted = pb.WriteRequest.WantCredit(
            lanes=self._lanes or 1, length=self._chunk_length, after_sequence=self._sequence
        )
        with self._stream.lock:
            self._credit_request = pb.WriteRequest(want_credit=wanted)
            if self._opened:
                self._stream.send(self._credit_request)

    def _transmit(self, sent: _Sent, flush: bool = True) -> None:
        if sent.on_card:
            self._place(sent, *sent.on_card)
        self._stream.send_payload(partial(_leaving, sent, self._lineage), sent.payload, flush)

    def _place(self, sent: _Sent, card: Card, copy: Placed) -> None:
        """Puts a chunk's tensors where this call's server can read them: on the GPU if it can."""
        channel, head = self._stream.card_channel, sent.head
        is_shared = self._card_for(copy.device) is not None
        if channel and is_shared and (place := channel.put(card, [(0, copy)], len(copy))):
            head.card.CopyFrom(place)
            return
        on_host = np.frombuffer(sent.payload, np.uint8)
        chunk = codec.decode_chunk(head.envelope, on_host, None, self._limits, copy)
        envelope, payload = codec.encode_chunk(chunk, self._compress)
        head.envelope.CopyFrom(envelope)
        head.ClearField("card")
        sent.payload, sent.on_card = payload.copy(), None

    def _release_bundle(self) -> bool:
        """Says whether the chunks that are held back should leave now.

        They wait to fill a bundle, but only while the server has a bundle's worth to work on.
        """
        at_the_server = len(self._unanswered) - self._held_back
        if self._held_back < _CHUNKS_PER_BUNDLE <= at_the_server:
            return False
        self._held_back = 0
        return True

    # Waiting

    def _has_room(self) -> bool:
        return (
            len(self._unanswered) < _MAX_UNANSWERED_CHUNKS
            and self._unanswered_bytes < _MAX_UNANSWERED_BYTES
        )

    def _wait_for_room(self) -> None:
        if not (self._has_room() or self._stream.wait(self._has_room, self._timeout)):
            raise self._timeout_error("room")

    def _wait(self, done: Callable[[], object], awaited: _Awaited) -> None:
        in_time = self._stream.wait(lambda: done() or self._refusals, self._timeout)
        self._raise_refusal()
        if not in_time:
            raise self._timeout_error(awaited)

    def _raise_refusal(self, own_chunk: int | None = None) -> None:
        """Raises the oldest refusal. `own_chunk` is the number of the chunk that the call wrote."""
        if not self._refusals:
            return
        sent, refusal = self._refusals.popleft()
        reason = refusal.reason
        if sent.number != own_chunk:
            reason = (
                f"the server refused chunk {sent.number} of this writer (steps {sent.steps[0]} to "
                f"{sent.steps[-1]} of each lane), and later steps need no resending: {reason}"
            )
        error = RunFinishedError(reason) if refusal.run_finished else ChunkError(reason)
        error.chunk = sent.number
        raise error

    def _timeout_error(self, awaited: _Awaited) -> TimeoutError:
        return TimeoutError(f"no {awaited} within {self._timeout:g} s: {self._obstacle(awaited)}")

    def _obstacle(self, awaited: _Awaited) -> str:
        """Says in words what keeps the server from giving credit or room."""
        if self._stream.interrupted:
            return self._stream.interrupted
        if awaited == "credit" and self._notice:
            return self._notice
        if (status := self._connection.probe()) is None:
            return self._connection.no_answer_reason
        policy = self._opening.policy
        if awaited == "credit" and policy not in status["policy_versions"]:
            return f'table "{self._tables[0]}" is waiting for a first policy "{policy}"'
        return "; ".join(
            f'table "{name}" is {table["fill_ratio"]:.0%} full, with {table["credited_steps"]} '
            "steps promised, and is waiting for a sampler to take steps"
            + (", as its samples_per_insert demands" if table["kind"] == "window" else "")
            + (" and for the next policy" if awaited == "credit" else "")
            for name, table in status["tables"].items()
            if name in self._tables
        )

    # What follows runs on the stream's thread.

    def _move(
        self, relocate: Relocate | None, lost: Connection, seconds: float
    ) -> Connection | None:
        """Goes on at another shard as new lanes, if there is one to go to."""
        if not (relocate and (other := relocate(lost, seconds))):
            return None
        with self._stream.lock:
            self._opened = False
            self._connection = other
            self._opening.writer_id = str(uuid.uuid4())
            # The lost shard may have stored a chunk that has left, so that one must not go again.
            given_up = 0
            while self._unanswered and self._unanswered[0].lineage is not None:
                self._pop_answered(None)
                given_up += 1
        doubt = f", and {given_up} of its chunks may be lost" if given_up else ""
        log.warning("a writer moves from %s to %s%s", lost.address, other.address, doubt)
        return other

    def _on_connect(self) -> None:
        self._opened = False
        unanswered = self._unanswered
        self._opening.answered = unanswered[0].head.sequence - 1 if unanswered else self._sequence
        self._stream.send(pb.WriteRequest(open=self._opening))

    def _on_message(self, message: pb.WriteResponse, payload: Array) -> None:
        match message.WhichOneof("kind"):
            case "opened":
                self._on_opened(message.opened)
            case "ack":
                while self._is_unanswered_up_to(message.ack.sequence):
                    self._pop_answered(None)
            case "refusal":
                self._pop_answered(message.refusal)
            case "credit":
                self._grant = message.credit, payload
                self._opening.version = message.credit.version
                self._notice = ""
            case "notice":
                if not self._notice:
                    log.warning("waiting for another writer to leave: %s", message.notice.text)
                self._notice = message.notice.text
            case "finished":
                self._run_finished = True
        if self._held_back and self._release_bundle():
            self._stream.flush()

    def _on_opened(self, opened: pb.WriteResponse.Opened) -> None:
        self._specs = {name: codec.decode_spec(spec) for name, spec in opened.specs.items()}
        self._limits = Limits.model_construct(**opened.limits)  # type: ignore[arg-type]
        self._compress = tuple(opened.compress.names) if opened.HasField("compress") else "auto"
        self._lineage = opened.lineage
        self._servers_card = opened.card
        self._opened = True
        # Some answers may have been lost with the last call. The other chunks go again.
        refusals = {each.sequence: each for each in opened.refusals}
        while self._is_unanswered_up_to(opened.last_sequence):
            self._pop_answered(refusals.get(self._unanswered[0].head.sequence))
        for sent in self._unanswered:
            self._transmit(sent)
        if self._credit_request and not (self._grant or self._run_finished):
            self._stream.send(self._credit_request)

    def _is_unanswered_up_to(self, sequence: int) -> bool:
        return bool(self._unanswered) and self._unanswered[0].head.sequence <= sequence

    def _pop_answered(self, refusal: pb.WriteResponse.Refusal | None) -> None:
        sent = self._unanswered.popleft()
        self._unanswered_bytes -= sent.size
        if refusal is not None:
            self._refusals.append((sent, refusal))


def _longest_chunk(step: Chunk, limits: Limits) -> int:
    """Returns how many such steps surely fit into one chunk, even if they do not compress."""
    once, per_step = codec.most_payload_bytes(step.spec, step.lanes)
    return (min(limits.max_message_bytes, limits.max_decoded_bytes) - once) // per_step


def _leaving(sent: _Sent, lineage: int) -> pb.WriteRequest:
    """Returns a chunk's head as it starts to leave for a server of this lineage.

    If it went to a server of another lineage before, that one may have served its steps already.
    """
    if sent.lineage is None:
        sent.lineage = lineage
    elif sent.lineage != lineage:
        sent.head.in_doubt = True
    return pb.WriteRequest(chunk=sent.head)
