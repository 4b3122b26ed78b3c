"""Calls that go through shared memory. `make test-faults` runs the other calls without it."""

import fcntl
import gc
import mmap
import os
import pickle
import socket
import struct
import time
from collections import deque
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from millpond import Client, ConfigError, WindowTable
from millpond_core.system import memory_file
from millpond_core.wire import invitation
from millpond_core.wire.shared_memory import SEGMENT_BYTES, Link, LinkClosedError
from millpond_replay.rpc import links
from support import chunk, eventually, table_status


@pytest.fixture(autouse=True)
def _allowed(monkeypatch):
    monkeypatch.delenv("MILLPOND_SHARED_MEMORY", raising=False)


@pytest.fixture
def ends():
    """A client's end of a link, and its server's."""
    with invitation.Invitation(True) as invited:
        server = invitation.accept(invited.metadata[0][1])
        with closing(server), closing(invited.take_link()) as client:
            yield client, server


def transports(client):
    """Passes steps through the server. Says whether the writer and the sampler shared memory."""
    with client.writer("paths", name="w") as writer, client.sample("paths", 8) as batches:
        writer.write(chunk(4, 2))
        assert sorted(next(batches)["id"].tolist()) == list(range(8))
        status = client.status()
    return status["fleet"]["w"]["shared_memory"], status["tables"]["paths"][
        "shared_memory_samplers"
    ]


def segments():
    """The inode of each segment that this process has mapped."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:millpond" in line}


@pytest.mark.parametrize("seed", range(3))
def test_messages_of_any_size_arrive_whole_and_in_order_however_late_they_are_read(ends, seed):
    (sender, receiver), rng = ends, np.random.default_rng(seed)
    on_the_way, refusals = deque(), 0
    for number in range(400):
        message = bytes([number % 251]) * int(rng.choice([0, 1, 300, 70_000, 1 << 20, 4 << 20]))
        while not sender.try_send([message[:5], memoryview(message)[5:]]):
            refusals += 1
            assert receiver.receive().tobytes() == on_the_way.popleft()
            receiver.finish()
        on_the_way.append(message)
        while on_the_way and rng.random() < 0.4:
            assert receiver.receive().tobytes() == on_the_way.popleft()
            receiver.finish()
    assert refusals > 10


def test_what_was_sent_before_a_close_arrives_even_if_the_sender_left_messages_unread(ends):
    client, server = ends
    client.try_send([b"unread"])
    server.try_send([b"last words"])
    server.close()
    assert client.receive() == b"last words"
    with pytest.raises(LinkClosedError):
        client.receive()


@pytest.mark.parametrize("size", [1, 4 << 20], ids=["the socket is full", "the ring is full"])
@pytest.mark.parametrize("end", [Link.cut, Link.close])
def test_a_sender_that_waits_for_room_learns_that_the_link_has_ended(ends, size, end):
    (sender, receiver), message = ends, [bytes(size)]
    while sender.try_send(message):
        pass
    end(receiver)
    with pytest.raises(LinkClosedError):
        sender.try_send(message)


def test_a_client_on_the_same_machine_shares_memory_unless_told_not_to(serve, monkeypatch):
    client = serve()
    assert transports(client) == (True, 1)
    with Client(client.server.address, shared_memory=False) as plain:
        assert transports(plain) == (False, 0)
        with pickle.loads(pickle.dumps(plain)) as copy:
            assert transports(copy) == (False, 0)
    monkeypatch.setenv("MILLPOND_SHARED_MEMORY", "false")
    with Client(client.server.address) as plain:
        assert transports(plain) == (False, 0)
    unwilling = serve().server
    monkeypatch.setenv("MILLPOND_SHARED_MEMORY", "true")
    with Client(unwilling.address) as willing:
        assert transports(willing) == (False, 0)


def publish_and_fetch(client, size):
    """Publishes a policy of about this many bytes, and checks that it arrives whole."""
    weights = {"w": np.random.default_rng(size).integers(256, size=size, dtype=np.uint8)}
    version = client.publish(weights)
    with closing(client.watch()) as watcher:
        newest = next(watcher)
    assert newest.version == version
    assert np.array_equal(newest.weights["w"], weights["w"])
    return version


@pytest.mark.parametrize(
    ("first_size", "most_links", "shares"),
    [(10, 1, True), (10, 0, False), (3 << 20, 1, False), (3 << 20, 0, False)],
)
def test_a_publisher_shares_memory_if_its_first_policy_is_small(
    serve, monkeypatch, first_size, most_links, shares
):
    monkeypatch.setattr(links, "MOST_LINKS", most_links)
    client, before = serve(), segments()
    sizes = first_size, 20 << 20, 10  # The second is larger than a segment.
    assert [publish_and_fetch(client, size) for size in sizes] == [1, 2, 3]
    assert bool(segments() - before) == shares
    eventually(lambda: client.status()["in_flight_bytes"] == 0)


@pytest.mark.parametrize("size", [10, 3 << 20])
@pytest.mark.parametrize("most_links", [0, 2])
def test_a_publisher_whose_link_is_cut_goes_on_with_the_next_version(
    serve, monkeypatch, size, most_links
):
    client = serve()
    assert [publish_and_fetch(client, each) for each in (10, size)] == [1, 2]
    monkeypatch.setattr(links, "MOST_LINKS", most_links)
    client._publishers["main"]._stream._outgoing._link.cut()
    assert publish_and_fetch(client, size + 1) == 3


def test_a_wrong_switch_is_refused(serve, monkeypatch):
    address = serve().server.address
    with pytest.raises(ConfigError, match="shared_memory is True or False"):
        Client(address, shared_memory="no")
    monkeypatch.setenv("MILLPOND_SHARED_MEMORY", "maybe")
    with pytest.raises(ConfigError, match='MILLPOND_SHARED_MEMORY is "true" or "false"'):
        Client(address)


def test_a_python_that_was_built_without_memfd_shares_memory_too(serve, monkeypatch):
    for module, prefixes in ((os, ("memfd_", "MFD_")), (fcntl, ("F_ADD_SEALS", "F_SEAL_"))):
        for name in [each for each in vars(module) if each.startswith(prefixes)]:
            monkeypatch.delattr(module, name)
    assert transports(serve()) == (True, 1)


@pytest.mark.parametrize(
    "lacking", ["server's memory", "libc's call", "seals", "client's memory", "links", "folder"]
)
def test_calls_fall_back_to_grpc_for_lack_of(lacking, serve, monkeypatch, tmp_path, caplog):
    def fail(*_):
        raise OSError("Cannot allocate memory")

    if lacking == "server's memory":
        monkeypatch.setattr(memory_file, "create", fail)
    elif lacking == "libc's call":
        monkeypatch.setattr(memory_file, "ctypes", SimpleNamespace(CDLL=lambda *_, **__: object()))
    elif lacking == "seals":
        monkeypatch.setattr(memory_file, "_MFD_ALLOW_SEALING", 0)
    elif lacking == "client's memory":
        monkeypatch.setattr(invitation.Invitation, "take_link", fail)
    elif lacking == "links":
        monkeypatch.setattr(links, "MOST_LINKS", 0)
    else:
        monkeypatch.setenv("MILLPOND_SOCKET_FOLDER", str(tmp_path / "missing"))
    assert transports(serve()) == (False, 0)
    assert caplog.text.count("set MILLPOND_SOCKET_FOLDER") == (lacking == "folder")


def test_a_folder_for_the_sockets_is_left_empty(serve, monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    monkeypatch.setenv("MILLPOND_SOCKET_FOLDER", str(folder))
    assert transports(serve()) == (True, 1)
    assert not list(folder.iterdir())


def test_only_the_holder_of_the_secret_is_taken_for_the_server():
    with invitation.Invitation(True) as invited:
        name, secret, layout = invited.metadata[0][1].split()
        assert invitation.accept(f"../{name} {secret} {layout}") is None
        assert invitation.accept(f"{name} {secret} {int(layout) + 1}") is None
        with closing(invitation.accept(f"{name} {'0' * 32} {layout}")) as stranger:
            stranger.try_send([b"stranger"])
            with closing(invitation.accept(f"{name} {secret} {layout}")) as server:
                server.try_send([b"server"])
                with closing(invited.take_link()) as link:
                    assert link.receive() == b"server"


def test_batches_stay_as_they_were_for_as_long_as_they_are_kept(serve):
    client = serve(WindowTable("t", 4096, window=1, device="cpu"))
    ids = np.arange(4096).reshape(64, 64)
    with client.writer("t") as writer:
        writer.write(chunk(64, 64, wide=np.repeat(ids[..., None], 60, axis=2)))
    with client.sample("t", 256) as batches:
        kept = [next(batches) for _ in range(200)]  # These are three times the segment's room.
    client.close()
    assert all((batch["wide"] == batch["id"][..., None]).all() for batch in kept)


def test_a_segment_goes_with_its_call_and_waits_for_no_collector(serve, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    client, before = serve(), segments()
    with client.writer("paths"):
        (segment,) = segments() - before
    eventually(lambda: segment not in segments(), 10)


@pytest.mark.parametrize("method", ["writer", "sampler"])
def test_a_client_that_scribbles_on_its_segment_spoils_only_its_own_calls(
    method, serve, monkeypatch
):
    client, held = serve(WindowTable("t", 1000, window=1, device="cpu")), []
    make_link = Link.__init__

    def keep_a_way_in(link, wire, segment, is_server):
        make_link(link, wire, segment, is_server)
        if not is_server:
            with pytest.raises(PermissionError):
                os.ftruncate(segment, 0)
            held.append((wire.dup(), mmap.mmap(segment, SEGMENT_BYTES)))

    monkeypatch.setattr(Link, "__init__", keep_a_way_in)
    with client.writer("t") as writer:
        writer.write(chunk(4))
    rng = np.random.default_rng(0)
    places = [(0, 100), (0, 100_000), (9, 3), (2**63, 2**63 + 5), (0, SEGMENT_BYTES), (7, 8)]
    for place in places:
        stream = client.writer("t") if method == "writer" else client.sample("t", 2)
        wire, memory = held[-1]
        memory[:200_000] = rng.bytes(200_000)
        memory[SEGMENT_BYTES // 2 : SEGMENT_BYTES // 2 + 8] = rng.bytes(8)
        with suppress(OSError):
            wire.send(struct.pack("<QQ", *place), socket.MSG_NOSIGNAL)
        eventually(
            lambda: not client.status()["actors"] + table_status(client, "t")["samplers"], 10
        )
        stream.__exit__(Exception, None, None)
    for wire, _ in held:
        wire.close()
    with client.sample("t", 50) as batches:
        assert set(next(batches)["id"].flatten().tolist()) == {0, 1, 2, 3}


def test_a_sampler_that_pauses_still_gets_its_batches_ahead_and_learns_of_the_end(serve):
    client = serve(WindowTable("t", 1000, window=1, device="cpu"))
    with client.writer("t") as writer:
        writer.write(chunk(4))
    with client.sample("t", 2) as batches:
        for pause in (0, 0.05) * 5:
            assert all(len(next(batches)["id"]) == 2 for _ in range(20))
            time.sleep(pause)
        client.finish()
        assert len(list(batches)) <= 2
    assert 200 <= table_status(client, "t")["served_windows"]["ring"] / 2 <= 202


@pytest.mark.parametrize("use", [Link.receive, lambda link: link.try_send([b"late"])])
def test_an_error_that_is_kept_does_not_keep_a_closed_links_memory(ends, use):
    client, server = ends
    gc.collect()
    before = segments()
    client.close()
    with pytest.raises(LinkClosedError) as kept:
        use(server)
    server.close()
    assert kept.traceback
    assert len(set(before) - set(segments())) == 1
