"""The sampler of one table, over one Sample call."""

import time
import uuid
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from millpond_core.client import held_steps, table_calls
from millpond_core.client.connection import Connection
from millpond_core.client.frameworks import Delivery
from millpond_core.client.sampler import Sampler
from millpond_core.client.stream import POLL_SECONDS, Stream
from millpond_core.data.arrays import Array
from millpond_core.data.batch import Batch
from millpond_core.data.field_update import FieldUpdate
from millpond_core.data.priorities import checked_update, refuse_priorities
from millpond_core.data.tree import Tree
from millpond_core.errors import MillpondError
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.interrupts import uninterrupted
from millpond_core.system.settings import DEFAULT_PREFETCH, SLOW_LINK_SECONDS
from millpond_core.wire import codec

_KEYS_PER_MESSAGE = 1 << 16
_MAX_UNSENT_BYTES = 16 << 20  # Priority updates wait while this much of them has yet to leave.
_QUIET_WAIT_SECONDS = 0.02
_CLOSE_SECONDS = 5.0
_USED = pb.SampleRequest(used={})


class _Prefetched(NamedTuple):
    id: int
    batch: Batch


class TableSampler(Sampler):
    """Receives one table's batches ahead of need, and asks for each if the table requires that."""

    def __init__(
        self,
        connection: Connection,
        opening: pb.SampleRequest.Open,
        delivery: Delivery,
        timeout: float | None,
    ) -> None:
        opening.sampler_id = str(uuid.uuid4())
        opening.round_trip_seconds = round_trip = connection.round_trip
        opening.runs_ahead = opening.prefetch > DEFAULT_PREFETCH and round_trip >= SLOW_LINK_SECONDS
        self._connection = connection
        self._opening = opening
        self._delivery = delivery
        self._timeout = timeout
        self._closed = False

        # The stream's lock guards what follows.
        self._opened = False  # Whether the server has answered this call's `open`.
        self._of_windows = False
        self._prefetched: deque[_Prefetched] = deque()
        self._granted: deque[Batch] = deque()  # They outlast the call, unless they were claimed.
        self._granted_on_this_call = 0  # The newest this many of them are to be reported as used.
        self._taking: int | None = None  # The batch that the unanswered `take` names, if any.
        self._answer: Batch | pb.SampleResponse | None = None
        self._unsent_updates: list[pb.SampleRequest] = []
        self._unsent_bytes = 0
        self._unreported_wait = 0.0  # Seconds spent waiting that the server cannot know of.
        self._stream = Stream(
            connection,
            "Sample",
            on_connect=self._on_connect,
            on_message=self._on_message,
            decode=self._decode,
        )
        self._stream.start(lambda: self._opened, timeout)

    @property
    def closed(self) -> bool:
        return self._closed

    @uninterrupted
    def __next__(self) -> Batch:
        self._check_open()
        if self._of_windows:
            self._stream.receive_here(lambda: self._prefetched or self._granted)
            if not (self._prefetched or self._granted):
                held_steps.send(self._opening.table)
        batch = self._next_batch()
        self._delivery.hand_over(batch)
        return batch

    def _next_batch(self) -> Batch:
        started = time.monotonic()
        has_asked = False  # Until it has, a "starved" is the answer to an earlier call's `take`.
        while True:
            with self._stream.lock:
                if self._granted and (batch := self._use_granted()) is not None:
                    return batch
                if self._of_windows and self._taking is None and not self._opening.HasField("seat"):
                    batch = self._use_prefetched_windows()
                    if batch is not None:
                        return batch
                # A call that was interrupted may have left its `take` unanswered.
                if self._taking is None and self._opened:
                    self._send_take(waited=time.monotonic() - started)
                    has_asked = True
            self._wait_for_answer(started)
            with self._stream.lock:
                if self._granted and self._answer is None:
                    continue  # The answer to the `take` is on its way.
                answer = self._answer
                self._answer = None
                self._taking = None
            if isinstance(answer, Batch):
                return answer
            if has_asked and answer is not None and answer.HasField("starved"):
                raise TimeoutError(f"no batch within {self._timeout:g} s: {answer.starved.reason}")

    @uninterrupted
    def update_priorities(self, keys: Any, priorities: Any) -> None:
        self._check_open()
        if not self._of_windows:
            refuse_priorities(self._opening.table)
        keys, priorities = checked_update(keys, priorities)
        self._stream.check()
        if self._stream.unsent_bytes + self._unsent_bytes >= _MAX_UNSENT_BYTES:
            self._wait_for_earlier_updates()
        for start in range(0, len(keys), _KEYS_PER_MESSAGE):
            part = slice(start, start + _KEYS_PER_MESSAGE)
            update = {"keys": keys[part].tobytes(), "priorities": priorities[part].tobytes()}
            message = pb.SampleRequest(update=update)
            with self._stream.lock:
                if self._opened and not self._stream.interrupted:
                    self._stream.send(message, may_linger=True)
                else:
                    self._unsent_updates.append(message)
                    self._unsent_bytes += message.ByteSize()

    def update_fields(self, keys: Any, columns: Tree) -> int:
        self._check_open()
        update = FieldUpdate.of(keys, columns)
        send = partial(table_calls.update_fields, self._connection, self._opening.table, update)
        return self._connection.retrying(send)

    def close(self) -> None:
        if self._connection.owner.is_elsewhere:
            return
        self._closed = True
        if self._opening.runs_ahead:
            self._stream.send(pb.SampleRequest(leave={}))
        self._stream.close(_CLOSE_SECONDS, self._timeout)
        self._granted.clear()
        self._prefetched.clear()

    def _report_of_a_use(self) -> pb.SampleRequest:
        """Returns the `used` message for a batch, with the waiting time not yet reported."""
        report = pb.SampleRequest(used={"waited_seconds": self._unreported_wait})
        self._unreported_wait = 0.0
        return report

    def _wait_without_asking(self, has_come: Callable[[], object]) -> None:
        """Waits a moment for a batch that is probably on its way, since asking costs messages."""
        since = time.monotonic()
        seconds = min(_QUIET_WAIT_SECONDS, self._timeout or _QUIET_WAIT_SECONDS)
        self._stream.receive_here(has_come, seconds)
        self._unreported_wait += time.monotonic() - since

    def _check_open(self) -> None:
        if self._closed:
            raise MillpondError("this sampler is closed")
        self._connection.owner.check()

    def _wait_for_earlier_updates(self) -> None:
        stream, timeout = self._stream, self._timeout
        started = time.monotonic()

        def has_room() -> bool:
            return stream.unsent_bytes + self._unsent_bytes < _MAX_UNSENT_BYTES

        while not (stream.wait(has_room, POLL_SECONDS) or stream.ended):
            if timeout is not None and time.monotonic() > started + timeout:
                reason = stream.interrupted or "the server has yet to take the earlier ones"
                raise TimeoutError(f"could not send priorities within {timeout:g} s: {reason}")

    def _use_granted(self) -> Batch | None:
        """Returns the oldest granted batch. A subclass gives None if that has been taken back."""
        if len(self._granted) == self._granted_on_this_call:
            self._granted_on_this_call -= 1
            self._stream.send(self._report_of_a_use())
        return self._granted.popleft()

    def _use_prefetched_windows(self) -> Batch | None:
        """Returns a batch without asking for it. A window table never takes one back."""
        if not self._prefetched:
            self._wait_without_asking(lambda: self._prefetched)
        if not self._prefetched:
            return None
        self._stream.send(self._report_of_a_use() if self._unreported_wait else _USED)
        return self._prefetched.popleft().batch

    def _send_take(self, waited: float) -> None:
        take = pb.SampleRequest.Take(batch_id=self._prefetched[0].id if self._prefetched else 0)
        if self._timeout is not None:
            take.timeout_seconds = max(self._timeout - waited, 0.0)
        self._taking = take.batch_id
        self._stream.send(pb.SampleRequest(take=take))

    def _wait_for_answer(self, started: float) -> None:
        """Waits for the answer to the `take`, or until one can be sent on a new call.

        While the server is there it keeps the time, so that no batch is taken just as we give up.
        """
        stream, timeout = self._stream, self._timeout

        def is_over() -> object:
            return self._answer is not None or self._granted or stream.ended

        while not stream.wait(is_over, POLL_SECONDS):
            if reason := stream.reason_to_give_up(started, timeout):
                raise TimeoutError(f"no batch within {timeout:g} s: {reason}")
            if self._taking is None and self._opened:
                return
            # A path table gets them only now, since a shorter chunk changes its advantages.
            held_steps.send(self._opening.table)
        if stream.ended and self._answer is None and not self._granted:
            stream.check()
            raise StopIteration

    # The stream calls what follows, on its own thread or inside `receive_here`.

    def _on_connect(self) -> None:
        self._opened = False
        self._granted_on_this_call = 0
        if self._of_windows:
            self._prefetched.clear()
        self._stream.send(pb.SampleRequest(open=self._opening))

    def _decode(self, message: pb.SampleResponse, payload: Array) -> Batch | None:
        if not message.HasField("batch"):
            return None
        return self._delivery.make_batch(codec.decode_batch(message.batch.envelope, payload))

    def _on_message(self, message: pb.SampleResponse, batch: Batch) -> None:
        match message.WhichOneof("kind"):
            case "opened":
                self._on_opened(message.opened)
            case "batch":
                self._prefetched.append(_Prefetched(message.batch.id, batch))
                self._opening.last_batch = message.batch.id
            case "recall":
                self._prefetched.clear()
            case "taken":
                self._answer = self._prefetched.popleft().batch
            case "granted":
                self._on_granted(message.granted.turn)
            case "again" | "starved":
                self._answer = message

    def _on_granted(self, turn: int) -> None:
        batch = self._prefetched.popleft().batch
        if turn:
            if turn <= self._opening.seat.last_turn:
                # The turn is repeated for a rank that missed it. This rank has had it already.
                self._stream.send(_USED)
                return
            self._opening.seat.last_turn = turn
        self._granted.append(batch)
        self._granted_on_this_call += 1

    def _on_opened(self, opened: pb.SampleResponse.Opened) -> None:
        if self._taking is not None and self._answer is None:
            # The last call broke during a `take`. The server says whether it went through.
            was_taken = self._taking == opened.last_taken and not self._opening.runs_ahead
            if was_taken and self._prefetched and self._prefetched[0].id == self._taking:
                self._answer = self._prefetched[0].batch
            else:
                self._answer = pb.SampleResponse(again={})
        self._prefetched.clear()
        self._opened = True
        self._of_windows = opened.windows
        for update in self._unsent_updates:
            self._stream.send(update)
        self._unsent_updates.clear()
        self._unsent_bytes = 0
