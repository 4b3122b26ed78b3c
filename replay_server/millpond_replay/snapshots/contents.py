"""A whole server as frames, and back."""

import time
from collections.abc import Collection, Generator, Iterator
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
from pydantic import BaseModel

from millpond_core.errors import ConfigError
from millpond_core.proto import replay_pb2 as pb
from millpond_core.spec import Field, Spec
from millpond_core.tree import Path
from millpond_replay.broker import Broker
from millpond_replay.paths.saved import PathLoader, save_paths
from millpond_replay.paths.store import PathStore
from millpond_replay.records import Published, Refusal, WriterRecord
from millpond_replay.snapshots.file import read_frames
from millpond_replay.snapshots.folder import Found
from millpond_replay.snapshots.frames import Count, Frame, Loader, SavedSpec, require
from millpond_replay.store import Store
from millpond_replay.windows.saved import WindowLoader, save_windows
from millpond_replay.windows.store import WindowStore

# The settings that shaped what a table holds. The others may change between runs.
_FIXED = {
    "path": ("kind", "gamma", "lam", "returns", "whole_episodes"),
    "window": ("kind", "capacity", "window", "scorer", "archive_capacity", "archive_fields"),
}
_BYTES, _NUMBERS = Field("uint8"), Field("float64")


class _Writer(BaseModel):
    last_stored: Count
    tables: list[str]
    refusals: list[Refusal]


class _Table(BaseModel):
    settings: dict[str, Any]
    spec: SavedSpec | None
    packed: list[tuple[Path, float]] | None  # as in `Store`


class _Server(BaseModel):
    lineage: Count
    seeds: Count
    episodes: Count
    policies: dict[str, tuple[Count, str]]  # versions and origins
    writers: dict[str, _Writer]
    last_taken: dict[str, Count]
    tables: dict[str, _Table]


def capture(broker: Broker, run: pb.Run, final: bool) -> Generator[Frame, None, None]:
    """The server as it is when the first frame is asked for. Tables may be used between frames,
    unless it is `final`.
    """
    records, stores = broker.records, [feed.store for feed in broker.feeds.values()]
    policies = dict(broker.policies)
    notes = _Server(
        lineage=records.lineage,
        seeds=broker.ledger.seeds,
        episodes=broker.episodes.count,
        policies={name: (each.version, each.origin) for name, each in policies.items()},
        writers={id: _Writer(**vars(each)) for id, each in records.writers.items()},
        last_taken=records.last_taken,
        tables={
            store.name: _Table(
                settings=store.settings.to_section(),
                spec=store.spec and SavedSpec.of(store.spec),
                packed=None if store.packed is None else [*store.packed.items()],
            )
            for store in stores
        },
    )
    # Settings come again from the learner, and a finished run may be given more steps.
    kept = pb.Run(spaces=run.spaces, fingerprint=run.fingerprint)
    if run.HasField("environment"):
        kept.environment.CopyFrom(run.environment)
    arrays: dict[Any, Any] = {
        ("run",): np.frombuffer(kept.SerializeToString(), np.uint8),
        ("returns",): np.array(broker.episodes.recent, np.float64),
    }
    for id, record in records.writers.items():
        if record.running_returns is not None:
            arrays["running", id] = record.running_returns.copy()
    with ExitStack() as stack:
        tables = {s.name: stack.enter_context(closing(_frames_of(s, final))) for s in stores}
        heads = [next(frames)._replace(table=name) for name, frames in tables.items()]
        yield Frame("server", notes.model_dump(mode="json"), arrays)
        yield from heads
        while tables:  # by turns, so that no table's writers wait for all of another table
            for name, frames in list(tables.items()):
                if (frame := next(frames, None)) is None:
                    del tables[name]
                else:
                    yield frame._replace(table=name)
    for name, policy in policies.items():
        yield Frame("policy", {"name": name}, {("bytes",): np.frombuffer(policy.weights, np.uint8)})


def restore(broker: Broker, run: pb.Run, found: Found, in_memory: Collection[str]) -> None:
    """The tables named `in_memory` are left as they are, and the others must be empty."""
    try:
        _restore(broker, run, read_frames(found.path), found.final, in_memory)
    except ConfigError as error:
        raise ConfigError(f"cannot start from {found.path}: {error}") from None
    except Exception as error:  # its checksums are right, so an older one would fare no better
        raise ConfigError(f"cannot start from {found.path}: {error!r}") from None


def _restore(
    broker: Broker, run: pb.Run, frames: Iterator[Frame], final: bool, in_memory: Collection[str]
) -> None:
    first = next(frames)
    notes, records = _Server.model_validate(first.notes), broker.records
    specs = {name: _fitting(broker, name, table) for name, table in notes.tables.items()}
    loaders: dict[str, Loader] = {}
    for frame in frames:
        if frame.kind == "policy":
            version, origin = notes.policies[name := frame.notes["name"]]
            policy = Published(version, frame.column(("bytes",), _BYTES).tobytes(), origin)
            broker.restore_policy(name, policy)
        elif frame.table in loaders:
            loaders[frame.table].load(frame)
        elif frame.table not in in_memory:
            store = broker.feeds[frame.table].store
            loaders[frame.table] = _loader(
                store, specs[frame.table], notes.tables[frame.table], frame, final
            )
    require(loaders.keys() == specs.keys() - set(in_memory), "a table is missing")
    for loader in loaders.values():
        loader.finish()

    run.MergeFromString(first.column(("run",), _BYTES).tobytes())
    broker.ledger.seeds = max(broker.ledger.seeds, notes.seeds)
    broker.episodes.extend(notes.episodes, first.column(("returns",), _NUMBERS))
    records.lineage = notes.lineage if final else records.lineage
    records.last_taken.update(notes.last_taken)
    for id, writer in notes.writers.items():
        require(set(writer.tables) <= specs.keys(), "a writer has an unknown table")
        records.writers[id] = record = WriterRecord(**vars(writer))
        if ("running", id) in first.arrays:
            record.running_returns = first.column(("running", id), _NUMBERS).copy()
    broker.await_writers(time.monotonic())


def _fitting(broker: Broker, name: str, table: _Table) -> Spec | None:
    """The table's spec, if the config still fits it."""
    cure = "give the config that it had, or another --out"
    if name not in broker.feeds:
        raise ConfigError(f'it has a table "{name}", which this server lacks: {cure}')
    store, spec = broker.feeds[name].store, table.spec.build() if table.spec else None
    now = store.settings.to_section()
    for key in _FIXED[store.settings.kind]:
        before = table.settings[key]
        if isinstance(before, dict) and isinstance(now[key], dict):
            before = now[key] | before  # a later version may have given a scorer more keys
        if before != now[key]:
            raise ConfigError(f"tables.{name}.{key} was {before} and is now {now[key]}: {cure}")
    if spec and store.spec and spec != store.spec:
        raise ConfigError(f'table "{name}" had another spec: {cure}')
    return spec


def _frames_of(store: Store, final: bool) -> Generator[Frame, None, None]:
    if isinstance(store, PathStore):
        return save_paths(store, final)
    assert isinstance(store, WindowStore)
    return save_windows(store)


def _loader(store: Store, spec: Spec | None, table: _Table, head: Frame, final: bool) -> Loader:
    if store.inserted:
        raise ConfigError(f'table "{store.name}" is not empty: give it another folder')
    if spec and table.packed is not None:
        shares = dict(table.packed)
        store.adopt(spec, lambda path: shares.get(path, 1.0))
    if isinstance(store, PathStore):
        return PathLoader(store, head, final)
    assert isinstance(store, WindowStore)
    return WindowLoader(store, head)
