import threading

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from millpond import Client, ConfigError, MillpondError, PathTable, Server
from support import WEIGHTS, chunk, lane, scrape, store_of


def channel_to(server):
    return grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)])


def is_serving(channel, service=""):
    request = health_pb2.HealthCheckRequest(service=service)
    answer = health_pb2_grpc.HealthStub(channel).Check(request, timeout=30)
    return answer.status == health_pb2.HealthCheckResponse.SERVING


def test_health_and_reflection_answer(serve):
    with channel_to(serve().server) as channel:
        assert is_serving(channel)
        assert is_serving(channel, "millpond.v1.Replay")
        found = ProtoReflectionDescriptorDatabase(channel)
        assert "millpond.v1.Replay" in found.get_services()
        assert found.FindFileContainingSymbol("millpond.v1.Replay").package == "millpond.v1"


def test_metrics_account_for_every_step(serve):
    client = serve(capacity=100, max_lag=1)
    for _ in range(3):
        client.publish(WEIGHTS)
    writer = client.writer("paths")
    writer.write(chunk(4, terminated=lane(0, 0, 0, 1)), version=1)
    writer.write(chunk(10, truncated=lane(*[0] * 7, 1, 0, 0)), version=2)
    with client.sample("paths", 3) as batches:
        next(batches)
    metrics = scrape(client.server.metrics_address)
    expected = {
        ("millpond_table_fill_ratio", "paths"): 0.07,
        ("millpond_table_inserted_steps_total", "paths"): 14,
        ("millpond_table_sampled_steps_total", "paths"): 3,
        ("millpond_table_dropped_steps_total", "stale", "paths"): 4,
        ("millpond_table_policy_lag", "paths"): 1,
        ("millpond_policy_version", "main"): 3,
        ("millpond_connected_actors",): 1,
        ("millpond_episodes_total",): 2,
        ("millpond_episode_return",): 6,
    }
    assert {key: metrics[key] for key in expected} == expected
    assert all(key[0].startswith("millpond_") for key in metrics)


def test_the_mean_return_is_of_the_last_100_episodes_and_of_raw_rewards(serve):
    client = serve()
    with client.writer("paths") as writer:
        raw = np.arange(150.0)[:, None]
        writer.write(chunk(150, terminated=np.ones((150, 1)), raw_reward=raw))
    assert (client.status()["episodes"], client.status()["mean_return"]) == (150, 99.5)


def test_status_health_and_metrics_answer_while_table_work_is_stuck(serve, monkeypatch):
    table, entered, release = PathTable("paths"), threading.Event(), threading.Event()
    store = store_of(table)
    client, insert = serve(table), store.insert
    writer = client.writer("paths")
    writer.write(chunk(1))

    def stuck(*arguments):
        entered.set()
        release.wait(120)
        insert(*arguments)

    monkeypatch.setattr(store, "insert", stuck)
    writer.write(chunk(1))
    try:
        assert entered.wait(30)
        assert client.status()["tables"]["paths"]["inserted_steps"] == 1
        assert scrape(client.server.metrics_address)["millpond_connected_actors",] == 1
        with channel_to(client.server) as channel:
            assert is_serving(channel)
    finally:
        release.set()


def test_a_fault_in_table_work_ends_only_the_stream_that_met_it(serve, monkeypatch):
    table = PathTable("paths")
    store = store_of(table)
    client = serve(table)
    with client.writer("paths") as writer:
        writer.write(chunk(2))
    with monkeypatch.context() as patch:
        patch.setattr(store, "gather", lambda *_: 1 / 0)
        with pytest.raises(MillpondError, match="ZeroDivisionError"):
            next(client.sample("paths", 2))
    assert next(client.sample("paths", 2))["id"].tolist() == [0, 1]


def test_a_table_is_the_servers_until_it_closes_and_keeps_its_steps():
    table = PathTable("paths")
    table.write(chunk(4))
    with Server([table], "127.0.0.1:0") as server, Client(server.address) as client:
        batches = client.sample("paths", 1)
        assert next(batches)["id"].tolist() == [0]
        with pytest.raises(MillpondError, match="running server"):
            table.sample()
        server.close()
    assert table.sample()["id"].tolist() == [1, 2, 3]


def test_two_servers_cannot_share_a_port(serve):
    with pytest.raises(ConfigError, match="Address already in use"):
        Server([PathTable("paths")], serve().server.address)


def test_listening_beyond_loopback_needs_a_token():
    with pytest.raises(ConfigError, match="--insecure"):
        Server([PathTable("paths")], "0.0.0.0:0")


def test_the_run_keeps_its_first_spaces_and_seeds_are_never_shared(serve):
    client = serve()
    assert [client.reserve_seeds(count) for count in (64, 3, 1)] == [0, 64, 67]
    for _ in range(2):
        client.report_environment(b"a")
    with pytest.raises(MillpondError, match="not that of the run"):
        client.report_environment(b"b")
    assert client.wait_for_environment().spaces == b"a"
