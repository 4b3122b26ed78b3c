"""Answers the calls that read or edit a table, and that need no session."""

import json
import math
from collections.abc import Iterator

from millpond_core.data.arrays import Array
from millpond_core.data.batch import FlatBatch
from millpond_core.data.priorities import refuse_priorities
from millpond_core.errors import MillpondError
from millpond_core.proto import replay_pb2 as pb
from millpond_core.tensors.convert import batch_on_host
from millpond_core.wire import codec, transport
from millpond_replay.flow.broker import Broker
from millpond_replay.flow.conversations import decode_priorities, decode_request
from millpond_replay.flow.draw_feed import DrawFeed
from millpond_replay.flow.feed import Feeds
from millpond_replay.flow.sessions import LONGEST_NAME
from millpond_replay.tables.store import Store

Answer = tuple[pb.SampleResponse, transport.Staged]
"""A message with its payload."""


def describe(feeds: Feeds, request: pb.TableRequest) -> pb.TableDescription:
    """Unlike the others, this may run on any thread."""
    settings, spec, dataset = feeds[request.table].store.describe()
    return pb.TableDescription(
        settings=json.dumps(settings),
        spec=None if spec is None else codec.encode_spec(spec),
        dataset=json.dumps(dataset),
    )


def update_fields(
    feeds: Feeds, head: pb.UpdateFieldsRequest, payload: Array
) -> pb.UpdateFieldsResponse:
    update = codec.decode_update(head.envelope, payload)
    return pb.UpdateFieldsResponse(stale=feeds[head.table].store.update_fields(update))


def draw(broker: Broker, request: pb.DrawRequest) -> list[Answer]:
    """Draws this shard's part of a batch, and says how its table stands afterwards."""
    feed = broker.feeds[request.open.table]
    if not isinstance(feed, DrawFeed):
        refuse_priorities(request.open.table)
    store, batch_request = feed.store, decode_request(request.open)
    feed.check_limits(batch_request)
    store.check_request(batch_request)
    highest = request.highest_elsewhere
    if not (math.isfinite(request.owed_elsewhere + request.waited_seconds) and highest < 2**128):
        raise MillpondError("the numbers of a draw must be finite")
    feed.note_visitor(request.open.sampler_id[:LONGEST_NAME])
    feed.sampler_blocked_seconds += max(request.waited_seconds, 0.0)
    if request.update.keys:
        store.update_priorities(*decode_priorities(request.update))
    store.note_priority_elsewhere(highest)
    part = store.draw_part(batch_request, dict(request.counts), request.owed_elsewhere)
    state = pb.DrawState(**store.draw_state(batch_request), finished=broker.run.info.finished)
    answers: list[Answer] = [(pb.SampleResponse(draw_state=state), b"")]
    if part:
        answers.append(_encoded(part, store, request.open.uncompressed))
    return answers


def episodes(feeds: Feeds, request: pb.ReadEpisodesRequest) -> Iterator[Answer]:
    """Returns the answer's messages. The table may be used between them."""
    store = feeds[request.table].store
    pieces = store.episodes(list(request.fields) or None)
    return (_encoded(p, store, request.uncompressed) for p in pieces if len(p.info["mask",]))


def _encoded(batch: FlatBatch, store: Store, uncompressed: bool) -> Answer:
    compress = None if uncompressed else store.settings.compress
    envelope, payload = codec.encode_batch(batch_on_host(batch, compress))
    return pb.SampleResponse(batch={"envelope": envelope}), payload.copy()
