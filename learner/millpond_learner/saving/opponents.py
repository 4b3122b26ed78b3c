"""The files of a game's opponents, which a learner keeps in its folder and publishes to actors."""

import logging
from pathlib import Path

import torch

from millpond_core.client.run import RunClient
from millpond_core.errors import MillpondError
from millpond_core.policies.base import Policy
from millpond_core.policies.files.policy_file import dump_policy, read_policy
from millpond_core.policies.opponents import OF_THE_POOL, SAVED, copy_in, file_of, published_as
from millpond_core.system.files import write_atomically
from millpond_core.system.run_folder import POOL
from millpond_learner.reporting.report import Report
from millpond_learner.settings import Job

log = logging.getLogger("millpond")


class OpponentFiles:
    """Copies the saved opponents that a config names, and keeps the pool of self-play.

    The pool is the folder pool/, with a policy's file for each member, named after the run's steps.
    A resumed run reads the copies and the pool from its folder, so its opponents stay the same.
    """

    def __init__(self, client: RunClient, job: Job, report: Report) -> None:
        self._client = client
        self._job = job
        self._report = report
        self._saved = {name: self._copied(name) for name in job.saved_opponents}
        self._pool: dict[int, bytes] = {}
        for path in (job.folder / POOL).glob("*.safetensors") if job.self_play else ():
            try:
                read_policy(path)
                self._pool[int(path.stem)] = path.read_bytes()
            except (MillpondError, ValueError):
                log.warning("%s is no sound member of the pool, and is left out", path)

    def start(self, policy: Policy) -> None:
        """Publishes what there is. The first policy is the first member of a pool."""
        if self._job.self_play and not self._pool:
            self._add(policy, self._report.latest.get("env_steps", 0))
        elif self._pool or self._saved:
            self._publish()

    def after_update(self, policy: Policy) -> None:
        """Lets the policy join the pool, if that is due."""
        if settings := self._job.self_play:
            steps = self._report.latest["env_steps"]
            if steps // settings.every_steps > max(self._pool) // settings.every_steps:
                self._add(policy, steps)

    def _add(self, policy: Policy, steps: int) -> None:
        assert self._job.self_play
        self._pool[steps] = dump_policy(policy)
        oldest = sorted(self._pool)[: -self._job.self_play.pool]
        self._pool = {number: each for number, each in self._pool.items() if number not in oldest}
        with self._report.trying_to_write(POOL):
            self._member(steps).parent.mkdir(exist_ok=True)
            write_atomically(self._member(steps), self._pool[steps])
            for number in oldest:
                self._member(number).unlink(missing_ok=True)
        self._publish()

    def _member(self, steps: int) -> Path:
        return self._job.folder / POOL / f"{steps:012}.safetensors"

    def _copied(self, name: str) -> bytes:
        copy = copy_in(self._job.folder, name)
        read_policy(source := file_of(name, self._job.folder, [self._job.name]))
        file = source.read_bytes()
        if source != copy:
            with self._report.trying_to_write(copy.parent.name):
                copy.parent.mkdir(exist_ok=True)
                write_atomically(copy, file)
        return file

    def _publish(self) -> None:
        files = {f"{SAVED}{name}": file for name, file in self._saved.items()}
        files |= {f"{OF_THE_POOL}{steps}": file for steps, file in self._pool.items()}
        as_tensors = {
            k: torch.frombuffer(bytearray(f), dtype=torch.uint8) for k, f in files.items()
        }
        self._client.publish(as_tensors, name=published_as(self._job.name))
