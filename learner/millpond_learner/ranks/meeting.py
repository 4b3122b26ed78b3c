"""How the ranks find each other, when they start and after each restart."""

import logging
import os
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from threading import Thread
from typing import NamedTuple, TypeVar

import torch
from torch import distributed
from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from millpond_core.errors import ConfigError, RankLostError
from millpond_learner.ranks.collectives import noticing_a_lost_rank
from millpond_learner.ranks.heartbeat import RankHeartbeat
from millpond_learner.settings import LocalRank

log = logging.getLogger("millpond")

T = TypeVar("T")

FIRST_START_SECONDS = 600.0
"""How long a rank waits for the others to start, which is slow from a cold network disk."""
RESTART_SECONDS = 30.0
"""How long it waits for them after a restart, and for their connections once all are there."""

# A collective may wait as long as the actors take. It is the heartbeat that finds a lost rank.
_PATIENCE = timedelta(days=365)
_POLL_SECONDS = 0.1
_LOOPBACK = "127.0.0.1"


class _Place(NamedTuple):
    """A rank, with the store through which it tells the others its address."""

    store: Store
    rank: int
    total: int


@contextmanager
def joined(device: str, local: LocalRank | None) -> Iterator[None]:
    """Joins the ranks that torchrun or `train` has started, if there are any.

    Raises:
        RankLostError: Another rank did not come, or was lost while the block ran.
    """
    if local is None and int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    backend = "gloo"
    if device != "cpu" and torch.cuda.is_available():
        _take_a_card(device, local.rank if local else int(os.environ.get("LOCAL_RANK", 0)))
        backend = "cpu:gloo,cuda:nccl"

    log.info("waiting for the other ranks")
    is_a_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    meet = partial(_meet_locally, local) if local else _meet_under_torchrun
    place = _within(RESTART_SECONDS if is_a_restart else FIRST_START_SECONDS, meet)

    def connect() -> RankHeartbeat:
        distributed.init_process_group(
            backend, store=place.store, rank=place.rank, world_size=place.total, timeout=_PATIENCE
        )
        return RankHeartbeat()

    heartbeat = _within(RESTART_SECONDS, connect)
    try:
        with heartbeat:
            yield
    finally:
        with suppress(RuntimeError):
            distributed.destroy_process_group()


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


def _meet_under_torchrun() -> _Place:
    """Agrees on a new prefix for keys, since torchrun's store keeps the addresses of dead ranks.

    torchrun's count of restarts cannot be that prefix, because each machine has its own.
    """
    store, rank, total = next(rendezvous("env://", timeout=_PATIENCE))
    store = PrefixStore("millpond", store)
    attempt = _call_the_roll(store, total) if rank == 0 else _answer_the_roll(store, rank)
    return _Place(PrefixStore(attempt, store), rank, total)


def _call_the_roll(store: Store, total: int) -> str:
    """Names a new attempt, and lists the processes that answer to it. Returns its name."""
    attempt = uuid.uuid4().hex
    store.set("attempt", attempt)
    answers = [store.get(f"{attempt}/answer/{rank}").decode() for rank in range(1, total)]
    store.set(f"{attempt}/present", " ".join(answers))
    return attempt


def _answer_the_roll(store: Store, rank: int) -> str:
    """Answers the newest attempt until one lists this process, as only a live rank 0 can do."""
    process = uuid.uuid4().hex
    while True:
        attempt = store.get("attempt").decode()
        store.set(f"{attempt}/answer/{rank}", process)
        present = f"{attempt}/present"
        if store.check([present]) and process in store.get(present).decode():
            return attempt
        time.sleep(_POLL_SECONDS)


def _meet_locally(local: LocalRank) -> _Place:
    """Listens on loopback alone, where torch by itself would listen on every address."""
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    is_first = local.rank == 0
    listener = socket.create_server((_LOOPBACK, local.port)).detach() if is_first else None
    store = TCPStore(
        _LOOPBACK, local.port, local.total, is_first, _PATIENCE, master_listen_fd=listener
    )
    return _Place(store, local.rank, local.total)


def _within(seconds: float, work: Callable[[], T]) -> T:
    """Waits for the other ranks on a thread, since torch's waits cannot take a signal."""
    done: Future[T] = Future()

    def run() -> None:
        try:
            with noticing_a_lost_rank():
                done.set_result(work())
        except Exception as error:
            done.set_exception(error)

    Thread(target=run, name="millpond-meeting", daemon=True).start()
    deadline = time.monotonic() + seconds
    while not wait([done], _POLL_SECONDS).done:
        if time.monotonic() > deadline:
            raise RankLostError(
                f"the other ranks of this learner did not all join it within {seconds:g} s: look "
                "at their logs, and check that the machines can reach each other on every port"
            )
    return done.result()
