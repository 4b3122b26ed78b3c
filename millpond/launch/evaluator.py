"""The process in which a learner's policies are evaluated, so that training need not wait."""

import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from millpond.launch import process
from millpond.launch.user_code import UserCode
from millpond_actor.heartbeat import Heartbeat
from millpond_actor.settings import ActorSettings, EnvSettings, EvaluationSettings
from millpond_core.errors import MillpondError, how_it_ended

log = logging.getLogger("millpond")


class Task(NamedTuple):
    """What the process needs to know. Every evaluation plays the episodes of the same `seed`."""

    env: EnvSettings
    actor: ActorSettings
    evaluation: EvaluationSettings
    seed: int


class EvaluatorProcess:
    """An `Evaluator`. Its process starts with the first evaluation, and again after a failure."""

    def __init__(self, task: Task, code: UserCode) -> None:
        assert task.evaluation.every_steps
        self.every_steps = task.evaluation.every_steps
        self.conditions = task.evaluation.model_dump(exclude={"every_steps"})
        self._task = task
        self._code = code
        self._thread = ThreadPoolExecutor(1, "millpond-evaluator")
        self._process: subprocess.Popen[bytes] | None = None

    def submit(self, policy_file: bytes) -> Future[dict[str, Any]]:
        messages: list[Any] = [policy_file]
        if self._process is None or self._process.poll() is not None:
            self._start()
            messages = [(sys.path, self._code), self._task, *messages]
        return self._thread.submit(self._ask, messages)

    def close(self) -> None:
        """Ends the process, and with it any evaluation that is under way."""
        if self._process:
            process.signal_group(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._thread.shutdown()

    def _start(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as m; m.main({theirs.fileno()})"],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | dict.fromkeys(process.THREAD_VARIABLES, "1"),
                start_new_session=True,  # Ctrl-C is for the learner, which then ends this.
            )

    def _ask(self, messages: list[Any]) -> dict[str, Any]:
        assert self._process
        with suppress(ConnectionError):  # A process that could not start has sent the reason.
            for message in messages:
                self._connection.send(message)
        try:
            answer: dict[str, Any] | str = self._connection.recv()
        except (EOFError, ConnectionError):
            raise MillpondError(f"its process {how_it_ended(self._process.wait())}") from None
        if isinstance(answer, str):
            process.signal_group(self._process.pid, signal.SIGKILL)
            self._process.wait()
            raise MillpondError(answer)
        return answer


def main(descriptor: int) -> None:
    """Answers each policy's file with its result, or else with the text of a failure."""
    process.die_with_parent(signal.SIGKILL)
    process.set_name("evaluator")
    process.prepare(threads=1)
    connection = Connection(descriptor)
    try:
        paths, code = connection.recv()
        sys.path += [path for path in paths if path not in sys.path]
        code.load()
        _serve(connection, connection.recv())
    except MillpondError as error:
        connection.send("\n".join([str(error), *getattr(error, "__notes__", ())]))


def _serve(connection: Connection, task: Task) -> None:
    from millpond_actor.environments import steps_as_a_whole
    from millpond_actor.evaluate import Player
    from millpond_core.policies.file import load_policy

    settings = task.evaluation
    is_one_simulator = steps_as_a_whole(task.env)
    enough = task.env.lanes if is_one_simulator else settings.episodes
    env = task.env.model_copy(update={"lanes": settings.lanes or min(task.env.lanes, enough)})
    heartbeat = Heartbeat()
    if seconds := task.actor.hang_seconds:
        watching = threading.Thread(target=_report_a_hang, args=(heartbeat, seconds, connection))
        watching.daemon = True
        watching.start()
    with ExitStack() as stack:
        vector = None
        while True:
            with tempfile.NamedTemporaryFile() as file:
                Path(file.name).write_bytes(connection.recv())
                policy = load_policy(file.name)
            player = Player(policy, env, task.actor, task.seed, True, settings.max_steps, heartbeat)
            vector = vector or stack.enter_context(player.opened())
            connection.send(player.play(vector, settings.episodes))
            # New environments remember nothing of the last evaluation. A whole vector stays open,
            # because some simulators can be made only once in a process.
            if not is_one_simulator:
                stack.close()
                vector = None


def _report_a_hang(heartbeat: Heartbeat, seconds: float, connection: Connection) -> None:
    while True:
        call = heartbeat.call
        time.sleep(seconds)
        if call is not None and heartbeat.call == call:
            connection.send(f"the environment hung for over {seconds:g} s (actor.hang_seconds)")
