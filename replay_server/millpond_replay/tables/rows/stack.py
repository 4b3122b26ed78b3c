"""A stack of frames on a GPU, of which most steps store only the oldest frame."""

import numpy as np
from torch import Tensor

from millpond_core.data.arrays import Array
from millpond_core.data.chunk import Chunk, Sparse
from millpond_core.data.placed import Placed, rows_differ
from millpond_core.data.spec import Field
from millpond_core.data.tree import KeyPath
from millpond_core.tensors.kernel import kernel
from millpond_core.tensors.unsigned import rearranged
from millpond_replay.tables.rows.base import PADDING, Backing, Rows
from millpond_replay.tables.rows.next_field import Overlap
from millpond_replay.tables.rows.stacking import Stacking


class Stack(Overlap):
    """Holds a step's later frames where they are not the following step's earlier ones.

    The table's rows hold each step's first frame, under the field's key path.

    Attributes:
        frame: The dtype and shape of one frame.
    """

    def __init__(
        self, path: KeyPath, field: Field, stacking: Stacking, backing: Backing, capacity: int
    ) -> None:
        self.frame = stacking.frame_of(field)
        self._field = field
        self._stacking = stacking
        super().__init__(path, self.frame, stacking.frames - 1, backing, capacity, capacity + 1)
        # The loop is compiled now, so that the first draw does not wait for that.
        _locate(self._own_rows, np.zeros(1, np.int32), np.zeros(0, np.int64), stacking.frames)

    def pair_in(self, chunk: Chunk) -> tuple[Placed, Sparse]:
        frames = self._stacking.split(chunk.columns[self.path], self._field)
        return frames[:, :, :-1], Sparse.between(frames[:, :, :-1], frames[:, :, 1:])

    def first_frames(self, steps: Placed) -> Placed:
        """Returns what the table's rows hold of these [N, ...] steps."""
        return self._stacking.split(steps, self._field)[:, 0]

    def later_frames(self, steps: Placed) -> Placed:
        """Returns the rest of these [N, ...] steps, for `put_own`."""
        return self._stacking.split(steps, self._field)[:, 1:]

    def get(self, slots: Array, following: Array, steps: Rows) -> Tensor:
        """Returns the whole field as [*slots.shape, ...].

        Args:
            slots: The steps' slots.
            following: For every slot of the table, that of the step after it.
            steps: The table's rows.
        """
        frames = self._frames(slots, following, steps).swapaxes(-3, -2)
        return rearranged(Tensor.contiguous, frames).view(*slots.shape, *self._field.shape)

    def free_copies(self, slots: Array, following: Array, steps: Rows) -> None:
        """Forgets the frames that these steps have of their own, where the next step has them."""
        earlier, later = self._frames(np.stack([slots, following[slots]]), following, steps)
        self.free(slots[~rows_differ(earlier[:, 1:], later[:, :-1])])

    def _frames(self, slots: Array, following: Array, steps: Rows) -> Tensor:
        """Returns [*slots.shape, frames, *frame.shape]."""
        count = self._stacking.frames
        sources, places, rows = _locate(
            self._own_rows, following, slots.ravel().astype(np.int64, copy=False), count
        )
        frames = steps.get(sources.reshape(*slots.shape, count), [self.path])[self.path]
        self._pool.rows.patch(frames, places, rows, self.path)
        assert isinstance(frames, Tensor)
        return frames


@kernel
def _locate(
    own_rows: Array, following: Array, slots: Array, frames: int
) -> tuple[Array, Array, Array]:
    """Finds where each frame of these steps is stored.

    Returns the slot whose first frame each is. Some are instead a step's own, and have PADDING
    there. It also returns the places of those, and their rows in the pool.
    """
    sources = np.empty(len(slots) * frames, np.int64)
    places = np.empty(len(sources), np.int64)
    rows = np.empty(len(sources), np.int64)
    count = 0
    for place in range(len(sources)):
        slot = slots[place // frames]
        for later_frame in range(place % frames - 1, -1, -1):
            row = own_rows[slot * (frames - 1) + later_frame]
            if row != PADDING:
                places[count] = place
                rows[count] = row
                count += 1
                slot = PADDING
                break
            slot = following[slot]
        sources[place] = slot
    return sources, places[:count], rows[:count]
