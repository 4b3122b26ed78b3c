"""A server that is stopped or killed under load, and started again on its folder."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import torch

from millpond import Client
from millpond_core.client.run import RunClient
from numbered import LANE, Numbered, every_id, stored_windows, whole_lengths
from service import ServerProcess
from support import WEIGHTS, eventually, run_command, table_status


@contextmanager
def under_load(address, source, served, versions):
    """A writer to both tables, a sampler of paths that publishes, and a watcher of that policy."""
    stop = threading.Event()
    with Client(address) as client, ThreadPoolExecutor() as pool:

        def write():
            with client.writer(["paths", "windows"]) as writer:
                while not stop.wait(0.005):
                    writer.write(source.chunk(10))

        def learn():
            with client.sample("paths", 80) as batches:
                for batch in batches:
                    served.append(batch["id"])
                    versions["published"].append(client.publish(WEIGHTS))

        def watch():
            versions["watched"].extend(each.version for each in client.watch())

        writing, *others = map(pool.submit, (write, learn, watch))
        try:
            yield client
        finally:
            stop.set()
            writing.result()
            client.finish()
        for each in others:
            each.result()
        with suppress(StopIteration), client.sample("paths") as rest:
            served.append(next(rest)["id"])
    for each in versions.values():
        assert each == sorted(set(each)) != []


def goes_on(served):
    count = len(served)
    eventually(lambda: len(served) > count + 20)


def test_nothing_is_lost_to_sigterm(server):
    source, served, versions = Numbered(8), [], {"published": [], "watched": []}
    with under_load(server.address, source, served, versions):
        for _ in range(2):
            goes_on(served)
            server.stop()
            server.start()
        goes_on(served)
    assert np.array_equal(np.sort(torch.cat(served)), every_id(source))
    assert versions["published"] == list(range(1, len(versions["published"]) + 1))
    with Client(server.address) as client:
        starts, lengths, _ = stored_windows(client)
    assert np.array_equal(starts, every_id(source))
    assert np.array_equal(lengths, whole_lengths(starts, 4, source.length - 1))


def test_sigkill_loses_only_what_came_after_the_snapshot_and_joins_no_gap(server):
    source, served, versions = Numbered(8), [], {"published": [], "watched": []}
    with under_load(server.address, source, served, versions) as client:
        goes_on(served)
        safe = table_status(client, "windows")["inserted_steps"] // 8
        code, output = run_command("snapshot", "--server", server.address)
        assert (code, output.strip()) == (0, str(server.folder / "snapshots/000001.snapshot"))
        goes_on(served)
        old_starts, _, old_keys = stored_windows(client)
        server.kill()
        server.start()
        goes_on(served)
        eventually(lambda: table_status(client, "windows")["ready_steps"] > len(old_keys))
    every = torch.cat(served).numpy()
    assert len(np.unique(every)) == len(every)
    with Client(server.address) as client:
        starts, lengths, keys = stored_windows(client)
        kept = np.unique(starts % LANE)
        (before_gap,) = kept[:-1][np.diff(kept) > 1]
        assert safe - 1 <= before_gap < old_starts.max() % LANE
        assert len(np.unique(starts)) == len(starts) == 8 * len(kept)
        last = np.where(starts % LANE <= before_gap, before_gap, source.length - 1)
        assert np.array_equal(lengths, whole_lengths(starts, 4, last))

        # New windows have taken the places of those that were lost, but not their keys.
        with client.sample("windows", 1) as batches:
            batches.update_priorities(old_keys, np.full(len(old_keys), 9.0))
        top = client.top_priorities("windows", len(keys), fields="id")
        raised = top["id"][top.info.priority == 9, 0].numpy()
        assert np.array_equal(np.sort(raised), old_starts[old_starts % LANE <= before_gap])
        assert table_status(client, "windows")["stale_updates"] == len(old_keys) - len(raised)


def test_a_server_killed_in_mid_snapshot_comes_back_from_the_one_before(server):
    source, snapshots = Numbered(8, width=1024), server.folder / "snapshots"
    with Client(server.address, reconnect_timeout=0) as client, ThreadPoolExecutor() as pool:
        with client.writer("windows") as writer:
            writer.write(source.chunk(50))
        client.snapshot()
        with client.writer("windows") as writer:
            for _ in range(10):
                writer.write(source.chunk(200))
        asking = pool.submit(client.snapshot)
        while not any(each.stat().st_size for each in snapshots.glob(".*.partial")):
            assert not asking.done()
            time.sleep(0.001)
        server.kill()
    assert sorted(each.name for each in snapshots.iterdir()) == [
        ".000002.snapshot.partial",
        "000001.snapshot",
    ]
    server.start()
    with Client(server.address) as client:
        assert np.array_equal(stored_windows(client)[0], np.sort(source.ids(0, 50).ravel()))
    assert [each.name for each in snapshots.iterdir()] == ["000001.snapshot"]


def test_a_full_disk_keeps_the_old_snapshot_and_the_run(launch, tmp_path):
    # The kernel refuses to write past the limit, as it does when there is no space.
    server = ServerProcess(launch, tmp_path, prefix=("prlimit", "--fsize=500000"))
    source = Numbered(8)
    with Client(server.address) as client, client.writer("windows") as writer:
        writer.write(source.chunk(10))
        writer.flush()
        client.snapshot()
        writer.write(source.chunk(5000))
        writer.flush()
        code, output = run_command("snapshot", "--server", server.address)
        assert (code, "the last one stands" in output) == (1, True)
        writer.write(source.chunk(10))
        writer.flush()
        assert len(next(client.sample("windows", 4))["id"]) == 4
        assert (client.status()["snapshots"], client.status()["failed_snapshots"]) == (1, 1)
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(60) == 1
    assert [each.name for each in (tmp_path / "snapshots").iterdir()] == ["000001.snapshot"]
    server.start()
    with Client(server.address) as client:
        assert table_status(client, "windows")["inserted_steps"] == 80


def test_two_servers_share_neither_a_folder_nor_a_port(server, tmp_path):
    config = server.folder / "tables.toml"
    code, output = run_command("replay-server", config, "--listen=127.0.0.1:0", "--out", tmp_path)
    assert (code, output) == (2, f"error: another replay server is writing to {tmp_path}\n")
    code, output = run_command("replay-server", config, "--listen", server.address)
    assert (code, f"cannot listen on {server.address}" in output) == (2, True)


def test_versions_that_were_published_ahead_are_not_given_out_again(server):
    with RunClient(server.address) as client:
        versions = [client.publish(WEIGHTS)]
        server.stop()
        versions += [client.publish_ahead(WEIGHTS, name="main") for _ in range(3)]
        server.start()
        eventually(lambda: client.status()["policy_versions"]["main"] >= 4)
        assert (versions, client.publish(WEIGHTS) > 4) == ([1, 2, 3, 4], True)
