"""A server whose name vanishes for a while, as a headless Service's does. It needs root."""

import sys

from deployment import output_of

# This runs with a network and an /etc/hosts of its own, so that no lookup leaves the machine.
SCENARIO = """
import sys, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from millpond import Client, PathTable, Server

TOKEN = "a-token-for-the-test-of-names"
hosts = Path("/etc/hosts")

def start():
    server = Server([PathTable("paths", device="cpu")], "127.0.0.1:7420", token=TOKEN)
    hosts.write_text("127.0.0.1 localhost replay.test\\n")
    return server

server = start()
with server, Client("replay.test:7420", token=TOKEN) as client, ThreadPoolExecutor() as pool:
    client.publish({})
    hosts.write_text("127.0.0.1 localhost\\n")
    server.close()
    publishing = pool.submit(client.publish, {})
    time.sleep(float(sys.argv[1]))
    with start():
        back_at = time.monotonic()
        publishing.result()
        print(time.monotonic() - back_at)
        client.close()
"""
ALONE = """
ip link set lo up && mount --bind hosts /etc/hosts && mount --bind resolv.conf /etc/resolv.conf &&
exec "$@"
"""


def test_a_client_is_back_within_5_seconds_of_its_server(tmp_path):
    (tmp_path / "hosts").touch()
    (tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    alone = ("unshare", "--mount", "--net", "sh", "-c", ALONE.strip(), "-")
    # After 50 s of failed lookups, gRPC on its own waits some 25 s before the next.
    assert float(output_of(*alone, sys.executable, "-c", SCENARIO, 50, cwd=tmp_path)) < 5
