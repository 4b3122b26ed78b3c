"""The steps that a path table has set aside for one batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from millpond_core.data.arrays import Array
from millpond_core.data.batch import split_bounds
from millpond_replay.tables.paths.ready import Parcel, ReadyQueue
from millpond_replay.tables.requests import Reservation
from millpond_replay.tables.rows.base import PADDING


@dataclass(frozen=True, kw_only=True)
class PathReservation(Reservation):
    """Steps that have left the ready queue for one batch.

    Attributes:
        parcels: The steps, as they go back to the queue if the batch is not used.
        slots: Their slots, in the order of serving.
        bounds: Where sequences begin and end among those, or None for a batch of single steps.
    """

    parcels: list[Parcel]
    slots: Array
    bounds: Array | None

    @property
    def steps(self) -> int:
        return len(self.slots)

    @classmethod
    def of(cls, parcels: list[Parcel], size: int, bounds: Array | None = None) -> Self:
        versions = [parcel.version for parcel in parcels if parcel.version is not None]
        return cls(
            size=size,
            rank=parcels[-1].rank if parcels else 0,
            version=min(versions, default=None),
            parcels=parcels,
            slots=np.concatenate([np.empty(0, np.int64), *(each.slots for each in parcels)]),
            bounds=bounds,
        )

    def split(self, shares: Sequence[int]) -> list[Reservation]:
        bounds = np.arange(self.steps + 1) if self.bounds is None else self.bounds
        rows = len(bounds) - 1
        queue = ReadyQueue(self.parcels)
        return [
            self.of(queue.take(int(bounds[end] - bounds[start])), (end - start) * self.size // rows)
            for start, end in pairwise(split_bounds(rows, shares))
        ]

    def padded_slots(self) -> Array:
        """Returns the slots in the batch's shape. Sequences are [length, count], with PADDING."""
        if (bounds := self.bounds) is None:
            return self.slots
        length = self.size // (len(bounds) - 1)
        positions = bounds[:-1] + np.arange(length)[:, None]
        return np.where(positions < bounds[1:], self.slots.take(positions, mode="clip"), PADDING)
