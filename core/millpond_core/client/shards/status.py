"""The statuses of several shards, as that of one server."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from millpond_core.system.run_info import RECENT_EPISODES

# The first of these that any shard names is the bottleneck of them all.
_BOTTLENECKS = ("network", "server", "learner", "actors", "credit", "none", "")

# Every other number is a count, and is summed.
_COMBINE: dict[str, Callable[[Sequence[Any]], Any]] = {
    **dict.fromkeys(("policy_versions", "reserved_seeds", "samplers", "busy_ratio"), max),
    **dict.fromkeys(("snapshot_age_seconds", "round_trip_seconds", "policy_lag", "ticket"), max),
    **dict.fromkeys(("fill_ratio", "archive_fill_ratio", "info", "sampler_blocked_ratio"), fmean),
    **dict.fromkeys(("writer_blocked_ratio", "mean_return", "mean_length"), fmean),
    "finished": any,
    "bottleneck": lambda verdicts: min(verdicts, key=_BOTTLENECKS.index),
}
_NOT_COMBINED = ("fleet", "recent_episodes")


def added_up(statuses: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    total: dict[str, Any] = _combined(statuses, sum)
    del total["shard"]
    total["mean_return"] = _recent_mean(statuses, "returns")
    total["mean_length"] = _recent_mean(statuses, "lengths")
    total["actors_by_shard"] = {each["shard"]: each["actors"] for each in statuses}
    # A shard with no writers would always ask for more actors.
    fed = _combined([each for each in statuses if each["actors"]] or statuses, sum)
    for name, table in fed["tables"].items():
        total["tables"][name] |= {key: table[key] for key in ("bottleneck", "writer_blocked_ratio")}
    total["fleet"] = {}
    for status in statuses:
        for name, actor in status["fleet"].items():
            is_taken = name in total["fleet"]
            total["fleet"][f"{name} on {status['shard']}" if is_taken else name] = actor
    return total


def _recent_mean(statuses: Sequence[Mapping[str, Any]], key: str) -> float | None:
    """Returns the mean of the last 100 episodes. Shards share those as they share the writers."""
    known = [each for each in statuses if each["recent_episodes"][key]]
    # A shard's last episodes are old if it has lost its writers.
    current = [each for each in known if each["actors"]] or known
    writers = [max(each["actors"], 1) for each in current]
    recent: list[float] = []
    for status, own_writers in zip(current, writers, strict=True):
        share = math.ceil(RECENT_EPISODES * own_writers / sum(writers))
        recent += status["recent_episodes"][key][-share:]
    return fmean(recent) if recent else None


def _combined(values: Sequence[Any], combine: Callable[[Sequence[Any]], Any]) -> Any:
    values = [each for each in values if each is not None]
    if not values:
        return None
    if isinstance(values[0], Mapping):
        keys = dict.fromkeys(key for each in values for key in each if key not in _NOT_COMBINED)
        return {
            key: _combined([each.get(key) for each in values], _COMBINE.get(key, combine))
            for key in keys
        }
    if isinstance(values[0], str) and combine is sum:
        return next(filter(None, values), "")
    return combine(values)
