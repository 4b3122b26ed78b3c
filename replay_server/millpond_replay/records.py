"""What a server remembers of its clients between their calls."""

import secrets
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from millpond_core.arrays import Array

T = TypeVar("T")
REMEMBERED = 100_000
REMEMBERED_REFUSALS = 64  # of each writer, which is more than it can have unanswered


class Refusal(NamedTuple):
    sequence: int
    reason: str
    run_finished: bool


class Published(NamedTuple):
    version: int
    weights: bytes
    origin: str = ""  # the publisher and its number for this policy


@dataclass
class WriterRecord:
    last_stored: int = 0
    tables: list[str] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    running_returns: Array | None = None


class Records:
    def __init__(self) -> None:
        self.lineage = secrets.randbits(62)
        self.writers: OrderedDict[str, WriterRecord] = OrderedDict()
        self.last_taken: OrderedDict[str, int] = OrderedDict()  # by sampler
        self.away: dict[str, tuple[float, WriterRecord]] = {}
        """Writers whose lanes are kept open for them, and until when, soonest first."""


def remember(known: OrderedDict[str, T], id: str, value: T) -> None:
    known[id] = value
    known.move_to_end(id)
    if len(known) > REMEMBERED:
        known.popitem(last=False)
