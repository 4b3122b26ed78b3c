"""What a learner tells of its progress: metrics.jsonl, summary.json, Prometheus and the log."""

import json
import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge

from millpond_core.files import write_atomically
from millpond_core.run_folder import CURVE, FORMAT_VERSION, METRICS, SUMMARY, TENSORBOARD, describe
from millpond_learner.board import Board
from millpond_learner.curve import draw_curve
from millpond_learner.intake import Intake

log = logging.getLogger("millpond")
LOG_SECONDS = 5.0


class Report:
    def __init__(self, folder: Path, table: str, registry: CollectorRegistry) -> None:
        self.latest: dict[str, Any] = {}
        self._folder, self._table, self._unwritable = folder, table, set[str]()
        self._board = Board(folder / TENSORBOARD)
        self._started = self._logged = time.monotonic()

        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"millpond_learner_{name}", meaning, registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"millpond_learner_{name}", meaning, labels, registry=registry)

        self._counters = {
            "updates": counter("updates", "Updates made."),
            "skipped_updates": counter("skipped_updates", "Those not finite, wholly or in part."),
            "env_steps": counter("steps", "Steps trained on."),
            "blocked_seconds": counter("blocked_seconds", "Time spent waiting for batches."),
        }
        self._version = gauge("policy_version", "The version last published.")
        self._figures = gauge("figure", "The algorithm's figures for its last update.", "name")

    def state_dict(self) -> dict[str, Any]:
        metrics = self._folder / METRICS
        return {"latest": self.latest, "bytes": metrics.stat().st_size if metrics.exists() else 0}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Cuts metrics.jsonl back to the checkpoint: the updates after it are lost."""
        self.latest = state["latest"]
        self._started -= self.latest.get("wall_seconds", 0.0)
        if self.state_dict()["bytes"] > state["bytes"]:
            os.truncate(self._folder / METRICS, state["bytes"])

    def add(
        self, intake: Intake, status: dict[str, Any], version: int, figures: Any, skipped: bool
    ) -> None:
        table = status["tables"][self._table]
        figures = {name: float(value) for name, value in figures.items()}
        line = {
            "format": FORMAT_VERSION,
            "env_steps": intake.steps,
            "wall_seconds": time.monotonic() - self._started,
            "steps_per_second": intake.steps_per_second,
            "mean_return": status["mean_return"],
            "episodes": status["episodes"],
            "updates": self.latest.get("updates", 0) + 1,
            "skipped_updates": self.latest.get("skipped_updates", 0) + skipped,
            "policy_version": version,
            "reserved_seeds": status["reserved_seeds"],
            "actors": status["actors"],
            "fill_ratio": table["fill_ratio"],
            "policy_lag": table["policy_lag"],
            "inserted_steps": table["inserted_steps"],
            "dropped_steps": table["dropped_steps"],
            "blocked_seconds": intake.blocked_seconds,
            "figures": {name: v if math.isfinite(v) else None for name, v in figures.items()},
        }
        for key, counter in self._counters.items():
            counter.inc(line[key] - self.latest.get(key, 0))
        self._version.set(version)
        for name, value in figures.items():
            self._figures.labels(name).set(value)
        self.latest = line
        with self.trying_to_write(METRICS), (self._folder / METRICS).open("ab", 0) as file:
            text, size = json.dumps(line).encode() + b"\n", file.tell()
            if file.write(text) < len(text):
                file.truncate(size)
        with self.trying_to_write(TENSORBOARD):
            self._board.add(line)
        if time.monotonic() - self._logged >= LOG_SECONDS:
            self._logged = time.monotonic()
            log.info("%s", describe(line))

    def draw(self, last: bool) -> None:
        with self.trying_to_write(CURVE):
            if picture := draw_curve(self._folder / METRICS):
                write_atomically(self._folder / CURVE, picture)
        with self.trying_to_write(TENSORBOARD):
            self._board.add(self.latest, last)

    @contextmanager
    def trying_to_write(self, name: str) -> Iterator[None]:
        """A full disk costs the file's new contents and one warning, and the run goes on."""
        try:
            yield
        except OSError as error:
            if name not in self._unwritable:
                log.warning("cannot write %s: %s", self._folder / name, error.strerror)
            self._unwritable.add(name)
        else:
            self._unwritable.discard(name)

    def summarize(self, stopped_by: str) -> None:
        passing = ("figures", "fill_ratio", "policy_lag", "reserved_seeds")
        summary = {key: value for key, value in self.latest.items() if key not in passing}
        text = json.dumps(summary | {"stopped_by": stopped_by}, indent=2) + "\n"
        write_atomically(self._folder / SUMMARY, text.encode())
        log.info("stopped by %s: %s", stopped_by, describe(self.latest))
