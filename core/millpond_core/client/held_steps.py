"""Keeps a thread from waiting for a batch while the steps for it wait in its own writers.

A writer gathers appended steps into a chunk. If the same thread then samples, and the table needs
those steps first, nothing would ever send them. So a sampler that has no batch sends them.
"""

import threading
from collections.abc import Callable, Collection

# Each writer that holds steps has its way to send them here, with its thread and its tables.
_senders: dict[Callable[[], None], tuple[int, Collection[str]]] = {}


def note(tables: Collection[str], send_them: Callable[[], None]) -> None:
    """Notes that this thread has left steps for these tables in a writer."""
    _senders[send_them] = threading.get_ident(), tables


def forget(send_them: Callable[[], None]) -> None:
    _senders.pop(send_them, None)


def send(table: str) -> None:
    """Sends the steps for a table that this thread has left in any writer."""
    for send_them, (thread, tables) in _senders.copy().items():
        if thread == threading.get_ident() and table in tables:
            send_them()
