"""The client in a forked child, and on other systems than Linux."""

import subprocess
import sys

import pytest

from millpond import WindowTable
from support import WEIGHTS

FORKS = """
import os, sys
import millpond

client = millpond.Client(sys.argv[1], framework="numpy")
writer = client.writer("w")
step = lambda number: {"id": number, "terminated": False, "truncated": False}
writer.add(step(0))
writer.flush()
sampler, watcher = client.sample("w", 1), client.watch(timeout=5)
keys = next(sampler).info.key
writer.add(step(1))
uses = [
    lambda: writer.add(step(100)), writer.flush, writer.next_policy, lambda: next(sampler),
    lambda: sampler.update_priorities(keys, [0.0]), lambda: next(watcher), client.status,
    lambda: client.publish({}), lambda: client.writer("w"),
]
if not (child := os.fork()):
    refused = 0
    for use in uses:
        try:
            use()
        except millpond.MillpondError as error:
            refused += "forked child" in str(error)
    for each in (writer, sampler, client):
        each.close()
    os._exit(len(uses) - refused)
assert os.waitpid(child, 0)[1] == 0
writer.add(step(2))
next(sampler)
client.close()
"""

ELSEWHERE = """
import ctypes, os, select, signal, socket, sys
import enum, grpc, numpy as np, pydantic.main, safetensors.numpy, ssl, tempfile, uuid

sys.platform = sys.argv[2]
lacking = {os: ["sched_getaffinity", "sched_getscheduler", "memfd_create"], select: ["epoll"]}
lacking[socket] = ["SOCK_NONBLOCK", "MSG_NOSIGNAL"]
if sys.platform == "win32":
    sys.modules["fcntl"] = sys.modules["resource"] = ctypes.PyDLL = None
    lacking[os] += ["fork", "register_at_fork", "getuid", "sysconf"]
    lacking[select] += ["poll"]
    lacking[socket] += ["AF_UNIX", "send_fds", "recv_fds"]
    lacking[signal] = ["SIGHUP", "SIGKILL", "pthread_sigmask"]
    signal.Signals = enum.IntEnum("Signals", {"SIGINT": 2, "SIGTERM": 15})
for module, names in lacking.items():
    for name in names:
        vars(module).pop(name, None)
import millpond

with millpond.Client(sys.argv[1], framework="numpy") as client:
    with client.writer("w") as writer:
        writer.add({"id": 7, "terminated": True, "truncated": False})
    assert next(client.sample("w", 1))["id"].item() == 7
    client.publish({"w": np.zeros(1)})
"""


def test_a_forked_child_is_refused_and_costs_its_parent_nothing(serve):
    client = serve(WindowTable("w", 100))
    client.publish(WEIGHTS)
    subprocess.run([sys.executable, "-c", FORKS, client.server.address], check=True, timeout=100)
    assert [each["id"].tolist() for each in client.episodes("w")] == [[0, 1, 2]]


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_the_client_needs_nothing_that_another_system_lacks(platform, serve):
    """It runs on Linux, with what the other system lacks taken out of the standard library."""
    address = serve(WindowTable("w", 100)).server.address
    subprocess.run([sys.executable, "-c", ELSEWHERE, address, platform], check=True, timeout=100)
