"""Millpond against itself: by steps stored and by writers, its answers under load, its memory."""

import argparse
import itertools
import re
import statistics
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pong
import with_millpond
import work

import millpond

ROUNDS = 3


def insert_rate(address: str, writers: str, seconds: str = "4") -> float:
    """Each writer has a thread and a connection of its own."""
    chunks, stop = work.chunks("vector"), threading.Event()

    def write(client: millpond.Client) -> None:
        with client.writer("t") as writer:
            for chunk in itertools.takewhile(lambda _: not stop.is_set(), itertools.cycle(chunks)):
                writer.write(chunk)

    with ExitStack() as stack:
        clients = [stack.enter_context(millpond.Client(address)) for _ in range(int(writers))]
        pool = stack.enter_context(ThreadPoolExecutor(len(clients)))
        stack.callback(stop.set)
        writing, readings = [pool.submit(write, client) for client in clients], []
        for pause in (2, float(seconds)):
            time.sleep(pause)
            readings.append(
                (clients[0].status()["tables"]["t"]["inserted_steps"], time.monotonic())
            )
    for each in writing:
        each.result()
    steps, elapsed = np.diff(readings, axis=0)[0]
    return float(steps / elapsed)


def by_size(device: str) -> None:
    sizes, call = (100_000, 10_000_000), partial(work.call, "with_millpond", "windows", "vector")
    rounds = [[call(device, size) for size in sizes] for _ in range(ROUNDS)]
    for name in rounds[0][0]:
        small, large = np.median([[max(e[name].values()) for e in each] for each in rounds], axis=0)
        print(f"{name}: {small:,.0f}/s at 100k steps, {large:,.0f} at 10M: {large / small:.2f}")


def by_writers_and_under_load(device: str) -> None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with with_millpond.served("windows", work.STORED["vector"], device) as (client, addresses, _):
        rounds = [
            [insert_rate(addresses[0], count) for count in ("1", "64")] for _ in range(ROUNDS)
        ]
        one, many = np.median(rounds, axis=0)
        print(f"insert: {one:,.0f} steps/s from 1 writer, {many:,.0f} from 64: {many / one:.2f}")
        asks = {
            "status": client.status,
            "metrics": lambda: opener.open(f"http://{addresses[1]}/metrics").read(),
        }
        for writers in (1, 64):
            load = [sys.executable, __file__, "load", addresses[0], str(writers), "20"]
            waits: dict[str, list[float]] = {name: [] for name in asks}
            with subprocess.Popen(load, stdout=subprocess.DEVNULL) as loading:
                while loading.poll() is None:
                    loaded = client.status()["actors"] == writers
                    for name, ask in asks.items() if loaded else ():
                        started = time.perf_counter()
                        ask()
                        waits[name].append(time.perf_counter() - started)
                    time.sleep(0.02)
            for name, each in waits.items():
                slow = 1000 * statistics.quantiles(each, n=100)[-1]
                print(f"{name} beside {writers} writers: 99% of {len(each)} within {slow:.0f} ms")


def batches_that_are_waiting(device: str) -> None:
    """Times `next` for a learner that is slower than its sampler, with very large batches."""
    source, stored = itertools.cycle(work.chunks("frames")), 8 * work.STEPS
    with with_millpond.served("windows", stored, device) as (_, addresses, _):
        for suffix, shared_memory in with_millpond.TRANSPORTS.items():
            with millpond.Client(addresses[0], shared_memory=shared_memory) as client:
                with client.writer("t") as writer:
                    with_millpond.fill(writer, source, stored)
                waits = []
                with client.sample("t", 256) as batches:
                    size = next(batches)["obs"].nbytes
                    for _ in range(20):
                        time.sleep(1)
                        # The second call comes while the first one's successor is on its way.
                        for pause in (0.02, 0):
                            started = time.perf_counter()
                            batch = next(batches)
                            waits.append(1000 * (time.perf_counter() - started))
                            del batch
                            time.sleep(pause)
            print(
                f"next() of a waiting batch of {size / 1e6:.0f} MB{suffix}: "
                f"{statistics.median(waits):.2f} ms, and {max(waits):.2f} at most; the target is 5"
            )


def resident() -> int:
    (size,) = re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(size)


def memory(kind: str, data: str, steps: str) -> float:
    """What a full table adds to a new process, over the bytes that were written to it."""
    chunks = work.chunks(data)
    with_millpond.table_of(kind, work.STEPS, "cpu").write(chunks[0])
    before, table = resident(), with_millpond.table_of(kind, int(steps), "cpu")
    for chunk in itertools.islice(itertools.cycle(chunks), count := int(steps) // work.STEPS):
        table.write(chunk)
    return (resident() - before) / (count * sum(each.nbytes for each in chunks[0].values()))


def draws_beside_copies(device: str) -> None:
    import torch

    source, size = itertools.cycle(work.chunks("frames")), work.BATCH["frames"]
    table = with_millpond.table_of("windows", work.STORED["frames"], device)
    for chunk in itertools.islice(source, work.STORED["frames"] // work.STEPS):
        table.write(chunk)
    batch = table.sample(size)["obs"]
    wait = torch.get_device_module(device).synchronize
    for target in dict.fromkeys([device, "cpu"]):
        pinned = target == "cpu" and batch.is_cuda
        copy = partial(
            torch.empty(batch.shape, dtype=batch.dtype, device=target, pin_memory=pinned).copy_,
            batch,
        )
        drawn, copied = (
            work.rate(each, batch.nbytes, wait) / 1e9
            for each in (partial(table.sample, size, device=target), copy)
        )
        print(
            f"frames from {device} to {target}: drawn at {drawn:.1f} GB/s, copied at {copied:.1f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="of the tables")
    parser.add_argument("--only-copies", action="store_true", help="only draws beside copies")
    args = parser.parse_args()
    device = args.device
    if args.only_copies:
        with pong.frames_on_disk():
            draws_beside_copies(device)
        return
    by_size(device)
    by_writers_and_under_load(device)
    with pong.frames_on_disk():
        for kind, (data, steps) in itertools.product(("windows", "paths"), work.STORED.items()):
            share = work.call("scaling", "memory", kind, data, steps)
            print(f"{kind} of {data} on the CPU take {share:.3f} times their bytes")
        batches_that_are_waiting(device)
        draws_beside_copies(device)


if __name__ == "__main__":
    commands: dict[str, Callable[..., object]] = {
        "serve": with_millpond.serve,
        "load": insert_rate,
        "memory": memory,
    }
    if commands.keys() & sys.argv[1:2]:
        work.run(commands)
    else:
        main()
