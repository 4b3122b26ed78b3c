"""The built-in policy, its file, and its fast parts against the plain way."""

import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium import spaces
from torch.distributions import Categorical, Normal

from millpond import MillpondError, load_policy
from millpond_core.data.tree import map_tree
from millpond_core.policies.base import make_policy
from millpond_core.policies.builtin.actor_critic import make_head
from millpond_core.policies.files.policy_file import save_policy
from millpond_core.policies.networks.mlp import mlp
from millpond_core.policies.networks.normalize import RunningMoments
from millpond_core.policies.settings import ActorCriticSettings
from millpond_core.policies.spaces.entries import bounds
from millpond_core.policies.spaces.supported import Spaces

NESTED = spaces.Dict(
    {
        "arm": spaces.Dict({"angles": spaces.Box(-np.inf, np.inf, (2, 3), np.float64)}),
        "camera": spaces.Box(0, 255, (40, 40, 3), np.uint8),
        "gear": spaces.Discrete(3, start=-1),
        "keys": spaces.MultiBinary(4),
        "slots": spaces.MultiDiscrete([2, 5]),
    }
)
OBSERVATIONS = [spaces.Discrete(4), spaces.Box(0, 255, (4, 84, 84), np.uint8), NESTED]
ACTIONS = [
    spaces.Discrete(3, start=2),
    spaces.MultiDiscrete([[2, 4], [3, 1]]),
    spaces.Box(np.float32([-1, 0]), np.float32([1, 2])),
]


def observations(space, count=6):
    space.seed(0)
    return map_tree(lambda *x: torch.tensor(np.array(x)), *(space.sample() for _ in range(count)))


@pytest.mark.parametrize("observation", OBSERVATIONS, ids=["discrete", "frames", "nested"])
@pytest.mark.parametrize("action", ACTIONS, ids=["discrete", "multi", "box"])
def test_a_saved_policy_scores_actions_as_the_one_that_took_them(observation, action, tmp_path):
    settings = ActorCriticSettings(normalize_obs=True, normalize_reward=True, cnn_features=8)
    policy = make_policy(settings, Spaces(observation, action))
    obs = observations(observation)
    policy.observe({"obs": obs})
    taken, fields, _ = policy.act(obs, {})
    save_policy(policy, tmp_path / "policy.safetensors")
    loaded = load_policy(tmp_path)
    assert (loaded.observation_space, loaded.action_space) == (observation, action)
    assert taken.shape == (6, *action.shape)
    evaluation = loaded.evaluate({"obs": obs, "action": taken})
    torch.testing.assert_close(evaluation.log_prob, fields["log_prob"])
    torch.testing.assert_close(evaluation.value, fields["value"])


def test_choices_match_torch_distributions_and_are_drawn_that_often():
    torch.manual_seed(0)
    head = make_head(spaces.MultiDiscrete([2, 3], start=[10, 0]), ActorCriticSettings())
    output = torch.tensor([0.0, 1.0, 9.0, -1.0, 0.5, 0.0]).expand(20_000, 6).contiguous()
    first = Categorical(logits=output[0, :2])
    second = Categorical(logits=output[0, 3:])
    action, log_prob = head.sample(output, deterministic=False)
    expected = first.log_prob(action[:, 0] - 10) + second.log_prob(action[:, 1])
    torch.testing.assert_close(log_prob, expected)
    torch.testing.assert_close(head.score(output, action)[1][0], first.entropy() + second.entropy())
    torch.testing.assert_close(action[:, 1].bincount() / 20_000, second.probs, atol=0.01, rtol=0)
    assert head.sample(output[:1], deterministic=True)[0].tolist() == [[11, 1]]


def test_gaussian_matches_torch_distributions():
    torch.manual_seed(0)
    head = make_head(spaces.Box(-1, 1, (3,)), ActorCriticSettings(initial_log_std=-0.7))
    mean = torch.randn(5000, 3)
    normal = Normal(mean, np.exp(-0.7))
    action, log_prob = head.sample(mean, deterministic=False)
    torch.testing.assert_close(log_prob, normal.log_prob(action).sum(1))
    torch.testing.assert_close(head.score(mean, action)[1], normal.entropy().sum(1))
    assert (action - mean).std().item() == pytest.approx(np.exp(-0.7), rel=0.03)


def test_running_moments_are_those_of_all_samples():
    samples = np.random.default_rng(0).normal(50, 3, (100, 2))
    moments = RunningMoments((2,))
    for part in np.split(samples, [1, 30]):
        moments.update(torch.tensor(part))
    np.testing.assert_allclose(moments.mean, samples.mean(0), rtol=1e-6)
    np.testing.assert_allclose(moments.variance, samples.var(0), rtol=1e-5)


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [(None, "not a Millpond policy"), ({"millpond_policy_format": "99"}, "newer Millpond")],
)
def test_a_foreign_policy_file_is_refused(metadata, reason, tmp_path):
    safetensors.torch.save_file({"w": torch.ones(1)}, tmp_path / "p", metadata)
    with pytest.raises(MillpondError, match=reason):
        load_policy(tmp_path / "p")


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_a_tower_gives_an_actor_what_it_gives_a_learner(activation):
    network = mlp(5, 3, ActorCriticSettings(activation=activation), gain=1.0)
    rows = torch.randn(9, 5)
    for layer in network[::2]:
        torch.nn.init.normal_(layer.bias)
    with torch.inference_mode():
        acting = network(rows)
    torch.testing.assert_close(acting, network(rows))
    torch.testing.assert_close(acting, torch.nn.Sequential(*network)(rows))


@pytest.mark.parametrize(
    ("space", "low", "high"),
    [
        (spaces.Box(-1, 2, (1,)), [-1], [2]),
        (spaces.Discrete(3, start=-1), -1, 1),
        (spaces.MultiDiscrete([2, 5], start=[10, 0]), [10, 0], [11, 4]),
        (spaces.MultiBinary(4), 0, 1),
    ],
)
def test_the_bounds_of_a_space_are_its_lowest_and_highest_values(space, low, high):
    assert np.array(bounds(space)).tolist() == [low, high]
