"""Calls to a server that is frozen or away. gRPC alone takes 8 s or more to notice a frozen one."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from millpond import Client, MillpondError
from numbered import Numbered
from support import WEIGHTS, eventually, table_status

WELL_BEFORE_GRPC = 4


@contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def again_and_again(call):
    while True:
        call()


CALLS = {
    "next of paths": lambda held: next(held["paths"]),
    "next of windows": lambda held: again_and_again(held["windows"].__next__),
    "next_policy": lambda held: held["writer"].next_policy(),
    "write": lambda held: again_and_again(lambda: held["writer"].write(held["source"].chunk(1))),
    "flush": lambda held: (held["writer"].write(held["source"].chunk(1)), held["writer"].flush()),
    "writer": lambda held: held["client"].writer("paths", timeout=1),
    "sample": lambda held: held["client"].sample("paths", 8, timeout=1),
    "update_priorities": lambda held: again_and_again(
        lambda: held["windows"].update_priorities(np.zeros(1 << 18, int), np.ones(1 << 18))
    ),
}


def test_every_call_to_a_frozen_server_times_out_and_can_be_made_again(server):
    def open_all():
        client, source = Client(server.address), Numbered(2)
        writer = client.writer("windows", timeout=1)
        writer.write(source.chunk(10))
        writer.flush()
        samplers = {name: client.sample(name, 4, timeout=1) for name in ("paths", "windows")}
        return {"client": client, "source": source, "writer": writer, **samplers}

    def seconds_to_time_out(name):
        started = time.monotonic()
        with pytest.raises(TimeoutError, match="within 1 s: "):
            CALLS[name](held[name])
        return time.monotonic() - started

    held = {name: open_all() for name in CALLS}
    with frozen(server), ThreadPoolExecutor(len(CALLS)) as pool:
        seconds = dict(zip(CALLS, pool.map(seconds_to_time_out, CALLS), strict=True))
    assert all(1 <= each < WELL_BEFORE_GRPC for each in seconds.values()), seconds

    held["flush"]["writer"].flush()
    assert len(next(held["next of windows"]["windows"])["id"]) == 4
    for each in held.values():
        each["client"].__exit__(Exception, None, None)


def test_a_publish_that_waits_for_the_server_holds_up_nothing_else(server):
    with ThreadPoolExecutor() as pool, Client(server.address) as client:
        client.publish(WEIGHTS)
        server.kill()
        publishing = pool.submit(client.publish, WEIGHTS)
        eventually(publishing.running)
        time.sleep(0.2)
        pool.submit(client.close).result(WELL_BEFORE_GRPC)
        with pytest.raises(MillpondError, match="this client is closed"):
            publishing.result(WELL_BEFORE_GRPC)


def test_closing_a_client_ends_its_watch_quietly(server, caplog):
    with Client(server.address) as learner, ThreadPoolExecutor() as pool:
        learner.publish(WEIGHTS)
        client, seen = Client(server.address), []
        watching = pool.submit(lambda: seen.extend(each.version for each in client.watch()))
        eventually(lambda: seen)
        client.close()
        watching.result(WELL_BEFORE_GRPC)
        assert table_status(learner)["samplers"] == 0
    assert (seen, caplog.messages) == ([1], [])
