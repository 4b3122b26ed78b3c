"""The errors that Millpond raises on purpose. Each message is meant for the user as it stands."""

import difflib
import signal
from collections.abc import Iterable


class MillpondError(Exception):
    """A refusal, or a failure whose cause the message names."""


class ConfigError(MillpondError):
    """A setting, argument or name is wrong."""


class ChunkError(MillpondError):
    """A chunk was refused, and nothing of it was stored."""


class RunFinishedError(ChunkError):
    """A chunk found its table full after the run had finished, so no room will come."""


class ServerUnavailableError(MillpondError):
    """The server could not be reached, or the connection to it broke."""


class EnvError(MillpondError):
    """An environment failed, or was given an action or a seed that it cannot take."""

    def __init__(self, message: str, lane: int | None = None) -> None:
        super().__init__(message)
        self.lane = lane


def how_it_ended(code: int) -> str:
    """Of a process, by its return code."""
    if code >= 0:
        return f"exited with {code}"
    return f"was killed by {signal.Signals(-code).name if -code in [*signal.Signals] else -code}"


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of an "unknown name" message: the nearest match, or else the choices."""
    by_lower = {choice.lower(): choice for choice in known}
    crowded = len(by_lower) > 20
    if near := difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.6):
        return f'; did you mean "{by_lower[near[0]]}"?'
    if crowded or not by_lower:
        return "."
    return f"; the choices are {', '.join(sorted(by_lower.values()))}."
