"""The errors that Millpond raises on purpose. Each message is meant for the user as it stands."""

import difflib
import signal
from collections.abc import Callable, Iterable
from typing import ClassVar, NoReturn

_MOST_CHOICES_LISTED = 20


class MillpondError(Exception):
    """The base of Millpond's errors: a refusal, or a failure whose cause the message names.

    Attributes:
        code: Names the type of the error. A server sends it to the client, which can then raise
            the type that the same mistake raises in-process.
    """

    code: ClassVar[str] = "refused"


class ConfigError(MillpondError):
    """A setting, argument or name is wrong."""

    code = "config"


class ChunkError(MillpondError):
    """A chunk was refused, and nothing of it was stored.

    Attributes:
        chunk: If the server refused it, which of its writer's chunks it was, counting from 1.
    """

    code = "chunk"
    chunk: int | None = None


class RunFinishedError(ChunkError):
    """A chunk found its table full after the run had finished, so no room will come."""

    code = "run_finished"


class ServerUnavailableError(MillpondError):
    """The server could not be reached, or the connection to it broke."""

    code = "unavailable"


class PolicyTakenError(MillpondError):
    """Another client, which is still connected, publishes the policy of this name."""

    code = "policy_taken"


class ServerFaultError(MillpondError):
    """The server met an exception that it did not expect. Trying again would not help."""

    code = "server_fault"


class RankLostError(MillpondError):
    """Another rank of a learner has gone, so all must start again from the checkpoint."""


class DamagedFileError(MillpondError):
    """A stored file is not as it was written."""


class EnvError(MillpondError):
    """An environment failed, or was given an action or a seed that it cannot take.

    Attributes:
        lane: The lane at fault, or None if the fault is not of one lane.
    """

    code = "environment"

    def __init__(self, message: str, lane: int | None = None) -> None:
        super().__init__(message)
        self.lane = lane


def refuse_config(reason: str) -> NoReturn:
    """Raises a `ConfigError`, for checks that take the way to refuse as an argument."""
    raise ConfigError(reason)


def check_name(noun: str, name: object, refuse: Callable[[str], NoReturn] = refuse_config) -> None:
    """Refuses a name that could not be sent or stored. `noun` says what it names."""
    if not isinstance(name, str):
        refuse(f"the name of a {noun} must be a string, not {name!r}")
    try:
        name.encode()
    except UnicodeEncodeError:
        refuse(f"the {noun} name {name!a} has a lone surrogate: use a name that is valid Unicode")


def how_it_ended(code: int) -> str:
    """Puts a process's return code into words, such as "was killed by SIGKILL"."""
    if code >= 0:
        return f"exited with {code}"
    number = -code
    name = signal.Signals(number).name if number in list(signal.Signals) else number
    return f"was killed by {name}"


def escaped(text: str) -> str:
    """Writes out the characters that a terminal would act on, such as newlines and escape codes."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def suggest(name: str, known: Iterable[str]) -> str:
    """Ends a message about an unknown name with the nearest match, or else with the choices."""
    choices = {choice.lower(): choice for choice in known}
    if nearest := difflib.get_close_matches(name.lower(), choices, n=1, cutoff=0.6):
        return f'; did you mean "{choices[nearest[0]]}"?'
    if not choices or len(choices) > _MOST_CHOICES_LISTED:
        return "."
    return f"; the choices are {', '.join(sorted(choices.values()))}."
