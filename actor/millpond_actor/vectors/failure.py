"""An environment's exception, in a form that can leave a thread or a process."""

import traceback
from typing import Any, NamedTuple, Self

from gymnasium.error import DependencyNotInstalled

from millpond_core.errors import ConfigError, EnvError, MillpondError


class Failure(NamedTuple):
    """An exception as text, which can always be pickled. Its `cause` stays in its own process."""

    summary: str
    traceback: str = ""
    is_config_error: bool = False
    cause: BaseException | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.summary, self.traceback, self.is_config_error)

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Describes an exception. Only an unexpected one keeps its traceback."""
        if isinstance(error, ConfigError | DependencyNotInstalled):
            return cls(str(error), is_config_error=True)
        if isinstance(error, MillpondError):
            return cls(str(error))
        text = "".join(traceback.format_exception(error))
        return cls(f"{type(error).__name__}: {error}", text, cause=error)

    def as_error(self, prefix: str = "", lane: int | None = None) -> MillpondError:
        """Returns the error to raise, which has the traceback as a note."""
        text = prefix + self.summary
        error = ConfigError(text) if self.is_config_error else EnvError(text, lane)
        error.__cause__ = self.cause
        if self.traceback:
            error.add_note(self.traceback.rstrip())
        return error


def original_exception(error: BaseException) -> BaseException:
    """Returns what an environment of this process raised, given the error that it has become."""
    while isinstance(error, EnvError) and error.__cause__:
        error = error.__cause__
    return error
