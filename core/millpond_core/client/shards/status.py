"""The statuses of several shards, as that of one server."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

# The first of these that any shard names is the bottleneck of them all.
_BOTTLENECKS = ("network", "server", "learner", "actors", "credit", "none", "")

# Every other number is a count, and is summed.
_COMBINE: dict[str, Callable[[Sequence[Any]], Any]] = {
    **dict.fromkeys(("policy_versions", "reserved_seeds", "samplers", "busy_ratio"), max),
    **dict.fromkeys(("snapshot_age_seconds", "round_trip_seconds", "policy_lag", "ticket"), max),
    **dict.fromkeys(("fill_ratio", "archive_fill_ratio", "info", "sampler_blocked_ratio"), fmean),
    "writer_blocked_ratio": fmean,
    "finished": any,
    "bottleneck": lambda verdicts: min(verdicts, key=_BOTTLENECKS.index),
}


def added_up(statuses: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    total: dict[str, Any] = _combined(statuses, sum)
    del total["shard"]
    for key in ("mean_return", "mean_length"):
        # A shard's mean is of its own last episodes, which are old if it has lost its writers.
        known = [each for each in statuses if each[key] is not None]
        current = [each for each in known if each["actors"]] or known
        weights = [max(each["actors"], 1) for each in current]
        total[key] = fmean([each[key] for each in current], weights) if current else None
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


def _combined(values: Sequence[Any], combine: Callable[[Sequence[Any]], Any]) -> Any:
    values = [each for each in values if each is not None]
    if not values:
        return None
    if isinstance(values[0], Mapping):
        keys = dict.fromkeys(key for each in values for key in each if key != "fleet")
        return {
            key: _combined([each.get(key) for each in values], _COMBINE.get(key, combine))
            for key in keys
        }
    if isinstance(values[0], str) and combine is sum:
        return next(filter(None, values), "")
    return combine(values)
