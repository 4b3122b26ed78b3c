"""What the shards of one table must have in common."""

from collections.abc import Sequence

from millpond_core.data.description import Description
from millpond_core.errors import ConfigError

_SAME_ON_EVERY_SHARD = (
    *("kind", "window", "stride", "episode_ends", "history", "alpha", "beta", "scorer"),
    *("min_size", "samples_per_insert", "gamma", "lam", "returns", "max_lag"),
)


def check_shards_agree(table: str, found: Sequence[Description]) -> None:
    """Raises `ConfigError` if the shards' descriptions are not those of one table."""
    for key, value in found[0].settings.items():
        if key in _SAME_ON_EVERY_SHARD and any(each.settings[key] != value for each in found):
            raise ConfigError(f"the shards differ in tables.{table}.{key}: give them one config")
    specs = [each.spec for each in found if each.spec]
    if any(each != specs[0] for each in specs):
        raise ConfigError(f'table "{table}" has other fields on one shard than on another')
