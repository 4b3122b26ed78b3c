"""One stream of batches from several window tables."""

import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from millpond_core.client.frameworks import Delivery
from millpond_core.client.sampler import Sampler
from millpond_core.data.arrays import BFLOAT16, Array
from millpond_core.data.batch import Batch, FlatBatch
from millpond_core.data.field_update import FieldUpdate
from millpond_core.data.priorities import checked_update
from millpond_core.data.tree import KeyPath, Tree, dotted, flatten, nest
from millpond_core.errors import ConfigError
from millpond_core.system.shard import MOST_SHARDS, SHARD_BIT

# Algorithms take these values for granted where a field is absent, so it is filled in.
_IMPLIED = {("ticks",): np.int32(1), ("censored",): np.False_}


def split_size(shares: Mapping[str, float], size: int | None, shards: int) -> dict[str, int]:
    """Returns each table's windows in a batch. They add up to `size`."""
    are_numbers = all(isinstance(each, Real) and float(each) >= 0 for each in shares.values())
    if not (are_numbers and math.isclose(sum(shares.values()), 1, rel_tol=1e-6)):
        raise ConfigError(f"the tables' shares must be from 0 up and add up to 1, unlike {shares}")
    most = MOST_SHARDS // shards
    if size is None or len(shares) > most:
        raise ConfigError(f"a batch from several tables needs a size, and at most {most} tables")
    bounds = np.rint(size * np.cumsum([0, *shares.values()]) / sum(shares.values()))
    counts = dict(zip(shares, np.diff(bounds).astype(int).tolist(), strict=True))
    for table, count in counts.items():
        if shares[table] and not count:
            raise ConfigError(
                f'a share of {shares[table]:g} gives table "{table}" none of {size} windows: '
                "raise the share or the size"
            )
    return counts


class MixedSampler(Sampler):
    """Gives batches that each have a fixed number of windows from each table.

    A key's bits for the shard count through the shards of the first table, then of the second, and
    so on.

    Args:
        tables: The names of all the tables.
        samplers: The sampler of each table that has a share, by the table's place in `tables`.
        delivery: Makes the joined batch into the user's.
        shards: How many shards each table has.
    """

    def __init__(
        self,
        tables: Sequence[str],
        samplers: Mapping[int, Sampler],
        delivery: Delivery,
        shards: int,
    ) -> None:
        self._tables = tuple(tables)
        self._samplers = samplers
        self._delivery = delivery
        self._key_step = shards << SHARD_BIT  # Each table's keys are this far above the last's.
        self._parts: dict[int, Batch] = {}  # These outlast a `next` that times out.

    @property
    def closed(self) -> bool:
        return all(sampler.closed for sampler in self._samplers.values())

    def __next__(self) -> Batch:
        for number, sampler in self._samplers.items():
            if number not in self._parts:
                self._parts[number] = next(sampler)
        parts = self._parts
        self._parts = {}
        batch = self._delivery.make_batch(_joined(parts, self._tables, self._key_step))
        self._delivery.hand_over(batch)
        return batch

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Sends each priority to the table that its key came from."""
        keys, priorities = checked_update(keys, priorities)
        for sampler, rows, own_keys in self._by_table(keys):
            sampler.update_priorities(own_keys, priorities[rows])

    def update_fields(self, keys: Any, columns: Tree) -> int:
        """Sends each window's values to its table. Returns how many of the windows had gone."""
        update = FieldUpdate.of(keys, columns)
        applied = 0
        for sampler, rows, own_keys in self._by_table(update.keys):
            values = nest({path: each[rows] for path, each in update.columns.items()})
            applied += len(own_keys) - sampler.update_fields(own_keys, values)
        return len(update.keys) - applied

    def close(self) -> None:
        for sampler in self._samplers.values():
            sampler.close()

    def _by_table(self, keys: Array) -> Iterator[tuple[Sampler, Array, Array]]:
        """Yields each table's sampler, with a mask of its keys, and those as it knows them."""
        for number, sampler in self._samplers.items():
            rows = keys // self._key_step == number
            if rows.any():
                yield sampler, rows, keys[rows] - number * self._key_step


def _joined(parts: Mapping[int, Batch], tables: tuple[str, ...], key_step: int) -> FlatBatch:
    """Joins the tables' batches. The result has the fields that all of them have."""
    names = [tables[number] for number in parts]
    lengths = [part.info.mask.shape[1] for part in parts.values()]
    if len(set(lengths)) > 1:
        raise _misfit("windows of one length", names, lengths)
    sources = tuple(dict.fromkeys(name for part in parts.values() for name in part.info.sources))
    info = [_info_of(part, number, sources, key_step) for number, part in parts.items()]

    states = [{} if p.info.state is None else flatten(p.info.state) for p in parts.values()]
    if any(each.keys() != states[0].keys() for each in states):
        raise _misfit("the same recurrent state", names, [[*map(dotted, s)] for s in states])

    columns = [flatten(dict(part)) for part in parts.values()]
    for path, value in _IMPLIED.items():
        if any(path in each for each in columns):
            for each, part in zip(columns, parts.values(), strict=True):
                each.setdefault(path, np.where(part.info.mask, value, value.dtype.type(0)))
    fields, state, joined_info = (_shared(group, names) for group in (columns, states, info))
    return FlatBatch(fields, state, joined_info, sources, tables)


def _info_of(
    part: Batch, number: int, sources: tuple[str, ...], key_step: int
) -> dict[KeyPath, Array]:
    """Returns the arrays of one table's info, as they are in the joined batch."""
    info = {name: each for name, each in vars(part.info).items() if isinstance(each, np.ndarray)}
    info.pop("state", None)
    info["table"] = np.full(len(part.info.key), number)
    info["key"] = part.info.key + number * key_step
    info["source"] = np.array([sources.index(each) for each in part.info.sources])[part.info.source]
    return {(name,): each for name, each in info.items()}


def _shared(groups: list[dict[KeyPath, Array]], tables: list[str]) -> dict[KeyPath, Array]:
    """Joins the arrays that every group has. Where floats or integers differ, the widest wins."""
    joined = {}
    for path in groups[0]:
        if all(path in group for group in groups):
            arrays = [group[path] for group in groups]
            if path == ("raw_reward",):  # One table's scores may be whole numbers.
                arrays = [each.astype(np.result_type(*arrays)) for each in arrays]
            if len({(each.dtype.kind, each.shape[1:]) for each in arrays}) > 1:
                kinds = [f"{_dtype_of(each)}{list(each.shape[1:])}" for each in arrays]
                raise _misfit(f'the same kind of "{dotted(path)}"', tables, kinds)
            joined[path] = np.concatenate(arrays)
    return joined


def _dtype_of(array: Array) -> str:
    return "bfloat16" if array.dtype == BFLOAT16 else str(array.dtype)


def _misfit(need: str, tables: Sequence[str], found: Sequence[object]) -> ConfigError:
    each = ", ".join(f'"{table}" has {value}' for table, value in zip(tables, found, strict=True))
    return ConfigError(f"tables that share a batch need {need}, but {each}")
