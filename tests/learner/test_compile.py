"""With `compile`, a gradient step is one graph. Compiling it to machine code is a workflow test."""

import copy

import pytest
import torch
from gymnasium import spaces

from millpond import Batch, ConfigError, LearnerSettings
from millpond_core.data.batch import PathInfo
from millpond_core.policies import compiling
from millpond_core.policies.actor_critic import ActorCritic
from millpond_core.policies.base import make_policy
from millpond_core.policies.q_network import QNetwork
from millpond_core.policies.settings import ActorCriticSettings, QNetworkSettings
from millpond_core.policies.spaces import Spaces
from millpond_learner.algorithms.factory import compiles_policy
from millpond_learner.algorithms.ppo import PPO
from millpond_learner.settings import PPOSettings
from support import PATHS

SPACES = Spaces(spaces.Box(-1, 1, (3,)), spaces.Discrete(2))


@pytest.fixture
def graphs(monkeypatch):
    """Collects the graphs. A break in one, which any read on the host causes, is an error."""
    found, real_compile = [], torch.compile

    def backend(graph, inputs):
        found.append(graph)
        return graph.forward

    def compile_whole(function, **options):
        return real_compile(function, backend=backend, fullgraph=True, **options)

    monkeypatch.setattr(torch, "compile", compile_whole)
    monkeypatch.setattr(compiling, "_already_compiled", set())
    monkeypatch.setattr(QNetwork, "q_values", QNetwork.q_values)
    yield found
    torch.compiler.reset()


class Own(ActorCritic):
    pass


@pytest.mark.parametrize("kind", [ActorCritic, Own])
def test_ppos_loss_is_one_graph_for_all_its_steps_and_gives_the_same_weights(kind, graphs):
    policy = kind(SPACES.observation, SPACES.action, ActorCriticSettings(normalize_obs=True))
    obs = torch.randn(64, 3)
    with torch.no_grad():
        action, fields, _ = policy.act(obs, {})
    info = PathInfo(*torch.randn(2, 64), torch.rand(64) > 0.1, torch.zeros(64))
    weights = []
    for compile in (True, False):
        ppo = PPO(copy.deepcopy(policy), PPOSettings(minibatch_size=16, compile=compile), PATHS)
        torch.manual_seed(1)
        for _ in range(2):
            ppo.update(iter([Batch({"obs": obs, "action": action, **fields}, info)]), 0)
        weights.append(ppo.policy.state_dict())
    assert len(graphs) == 1
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-5)


def test_a_copy_of_a_compiled_policy_uses_its_own_weights(graphs):
    policy, obs = make_policy(QNetworkSettings(), SPACES), torch.randn(4, 3)
    expected = policy.q_values(obs)
    compiling.compile_methods(policy, ("q_values", "draw"), torch.device("cpu"), "key")
    target = copy.deepcopy(policy)
    with torch.no_grad():
        target.tower[-1].bias[0] += 1
    torch.testing.assert_close(
        (policy.q_values(obs), target.q_values(obs)), (expected, expected + 1)
    )
    assert len(graphs) == 2  # The first is the trial of the compiler.


def test_a_compiler_that_does_not_work_is_named_with_the_cure(monkeypatch):
    def fail(*_):
        raise RuntimeError("No working C++ compiler found\nand much more")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: fail)
    policy = make_policy(QNetworkSettings(), SPACES)
    with pytest.raises(ConfigError, match=r"actor.compile is true.*compiler found\): install"):
        compiling.compile_methods(policy, ("act",), torch.device("cpu"), "actor.compile")


def test_an_algorithm_that_has_a_key_of_that_name_keeps_its_meaning():
    class OwnSettings(LearnerSettings):
        compile: bool = True

    assert compiles_policy(PPOSettings(compile=True))
    assert not compiles_policy(OwnSettings())
