"""The server's sections of a config: [server] and [tables.NAME]."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from millpond_core.errors import ConfigError, suggest
from millpond_core.limits import Limits
from millpond_core.settings import DEVICE_PATTERN, MAIN, Settings
from millpond_replay.scorers.settings import SCORERS

RING, EVENT = "ring", "event"


class ServerSettings(Limits):
    snapshot_seconds: float | None = Field(300.0, gt=0, le=1e9)
    snapshots_kept: int = Field(3, ge=1)
    writer_grace_seconds: float = Field(30.0, ge=0)


class TableSettings(Settings):
    kind: str
    capacity: int = Field(100_000, ge=1)
    lease_seconds: float = Field(10.0, gt=0)
    device: str = Field("auto", pattern=DEVICE_PATTERN)
    compress: Literal["auto"] | tuple[str, ...] = "auto"

    @field_validator("compress", mode="before")
    @classmethod
    def _as_names(cls, given: Any) -> Any:
        if given is None or isinstance(given, str):
            return {"auto": "auto", "none": ()}.get(str(given).lower(), (given,))
        if not (isinstance(given, Sequence) and all(isinstance(name, str) for name in given)):
            raise ValueError('should be "auto", "none" or a list of fields')
        return given


class PathSettings(TableSettings):
    kind: Literal["path"] = "path"
    capacity: int = Field(100_000, ge=1, lt=2**30)
    gamma: float = Field(0.99, ge=0, le=1)
    lam: float = Field(0.95, ge=0, le=1)
    returns: Literal["gae", "monte_carlo"] = "gae"
    whole_episodes: bool = False
    normalize: bool = False
    max_lag: int | None = Field(None, ge=0)
    policy: str = MAIN

    @field_validator("lam", mode="before")
    @classmethod
    def _from_a_half_life(cls, lam: Any) -> Any:
        if not isinstance(lam, Mapping):
            return lam
        ticks = lam.get("half_life")
        if (
            len(lam) != 1
            or type(ticks) is bool
            or not (isinstance(ticks, Real) and float(ticks) > 0)
        ):
            raise ValueError("should be a number, or { half_life = TICKS } with TICKS above 0")
        return 0.5 ** (1 / float(ticks))


class WindowSettings(TableSettings):
    kind: Literal["window"] = "window"
    capacity: int = Field(1_000_000, ge=1)
    window: int = Field(1, ge=1)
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

    @model_validator(mode="after")
    def _could_serve(self) -> Self:
        for key in ("window", "min_size"):
            if getattr(self, key) > self.capacity:
                raise ValueError(
                    f"{key} = {getattr(self, key)} is above capacity = {self.capacity}"
                )
        if self.tolerance and not self.samples_per_insert:
            raise ValueError("tolerance is that of samples_per_insert, which is not set")
        return self

    def check_batch(self, size: int, table: str) -> None:
        if self.tolerance and size > 2 * self.tolerance:
            raise ConfigError(
                f'table "{table}" has a tolerance of {self.tolerance:g} windows, so with batches '
                f"of {size} its sampler and writers could wait for each other for ever: raise the "
                f"tolerance to {size / 2:g} or more"
            )


def parse_table(values: Mapping[str, Any], section: str) -> TableSettings:
    kinds: dict[str, type[TableSettings]] = {"path": PathSettings, "window": WindowSettings}
    if (kind := str(values.get("kind", "path")).lower()) not in kinds:
        raise ConfigError(f'{section}.kind: unknown kind of table "{kind}"{suggest(kind, kinds)}')
    return kinds[kind].parse(values, section)


def check_shares(
    shares: Mapping[str, float], table: str, sources: Sequence[str] | None = None
) -> dict[str, float]:
    """`sources` is None where the scorer, and so its marks, are not known."""
    for source, share in shares.items():
        if source == RING:
            raise ConfigError(f'the ring of table "{table}" takes what the shares leave: omit it')
        if sources is not None and source not in sources:
            hint = suggest(source, sources[1:]) if sources[1:] else ", because it has no scorer"
            raise ConfigError(f'table "{table}" has no source "{source}"{hint}')
        if not (isinstance(share, Real) and 0 <= float(share) < math.inf):
            raise ConfigError(f'the share of "{source}" must be from 0 to 1, not {share!r}')
    if (total := sum(shares.values())) > 1 + 1e-12:
        raise ConfigError(
            f'the shares of table "{table}" add up to {total:g}, which is more than 1'
        )
    return dict(shares)
