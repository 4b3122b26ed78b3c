"""Says what slow work a service is in the middle of, so that the display of `train` can show it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("millpond")

listeners: list[Callable[[str], None]] = []
"""Each is given the words of every `announce` in this process."""


def announce(words: str) -> None:
    """Tells the listeners what this service is doing or waiting for. "" means nothing of note."""
    for listener in listeners:
        listener(words)


@contextmanager
def busy(words: str) -> Iterator[None]:
    """Logs and announces work, such as "compiling", for the time of a `with` block."""
    log.info("%s", words)
    announce(words)
    try:
        yield
    finally:
        announce("")
