"""Converts arrays, columns and batches between NumPy on the host and tensors on a device."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from millpond_core.data.arrays import Array
from millpond_core.data.batch import Batch, Column, FlatBatch
from millpond_core.data.compression import Choice, Packed, choose, pack, probe
from millpond_core.data.spec import Field, Spec
from millpond_core.data.tree import Tree, map_tree
from millpond_core.errors import ConfigError
from millpond_core.tensors.transfer import download, upload
from millpond_core.tensors.unsigned import rearranged

K = TypeVar("K")


def resolve_device(device: str | torch.device) -> torch.device:
    """Returns the device that a setting names. "auto" is CUDA where there is one.

    A GPU gets the index of this thread's current one, since other threads have their own.
    """
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError):
        resolved = None
    if resolved is None or resolved.type not in ("cpu", "cuda"):
        raise ConfigError(f'device "{device}" is not "auto", "cpu", "cuda" or "cuda:N"')
    if resolved.type == "cuda" and (resolved.index or 0) >= torch.cuda.device_count():
        raise ConfigError(
            f'device "{device}" is not here: torch sees {torch.cuda.device_count()} CUDA devices'
        )
    if resolved.type == "cuda" and resolved.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return resolved


def device_of(module: torch.nn.Module) -> torch.device:
    """Returns where a module's weights are. One that has none is on the CPU."""
    return next(module.parameters(), torch.empty(0)).device


def modules_of(network: torch.nn.Module) -> list[torch.nn.Module]:
    """Lists what `network.modules()` does, in another order and several times as quickly."""
    modules, seen = [network], {network}
    for module in modules:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                modules.append(child)
    return modules


def to_tensor(array: Array) -> Tensor:
    """Returns a tensor that shares the array's memory."""
    if array.dtype.names:  # Of the dtypes that can travel, only `BFLOAT16` is a record.
        return torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def rows_at(leaf: Tensor, index: Tensor, dim: int = 0) -> Tensor:
    """Does what `index_select` does, for any dtype."""
    return rearranged(lambda entries: entries.index_select(dim, index), leaf)


def filled_steps(steps: Tree, real: Tensor) -> Tree:
    """Flattens [T, B, ...] steps to [T * B, ...], with a copy of a real one in place of padding.

    The zeros of padding need not be in the spaces, so no network may be shown them.
    """
    flags = real.flatten()
    index = torch.arange(len(flags), device=real.device).where(flags, flags.byte().argmax())
    return map_tree(lambda leaf: rows_at(leaf.flatten(0, 1), index), steps)


def where_lanes(lanes: Tensor, these: Tree, others: Tree) -> Tree:
    """Takes the marked lanes from one tree of [B, ...] tensors, and the rest from another."""

    def choose(this: Tensor, other: Tensor) -> Tensor:
        where: Any = partial(torch.where, lanes.view(-1, *[1] * (other.ndim - 1)))
        return rearranged(where, this, other) if this.dtype == other.dtype else where(this, other)

    return map_tree(choose, these, others)


def on_host(columns: Mapping[K, Column]) -> dict[K, Array | Packed]:
    """Fetches the columns that are tensors, in one copy, and leaves the others as they are."""
    tensors = {key: each for key, each in columns.items() if isinstance(each, Tensor)}
    fetched = dict(zip(tensors, download([*tensors.values()]), strict=True))
    return {key: fetched[key] if isinstance(c, Tensor) else c for key, c in columns.items()}


def as_tensors(
    columns: Mapping[K, Column], device: torch.device, ahead: bool = False
) -> dict[K, Tensor]:
    """Returns every column as a tensor on `device`. `ahead` is passed on to `upload`."""
    if device.type == "cpu":
        return {key: to_tensor(_raw(each)) for key, each in on_host(columns).items()}
    arrays = {key: _raw(each) for key, each in columns.items() if not isinstance(each, Tensor)}
    sent = dict(zip(arrays, upload([*arrays.values()], device, ahead), strict=True))
    return {key: c.to(device) if isinstance(c, Tensor) else sent[key] for key, c in columns.items()}


def concatenate(parts: Sequence[Column]) -> Column:
    """Joins columns along their first axis. They must all have the same form."""
    first = parts[0]
    if isinstance(first, Packed):
        blocks = [each.blocks for each in parts if isinstance(each, Packed)]
        return Packed(np.concatenate(blocks), first.field)
    if isinstance(first, Tensor):
        return torch.cat([each for each in parts if isinstance(each, Tensor)])
    return np.concatenate([each for each in parts if isinstance(each, np.ndarray)])


def batch_on_device(batch: FlatBatch, device: torch.device, ahead: bool = False) -> Batch:
    """Returns the batch as its user sees it, as tensors. `ahead` is passed on to `upload`."""
    if device.type == "cpu" and batch.is_plain:
        return batch.mapped(to_tensor).nested()
    return batch.converted(lambda columns: as_tensors(columns, device, ahead)).nested()


def batch_on_host(batch: FlatBatch, compress: Choice | None) -> FlatBatch:
    """Returns the batch ready to be encoded. Fields that a GPU held raw are compressed now.

    If `compress` is None, every field is a plain array, even one that was stored compressed.
    """
    if batch.is_plain:
        return batch
    host = batch.converted(on_host)
    if compress is None:
        return host.mapped(_raw)
    fetched = {p: host.columns[p] for p, each in batch.columns.items() if isinstance(each, Tensor)}
    if not fetched:
        return host
    leading = batch.info["mask",].ndim
    fields = {path: Field(array.dtype, array.shape[leading:]) for path, array in fetched.items()}
    chosen = choose(Spec(fields), compress, lambda path: probe(fetched[path], fields[path]))
    packed = {path: Packed(pack(fetched[path], fields[path]), fields[path]) for path in chosen}
    return replace(host, columns={**host.columns, **packed})


def _raw(column: Array | Packed) -> Array:
    return column.unpacked() if isinstance(column, Packed) else column
