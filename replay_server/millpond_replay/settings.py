"""The [server] section of a config."""

from pydantic import Field

from millpond_core.system.limits import Limits


class ServerSettings(Limits):
    snapshot_seconds: float | None = Field(300.0, gt=0, le=1e9)
    snapshots_kept: int = Field(3, ge=1)
    drop_tables: tuple[str, ...] = ()
    writer_grace_seconds: float = Field(30.0, ge=0)
    max_in_flight_bytes: int = Field(256 << 20, ge=1, lt=2**63)
    max_policy_bytes: int = Field(16 << 30, ge=1, lt=2**63)
