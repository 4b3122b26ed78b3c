"""What crosses between the host and the card, from a simulator to a learner's step."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

from in_process import Scripted, registered
from millpond import ChunkError, EnvError, PathTable, WindowTable
from millpond.config import sources
from millpond.config.config import Config
from millpond_actor.adapters.tensor_vector import TensorVector
from millpond_actor.environments import open_vector
from millpond_actor.recording.rollout import Rollout
from millpond_actor.stepping.device_driver import DeviceDriver
from millpond_actor.stepping.driver import Driver
from millpond_core.data.arrays import to_numpy
from millpond_core.data.tree import flatten
from millpond_core.policies.base import make_policy
from millpond_learner.algorithms.factory import make_algorithm
from millpond_learner.updates import sample_options

pytestmark = pytest.mark.cuda
GPU = torch.device("cuda", 0)
WIDTH = 20_000  # One observation is larger than all else that a chunk and a batch have.
OBS_BYTES = 4 * WIDTH
LANES, LENGTH = 4, 8


class Wide:
    """A tensor simulator whose episodes are truncated after three steps."""

    num_envs = LANES
    single_action_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, spoil=lambda count, obs: obs, **space):
        self._spoil = spoil
        self._count = torch.zeros(LANES, 1, device=GPU)
        if space:
            self.single_observation_space = spaces.Box(shape=(WIDTH,), **space)

    def reset(self, seed=None):
        return self._observe(), {}

    def step(self, action):
        self._count += 1
        ended, extras = self._count[:, 0] == 3, {"final_obs": self._observe()}
        self._count *= ~ended[:, None]
        return self._observe(), action[:, 0], ended & False, ended, extras

    def _observe(self):
        return self._spoil(self._count, self._count.repeat(1, WIDTH) / 4)


def on_the_card(**keywords):
    return registered(lambda lanes: Wide(**keywords), vector=True)


def on_the_cpu(final=0.75):
    """Its episodes end after three steps, by a termination if `final` is not finite."""

    def step(env, action):
        ends = env.steps == 3
        obs = np.full(WIDTH, final if ends else env.steps / 4, np.float32)
        return obs, 1.0, ends and np.isnan(final), ends, {}

    both = spaces.Box(0, 1, (WIDTH,)), spaces.Discrete(2)
    return registered(lambda: Scripted(*both, lambda env: np.zeros(WIDTH, np.float32), step))


def parts_of(env, algorithm="ppo", **policy):
    """Gives a rollout on the card, and its learner's algorithm and job."""
    learner = {"algorithm": algorithm, "table": "t", "batch_size": 16, "device": "cuda"}
    keys = {
        "env": {"id": env, "lanes": LANES},
        "actor": {"chunk_length": LENGTH},
        "policy": {"hidden": [4], "normalize_obs": False} | policy,
        "tables": {"t": {"kind": "window" if algorithm == "dqn" else "path"}},
        "learners": {"main": learner | ({"minibatch_size": 16} if algorithm == "ppo" else {})},
    }
    config = Config.parse(sources.read(keys, {}))
    vector, job = open_vector(config.env, config.actor, to_record=True), config.job("main", Path())
    torch.manual_seed(0)
    acting = make_policy(config.policy, vector.spaces).to(GPU).eval()
    kind = DeviceDriver if isinstance(vector, TensorVector) else Driver
    learning = make_algorithm(job, vector.spaces, GPU, example=None)
    return Rollout(kind(vector, acting, GPU, seed=0)), learning, job


@pytest.mark.parametrize(
    ("simulator", "algorithm"), [(on_the_card, "ppo"), (on_the_cpu, "ppo"), (on_the_cpu, "dqn")]
)
def test_no_observation_comes_down_and_none_goes_up_twice(
    simulator, algorithm, serve, machine, monkeypatch
):
    monkeypatch.delenv("MILLPOND_SHARED_MEMORY", raising=False)
    rollout, learning, job = parts_of(simulator(), algorithm)
    client = serve((WindowTable if algorithm == "dqn" else PathTable)("t", 100, device="cuda"))
    machine.uploaded = machine.downloaded = 0
    seen = LANES
    with client.writer("t") as writer:
        for _ in range(2):
            columns, state = rollout.collect(LENGTH, on_gpu=writer.shares_gpu(GPU))
            writer.write(columns, state=state, version=0)
            seen += LANES * LENGTH + int(columns["truncated"].sum())
    with client.sample("t", device=GPU, **sample_options(learning, job)) as batches:
        learning.update(batches, 0.0)
    assert machine.downloaded < OBS_BYTES
    assert machine.uploaded // OBS_BYTES == (0 if simulator is on_the_card else seen)


@pytest.mark.parametrize(
    "simulator", [on_the_card, on_the_cpu, lambda: on_the_cpu(np.nan)], ids=["card", "CPU", "NaN"]
)
@pytest.mark.parametrize("policy", [{}, {"core": "lstm", "normalize_reward": True}], ids=str)
def test_a_chunk_on_the_card_is_the_one_that_the_host_would_get(simulator, policy):
    env, chunks = simulator(), []
    for on_gpu in (True, False):
        rollout, *_ = parts_of(env, **policy)
        collected = [rollout.collect(length, on_gpu) for length in (1, 5, 3)]
        assert all(torch.is_tensor(columns["next_obs"]) == on_gpu for columns, _ in collected)
        trees = {
            str(n): {"columns": c, "state": {} if s is None else s}
            for n, (c, s) in enumerate(collected)
        }
        chunks.append({path: to_numpy(each) for path, each in flatten(trees).items()})
    np.testing.assert_equal(*chunks)


def test_a_chunk_that_stays_waits_for_the_card_once(machine):
    rollout, *_ = parts_of(on_the_card(low=0, high=1))
    machine.waits = []
    rollout.collect(LENGTH, on_gpu=True)
    assert machine.waits == ["synchronize"]


@pytest.mark.parametrize("at_step", [2, 3], ids=["acted on", "bootstrapped from"])
def test_an_observation_that_is_not_finite_is_found_on_the_card(at_step):
    env = on_the_card(spoil=lambda count, obs: obs.masked_fill(count == at_step, torch.inf))
    with pytest.raises(ChunkError, match="holds a number that is not finite"):
        parts_of(env)[0].collect(LENGTH, on_gpu=True)


def test_a_condition_that_changes_is_found_though_the_rest_stays_on_the_card(machine):
    env = on_the_card(spoil=lambda count, obs: {"policy": obs, "level": count.clone()})
    rollout, *_ = parts_of(env, conditions=["level"])
    machine.downloaded = 0
    with pytest.raises(ChunkError, match='the condition "level" changes inside an episode'):
        rollout.collect(LENGTH, on_gpu=True)
    assert machine.downloaded < OBS_BYTES


def test_an_action_that_is_not_finite_is_found_on_the_card():
    rollout, *_ = parts_of(on_the_card())
    for weight in rollout._driver.policy.parameters():
        weight.data.fill_(torch.nan)
    with pytest.raises(EnvError, match="action that is not finite"):
        rollout.collect(LENGTH, on_gpu=True)


def test_an_observation_outside_its_space_comes_down_only_until_it_is_warned_of(machine, caplog):
    rollout, *_ = parts_of(on_the_card(low=0, high=0.3))
    rollout.collect(LENGTH, on_gpu=True)
    assert caplog.text.count("leaves its space") == 1
    machine.downloaded = 0
    rollout.collect(LENGTH, on_gpu=True)
    assert machine.downloaded < OBS_BYTES
