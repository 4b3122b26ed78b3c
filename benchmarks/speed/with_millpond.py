"""Millpond's side, with only public names and default settings."""

import itertools
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import work
from work import Figures

import millpond

TRANSPORTS = {"": True, " over gRPC": False}


def table_of(kind: str, capacity: int, device: str) -> Any:
    if kind == "paths":
        return millpond.PathTable("t", capacity, device=device)
    if kind == "steps":
        return millpond.WindowTable("t", capacity, window=1, device=device)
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
    source = itertools.cycle(work.chunks(kind))
    stored = int(capacity or work.STORED[kind])
    size = work.BATCH[kind]
    priorities = np.linspace(1, 2, size)

    def sample(batches: millpond.Sampler) -> None:
        keys = next(batches).info.key
        if kind == "vector":
            batches.update_priorities(keys, priorities)

    figures = {}
    with served("windows", stored, device) as (first_client, addresses, _):
        with first_client.writer("t") as writer:
            fill(writer, source, stored)
        for suffix in TRANSPORTS if kind == "vector" else [""]:
            with millpond.Client(addresses[0], shared_memory=TRANSPORTS[suffix]) as client:
                with client.writer("t") as writer:
                    rate = work.rate(lambda: writer.write(next(source)), work.STEPS, writer.flush)
                figures[f"{kind} insert{suffix}"] = {"": rate}
                with client.sample("t", size) as batches:
                    rate = work.rate(partial(sample, batches), size)
                figures[f"{kind} sample{suffix}"] = {"": rate}
    return figures


def paths(device: str) -> Figures:
    """Fills a table, and empties it off the clock. The first time warms it up."""
    source = itertools.cycle(work.chunks("vector"))
    stored = work.STORED["vector"]
    times = []
    with served("paths", stored, device) as (client, _, _), client.writer("t") as writer:
        for _ in range(9):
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


def adder(target: Any) -> Callable[..., None]:
    """Returns a `loops.Add` for a table or a writer."""

    def add(obs: Any, action: int, reward: float, next_obs: Any, *ends: bool) -> None:
        step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        target.add({**step, "terminated": ends[0], "truncated": ends[1]})

    return add


def add_and_sample() -> Figures:
    import loops

    table = table_of("steps", loops.CAPACITY, "cpu")
    rate = loops.add_and_sample(adder(table), partial(table.sample, loops.BATCH))
    return {"add and sample": {"": rate}}


def dqn_loop() -> Figures:
    import loops

    with (
        served("steps", loops.CAPACITY, "cpu") as (client, _, _),
        client.writer("t") as writer,
        client.sample("t", loops.BATCH) as batches,
    ):

        def sample() -> Any:
            batch = next(batches)
            obs, next_obs = batch["obs"][:, 0], batch["next_obs"][:, 0]
            return obs, batch["action"], batch["reward"], next_obs, batch["terminated"]

        return {"DQN loop": {"": loops.dqn(adder(writer), sample)}}


def train(name: str, seed: str, compile: str, until_return: str = "") -> Figures:
    """Runs a preset, or `cartpole` with a user's policy. The rate leaves out any compiling."""
    preset = "cartpole" if name == "own policy" else name
    config = tomllib.loads((resources.files("millpond") / f"presets/{preset}.toml").read_text())
    config["actor"]["compile"] = config["learners"]["main"]["compile"] = compile
    options: dict[str, Any] = {"steps": work.TRAINING_STEPS[name]}
    if until_return:
        options = {"until_return": float(until_return)}
    if name == "own policy":
        config["policy"] = {"kind": "two-towers", "normalize_reward": True}
        options["plugins"] = [str(Path(__file__).with_name("two_towers.py"))]
    with tempfile.TemporaryDirectory() as out:
        summary = millpond.train(config, seed=int(seed), out=out, progress=False, **options)
    assert summary["stopped_by"] in options
    assert (summary["execution"] == "compiled") == (compile == "true")
    return {name: {"": summary["steps_per_second"]}}


if __name__ == "__main__":
    work.run(
        {
            "serve": serve,
            "windows": windows,
            "paths": paths,
            "in-process": in_process,
            "add-and-sample": add_and_sample,
            "dqn-loop": dqn_loop,
            "train": train,
        }
    )
