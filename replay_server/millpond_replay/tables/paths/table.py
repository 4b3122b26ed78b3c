"""The path table, as users make it."""

from collections.abc import Mapping, Sequence
from typing import Literal

import torch

from millpond_core.data.batch import Batch
from millpond_core.data.tree import Tree
from millpond_core.tensors.convert import batch_on_device
from millpond_replay.tables.arguments import as_list, declared_spec, section_of
from millpond_replay.tables.paths.reservation import PathReservation
from millpond_replay.tables.paths.settings import PathSettings
from millpond_replay.tables.paths.store import PathStore
from millpond_replay.tables.requests import Request
from millpond_replay.tables.table import Table

_DEFAULT = PathSettings()


class PathTable(Table):
    """An on-policy table: it computes advantages along each lane, and serves each step once.

    Give it to a `Server`, or use its thread-safe methods without one.

    Args:
        name: The name that clients know it by.
        capacity: The most steps that it holds. When it is full, writers wait.
        gamma: The discount, per tick.
        lam: GAE's trace decay per tick, or `{"half_life": ticks}`.
        returns: Whether value targets are the advantage plus the value, or the reward-to-go.
        whole_episodes: Keeps paths open across chunks until their episodes end.
        normalize: Standardises each batch's advantages.
        max_lag: Drops steps that are more than this many policy versions old.
        policy: The policy whose versions `max_lag` counts.
        lease_seconds: How long a writer may hold credit without using it.
        device: Where the steps are stored. "auto" is CUDA where there is one.
        compress: The fields to compress: "auto" for those where it pays, names, or None.
        spec: A nested mapping of `Field`s, for one step. By default the first chunk decides.
        state_spec: The same for one lane's recurrent state.

    Raises:
        ConfigError: An argument is wrong.
    """

    _store: PathStore

    def __init__(
        self,
        name: str,
        capacity: int = _DEFAULT.capacity,
        *,
        gamma: float = _DEFAULT.gamma,
        lam: float | Mapping[str, float] = _DEFAULT.lam,
        returns: Literal["gae", "monte_carlo"] = _DEFAULT.returns,
        whole_episodes: bool = _DEFAULT.whole_episodes,
        normalize: bool = _DEFAULT.normalize,
        max_lag: int | None = _DEFAULT.max_lag,
        policy: str = _DEFAULT.policy,
        lease_seconds: float = _DEFAULT.lease_seconds,
        device: str | torch.device = _DEFAULT.device,
        compress: str | Sequence[str] | None = _DEFAULT.compress,
        spec: Tree | None = None,
        state_spec: Tree | None = None,
    ) -> None:
        values = {
            "capacity": capacity,
            "gamma": gamma,
            "lam": lam,
            "returns": returns,
            "whole_episodes": whole_episodes,
            "normalize": normalize,
            "max_lag": max_lag,
            "policy": policy,
            "lease_seconds": lease_seconds,
            "device": str(device),
            "compress": compress,
        }
        settings = PathSettings.parse(values, section_of(name))
        declared = declared_spec(name, spec, state_spec, needs=["reward"])
        super().__init__(PathStore(name, settings, declared))

    def set_version(self, version: int) -> None:
        """Tells the table the newest policy version, and so drops the steps beyond `max_lag`.

        Args:
            version: The version that lag is counted from.
        """
        with self._lock():
            self._store.note_version(self._store.settings.policy, version)
            self._changed.notify_all()

    def sample(
        self,
        size: int | None = None,
        *,
        length: int | None = None,
        fields: str | Sequence[str] | None = None,
        device: str | torch.device | None = None,
        timeout: float | None = 0.0,
    ) -> Batch:
        """Takes the oldest steps out of the table, as one batch.

        Args:
            size: The steps in the batch. None takes all that are ready.
            length: Serves padded, time-major sequences of this length.
            fields: The dotted names, or prefixes, of the fields to return; by default all.
            device: Where the batch goes; by default the table's device.
            timeout: How many seconds to wait for another thread to write. None waits for ever.

        Returns:
            Fields of [size, ...], or of [length, size / length, ...], with a `PathInfo` as `info`.

        Raises:
            ConfigError: No such batch could ever be served.
            TimeoutError: Too few steps were ready in time.
        """
        request = Request(size, length, as_list(fields))
        target = self._device_or_own(device)
        store = self._store

        def reserve() -> PathReservation | None:
            store.check_request(request)
            reservation = store.reserve(request)
            if reservation is None and not self._stalled:
                self._stalled = True
                self._changed.notify_all()
            return reservation

        with self._lock():
            reservation = self._wait_for_batch(reserve, timeout)
            if reservation is None:
                raise TimeoutError(store.shortage(request).reason)
            try:
                batch = batch_on_device(store.gather(reservation, request), target)
            except BaseException:
                store.release(reservation)
                raise
            store.consume(reservation)
            self._stalled = False
            self._changed.notify_all()
            return batch
