"""Copies of marked windows, which outlive the ring. The oldest goes first."""

from collections.abc import Callable, Mapping

import numpy as np

from millpond_core.data.arrays import Array
from millpond_core.data.spec import Field
from millpond_core.data.tree import KeyPath
from millpond_replay.tables.rows.base import Backing
from millpond_replay.tables.windows.part import STEP_INFO, Part, uniform_info
from millpond_replay.tables.windows.reading import Reading
from millpond_replay.tables.windows.states import States


class Archive:
    """Windows are numbered in the order in which they were added.

    Args:
        fields: The fields of one step.
        state: The recurrent state that each window has, which may be none.
        length: The steps of a window, with its history.
        capacity: The most windows that it holds.
        backing: Where they go.

    Attributes:
        fields: The dtype and shape of one whole window of each field.
        added: How many windows have ever been added.
        oldest: The number of the oldest window that is still here.
        before_dropping: Is told what `oldest` is about to be.
    """

    def __init__(
        self,
        fields: Mapping[KeyPath, Field],
        state: Mapping[KeyPath, Field],
        length: int,
        capacity: int,
        backing: Backing,
    ) -> None:
        self.capacity = capacity
        self.added = 0
        self.oldest = 0
        self.fields = {path: Field(f.dtype, (length, *f.shape)) for path, f in fields.items()}
        self.state_fields = state
        self.before_dropping: Callable[[int], None] | None = None
        self._length = length
        self._rows = backing.rows(fields, capacity * length + 1)
        self._states = States(state, backing, capacity) if state else None
        self._info = {name: np.zeros((capacity, length), kind) for name, kind in STEP_INFO.items()}
        self._keys = np.zeros(capacity, np.int64)

    @property
    def held(self) -> int:
        return self.added - self.oldest

    def add(self, windows: Part) -> None:
        """Copies windows in, of which there may be `capacity` at most."""
        keys = windows.info["key"]
        self._drop_up_to(self.added + len(keys) - self.capacity)
        places = np.arange(self.added, self.added + len(keys)) % self.capacity
        self._rows.put(self._slots(places), windows.columns)
        if self._states:
            self._states.put(places, windows.state)
        for name, stored in self._info.items():
            stored[places] = windows.info[name]
        self._keys[places] = keys
        self.added += len(keys)

    def clear(self) -> None:
        self._drop_up_to(self.added)

    def draw(self, count: int, reading: Reading, generator: np.random.Generator) -> Part:
        """Draws windows uniformly."""
        return self.get(self.added - 1 - generator.integers(self.held, size=count), reading)

    def get(self, numbers: Array, reading: Reading) -> Part:
        """Returns the windows with these numbers."""
        places = numbers % self.capacity
        step_info = {name: stored[places] for name, stored in self._info.items()}
        return Part(
            columns=reading.gather(self._rows.get, self._slots(places), step_info["mask"]),
            state=self._states.get(places) if self._states else {},
            info=uniform_info(step_info, self._keys[places]),
        )

    def _drop_up_to(self, number: int) -> None:
        if self.before_dropping:
            self.before_dropping(number)
        self.oldest = max(self.oldest, number)

    def _slots(self, places: Array) -> Array:
        return np.asarray(places[:, None] * self._length + np.arange(1, self._length + 1))
