"""What the ranks compute together, and what they send each other.

Every rank must make the same calls here in the same order. With one rank they cost nothing.
"""

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed

from millpond_core.errors import RankLostError
from millpond_core.execution.inductor import untraced


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def own() -> int:
    """Returns this process's rank. Rank 0 publishes, reports and saves."""
    return distributed.get_rank() if distributed.is_initialized() else 0


def summed(tensor: Tensor) -> Tensor:
    """Adds up the ranks' tensors in place, and returns the result. A gradient step may call it."""
    if count() > 1:
        _all_reduce(tensor)
    return tensor


def largest(tensor: Tensor) -> Tensor:
    """Overwrites a tensor with the maximum over the ranks, and returns it."""
    if count() > 1:
        with noticing_a_lost_rank():
            distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
    return tensor


def total(number: float) -> float:
    return float(summed(torch.tensor(number, dtype=torch.float64))) if count() > 1 else number


def weighted_means(tensors: Sequence[Tensor], weight: Tensor | float) -> list[Tensor]:
    """Returns each tensor's mean over the ranks, in one exchange. `weight` is this rank's."""
    if count() == 1:
        return list(tensors)
    flat = torch.cat([*(each.flatten() for each in tensors), tensors[0].new_ones(1)])
    *sums, weights = summed(flat * weight).split([*(each.numel() for each in tensors), 1])
    divisor = weights.clamp(min=1)
    return [(each / divisor).view(like.shape) for each, like in zip(sums, tensors, strict=True)]


def gathered(value: Any, width: int = 1024) -> list[Any]:
    """Returns each rank's value, which must be what JSON can hold.

    That takes one exchange, unless some value has `width` bytes or more.
    """
    rows = torch.zeros(count(), width, dtype=torch.uint8)
    text = bytearray(json.dumps(value).encode()[:width])
    rows[own(), : len(text)] = torch.frombuffer(text, dtype=torch.uint8)
    if summed(rows)[:, -1].any():
        return gathered(value, 16 * width)
    return [json.loads(row.tobytes().rstrip(b"\0")) for row in rows.numpy()]


def copy_from_first(tensor: Tensor) -> Tensor:
    """Overwrites a tensor with that of rank 0, and returns it."""
    if count() > 1:
        with noticing_a_lost_rank():
            distributed.broadcast(tensor, src=0)
    return tensor


def handed_out(values: Sequence[Any] | None) -> Any:
    """Returns this rank's one of the values that rank 0 gives. The others give None.

    A value is tensors and plain values, which may be nested. No other kind of object is loaded.
    """
    if count() == 1:
        assert values
        return values[0]
    with noticing_a_lost_rank():
        if values is None:
            distributed.recv(size := torch.tensor(0), src=0)
            distributed.recv(data := torch.empty(int(size), dtype=torch.uint8), src=0)
            return torch.load(io.BytesIO(data.numpy().data), map_location="cpu", weights_only=True)
        for rank in range(1, count()):
            torch.save(values[rank], file := io.BytesIO())
            distributed.send(torch.tensor(file.tell()), dst=rank)
            distributed.send(torch.frombuffer(file.getbuffer(), dtype=torch.uint8), dst=rank)
    return values[0]


@untraced
def _all_reduce(tensor: Tensor) -> None:
    with noticing_a_lost_rank():
        distributed.all_reduce(tensor)


@contextmanager
def noticing_a_lost_rank() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise RankLostError(f"lost another rank of this learner: {error}") from None
