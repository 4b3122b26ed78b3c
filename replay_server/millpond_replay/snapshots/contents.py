"""A whole server as frames, and back. The run, the records and each table save themselves.

The first frame describes the server. Then come the head of each table, the tables' other frames by
turns, and the policies.
"""

import itertools
import logging
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel

from millpond_core.data.spec import Field, Spec
from millpond_core.data.tree import KeyPath
from millpond_core.errors import ConfigError
from millpond_core.system.run_info import RunInfo
from millpond_replay.flow.broker import Broker
from millpond_replay.run.run import saved_info
from millpond_replay.snapshots.file import read_frames
from millpond_replay.snapshots.folder import Found
from millpond_replay.tables.frames import Count, Frame, Loader, require
from millpond_replay.tables.rows.stacking import Stacking, are_possible
from millpond_replay.tables.store import Store

log = logging.getLogger("millpond")

_CURE = "give the config that it had, or another --out"


class _SavedSpec(BaseModel):
    """Has the key path, dtype and shape of each field."""

    fields: list[tuple[KeyPath, str, tuple[Count, ...]]]
    state: list[tuple[KeyPath, str, tuple[Count, ...]]]

    @classmethod
    def of(cls, spec: Spec) -> Self:
        fields, state = (
            [(path, each.dtype, each.shape) for path, each in group.items()]
            for group in (spec.fields, spec.state)
        )
        return cls(fields=fields, state=state)

    def build(self) -> Spec:
        fields, state = (
            {path: Field(dtype, shape) for path, dtype, shape in group}
            for group in (self.fields, self.state)
        )
        return Spec(fields, state)


class _SavedTable(BaseModel):
    """Has what every `Store` has, whatever its kind."""

    settings: dict[str, Any]
    spec: _SavedSpec | None
    packed: list[tuple[KeyPath, float]] | None
    # The steps are saved whole. This only lets a table know its size before it has read them.
    stacks: list[tuple[KeyPath, Stacking]] = []

    @classmethod
    def of(cls, store: Store) -> Self:
        return cls(
            settings=store.settings.to_section(),
            spec=None if store.spec is None else _SavedSpec.of(store.spec),
            packed=None if store.packed is None else list(store.packed.items()),
            stacks=list(store.stacks.items()),
        )


class _SavedTables(BaseModel):
    tables: dict[str, _SavedTable]


def capture(broker: Broker, final: bool) -> Generator[Frame, None, None]:
    """Yields the server as it is when the first frame is asked for.

    The tables may be used between frames, unless the snapshot is `final`.
    """
    stores = [feed.store for feed in broker.feeds.values()]
    run, policies = broker.run.save()
    records = broker.records.save()
    tables = _SavedTables(tables={store.name: _SavedTable.of(store) for store in stores})
    notes = run.notes | records.notes | tables.model_dump(mode="json")
    with ExitStack() as stack:
        saving = {store.name: stack.enter_context(closing(store.save(final))) for store in stores}
        heads = [next(frames)._replace(table=name) for name, frames in saving.items()]
        yield Frame("server", notes, {**run.arrays, **records.arrays})
        yield from heads
        # The tables take turns, so that no table's writers wait for all of another table.
        while saving:
            for name, frames in list(saving.items()):
                if frame := next(frames, None):
                    yield frame._replace(table=name)
                else:
                    del saving[name]
    yield from policies


def restore(broker: Broker, found: Found, kept: Collection[str]) -> None:
    """Fills a new server from a snapshot, or raises `ConfigError`.

    The tables named in `kept` are left as they are, and the others must be empty.
    """
    try:
        _restore(broker, read_frames(found.path), found.final, kept)
    except ConfigError as error:
        raise ConfigError(f"cannot start from {found.path}: {error}") from None
    except Exception as error:  # Its checksums are right, so an older one would fare no better.
        raise ConfigError(f"cannot start from {found.path}: {error!r}") from None


def _restore(broker: Broker, frames: Iterator[Frame], final: bool, kept: Collection[str]) -> None:
    first = next(frames)
    tables = _SavedTables.model_validate(first.notes).tables
    dropped = broker.settings.drop_tables
    for name, saved in tables.items():
        if name in dropped:
            log.warning('leaving table "%s" out of what is restored', name)
        elif name in broker.feeds:
            _check_fit(broker.feeds[name].store, saved)
        else:
            raise ConfigError(
                f'it has a table "{name}", which this server lacks: {_CURE}. To go on without '
                f'that table and its steps, set server.drop_tables = ["{name}"]'
            )
    stores = {name: broker.feeds[name].store for name in tables if name not in (*kept, *dropped)}
    loaders, policies = _load_tables(stores, tables, frames, final)
    broker.run.restore(first, policies)
    for loader in loaders:
        loader.finish()
    broker.records.restore(first, final, tables, dropped)
    broker.writers.expect_restored()
    for feed in broker.feeds.queues.values():
        feed.note_restored()


class Outline(NamedTuple):
    """What a snapshot says of one table before its steps: its section, and its head's notes."""

    settings: dict[str, Any]
    notes: dict[str, Any]


def read_outlines(path: Path) -> dict[str, Outline]:
    """Returns the outline of each table of a snapshot."""
    with closing(read_frames(path)) as frames:
        tables = _SavedTables.model_validate(next(frames).notes).tables
        heads = itertools.islice(frames, len(tables))
        return {head.table: Outline(tables[head.table].settings, head.notes) for head in heads}


def read_run(path: Path) -> RunInfo:
    """Returns the run of a snapshot."""
    with closing(read_frames(path)) as frames:
        return saved_info(next(frames))


def fill_tables(path: Path, stores: Mapping[str, Store]) -> None:
    """Fills empty tables from a snapshot, for use with no server. Their lanes are ended."""
    frames = read_frames(path)
    tables = _SavedTables.model_validate(next(frames).notes).tables
    loaders, _ = _load_tables(stores, tables, frames, final=".final" in path.suffixes)
    for loader in loaders:
        loader.finish()
    for store in stores.values():
        for writer in list(store.open_writers()):
            store.end_writer(writer)


def _load_tables(
    stores: Mapping[str, Store],
    tables: Mapping[str, _SavedTable],
    frames: Iterable[Frame],
    final: bool,
) -> tuple[list[Loader], list[Frame]]:
    """Gives these tables their frames. Returns their loaders, and the frames of the policies."""
    loaders: dict[str, Loader] = {}
    policies = []
    for frame in frames:
        if not frame.table:
            policies.append(frame)
        elif frame.table in loaders:
            loaders[frame.table].load(frame)
        elif frame.table in stores:
            store, saved = stores[frame.table], tables[frame.table]
            _make_storage(store, saved)
            loaders[frame.table] = store.restore(frame, final)
        else:
            require(frame.table in tables, "a frame is of no table")
    require(loaders.keys() == stores.keys(), "a table is missing")
    return list(loaders.values()), policies


def _check_fit(store: Store, saved: _SavedTable) -> None:
    """Refuses a table whose settings or spec have changed in a way that its contents cannot."""
    settings = store.settings.to_section()
    # A user's kind of table may have gained a key, which had its default until then.
    defaults = {key: each.default for key, each in type(store.settings).model_fields.items()}
    for key in ("kind", *store.settings.fixed_keys):
        before, now = (defaults | saved.settings)[key], settings[key]
        if isinstance(before, dict) and isinstance(now, dict):
            before = now | before  # So may a user's scorer.
        if before != now:
            raise ConfigError(f"tables.{store.name}.{key} was {before} and is now {now}: {_CURE}")
    if saved.spec and store.spec and saved.spec.build() != store.spec:
        raise ConfigError(f'table "{store.name}" had another spec: {_CURE}')


def _make_storage(store: Store, saved: _SavedTable) -> None:
    store.prepare_to_restore()
    if saved.spec and saved.packed is not None:
        ratios = dict(saved.packed)
        spec = saved.spec.build()
        store.stacks = dict(saved.stacks)
        require(are_possible(spec, store.stacks), "a field cannot be such a stack")
        store.adopt(spec, lambda path: ratios.get(path, 1.0))
