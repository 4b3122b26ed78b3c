"""The window table, as users make it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from millpond_core.data.batch import Batch, FlatBatch
from millpond_core.data.episodes import episodes_in
from millpond_core.data.field_update import FieldUpdate
from millpond_core.data.priorities import checked_update
from millpond_core.data.tree import Tree
from millpond_core.tensors.convert import batch_on_device, batch_on_host
from millpond_replay.tables.arguments import as_list, declared_spec, section_of
from millpond_replay.tables.requests import Request
from millpond_replay.tables.scorers.base import Scorer
from millpond_replay.tables.table import Table
from millpond_replay.tables.windows.settings import WindowSettings
from millpond_replay.tables.windows.store import WindowStore

_DEFAULT = WindowSettings()


class WindowTable(Table):
    """An off-policy table: a ring of steps, drawn as windows of consecutive steps of one lane.

    Give it to a `Server`, or use its thread-safe methods without one.

    Args:
        name: The name that clients know it by.
        capacity: The steps in the ring. When it is full, the oldest are overwritten.
        window: The steps in a window.
        stride: Where windows start. A number n is every nth step of an episode. With "episode" a
            window is a whole episode. With "chunk" one starts at the first step of each chunk and
            of each episode, and has the writer's recurrent state.
        episode_ends: What becomes of a window that reaches its episode's end: "pad" it with zeros,
            "drop" it, or let it "cross" into the lane's next episode.
        history: How many earlier steps of its episode come before each window.
        load: The folder or the id of a Minari dataset, which fills the table when it is first used.
        alpha: The exponent of priorities. At 0, all windows with a priority are equally likely.
        beta: The exponent of importance weights.
        min_size: How many windows must have been ready before the first batch.
        samples_per_insert: The draws that each new window earns. Samplers and writers then wait
            for each other. By default neither does.
        tolerance: How many draws either side may be ahead; by default the largest batch's size.
        scorer: Ranks and marks windows. It is a `Scorer`, a registered name, or the keys of a
            [tables.NAME.scorer] section.
        shares: The share of a batch by source: "event", or one of the scorer's marks. The ring has
            the rest. With a scorer, "event" has 1/4 by default and the archives split another 1/4.
        keep_prob: The chance that a marked window is copied into its archive.
        archive_capacity: The windows in all archives together.
        archive_fields: The fields that archives keep; by default all.
        seed: Seeds the draws.
        lease_seconds: How long a writer may hold credit without using it.
        device: Where the steps are stored. "auto" is CUDA where there is one.
        compress: The fields to compress: "auto" for those where it pays, names, or None.
        spec: A nested mapping of `Field`s, for one step. By default the first chunk decides.
        state_spec: The same for one lane's recurrent state, which `stride="chunk"` keeps.

    Raises:
        ConfigError: An argument is wrong, or a table of the declared spec would not fit in memory.
    """

    _store: WindowStore

    def __init__(
        self,
        name: str,
        capacity: int = _DEFAULT.capacity,
        *,
        window: int = _DEFAULT.window,
        stride: int | Literal["episode", "chunk"] = _DEFAULT.stride,
        episode_ends: Literal["pad", "drop", "cross"] = _DEFAULT.episode_ends,
        history: int = _DEFAULT.history,
        load: str | Path | None = _DEFAULT.load,
        alpha: float = _DEFAULT.alpha,
        beta: float = _DEFAULT.beta,
        min_size: int = _DEFAULT.min_size,
        samples_per_insert: float | None = _DEFAULT.samples_per_insert,
        tolerance: float | None = _DEFAULT.tolerance,
        scorer: Scorer | str | Mapping[str, Any] | None = _DEFAULT.scorer,
        shares: Mapping[str, float] | None = _DEFAULT.shares,
        keep_prob: float = _DEFAULT.keep_prob,
        archive_capacity: int = _DEFAULT.archive_capacity,
        archive_fields: Sequence[str] | None = _DEFAULT.archive_fields,
        seed: int | None = _DEFAULT.seed,
        lease_seconds: float = _DEFAULT.lease_seconds,
        device: str | torch.device = _DEFAULT.device,
        compress: str | Sequence[str] | None = _DEFAULT.compress,
        spec: Tree | None = None,
        state_spec: Tree | None = None,
    ) -> None:
        own_scorer = scorer if isinstance(scorer, Scorer) else None
        values = {
            "capacity": capacity,
            "window": window,
            "stride": stride,
            "episode_ends": episode_ends,
            "history": history,
            "load": str(load) if isinstance(load, Path) else load,
            "alpha": alpha,
            "beta": beta,
            "min_size": min_size,
            "samples_per_insert": samples_per_insert,
            "tolerance": tolerance,
            "scorer": None if own_scorer else scorer,
            "shares": shares,
            "keep_prob": keep_prob,
            "archive_capacity": archive_capacity,
            "archive_fields": as_list(archive_fields),
            "seed": seed,
            "lease_seconds": lease_seconds,
            "device": str(device),
            "compress": compress,
        }
        settings = WindowSettings.parse(values, section_of(name))
        declared = declared_spec(name, spec, state_spec)
        super().__init__(WindowStore(name, settings, declared, own_scorer))

    def sample(
        self,
        size: int,
        *,
        fields: str | Sequence[str] | None = None,
        shares: Mapping[str, float] | None = None,
        beta: float | None = None,
        transitions: bool = False,
        device: str | torch.device | None = None,
        timeout: float | None = 0.0,
    ) -> Batch:
        """Draws one batch, with replacement.

        Args:
            size: The windows in the batch.
            fields: The dotted names, or prefixes, of the fields to return; by default all.
            shares: Replaces the table's shares. With `{}`, all windows come from the ring.
            beta: Replaces the table's exponent of importance weights.
            transitions: As for `Client.sample`.
            device: Where the batch goes; by default the table's device.
            timeout: How many seconds to wait for another thread to write. None waits for ever.

        Returns:
            Fields of [size, history + window, ...], with a `WindowInfo` as `info`.

        Raises:
            ConfigError: No such batch could ever be served.
            TimeoutError: The table could not draw in time. The message says what it waits for.
        """
        request = Request(
            size, fields=as_list(fields), shares=shares, beta=beta, transitions=transitions
        )
        target = self._device_or_own(device)
        store = self._store
        with self._lock():
            store.check_request(request)
            self._changed.notify_all()  # The request may have raised the tolerance for writers.
            reservation = self._wait_for_batch(lambda: store.reserve(request), timeout)
            if reservation is None:
                shortage = store.shortage(request)
                raise TimeoutError(shortage and shortage.reason)
            try:
                batch = store.gather(reservation, request)
            except BaseException:
                store.release(reservation)
                raise
            store.consume(reservation)
            self._changed.notify_all()
        return batch_on_device(batch, target)

    def update_priorities(self, keys: Any, priorities: Any) -> int:
        """Gives windows new priorities.

        Args:
            keys: [N] int64, from `batch.info.key`. Of a key that is there twice, the last counts.
            priorities: [N] finite numbers from 0 up. A window of priority 0 is never drawn.

        Returns:
            How many of the keys were of windows that have left the ring. Those are ignored.

        Raises:
            MillpondError: A key or a priority is malformed. No priority is then changed.
        """
        update = checked_update(keys, priorities)
        with self._lock():
            stale = self._store.update_priorities(*update)
            self._changed.notify_all()
            return stale

    def update_fields(self, keys: Any, columns: Tree) -> int:
        """Overwrites fields of stored steps, in every window of the ring that has those steps.

        Args:
            keys: [N] int64, from `batch.info.key`.
            columns: A mapping, nested or not, of some of the table's fields to [N, window, ...]
                values. Those for padding are ignored. Where windows overlap, the last counts.

        Returns:
            How many of the keys were of windows that have left the ring. Those are ignored.

        Raises:
            MillpondError: The keys or the values do not fit the table. Nothing is then changed.
        """
        update = FieldUpdate.of(keys, columns)
        with self._lock():
            return self._store.update_fields(update)

    def episodes(self, *, fields: str | Sequence[str] | None = None) -> Iterator[Batch]:
        """Reads all that the table holds. It changes and counts nothing.

        Steps that come later are left out, as are those that are overwritten before their turn.

        Args:
            fields: As for `sample`.

        Returns:
            An iterator of each episode or part of one, oldest first, as a mapping of [T, ...] NumPy
            arrays. Its `info` has a `mask`, a `version`, a `first` and a `key` for each step.
        """
        with self._lock():
            self._store_what_fits(list(self._appended))
            pieces = self._store.episodes(as_list(fields))

        def next_piece() -> FlatBatch | None:
            with self._lock():
                piece = next(pieces, None)
                return piece and batch_on_host(piece, compress=None)

        return episodes_in(iter(next_piece, None))

    def top_priorities(self, count: int, *, fields: str | Sequence[str] | None = None) -> Batch:
        """Lists the ring's windows of highest priority. Nothing is counted or changed.

        Args:
            count: The most windows to return.
            fields: As for `sample`.

        Returns:
            A batch of [up to count, window, ...] on the table's device, highest priority first.
        """
        with self._lock():
            batch = self._store.top_priorities(Request(count, fields=as_list(fields)))
            return batch_on_device(batch, self.device)
