"""Snapshots that are not as they were written."""

import copy
import random
import shutil
import struct
import zlib

import numpy as np
import pytest

from millpond import Client, ConfigError, PathTable, Server, WindowTable
from millpond_replay.snapshots.file import DamagedError, read_frames, verify, write_frames
from numbered import Numbered
from support import WEIGHTS


def tables():
    scorer = "events"
    return [
        WindowTable("windows", 100, window=3, scorer=scorer, keep_prob=1, archive_capacity=4),
        PathTable("paths", whole_episodes=True),
    ]


@pytest.fixture
def newest(tmp_path):
    """The second of two snapshots, of 20 and 80 steps. It has open lanes."""
    source = Numbered(2, width=100)
    with Server(tables(), "127.0.0.1:0", out=tmp_path) as server:
        client = Client(server.address, reconnect_timeout=0)
        client.publish(WEIGHTS)
        writer = client.writer(["windows", "paths"])
        for length in (10, 30):
            writer.write(source.chunk(length), state={"h": np.ones((2, 1))})
            writer.flush()
            if length == 10:
                server.snapshot()
    client.__exit__(Exception, None, None)
    return tmp_path / "snapshots/000002.final.snapshot"


@pytest.mark.parametrize("fault", ["cut short", "checksum is wrong"])
def test_a_damaged_one_falls_back_to_the_one_before_with_a_warning(fault, newest, tmp_path, caplog):
    data = bytearray(newest.read_bytes())
    data[-300] ^= 4
    newest.write_bytes(data[:-400] if fault == "cut short" else data)
    with Server(restored := tables(), "127.0.0.1:0", out=tmp_path):
        assert [len(table) for table in restored] == [20, 0]
    assert fault in caplog.text
    assert newest.with_name(f"{newest.name}.damaged").exists()


def test_every_cut_and_every_flipped_bit_is_noticed(newest):
    whole, chance = newest.read_bytes(), random.Random(0)
    for place in [*range(60), *chance.sample(range(len(whole)), 400), len(whole) - 1]:
        flipped = bytearray(whole)
        flipped[place] ^= 1 << chance.randrange(8)
        for data in (whole[:place], flipped):
            newest.write_bytes(data)
            with pytest.raises(DamagedError):
                verify(newest)


def test_a_newer_format_is_refused_and_left_alone(newest, tmp_path):
    header = b"Millpond replay\n" + struct.pack("<I", 99)
    newest.write_bytes(header + struct.pack("<I", zlib.crc32(header)))
    with pytest.raises(ConfigError, match="format 99, which needs a newer Millpond"):
        Server(tables(), "127.0.0.1:0", out=tmp_path)
    assert newest.exists()


def spoiled(frames, chance):
    frames, at = copy.deepcopy(frames), chance.randrange(len(frames))
    frame, way = frames[at], chance.random()
    if way < 0.1:
        frames[at : at + 1] = chance.choice([[], [frame, frame]])
    elif way < 0.45 and frame.notes:
        notes = frame.notes
        while True:
            key = chance.choice(list(notes) if isinstance(notes, dict) else range(len(notes)))
            if not (isinstance(notes[key], dict | list) and notes[key] and chance.random() < 0.8):
                break
            notes = notes[key]
        notes[key] = chance.choice([-1, 0, 1, 7, 2**40, 2**70, None, "x", [], {}])
    else:
        array = (
            frame.arrays[path := chance.choice(list(frame.arrays) or [None])]
            if frame.arrays
            else None
        )
        if array is not None and array.size and way < 0.85:
            array.reshape(-1).view("u1")[chance.randrange(array.nbytes)] = chance.randrange(256)
        elif array is not None:
            frame.arrays[path] = chance.choice([array[1:], array[None], array.astype("f2")])
    return frames


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nonsense_with_the_right_checksums_is_refused_or_can_be_served(newest, tmp_path):
    frames, chance, refused = list(read_frames(newest)), random.Random(0), 0
    for _ in range(250):
        shutil.rmtree(newest.parent)
        newest.parent.mkdir()
        with newest.open("wb") as file:
            write_frames(file, spoiled(frames, chance))
        try:
            Server(restored := tables(), "127.0.0.1:0", out=tmp_path).close()
        except ConfigError as error:
            refused += "cannot start from" in str(error)
            continue
        for table in restored:
            table.write(
                Numbered(2, width=100).chunk(40), state={"h": np.ones((2, 1))}, writer="new"
            )
            assert len(table.sample(16)["id"]) == 16
    assert 50 < refused < 200


def test_with_every_one_damaged_the_server_never_starts_empty(newest, tmp_path):
    for path in newest.parent.iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    for _ in range(2):
        with pytest.raises(ConfigError, match="every snapshot in .* is damaged.*move that folder"):
            Server(tables(), "127.0.0.1:0", out=tmp_path)
    newest.parent.rename(tmp_path / "aside")
    with Server(restored := tables(), "127.0.0.1:0", out=tmp_path):
        assert [len(table) for table in restored] == [0, 0]
