"""A refusal loses no other step, and no window runs across the steps that it left out."""

import numpy as np
import pytest

from millpond import ChunkError, MillpondError, PathTable, WindowTable, Writer
from millpond_core.proto import replay_pb2 as pb
from support import WEIGHTS, chunk, eventually, table_status

NOISE = np.random.default_rng(0).integers(256, size=4096, dtype=np.uint8)


def step(number, obs):
    return {name: each[0] for name, each in chunk(1, start=number, values=False).items()} | {
        "obs": obs[None]
    }


def windows_of(client):
    eventually(lambda: table_status(client, "w")["open_steps"] == 0)
    batch = client.top_priorities("w", 100, fields="id")
    return sorted(
        ids[mask].tolist() for ids, mask in zip(batch["id"], batch.info.mask, strict=True)
    )


def test_appended_steps_leave_in_chunks_that_the_server_takes(serve):
    client = serve(WindowTable("w", 100, window=4), server={"max_message_bytes": 12_000})
    with client.writer("w") as writer:
        for number in range(7):
            writer.append(step(number, NOISE))
    assert windows_of(client) == [list(range(first, min(first + 4, 7))) for first in range(7)]


def test_a_step_that_is_too_large_alone_keeps_those_before_it_and_cuts_its_lane(serve):
    table = WindowTable("w", 100, window=4, compress=["obs"])
    client = serve(table, server={"max_message_bytes": 3000})
    with client.writer("w") as writer:
        for number in (0, 1):
            writer.append(step(number, NOISE * 0))
        with pytest.raises(ChunkError, match="server.max_message_bytes is 3,000"):
            writer.append(step(2, NOISE))
        for number in (3, 4):
            writer.append(step(number, NOISE * 0))
    assert windows_of(client) == [[0, 1], [1], [3, 4], [4]]


def test_a_late_refusal_names_its_chunk_and_the_call_that_raises_it_keeps_its_own(serve):
    client = serve(WindowTable("w", 100, window=2), PathTable("paths", max_lag=1))
    client.publish(WEIGHTS)
    with client.writer(["w", "paths"]) as writer:
        writer.write(chunk(2, start=0), version=1)
        errors = []
        for start, version in ((2, 99), (4, 1), (6, 1)):
            try:
                writer.write(chunk(2, start=start), version=version)
            except ChunkError as error:
                errors.append(error)
            eventually(lambda: table_status(client)["refused_chunks"] == 1)
        try:
            writer.flush()
        except ChunkError as error:
            errors.append(error)
    (error,) = errors
    assert error.chunk == 2
    assert "refused chunk 2 of this writer (steps 2 to 3 of each lane)" in str(error)
    assert windows_of(client) == [[0, 1], [1], [4, 5], [5, 6], [6, 7], [7]]


def test_a_version_above_any_published_is_refused_where_it_would_turn_max_lag_off(serve):
    client = serve(PathTable("paths", max_lag=1), PathTable("any lag"))
    client.publish(WEIGHTS)
    with (
        pytest.raises(ChunkError, match='version 7, but policy "main" has only reached 1'),
        client.writer("paths") as writer,
    ):
        writer.write(chunk(2), version=7)
    with client.writer("any lag") as writer:
        writer.write(chunk(2), version=7)
    assert [table_status(client, name)["inserted_steps"] for name in ("paths", "any lag")] == [0, 2]


def test_such_a_version_from_before_the_first_publish_gets_a_warning(serve, caplog):
    client = serve(max_lag=1)
    with client.writer("paths") as writer:
        writer.write(chunk(2), version=7)
    client.publish(WEIGHTS)
    assert "steps of version 7, but its policy is only at version 1" in caplog.text


def test_a_writer_that_opens_with_a_version_that_cannot_be_is_refused(serve):
    opening = pb.WriteRequest.Open(tables=["paths"], version=2**61)
    with pytest.raises(MillpondError, match=f"{2**61} is not a policy's version"):
        serve()._open_writer(Writer, opening, lanes=1, chunk_length=1, timeout=30)


def write_one(target, way, number, reward=1.0):
    columns = chunk(1, start=number, values=False, reward=np.float32([[reward]]))
    index = {"write": (), "append": 0, "add": (0, 0)}[way]
    getattr(target, way)({name: each[index] for name, each in columns.items()})


@pytest.mark.parametrize("way", ["write", "append", "add"])
@pytest.mark.parametrize("served", [False, True])
@pytest.mark.parametrize("fault", [ChunkError, KeyboardInterrupt])
def test_a_step_that_is_refused_or_interrupted_leaves_a_gap(fault, served, way, serve):
    class Interrupted(dict):
        def items(self):
            raise KeyboardInterrupt

    table = WindowTable("w", 100, window=3)
    client = serve(table) if served else None
    target = client.writer("w") if served else table
    for number in (0, 1):
        write_one(target, way, number)
    with pytest.raises(fault):
        write_one(target, way, 2, np.nan) if fault is ChunkError else getattr(target, way)(
            Interrupted()
        )
    for number in (3, 4, 5):
        write_one(target, way, number)
    if served:
        target.flush()
    episodes = client.episodes("w") if served else table.episodes()
    assert [each["id"].tolist() for each in episodes] == [[0, 1], [3, 4, 5]]


@pytest.mark.parametrize(("next_one", "expected"), [(4, [[*range(6)]]), (6, [[*range(4)], [6, 7]])])
def test_a_time_out_leaves_a_gap_unless_its_steps_are_written_again(next_one, expected):
    table = WindowTable("w", 100, samples_per_insert=1, tolerance=2, min_size=1)
    table.write(chunk(4, values=False))
    with pytest.raises(TimeoutError):
        table.write(chunk(2, start=4, values=False))
    for _ in range(2):
        table.sample(2)
    table.write(chunk(2, start=next_one, values=False))
    assert [each["id"].tolist() for each in table.episodes()] == expected
