"""Many arrays between the host and a GPU in one copy, through pinned memory."""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from millpond_core.arrays import DTYPE_NAMES, DTYPES, Array, aligned, as_bytes


def upload(arrays: Sequence[Array], device: torch.device, ahead: bool = False) -> list[Tensor]:
    """Views of one buffer on the device. The copy is queued behind the device's other work.

    With `ahead` it runs beside that work instead, and only this thread waits for it.
    """
    starts = list(itertools.accumulate((aligned(each.nbytes) for each in arrays), initial=0))
    # Torch keeps pinned memory for use again, but only once the copy from it is done.
    staged = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
    host = staged.numpy()
    for array, start in zip(arrays, starts, strict=False):
        host[start : start + array.nbytes] = as_bytes(array)
    if ahead and device.type == "cuda":
        with torch.cuda.stream(stream := _side_stream(device)):
            whole = staged.to(device, non_blocking=True)
        whole.record_stream(torch.cuda.default_stream(device))
        stream.synchronize()
    else:
        whole = staged.to(device, non_blocking=True)
    return [
        whole[start : start + array.nbytes]
        .view(getattr(torch, DTYPE_NAMES[array.dtype]))
        .view(array.shape)
        for array, start in zip(arrays, starts, strict=False)
    ]


def download(tensors: Sequence[Tensor]) -> list[Array]:
    """Views of one buffer on the host. It waits for the device once."""
    if not tensors:
        return []
    # The widest go first, so that each starts at a multiple of its own width.
    order = sorted(range(len(tensors)), key=lambda each: -tensors[each].element_size())
    whole = torch.cat([_bytes_of(tensors[each]) for each in order])
    host = torch.empty(len(whole), dtype=torch.uint8, pin_memory=whole.is_cuda).copy_(whole).numpy()
    arrays, start = {}, 0
    for each in order:
        tensor = tensors[each]
        dtype = DTYPES[str(tensor.dtype).removeprefix("torch.")]
        arrays[each] = (
            host[start : (start := start + tensor.nbytes)].view(dtype).reshape(tensor.shape)
        )
    return [arrays[each] for each in range(len(tensors))]


def _bytes_of(tensor: Tensor) -> Tensor:
    if tensor.numel() <= 1:  # torch counts it as contiguous with any stride, and will not view it
        tensor = tensor.new_empty(tensor.numel()).copy_(tensor.reshape(-1))
    return tensor.contiguous().view(-1).view(torch.uint8)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
