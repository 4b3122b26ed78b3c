"""A link: the messages of one call, carried through memory that its two ends share.

gRPC for Python spends about 0.5 ms of CPU time on a message and its answer, however small they are.
So a link carries all the messages after a call's first, and not only their payloads. They are the
same protobuf messages. The gRPC call stays open, and still says when and why it ends.

Each direction has half of the segment. A sender puts a message there, and sends its place over a
Unix socket, which also wakes the receiver. The receiver counts, in the segment, the messages that
it has finished with, and the sender then uses their bytes again.

For `card_channel`, a link also passes segments of GPU memory, and keeps the receiver's count.
"""

import mmap
import os
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from millpond_core.errors import MillpondError
from millpond_core.wire.fast_protobuf import Parts

_RING_BYTES = 8 << 20
_LARGEST_MESSAGE = _RING_BYTES // 2  # This is gRPC's limit too.
_HEADER_BYTES = 64  # The receiver's counts have a cache line to themselves.
SEGMENT_BYTES = 2 * (_HEADER_BYTES + _RING_BYTES)

FIRST_PAUSE = 0.0002
LONGEST_PAUSE = 0.05
"""A sender that finds no room tries again after a pause, which doubles between these seconds."""

_PLACE = struct.Struct("<QQ")  # These are where a message starts, and where it ends.
_A_SEGMENT = b"\xff" * _PLACE.size  # This comes with a file descriptor, in place of a message.
_MOST_UNMAPPED_SEGMENTS = 8

# The words of a header
_FINISHED, _FINISHED_ON_CARD, _GAVE_UP_CARD = range(3)


class LinkClosedError(ConnectionError):
    """The link was cut, or its other end has closed it or died."""


class Places:
    """Finds room in a ring of `size` bytes, whose receiver finishes with the oldest place first."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._unfinished: deque[tuple[int, int]] = deque()  # Each start and end, oldest first.

    def add(self, start: int, size: int) -> None:
        self._unfinished.append((start, start + size))

    def room_for(self, size: int, waiting: int) -> int | None:
        """Returns where `size` bytes can go, if only the last `waiting` places are still in use.

        A low place comes first, so that few pages are used.
        """
        unfinished = self._unfinished
        while len(unfinished) > max(waiting, 0):
            unfinished.popleft()
        if not unfinished:
            return 0 if size <= self.size else None
        oldest_start = unfinished[0][0]
        newest_start, newest_end = unfinished[-1]
        if newest_start < oldest_start:  # The places have wrapped round.
            return newest_end if newest_end + size <= oldest_start else None
        if size <= oldest_start:
            return 0
        return newest_end if newest_end + size <= self.size else None


class _Ring:
    """One direction's half of the segment."""

    def __init__(self, half: memoryview) -> None:
        self.header = half[:_HEADER_BYTES].cast("Q")
        self.data = half[_HEADER_BYTES:]

    def write(self, message: Parts, start: int) -> None:
        for part in message:
            self.data[start : start + len(part)] = part
            start += len(part)


def _unless_closed(ring: _Ring | None) -> _Ring:
    """Returns the ring. Keep it in no variable, or a traceback would keep the segment mapped."""
    if ring is None:
        raise LinkClosedError("the link is closed")
    return ring


class Link:
    """One end of a link. No method waits, except for `wait`.

    One thread at a time may send, and one may receive. Nothing that the other end writes is
    trusted, so it can spoil only its own call.

    Attributes:
        takes_segments: Whether the other end may share segments of GPU memory.
        has_given_up_card: Whether either end could not use the GPU. It is set by `close`.
        on_close: Is called by `close`.
    """

    def __init__(self, wire: socket.socket, segment: int, is_server: bool) -> None:
        """`segment` is a file descriptor, which the caller may close afterwards."""
        whole = memoryview(mmap.mmap(segment, SEGMENT_BYTES))
        requests = _Ring(whole[: SEGMENT_BYTES // 2])
        responses = _Ring(whole[SEGMENT_BYTES // 2 :])
        self._outgoing: _Ring | None = responses if is_server else requests
        self._incoming: _Ring | None = requests if is_server else responses
        self._socket = wire
        self._socket.setblocking(False)
        self._socket_lock = threading.Lock()  # A closed socket's number may go to another file.
        self._sent = 0
        self._places = Places(_RING_BYTES)
        self._received = 0
        self._segments: deque[int] = deque()  # These descriptors have come, and are not yet mapped.
        self.takes_segments = False
        self.has_given_up_card = False
        self.on_close: Callable[[], None] = lambda: None

    def fileno(self) -> int:
        """Returns a file descriptor that is readable when `receive` has something to say."""
        return self._socket.fileno()

    def try_send(self, message: Parts) -> bool:
        """Sends a serialised message, or returns False if there is no room for it yet.

        Raises:
            LinkClosedError: Nothing more can be sent.
        """
        size = sum(map(len, message))
        if size > _LARGEST_MESSAGE:
            raise MillpondError(f"a message has {size:,} bytes, and {_LARGEST_MESSAGE:,} at most")
        room = max(size, 1)  # Messages that start at one place would hide which is the older.
        waiting = self._sent - _unless_closed(self._outgoing).header[_FINISHED]
        if (start := self._places.room_for(room, waiting)) is None:
            # A receiver that has gone will never make room.
            if self._poll(select.POLLHUP, seconds=0):
                raise LinkClosedError("the link has ended")
            return False
        _unless_closed(self._outgoing).write(message, start)
        try:
            with self._socket_lock:
                self._socket.send(_PLACE.pack(start, start + size), socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return False
        except OSError as error:
            raise LinkClosedError(error) from None
        self._places.add(start, room)
        self._sent += 1
        return True

    def receive(self) -> memoryview | None:
        """Returns the next message where it lies, or None if none has come. Call `finish` next.

        Raises:
            LinkClosedError: All that was sent has been received, and nothing more will come.
        """
        _unless_closed(self._incoming)  # A closed link raises here, before its socket is read.
        try:
            place = self._next_place()
        except BlockingIOError:
            return None
        except ConnectionResetError:
            # Linux reports this once, ahead of any messages that are still queued.
            return self.receive()
        if len(place) < _PLACE.size:
            raise LinkClosedError("the link has ended")
        start, end = _PLACE.unpack(place)
        if not start <= end <= min(start + _LARGEST_MESSAGE, _RING_BYTES):
            raise MillpondError("a message lies outside the shared memory")
        return _unless_closed(self._incoming).data[start:end]

    def finish(self) -> None:
        """Gives the bytes of the message that was last received back to its sender."""
        self._received += 1
        _unless_closed(self._incoming).header[_FINISHED] = self._received

    def share_segment(self, descriptor: int) -> None:
        """Passes a segment of GPU memory ahead of all later messages, or raises `OSError`."""
        with self._socket_lock:
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor)
            self._socket.sendmsg([_A_SEGMENT], [rights], socket.MSG_NOSIGNAL)

    def next_segment(self) -> int:
        """Returns the descriptor of the next segment that was shared, for the caller to close."""
        if not self._segments:
            raise OSError("no segment came, perhaps since this process has too many open files")
        return self._segments.popleft()

    def finished_on_card(self) -> int:
        """Returns how many places on the GPU the other end says that it has finished with."""
        return _unless_closed(self._outgoing).header[_FINISHED_ON_CARD]

    def finish_on_card(self, count: int) -> None:
        _unless_closed(self._incoming).header[_FINISHED_ON_CARD] = count

    def give_up_card(self) -> None:
        _unless_closed(self._incoming).header[_GAVE_UP_CARD] = True

    def wait(self, seconds: float | None) -> None:
        """Waits until `receive` has something to say, or the time is up."""
        self._poll(select.POLLIN, seconds)

    def cut(self) -> None:
        """Ends both directions, from any thread. What has been sent can still be received."""
        with self._socket_lock, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Cuts the link, and lets go of the segment. No other thread may be in `receive`."""
        self.cut()
        rings = filter(None, (self._outgoing, self._incoming))
        self.has_given_up_card |= any(each.header[_GAVE_UP_CARD] for each in rings)
        self.on_close()
        while self._segments:
            os.close(self._segments.pop())
        self._outgoing = None
        self._incoming = None
        with self._socket_lock:
            self._socket.close()

    def _next_place(self) -> bytes:
        """Reads the socket, and keeps the segments that come before the next message."""
        while self.takes_segments:
            place, descriptors, *_ = socket.recv_fds(self._socket, _PLACE.size, 1)
            self._segments.extend(descriptors)
            if len(self._segments) > _MOST_UNMAPPED_SEGMENTS:
                raise MillpondError("too many segments of GPU memory came with no message")
            if place != _A_SEGMENT:
                return place
            if not descriptors:
                raise BlockingIOError  # So that a flood of these cannot keep the thread here.
        return self._socket.recv(_PLACE.size)

    def _poll(self, event: int, seconds: float | None) -> bool:
        """Waits for a socket event or the link's end. Returns False if the time is up first."""
        poll = select.poll()
        try:
            poll.register(self._socket, event)
        except ValueError:  # Another thread has closed the link.
            return True
        return bool(poll.poll(None if seconds is None else 1000 * seconds))
