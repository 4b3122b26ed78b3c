"""Carries the tensors of a link's payloads through memory of a GPU, or card, that both ends use.

A link is a call's way through host memory (`shared_memory.py`), and still carries every message.
The sender makes a segment on the card, and passes it over the link's socket. It copies tensors in,
waits for the card, and only then names their place in a message. The receiver copies them out,
waits, and only then counts that place as finished. A sender that finds no room makes a larger
segment in place of the old one, and past a limit sends that payload through the host.
"""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from millpond_core.data.placed import Placed
from millpond_core.errors import MillpondError, ServerUnavailableError
from millpond_core.proto import replay_pb2 as pb
from millpond_core.wire.shared_memory import Link, Places

PAGE_BYTES = 2 << 20
MOST_SEGMENT_BYTES = 1 << 30
_GROWTH = 4

log = logging.getLogger("millpond")


class Card(Protocol):
    """Memory on a card is a tensor of uint8. Any call may fail with any error.

    Attributes:
        name: Is the same in every process that uses this card, whatever its index there.
        create: Allocates a segment of so many bytes, and returns its file descriptor.
        mapped: Returns the segment that has this descriptor and this size.
    """

    @property
    def name(self) -> str: ...

    @property
    def create(self) -> Callable[[int], int]: ...

    @property
    def mapped(self) -> Callable[[int, int], Placed]: ...

    def empty(self, size: int) -> Placed:
        """Returns memory that is not shared."""

    def write(self, target: Placed, parts: Sequence[tuple[int, Placed]]) -> None:
        """Copies each tensor's bytes to its offset in `target`, and waits until they are there."""

    def read(self, source: Placed) -> Placed:
        """Returns a finished copy. Whoever uses it must call `tensors.transfer.record_stream`."""


class CardLostError(ServerUnavailableError):
    """A receiver cannot read from the card. The call is to be made again, through the host."""


class CardChannel:
    """One end. A link's tensors go one way, so each end calls either `put` or `take`.

    One thread at a time may call them, and places must be taken in the order of their making.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._segment: Any = None
        self._places = Places(0)
        self._most_bytes = MOST_SEGMENT_BYTES
        self._is_announced = True  # Whether a place has told the receiver of the newest segment.
        self._count = 0  # These are the places that it has made, or taken.
        link.on_close = self._let_go

    def put(
        self, card: Card, parts: Sequence[tuple[int, Placed]], size: int
    ) -> pb.CardPlace | None:
        """Copies tensors to their offsets within `size` bytes, or returns None if it cannot."""
        try:
            start = self._places.room_for(size, self._count - self._link.finished_on_card())
            if start is None and not self._grow(card, size):
                return None
            start = start or 0
            card.write(self._segment[start : start + size], parts)
        except Exception as error:
            if self._most_bytes > self._places.size and not isinstance(error, ConnectionError):
                log.warning("steps go through the host, for want of room on the GPU (%s)", error)
            self._most_bytes = self._places.size  # It does not try to grow again, or warn again.
            return None
        self._places.add(start, size)
        self._count += 1
        new_size = 0 if self._is_announced else self._places.size
        self._is_announced = True
        return pb.CardPlace(start=start, size=size, new_segment_bytes=new_size)

    def expect(self) -> None:
        """Makes this the receiving end."""
        self._link.takes_segments = True

    def take(self, card: Card, place: pb.CardPlace) -> Placed:
        """Returns a copy of what the other end has put. It trusts nothing about `place`.

        Raises:
            CardLostError: The segment cannot be mapped or read. Both ends of the link know so.
        """
        size = place.new_segment_bytes or self._places.size
        if not place.start < place.start + place.size <= size <= MOST_SEGMENT_BYTES:
            raise MillpondError("a payload lies outside the GPU's shared memory")
        try:
            if place.new_segment_bytes:
                self._map(card, self._link.next_segment(), size)
            copy = card.read(self._segment[place.start : place.start + place.size])
        except Exception as error:
            self._link.give_up_card()
            raise CardLostError(
                f"the GPU's shared memory cannot be read, so steps go through the host ({error})"
            ) from None
        self._count += 1
        self._link.finish_on_card(self._count)
        return copy

    def _grow(self, card: Card, size: int) -> bool:
        """Shares a larger segment, which has room for `size` bytes. Says whether it could."""
        wanted = _GROWTH * max(size, self._places.size)
        wanted = min(wanted + -wanted % PAGE_BYTES, self._most_bytes)
        if wanted < size or wanted <= self._places.size or not self._is_announced:
            return False
        self._map(card, card.create(wanted), wanted, then=self._link.share_segment)
        self._is_announced = False
        log.info("steps go through %d MiB of the GPU's memory", wanted >> 20)
        return True

    def _map(
        self, card: Card, descriptor: int, size: int, then: Callable[[int], None] = lambda _: None
    ) -> None:
        """Replaces the segment, unless this or `then` fails. It closes the descriptor."""
        try:
            segment = card.mapped(descriptor, size)
            then(descriptor)
        finally:
            os.close(descriptor)
        self._segment, self._places = segment, Places(size)

    def _let_go(self) -> None:
        self._segment = None
