"""Reverb's side. Each figure is that of its best setting.

An item is a window that was stacked beforehand, and windows do not overlap. That is Reverb's
fastest form: it stores a sixteenth of the windows that Millpond does for the same steps.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import reverb
import tensorflow as tf
import work

TABLE = "windows"


def serve(kind: str) -> None:
    table = reverb.Table(
        TABLE,
        reverb.selectors.Prioritized(work.ALPHA),
        reverb.selectors.Fifo(),
        work.STORED[kind] // work.WINDOW,
        reverb.rate_limiters.MinSize(1),
    )
    server = reverb.Server([table])
    work.serve_at(f"localhost:{server.port}")


def insert_rate(client: Any, windows: list[work.Columns], ahead: int) -> float:
    source = itertools.cycle(windows)
    with client.trajectory_writer(1, validate_items=False) as writer:

        def insert() -> None:
            for window in itertools.islice(source, 8):
                writer.append(window)
                writer.create_item(TABLE, 1.0, {n: c[-1] for n, c in writer.history.items()})
            writer.flush(block_until_num_items=ahead)

        return work.rate(insert, 8 * work.WINDOW, writer.flush)


def plain_inserter(writer: Any, windows: list[work.Columns]) -> Callable[[], None]:
    """By the older writer, which does less in Python."""
    source = itertools.cycle([list(window.values()) for window in windows])

    def insert() -> None:
        writer.append(next(source))
        writer.create_item(TABLE, 1, 1.0)

    return insert


def sample_rate(
    address: str, kind: str, example: work.Columns, streams: int, workers: int
) -> float:
    size, client = work.BATCH[kind], reverb.Client(address)

    def stream(_: Any) -> Any:
        dtypes = tuple(tf.as_dtype(each.dtype) for each in example.values())
        shapes = tuple(tf.TensorShape((1, *each.shape)) for each in example.values())
        return reverb.TrajectoryDataset(address, TABLE, dtypes, shapes, 2 * size, workers).batch(
            size
        )

    dataset = stream(0)
    if streams > 1:
        dataset = tf.data.Dataset.range(streams).interleave(
            stream, streams, num_parallel_calls=streams, deterministic=False
        )
    batches, priorities = dataset.prefetch(2).as_numpy_iterator(), np.linspace(1, 2, size).tolist()

    def sample() -> None:
        keys = next(batches).info.key.tolist()
        if kind == "vector":
            client.mutate_priorities(TABLE, dict(zip(keys, priorities, strict=True)))

    return work.rate(sample, size)


def measure(kind: str) -> work.Figures:
    windows = [
        {name: column[t : t + work.WINDOW, lane].copy() for name, column in chunk.items()}
        for chunk in work.chunks(kind)
        for t in range(0, work.LENGTH, work.WINDOW)
        for lane in range(work.LANES)
    ]
    with work.second_process(kind) as (address, _):
        client = reverb.Client(address)
        with client.writer(1, max_in_flight_items=256) as writer:
            insert = plain_inserter(writer, windows)
            for _ in range(work.STORED[kind] // work.WINDOW):
                insert()
            inserts = {"plain writer": work.rate(insert, work.WINDOW, writer.flush)}
        draw = partial(sample_rate, address, kind, windows[0])
        samples = {f"{s} streams of {w} workers": draw(s, w) for s, w in ((1, 1), (1, 2), (2, 1))}
        inserts["trajectory writer"] = insert_rate(client, windows, 256)
    return {f"{kind} insert": inserts, f"{kind} sample": samples}


if __name__ == "__main__":
    work.run({"serve": serve, "measure": measure})
