"""Draws from a window table on several shards as if it were one table.

Each shard gets a share of a batch in proportion to its priority mass. So this sampler, and not the
shards, decides when a batch may be drawn, from the sum of their limiters.
"""

import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import grpc
import numpy as np

from millpond_core.client import held_steps, table_calls
from millpond_core.client.frameworks import Delivery
from millpond_core.client.sampler import Sampler
from millpond_core.client.shards.shard_set import ShardSet
from millpond_core.data.arrays import Array
from millpond_core.data.batch import Batch, FlatBatch
from millpond_core.data.field_update import FieldUpdate
from millpond_core.data.priorities import checked_update
from millpond_core.data.tree import Tree, nest
from millpond_core.errors import MillpondError
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.interrupts import InterruptibleCondition, uninterrupted
from millpond_core.system.settings import DEFAULT_PREFETCH
from millpond_core.system.shard import SHARD_BIT
from millpond_core.wire import codec
from millpond_core.wire.transport import Assembler

_RING = 0  # It is the first of a table's sources.
_KEYS_PER_CALL = 1 << 16
_MOST_UNSENT_UPDATES = 64
_IDLE_SECONDS = 0.01  # Shards are asked this often while a batch is wanted and cannot be drawn.
_CLOSE_SECONDS = 5.0


class ShardedWindowSampler(Sampler):
    """A thread draws batches ahead, with one Draw call to each shard for each batch.

    Args:
        read_settings: Returns those of the table, after checking that every shard has the same.
    """

    def __init__(
        self,
        shards: ShardSet,
        opening: pb.SampleRequest.Open,
        read_settings: Callable[[], Mapping[str, Any]],
        delivery: Delivery,
        timeout: float | None,
    ) -> None:
        opening.sampler_id = str(uuid.uuid4())
        self._shards = shards
        self._opening = opening
        self._read_settings = read_settings
        self._up = shards.up()
        self._settings = read_settings()
        self._delivery = delivery
        self._timeout = timeout
        self._generator = np.random.default_rng(self._settings["seed"])
        self._states: dict[int, pb.DrawState] = {}  # A shard that is down keeps its last.

        # The condition guards what follows.
        self._changed = InterruptibleCondition()
        self._batches: deque[Batch] = deque()
        self._updates: deque[tuple[Array, Array]] = deque()
        self._waited = 0.0
        self._closed = False
        self._has_ended = False
        self._error: Exception | None = None

        self._call_shards({})  # This refuses a request that no batch could meet.
        self._thread = threading.Thread(target=self._run, name="millpond-draws", daemon=True)
        self._thread.start()

    @property
    def closed(self) -> bool:
        return self._closed

    @uninterrupted
    def __next__(self) -> Batch:
        self._check_open()
        if not self._batches:
            held_steps.send(self._opening.table)
        asked = time.monotonic()
        with self._changed:
            in_time = self._changed.wait_for(
                lambda: self._batches or self._has_ended, self._timeout
            )
            self._waited += time.monotonic() - asked
            if not in_time:
                reason = self._shortage() or "the shards to answer"
                if down := len(self._shards.connections) - len(self._up):
                    reason += f", and {down} of its shards cannot be reached"
                raise TimeoutError(
                    f'no batch within {self._timeout:g} s: table "{self._opening.table}" is '
                    f"waiting for {reason}"
                )
            if not self._batches:
                raise self._error or StopIteration
            batch = self._batches.popleft()
            self._changed.notify_all()
        self._delivery.hand_over(batch)
        return batch

    @uninterrupted
    def update_priorities(self, keys: Any, priorities: Any) -> None:
        self._check_open()
        keys, priorities = checked_update(keys, priorities)
        with self._changed:
            if not self._changed.wait_for(
                lambda: len(self._updates) < _MOST_UNSENT_UPDATES or self._has_ended, self._timeout
            ):
                raise TimeoutError(f"could not send priorities within {self._timeout:g} s")
            if self._error:
                raise self._error
            for start in range(0, len(keys), _KEYS_PER_CALL):
                part = slice(start, start + _KEYS_PER_CALL)
                self._updates.append((keys[part], priorities[part]))
            self._changed.notify_all()

    def update_fields(self, keys: Any, columns: Tree) -> int:
        """Counts the windows of a shard that is down as gone."""
        self._check_open()
        update = FieldUpdate.of(keys, columns)
        applied = 0
        for number in self._shards.up():
            if (rows := update.keys >> SHARD_BIT == number).any():
                values = nest({path: each[rows] for path, each in update.columns.items()})
                part = FieldUpdate.of(update.keys[rows], values)
                connection = self._shards.connections[number]
                try:
                    stale = table_calls.update_fields(connection, self._opening.table, part)
                    applied += len(part.keys) - stale
                except grpc.RpcError as error:
                    self._shards.note_failure(number, error)
        return len(update.keys) - applied

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join(_CLOSE_SECONDS)
        self._batches.clear()

    def _check_open(self) -> None:
        if self._closed:
            raise MillpondError("this sampler is closed")

    # What follows runs on the thread.

    def _run(self) -> None:
        try:
            while self._take_a_turn():
                pass
        except Exception as error:
            self._error = error
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def _take_a_turn(self) -> bool:
        """Draws a batch if one is wanted, and sends priorities. Says whether to go on."""
        prefetch = self._opening.prefetch or DEFAULT_PREFETCH
        with self._changed:
            self._changed.wait_for(
                lambda: self._closed or self._updates or len(self._batches) < prefetch
            )
            is_over = self._closed or any(each.finished for each in self._states.values())
            if is_over and not self._updates:
                return False
            is_wanted = not is_over and len(self._batches) < prefetch
        if not is_wanted or self._shortage():
            if not self._updates:
                time.sleep(_IDLE_SECONDS)
            self._call_shards({})
            return True
        masses = self._masses()
        counts = self._choose_counts(masses)
        parts = self._call_shards(counts)
        if parts.keys() == counts.keys():  # Otherwise a shard has just gone, or has been cleared.
            batch = self._delivery.make_batch(self._joined(parts, masses))
            with self._changed:
                self._batches.append(batch)
                self._changed.notify_all()
        return True

    def _masses(self) -> Array:
        """Returns each shard's mass of each source, as [shards, sources]."""
        states = {n: self._states[n] for n in self._shards.up() if n in self._states}
        sources = max((len(each.masses) for each in states.values()), default=1)
        masses = np.zeros((len(self._shards.connections), sources))
        for number, state in states.items():
            masses[number] = state.masses
        return masses

    def _shortage(self) -> str | None:
        """Says what a batch has to wait for, as one table's limiter would."""
        settings, size = self._settings, self._opening.size
        states = list(self._states.values())
        if (added := sum(each.added for each in states)) < settings["min_size"]:
            return f"min_size = {settings['min_size']} windows, and has had {added}"
        owed = sum(each.owed for each in states)
        if settings["samples_per_insert"] and size - owed > (settings["tolerance"] or size):
            return f"more steps, at samples_per_insert = {settings['samples_per_insert']:g}"
        return None if self._masses()[:, _RING].any() else "a window with a priority above zero"

    def _choose_counts(self, masses: Array) -> dict[int, Array]:
        """Returns the windows of each source to draw from each shard that has any to give."""
        totals = masses.sum(axis=0)
        wanted = np.array(next(iter(self._states.values())).wanted, np.int64) * (totals > 0)
        wanted[_RING] = self._opening.size - wanted.sum()
        counts = np.zeros(masses.shape, np.int64)
        for source in np.flatnonzero(wanted):
            shares = masses[:, source] / totals[source]
            counts[:, source] = self._generator.multinomial(wanted[source], shares)
        return {number: each for number, each in enumerate(counts) if each.any()}

    def _call_shards(self, counts: Mapping[int, Array]) -> dict[int, FlatBatch]:
        """Calls all the shards at once, notes how they stand, and returns what they have drawn."""
        keys, priorities, waited = self._take_news()
        owed = sum(each.owed for each in self._states.values())
        highest = max((each.highest for each in self._states.values()), default=0.0)
        were_up, self._up = self._up, self._shards.up()
        if not set(self._up) <= set(were_up):
            self._read_settings()  # A shard may have come back with another config.
        calls = {}
        for number in self._up:
            state = self._states.get(number, pb.DrawState())
            own = keys >> SHARD_BIT == number
            request = pb.DrawRequest(
                open=self._opening,
                counts=dict(zip(state.sources, map(int, counts.get(number, ())), strict=False)),
                owed_elsewhere=owed - state.owed,
                update={"keys": keys[own].tobytes(), "priorities": priorities[own].tobytes()},
                waited_seconds=waited,
                highest_elsewhere=highest,
            )
            connection = self._shards.connections[number]
            calls[number] = connection.stub.Draw(request, metadata=connection.metadata)
        parts = {}
        for number, call in calls.items():
            try:
                for message, payload in filter(None, map(Assembler().feed, call)):
                    if message.HasField("draw_state"):
                        self._states[number] = message.draw_state
                    else:
                        parts[number] = codec.decode_batch(message.batch.envelope, payload)
            except grpc.RpcError as error:
                self._shards.note_failure(number, error)
        return parts

    def _take_news(self) -> tuple[Array, Array, float]:
        """Returns the keys and priorities to send next, and how long the user has waited."""
        taken = [(np.empty(0, np.int64), np.empty(0, np.float32))]
        with self._changed:
            while self._updates and sum(len(keys) for keys, _ in taken) < _KEYS_PER_CALL:
                taken.append(self._updates.popleft())
            waited, self._waited = self._waited, 0.0
            self._changed.notify_all()
        keys, priorities = map(np.concatenate, zip(*taken, strict=True))
        return keys, priorities, waited

    def _joined(self, parts: Mapping[int, FlatBatch], masses: Array) -> FlatBatch:
        """Joins the shards' parts, with the probabilities and the weights of one table."""
        batch = FlatBatch.joined(list(parts.values()))
        source, key = batch.info["source",], batch.info["key",]
        share_of_shard = masses[key >> SHARD_BIT, source] / masses.sum(axis=0)[source]
        probability = np.maximum(batch.info["probability",] * share_of_shard, np.finfo(float).tiny)
        beta = self._opening.beta if self._opening.HasField("beta") else self._settings["beta"]
        weight = np.ones(len(key))
        if (of_the_ring := source == _RING).any():
            weight[of_the_ring] = (
                probability[of_the_ring] / probability[of_the_ring].min()
            ) ** -beta
        info = dict(batch.info)
        info["probability",] = probability.astype(np.float32)
        info["weight",] = weight.astype(np.float32)
        return replace(batch, info=info)
