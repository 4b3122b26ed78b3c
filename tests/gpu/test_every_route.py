"""Chunks and batches keep one contract, over gRPC, a host segment and a segment on the card."""

import gc
import os
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from millpond import ChunkError, Client, MillpondError, PathTable, WindowTable
from millpond_core.data.batch import FlatBatch
from millpond_core.data.chunk import Chunk
from millpond_core.proto import replay_pb2 as pb
from millpond_core.tensors.card import CudaCard, card_of
from millpond_core.wire import card_channel, codec, invitation
from millpond_core.wire.card_channel import CardChannel, CardLostError
from millpond_replay.rpc import links
from support import chunk, eventually, table_status

GPU = torch.device("cuda", 0)
WIDTH = 300
cuda = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _allowed(monkeypatch):
    monkeypatch.delenv("MILLPOND_SHARED_MEMORY", raising=False)


@pytest.fixture
def taken(monkeypatch):
    """Counts the chunks and the batches that have come through the card."""
    counts, take = SimpleNamespace(chunks=0, batches=0), CardChannel.take

    def counted(channel, card, place):
        copy = take(channel, card, place)
        kind = "batches" if sys._getframe(1).f_code.co_name == "_decode" else "chunks"
        setattr(counts, kind, getattr(counts, kind) + 1)
        return copy

    monkeypatch.setattr(CardChannel, "take", counted)
    return counts


@pytest.fixture(
    params=[
        ("gRPC", "cpu"),
        ("host", "cpu"),
        *(pytest.param((way, "cuda"), marks=cuda) for way in ("gRPC", "host", "card")),
    ],
    ids=" ".join,
)
def route(request, serve, taken, monkeypatch):
    """`serve(kind, ...)` gives a client of a table "t". The route is checked at the end."""
    way, device = request.param
    monkeypatch.setenv("MILLPOND_SHARED_MEMORY", str(way != "gRPC"))
    if request.param == ("host", "cuda"):
        request.getfixturevalue("without_bindings")
    yield SimpleNamespace(
        device=device, serve=lambda kind, **keys: serve(kind("t", 4096, device=device, **keys))
    )
    assert (taken.chunks > 0, taken.batches > 0) == (way == "card",) * 2


def steps(length, lanes, start, device, width=WIDTH):
    """Every number of `obs` is the step's id. `next_obs` is the next one's, or -id at an end."""
    columns = chunk(length, lanes, start)
    ids = columns["id"]
    columns["truncated"] = ids % 7 == 0
    for name, numbers in {"obs": ids, "next_obs": np.where(ids % 7, ids + lanes, -ids)}.items():
        wide = torch.tensor(numbers, dtype=torch.float32)[..., None].expand(-1, -1, width)
        columns[name] = {"wide": wide.contiguous().to(device)}
    odd = {"u16": torch.uint16, "bf16": torch.bfloat16, "flag": torch.bool}
    columns |= {name: torch.tensor(ids % 2).to(dtype).to(device) for name, dtype in odd.items()}
    return columns | {"nothing": torch.zeros(length, lanes, 0, device=device)}


def ids_of(batch, lanes):
    """Checks a batch of `steps`, and returns its ids."""
    ids = batch["id"].cpu()
    following = torch.where(ids % 7 != 0, ids + lanes, -ids)
    assert (batch["obs"]["wide"].cpu() == ids[..., None]).all()
    assert (batch["next_obs"]["wide"].cpu() == following[..., None]).all()
    assert all((batch[name].cpu().float() == ids % 2).all() for name in ("u16", "bf16", "flag"))
    return ids.flatten().tolist()


def round_trip(client, device="cuda", sampled_on=None, chunks=3):
    """Checks that each step of some chunks is served once, as it was written."""
    with client.writer("t") as writer:
        for number in range(chunks):
            writer.write(steps(8, 4, 32 * number, device))
    with client.sample("t", 32, device=sampled_on or device, timeout=30) as batches:
        served = [each for _ in range(chunks) for each in ids_of(next(batches), 4)]
    assert sorted(served) == list(range(32 * chunks))


# The contract


def test_each_step_is_served_once_and_stays_valid_while_it_is_kept(route):
    client = route.serve(PathTable)
    with client.writer("t") as writer:
        for number in range(40):
            writer.write(columns := steps(8, 4, 32 * number, route.device))
            columns["obs"]["wide"].fill_(-1)  # The writer has made its own copy.
    with client.sample("t", 16, device=route.device) as batches:
        kept = [next(batches) for _ in range(80)]
    client.close()
    client.server.close()
    assert sorted(each for batch in kept for each in ids_of(batch, 4)) == list(range(1280))
    assert {batch["obs"]["wide"].device.type for batch in kept} == {route.device}


def test_chunks_and_batches_may_outgrow_a_segment(route):
    client, start = route.serve(WindowTable, window=1), 0
    with client.writer("t") as writer:
        for length in (1, 2, 200, 3):
            writer.write(steps(length, 4, start, route.device, width=4000))
            start += 4 * length
    with client.sample("t", 100, device=route.device, prefetch=8) as batches:
        assert all(len(ids_of(next(batches), 4)) == 100 for _ in range(12))


def test_each_rank_gets_its_slice_with_its_state(route):
    client = route.serve(PathTable)
    with client.writer("t") as writer:
        columns = steps(4, 4, 1, route.device) | {"truncated": np.zeros((4, 4), bool)}
        writer.write(columns, state=torch.arange(1, 5, device=route.device))
    seat = {"group": "g", "world_size": 2, "length": 4, "device": route.device}
    batches = [next(each) for each in [client.sample("t", 8, rank=n, **seat) for n in range(2)]]
    assert sorted(each for batch in batches for each in ids_of(batch, 4)) == list(range(1, 17))
    assert all(batch.info.state.tolist() == batch["id"][0].tolist() for batch in batches)


def test_a_refused_chunk_spoils_no_other(route):
    client = route.serve(PathTable)
    with client.writer("t") as writer:
        writer.write(steps(8, 4, 0, route.device))
        with pytest.raises(ChunkError):  # noqa: PT012
            writer.write(steps(2000, 4, 1000, route.device))
            writer.flush()
        writer.write(steps(8, 4, 32, route.device))
    assert sorted(ids_of(next(client.sample("t", 64, device=route.device)), 4)) == list(range(64))


# Falling back to the host


@cuda
@pytest.mark.parametrize("call", ["cuMemCreate", "cuMemExportToShareableHandle", "cuMemMap"])
def test_a_sender_that_cannot_make_a_segment_uses_the_host(call, serve, machine, taken):
    card_of(GPU)
    machine.failing_calls, before = [call], card_memory()
    round_trip(serve(PathTable("t", device="cuda")))
    assert (taken.chunks, taken.batches, card_memory() - before) == (0, 0, set())


@cuda
@pytest.mark.parametrize("works", [0, 1], ids=["at once", "later"])
def test_a_receiver_that_cannot_read_has_the_call_made_again(works, serve, monkeypatch, caplog):
    read, reads = CudaCard.read, []

    def failing(card, source):
        reads.append(1)
        if len(reads) > works:
            raise RuntimeError("CUDA error: out of memory")
        return read(card, source)

    monkeypatch.setattr(CudaCard, "read", failing)
    round_trip(serve(PathTable("t", device="cuda")))
    assert len(reads) == works + 2  # Neither the writer nor the sampler tries again.
    assert "the GPU's shared memory cannot be read" in caplog.text


@cuda
def test_a_payload_that_fits_no_segment_goes_through_the_host(serve, monkeypatch, taken):
    monkeypatch.setattr(card_channel, "MOST_SEGMENT_BYTES", card_channel.PAGE_BYTES)
    client = serve(PathTable("t", 1000, device="cuda"))
    with client.writer("t") as writer:
        for length, start in ((2, 0), (100, 8), (2, 408)):
            writer.write(steps(length, 4, start, "cuda", width=2000))
    assert sorted(ids_of(next(client.sample("t", 416, device="cuda")), 4)) == list(range(416))
    assert (taken.chunks, taken.batches) == (2, 0)


@cuda
@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_a_client_on_another_device_uses_the_host(device, serve, taken):
    if device != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    round_trip(serve(PathTable("t", device="cuda:0")), device)
    assert (taken.chunks, taken.batches) == (0, 0)


@cuda
def test_a_table_on_the_host_and_a_client_of_numpy_use_the_host(serve, taken):
    round_trip(serve(PathTable("t", device="cpu")))
    server = serve(WindowTable("t", device="cuda")).server
    with Client(server.address, framework="numpy") as client:
        with client.writer("t") as writer:
            writer.write(chunk(4))
        assert set(next(client.sample("t", 99))["id"][:, 0]) == {0, 1, 2, 3}
    assert (taken.chunks, taken.batches) == (0, 0)


@cuda
@pytest.mark.parametrize("comes_back_over", ["gRPC", "a link"])
def test_unanswered_chunks_on_the_card_are_sent_again(comes_back_over, serve, monkeypatch, taken):
    client = serve(PathTable("t", 64, device="cuda"))
    with client.writer("t") as writer:
        for number in range(5):  # The table has room for two.
            writer.write(steps(8, 4, 32 * number, "cuda"))
        eventually(lambda: taken.chunks == 5)
        if comes_back_over == "gRPC":
            monkeypatch.setattr(links, "MOST_LINKS", 0)
        writer._stream._outgoing._link.cut()
        eventually(lambda: writer._stream.interrupted or taken.chunks > 5)
        with client.sample("t", 16, device="cuda", timeout=30) as batches:
            served = [each for _ in range(10) for each in ids_of(next(batches), 4)]
    assert sorted(served) == list(range(160))
    assert (taken.chunks > 5) == (comes_back_over == "a link")


# Waits, leaks and bad input


@pytest.fixture
def ends():
    """The sending and the receiving end of a way through the card, and the receiver's link."""
    with invitation.Invitation(True) as invited, ExitStack() as stack:
        server = stack.enter_context(closing(invitation.accept(invited.metadata[0][1])))
        sender = CardChannel(stack.enter_context(closing(invited.take_link())))
        (receiver := CardChannel(server)).expect()
        yield sender, receiver, server


@cuda
@pytest.mark.parametrize("lacking", [None, "sender", "receiver"])
def test_the_pretend_gpu_shows_a_wait_that_is_left_out(lacking, ends, machine, monkeypatch):
    (sender, receiver, link), card, own = ends, card_of(GPU), torch.cuda.Stream()

    def as_the(role, call):
        with monkeypatch.context() as patch:
            if role == lacking:
                patch.setattr(torch.cuda.Stream, "synchronize", lambda stream: None)
            return call()

    def put(number):
        with torch.cuda.stream(own):
            return sender.put(card, [(0, torch.full((64,), number, device=GPU))], 512)

    first = as_the("sender", lambda: put(1))
    link.receive()
    copy = as_the("receiver", lambda: receiver.take(card, first))
    assert put(2).start == first.start
    torch.cuda.synchronize()
    seen = {None: 1, "sender": 0, "receiver": 2}[lacking]
    assert copy.view(torch.int64).tolist() == [seen] * 64


def card_memory():
    """The inode of each piece of the pretend GPU's shared memory that is mapped or open here."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    inodes = {int(line.split()[4]) for line in lines if "pretend-card" in line}
    for descriptor in Path("/proc/self/fd").iterdir():
        if "pretend-card" in os.path.realpath(descriptor):
            inodes.add(descriptor.stat().st_ino)
    return inodes


PEER = """
import sys, time, torch, millpond
client = millpond.Client(sys.argv[1])
writer, flags = client.writer("t"), torch.zeros(4, 2, dtype=torch.bool)
seen = torch.full((4, 2, 99), 7, device="cuda")
writer.write({"obs": seen, "reward": flags.float(), "terminated": flags, "truncated": flags})
batches = client.sample("t", 4, device="cuda")
print(int(next(batches)["obs"].min()), flush=True)
time.sleep(100)
"""


@cuda
def test_another_process_shares_the_card_and_leaks_nothing_when_killed(serve, machine, request):
    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    client, before = serve(WindowTable("t", 100, window=1, device="cuda")), card_memory()
    command = [sys.executable, "-c", PEER, client.server.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as peer:
        try:
            assert peer.stdout.readline() == "7\n"
            assert len(card_memory() - before) == 2
        finally:
            peer.kill()
    eventually(lambda: not table_status(client, "t")["samplers"], 20)
    eventually(lambda: not card_memory() - before, 20)


@cuda
@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"size": 0}, "lies outside"),
        ({"start": 2**64 - 1}, "lies outside"),
        ({"size": 2**30}, "lies outside"),
        ({"new_segment_bytes": 0}, "lies outside"),
        ({"new_segment_bytes": 2**40}, "lies outside"),
        ({"new_segment_bytes": 2**30}, "cannot be read"),
    ],
    ids=str,
)
def test_a_place_outside_the_segment_is_refused(changes, error, ends):
    (sender, receiver, link), card = ends, card_of(GPU)
    place = sender.put(card, [(0, torch.ones(16, device=GPU))], 64)
    link.receive()
    for name, value in changes.items():
        setattr(place, name, value)
    with pytest.raises(MillpondError, match=error):
        receiver.take(card, place)


@cuda
def test_descriptors_that_are_no_segments_or_too_many_are_refused(ends, tmp_path):
    (sender, receiver, link), card = ends, card_of(GPU)
    with (tmp_path / "file").open("w") as file:
        for _ in range(9):
            sender._link.share_segment(file.fileno())
    with pytest.raises(MillpondError, match="too many segments"):
        link.receive()
    with pytest.raises(CardLostError):
        receiver.take(card, pb.CardPlace(size=64, new_segment_bytes=card_channel.PAGE_BYTES))


@cuda
@pytest.mark.parametrize(
    ("changes", "came", "error"),
    [
        ({}, 0, "of the 0 that came through a GPU"),
        ({"card_offset": 64}, 64, "of the 64 that came through a GPU"),
        ({"card_offset": 4}, 64, "not a multiple of 64"),
        ({"blocks": 4}, 64, "cannot be compressed"),
    ],
    ids=str,
)
def test_a_field_outside_what_came_through_the_card_is_refused(changes, came, error):
    made, payload = codec.encode_in_place(Chunk.of(chunk(4, obs=torch.ones(4, 1, device=GPU))))
    envelope = pb.Envelope.FromString(made.SerializeToString())
    envelope.fields[-1].MergeFrom(pb.Field(**changes))
    on_card = card_of(GPU).empty(came)
    with pytest.raises(ChunkError, match=error):
        codec.decode_chunk(envelope, np.frombuffer(payload.copy(), np.uint8), 0, on_card=on_card)


@cuda
def test_a_table_that_moves_to_the_host_still_takes_chunks_from_the_card(serve, machine, taken):
    client = serve(PathTable("t", 100_000))
    machine.free_bytes = 16 << 20
    round_trip(client)
    assert (table_status(client, "t")["device"], taken.chunks, taken.batches) == ("cpu", 3, 0)


@cuda
def test_shuffled_slices_of_any_dtype_stay_on_the_card():
    ids = torch.arange(8).to(torch.uint16).to(GPU)
    info = {("mask",): np.ones((8, 1), bool), ("key",): np.arange(8)}
    batch = FlatBatch({("id",): ids}, {(): ids}, info, sources=("ring", "best"))
    for part in batch.split([1, 3]):
        assert part.columns["id",].is_cuda
        assert part.columns["id",].tolist() == part.state[()].tolist() == part.info["key",].tolist()
