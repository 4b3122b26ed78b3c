"""The server's sections of a config: [tables.NAME]."""

from typing import Literal

from pydantic import Field

from millpond_core.settings import DEVICE_PATTERN, MAIN, Settings


class PathSettings(Settings):
    kind: Literal["path"] = "path"
    capacity: int = Field(100_000, ge=1)
    gamma: float = Field(0.99, ge=0, le=1)
    lam: float = Field(0.95, ge=0, le=1)
    returns: Literal["gae", "monte_carlo"] = "gae"
    whole_episodes: bool = False
    normalize: bool = False
    max_lag: int | None = Field(None, ge=0)
    policy: str = MAIN
    lease_seconds: float = Field(10.0, gt=0)
    device: str = Field("auto", pattern=DEVICE_PATTERN)
