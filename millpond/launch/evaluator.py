"""Plays a learner's evaluations: in another process, so that training need not wait, or at once."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from millpond.launch.helper_process import HelperProcess
from millpond.launch.user_code import UserCode
from millpond_actor.heartbeat import Heartbeat
from millpond_actor.settings import ActorSettings, EnvSettings, EvaluationSettings
from millpond_actor.vectors.failure import original_exception
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.system.run_folder import VIDEOS
from millpond_core.system.settings import MAIN

if TYPE_CHECKING:
    from millpond.config.config import Config
    from millpond_actor.evaluate import Contestant
    from millpond_actor.vectors.base import Vector
    from millpond_core.client.client import Client
    from millpond_core.policies.base import Policy
    from millpond_core.policies.spaces.supported import Spaces

_MOST_FILMED_STEPS = 3000


class Task(NamedTuple):
    """What is to be played. Every evaluation plays the episodes of the same `seed`.

    Attributes:
        env: The run's [env], without the changes that `evaluation` has.
        agents: The config's section [agents].
        rivals: The policies of the other learners that play.
        folder: That of the run, which has copies of its saved opponents, and gets the videos.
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


def check_evaluated_env(env: EnvSettings) -> None:
    """Makes one lane of the evaluations' environment, so that a wrong key is refused at once."""
    from millpond_actor.environments import open_vector, steps_as_a_whole
    from millpond_actor.stepping.driver import call_env  # It imports torch.

    try:
        if not steps_as_a_whole(env):  # Some of those can be made only once in a process.
            call_env(Heartbeat(), open_vector, env.model_copy(update={"lanes": 1})).close()
    except MillpondError as error:
        raise ConfigError(f"evaluation.env cannot be made: {error}") from None


class _Evaluator:
    """What both kinds of `Evaluator` have. `client` gets the newest weights of any rivals."""

    def __init__(self, task: Task, client: "Client | None") -> None:
        settings = task.evaluation
        assert settings.every_steps
        self.every_steps = settings.every_steps
        # Earlier runs' conditions lack the keys that have been added since, so those count if set.
        section = settings.to_section()
        self.conditions = settings.model_dump(include={"episodes", "lanes", "max_steps"})
        self.conditions |= {k: section[k] for k in ("against", "env") if getattr(settings, k)}
        self._client = client
        self._task = task

    def _weights_of_rivals(self) -> dict[str, bytes]:
        import safetensors.torch

        weights = {}
        for name in self._task.rivals:
            assert self._client
            if not (newest := next(self._client.watch(name), None)):
                raise MillpondError(f'the server has no policy "{name}" to play with')
            weights[name] = safetensors.torch.save(newest.weights)
        return weights


class EvaluatorProcess(_Evaluator):
    """Its process starts with the first evaluation, and again after a failure."""

    def __init__(self, task: Task, code: UserCode, client: "Client | None" = None) -> None:
        super().__init__(task, client)
        self._code = code
        self._thread = ThreadPoolExecutor(1, "millpond-evaluator")
        self._process: HelperProcess | None = None

    def submit(self, policy_file: bytes) -> Future[dict[str, Any]]:
        if not (self._process and self._process.is_running):
            self._process = HelperProcess(
                "evaluator", self._code, partial(EvaluationEnv, self._task)
            )
        return self._thread.submit(self._ask, self._process, policy_file)

    def close(self) -> None:
        """Ends the process, and with it any evaluation that is under way."""
        if self._process:
            self._process.kill()
        self._thread.shutdown()

    def _ask(self, process: HelperProcess, policy_file: bytes) -> Any:
        try:
            return process.call("play", policy_file, self._weights_of_rivals())
        except MillpondError:
            process.kill()
            raise


class InProcessEvaluator(_Evaluator):
    """Plays on the caller's thread, and leaves its random generators as they were.

    An exception of the environment's own is raised, and is not the result of the evaluation.
    """

    def __init__(self, task: Task, client: "Client") -> None:
        super().__init__(task._replace(actor=ActorSettings()), client)
        self._env = EvaluationEnv(self._task, fail=None)

    def submit(self, policy_file: bytes) -> Future[dict[str, Any]]:
        from millpond_core.data.seeding import keeping_generators

        result: Future[dict[str, Any]] = Future()
        try:
            with keeping_generators():
                result.set_result(self._env.play(policy_file, self._weights_of_rivals()))
        except MillpondError as error:
            self._env.close()
            if not isinstance(cause := original_exception(error), MillpondError):
                raise cause from None
            result.set_exception(error)
        return result

    def close(self) -> None:
        self._env.close()


class EvaluationEnv:
    """The environment of a task's evaluations. Another thread calls `fail` if that hangs."""

    def __init__(self, task: Task, fail: Callable[[str], None] | None) -> None:
        from millpond_actor.environments import steps_as_a_whole

        self._task = task
        env = task.evaluation.applied_to(task.env)
        self._is_one_simulator = steps_as_a_whole(env)
        enough = env.lanes if self._is_one_simulator else task.evaluation.episodes
        lanes = task.evaluation.lanes or min(env.lanes, enough)
        self._env = env.model_copy(update={"lanes": lanes})
        self._heartbeat = Heartbeat()
        self._stack = ExitStack()
        self._vector: Vector | None = None
        if fail and (seconds := task.actor.hang_seconds):
            threading.Thread(target=self._watch, args=(seconds, fail), daemon=True).start()

    def play(self, policy_file: bytes, rivals: Mapping[str, bytes]) -> dict[str, Any]:
        """Returns an evaluation's result, given the weights of the task's rivals."""
        from millpond_actor.evaluate import Contestant
        from millpond_actor.games.evaluation import Company
        from millpond_core.policies.files.policy_file import policy_from_bytes

        task, settings = self._task, self._task.evaluation
        policy_of = partial(_policy_of, task, rivals)
        player = Contestant(
            policy=policy_from_bytes(policy_file),
            env=self._env,
            actor=task.actor,
            seed=task.seed,
            deterministic=True,
            max_steps=settings.max_steps,
            heartbeat=self._heartbeat,
            company=Company(MAIN, [MAIN, *task.rivals], task.agents, settings.against, policy_of),
        )
        self._vector = self._vector or self._stack.enter_context(player.opened())
        result = player.play(self._vector, settings.episodes)
        # New environments remember nothing of the last evaluation. A whole vector stays open,
        # because some simulators can be made only once in a process.
        if not self._is_one_simulator:
            self.close()
        return result | (self._film(player) if settings.video else {})

    def close(self) -> None:
        self._vector = None
        self._stack.close()

    def _film(self, player: "Contestant") -> dict[str, Any]:
        assert self._task.folder
        path = self._task.folder / VIDEOS / ".next.gif"
        try:
            path.parent.mkdir(exist_ok=True)
            replace(player, max_steps=min(player.max_steps, _MOST_FILMED_STEPS)).film(path)
        except (MillpondError, OSError) as error:
            return {"video_error": str(error)}
        return {"video": path}

    def _watch(self, seconds: float, fail: Callable[[str], None]) -> None:
        while True:
            call = self._heartbeat.call
            time.sleep(seconds)
            if call is not None and self._heartbeat.call == call:
                fail(f"the environment hung for over {seconds:g} s (actor.hang_seconds)")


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
