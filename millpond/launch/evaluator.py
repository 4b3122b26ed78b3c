"""The process in which a learner's policies are evaluated, so that training need not wait."""

import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from millpond.launch import process
from millpond.launch.user_code import UserCode
from millpond_actor.heartbeat import Heartbeat
from millpond_actor.settings import ActorSettings, EnvSettings, EvaluationSettings
from millpond_core.errors import MillpondError, how_it_ended
from millpond_core.system.settings import MAIN

if TYPE_CHECKING:
    from millpond.config.config import Config
    from millpond_core.client.client import Client
    from millpond_core.policies.base import Policy
    from millpond_core.policies.spaces import Spaces

log = logging.getLogger("millpond")


class Task(NamedTuple):
    """What the process needs to know. Every evaluation plays the episodes of the same `seed`.

    Attributes:
        agents: The config's section [agents].
        rivals: The policies of the other learners that play.
        folder: That of the run, which has copies of its saved opponents.
    """

    env: EnvSettings
    actor: ActorSettings
    evaluation: EvaluationSettings
    seed: int
    agents: Mapping[str, str] = {}
    rivals: Mapping[str, Mapping[str, Any]] = {}
    folder: Path | None = None

    @classmethod
    def of(cls, config: "Config", folder: Path) -> "Task":
        rivals = {name: config.policies[name].to_section() for name in config.playing[1:]}
        shared = config.env, config.actor, config.evaluation, config.run.seed
        return cls(*shared, config.agents, rivals, folder)


class EvaluatorProcess:
    """An `Evaluator`. Its process starts with the first evaluation, and again after a failure."""

    def __init__(self, task: Task, code: UserCode, client: "Client | None" = None) -> None:
        """`client` gets the newest weights of the task's rivals, if it has any."""
        assert task.evaluation.every_steps
        self.every_steps = task.evaluation.every_steps
        unused = {"every_steps"} if task.evaluation.against else {"every_steps", "against"}
        self.conditions = task.evaluation.model_dump(exclude=unused)
        self._client = client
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

    def _newest_weights(self, name: str) -> bytes:
        import safetensors.torch

        assert self._client
        if newest := next(self._client.watch(name), None):
            return safetensors.torch.save(newest.weights)
        raise MillpondError(f'the server has no policy "{name}" to play with')

    def _ask(self, messages: list[Any]) -> dict[str, Any]:
        assert self._process
        messages.append({name: self._newest_weights(name) for name in self._task.rivals})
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
    from millpond_actor.games.evaluation import Company
    from millpond_core.policies.file import policy_from_bytes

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
            policy = policy_from_bytes(connection.recv())
            policy_of = partial(_policy_of, task, connection.recv())
            company = Company(MAIN, [MAIN, *task.rivals], task.agents, settings.against, policy_of)
            player = Player(
                policy, env, task.actor, task.seed, True, settings.max_steps, heartbeat, company
            )
            vector = vector or stack.enter_context(player.opened())
            connection.send(player.play(vector, settings.episodes))
            # New environments remember nothing of the last evaluation. A whole vector stays open,
            # because some simulators can be made only once in a process.
            if not is_one_simulator:
                stack.close()
                vector = None


def _policy_of(task: Task, weights: Mapping[str, bytes], name: str, spaces: "Spaces") -> "Policy":
    """Returns another learner's policy with its newest weights, or a saved one."""
    import safetensors.torch

    from millpond.launch.games import saved_policies
    from millpond_core.policies.base import make_policy
    from millpond_core.policies.settings import POLICIES

    if name not in task.rivals:
        return saved_policies(task.folder, [MAIN])(name, spaces)
    policy = make_policy(POLICIES.parse(task.rivals[name], "policy"), spaces)
    policy.load_state_dict(safetensors.torch.load(weights[name]))
    return policy.eval()


def _report_a_hang(heartbeat: Heartbeat, seconds: float, connection: Connection) -> None:
    while True:
        call = heartbeat.call
        time.sleep(seconds)
        if call is not None and heartbeat.call == call:
            connection.send(f"the environment hung for over {seconds:g} s (actor.hang_seconds)")
