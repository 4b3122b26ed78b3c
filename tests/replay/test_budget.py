"""The bytes in flight: who gets room, and what becomes of a call that stalls."""

import queue

import grpc
import numpy as np
import pytest
import torch

from flow_rig import Rig
from millpond import MillpondError, WindowTable
from millpond_core.proto import replay_pb2 as pb
from millpond_core.proto.replay_pb2_grpc import ReplayStub
from millpond_replay.flow import draw_feed
from millpond_replay.rpc import calls
from millpond_replay.rpc.budget import Account, Budget
from numbered import Numbered
from support import chunk, eventually, table_status


def test_one_call_gets_a_quarter_and_can_use_up_only_half():
    budget, woken = Budget(1000), []
    stalled, second, third = (Account(budget, lambda n=n: woken.append(n)) for n in range(3))
    stalled.charge(249)
    assert stalled.has_room()
    stalled.charge(5000)
    assert (stalled.has_room(), second.has_room(), budget.held) == (False, True, 5249)
    second.charge(500)
    assert not third.has_room()
    second.refund()
    assert (woken, third.has_room()) == ([0, 2], True)
    stalled.close()
    assert (budget.held, budget.counted) == (0, 0)


def test_a_path_sampler_that_has_stalled_is_sent_nothing_more():
    rig = Rig()
    stalled, healthy, writer = rig.sampler(2), rig.sampler(2), rig.writer()
    writer.write(chunk(2))
    (wire,) = stalled.wires.values()
    wire.has_stalled = True
    assert (stalled.prefetched, healthy.next()) == ([[0, 1]], [0, 1])
    for start in (2, 4, 6):
        writer.write(chunk(2, start=start))
        assert healthy.next() == [start, start + 1]
    assert stalled.said == ["rewind"]


def test_a_chunk_has_its_turn_between_slow_draws():
    rig = Rig(WindowTable("w", 100, device="cpu"))
    writer = rig.writer()
    sampler = rig.sampler(4, prefetch=8)
    sampler.is_prompt = False
    (wire,) = sampler.wires.values()
    send = wire.send_batch

    def send_slowly(*batch):
        rig.now += draw_feed.TURN_SECONDS * 1.1
        send(*batch)

    wire.send_batch = send_slowly
    writer.write(chunk(4))
    writer.write(chunk(4))
    assert (writer.answers, len(wire.down)) == ([1, 2], 2)
    while rig.broker.pump():
        pass
    assert len(wire.down) == 8


@pytest.fixture
def by_hand(monkeypatch):
    """Opens a call that sends these messages, and then neither sends nor reads."""
    monkeypatch.setattr(calls, "STALL_SECONDS", 0.5)
    requests, channels = queue.SimpleQueue(), []

    def open_call(client, method, *messages):
        for message in messages:
            requests.put(message)
        channels.append(
            grpc.insecure_channel(client.server.address, [("grpc.enable_http_proxy", 0)])
        )
        return getattr(ReplayStub(channels[-1]), method)(iter(requests.get, None), timeout=60)

    yield open_call
    requests.put(None)
    for channel in channels:
        channel.close()


HALF = {"payload_size": 2000, "data": bytes(1000)}
HALF_SENT = {
    "Write": [
        pb.WriteRequest(open={"writer_id": "by hand", "tables": ["paths"]}),
        pb.WriteRequest(chunk={"sequence": 1}, piece=HALF),
    ],
    "Publish": [pb.PublishRequest(piece=HALF)],
}


@pytest.mark.parametrize("method", HALF_SENT)
def test_a_call_that_stops_in_the_middle_of_a_payload_is_ended(method, serve, by_hand):
    client = serve()
    call = by_hand(client, method, *HALF_SENT[method])
    with pytest.raises(grpc.RpcError, match="moved no data for 0.5 s"):
        list(call)
    eventually(lambda: client.status()["in_flight_bytes"] == 0)


def test_a_sampler_that_stops_reading_is_ended_and_its_steps_go_back_once_it_says_so(
    serve, by_hand
):
    client, source = serve(compress="none"), Numbered(8, width=4096)
    opening = {"protocol": 2, "table": "paths", "size": 512, "sampler_id": "by hand"}
    call = by_hand(client, "Sample", pb.SampleRequest(open=opening))
    eventually(lambda: table_status(client)["samplers"] == 1)
    with client.writer("paths") as writer:
        writer.write(source.chunk(64))  # These are 33 MB, which is more than gRPC will buffer.
    eventually(lambda: table_status(client)["samplers"] == client.status()["in_flight_bytes"] == 0)
    call.cancel()
    with grpc.insecure_channel(client.server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        back = pb.SampleRequest(open=opening | {"size": None}), pb.SampleRequest(leave={})
        assert [each.WhichOneof("kind") for each in ReplayStub(channel).Sample(iter(back))] == [
            "opened"
        ]
    ids = next(client.sample("paths", 512, fields="id"))["id"]
    assert np.array_equal(np.sort(ids), np.sort(source.ids().ravel()))


def test_messages_that_are_larger_than_the_whole_budget_still_pass(serve):
    client, source = serve(server={"max_in_flight_bytes": 1}), Numbered(4)
    client.publish({"w": torch.zeros(100)})
    with client.writer("paths") as writer, client.sample("paths", 40) as batches:
        for _ in range(20):
            writer.write(source.chunk(10))
        served = torch.cat([next(batches)["id"] for _ in range(20)])
    assert np.array_equal(np.sort(served), np.sort(source.ids().ravel()))


def test_policies_under_ever_new_names_are_bounded(serve):
    client, weights = serve(server={"max_policy_bytes": 20_000}), {"w": torch.zeros(2000)}
    for name in "aab":
        client.publish(weights, name=name)
    with pytest.raises(MillpondError, match="3 policies .* server.max_policy_bytes is 20,000"):
        client.publish(weights, name="c")
    assert client.publish(weights, name="b") == 2
