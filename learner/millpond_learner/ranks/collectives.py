"""The ranks of one learner, which train copies of one policy on parts of each batch.

Every rank must make the same calls here in the same order. With one rank they cost nothing.
"""

import io
import json
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import timedelta
from threading import Thread
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from millpond_core.errors import ConfigError, RankLostError
from millpond_core.execution.inductor import untraced
from millpond_learner.settings import LocalRank

# The other ranks wait for the first while it waits for actors. One that dies is noticed at once.
_PATIENCE = timedelta(days=1)
_LOOPBACK = "127.0.0.1"


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def own() -> int:
    """Returns this process's rank. Rank 0 publishes, reports and saves."""
    return distributed.get_rank() if distributed.is_initialized() else 0


@contextmanager
def joined(device: str, local: LocalRank | None) -> Iterator[None]:
    """Joins the ranks that torchrun or `train` has started, if there are any."""
    if local is None and int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    backend = "gloo"
    if device != "cpu" and torch.cuda.is_available():
        _take_a_card(device, local.rank if local else int(os.environ.get("LOCAL_RANK", 0)))
        backend = "cpu:gloo,cuda:nccl"

    def meet() -> None:
        store, rank, size = _meet_locally(local) if local else _meet_under_torchrun()
        distributed.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE
        )

    with _noticing_a_lost_rank():
        _interruptibly(meet)
    try:
        yield
    finally:
        with suppress(RuntimeError):
            distributed.destroy_process_group()


def summed(tensor: Tensor) -> Tensor:
    """Adds up the ranks' tensors in place, and returns the result. A gradient step may call it."""
    if count() > 1:
        _all_reduce(tensor)
    return tensor


def largest(tensor: Tensor) -> Tensor:
    """Overwrites a tensor with the maximum over the ranks, and returns it."""
    if count() > 1:
        with _noticing_a_lost_rank():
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
        with _noticing_a_lost_rank():
            distributed.broadcast(tensor, src=0)
    return tensor


def handed_out(values: Sequence[Any] | None) -> Any:
    """Returns this rank's one of the values that rank 0 gives. The others give None.

    A value is tensors and plain values, which may be nested. No other kind of object is loaded.
    """
    if count() == 1:
        assert values
        return values[0]
    with _noticing_a_lost_rank():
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
    with _noticing_a_lost_rank():
        distributed.all_reduce(tensor)


def _take_a_card(device: str, local_rank: int) -> None:
    """Makes "auto" and "cuda" mean the card that goes with this rank's place on its machine."""
    if ":" in device:
        raise ConfigError(f'each rank needs a card of its own: set device = "cuda", not "{device}"')
    if local_rank >= (cards := torch.cuda.device_count()):
        raise ConfigError(
            f"each rank needs a card of its own, and this machine has {cards}: start fewer ranks, "
            'or set the learner\'s device to "cpu"'
        )
    torch.cuda.set_device(local_rank)


def _meet_under_torchrun() -> tuple[Any, int, int]:
    store, rank, size = next(rendezvous("env://", timeout=_PATIENCE))
    # torchrun's store outlives a restart, with the addresses of the ranks that died in it.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return PrefixStore(f"attempt-{attempt}", store), rank, size


def _meet_locally(local: LocalRank) -> tuple[Any, int, int]:
    """Listens on loopback alone, where torch by itself would listen on every address."""
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    is_first = local.rank == 0
    listener = socket.create_server((_LOOPBACK, local.port)).detach() if is_first else None
    store = TCPStore(
        _LOOPBACK, local.port, local.total, is_first, _PATIENCE, master_listen_fd=listener
    )
    return store, local.rank, local.total


def _interruptibly(work: Callable[[], None]) -> None:
    """Runs a long call of torch's on a thread, since this one must be able to take a signal."""
    done: Future[None] = Future()

    def run() -> None:
        try:
            work()
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    Thread(target=run, name="millpond-ranks", daemon=True).start()
    while True:
        with suppress(TimeoutError):
            return done.result(timeout=0.1)


@contextmanager
def _noticing_a_lost_rank() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise RankLostError(f"lost another rank of this learner: {error}") from None
