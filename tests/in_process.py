"""A whole run in this process, from the actor's and the learner's own parts, with no server."""

import copy
import itertools
from pathlib import Path

import gymnasium
import torch

import millpond
from millpond.config import sources
from millpond.config.config import Config
from millpond_actor.environments import open_vector
from millpond_actor.recording.rollout import Rollout
from millpond_actor.stepping.driver import Driver
from millpond_core.execution.runner import Runner
from millpond_core.policies.base import make_policy
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.tensors.convert import resolve_device
from millpond_learner.algorithms.factory import make_algorithm
from millpond_learner.algorithms.guard import Guard
from millpond_learner.batches.reward_scale import RewardScale
from millpond_learner.updates import sample_options, update_normalizers

CPU = torch.device("cpu")
_numbers = itertools.count()


def registered(make, vector=False):
    """Registers an environment under a new name, and returns that."""
    name = f"InProcess{next(_numbers)}"
    millpond.register_env(name, vector=vector)(make)
    return name


class Scripted(gymnasium.Env):
    """Each step is `step(env, action)`, and each episode starts with `first(env)`."""

    def __init__(self, observation_space, action_space, first, step):
        self.observation_space = observation_space
        self.action_space = action_space
        self._first = first
        self._step = step
        self.played = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._first(self), {}

    def step(self, action):
        self.steps += 1
        self.played += 1
        return self._step(self, action)


class LocalRun:
    """Actor and learner take turns. Each batch is one chunk, of 8 lanes and 16 steps.

    Both are on `device`, and both have the key `compile`.
    """

    def __init__(self, env, algorithm="ppo", device="cpu", compile=False, **keys):
        overrides = {"env.id": env, "env.lanes": 8, "actor.chunk_length": 16}
        overrides |= {"learners.main.algorithm": algorithm, "learners.main.batch_size": 128}
        overrides |= {"learners.main.compile": compile}
        overrides |= {key.replace("__", "."): value for key, value in keys.items()}
        replays = algorithm in ("dqn", "sac")
        tables = {"windows": {"kind": "window"}} if replays else {"paths": {}}
        if algorithm == "reinforce":
            tables["paths"]["whole_episodes"] = True
        config = Config.parse(sources.read({"tables": tables}, overrides))
        job = config.job("main", Path())
        self.table = (millpond.WindowTable if replays else millpond.PathTable)(
            "table", capacity=20_000, device="cpu", **({"seed": 0} if replays else {})
        )
        self._device = resolve_device(device)
        self.vector = open_vector(config.env, config.actor, to_record=True)
        spaces = Spaces.from_json(self.vector.spaces.to_json())
        self.algorithm = make_algorithm(job, spaces, self._device, example=None)
        self.policy = self.algorithm.policy
        self._options = sample_options(self.algorithm, job)
        self._guard = Guard(self.algorithm)
        moments = self.policy.return_moments
        self._reward_scale = RewardScale(moments) if moments and replays else None
        self._acting = make_policy(config.policy, spaces).to(self._device).eval()
        self.runner = Runner(self._device, [self._acting] if compile else [], fuses=compile is True)
        driver = Driver(self.vector, self._acting, self._device, seed=0, runner=self.runner)
        self._rollout = Rollout(driver, replays)

    def collect(self):
        """Takes a chunk with the newest weights, stores it, and returns its columns."""
        self._acting.load_state_dict(copy.deepcopy(self.policy.state_dict()))
        columns, state = self._rollout.collect(16)
        self.table.write(columns, state=state, version=0)
        return columns

    def train(self, updates):
        """Returns each update's metrics, with the mean reward of its chunk. None may be skipped."""
        history = []
        for _ in range(updates):
            reward = float(self.collect()["raw_reward"].mean())
            metrics = self.algorithm.update(self, 0)
            assert not self._guard.check(metrics)
            history.append(metrics | {"reward": reward})
        return history

    def __next__(self):
        while True:
            try:
                batch = self.table.sample(**self._options, device=self._device, timeout=0)
                break
            except TimeoutError:  # Steps that only reset a lane have left the batch short.
                self.collect()
        update_normalizers(self.policy, batch)
        return self._reward_scale.apply(batch) if self._reward_scale else batch

    def update_priorities(self, keys, priorities):
        pass
