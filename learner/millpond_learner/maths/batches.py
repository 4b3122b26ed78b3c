"""Cutting and joining batches."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from millpond_core.data.batch import Batch, real_steps
from millpond_core.data.tree import flatten, map_tree, nest
from millpond_core.tensors.convert import rearranged
from millpond_learner import ranks


def joined(batches: Sequence[Batch]) -> Batch:
    """Concatenates batches of single steps."""
    return _map(lambda *parts: torch.cat(parts), *batches)


def single_steps(batch: Batch) -> Batch:
    """Flattens sequences or windows to [steps, ...], and leaves their padding out."""
    shape = batch.info.mask.shape
    if len(shape) == 1:
        return batch
    index = real_steps(batch).flatten().nonzero().squeeze(1)

    def without_padding(leaf: torch.Tensor) -> torch.Tensor:
        return _select(leaf.flatten(0, 1), 0, index)

    per_step = {
        name: without_padding(value)
        for name, value in vars(batch.info).items()
        if name != "state" and getattr(value, "shape", None) == shape
    }
    return Batch(map_tree(without_padding, batch), dataclasses.replace(batch.info, **per_step))


def dealt(batch: Batch, count: int) -> list[Batch]:
    """Deals a batch of windows out into `count` batches, so that each has a mix of its sources."""
    if count == 1:
        return [batch]
    info = {name: each for name, each in vars(batch.info).items() if isinstance(each, torch.Tensor)}
    if batch.info.state is not None:
        info["state"] = batch.info.state
    places = torch.arange(len(batch.info.key), device=batch.info.key.device)
    order = (places % count).argsort(stable=True)
    hands = {
        path: _select(leaf, 0, order).tensor_split(count)
        for path, leaf in flatten({"columns": dict(batch), "info": info}).items()
    }
    trees = (nest({path: each[hand] for path, each in hands.items()}) for hand in range(count))
    return [Batch(t["columns"], dataclasses.replace(batch.info, **t["info"])) for t in trees]


def with_advantage(batch: Batch, advantage: torch.Tensor) -> Batch:
    """Returns the same batch with other advantages."""
    return Batch(dict(batch), dataclasses.replace(batch.info, advantage=advantage))


def minibatches(batch: Batch, size: int) -> Iterator[tuple[Batch, ranks.Part]]:
    """Yields every step once, shuffled, in copies of `size` steps. The last one may be short.

    A batch of sequences is cut into as many whole sequences as fit into `size`, and at least one.
    With several ranks, `size` counts the steps of them all.
    """
    mask = batch.info.mask
    axis = mask.ndim - 1
    length = mask.numel() // mask.shape[axis]
    parts = ranks.shuffled_parts(mask.shape[axis], max(size // length, 1))
    order = torch.from_numpy(np.concatenate([part.rows for part in parts])).to(mask.device)
    indices = order.split([len(part.rows) for part in parts])
    for part, index in zip(parts, indices, strict=True):
        yield rows_of(batch, index), part


def rows_of(batch: Batch, index: torch.Tensor) -> Batch:
    """Copies some of the steps, or of the sequences, of a batch from a path table."""
    axis = batch.info.mask.ndim - 1
    info = {
        name: _select(each, axis, index)
        for name, each in vars(batch.info).items()
        if each is not None and name != "state"
    }
    if (state := batch.info.state) is not None:
        info["state"] = map_tree(partial(_select, dim=0, index=index), state)
    fields = map_tree(partial(_select, dim=axis, index=index), batch)
    return Batch(fields, type(batch.info)(**info))


def _select(leaf: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    return rearranged(lambda entries: entries.index_select(dim, index), leaf)


def _map(function: Callable[..., torch.Tensor], *batches: Batch) -> Batch:
    """Applies `function` to the batches' fields, and to the tensors of their `info`."""
    infos = [
        {name: value for name, value in vars(batch.info).items() if value is not None}
        for batch in batches
    ]
    info = dataclasses.replace(batches[0].info, **map_tree(function, *infos))
    return Batch(map_tree(function, *batches), info)
