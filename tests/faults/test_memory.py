"""Clients that ask for too much, or that stop reading, beside a server's real memory."""

import queue
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest

from millpond import Client, ConfigError
from millpond_core.proto import replay_pb2 as pb
from millpond_core.proto.replay_pb2_grpc import ReplayStub
from millpond_core.system import made_token
from millpond_core.system.address import Address
from numbered import Numbered
from processes import peak_megabytes
from support import chunk, logged, table_status

TABLES = """
[server]
max_in_flight_bytes = 32_000_000

[tables.paths]
capacity = 10_000
device = "cpu"
compress = "none"

[tables.windows]
kind = "window"
capacity = 20_000
window = 1024
device = "cpu"
"""


@pytest.fixture
def client(launch, tmp_path, shares_memory):
    """A client with `growth()`, the megabytes that its server's peak has grown by."""
    (tmp_path / "tables.toml").write_text(TABLES)
    server = launch("replay-server", tmp_path / "tables.toml", "--listen=127.0.0.1:0")
    address = logged(server, r"listening on (\S+)")
    at_first = peak_megabytes(server.pid)
    with Client(address) as client:
        client.server_address = address
        client.growth = lambda: peak_megabytes(server.pid) - at_first
        yield client


@contextmanager
def never_reading(address, **opening):
    """A sampler that opens its call, and then reads nothing."""
    token = f"Bearer {made_token.read(Address.parse(address))}"
    requests = queue.SimpleQueue()
    requests.put(pb.SampleRequest(open={"protocol": 2, **opening}))
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = ReplayStub(channel).Sample(
            iter(requests.get, None), metadata=[("authorization", token)]
        )
        try:
            yield
        finally:
            call.cancel()
            requests.put(None)


def long_episodes(start=0):
    """2,048 steps of 100 bytes, of one lane, with no end."""
    return chunk(2048, start=start, values=False, obs=np.ones((2048, 1, 21), np.float32))


def test_a_path_sampler_that_reads_nothing_costs_only_its_share(client):
    source, served = Numbered(8, width=256), []
    with (
        never_reading(client.server_address, table="paths", size=1024, prefetch=4),
        client.writer("paths", timeout=60) as writer,
        client.sample("paths", 1024, fields="id", timeout=60) as batches,
    ):
        for _ in range(4):  # These are 4 MB each. The other sampler may keep its prefetch.
            writer.write(source.chunk(128))
        for _ in range(200):
            writer.write(source.chunk(128))
            served.append(next(batches)["id"].numpy())
        assert client.status()["in_flight_bytes"] < 32_000_000
    assert len(np.intersect1d(np.concatenate(served), source.ids())) == 200 * 1024
    assert client.growth() < 200


def test_large_windows_with_a_long_prefetch_take_turns_with_a_writer(client):
    with client.writer("windows", timeout=8) as writer:
        writer.write(long_episodes())
        writer.flush()
        # Each batch is 100 MB, so all 64 would be 6 GB.
        with never_reading(client.server_address, table="windows", size=1024, prefetch=64):
            for _ in range(30):
                writer.write(long_episodes())
                writer.flush()
                time.sleep(0.05)
            assert table_status(client, "windows")["samplers"] == 1
    assert client.growth() < 500


@pytest.mark.parametrize("table_is_empty", [False, True], ids=["after a chunk", "before any"])
@pytest.mark.parametrize(
    ("size", "fields", "setting"),
    [
        (500_000, "terminated", "max_in_flight_bytes"),
        (100_000, None, "max_(message|in_flight)_bytes"),
    ],
)
def test_an_oversize_batch_is_refused_before_it_is_drawn(
    size, fields, setting, table_is_empty, client
):
    def draw():
        with client.sample("windows", size, fields=fields, timeout=30) as batches:
            return next(batches)

    with client.writer("windows") as writer, ThreadPoolExecutor() as pool:
        if table_is_empty:
            drawing = pool.submit(draw)
            time.sleep(0.3)
        writer.write(long_episodes())
        writer.flush()
        with pytest.raises(ConfigError, match=f"server.{setting}"):
            drawing.result() if table_is_empty else draw()
    assert client.growth() < 100


def test_priority_updates_are_sent_no_faster_than_the_table_takes_them(client):
    with client.writer("windows") as writer:
        writer.write(long_episodes())
    with client.sample("windows", 1) as batches:
        keys = np.full(1 << 20, int(next(batches).info.key[0]))
        for _ in range(40):  # These are 16 MB each.
            batches.update_priorities(keys, np.ones(len(keys)))
    assert client.growth() < 150
