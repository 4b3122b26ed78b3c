"""Answers the calls that read or edit a table, and that need no session."""

import json
from collections.abc import Iterator
from dataclasses import replace

from millpond_core.data.arrays import Array
from millpond_core.data.batch import FlatBatch
from millpond_core.proto import replay_pb2 as pb
from millpond_core.tensors.convert import batch_on_host
from millpond_core.wire import codec, transport
from millpond_replay.flow.feed import Feeds
from millpond_replay.tables.store import Request, Store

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


def top_priorities(feeds: Feeds, asked: pb.TopPrioritiesRequest) -> Answer:
    feed = feeds[asked.table]
    request = Request(asked.count, fields=list(asked.fields) or None)
    # A caller may ask for more windows than there are, to get them all.
    feed.check_limits(replace(request, size=min(asked.count, feed.store.held or 1)))
    return _encoded(feed.store.top_priorities(request), feed.store, asked.uncompressed)


def episodes(feeds: Feeds, request: pb.ReadEpisodesRequest) -> Iterator[Answer]:
    """Returns the answer's messages. The table may be used between them."""
    store = feeds[request.table].store
    pieces = store.episodes(list(request.fields) or None)
    return (_encoded(p, store, request.uncompressed) for p in pieces if len(p.info["mask",]))


def _encoded(batch: FlatBatch, store: Store, uncompressed: bool) -> Answer:
    compress = None if uncompressed else store.settings.compress
    envelope, payload = codec.encode_batch(batch_on_host(batch, compress))
    return pb.SampleResponse(batch={"envelope": envelope}), payload.copy()
