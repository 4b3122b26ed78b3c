"""Memory stays flat. Each test compares the end of its work with the end of the first fifth."""

import re
import signal
import time
from pathlib import Path

import pytest

from millpond import Client
from numbered import Numbered
from proxy import Proxy
from service import ServerProcess
from support import ENDLESS, eventually, lines_of, logged, table_status

pytestmark = pytest.mark.timeout(1200)
MOST_GROWTH = 16 << 20


def resident(pid):
    """Bytes, with those of its children."""
    own = re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return int(own) * 1024 + sum(map(resident, children))


def stays_flat(what, processes, work_a_fifth):
    sizes = []
    for _ in range(5):
        work_a_fifth()
        sizes.append([resident(each.pid) for each in processes])
    for fifths in zip(*sizes, strict=True):
        print(f"{what}: {', '.join(f'{each / 2**20:.1f}' for each in fifths)} MiB")
        assert fifths[-1] - fifths[0] < MOST_GROWTH


@pytest.mark.parametrize("paced", [True, False], ids=["actors wait", "actors run on"])
def test_with_the_learner_stopped_and_four_actors(paced, launch, tmp_path):
    unpaced = (
        "--set=tables.windows.samples_per_insert=none",
        "--set=tables.windows.tolerance=none",
    )
    config = ("cartpole",) if paced else ("cartpole-dqn", *unpaced)
    server = launch("replay-server", *config, "--listen=127.0.0.1:0", "--out", tmp_path)
    address = logged(server, r"listening on (\S+)")
    actors = [launch("actor", "--server", address) for _ in range(4)]
    learner = launch("learner", *config, *ENDLESS, "--server", address, "--out", tmp_path)
    eventually(lambda: [line for line in lines_of(tmp_path) if line["actors"] == 4])
    learner.send_signal(signal.SIGSTOP)
    with Client(address) as client:
        eventually(lambda: paced or table_status(client, "windows")["fill_ratio"] == 1)
        stays_flat("learner stopped", [server, *actors], lambda: time.sleep(15))
        assert client.status()["actors"] == 4


def test_over_100_times_the_capacity_of_inserts(launch, tmp_path):
    server = ServerProcess(launch, tmp_path, "--set=server.snapshot_seconds=1")
    source = Numbered(100, width=8)
    with Client(server.address) as client, client.writer(["paths", "windows"]) as writer:
        paths, windows = client.sample("paths", 4000), client.sample("windows", 64)

        def insert():
            for _ in range(1000):
                writer.write(source.chunk(40))
                next(paths)
                windows.update_priorities(next(windows).info.key, [2.0] * 64)

        stays_flat("inserts", [server.process], insert)
        assert table_status(client, "windows")["inserted_steps"] == 100 * 200_000


def test_over_5000_reconnects(launch, tmp_path):
    server = ServerProcess(launch, tmp_path, "--set=tables.windows.capacity=1000", "--insecure")
    source = Numbered(4)
    with Proxy(server.address) as proxy, Client(proxy.address) as client:
        writer, paths = client.writer(["paths", "windows"]), client.sample("paths", 8)

        def reconnect():
            for _ in range(1000):
                proxy.cut()
                writer.write(source.chunk(2))
                assert sorted(next(paths)["id"]) == sorted(source.ids(source.length - 2).ravel())

        stays_flat("reconnects", [server.process], reconnect)
        assert proxy.connections > 5000
