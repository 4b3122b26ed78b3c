"""Moves many arrays between the host and a GPU at once, through pinned memory."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from millpond_core.data.arrays import DTYPE_NAMES, DTYPES, Array, aligned, as_bytes
from millpond_core.errors import MillpondError


class GpuMemoryError(MillpondError, torch.OutOfMemoryError):
    """A GPU has run out of memory."""


@contextmanager
def needing_gpu_memory(purpose: str, cure: str) -> Iterator[None]:
    """Turns torch's error for a full GPU into one that says what it was for, and what to change."""
    try:
        yield
    except GpuMemoryError:
        raise
    except torch.OutOfMemoryError as error:
        # Torch's first sentences have the sizes, and the others are advice on its allocator.
        sizes = ". ".join(str(error).split(". ")[:3])
        raise GpuMemoryError(
            f"the GPU has no memory left for {purpose}: {cure} ({sizes})"
        ) from None


def upload(arrays: Sequence[Array], device: torch.device, ahead: bool = False) -> list[Tensor]:
    """Copies arrays to a device, and returns them as views of one buffer there.

    The copy is queued behind the device's other work. With `ahead` it runs beside that work
    instead, and only this thread waits for it. Call `record_stream` before using the tensors.
    """
    starts = list(itertools.accumulate((aligned(each.nbytes) for each in arrays), initial=0))
    # Torch keeps pinned memory for use again, but only once the copy from it is done.
    staged = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
    host = staged.numpy()
    for array, start in zip(arrays, starts, strict=False):
        host[start : start + array.nbytes] = as_bytes(array)
    if ahead and device.type == "cuda":
        whole = filled_ahead(device, lambda: staged.to(device, non_blocking=True))
    else:
        whole = staged.to(device, non_blocking=True)
    return [
        viewed(whole[start : start + array.nbytes], DTYPE_NAMES[array.dtype], array.shape)
        for array, start in zip(arrays, starts, strict=False)
    ]


def filled_ahead(device: torch.device, fill: Callable[[], Tensor]) -> Tensor:
    """Runs `fill` beside a GPU's other work, and has this thread wait for it alone."""
    with torch.cuda.stream(stream := _side_stream(device)):
        filled = fill()
    stream.synchronize()
    return filled


def viewed(memory: Tensor, dtype: str, shape: Sequence[int]) -> Tensor:
    """Undoes `bytes_of`."""
    return memory.view(getattr(torch, dtype)).view(shape)


def record_stream(*tensors: Tensor) -> None:
    """Keeps what was filled ahead from being reused before this thread's stream has used it."""
    for tensor in {each.untyped_storage().data_ptr(): each for each in tensors}.values():
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns tensors of any dtype on the CPU, detached. It waits once for each device."""
    copies = [tensor.detach().to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return copies


def start_copy_to_host(tensor: Tensor) -> Tensor:
    """Returns a copy on the CPU at once. From a GPU, it is filled when the GPU gets that far."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def progress_mark(device: torch.device) -> Callable[[], bool]:
    """Returns what tells, without waiting, whether the device has done its work up to now."""
    if device.type == "cpu":
        return lambda: True
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(device))
    return event.query


def download(tensors: Sequence[Tensor]) -> list[Array]:
    """Copies tensors to the host, as views of one buffer. It waits for the device once."""
    if not tensors:
        return []
    # The widest go first, so that each starts at a multiple of its own width.
    order = sorted(range(len(tensors)), key=lambda each: -tensors[each].element_size())
    whole = torch.cat([bytes_of(tensors[each]) for each in order])
    host = torch.empty(len(whole), dtype=torch.uint8, pin_memory=whole.is_cuda).copy_(whole).numpy()
    arrays = {}
    start = 0
    for each in order:
        tensor = tensors[each]
        dtype = DTYPES[str(tensor.dtype).removeprefix("torch.")]
        arrays[each] = host[start : start + tensor.nbytes].view(dtype).reshape(tensor.shape)
        start += tensor.nbytes
    return [arrays[each] for each in range(len(tensors))]


def bytes_of(tensor: Tensor) -> Tensor:
    """Returns a tensor's bytes, as one row of uint8."""
    # Torch counts a single number as contiguous with any stride, yet will not view it as bytes.
    if tensor.numel() <= 1:
        tensor = tensor.new_empty(tensor.numel()).copy_(tensor.reshape(-1))
    return tensor.contiguous().view(-1).view(torch.uint8)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
