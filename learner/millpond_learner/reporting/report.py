"""What a learner tells of its progress: its files, Prometheus, trackers and the log."""

import json
import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge

from millpond_core.data.tree import dotted, flatten
from millpond_core.errors import MillpondError
from millpond_core.system.files import why_unwritable, write_atomically
from millpond_core.system.run_folder import (
    CURVE,
    FORMAT_VERSION,
    METRICS,
    SUMMARY,
    TENSORBOARD,
    describe,
)
from millpond_core.system.stopping import saving
from millpond_learner.reporting.curve import draw_run
from millpond_learner.reporting.metrics_file import MetricsFile
from millpond_learner.reporting.waste import WasteWatch
from millpond_learner.trackers.base import Tracker

log = logging.getLogger("millpond")

LOG_SECONDS = 5.0
_TRACK_SECONDS = 1.0
_MOST_TIME_DRAWING = 0.01  # This is a share of the learner's time.
_NOT_TRACKED = ("format", "env_steps", "evaluation", "bottleneck", "reserved_seeds")
_OF_AN_EVALUATION = ("mean_return", "mean_length", "info", "wins", "draws", "losses")
_NOT_IN_THE_SUMMARY = ("figures", "fill_ratio", "policy_lag", "reserved_seeds", "bottleneck")


@dataclass(frozen=True)
class Update:
    """What there is to report after one update.

    Attributes:
        metrics: What the algorithm returned. The run's files call these "figures".
        skipped: Whether any of the update was skipped for not being finite.
        execution: How its gradient steps ran.
        env_steps: The run's steps so far.
        blocked_seconds: The time spent waiting for batches so far.
        status: The replay server's status.
        bottleneck: What the server last named as the bottleneck of this learner's table.
        policy_lag: The mean lag of the update's last batch, or None to report the status's.
    """

    metrics: dict[str, float]
    skipped: bool
    execution: str
    policy_version: int
    env_steps: int
    steps_per_second: float | None
    blocked_seconds: float
    status: dict[str, Any]
    bottleneck: str | None = None
    policy_lag: float | None = None


class Report:
    """Writes a learner's progress to the run's folder, and to a Prometheus registry.

    Where several policies act, its returns, lengths and `info` are those of `policy`.

    Attributes:
        latest: The line of metrics of the newest update, which is empty before the first.
    """

    def __init__(
        self,
        folder: Path,
        table: str,
        registry: CollectorRegistry,
        policy: str = "",
        trackers: Sequence[Tracker] = (),
    ) -> None:
        self.latest: dict[str, Any] = {}
        self._folder = folder
        self._table = table
        self._policy = policy
        self._execution: str | None = None
        self._file = MetricsFile(folder)
        self._unwritable: set[str] = set()
        self._trackers = trackers
        self._tracked_steps = -1
        self._tracked_at = self._drawing_is_due_at = -math.inf
        self._waste_watch = WasteWatch(table)
        self._started = time.monotonic()
        self._logged_at = self._started

        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"millpond_learner_{name}", meaning, registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"millpond_learner_{name}", meaning, labels, registry=registry)

        self._counters = {
            "updates": counter("updates", "Updates that this learner has made."),
            "skipped_updates": counter(
                "skipped_updates", "Updates skipped, wholly or in part, for not being finite."
            ),
            "env_steps": counter("steps", "Environment steps that this learner has trained on."),
            "blocked_seconds": counter(
                "blocked_seconds", "Time that this learner has spent waiting for batches."
            ),
        }
        self._failed_writes = counter("failed_writes", "Files that could not be written.")
        self._version = gauge("policy_version", "Version of the policy that was last published.")
        self._metrics = gauge("figure", "The algorithm's metrics for its last update.", "name")
        self._evaluation = gauge("evaluation", "The results of the latest evaluation.", "name")

    def state_dict(self) -> dict[str, Any]:
        return {"latest": self.latest, "bytes": self._file.size, "execution": self._execution}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resumes, and cuts from metrics.jsonl the updates that came after the checkpoint."""
        self.latest = state["latest"]
        self._execution = state["execution"]
        self._started -= self.latest.get("wall_seconds", 0.0)
        self._file.go_back(state["bytes"], self.latest.get("updates", 0))

    def add(self, update: Update) -> None:
        """Reports one update, and makes its line the `latest`."""
        self._execution = update.execution
        status = update.status
        table = status["tables"][self._table]
        results = status["by_policy"].get(self._policy, status)
        metrics = {name: float(value) for name, value in update.metrics.items()}
        line = {
            "format": FORMAT_VERSION,
            "env_steps": update.env_steps,
            "wall_seconds": time.monotonic() - self._started,
            "steps_per_second": update.steps_per_second,
            "mean_return": results["mean_return"],
            "mean_length": results["mean_length"],
            "info": results["info"],
            "evaluation": self.latest.get("evaluation"),
            "episodes": results["episodes"],
            "updates": self.latest.get("updates", 0) + 1,
            "skipped_updates": self.latest.get("skipped_updates", 0) + update.skipped,
            "policy_version": update.policy_version,
            "reserved_seeds": status["reserved_seeds"],
            "actors": results["actors"],
            "fill_ratio": table["fill_ratio"],
            "policy_lag": table["policy_lag"] if update.policy_lag is None else update.policy_lag,
            "inserted_steps": table["inserted_steps"],
            "dropped_steps": table["dropped_steps"],
            "blocked_seconds": update.blocked_seconds,
            "bottleneck": update.bottleneck,
            "figures": {name: v if math.isfinite(v) else None for name, v in metrics.items()},
        }
        if status["by_policy"]:
            line["by_policy"] = status["by_policy"]
        for key, counter in self._counters.items():
            counter.inc(line[key] - self.latest.get(key, 0))
        self._version.set(update.policy_version)
        for name, value in metrics.items():
            self._metrics.labels(name).set(value)
        self.latest = line
        self._waste_watch.add(line)
        with self.trying_to_write(METRICS):
            self._file.add(line)
        if time.monotonic() >= self._tracked_at + _TRACK_SECONDS:
            self._track_latest()
        if time.monotonic() - self._logged_at >= LOG_SECONDS:
            self._logged_at = time.monotonic()
            log.info("%s", describe(line))

    def add_evaluation(self, evaluation: dict[str, Any]) -> None:
        """Reports a line of evaluations.jsonl. Later lines of metrics repeat its main results."""
        results = {key: evaluation[key] for key in _OF_AN_EVALUATION if key in evaluation}
        self.latest = self.latest | {
            "evaluation": {"env_steps": evaluation["env_steps"], **results}
        }
        for path, value in flatten(results).items():
            self._evaluation.labels(dotted(path)).set(value)
        self._track({"evaluation": results}, evaluation["env_steps"], evaluation.get("video"))

    def flush(self) -> None:
        """Makes metrics.jsonl end with the newest update."""
        with self.trying_to_write(METRICS):
            self._file.end_with(self.latest)

    def draw(self, last: bool) -> None:
        """Redraws the learning curve, unless that was done lately and this is not the `last`."""
        self._track_latest()
        started = time.monotonic()
        if last or started >= self._drawing_is_due_at:
            # A stop that cut the import of matplotlib short would break the last picture.
            with saving(loss=None), self.trying_to_write(CURVE):
                if picture := draw_run(self._folder):
                    write_atomically(self._folder / CURVE, picture)
            self._drawing_is_due_at = started + (time.monotonic() - started) / _MOST_TIME_DRAWING

    def count_failed_write(self) -> None:
        self._failed_writes.inc()

    @contextmanager
    def trying_to_write(self, name: str) -> Iterator[None]:
        """Counts a failure to write the named file, and warns once, so that the run goes on."""
        try:
            yield
        except OSError as error:
            self.count_failed_write()
            if name not in self._unwritable:
                cause = why_unwritable(self._folder, error)
                log.warning("cannot write %s: %s", self._folder / name, cause)
            self._unwritable.add(name)
        else:
            self._unwritable.discard(name)

    def summarize(self, stopped_by: str) -> None:
        """Writes summary.json."""
        summary = {k: v for k, v in self.latest.items() if k not in _NOT_IN_THE_SUMMARY}
        summary |= {"execution": self._execution, "stopped_by": stopped_by}
        text = json.dumps(summary, indent=2) + "\n"
        try:
            write_atomically(self._folder / SUMMARY, text.encode())
        except OSError as error:
            cause = why_unwritable(self._folder, error)
            raise MillpondError(f"cannot write {self._folder / SUMMARY}: {cause}") from None
        log.info("stopped by %s: %s", stopped_by, describe(self.latest))

    def _track_latest(self) -> None:
        line = {key: each for key, each in self.latest.items() if key not in _NOT_TRACKED}
        if (steps := self.latest["env_steps"]) > self._tracked_steps:
            self._tracked_steps, self._tracked_at = steps, time.monotonic()
            groups = {key: each for key, each in line.items() if isinstance(each, dict)}
            self._track(
                {"run": {k: v for k, v in line.items() if k not in groups}, **groups}, steps
            )

    def _track(self, groups: dict[str, Any], steps: int, video: str | None = None) -> None:
        """Gives the trackers nested numbers, but for those that are None."""
        metrics = {"/".join(path): v for path, v in flatten(groups).items() if v is not None}
        for tracker in self._trackers:
            with self.trying_to_write(TENSORBOARD):  # No other tracker writes in this process.
                tracker.log(metrics, steps)
                if video:
                    tracker.log_video(self._folder / video, steps)
