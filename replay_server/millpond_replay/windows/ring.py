"""Steps in order of arrival, each linked to the next of its lane: append, and gather windows."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from millpond_core.arrays import Array, to_numpy
from millpond_core.chunk import Chunk
from millpond_core.spec import Field, Spec
from millpond_core.tree import Path
from millpond_replay.rows import PADDING, Rows, rows_of
from millpond_replay.snapshots.frames import Frame, grouped, require
from millpond_replay.windows.following import Following
from millpond_replay.windows.lanes import Lanes

_CENSORED = ("censored",)


class Ring:
    """Step number n is in slot n % capacity + 1.

    A window's first step is its oldest, so it is whole for as long as that step is here.
    """

    def __init__(self, spec: Spec, capacity: int, window: int, device: torch.device) -> None:
        self.head = 0  # the number of the next step
        self.writers: dict[Hashable, Lanes] = {}
        self._capacity, self._window, self._device = capacity, window, device
        self._following = {
            path: Following(path, base, spec.fields[path], capacity, device)
            for path, base in spec.pairs().items()
        }
        dense = {path: field for path, field in spec.fields.items() if path not in self._following}
        self._rows = Rows(dense, device, capacity + 1)
        self._links = torch.zeros(capacity + 1, dtype=torch.int32, device=device)

    @staticmethod
    def bytes_a_step(spec: Spec) -> int:
        pairs = spec.pairs()
        return 4 + sum(4 if path in pairs else field.nbytes for path, field in spec.fields.items())

    @property
    def oldest(self) -> int:
        return max(self.head - self._capacity, 0)

    def slots(self, numbers: Array) -> Array:
        return np.asarray(numbers % self._capacity + 1)

    def numbers(self, slots: Tensor) -> Tensor:
        return self.oldest + (slots - 1 - self.oldest) % self._capacity

    def append(self, writer: Hashable, chunk: Chunk) -> tuple[Array, Array]:
        """The slots that it overwrote, and those where windows start that it made ready."""
        if writer not in self.writers:
            self.writers[writer] = Lanes(chunk.lanes, self._window)
        first, steps = self.head, np.flatnonzero(chunk.real)
        slots = self.slots(np.arange(first, first + len(steps)))
        self._rows.put(slots, {p: rows_of(chunk.columns[p], steps) for p in self._rows.fields})
        for following in self._following.values():
            following.append(writer, chunk, first)
        previous, ready = self.writers[writer].add(chunk, first)
        self.head += len(steps)
        linked = previous >= self.oldest
        self._links.index_fill_(0, self._tensor(slots), PADDING)
        targets = self._tensor(slots[linked].astype(np.int32))
        self._links.index_copy_(0, self._tensor(self.slots(previous[linked])), targets)
        return slots, self._still_here(ready)

    def end_writer(self, writer: Hashable) -> Array:
        """The slots where windows start that will get no more steps."""
        for following in self._following.values():
            following.end_writer(writer, self.head)
        return self._still_here(self.writers.pop(writer).unfinished())

    def gather(self, starts: Tensor, paths: Sequence[Path]) -> tuple[dict[Path, Tensor], Tensor]:
        """Each field as [N, window, ...], and the mask."""
        hops = [starts.int()]
        for _ in range(self._window):
            hops.append(self._links.index_select(0, hops[-1]))
        slots, after = torch.stack(hops[:-1], 1), torch.stack(hops[1:], 1)
        columns = self._rows.get(slots, [path for path in paths if path in self._rows.fields])
        for path, following in self._following.items():
            if path in paths:
                base = self._rows.get(after, [following.base])[following.base]
                columns[path] = following.gather(slots, base)
        mask = slots != PADDING
        if _CENSORED in self._rows.fields:
            mask &= ~self._rows.get(slots, [_CENSORED])[_CENSORED]
        return {path: columns[path] for path in paths}, mask

    def export(self, numbers: Array, end: int) -> dict[Path, Array]:
        """Steps as they were when `end` was the head, for `load`.

        "next" is how many steps later each one's lane goes on, or 0.
        """
        slots = self._tensor(self.slots(numbers))
        after = self._links[slots].long()
        later = self.numbers(after)
        linked = (after != PADDING) & (later < end)
        tensors = grouped("fields", self._rows.get(slots, self._rows.fields))
        tensors["next",] = (later - self._tensor(numbers)) * linked
        for path, following in self._following.items():
            own = (following.has_own(slots) | ~linked).nonzero()[:, 0]
            base = self._rows.get(after[own], [following.base])[following.base]
            tensors["own", *path], tensors["values", *path] = (
                own,
                following.gather(slots[own], base),
            )
        return {path: to_numpy(tensor) for path, tensor in tensors.items()}

    def load(self, numbers: Array, frame: Frame) -> None:
        slots = self.slots(numbers)
        self._rows.put(slots, frame.columns("fields", self._rows.fields, len(slots)))
        ahead = frame.column(("next",), Field("int64"), len(slots))
        require(((ahead >= 0) & (ahead < self.head - numbers)).all(), "a step leads nowhere")
        links = np.where(ahead > 0, self.slots(numbers + ahead), PADDING).astype(np.int32)
        self._links.index_copy_(0, self._tensor(slots), self._tensor(links))
        for path, following in self._following.items():
            own = frame.column(("own", *path), Field("int64"))
            following.load(numbers[own], frame.column(("values", *path), following.field, len(own)))

    def _still_here(self, numbers: Array) -> Array:
        return self.slots(numbers[numbers >= self.oldest])

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)
