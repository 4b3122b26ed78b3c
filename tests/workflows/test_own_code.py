"""Users' encoders and off-policy policies, and code that is registered in the calling script."""

import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import millpond
from in_process import LocalRun, Scripted, registered
from millpond.config import sources

OBS = spaces.Dict({"x": spaces.Box(-1, 1, (1,)), "secret": spaces.Box(7, 9, (1,), np.int64)})


def bandit(continuous):
    """One step, which pays 1 for the action on the side of x, and nothing for the other."""

    def first(env):
        env.x = env.np_random.choice([-1, 1])
        return {"x": np.float32([env.x]), "secret": np.array([7])}

    def step(env, action):
        side = (action[0] - 3) if continuous else 2 * action - 1
        reward = (1 + side * env.x) / 2
        return first(env), reward, True, False, {}

    actions = spaces.Box(2, 4, (1,)) if continuous else spaces.Discrete(2)
    return registered(lambda: Scripted(OBS, actions, first, step))


@millpond.register_encoder("careless")
class Careless(nn.Module):
    """It has dropout, and overwrites its input."""

    def __init__(self, space, width):
        super().__init__()
        self.entries = set(space)
        self.layers = nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Dropout(0.1))

    def forward(self, obs):
        assert set(obs) == self.entries
        assert obs.get("secret", torch.tensor(7)).eq(7).all()
        features = self.layers(obs["x"].clone())
        obs["x"].data.zero_()
        return features


def best_actions(policy):
    return policy.predict({"x": [[-1], [1]], "secret": [[7], [7]]})[0].ravel()


@pytest.mark.parametrize(
    ("algorithm", "keys"),
    [
        ("ppo", {"policy__normalize_obs": True}),
        ("ppo", {"policy__core": "gru", "policy__critic_only": ["secret"]}),
        ("dqn", {}),
        ("sac", {}),
    ],
)
def test_every_algorithm_trains_a_users_encoder(algorithm, keys):
    keys |= {"policy__encoder": "careless", "policy__encoder_kwargs": {"width": 8}}
    run = LocalRun(
        bandit(algorithm == "sac"), algorithm, learners__main__learning_rate=0.01, **keys
    )
    encoder = run.policy.encoder.network
    before = encoder.layers[0].weight.clone()
    history = run.train(10)
    assert history[-1].get("kl", 0) < 0.05
    assert not torch.equal(encoder.layers[0].weight, before)
    assert ("secret" in encoder.entries) == ("policy__critic_only" not in keys)
    np.testing.assert_allclose(
        best_actions(run.policy), [2, 4] if algorithm == "sac" else [0, 1], atol=0.5
    )


@millpond.register_policy("own-q")
class OwnQ(millpond.Policy):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.layer = nn.Linear(1, 2)

    def q_values(self, obs):
        return self.layer(obs["x"])

    def act(self, obs, state, *, deterministic=False):
        values = self.q_values(obs)
        return (values if deterministic else torch.rand_like(values)).argmax(1), {}, state


@millpond.register_policy("own-sac")
class OwnSAC(millpond.Policy):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.layer = nn.Linear(1, 1)

    def draw(self, obs):
        normal = torch.distributions.Normal(self.layer(obs["x"]), 0.5)
        drawn = normal.rsample()
        return drawn.tanh(), (normal.log_prob(drawn) - (1.000001 - drawn.tanh() ** 2).log()).sum(1)

    def act(self, obs, state, *, deterministic=False):
        return 3 + (self.layer(obs["x"]).tanh() if deterministic else self.draw(obs)[0]), {}, state


class Product(nn.Linear):
    def forward(self, obs, action):
        return super().forward(obs["x"] * action)


@millpond.register_policy("own-critics")
class OwnCritics(OwnSAC):
    def make_critic(self):
        return Product(1, 1)


@pytest.mark.parametrize(
    ("kind", "algorithm", "best"),
    [("own-q", "dqn", [0, 1]), ("own-sac", "sac", [2, 4]), ("own-critics", "sac", [2, 4])],
)
def test_dqn_and_sac_train_a_users_whole_policy(kind, algorithm, best):
    keys = {"policy__kind": kind, "learners__main__learning_rate": 0.02}
    run = LocalRun(bandit(algorithm == "sac"), algorithm, **keys)
    run.train(16)
    np.testing.assert_allclose(best_actions(run.policy), best, atol=0.5)


@pytest.mark.parametrize(
    ("preset", "keys", "message"),
    [
        ("dqn", {"kind": "own-sac"}, r'dqn needs .* "own-sac" does not define q_values\(\)'),
        ("sac", {"kind": "own-q"}, r"does not define draw\(\)"),
        ("ppo", {"kind": "own-q"}, r"does not define evaluate\(\)"),
        ("ppo", {"encoder": "carless"}, 'no such encoder; did you mean "careless"'),
        ("ppo", {"encoder_kwargs": {"width": 1}}, "only an encoder of your own takes these"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused_before_anything_starts(
    preset, keys, message, tmp_path
):
    config = sources.read(preset) | {"policy": keys}
    with pytest.raises(millpond.ConfigError, match=message):
        millpond.train(config, env="CartPole-v1", out=tmp_path / "run")
    assert not list(tmp_path.iterdir())


SCRIPT = """
import gymnasium, torch, millpond
from gymnasium.envs.classic_control import CartPoleEnv

class Rich(CartPoleEnv):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, PAY, *rest

PAY = 1000
{registering}
millpond.register_wrapper("Short")(lambda env: gymnasium.wrappers.TimeLimit(env, 2))

@millpond.register_policy("mine")
class Mine(millpond.Policy):
    class Settings(millpond.PolicySettings):
        width: int = 1

    def __init__(self, observation_space, action_space, settings):
        super().__init__(observation_space, action_space, settings)
        self.layer = torch.nn.Linear(4, settings.width)

    def q_values(self, obs):
        return self.layer(obs)

    def act(self, obs, state, *, deterministic=False):
        return self.layer(obs).argmax(1), {{}}, state

config = {{
    "env": {{"id": "Rich-v0", "lanes": 2, "wrappers": ["Short"]}},
    "actor": {{"workers": 2}},
    "policy": {{"kind": "mine", "width": 2}},
    "evaluation": {{"every_steps": 10**6, "episodes": 2}},
    "tables": {{"windows": {{"kind": "window", "samples_per_insert": 1}}}},
    "learners": {{"main": {{"algorithm": "dqn", "batch_size": 8, "gradient_steps": 2}}}},
}}
summary = millpond.train(config, steps=200, out="run", progress=False)
print(summary["mean_return"], summary["evaluation"]["mean_return"])
"""


@pytest.mark.parametrize(
    "registering", ['millpond.register_env("Rich-v0")(Rich)', 'gymnasium.register("Rich-v0", Rich)']
)
def test_a_script_with_no_main_guard_trains_what_it_has_registered(registering, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT.format(registering=registering))
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert printed == "2000.0 2000.0\n"


def test_what_cannot_be_sent_to_the_services_is_refused_at_once(tmp_path):
    lock = threading.Lock()
    with pytest.raises(millpond.ConfigError, match="move it to a file of its own"):
        millpond.train("cartpole", env=registered(lambda: lock), out=tmp_path / "run")
    assert not list(tmp_path.iterdir())
