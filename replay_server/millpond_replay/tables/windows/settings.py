"""The keys of a window table's section in a config."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from millpond_core.errors import ConfigError, suggest
from millpond_replay.tables.scorers.settings import RING, SCORERS
from millpond_replay.tables.settings import TableSettings


class WindowSettings(TableSettings):
    fixed_keys = (
        *("window", "stride", "episode_ends", "history"),
        *("scorer", "archive_capacity", "archive_fields"),
    )
    may_change = ("capacity",)

    kind: Literal["window"] = "window"
    capacity: int = Field(1_000_000, ge=1)
    window: int = Field(1, ge=1)
    stride: int | Literal["episode", "chunk"] = 1
    episode_ends: Literal["pad", "drop", "cross"] = "pad"
    history: int = Field(0, ge=0)
    load: str | None = Field(None, min_length=1)
    alpha: float = Field(0.0, ge=0)
    beta: float = Field(0.4, ge=0)
    min_size: int = Field(1, ge=1)
    samples_per_insert: float | None = Field(None, gt=0)
    tolerance: float | None = Field(None, gt=0)
    scorer: dict[str, Any] | None = None
    shares: dict[str, float] | None = None
    keep_prob: float = Field(0.02, ge=0, le=1)
    archive_capacity: int = Field(100_000, ge=1)
    archive_fields: tuple[str, ...] | None = Field(None, min_length=1)
    seed: int | None = Field(None, ge=0, lt=2**63)

    @classmethod
    def parse(cls, values: Any, section: str) -> Self:
        """`scorer` may be a section, or only a name. It is kept with its defaults written out."""
        scorer = values.get("scorer") if isinstance(values, Mapping) else None
        if scorer is not None and str(scorer).lower() != "none":
            keys = {"kind": scorer} if isinstance(scorer, str) else scorer
            values = {**values, "scorer": SCORERS.parse(keys, f"{section}.scorer").to_section()}
        settings = super().parse(values, section)
        check_shares(settings.shares or {}, section.removeprefix("tables."))
        return settings

    @property
    def length(self) -> int:
        return self.history + self.window

    @property
    def depends_on_chunk_bounds(self) -> bool:
        return self.stride == "chunk"

    @property
    def is_written_by_actors(self) -> bool:
        return self.load is None

    def check_batch(self, size: int, table: str) -> None:
        if self.tolerance and size > 2 * self.tolerance:
            raise ConfigError(
                f'table "{table}" has a tolerance of {self.tolerance:g} windows, so with batches '
                f"of {size} its sampler and writers could wait for each other for ever: raise the "
                f"tolerance to {size / 2:g} or more"
            )

    def check_readers(self, learners: Sequence[str], table: str) -> None:
        if self.load and (self.samples_per_insert or self.min_size > 1):
            raise ConfigError(
                f'actors do not write to table "{table}", which loads a dataset, so its '
                "samples_per_insert or min_size could stop its learner: leave those out"
            )
        if self.samples_per_insert and not learners:
            raise ConfigError(
                f'no learner reads table "{table}", so its samples_per_insert cannot be met'
            )

    @field_validator("stride", mode="before")
    @classmethod
    def _is_a_stride(cls, given: Any) -> Any:
        is_count = isinstance(given, Integral) and not isinstance(given, bool)
        if not (0 < given < 2**62 if is_count else str(given).lower() in ("episode", "chunk")):
            raise ValueError('should be a whole number from 1 up, "episode" or "chunk"')
        return given

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.stride == "episode" and self.episode_ends == "cross":
            raise ValueError(
                'with stride = "episode" a window is one episode, so it cannot "cross" into the '
                'next: set episode_ends = "pad", or give stride a number'
            )
        if self.stride == "episode" and self.history:
            raise ValueError(
                'with stride = "episode" a window starts where its episode does, so its history '
                "would always be zeros: set history = 0"
            )
        return self

    @model_validator(mode="after")
    def _could_serve(self) -> Self:
        for key in ("window", "min_size"):
            if getattr(self, key) > self.capacity:
                raise ValueError(
                    f"{key} = {getattr(self, key)} is above capacity = {self.capacity}"
                )
        if self.length > self.capacity:
            raise ValueError(
                f"history + window = {self.length} is above capacity = {self.capacity}"
            )
        if self.tolerance and not self.samples_per_insert:
            raise ValueError("tolerance is that of samples_per_insert, which is not set")
        return self


def check_shares(
    shares: Mapping[str, float], table: str, sources: Sequence[str] | None = None
) -> None:
    """Refuses shares that no batch could have.

    `sources` are those of the table, or None where its scorer, and so its marks, are not known.
    """
    for source, share in shares.items():
        if source == RING:
            raise ConfigError(f'the ring of table "{table}" takes what the shares leave: omit it')
        if sources is not None and source not in sources:
            others = [each for each in sources if each != RING]
            hint = suggest(source, others) if others else ", because it has no scorer"
            raise ConfigError(f'table "{table}" has no source "{source}"{hint}')
        if not (isinstance(share, Real) and 0 <= float(share) < math.inf):
            raise ConfigError(f'the share of "{source}" must be from 0 to 1, not {share!r}')
    if (total := sum(shares.values())) > 1 + 1e-12:
        raise ConfigError(
            f'the shares of table "{table}" add up to {total:g}, which is more than 1'
        )
