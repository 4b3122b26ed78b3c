"""From a publish until 16 actors, each a process, have the new weights as arrays."""

import multiprocessing
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from feature_rows import Row, repeatedly

import millpond

ACTORS = 16


def actor(pipe: Any, address: str) -> None:
    with (
        millpond.Client(address, framework="numpy") as client,
        client.writer("t", lanes=1) as writer,
    ):
        while version := pipe.recv():
            newest = writer.next_policy()
            assert newest
            assert newest.version == version
            pipe.send(None)


def receiver(pipe: Any, port: int) -> None:
    with socket.create_connection(("127.0.0.1", port)) as link:
        while size := pipe.recv():
            weights = np.empty(size, np.uint8)
            assert link.recv_into(weights.data, size, socket.MSG_WAITALL) == size
            pipe.send(None)


@contextmanager
def fleet(target: Callable[..., None], argument: object) -> Iterator[list[Any]]:
    """Gives a pipe to each of the processes."""
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(ACTORS)]
    processes = [context.Process(target=target, args=(end, argument)) for _, end in pipes]
    for process in processes:
        process.start()
    try:
        yield [end for end, _ in pipes]
    finally:
        for process in processes:
            process.kill()
            process.join()


def with_millpond(megabytes: int) -> float:
    weights = {f"layer{n}": np.random.default_rng(n).random(megabytes * 12_500) for n in range(10)}
    with (
        millpond.Server([millpond.WindowTable("t", 10**5)], "127.0.0.1:0") as server,
        millpond.Client(server.address, framework="numpy") as client,
        fleet(actor, server.address) as pipes,
    ):

        def publish() -> None:
            version = client.publish(weights)
            for pipe in pipes:
                pipe.send(version)
            for pipe in pipes:
                pipe.recv()

        return repeatedly(publish, 2.0)


def with_sockets(megabytes: int) -> float:
    weights = np.random.default_rng(0).bytes(megabytes * 10**6)
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=ACTORS))
        pipes = stack.enter_context(fleet(receiver, listener.getsockname()[1]))
        links = [stack.enter_context(listener.accept()[0]) for _ in pipes]

        def publish() -> None:
            for pipe in pipes:
                pipe.send(len(weights))
            for link in links:
                link.sendall(weights)
            for pipe in pipes:
                pipe.recv()

        return repeatedly(publish, 2.0)


def rows(folder: Path, compile: bool) -> Iterator[Row]:
    for size in (1, 400):
        ours, theirs = partial(with_millpond, size), partial(with_sockets, size)
        yield Row(f"{size} MB to 16 actors", "publish", ours, "Bare TCP sockets", theirs)
