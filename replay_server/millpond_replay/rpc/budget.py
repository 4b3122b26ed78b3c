"""Bounds the bytes that are on their way into and out of a server, whatever its clients do.

Each call has an account with a budget. It may begin a message while the budget has room, and is
charged for it until the message has been stored or has left. A message of any size may be begun, so
a budget can be overdrawn. One call counts for at most half a budget, however much it holds, so two
calls at once may each hold a message that is larger than the whole budget.
"""

import asyncio
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Self
from weakref import WeakValueDictionary

# These two keep a call that has stalled from holding up the others.
_SHARE_OF_ONE_CALL = 1 / 4  # A call that holds this much begins no more messages.
_MOST_COUNTED_OF_ONE_CALL = 1 / 2  # What a call holds beyond this is not counted against others.


class Budget:
    """A limit on the bytes that a group of calls hold together.

    Any thread may charge it, and give bytes back.

    Attributes:
        held: The bytes that all its accounts hold.
        counted: The part of those that counts against the limit.
        turned_away: The accounts that found no room, in the order in which they asked.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.lock = threading.Lock()
        self.held = 0
        self.counted = 0.0
        self.turned_away: dict[Account, None] = {}


class Budgets:
    """A server's budgets, each of `server.max_in_flight_bytes`.

    One budget for everything could deadlock. Chunks that wait for room in one table must hold up
    neither the batches and policies that would make that room, nor another table's chunks.
    """

    def __init__(self, limit: int) -> None:
        self.batches = Budget(limit)
        self.policies = Budget(limit)
        self._limit = limit
        self._chunks: WeakValueDictionary[frozenset[str], Budget] = WeakValueDictionary()

    @property
    def held(self) -> int:
        """The bytes in flight. Any thread may read this."""
        of_chunks = filter(None, (each() for each in self._chunks.valuerefs()))
        return sum(budget.held for budget in (self.batches, self.policies, *of_chunks))

    def chunks(self, tables: Iterable[str]) -> Budget:
        """Returns the budget of the writers that write to exactly these tables."""
        return self._chunks.setdefault(frozenset(tables), Budget(self._limit))


class Account:
    """What one call holds of a budget. Leaving it as a context manager gives everything back.

    Args:
        budget: The budget that it shares with other calls.
        on_room: Is called, on any thread, when there may be room after `has_room` said no.
    """

    def __init__(self, budget: Budget, on_room: Callable[[], None] = lambda: None) -> None:
        self._budget = budget
        self.on_room = on_room
        self._wake_waiter: Callable[[], object] = lambda: None
        self._sizes: deque[int] = deque()  # These are its messages, with the oldest first.
        self._held = 0
        self._is_closed = False

    def has_room(self, most_messages: float = math.inf) -> bool:
        """Says whether the call may begin a message, if it may hold `most_messages` at once."""
        budget = self._budget
        with budget.lock:
            if self._is_closed:
                return False
            is_within_its_share = self._held < budget.limit * _SHARE_OF_ONE_CALL
            is_within_its_count = len(self._sizes) < most_messages
            if is_within_its_share and is_within_its_count and budget.counted < budget.limit:
                return True
            budget.turned_away[self] = None
            return False

    async def wait_for_room(self) -> None:
        while not self.has_room():
            may_have_room = asyncio.Event()
            loop = asyncio.get_running_loop()
            self._wake_waiter = partial(loop.call_soon_threadsafe, may_have_room.set)
            if not self.has_room():  # Another thread may have made room just before that.
                await may_have_room.wait()

    def charge(self, size: int) -> None:
        """Counts a message of this many bytes."""
        with self._budget.lock:
            if not self._is_closed:
                self._sizes.append(size)
                self._add(size)

    def refund(self, messages: int = 1) -> None:
        """Stops counting the oldest messages."""
        budget = self._budget
        with budget.lock:
            for _ in range(min(messages, len(self._sizes))):
                self._add(-self._sizes.popleft())
            waiting = budget.turned_away
            budget.turned_away = {}
        for account in waiting:
            account._wake_waiter()
            account.on_room()

    def close(self) -> None:
        with self._budget.lock:
            self._is_closed = True
        self.refund(len(self._sizes))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _add(self, size: int) -> None:
        budget = self._budget
        most = budget.limit * _MOST_COUNTED_OF_ONE_CALL
        budget.counted += min(self._held + size, most) - min(self._held, most)
        budget.held += size
        self._held += size
