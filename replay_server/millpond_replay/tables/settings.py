"""What the [tables.NAME] section of every kind of table has."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from millpond_core.errors import ConfigError
from millpond_core.system.settings import DEVICE_PATTERN, Settings


class TableSettings(Settings):
    """Each kind of table subclasses this, and sets the class variables.

    Attributes:
        serves_once: Whether a step leaves the table when it is served, as from a queue. If not,
            batches are drawn with replacement. These are the two modes of a Sample call.
        fixed_keys: The keys that shape what a table holds, so that a snapshot fits only a table
            with the same values.
        may_change: The keys that a run may be resumed with other values of.
    """

    serves_once: ClassVar[bool] = False
    fixed_keys: ClassVar[tuple[str, ...]] = ()
    may_change: ClassVar[tuple[str, ...]] = ()

    kind: str
    capacity: int = Field(ge=1)
    lease_seconds: float = Field(10.0, gt=0)
    device: str = Field("auto", pattern=DEVICE_PATTERN)
    compress: Literal["auto"] | tuple[str, ...] = "auto"

    @property
    def length(self) -> int:
        """The steps that a batch has for each unit of its size."""
        return 1

    @property
    def depends_on_chunk_bounds(self) -> bool:
        """Whether what the table serves depends on where one chunk ends and the next begins."""
        return True

    @property
    def is_written_by_actors(self) -> bool:
        """Whether a run's actors send their steps to it."""
        return True

    def check_batch(self, size: int, table: str) -> None:
        """Raises `ConfigError` if a table with these settings could stall on batches of `size`."""

    def check_readers(self, learners: Sequence[str], table: str) -> None:
        """Raises `ConfigError` if a run could not work with these learners reading the table."""

    @field_validator("compress", mode="before")
    @classmethod
    def _as_names(cls, given: Any) -> Any:
        if given is None or isinstance(given, str):
            return {"auto": "auto", "none": ()}.get(str(given).lower(), (given,))
        if not (isinstance(given, Sequence) and all(isinstance(name, str) for name in given)):
            raise ValueError('should be "auto", "none" or a list of fields')
        return given


class QueueSettings(TableSettings):
    """The settings of a `QueueStore`."""

    serves_once = True

    def check_readers(self, learners: Sequence[str], table: str) -> None:
        if not learners:
            raise ConfigError(
                f'no learner reads table "{table}": it would fill and stop the actors'
            )
        if len(learners) > 1:
            raise ConfigError(
                f'learners {" and ".join(learners)} both read table "{table}", '
                "which serves each step only once: give each a table of its own"
            )
