"""What a table is asked for, and what it answers with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

from millpond_core.errors import ConfigError


@dataclass(frozen=True)
class Request:
    """The batches that a sampler wants. The fields are the arguments of `Client.sample`."""

    size: int | None
    length: int | None = None
    fields: Sequence[str] | None = None
    shares: Mapping[str, float] | None = None
    beta: float | None = None
    transitions: bool = False

    def __post_init__(self) -> None:
        for name, count in (("size", self.size), ("length", self.length)):
            if count is not None and not (isinstance(count, int | Integral) and count > 0):
                raise ConfigError(f"{name} must be a whole number from 1 up, not {count!r}")


@dataclass(frozen=True, kw_only=True)
class Reservation:
    """What a table has set aside for one batch. Each kind of table adds what it needs to know.

    Attributes:
        size: The batch's size, with any padding.
        rank: Where its last steps stand in the order of serving. A lower rank goes first.
        version: The oldest policy version that its steps age from, if they have any.
    """

    size: int
    rank: int = 0
    version: int | None = None

    def split(self, shares: Sequence[int]) -> "list[Reservation]":
        """Returns a reservation for each part that `FlatBatch.split` makes of its batch."""
        raise ConfigError("this kind of table cannot serve a group of samplers")


class Order(NamedTuple):
    """A shard's part of one batch: the message `SampleRequest.Part`."""

    counts: Sequence[int]
    shift: float = 0.0


class Shortage(NamedTuple):
    """Why a table has no batch. It is `alarming` if more time is unlikely to be the cure."""

    reason: str
    alarming: bool = False


@dataclass(frozen=True)
class Demand:
    """What is wanted of a table and what is on its way there, from which it works out credit.

    Attributes:
        leases: How many credits writers hold, by their lanes and their length.
        writers: How many writers are connected.
        request: The request of the sampler with the largest batches. It is None on a shard that
            has been asked for no part of them.
        due: Whether one more batch will be taken before the next policy version.
        prefetched: The size of the batches that samplers hold for their next turns.
    """

    leases: Mapping[tuple[int, int], int]
    writers: int
    request: Request | None = Request(None)
    due: bool = True
    prefetched: int = 0

    @property
    def promised(self) -> int:
        """The steps that writers hold credit for."""
        return sum(lanes * length * count for (lanes, length), count in self.leases.items())
