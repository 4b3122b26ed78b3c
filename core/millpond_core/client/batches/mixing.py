"""Batches that have a fixed number of windows from each of several tables."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np

from millpond_core.data.arrays import BFLOAT16, Array
from millpond_core.data.batch import Batch, FlatBatch
from millpond_core.data.tree import KeyPath, dotted, flatten
from millpond_core.errors import ConfigError
from millpond_core.system.shard import MOST_SHARDS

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


def mixed(flat: Mapping[int, FlatBatch], tables: tuple[str, ...], key_step: int) -> FlatBatch:
    """Joins the tables' batches. The result has the fields that all of them have.

    Args:
        flat: The batch of each table that has a share, by the table's place in `tables`.
        tables: The names of all the tables.
        key_step: Each table's keys are put this far above those of the one before.
    """
    parts = {place: each.nested() for place, each in flat.items()}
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
