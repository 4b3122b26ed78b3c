import re

import grpc
import numpy as np
import pytest

from millpond import ChunkError, MillpondError, PathTable
from millpond_core.proto import replay_pb2 as pb
from millpond_core.proto.replay_pb2_grpc import ReplayStub
from support import chunk, lane, table_status


def good(start=0, **fields):
    return chunk(2, start=start, **{"obs": np.zeros((2, 1, 3), np.float32)} | fields)


def without(name):
    return {key: column for key, column in good().items() if key != name}


FAULTS = {
    "dtype": (good(obs=np.zeros((2, 1, 3))), '"obs".*has float64'),
    "shape": (good(obs=np.zeros((2, 1, 4), np.float32)), r'"obs".*has float32\[4\]'),
    "length": (good(obs=np.zeros((3, 1, 3), np.float32)), '"obs".*2 steps of 1 lanes'),
    "flag length": (good(terminated=lane(0, 0, 0)), '"terminated".*2 steps of 1 lanes'),
    "no lane axis": (good(reward=np.ones(2)), '"reward" has shape'),
    "wide reward": (
        good(reward=np.ones((2, 1, 1))),
        r'"reward" .*(not|has) float32\[1\]',
    ),
    "missing": (without("obs"), '"obs".*missing'),
    "missing reward": (without("reward"), '"reward".*missing'),
    "missing flag": (without("truncated"), '"truncated".*missing'),
    "half the values": (without("next_value"), '"next_value" .*is missing'),
    "extra": (good(bonus=lane(1, 2)), '"bonus", which table "paths" lacks'),
    "NaN reward": (good(reward=lane(0, np.nan)), '"reward" at step 1 of lane 0 is nan'),
    "NaN value": (good(value=lane(np.nan, 0)), '"value" at step 0'),
    "infinite next value": (good(next_value=lane(np.inf, 0)), '"next_value" at step 0'),
    "reward beyond float32": (good(reward=lane(1e300, 0)), '"reward" at step 0'),
    "flag of 2": (good(terminated=lane(0, 2)), '"terminated".*not 0 or 1'),
    "no ticks": (good(ticks=lane(1, 0)), '"ticks" at step 1'),
    "half a tick": (good(ticks=lane(1.5, 1)), '"ticks" at step 0'),
    "censored alone": (good(censored=lane(0, 1)), '"censored".*without truncated'),
    "other lanes": (chunk(2, 2, obs=np.zeros((2, 2, 3), np.float32)), "1 lanes.*has 2"),
}
each_fault = pytest.mark.parametrize(("bad", "reason"), FAULTS.values(), ids=FAULTS)


def by_hand(sequence, columns):
    """A chunk encoded from the .proto alone, with none of the client's checks."""
    fields, payload = [], b""
    for name, array in columns.items():
        payload += bytes(-len(payload) % 64)
        fields.append(
            pb.Field(path=[name], dtype=str(array.dtype), shape=array.shape, offset=len(payload))
        )
        payload += array.tobytes()
    return pb.WriteRequest(
        chunk={"sequence": sequence, "envelope": {"fields": fields}},
        piece={"payload_size": len(payload), "data": payload},
    )


def converse(client, *messages, tables=("paths",)):
    with grpc.insecure_channel(client.server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        opening = pb.WriteRequest(open={"writer_id": "by hand", "tables": tables})
        return list(ReplayStub(channel).Write(iter([opening, *messages]), timeout=60))


@each_fault
def test_the_call_that_gets_a_bad_chunk_raises_and_the_writer_goes_on(bad, reason, serve):
    client = serve()
    with client.writer("paths") as writer:
        writer.write(good())
        with pytest.raises(ChunkError, match=reason):
            writer.write(bad)
        writer.write(good(2))
    assert next(client.sample("paths"))["id"].tolist() == [0, 1, 2, 3]


@each_fault
def test_the_server_refuses_it_too_and_goes_on(bad, reason, serve):
    client = serve()
    _, *answers = converse(client, by_hand(1, good()), by_hand(2, bad), by_hand(3, good(2)))
    assert [answer.WhichOneof("kind") for answer in answers] == ["ack", "refusal", "ack"]
    assert re.search(reason, answers[1].refusal.reason)
    assert table_status(client)["refused_chunks"] == 1
    assert next(client.sample("paths"))["id"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (good(name=np.full((2, 1), "x")), '"name" has dtype'),
        (good(ragged=[[1], [1, 2]]), '"ragged" is not an array'),
        (good() | {7: lane(1, 2)}, "not a string"),
        ([1, 2], "mapping"),
    ],
)
def test_what_cannot_travel_is_refused(bad, reason, serve):
    with pytest.raises(ChunkError, match=reason):
        serve().writer("paths").write(bad)


def test_a_refused_first_chunk_does_not_become_the_spec(serve):
    client = serve()
    with client.writer("paths") as writer:
        with pytest.raises(ChunkError, match='"reward" is required'):
            writer.write(without("reward"))
        writer.write(chunk(3, 2))
    assert table_status(client)["inserted_steps"] == 6


def test_a_chunk_that_one_table_refuses_enters_no_table(serve):
    client = serve(PathTable("roomy"), PathTable("tight", capacity=3))
    with client.writer(["roomy", "tight"]) as writer:
        with pytest.raises(ChunkError, match='4 steps, but table "tight" has a capacity of 3'):
            writer.write(chunk(4))
        writer.write(chunk(3))
    assert [table_status(client, name)["inserted_steps"] for name in ("roomy", "tight")] == [3, 3]


def test_a_chunk_sent_again_after_a_reconnect_is_stored_once(serve):
    client = serve()
    converse(client, by_hand(1, good(0)), by_hand(2, good(2)))
    opened, *answers = converse(client, by_hand(2, good(2)), by_hand(3, good(4)))
    assert (opened.opened.last_sequence, answers[-1].ack.sequence) == (2, 3)
    assert next(client.sample("paths"))["id"].tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("refused", [[], [by_hand(2, without("obs"))]], ids=["left out", "refused"])
def test_paths_are_not_joined_across_a_missing_chunk(refused, serve):
    client = serve(whole_episodes=True, gamma=1, lam=1)
    converse(client, by_hand(1, good()), *refused, by_hand(3, good(terminated=lane(0, 1))))
    assert next(client.sample("paths")).info.returns.tolist() == [2, 1, 2, 1]


def test_a_stream_that_breaks_the_protocol_ends_alone(serve):
    client = serve()
    with pytest.raises(grpc.RpcError, match='after \\\\?"open'):
        converse(client, pb.WriteRequest())
    assert converse(client, by_hand(1, good()))[1].ack.sequence == 1


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda client: client.writer("path"), 'no table "path"; did you mean "paths"'),
        (lambda client: client.sample("pahts", 1), 'did you mean "paths"'),
        (lambda client: client.sample("paths", 11), "whose capacity is 10"),
        (lambda client: client.sample("paths", 1, prefetch=65), "prefetch is at most 64"),
        (lambda client: client.sample("paths", 0), "size must be"),
        (lambda client: client.sample("paths", 10, length=3), "whole number of sequences"),
        (lambda client: client.writer("paths").write(chunk(1), version=-1), "version must be"),
        (lambda client: client.writer("paths").write(chunk(1), state=np.zeros(2)), '"state"'),
        (lambda client: client.publish({"w": 1}), '"w" is a int'),
    ],
)
def test_bad_arguments_are_refused(call, reason, serve):
    with pytest.raises(MillpondError, match=reason):
        call(serve(capacity=10))


def test_a_bundle_is_its_messages_in_order_and_an_ack_covers_those_before_it(serve):
    client = serve()
    chunks = [good(0), good(2), without("obs"), good(4), good(6)]
    bundle = pb.WriteRequest(bundle=[by_hand(n, each) for n, each in enumerate(chunks, 1)])
    _, *answers = converse(client, bundle)
    assert [(each.ack.sequence, each.refusal.sequence) for each in answers] == [
        (2, 0),
        (0, 3),
        (5, 0),
    ]
    assert next(client.sample("paths"))["id"].tolist() == list(range(8))
    with pytest.raises(grpc.RpcError, match="a bundle has up to 64"):
        converse(client, pb.WriteRequest(bundle=[by_hand(6, good())] * 65))
