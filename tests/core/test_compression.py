"""Compressed fields: on the wire, in both kinds of table, and in snapshots."""

import tracemalloc

import cramjam
import lz4.block
import numpy as np
import pytest
import torch

from millpond import ChunkError, Client, ConfigError, Field, PathTable, Server, WindowTable
from millpond_core.data import compression
from millpond_core.data.chunk import Chunk
from millpond_core.data.compression import Packed, as_objects, check_block, pack
from millpond_core.system.limits import Limits
from millpond_core.wire import codec
from numbered import Numbered, every_id, following, stored_windows
from support import DEVICES, chunk, encoded, store_of

RANDOM = np.random.default_rng(0)
NOISE = RANDOM.integers(256, size=(8, 4, 2000), dtype=np.uint8)
BODIES = np.where(np.arange(64)[:, None] < 5, RANDOM.random((8, 4, 64, 6), np.float32), 0)
MIXED = chunk(8, 4, noise=NOISE, seen={"bodies": BODIES, "few": np.zeros((8, 4, 40), np.float32)})


def compressed_in(envelope):
    return {".".join(field.path) for field in envelope.fields if field.blocks}


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("auto", {"seen.bodies"}),
        ("None", set()),
        ("seen", {"seen.bodies", "seen.few"}),
        (["noise", "reward"], {"noise"}),
    ],
)
def test_the_table_chooses_for_itself_and_its_writers(choice, expected, serve, monkeypatch):
    store = store_of(table := PathTable("paths", compress=choice, device="cpu"))
    client, arrived, decode = serve(table), [], codec.decode_chunk
    monkeypatch.setattr(codec, "decode_chunk", lambda *sent: arrived.append(sent) or decode(*sent))
    with client.writer("paths") as writer:
        writer.write(MIXED)
    ((envelope, payload, *_),) = arrived
    assert compressed_in(envelope) == {".".join(path) for path in store.packed} == expected
    if "seen.bodies" in expected:
        assert len(payload) < NOISE.nbytes + 0.3 * BODIES.nbytes
    batch = next(client.sample("paths"))
    order = batch["id"].argsort()
    assert np.array_equal(batch["noise"][order], NOISE.reshape(32, -1))
    assert np.array_equal(batch["seen"]["bodies"][order], BODIES.reshape(32, 64, 6))


def test_a_wrong_choice_is_named():
    with pytest.raises(ChunkError, match='tables.t.compress: .* did you mean "noise"'):
        PathTable("t", compress=["nose"]).write(MIXED)
    with pytest.raises(ConfigError, match="a list of fields"):
        PathTable("t", compress=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compress", ["auto", "none"])
def test_steps_come_back_exact_through_both_tables_and_a_snapshot(compress, device, tmp_path):
    """The second server has the other choice. Writers compress for any table that wants it."""

    def tables(compress):
        scoring = {"scorer": "events", "keep_prob": 1, "archive_capacity": 50}
        return [
            WindowTable("windows", 300, window=4, compress=compress, device=device, **scoring),
            PathTable("paths", compress=compress, device=device),
            PathTable("asks", compress="obs"),
        ]

    source = Numbered(4, width=256)
    for choice in (compress, "none" if compress == "auto" else "auto"):
        with (
            Server(tables(choice), "127.0.0.1:0", out=tmp_path) as server,
            Client(server.address) as client,
        ):
            with client.writer(["windows", "paths", "asks"]) as writer:
                for _ in range(10):
                    writer.write(source.chunk(9))
            assert np.array_equal(stored_windows(client)[0], np.sort(source.ids()[-75:].ravel()))
            mixed = next(client.sample("windows", 40))
            paths = next(client.sample("paths", length=10)) if source.length > 90 else mixed
    assert set(mixed.info.source.tolist()) == {0, 1, 2}
    assert np.array_equal(np.sort(paths["id"][paths.info.mask]), every_id(source))
    for batch in (mixed, paths):
        ids, mask = batch["id"].numpy(), batch.info.mask.numpy()
        assert (batch["obs"].numpy() == ids[..., None]).all()
        assert (batch["next_obs"].numpy() == (following(ids) * mask)[..., None]).all()


def test_a_compressed_next_obs_is_kept_once_and_a_step_that_will_not_shrink_is_kept_whole():
    table, frames = WindowTable("w", 100, window=2, device="cpu"), np.zeros((9, 4, 2000), np.uint8)
    frames[5:] = NOISE[:4]
    for t in range(8):
        table.write(chunk(1, 4, start=4 * t, obs=frames[None, t], next_obs=frames[None, t + 1]))
    assert store_of(table).packed.keys() == {("obs",), ("next_obs",)}
    assert store_of(table).peak_next_rows == 4
    batch = table.top_priorities(100)
    assert np.array_equal(batch["next_obs"], frames.reshape(36, -1)[batch["id"] + 4])


@pytest.mark.parametrize("declared", [False, True])
def test_a_table_fits_or_not_by_its_compressed_size(declared, monkeypatch):
    monkeypatch.setattr("millpond_replay.tables.memory.room", lambda device: 10**8)
    spec = {name: Field(c.dtype, c.shape[2:]) for name, c in chunk(8, 4, obs=NOISE).items()}
    table = WindowTable("w", 200_000, device="cpu", spec=spec if declared else None)
    with pytest.raises(ChunkError, match="needs 4"):
        table.write(chunk(8, 4, obs=NOISE))
    table.write(chunk(8, 4, obs=NOISE * 0))
    assert table.sample(3)["obs"].equal(torch.zeros(3, 1, 2000, dtype=torch.uint8))


def test_blocks_that_are_unsound_or_too_large_are_refused_before_they_are_stored():
    envelope, payload = encoded(Chunk.of(chunk(8, 4, obs=NOISE * 0)))
    assert len(payload) < 2000
    with pytest.raises(ChunkError, match="server.max_decoded_bytes is 60,000"):
        codec.decode_chunk(
            envelope, np.frombuffer(payload, "u1"), None, Limits(max_decoded_bytes=60_000)
        )
    with pytest.raises(ChunkError, match='"obs" is not sound LZ4'):
        codec.decode_chunk(envelope, np.frombuffer(payload[:-12] + bytes(12), "u1"), None)


ZEROS = lz4.block.compress(bytes(600), store_size=False)
UNSOUND = {
    "short": lz4.block.compress(bytes(599), store_size=False),
    "long": lz4.block.compress(bytes(601), store_size=False),
    "cut": ZEROS[:-1],
    "junk": b"\xff" * 30,
    "empty": b"",
}


@pytest.mark.parametrize("fault", UNSOUND)
def test_a_block_must_hold_exactly_one_step(fault):
    blocks = as_objects([ZEROS, b"\x07" * 600, UNSOUND[fault]])
    assert Packed(blocks[:2], Field("uint8", [600])).unpacked().tolist() == [[0] * 600, [7] * 600]
    with pytest.raises(ValueError, match="[Dd]ecompression failed|holds 599 bytes"):
        Packed(blocks, Field("uint8", [600])).unpacked()
    with pytest.raises(ValueError, match="[Dd]ecompression failed|holds 599 bytes"):
        check_block(UNSOUND[fault], 600)


@pytest.mark.parametrize("size", [128, 65_536, 65_537, 1 << 20, 2 << 20, (4 << 20) + 1])
def test_steps_of_any_size_come_back_whether_or_not_they_shrink(size):
    steps = np.random.default_rng(size).integers(256, size=(7, size), dtype=np.uint8)
    shrinks = [True, False, True, True, True, True, False]
    steps[shrinks, 10:] = 0
    field = Field("uint8", [size])
    blocks = pack(steps, field)
    assert [len(block) < size for block in blocks] == shrinks
    assert np.array_equal(Packed(blocks, field).unpacked(), steps)
    assert Packed(blocks[:0], field).unpacked().shape == (0, size)


def test_small_blocks_are_expanded_without_a_call_for_each(monkeypatch):
    monkeypatch.delattr(cramjam.lz4, "decompress_block_into")
    steps = Packed(as_objects([ZEROS, b"\x07" * 600, ZEROS]), Field("uint8", [600])).unpacked()
    assert steps.tolist() == [[0] * 600, [7] * 600, [0] * 600]


@pytest.mark.parametrize("threads", [1, 2, 4])
def test_a_large_column_keeps_its_order_and_a_fault_in_any_part_is_found(threads, monkeypatch):
    monkeypatch.setattr(compression, "cores", lambda: threads)
    field = Field("int32", [7_000])
    steps = np.arange(600, dtype=np.int32).repeat(7_000).reshape(600, 7_000)
    blocks = pack(steps, field)
    assert np.array_equal(Packed(blocks, field).unpacked(), steps)
    for place in (0, 200, 400, 599):
        damaged = blocks.copy()
        damaged[place] = ZEROS
        with pytest.raises(ValueError, match="holds 600 bytes"):
            Packed(damaged, field).unpacked()


@pytest.mark.parametrize(("cores", "tries"), [(1, 0), (4, 1)])
def test_a_large_column_expands_where_no_thread_can_start(cores, tries, monkeypatch):
    refused = []

    def refuse(thread):
        refused.append(thread)
        raise RuntimeError("can't start new thread")

    field = Field("int32", [7_000])
    steps = np.arange(600, dtype=np.int32).repeat(7_000).reshape(600, 7_000)
    with monkeypatch.context() as patch:
        patch.setattr(compression, "cores", lambda: cores)
        patch.setattr("threading.Thread.start", refuse)
        assert np.array_equal(Packed(pack(steps, field), field).unpacked(), steps)
    assert len(refused) == tries


@pytest.mark.parametrize("noisy_bytes", [12_000, 28_000])
def test_expanding_takes_little_more_memory_than_the_steps(noisy_bytes):
    steps = np.zeros((1024, 28_000), np.uint8)
    steps[:, :noisy_bytes] = np.random.default_rng(0).integers(256, size=noisy_bytes)
    field = Field("uint8", [28_000])
    packed = Packed(pack(steps, field), field)
    tracemalloc.start()
    try:
        packed.unpacked()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert steps.nbytes <= peak < 1.1 * steps.nbytes


def test_a_writers_short_block_is_refused_though_the_next_makes_up_for_it():
    steps = Chunk.of(chunk(2, 1, obs=np.zeros((2, 1, 600), np.uint8))).packed_as([("obs",)])
    steps["obs"][:, 0] = as_objects([UNSOUND["short"], UNSOUND["long"]])
    envelope, payload = codec.encode_chunk(steps, ["obs"])
    with pytest.raises(ChunkError, match="holds 599 bytes"):
        codec.decode_chunk(envelope, np.frombuffer(payload.copy(), "u1"), None)


def test_a_writers_block_may_not_start_with_its_size():
    with pytest.raises(ValueError, match="Decompression failed"):
        check_block(lz4.block.compress(bytes(600), store_size=True), 600)
