"""Cutting and joining batches."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import torch

from millpond_core.data.batch import Batch, PathInfo, real_steps
from millpond_core.data.tree import flatten, map_tree
from millpond_core.tensors.convert import rows_at
from millpond_learner import ranks


def joined(batches: Sequence[Batch]) -> Batch:
    """Concatenates batches of single steps."""
    return _map(lambda *parts: torch.cat(parts), *batches)


def whole_steps(batch: Batch) -> Batch:
    """Returns the steps that have all their fields, which of transitions are only the first."""
    shape = batch.info.mask.shape
    if all(leaf.shape[: len(shape)] == shape for leaf in flatten(batch).values()):
        return batch
    return _map_steps(batch, lambda leaf: leaf[:, :1])


def flattened(batch: Batch) -> Batch:
    """Flattens sequences or windows to [steps, ...], with their padding."""
    return _map_steps(batch, lambda leaf: leaf.flatten(0, 1))


def single_steps(batch: Batch) -> Batch:
    """Flattens sequences or windows, and leaves their padding out. That waits for a GPU."""
    if batch.info.mask.ndim == 1:
        return batch
    index = real_steps(batch).flatten().nonzero().squeeze(1)
    return _map_steps(batch, lambda leaf: rows_at(leaf.flatten(0, 1), index))


def with_advantage(batch: Batch, advantage: torch.Tensor) -> Batch:
    """Returns the same batch with other advantages."""
    return Batch(dict(batch), dataclasses.replace(batch.info, advantage=advantage))


def shuffled_minibatches(mask: torch.Tensor, size: int, epochs: int) -> torch.Tensor:
    """Returns the rows of each minibatch of each epoch, [minibatches, rows], for `minibatch`.

    A batch of sequences is cut into as many whole sequences as fit into `size`, and at least one.
    With several ranks, `size` counts the steps of them all, and each rank shuffles its own rows.
    An epoch's last minibatch may be short, and is then filled up with -1.
    """
    rows = mask.shape[-1]
    length = mask.numel() // rows
    width = min(math.ceil(max(size // length, 1) / ranks.count()), rows)
    orders = torch.stack([torch.randperm(rows) for _ in range(epochs)])
    filled = torch.nn.functional.pad(orders, (0, -rows % width), value=-1)
    return filled.view(-1, width).to(mask.device, non_blocking=True)


def minibatch(batch: Batch, rows: torch.Tensor) -> Batch:
    """Copies some steps, sequences or windows. A row of -1 gets a masked copy of the first."""
    is_given = rows >= 0
    index = rows.where(is_given, rows[:1])
    mask = batch.info.mask
    # Sequences of paths are time-major, and windows are not.
    axis = mask.ndim - 1 if isinstance(batch.info, PathInfo) else 0
    info = {
        name: rows_at(each, index, axis) if isinstance(each, torch.Tensor) else each
        for name, each in vars(batch.info).items()
        if name != "state"
    }
    if (state := batch.info.state) is not None:
        info["state"] = map_tree(lambda leaf: rows_at(leaf, index), state)
    info["mask"] &= is_given.view(-1, *[1] * (mask.ndim - 1 - axis))
    return Batch(map_tree(lambda leaf: rows_at(leaf, index, axis), batch), type(batch.info)(**info))


def _map_steps(batch: Batch, function: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
    """Applies `function` to every [T, B, ...] tensor of a batch. Single steps stay as they are."""
    shape = batch.info.mask.shape
    if len(shape) == 1:
        return batch
    per_step = {
        name: function(value)
        for name, value in vars(batch.info).items()
        if name != "state" and getattr(value, "shape", None) == shape
    }
    return Batch(map_tree(function, batch), dataclasses.replace(batch.info, **per_step))


def _map(function: Callable[..., torch.Tensor], *batches: Batch) -> Batch:
    """Applies `function` to the batches' fields, and to the tensors of their `info`."""
    infos = [
        {name: value for name, value in vars(batch.info).items() if value is not None}
        for batch in batches
    ]
    info = dataclasses.replace(batches[0].info, **map_tree(function, *infos))
    return Batch(map_tree(function, *batches), info)
