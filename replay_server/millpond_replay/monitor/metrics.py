"""The server's status as Prometheus metrics, made at each scrape."""

from collections.abc import Iterator
from typing import TypeAlias

from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.shard import Shard
from millpond_core.wire.messages import message_to_dict
from millpond_replay.monitor.status import Monitor

_Kind: TypeAlias = type[Gauge | Counter]

# Each of these is millpond_table_NAME, from the field NAME of a table's status.
_BY_TABLE: dict[str, tuple[_Kind, str]] = {
    "fill_ratio": (Gauge, "Steps that the table holds, as a share of its capacity."),
    "stored_bytes": (Gauge, "Bytes that the fields of the table's steps take, as they are stored."),
    "open_steps": (Gauge, "Steps whose path or window is not complete yet."),
    "ready_steps": (Gauge, "Steps that the table could serve now."),
    "prefetched_steps": (Gauge, "Steps that were sent to samplers and are not taken yet."),
    "credited_steps": (Gauge, "Steps that writers hold credit for and have not sent yet."),
    "policy_lag": (Gauge, "Mean age of the steps in the last batch taken, in policy versions."),
    "samplers": (Gauge, "Samplers that are connected to the table."),
    "inserted_steps": (Counter, "Steps that the table has stored."),
    "sampled_steps": (Counter, "Steps that samplers have taken."),
    "expired_leases": (Counter, "Credits that were taken back from writers that were too slow."),
    "refused_chunks": (Counter, "Chunks that the server has refused."),
    "writer_blocked_seconds": (Counter, "Time that all writers have waited for credit or room."),
    "sampler_blocked_seconds": (Counter, "Time that all samplers have waited for a batch."),
    "priority_updates": (Counter, "Priorities that samplers have sent for windows."),
    "stale_updates": (Counter, "Priorities that came for windows which had left the ring."),
    "field_updates": (Counter, "Windows that samplers have sent new fields for."),
    "stale_field_updates": (Counter, "Windows that new fields came for after they had gone."),
    "unscored_windows": (Counter, "Windows on which the scorer has failed."),
}
# These are the same for fields that are maps. Their keys become the label that is named here.
_BY_TABLE_AND_KEY: dict[str, tuple[_Kind, str, str]] = {
    "dropped_steps": (Counter, "reason", "Steps that were dropped without being served."),
    "served_windows": (Counter, "source", "Windows that samplers have taken."),
    "archive_fill_ratio": (Gauge, "archive", "Windows in the archive, as a share of its capacity."),
    "marked_windows": (Counter, "mark", "Windows that the scorer has marked."),
    "limiter_waits": (Counter, "side", "Times that the limiter has begun to hold a side back."),
}
# Each of these is millpond_fleet_NAME, from the field NAME of an actor's status.
_BY_ACTOR: dict[str, tuple[_Kind, str]] = {
    "lanes": (Gauge, "Environments that the actor steps."),
    "policy_version": (Gauge, "Version of the policy that was last sent to the actor."),
    "silent_seconds": (Gauge, "Time since the actor last sent or waited for anything."),
    "env_failures": (Counter, "Times that the actor has had to rebuild its environment."),
    "steps": (Counter, "Steps that were stored from the actor."),
    "blocked_seconds": (Counter, "Time that the actor has waited for credit or room."),
}
# Each of these is millpond_policy_NAME, from the field of a policy's results that is named here.
_BY_POLICY: dict[str, tuple[_Kind, str, str]] = {
    "episodes": (Counter, "episodes", "Episodes that the policy has played to their end."),
    "episode_return": (Gauge, "mean_return", "Mean return of the policy's last 100 episodes."),
    "episode_length": (Gauge, "mean_length", "Mean steps of the policy's last 100 episodes."),
}
# Each of these is millpond_NAME, from the field of the status that is named here.
_OF_THE_SERVER: dict[str, tuple[_Kind, str, str]] = {
    "connected_actors": (Gauge, "actors", "Writers that are connected to the server."),
    "waiting_actors": (Gauge, "waiting_actors", "Writers that are waiting for credit or room."),
    "episodes": (Counter, "episodes", "Episodes that have ended, over all actors."),
    "episode_return": (Gauge, "mean_return", "Mean return of the last 100 episodes."),
    "episode_length": (Gauge, "mean_length", "Mean steps of the last 100 episodes."),
    "server_busy_seconds": (Counter, "busy_seconds", "Time that the table thread has worked."),
    "in_flight_bytes": (Gauge, "in_flight_bytes", "Bytes that are on their way in or out."),
    "run_finished": (Gauge, "finished", "1 once the run has finished, and 0 until then."),
    "snapshots": (Counter, "snapshots", "Snapshots that this server has taken."),
    "failed_snapshots": (Counter, "failed_snapshots", "Snapshots that had to be given up."),
    "snapshot_age_seconds": (Gauge, "snapshot_age_seconds", "Time since the last snapshot began."),
}


class StatusCollector(Collector):
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[Metric]:
        status = self._monitor.read()
        yield from _table_metrics(status)
        yield from _fleet_metrics(status)
        yield from _policy_metrics(status)
        yield from _server_metrics(status)


def _table_metrics(status: pb.Status) -> Iterator[Metric]:
    for name, (kind, meaning) in _BY_TABLE.items():
        family = kind(f"millpond_table_{name}", meaning, labels=["table"])
        for table, fields in status.tables.items():
            family.add_metric([table], getattr(fields, name))
        yield family
    for name, (kind, label, meaning) in _BY_TABLE_AND_KEY.items():
        family = kind(f"millpond_table_{name}", meaning, labels=["table", label])
        for table, fields in status.tables.items():
            for key, value in getattr(fields, name).items():
                family.add_metric([table, key], value)
        yield family


def _fleet_metrics(status: pb.Status) -> Iterator[Metric]:
    for name, (kind, meaning) in _BY_ACTOR.items():
        family = kind(f"millpond_fleet_{name}", meaning, labels=["actor", "host"])
        for actor, fields in status.fleet.items():
            family.add_metric([actor, fields.host], getattr(fields, name))
        yield family


def _policy_metrics(status: pb.Status) -> Iterator[Metric]:
    for name, (kind, field, meaning) in _BY_POLICY.items():
        family = kind(f"millpond_policy_{name}", meaning, labels=["policy"])
        for policy, results in status.by_policy.items():
            if (value := message_to_dict(results)[field]) is not None:
                family.add_metric([policy], value)
        yield family
    meaning = "Recent mean of what was logged in the policy's episodes."
    info = Gauge("millpond_policy_info", meaning, labels=["policy", "name"])
    for policy, results in status.by_policy.items():
        for name, mean in results.info.items():
            info.add_metric([policy, name], mean)
    yield info


def _server_metrics(status: pb.Status) -> Iterator[Metric]:
    versions = Gauge("millpond_policy_version", "Newest version of the policy.", labels=["policy"])
    for policy, version in status.policy_versions.items():
        versions.add_metric([policy], version)
    yield versions
    info = Gauge("millpond_info", "Recent mean of an entry of env.log_info.", labels=["name"])
    for name, mean in status.info.items():
        info.add_metric([name], mean)
    yield info
    shards = Shard.parse(status.shard or None).total
    yield Gauge("millpond_shards", "Servers that share the run, with this one.", shards)
    for name, (kind, field, meaning) in _OF_THE_SERVER.items():
        is_optional = pb.Status.DESCRIPTOR.fields_by_name[field].has_presence
        if not is_optional or status.HasField(field):
            yield kind(f"millpond_{name}", meaning, getattr(status, field))
