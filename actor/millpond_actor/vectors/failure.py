"""An environment's exception, in a form that can leave a thread or a process."""

import traceback
from typing import NamedTuple, Self

from gymnasium.error import DependencyNotInstalled

from millpond_core.errors import ConfigError, EnvError, MillpondError


class Failure(NamedTuple):
    """An exception as text, which unlike the exception itself can always be pickled."""

    summary: str
    traceback: str = ""
    is_config_error: bool = False

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Describes an exception. Only an unexpected one keeps its traceback."""
        if isinstance(error, ConfigError | DependencyNotInstalled):
            return cls(str(error), is_config_error=True)
        if isinstance(error, MillpondError):
            return cls(str(error))
        return cls(f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))

    def as_error(self, prefix: str = "", lane: int | None = None) -> MillpondError:
        """Returns the error to raise, which has the traceback as a note."""
        text = prefix + self.summary
        error = ConfigError(text) if self.is_config_error else EnvError(text, lane)
        if self.traceback:
            error.add_note(self.traceback.rstrip())
        return error
