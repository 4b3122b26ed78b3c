"""Millpond's side."""

import itertools
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import work
from work import Figures

import millpond
from millpond.launch import process


def table_of(kind: str, capacity: int, device: str) -> Any:
    if kind == "paths":
        return millpond.PathTable("t", capacity, device=device)
    return millpond.WindowTable("t", capacity, window=work.WINDOW, alpha=work.ALPHA, device=device)


def serve(kind: str, capacity: str, device: str) -> None:
    table = table_of(kind, int(capacity), device)
    with millpond.Server([table], "127.0.0.1:0", metrics="127.0.0.1:0") as server:
        work.serve_at(f"{server.address} {server.metrics_address}")


@contextmanager
def served(kind: str, capacity: int, device: str) -> Iterator[tuple[Any, list[str], int]]:
    """A client, the addresses of the server and of its metrics, and its process."""
    with (
        work.second_process(kind, capacity, device) as (addresses, pid),
        millpond.Client(addresses.split()[0]) as client,
    ):
        yield client, addresses.split(), pid


def fill(writer: Any, source: Iterator[work.Columns], steps: int) -> None:
    for chunk in itertools.islice(source, steps // work.STEPS):
        writer.write(chunk)
    writer.flush()


def windows(kind: str, device: str, capacity: str = "") -> Figures:
    source, size = itertools.cycle(work.chunks(kind)), work.BATCH[kind]
    stored, priorities = int(capacity or work.STORED[kind]), np.linspace(1, 2, size)
    with served("windows", stored, device) as (client, _, _):
        with client.writer("t") as writer:
            fill(writer, source, stored)
            inserts = work.rate(lambda: writer.write(next(source)), work.STEPS, writer.flush)
        samples = {}
        for prefetch in (2, 8):
            with client.sample("t", size, prefetch=prefetch) as batches:

                def sample() -> None:
                    keys = next(batches).info.key
                    if kind == "vector":
                        batches.update_priorities(keys, priorities)

                samples[f"prefetch {prefetch}"] = work.rate(sample, size)
    return {f"{kind} insert": {"": inserts}, f"{kind} sample": samples}


def paths(device: str) -> Figures:
    """Fills a table, and empties it off the clock. The first time warms it up."""
    source, stored, times = itertools.cycle(work.chunks("vector")), work.STORED["vector"], []
    with served("paths", stored, device) as (client, _, _), client.writer("t") as writer:
        for _ in range(5):
            started = time.perf_counter()
            fill(writer, source, stored)
            times.append(time.perf_counter() - started)
            with client.sample("t", fields="reward") as batches:
                assert len(next(batches).info.advantage) == stored
    return {"path insert": {"": stored * len(times[1:]) / sum(times[1:])}}


def in_process(device: str) -> Figures:
    import torch

    source, size = itertools.cycle(work.chunks("vector")), work.BATCH["vector"]
    table = table_of("windows", work.STORED["vector"], device)
    for chunk in itertools.islice(source, work.STORED["vector"] // work.STEPS):
        table.write(chunk)

    def insert_and_draw() -> None:
        table.write(next(source))
        table.sample(size)

    rate = work.rate(insert_and_draw, size, torch.get_device_module(device).synchronize)
    return {"in-process draw": {"": rate}}


def train(seed: str, until_return: str = "") -> Figures:
    ending: Any = (
        {"until_return": float(until_return)} if until_return else {"steps": work.TRAINING_STEPS}
    )
    with tempfile.TemporaryDirectory() as out:
        summary = millpond.train("cartpole", seed=int(seed), out=out, progress=False, **ending)
    assert summary["stopped_by"] in ending
    return {"training": {"": summary["steps_per_second"]}}


if __name__ == "__main__":
    process.prepare(threads=1)  # as the commands do
    work.run(
        {
            "serve": serve,
            "windows": windows,
            "paths": paths,
            "in-process": in_process,
            "train": train,
        }
    )
