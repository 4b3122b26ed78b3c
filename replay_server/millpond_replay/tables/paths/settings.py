"""The keys of a path table's section in a config."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal

from pydantic import Field, field_validator

from millpond_core.system.settings import MAIN
from millpond_replay.tables.settings import QueueSettings


class PathSettings(QueueSettings):
    fixed_keys = ("gamma", "lam", "returns", "whole_episodes")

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
            len(lam) == 1
            and type(ticks) is not bool
            and isinstance(ticks, Real)
            and float(ticks) > 0
        ):
            return 0.5 ** (1 / float(ticks))
        raise ValueError("should be a number, or { half_life = TICKS } with TICKS above 0")
