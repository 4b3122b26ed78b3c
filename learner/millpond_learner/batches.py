"""Cutting and joining batches."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from millpond_core.batch import Batch, real_steps
from millpond_core.tree import map_tree

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def _select(leaf: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    """`index_select`, which torch lacks for wide unsigned integers."""
    if leaf.dtype in _SIGNED:
        return leaf.view(_SIGNED[leaf.dtype]).index_select(dim, index).view(leaf.dtype)
    return leaf.index_select(dim, index)


def _map(function: Callable[..., torch.Tensor], *batches: Batch) -> Batch:
    infos = [{k: v for k, v in vars(each.info).items() if v is not None} for each in batches]
    info = dataclasses.replace(batches[0].info, **map_tree(function, *infos))
    return Batch(map_tree(function, *batches), info)


def joined(batches: Sequence[Batch]) -> Batch:
    return _map(lambda *parts: torch.cat(parts), *batches)


def single_steps(batch: Batch) -> Batch:
    """Sequences or windows as [steps, ...], without their padding."""
    shape = batch.info.mask.shape
    if len(shape) == 1:
        return batch
    index = real_steps(batch).flatten().nonzero().squeeze(1)
    notes = vars(batch.info).items()
    by_step = {k: v for k, v in notes if k != "state" and getattr(v, "shape", None) == shape}
    columns, info = (
        map_tree(lambda leaf: _select(leaf.flatten(0, 1), 0, index), tree)
        for tree in (batch, by_step)
    )
    return Batch(columns, dataclasses.replace(batch.info, **info))


def with_advantage(batch: Batch, advantage: torch.Tensor) -> Batch:
    return Batch(dict(batch), dataclasses.replace(batch.info, advantage=advantage))


def minibatches(batch: Batch, size: int) -> Iterator[Batch]:
    """Every step once, shuffled, in as many whole sequences as fit `size` if the batch has
    sequences. The last one may be short.
    """
    mask, state = batch.info.mask, batch.info.state
    axis, length = mask.ndim - 1, mask.numel() // mask.shape[-1]
    steps = Batch(batch, dataclasses.replace(batch.info, state=None))
    for index in torch.randperm(mask.shape[-1]).to(mask.device).split(max(size // length, 1)):
        part = _map(partial(_select, dim=axis, index=index), steps)
        if state is not None:
            chosen = map_tree(partial(_select, dim=0, index=index), state)
            part.info = dataclasses.replace(part.info, state=chosen)
        yield part
