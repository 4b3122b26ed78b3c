"""The calls that read or edit a table outside any stream of batches.

Each is tried once, and raises gRPC's own errors, for its caller to try again or go elsewhere.
"""

import json
import math
import time
from collections.abc import Iterable, Iterator
from functools import partial

import grpc
import numpy as np

from millpond_core.client.connection import Connection
from millpond_core.client.stream import GRACE_SECONDS
from millpond_core.data.batch import FlatBatch
from millpond_core.data.description import Description
from millpond_core.data.field_update import FieldUpdate
from millpond_core.data.tree import map_tree
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.limits import check_size
from millpond_core.wire import codec, fast_protobuf, transport


def describe(connection: Connection, table: str) -> Description:
    request = pb.TableRequest(table=table)
    return decode_description(connection.stub.DescribeTable(request, metadata=connection.metadata))


def decode_description(answer: pb.TableDescription) -> Description:
    spec = codec.decode_spec(answer.spec) if answer.HasField("spec") else None
    return Description(json.loads(answer.settings), spec, json.loads(answer.dataset))


def clear(connection: Connection, table: str) -> None:
    request = pb.TableRequest(table=table)
    connection.stub.ClearTable(request, metadata=connection.metadata)


def take_snapshot(connection: Connection) -> str:
    request = pb.TakeSnapshotRequest()
    return str(connection.stub.TakeSnapshot(request, metadata=connection.metadata).path)


def top_priorities(connection: Connection, request: pb.TopPrioritiesRequest) -> FlatBatch:
    (batch,) = _batches(connection.stub.TopPriorities(request, metadata=connection.metadata))
    return batch


def highest_of(parts: list[FlatBatch], count: int) -> FlatBatch:
    """Returns the best of what `top_priorities` gave for each server."""
    if len(parts) == 1:
        return parts[0]
    batch = FlatBatch.joined([part for part in parts if part.columns] or parts)
    rows = np.argsort(-batch.info["priority",], kind="stable")[:count]
    return batch.converted(partial(map_tree, lambda each: each[rows]))


def update_fields(connection: Connection, table: str, update: FieldUpdate, deadline: float) -> int:
    """Returns how many of the windows had gone. Making an update twice does no harm.

    Raises:
        TimeoutError: It has had no answer by the `deadline`, and a moment more.
    """
    left = deadline + GRACE_SECONDS - time.monotonic()
    envelope, payload = codec.encode_update(update)
    check_size(payload.size)
    head = pb.UpdateFieldsRequest(table=table, envelope=envelope)
    serialized = map(fast_protobuf.serialize, transport.frame(head, payload))
    messages = map(pb.UpdateFieldsRequest.FromString, serialized)
    timeout = max(left, 0) if left < math.inf else None
    try:
        return int(connection.stub.UpdateFields(messages, timeout, connection.metadata).stale)
    except grpc.RpcError as error:
        if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
            raise
        raise TimeoutError(
            f"the fields may not be updated: {connection.no_answer_reason}"
        ) from None


def read_episodes(connection: Connection, request: pb.ReadEpisodesRequest) -> Iterator[FlatBatch]:
    """Yields a table's steps in pieces. It raises our errors, since steps must not repeat."""
    call = connection.stub.ReadEpisodes(request, metadata=connection.metadata)
    try:
        yield from _batches(call)
    except grpc.RpcError as error:
        raise connection.translate(error) from None
    finally:
        call.cancel()


def _batches(messages: Iterable[pb.SampleResponse]) -> Iterator[FlatBatch]:
    for head, payload in filter(None, map(transport.Assembler().feed, messages)):
        yield codec.decode_batch(head.batch.envelope, payload)
