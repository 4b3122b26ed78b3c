"""Answers the calls that read or edit a table, and that need no session."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import NoReturn

from millpond_core.data.arrays import Array
from millpond_core.data.batch import FlatBatch
from millpond_core.data.priorities import refuse_priorities
from millpond_core.errors import ConfigError
from millpond_core.proto import replay_pb2 as pb
from millpond_core.tensors.convert import batch_on_host
from millpond_core.wire import codec, transport
from millpond_replay.flow.feeds import Feeds
from millpond_replay.tables.requests import Request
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
    store = feeds.draw_store(head.table, _refuse_edits)
    return pb.UpdateFieldsResponse(stale=store.update_fields(update))


def top_priorities(feeds: Feeds, asked: pb.TopPrioritiesRequest) -> Answer:
    store = feeds.draw_store(asked.table, refuse_priorities)
    request = Request(asked.count, fields=list(asked.fields) or None)
    # A caller may ask for more windows than there are, to get them all.
    feeds[asked.table].check_limits(replace(request, size=min(asked.count, store.held or 1)))
    return _encoded(store.top_priorities(request), store, asked.uncompressed)


def episodes(feeds: Feeds, request: pb.ReadEpisodesRequest) -> Iterator[Answer]:
    """Returns the answer's messages. The table may be used between them."""
    store = feeds.draw_store(request.table, _refuse_episodes)
    pieces = store.episodes(list(request.fields) or None)
    return (_encoded(p, store, request.uncompressed) for p in pieces if len(p.info["mask",]))


def _refuse_edits(table: str) -> NoReturn:
    raise ConfigError(f'table "{table}" serves each step once, so none can be changed')


def _refuse_episodes(table: str) -> NoReturn:
    raise ConfigError(
        f'table "{table}" serves each step once, and keeps no episodes: sample it, or '
        "write to a window table too"
    )


def _encoded(batch: FlatBatch, store: Store, uncompressed: bool) -> Answer:
    compress = None if uncompressed else store.settings.compress
    envelope, payload = codec.encode_batch(batch_on_host(batch, compress))
    return pb.SampleResponse(batch={"envelope": envelope}), payload.copy()
