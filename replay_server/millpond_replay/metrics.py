"""The server's status as Prometheus metrics, made at each scrape."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from millpond_replay.status import Monitor

# Each is millpond_table_NAME, from the field NAME of a table's status.
_BY_TABLE: dict[str, tuple[type[Gauge | Counter], str]] = {
    "fill_ratio": (Gauge, "Steps held over capacity."),
    "open_steps": (Gauge, "Steps whose path or window is not complete."),
    "ready_steps": (Gauge, "Steps that could be served."),
    "prefetched_steps": (Gauge, "Steps sent to samplers and not yet taken."),
    "credited_steps": (Gauge, "Steps that writers hold credit for."),
    "policy_lag": (Gauge, "Mean age of the last batch taken, in policy versions."),
    "samplers": (Gauge, "Open sample streams."),
    "inserted_steps": (Counter, "Steps stored."),
    "sampled_steps": (Counter, "Steps that samplers have taken."),
    "expired_leases": (Counter, "Credits reclaimed from writers that did not use them in time."),
    "refused_chunks": (Counter, "Chunks that the server refused."),
    "writer_blocked_seconds": (Counter, "Time spent waiting for credit or room, over all writers."),
    "sampler_blocked_seconds": (Counter, "Time spent waiting for a batch, over all samplers."),
    "priority_updates": (Counter, "Priorities sent for windows."),
    "stale_updates": (Counter, "Priorities sent for windows that had left the ring."),
    "unscored_windows": (Counter, "Windows on which the scorer failed."),
}
# The same for fields that are maps, whose keys are a second label.
_BY_TABLE_AND: dict[str, tuple[type[Gauge | Counter], str, str]] = {
    "dropped_steps": (Counter, "reason", "Steps never served."),
    "served_windows": (Counter, "source", "Windows that samplers have taken."),
    "archive_fill_ratio": (Gauge, "archive", "Windows held over capacity."),
    "marked_windows": (Counter, "mark", "Windows that the scorer has marked."),
    "limiter_waits": (Counter, "side", "Times that the limiter began to hold a side back."),
}
# Each is millpond_fleet_NAME, from the field NAME of an actor's status.
_BY_ACTOR: dict[str, tuple[type[Gauge | Counter], str]] = {
    "lanes": (Gauge, "The actor's environments."),
    "policy_version": (Gauge, "The version last sent to the actor."),
    "silent_seconds": (Gauge, "Time since the actor last sent or waited for anything."),
    "env_failures": (Counter, "Times that the actor has had to rebuild its environment."),
    "steps": (Counter, "Steps stored from the actor."),
    "blocked_seconds": (Counter, "Time that the actor spent waiting for credit or room."),
}


class StatusCollector(Collector):
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[Metric]:
        status = self._monitor.read()
        for name, (kind, meaning) in _BY_TABLE.items():
            family = kind(f"millpond_table_{name}", meaning, labels=["table"])
            for table, figures in status.tables.items():
                family.add_metric([table], getattr(figures, name))
            yield family

        for name, (kind, meaning) in _BY_ACTOR.items():
            family = kind(f"millpond_fleet_{name}", meaning, labels=["actor", "host"])
            for actor, state in status.fleet.items():
                family.add_metric([actor, state.host], getattr(state, name))
            yield family

        for name, (kind, label, meaning) in _BY_TABLE_AND.items():
            family = kind(f"millpond_table_{name}", meaning, labels=["table", label])
            for table, figures in status.tables.items():
                for key, value in getattr(figures, name).items():
                    family.add_metric([table, key], value)
            yield family

        versions = Gauge("millpond_policy_version", "The newest version.", labels=["policy"])
        for name, version in status.policy_versions.items():
            versions.add_metric([name], version)
        yield versions

        yield Gauge("millpond_connected_actors", "Open write streams.", status.actors)
        yield Gauge(
            "millpond_waiting_actors",
            "Writers that wait for credit or room.",
            status.waiting_actors,
        )
        yield Counter("millpond_episodes", "Episodes that have ended.", status.episodes)
        yield Counter("millpond_server_busy_seconds", "Time spent on tables.", status.busy_seconds)
        yield Gauge("millpond_run_finished", "1 once the run is over, else 0.", status.finished)
        yield Counter("millpond_snapshots", "Snapshots taken.", status.snapshots)
        yield Counter("millpond_failed_snapshots", "Those given up.", status.failed_snapshots)
        if status.HasField("snapshot_age_seconds"):
            age = status.snapshot_age_seconds
            yield Gauge("millpond_snapshot_age_seconds", "Since the newest one began.", age)
        if status.HasField("mean_return"):
            yield Gauge(
                "millpond_episode_return", "Mean of the last 100 episodes.", status.mean_return
            )
