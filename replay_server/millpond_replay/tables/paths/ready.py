"""The steps whose paths have closed, in the order in which they are served."""

import bisect
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from millpond_core.data.arrays import Array


class Parcel(NamedTuple):
    """Steps that closed together, and so age together.

    Attributes:
        rank: Parcels are served by rank, lowest first.
        place: Orders the parcels of one rank.
        version: The policy version that their age counts from, if they have one.
        slots: The steps, lane by lane.
    """

    rank: int
    place: int
    version: int | None
    slots: Array


class ReadyQueue:
    def __init__(self, parcels: Iterable[Parcel] = ()) -> None:
        self.parcels = list(parcels)
        self.steps = sum(len(parcel.slots) for parcel in self.parcels)

    def add(self, parcel: Parcel) -> None:
        """Puts a parcel in its place. One that was taken goes back to where it was."""
        bisect.insort(self.parcels, parcel, key=attrgetter("rank", "place"))
        self.steps += len(parcel.slots)

    def peek(self, count: int) -> Array:
        """Returns the slots of the first `count` steps, or of all if there are fewer."""
        parts = [np.empty(0, np.int64)]
        for parcel in self.parcels:
            if count <= 0:
                break
            parts.append(parcel.slots[:count])
            count -= len(parcel.slots)
        return np.concatenate(parts)

    def take(self, count: int) -> list[Parcel]:
        """Removes the first `count` steps, and splits a parcel if it has to."""
        self.steps -= count
        whole = 0
        while count and len(self.parcels[whole].slots) <= count:
            count -= len(self.parcels[whole].slots)
            whole += 1
        taken = self.parcels[:whole]
        del self.parcels[:whole]
        if count:
            split = self.parcels[0]
            taken.append(split._replace(slots=split.slots[:count]))
            self.parcels[0] = split._replace(place=split.place + count, slots=split.slots[count:])
        return taken

    def remove(self, unwanted: Callable[[Parcel], bool]) -> list[Parcel]:
        """Removes the parcels that are `unwanted`, and returns them."""
        removed = [parcel for parcel in self.parcels if unwanted(parcel)]
        if removed:
            self.parcels = [parcel for parcel in self.parcels if not unwanted(parcel)]
            self.steps -= sum(len(parcel.slots) for parcel in removed)
        return removed
