"""The keys of a Dict come in one order, wherever a policy or an environment meets them."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import millpond
from in_process import LocalRun, Scripted, registered
from millpond_actor.evaluate import Contestant
from millpond_actor.settings import ActorSettings, EnvSettings
from millpond_core.data.tree import dotted, flatten
from millpond_core.policies.files.export import export_policy
from millpond_core.policies.files.policy_file import save_policy

ONE = spaces.Box(-1, 1, (1,))
OBSERVATION = spaces.Dict([("z", spaces.Dict([("y", ONE), ("x", ONE)])), ("a", ONE)])
ACTION = spaces.Dict([("turn", ONE), ("push", ONE)])
orders = set()


@millpond.register_policy("order-noting")
class OrderNoting(millpond.Policy):
    def __init__(self, observation_space, action_space, settings):
        super().__init__(observation_space, action_space, settings)
        self.layer = torch.nn.Linear(3, 1)

    def output(self, obs):
        orders.add(tuple(map(dotted, flatten(obs))))
        return self.layer(torch.cat([*flatten(obs).values()], 1))

    def act(self, obs, state, *, deterministic=False):
        output = self.output(obs)
        fields = {"log_prob": output[:, 0], "value": output[:, 0]}
        return {"push": output, "turn": output}, fields, state

    def evaluate(self, batch):
        return millpond.Evaluation(*[self.output(batch["obs"])[:, 0]] * 3)


def make_env():
    def step(env, action):
        orders.add(tuple(action))
        return OBSERVATION.sample(), 0.0, env.steps == 3, False, {}

    return Scripted(OBSERVATION, ACTION, lambda env: OBSERVATION.sample(), step)


@pytest.mark.parametrize("is_a_vector", [False, True])
def test_a_policy_gets_sorted_entries_and_an_environment_its_own_order(is_a_vector, tmp_path):
    orders.clear()
    make = (lambda lanes: SyncVectorEnv([make_env] * lanes)) if is_a_vector else make_env
    name = registered(make, is_a_vector)
    run = LocalRun(name, policy__kind="order-noting")
    run.train(1)
    save_policy(run.policy, tmp_path / "policy.safetensors")
    policy = millpond.load_policy(tmp_path)
    Contestant(policy, EnvSettings(id=name, lanes=1), ActorSettings(), 0, True).evaluate(1)
    env = make_env()
    env.step(policy.predict(env.reset()[0])[0])
    inputs, outputs = export_policy(policy, tmp_path / "policy.pt2")
    # A SyncVectorEnv hands the keys on in the order of its batched space.
    keys = tuple(make(1).action_space if is_a_vector else ACTION)
    assert orders == {("a", "z.x", "z.y"), keys}
    assert [*inputs, *outputs] == [
        "obs.a",
        "obs.z.x",
        "obs.z.y",
        *(f"action.{key}" for key in keys),
    ]


def test_built_in_weights_mean_the_same_whatever_the_order_of_an_actions_keys():
    def policy_for(action_space):
        def make():
            return Scripted(ONE, action_space, lambda env: np.zeros(1), None)

        return LocalRun(registered(make)).policy

    declared, alphabetical = policy_for(ACTION), policy_for(spaces.Dict(dict(ACTION)))
    first, second = (each.predict(np.ones(1))[0] for each in (declared, alphabetical))
    assert (first, [*first], [*second]) == (second, ["turn", "push"], ["push", "turn"])
    assert first["turn"] != first["push"]
