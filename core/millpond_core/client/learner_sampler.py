"""The sampler of a learner that publishes after each batch, and does not wait for the answer.

A path table measures lag from the newest version that it has. So it must learn of a publish before
it counts the next batch, although the two travel on different calls. This sampler keeps that order
without holding the learner up:

1. After its first take it sends one claim, which asks for every later batch ahead of need.
   The table grants a batch if it will still be within `max_lag` then, and does not recall it.
2. It reports each use of a granted batch with the version that was last sent. The table counts the
   use once it has that version.
3. If no grant comes soon, it waits for the publish's answer, and then asks as any sampler does.

A claimed batch goes back to the table if the call ends before its use is reported. So both ends
must agree on whether a report arrived, and that is why claims need shared memory. Over a slow
link, a sampler that runs ahead is granted batches without claims, and those never go back.
"""

import time
from collections.abc import Callable
from typing import Any

from millpond_core.client.connection import Connection
from millpond_core.client.frameworks import Delivery
from millpond_core.client.publisher import Publisher
from millpond_core.client.table_sampler import TableSampler
from millpond_core.data.arrays import Array, to_numpy
from millpond_core.data.batch import Batch, mean_lag
from millpond_core.proto import replay_pb2 as pb
from millpond_core.wire.messages import status_to_dict
from millpond_core.wire.transport import PIECE_BYTES

_LOOK_AGAIN_SECONDS = 0.002  # A grant that comes during the wait for a publish is seen this late.
_CLAIM_ALL = pb.SampleRequest(claim={"batch_id": 2**64 - 1})


class LearnerSampler(TableSampler):
    """Samples a path table whose lag counts the versions that this client publishes.

    Args:
        connection: The channel to call on.
        opening: What it asks of the table.
        delivery: How batches reach the learner.
        timeout: How many seconds each `next` may wait for the table.
        publisher: Gives the publisher of the table's policy, or None before the first publish.

    Attributes:
        policy_lag: The mean lag of the last batch that it returned. The server's status may still
            have that of an earlier one, since a use is counted only once its publish has arrived.
    """

    def __init__(
        self,
        connection: Connection,
        opening: pb.SampleRequest.Open,
        delivery: Delivery,
        timeout: float | None,
        publisher: Callable[[], Publisher | None],
    ) -> None:
        self.policy_lag = 0.0
        self._publisher = publisher
        self._server_takes_claims = False
        self._has_claimed = False  # A claim lasts as long as the call.
        self._was_last_batch_small = False
        self._status: pb.Status | None = None
        self._status_at = 0.0
        super().__init__(connection, opening, delivery, timeout)

    def recent_status(self, seconds: float) -> dict[str, Any] | None:
        """Returns the server's status that came with the newest `granted` or `taken`.

        It returns None if no status has come in the last `seconds`.
        Its `inserted_steps` includes every batch that the sampler has returned.
        """
        with self._stream.lock:
            if self._status is None or time.monotonic() - self._status_at > seconds:
                return None
            self._connection.remember(seeds_used=self._status.reserved_seeds)
            return status_to_dict(self._status)

    def _next_batch(self) -> Batch:
        publisher = self._publisher()
        # This thread decodes batches as it waits here. Large ones are better decoded ahead.
        if self._has_claimed and self._was_last_batch_small:
            self._wait_without_asking(lambda: self._granted)
        batch = self._granted_or_taken(publisher)
        newest = publisher.expected_version if publisher else 0
        self.policy_lag = mean_lag(newest, to_numpy(batch.info.version))
        return batch

    def _granted_or_taken(self, publisher: Publisher | None) -> Batch:
        while True:
            with self._stream.lock:
                if self._granted and (batch := self._use_granted()) is not None:
                    return batch
            if publisher is None or publisher.wait_for_answers(seconds=_LOOK_AGAIN_SECONDS):
                return super()._next_batch()

    def _use_granted(self) -> Batch | None:
        if not self._server_takes_claims:
            return super()._use_granted()
        if self._stream.send_at_once(self._report_of_a_use()):
            return self._granted.popleft()
        self._granted.clear()
        return None

    def _report_of_a_use(self) -> pb.SampleRequest:
        report = super()._report_of_a_use()
        if publisher := self._publisher():
            report.used.version = publisher.expected_version
        return report

    def _decode(self, message: pb.SampleResponse, payload: Array) -> Batch | None:
        if message.HasField("batch"):
            self._was_last_batch_small = len(payload) <= PIECE_BYTES
        return super()._decode(message, payload)

    def _on_message(self, message: pb.SampleResponse, batch: Batch) -> None:
        super()._on_message(message, batch)
        if message.HasField("status"):
            self._status = message.status
            self._status_at = time.monotonic()
        # Until a call has had a take, the table does not know how many publishes are to come.
        if message.HasField("taken") and self._server_takes_claims and not self._has_claimed:
            self._has_claimed = True
            self._stream.send(_CLAIM_ALL)

    def _on_connect(self) -> None:
        if self._server_takes_claims:
            self._granted.clear()
        self._has_claimed = False
        self._status = None
        # Over a slow link, a grant comes many updates before its batch is used.
        self._opening.with_status = not self._opening.runs_ahead
        super()._on_connect()

    def _on_opened(self, opened: pb.SampleResponse.Opened) -> None:
        super()._on_opened(opened)
        self._server_takes_claims = opened.takes_claims
