"""Has the newest policy evaluated beside training. It keeps the results, and the best policy."""

import json
import logging
import math
from concurrent.futures import Future
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from millpond_core.errors import MillpondError
from millpond_core.policies.base import Policy
from millpond_core.policies.files.policy_file import dump_policy
from millpond_core.system.activity import busy
from millpond_core.system.files import append_line, write_atomically
from millpond_core.system.run_folder import (
    BEST_POLICY,
    EVALUATIONS,
    FORMAT_VERSION,
    VIDEOS,
    read_lines,
    show_return,
)
from millpond_learner.reporting.report import Report

log = logging.getLogger("millpond")


class Evaluator(Protocol):
    """Plays episodes somewhere else.

    Attributes:
        every_steps: The steps of training from one evaluation to the next.
        conditions: The settings that must be equal for two results to be comparable.
    """

    every_steps: int
    conditions: dict[str, Any]

    def submit(self, policy_file: bytes) -> Future[dict[str, Any]]:
        """Starts an evaluation. The result is what `millpond evaluate --json` prints.

        It may also have a `video`, as a path in the run's folder, or else a `video_error`.
        """


class _Trial(NamedTuple):
    """An evaluation that is under way. `when` has the point of the run that its policy is from."""

    when: dict[str, Any]
    policy_file: bytes
    result: Future[dict[str, Any]]


def _merit(line: dict[str, Any]) -> tuple[float, float]:
    """Orders evaluations: by wins less losses if they had an opponent, and then by the return."""
    return line.get("wins", 0) - line.get("losses", 0), line["mean_return"]


class Evaluations:
    """Starts an evaluation whenever one is due and the last has ended. Training never waits."""

    def __init__(self, evaluator: Evaluator, policy: Policy, report: Report, folder: Path) -> None:
        self._evaluator = evaluator
        self._policy = policy
        self._report = report
        self._folder = folder
        self._trial: _Trial | None = None
        self._has_warned_of_video = False
        self._started_at_steps = report.latest.get("env_steps", 0)
        earlier = [*read_lines(folder / EVALUATIONS)] if (folder / BEST_POLICY).exists() else []
        comparable = takewhile(
            lambda line: line.get("conditions") == evaluator.conditions, reversed(earlier)
        )
        kept = (line for line in comparable if line["best"] and math.isfinite(line["mean_return"]))
        self._best = max(map(_merit, kept), default=(-math.inf, -math.inf))

    def after_update(self) -> None:
        if self._trial and self._trial.result.done():
            self._record()
        every = self._evaluator.every_steps
        is_due = self._report.latest["env_steps"] // every > self._started_at_steps // every
        if is_due and not self._trial:
            self._start()

    def finish(self) -> None:
        """Waits for the evaluation that is under way, and then for one of the last policy."""
        with busy("waiting for the last evaluation"):
            if self._trial:
                self._record()
            if self._report.latest.get("env_steps", 0) > self._started_at_steps:
                self._start()
                self._record()

    def _start(self) -> None:
        line = self._report.latest
        self._started_at_steps = line["env_steps"]
        when = {key: line[key] for key in ("env_steps", "wall_seconds", "policy_version")}
        policy_file = dump_policy(self._policy)
        self._trial = _Trial(when, policy_file, self._evaluator.submit(policy_file))

    def _record(self) -> None:
        assert self._trial
        (when, policy_file, result), self._trial = self._trial, None
        steps = f"{when['env_steps']:,}"
        try:
            line = {"format": FORMAT_VERSION, **when, **result.result()}
            if not math.isfinite(line["mean_return"]):
                raise MillpondError("the environment gave a reward that is not finite")
        except MillpondError as error:
            log.warning("the evaluation after %s steps failed: %s", steps, error)
            return
        self._keep_video(line)
        line["conditions"] = self._evaluator.conditions
        # Of two policies that score alike, the later has been trained for longer.
        line["best"] = _merit(line) >= self._best
        with self._report.trying_to_write(EVALUATIONS):
            if line["best"]:
                write_atomically(self._folder / BEST_POLICY, policy_file)
                self._best = _merit(line)
            append_line(self._folder / EVALUATIONS, json.dumps(line))
        self._report.add_evaluation(line)
        log.info("evaluation after %s steps: return %s", steps, show_return(line["mean_return"]))

    def _keep_video(self, line: dict[str, Any]) -> None:
        """Names an evaluation's video after its steps, and has its line say where that is."""
        if (error := line.pop("video_error", None)) and not self._has_warned_of_video:
            self._has_warned_of_video = True
            log.warning("the evaluations have no video: %s", error)
        if draft := line.pop("video", None):
            name = f"{VIDEOS}/{line['env_steps']:012}{draft.suffix}"
            with self._report.trying_to_write(VIDEOS):
                draft.replace(self._folder / name)
                line["video"] = name
