"""Connections that are cut, or that go silent, to a server in a process of its own."""

import random
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, Popen

import numpy as np
import pytest
import torch

from millpond import Client, MillpondError, ServerUnavailableError
from millpond_core.errors import PolicyTakenError
from millpond_core.wire.shared_memory import Link, LinkClosedError
from numbered import Numbered, every_id, stored_windows, whole_lengths
from proxy import Proxy
from support import WEIGHTS, eventually, table_status


@pytest.fixture
def cut_links(monkeypatch):
    """Does to this process's links what `Proxy` does to connections. Gives a list of the cuts."""

    def start(budget):
        bytes_left, cuts = defaultdict(budget), []
        try_send, receive = Link.try_send, Link.receive

        def spend(link, direction, size):
            bytes_left[link, direction] -= size
            if bytes_left[link, direction] < 0:
                cuts.append(link)
                link.cut()
                raise LinkClosedError

        def send_or_cut(link, message):
            spend(link, "out", sum(map(len, message)))
            return try_send(link, message)

        def receive_or_cut(link):
            message = receive(link)
            spend(link, "in", len(message or b""))
            return message

        monkeypatch.setattr(Link, "try_send", send_or_cut)
        monkeypatch.setattr(Link, "receive", receive_or_cut)
        return cuts

    return start


def test_100_000_steps_are_stored_and_served_once_each_through_random_cuts(
    server, shares_memory, cut_links
):
    sources, chance = [Numbered(10, 10 * each) for each in range(2)], random.Random(1)
    # Budgets in bytes make cuts land inside chunks, batches, acks and handshakes alike.
    budget = lambda: chance.choice([chance.randrange(1, 3000), chance.randrange(3000, 400_000)])  # noqa: E731

    cuts = cut_links(budget)
    with Proxy(server.address, budget) as proxy, ThreadPoolExecutor() as pool:

        def write(source):
            with Client(proxy.address) as client, client.writer(["paths", "windows"]) as writer:
                for _ in range(200):
                    writer.write(source.chunk(25))

        writing = [pool.submit(write, source) for source in sources]
        with Client(proxy.address) as client, client.sample("paths", 500, timeout=60) as batches:
            served = [next(batches)["id"] for _ in range(200)]
        for each in writing:
            each.result()
    assert (len(set(cuts)) if shares_memory else proxy.connections) > 100
    assert np.array_equal(np.sort(torch.cat(served)), every_id(*sources))
    with Client(server.address) as client:
        paths = table_status(client)
        assert (paths["inserted_steps"], paths["sampled_steps"]) == (100_000, 100_000)
        eventually(lambda: table_status(client, "windows")["open_steps"] == 0)
        starts, lengths, _ = stored_windows(client)
    assert np.array_equal(starts, every_id(*sources))
    assert np.array_equal(lengths, whole_lengths(starts, 4, last=4999))  # no cut broke a lane


def test_a_backlog_gets_through_connections_that_each_carry_only_a_few_chunks(server, cut_links):
    cut_links(lambda: 60_000)
    source = Numbered(10)
    with (
        Proxy(server.address, lambda: 60_000) as proxy,
        Client(proxy.address) as client,
        client.writer("windows", timeout=30) as writer,
    ):
        for _ in range(60):
            writer.write(source.chunk(25))  # 10 KB
    with Client(server.address) as client:
        assert table_status(client, "windows")["inserted_steps"] == 15_000


def test_both_sides_notice_silence_within_15_seconds(server):
    with (
        Proxy(server.address) as proxy,
        Client(server.address) as direct,
        Client(proxy.address, reconnect_timeout=0) as client,
    ):
        client.publish(WEIGHTS)
        writer, batches = client.writer("paths"), client.sample("paths", 8)
        with pytest.raises(MillpondError, match="another publisher, which is still live"):
            direct.publish(WEIGHTS)
        proxy.silent, since = True, time.monotonic()
        with pytest.raises(ServerUnavailableError):
            next(batches)
        eventually(lambda: direct.status()["actors"] == table_status(direct)["samplers"] == 0)
        # A client that cuts its links ends those two calls before the server notices the silence.
        version = None
        while version is None and time.monotonic() - since < 15:
            with suppress(PolicyTakenError):
                version = direct.publish(WEIGHTS)
        assert time.monotonic() - since < 15
        assert version == 2
        with pytest.raises(ServerUnavailableError):
            writer.flush()


def test_a_killed_actor_leaves_no_memory_behind(server, shares_memory):
    program = (
        f"import millpond; w = millpond.Client({server.address!r}).writer('paths'); input('!')"
    )
    maps = Path(f"/proc/{server.process.pid}/maps")
    with Popen([sys.executable, "-c", program], stdin=PIPE, stdout=PIPE) as actor:
        assert actor.stdout.read(1) == b"!"
        assert ("memfd:millpond" in maps.read_text()) == shares_memory
        actor.kill()
    eventually(lambda: "memfd:millpond" not in maps.read_text(), 15)


def test_a_client_gives_up_at_its_deadline_and_says_so(server):
    with Client(server.address, reconnect_timeout=1) as client:
        batches = client.sample("paths", 8)
        server.kill()
        with pytest.raises(ServerUnavailableError, match=r"gave up after 1 s \(--reconnect"):
            next(batches)


def test_a_policy_and_a_batch_of_128_mb_arrive(server):
    weights = {"w": torch.arange(2**25, dtype=torch.int32)}
    source = Numbered(8, width=2**13)
    with Client(server.address) as client:
        client.publish(weights)
        with client.writer("paths") as writer:
            assert writer.next_policy().weights["w"].equal(weights["w"])
            writer.write(source.chunk(256))
        with client.sample("paths", 2048, fields=["id", "obs"]) as batches:
            batch = next(batches)
    assert batch["obs"].nbytes == weights["w"].nbytes == 128 << 20
    assert (batch["obs"] == batch["id"][:, None]).all()
    assert np.array_equal(np.sort(batch["id"]), every_id(source))
