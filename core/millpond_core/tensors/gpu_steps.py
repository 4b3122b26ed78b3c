"""The half of `data.placed` that needs torch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from millpond_core.data.arrays import Array, word_size
from millpond_core.tensors.transfer import bytes_of, download, upload
from millpond_core.tensors.transfer import viewed as viewed
from millpond_core.tensors.unsigned import rearranged


def fetched(tensors: Sequence[Tensor]) -> list[Array]:
    return download(tensors)


def moved(steps: Array | Tensor, device: torch.device) -> Tensor:
    return steps.to(device) if isinstance(steps, Tensor) else upload([steps], device)[0]


def picked(steps: Tensor, index: Sequence[Array]) -> Tensor:
    sent = tuple(upload(index, steps.device))
    return rearranged(lambda entries: entries[sent], steps)


def assign(steps: Tensor, index: Array, values: Tensor) -> None:
    (sent,) = upload([index], steps.device)
    rearranged(lambda old, new: old.index_copy_(0, sent, new), steps, values)


def rows_differ(these: Tensor, those: Tensor) -> Array:
    """Only the flags come to the host."""
    if not these.numel():
        return np.zeros(len(these), bool)
    row_bytes = these.nbytes // len(these)
    return download([(as_words(these, row_bytes) != as_words(those, row_bytes)).any(dim=1)])[0]


def as_words(steps: Tensor, row_bytes: int) -> Tensor:
    """Returns steps as rows of the widest integers that fit, as a view if their layout allows."""
    word = word_size(row_bytes)
    # `bytes_of` would copy a single number.
    flat = steps.as_strided([1], [1]).view(torch.uint8) if steps.numel() == 1 else bytes_of(steps)
    if flat.storage_offset() % word or flat.data_ptr() % word:
        flat = flat.clone()
    return flat.view(getattr(torch, f"int{8 * word}")).view(-1, row_bytes // word)
