"""A server that is closed and made again on its folder."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from millpond import Client, ConfigError, MillpondError, PathTable, Server, WindowTable
from millpond_core.client.run import RunClient
from millpond_replay.tables import frames
from numbered import LANE, Numbered, every_id, stored_windows, whole_lengths
from support import DEVICES, WEIGHTS, eventually, table_status

SCORED = {"scorer": "events", "keep_prob": 1}


@contextmanager
def serving(folder, *tables, **settings):
    with (
        Server(tables, "127.0.0.1:0", out=folder, **settings) as server,
        RunClient(server.address) as client,
    ):
        yield client


def windows(**settings):
    usual = {"capacity": 500, "window": 4, "alpha": 0.7, "seed": 3, "device": "cpu"}
    return WindowTable("windows", **usual | settings)


def same(first, second):
    infos = [
        {k: v for k, v in vars(each.info).items() if k != "sources"} for each in (first, second)
    ]
    torch.testing.assert_close(*infos, rtol=0, atol=0)
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_saved_and_restored_twice_a_table_has_the_same_priorities_and_draws(device, tmp_path):
    def made():
        return windows(device=device, archive_capacity=20, **SCORED)

    original, sources = made(), [Numbered(3), Numbered(5, 3)]
    with serving(tmp_path, original) as client:
        with client.writer("windows") as one, client.writer("windows") as other:
            for _ in range(12):  # the ring wraps, and so does the archive
                one.write(sources[0].chunk(11))
                other.write(sources[1].chunk(7))
        keys = client.top_priorities("windows", 300).info.key
        with client.sample("windows", 8) as batches:
            next(batches)
            batches.update_priorities(keys, np.arange(300) % 7)
        before = table_status(client, "windows")
    for _ in range(2):
        with serving(tmp_path, restored := made()) as client:
            after = table_status(client, "windows")
    counts = ["inserted_steps", "ready_steps", "served_windows", "marked_windows"]
    counts += ["archive_fill_ratio", "priority_updates", "spec_fingerprint"]
    assert [after[key] for key in counts] == [before[key] for key in counts]
    assert (len(restored), after["archive_fill_ratio"]) == (500, {"rare": 1.0})
    same(original.top_priorities(500), restored.top_priorities(500))
    for _ in range(3):
        same(original.sample(64), restored.sample(64))


@pytest.mark.parametrize("device", DEVICES)
def test_open_and_ready_paths_go_on_as_if_nothing_had_happened(device, tmp_path):
    def made():
        return PathTable("paths", whole_episodes=True, device=device)

    source, undisturbed = Numbered(4), made()
    states = [{"h": torch.full((4, 2), float(n))} for n in range(8)]
    chunks = [source.chunk(10) for _ in states]
    for columns, state in zip(chunks, states, strict=True):
        undisturbed.write(columns, state=state, version=1)
    server = Server([made()], "127.0.0.1:0", out=tmp_path)
    with Client(server.address) as client, client.writer("paths") as writer:
        for number, (columns, state) in enumerate(zip(chunks, states, strict=True)):
            writer.write(columns, state=state, version=1)
            writer.flush()
            if number in (1, 4):
                server.close()
                server = Server([made()], server.address, out=tmp_path)
        got, expected = next(client.sample("paths", length=10)), undisturbed.sample(length=10)
    server.close()
    torch.testing.assert_close(dict(got), dict(expected), check_device=False)
    torch.testing.assert_close(vars(got.info), vars(expected.info), check_device=False)


def test_the_policy_the_seeds_and_the_limiter_come_back(tmp_path):
    def made():
        return windows(min_size=20, samples_per_insert=1, tolerance=8)

    with serving(tmp_path, made()) as client:
        assert [client.publish(WEIGHTS), client.publish({"w": torch.ones(1)})] == [1, 2]
        assert client.reserve_seeds(10) == 0
        with client.writer("windows") as writer:
            writer.write(Numbered(2).chunk(18))
        with client.sample("windows", 8) as batches:
            next(batches)
    with serving(tmp_path, made()) as client:
        assert next(client.watch()) == (2, {"w": torch.ones(1)})
        assert client.reserve_seeds(1) == 10
        # With no writer: 16 draws were earned and 8 are tolerated, of which 8 have been made.
        batches = client.sample("windows", 8, timeout=0.2)
        assert [len(next(batches)["id"]) for _ in range(2)] == [8, 8]
        with pytest.raises(TimeoutError, match="samples_per_insert"):
            next(batches)
        assert "samples_per_insert" in table_status(client, "windows")["waiting_for"]


def test_writers_and_samplers_go_on_while_a_wrapping_ring_is_copied(tmp_path, monkeypatch):
    monkeypatch.setattr(frames, "FRAME_BYTES", 500)
    source, stop = Numbered(4), threading.Event()
    with serving(tmp_path, windows(capacity=2000)) as client, ThreadPoolExecutor() as pool:

        def load():
            with client.writer("windows") as writer, client.sample("windows", 4) as batches:
                while not stop.is_set():
                    writer.write(source.chunk(5))
                    next(batches)

        def counts():
            status = table_status(client, "windows")
            return np.array([status["inserted_steps"], status["sampled_steps"]])

        loading = pool.submit(load)
        eventually(lambda: counts()[0] > 3000)
        before, path = counts(), client.snapshot()
        assert (counts() > before + 200).all()
        stop.set()
        loading.result()
    for other in set((tmp_path / "snapshots").iterdir()) - {tmp_path / path}:
        other.unlink()
    with serving(tmp_path, windows(capacity=2000), writer_grace_seconds=0) as client:
        eventually(lambda: table_status(client, "windows")["ready_steps"] == 2000)
        starts, lengths, _ = stored_windows(client)
    last = starts.max() % LANE
    assert np.array_equal(starts, np.sort(source.ids(last - 499, last + 1).ravel()))
    assert np.array_equal(lengths, whole_lengths(starts, 4, last))


def test_a_timer_takes_them_and_only_the_last_few_are_kept(tmp_path):
    source = Numbered(2)
    with serving(tmp_path, windows(), snapshot_seconds=0.02, snapshots_kept=2) as client:
        writer = client.writer("windows")
        for count in range(1, 5):
            writer.write(source.chunk(5))
            eventually(lambda count=count: client.status()["snapshots"] >= count)
    assert len(list((tmp_path / "snapshots").iterdir())) == 2
    with serving(tmp_path, windows()) as client:
        assert np.array_equal(stored_windows(client)[0], every_id(source))


def test_paths_of_a_periodic_snapshot_are_counted_and_never_served_again(tmp_path):
    with serving(tmp_path, PathTable("paths")) as client:
        with client.writer("paths") as writer:
            writer.write(Numbered(2).chunk(5))
        client.snapshot()
    (tmp_path / "snapshots/000002.final.snapshot").unlink()  # as after a kill
    with serving(tmp_path, PathTable("paths")) as client:
        status = table_status(client)
    assert (status["ready_steps"], status["dropped_steps"]["server_lost"]) == (0, 10)


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        (lambda: windows(window=5), "tables.windows.window was 4 and is now 5"),
        (lambda: PathTable("windows"), "tables.windows.kind was window and is now path"),
        (lambda: PathTable("paths"), 'a table "windows", which this server lacks'),
    ],
)
def test_a_config_that_no_longer_fits_is_refused_and_nothing_is_lost(table, reason, tmp_path):
    with serving(tmp_path, windows()) as client, client.writer("windows") as writer:
        writer.write(Numbered(2).chunk(5))
    with pytest.raises(ConfigError, match=reason):
        Server([table()], "127.0.0.1:0", out=tmp_path)
    with serving(tmp_path, table := windows(alpha=0.1)):
        assert len(table) == 10


def test_a_server_with_no_folder_says_so(serve):
    with pytest.raises(MillpondError, match="start it with --out"):
        serve().snapshot()
