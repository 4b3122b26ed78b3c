"""Behaviour cloning, distillation, the configs of offline runs, and `save_policy`."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions

import millpond
from fixed_batches import RECORDED, each_recording
from in_process import LocalRun, Scripted, registered
from millpond import Batch, ConfigError
from millpond.config import sources
from millpond.config.config import Config
from millpond_core.policies.base import make_policy
from millpond_core.policies.settings import POLICIES
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.tensors.convert import resolve_device
from millpond_learner.algorithms.factory import make_algorithm

CUE = spaces.Box(-1, 1, (1,))
CHOICE = spaces.Discrete(2, start=3)
TORQUE = spaces.Box(0, 4, (1,))
OFFLINE = {
    "run": {"actors": 0},
    "tables": {"windows": {"kind": "window", "load": "demos"}},
    "learners": {"main": {"algorithm": "bc"}},
}


def offline(**keys):
    keys = {k.replace("main__", "learners__main__").replace("__", "."): v for k, v in keys.items()}
    return Config.parse(sources.read(OFFLINE, keys))


def new_policy(observation, action, **section):
    return make_policy(POLICIES.parse(section, "policy"), Spaces(observation, action))


class Demonstrations:
    """Episodes of 2 or 3 steps, whose action follows a cue. With a core, only the first has it."""

    def __init__(self, kind, space, core, device="cpu", compile=False):
        keys = {"policy__core": core, "tables__windows__stride": "episode"} if core else {}
        keys |= {"main__learning_rate": 0.01, "main__batch_size": 16, "main__compile": compile}
        config = offline(policy__kind=kind, policy__hidden=[16], main__precision="float32", **keys)
        self._device = resolve_device(device)
        job = config.job("main", Path())
        self.algorithm = make_algorithm(job, Spaces(CUE, space), self._device, example=None)
        self._table = millpond.WindowTable(
            "demos", 100, window=3, stride="episode" if core else 1, seed=0, device="cpu"
        )
        self.episodes = []
        for cue, length in ((-1, 2), (1, 3)):
            action = 3 + (cue > 0) if space is CHOICE else np.float32([2 + cue])
            shown = [np.float32([0 if core and t else cue]) for t in range(length)]
            self.episodes.append((shown, action))
            for t, obs in enumerate(shown):
                step = {"obs": obs, "action": action, "reward": 0.0, "next_obs": obs}
                self._table.add(step | {"terminated": t == length - 1, "truncated": False})

    def train(self, updates):
        return [self.algorithm.update(self, each / updates) for each in range(updates)]

    def __next__(self):
        return self._table.sample(**self.algorithm.sample_options(), device=self._device)


@pytest.mark.parametrize(
    ("kind", "space", "core"),
    [
        ("actor-critic", CHOICE, None),
        ("actor-critic", TORQUE, "lstm"),
        ("q-network", CHOICE, None),
        ("q-network", CHOICE, "gru"),
        ("squashed-gaussian", TORQUE, None),
    ],
)
def test_a_clone_takes_the_demonstrated_actions(kind, space, core):
    demonstrations = Demonstrations(kind, space, core)
    demonstrations.train(6)
    for shown, demonstrated in demonstrations.episodes:
        state = None
        for obs in shown:
            action, state = demonstrations.algorithm.policy.predict(obs, state)
            assert action == pytest.approx(demonstrated, abs=0.2)


@each_recording
def test_cloning_is_recorded_and_gives_what_eager_code_does(device, compile):
    results = []
    for way in (False, compile):
        demonstrations = Demonstrations("squashed-gaussian", TORQUE, None, device, way)
        results.append(demonstrations.train(1))
    assert demonstrations.algorithm._runner.execution == RECORDED[device]
    torch.testing.assert_close(*results, rtol=2e-3, atol=2e-4)


def test_a_squashed_gaussian_rates_actions_as_torch_does():
    policy = new_policy(CUE, TORQUE, kind="squashed-gaussian")
    obs, action = torch.randn(3, 1), torch.tensor([[1.0], [2.5], [4.0]])
    mean, log_std = policy._normals(obs)
    normal = distributions.Normal(mean, log_std.exp())
    squashed = distributions.TransformedDistribution(normal, distributions.TanhTransform())
    log_prob, entropy, _ = policy.evaluate(Batch({"obs": obs, "action": action}, None))
    expected = squashed.log_prob(torch.tensor([[-0.5], [0.25], [0.995]]))
    torch.testing.assert_close((log_prob, entropy), (expected[:, 0], normal.entropy()[:, 0]))


SEEN_ONCE = spaces.Dict(shown=CUE, secret=CUE)


def cued():
    """The student is shown the secret only on the first of an episode's three steps."""

    def first(env):
        env.secret = np.float32([env.np_random.choice([-1, 1])])
        return {"shown": env.secret, "secret": env.secret}

    def step(env, action):
        return {"shown": np.float32([0]), "secret": env.secret}, 0.0, env.steps == 3, False, {}

    return Scripted(SEEN_ONCE, CHOICE, first, step)


@millpond.register_policy("follows-the-secret")
class FollowsTheSecret(millpond.Policy):
    def __init__(self, observation_space, action_space, settings):
        super().__init__(observation_space, action_space, settings)
        self.sign = torch.nn.Parameter(torch.ones(()))

    def act(self, obs, state, *, deterministic=False):
        return 3 + (self.sign * obs["secret"][:, 0] > 0), {}, state


def distilling(teacher, folder, **keys):
    millpond.save_policy(teacher, folder)
    keys |= {"learners__main__teacher": folder, "learners__main__learning_rate": 0.01}
    return LocalRun(registered(cued), "distill", policy__critic_only=["secret"], **keys)


@pytest.mark.parametrize("kind", ["actor-critic", "q-network"])
def test_a_student_learns_to_remember_what_only_its_teacher_sees(kind, tmp_path):
    teacher = FollowsTheSecret(spaces.Dict(secret=CUE), CHOICE, millpond.PolicySettings())
    run = distilling(teacher, tmp_path, policy__kind=kind, policy__core="gru")
    run.train(8)
    for cue, expected in ((-1, 3), (1, 4)):
        state = None
        for shown in (cue, 0, 0):
            action, state = run.policy.predict({"shown": np.float32([shown])}, state)
            assert action == expected


@pytest.mark.parametrize(
    ("observation", "action", "core", "fault"),
    [
        (SEEN_ONCE, CHOICE, "gru", "has recurrent state"),
        (SEEN_ONCE, spaces.Discrete(2), None, "has the actions Discrete(2)"),
        (spaces.Dict(other=CUE), CHOICE, None, "needs obs.other"),
        (spaces.Dict(secret=TORQUE), CHOICE, None, "needs obs.secret"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(observation, action, core, fault, tmp_path):
    with pytest.raises(ConfigError, match=re.escape(fault)):
        distilling(new_policy(observation, action, core=core), tmp_path)


@pytest.mark.parametrize(
    ("keys", "cure"),
    [
        ({"tables__windows__load": "none"}, "load = DATASET"),
        ({"main__algorithm": "ppo", "main__table": "windows"}, 'algorithm = "bc"'),
        ({"run__until_return": 1}, "set evaluation.every_steps"),
        ({"evaluation__every_steps": 1}, "--env ID"),
        ({"run__actors": 1, "env__id": "Any-v0"}, "set run.actors = 0"),
        ({"policy__core": "gru"}, 'stride = "episode"'),
        ({"main__algorithm": "dqn", "policy__core": "gru"}, 'policy.core = "none"'),
        ({"main__algorithm": "sac", "policy__normalize_reward": True}, "set it to false"),
        (
            {"main__algorithm": "sac", "main__mix": {"b": 0.5}, "tables__b__kind": "window"},
            "nothing fills tables.b",
        ),
    ],
)
def test_an_offline_config_that_cannot_work_is_refused_with_its_cure(keys, cure):
    with pytest.raises(ConfigError, match=re.escape(cure)):
        offline(**keys)


def test_a_users_policy_is_saved_under_the_name_of_its_class(tmp_path):
    policy = FollowsTheSecret(SEEN_ONCE, CHOICE, millpond.PolicySettings())
    policy.sign.data.fill_(-2)
    millpond.save_policy(policy, str(tmp_path / "new/mine.safetensors"))
    loaded = millpond.load_policy(tmp_path / "new/mine.safetensors")
    assert (type(loaded), loaded.sign.item()) == (FollowsTheSecret, -2)

    class Unnamed(FollowsTheSecret):
        pass

    for each in (Unnamed(SEEN_ONCE, CHOICE, policy.settings), torch.nn.Linear(1, 1)):
        with pytest.raises(ConfigError, match="register_policy"):
            millpond.save_policy(each, tmp_path)
