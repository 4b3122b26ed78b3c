"""Cutting and joining batches."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial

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


def minibatches(batch: Batch, size: int) -> Iterator[tuple[Batch, torch.Tensor]]:
    """Yields every step once, shuffled, in parts of `size` steps. The last part may be short.

    A batch of sequences is cut into as many whole sequences as fit into `size`, and at least one.
    Each part comes with its weight, which is how many steps it has that are not padding.

    With several ranks, `size` counts the steps of them all.
    A rank with no share of a part must still take the step, so it gets one row, of weight 0.
    """
    mask, state = batch.info.mask, batch.info.state
    axis = mask.ndim - 1
    length = mask.numel() // mask.shape[axis]
    steps = Batch(batch, dataclasses.replace(batch.info, state=None))
    shares = ranks.shuffled_parts(mask.shape[axis], max(size // length, 1))
    filled = [each if len(each) else each.new_zeros(1) for each in shares]
    indices = torch.cat(filled).to(mask.device).split([len(each) for each in filled])
    columns = flatten(dict(steps))
    info = {name: each for name, each in vars(steps.info).items() if each is not None}
    for share, index in zip(shares, indices, strict=True):
        part = Batch(
            nest({path: _select(each, axis, index) for path, each in columns.items()}),
            type(steps.info)(**{name: _select(each, axis, index) for name, each in info.items()}),
        )
        if state is not None:
            chosen = map_tree(partial(_select, dim=0, index=index), state)
            part.info = dataclasses.replace(part.info, state=chosen)
        yield part, part.info.mask.sum() if len(share) else torch.zeros((), device=mask.device)


def _select(leaf: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    if leaf.is_floating_point():
        return leaf.index_select(dim, index)
    return rearranged(lambda entries: entries.index_select(dim, index), leaf)


def _map(function: Callable[..., torch.Tensor], *batches: Batch) -> Batch:
    """Applies `function` to the batches' fields, and to the tensors of their `info`."""
    infos = [
        {name: value for name, value in vars(batch.info).items() if value is not None}
        for batch in batches
    ]
    info = dataclasses.replace(batches[0].info, **map_tree(function, *infos))
    return Batch(map_tree(function, *batches), info)
