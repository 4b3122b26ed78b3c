"""The two places where Stable-Baselines3's buffer keeps its steps. Both have the same methods."""

import atexit
import hashlib
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np

from millpond_core.client.client import Client
from millpond_core.client.sampler import Sampler
from millpond_core.client.writer import Writer
from millpond_core.data.batch import Batch
from millpond_core.data.tree import Tree, flatten, map_tree
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.system.settings import DEFAULT_CHUNK_LENGTH
from millpond_replay.tables.windows.table import WindowTable

_FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
_PATIENCE_SECONDS = 60.0
_EXIT_SECONDS = 5.0


class AddressOf(str):
    """Stands for a user's client, but is saved as its address alone, with no token and no path."""

    client: Client

    def __new__(cls, client: Client) -> Self:
        address = super().__new__(cls, client.address)
        address.client = client
        return address

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return str, (str(self),)

    def __deepcopy__(self, memo: object) -> Self:
        return self


class LocalTable:
    """A table in this process."""

    def __init__(self, capacity: int, n_steps: int) -> None:
        seed = int(np.random.randint(2**31))  # The model has seeded NumPy.
        self._capacity = capacity
        self._table = WindowTable("buffer", capacity, window=n_steps, seed=seed, device="cpu")
        self.append = self._table.append
        self.end_lanes = self._table.end_writer
        self.episodes = self._table.episodes
        self.clear = self._table.clear

    def sample(self, size: int) -> Batch:
        with suppress(TimeoutError):
            return self._table.sample(size)
        self.end_lanes()  # No window is full yet, and this makes them ready as far as they go.
        return self._table.sample(size)

    def held(self) -> int:
        return len(self._table)

    def refill(self, episodes: Sequence[Tree]) -> None:
        for episode in episodes:
            self._table.write(map_tree(lambda each: each[-self._capacity :, None], episode))
            self._table.end_writer()

    def close(self) -> None:
        """Has nothing to close."""


class RemoteTable:
    """A server's table, which other writers and samplers may share."""

    def __init__(self, server: str, table: str, n_steps: int, lanes: int) -> None:
        self._server = server
        self._table = table
        self._lanes = lanes
        self._client: Client | None = None
        self._writer: Writer | None = None
        self._samplers: dict[int, Sampler] = {}  # They are by batch size.
        self._written_steps = 0
        self._closing = threading.Event()
        try:
            self._capacity: int = self._checked_settings(n_steps)["capacity"]
        except BaseException:
            self.close()
            raise

    def append(self, step: Tree) -> None:
        self._open_writer().append(step)
        self._written_steps += self._lanes

    def end_lanes(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None

    def sample(self, size: int) -> Batch:
        if size not in self._samplers:
            if not self._status()["ready_steps"]:
                self.end_lanes()  # This makes the windows ready as far as they go.
            self._samplers[size] = self._connected().sample(
                self._table, size, fields=_FIELDS, timeout=_PATIENCE_SECONDS
            )
        return next(self._samplers[size])

    def episodes(self) -> Iterable[Batch]:
        return self._connected().episodes(self._table) if self.held() else ()

    def clear(self) -> None:
        """Empties the table, unless it has had steps from anywhere else."""
        if self.held() and self._status()["inserted_steps"] != self._written_steps:
            raise ConfigError(
                f'table "{self._table}" has had steps from other writers, so this buffer does not '
                f'empty it: if those may go too, call Client.clear("{self._table}")'
            )
        self._end_streams()  # A sampler holds batches that were drawn before.
        self._connected().clear(self._table)

    def held(self) -> int:
        status = self._status()
        return int(status["open_steps"] + status["ready_steps"])

    def refill(self, episodes: Sequence[Tree]) -> None:
        """Writes the newest of the episodes that the table lacks, as far as they overwrite none."""
        room = self._capacity - self.held()
        present = set(map(_digest, self.episodes()))
        missing: list[Tree] = []
        for episode in reversed(episodes):
            if room and _digest(episode) not in present:
                missing.append(map_tree(lambda each, room=room: each[-room:, None], episode))
                room -= len(missing[-1]["reward"])
        for chunk in reversed(missing):
            self._open_writer().write(chunk)
            self._written_steps += len(chunk["reward"])
            if not (chunk["terminated"][-1] or chunk["truncated"][-1]):
                self.end_lanes()
        self.end_lanes()

    def close(self) -> None:
        """Closes what it has opened. The next use opens that again."""
        client, self._client = self._client, None
        try:
            self._end_streams()
        finally:
            self._closing.set()
            if client and not isinstance(self._server, AddressOf):
                client.close()

    def _connected(self) -> Client:
        if self._client is None:
            self._client = _client_of(self._server)
            self._close_at_exit()
        return self._client

    def _close_at_exit(self) -> None:
        """Sends a program's last steps as it ends. It waits only briefly for the server."""
        closing = self._closing = threading.Event()
        is_exiting = threading.Event()

        def close() -> None:
            closing.wait()
            atexit.unregister(wait_for_close)
            if is_exiting.is_set():
                with suppress(MillpondError, TimeoutError):
                    self.close()

        def wait_for_close() -> None:
            is_exiting.set()
            closing.set()
            closer.join(_EXIT_SECONDS)

        # Python starts no thread once it is exiting.
        closer = threading.Thread(target=close, name="millpond-buffer", daemon=True)
        closer.start()
        atexit.register(wait_for_close)

    def _checked_settings(self, n_steps: int) -> dict[str, Any]:
        settings: dict[str, Any] = self._connected().describe(self._table)["settings"]
        needed = {"kind": "window", "window": n_steps, "stride": 1, "episode_ends": "pad"}
        for key, value in (needed | {"history": 0}).items():
            if settings[key] != value:
                raise ConfigError(
                    f'with n_steps = {n_steps}, this buffer needs table "{self._table}" to have '
                    f"{key} = {value!r}, not {settings[key]!r}"
                )
        return settings

    def _status(self) -> dict[str, Any]:
        """Returns the table's status, once it has every step of this buffer's."""
        if self._writer:
            self._writer.flush()
        status: dict[str, Any] = self._connected().status()["tables"][self._table]
        return status

    def _open_writer(self) -> Writer:
        if self._writer is None:
            length = max(min(DEFAULT_CHUNK_LENGTH, self._capacity // self._lanes), 1)
            self._writer = self._connected().writer(
                self._table, chunk_length=length, timeout=_PATIENCE_SECONDS
            )
        return self._writer

    def _end_streams(self) -> None:
        self.end_lanes()
        while self._samplers:
            self._samplers.popitem()[1].close()


def _client_of(server: str) -> Client:
    if isinstance(server, AddressOf):
        return server.client
    try:
        return Client(server, framework="numpy")
    except ConfigError as error:
        raise ConfigError(
            f"{error}. A saved model has no token and no TLS settings: give those to the model, or "
            'to its load(), as replay_buffer_kwargs={"server": Client(...)}'
        ) from None


def _digest(episode: Tree) -> bytes:
    columns = flatten({name: episode[name] for name in _FIELDS})
    return hashlib.sha256(b"".join(columns[path].tobytes() for path in sorted(columns))).digest()
