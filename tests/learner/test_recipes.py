"""The ingredients that the off-policy presets are made of."""

import math
from statistics import NormalDist

import numpy as np
import pytest
import torch
from gymnasium import spaces

from fixed_batches import CHOICE, MASKED, TORQUE, Training
from millpond import ConfigError, WindowTable
from millpond_core.policies.base import make_policy
from millpond_core.policies.networks.mlp import mlp
from millpond_core.policies.networks.value_bins import cross_entropy, expected_value
from millpond_core.policies.settings import NetworkSettings, QNetworkSettings
from millpond_core.policies.spaces.supported import Spaces
from millpond_learner.algorithms.dqn import DQN
from millpond_learner.maths.values import ScaleForBins
from millpond_learner.settings import DQNSettings
from support import chunk, lane


def test_the_value_is_the_mean_of_the_bins_centres():
    logits = torch.tensor([[0.1, 0.2, 0.7], [1, 0, 0]]).log()
    assert expected_value(logits).tolist() == pytest.approx([3, -5])


@pytest.mark.parametrize(("target", "centre"), [(1.3, 1.3), (-4.9, -4.9), (77, 5)])
def test_the_loss_of_bins_is_the_cross_entropy_to_a_normal_around_the_target(target, centre):
    logits = torch.linspace(0, 3, 11).sin()
    normal = NormalDist(centre, 0.75)
    mass = np.array(
        [normal.cdf(middle + 0.5) - normal.cdf(middle - 0.5) for middle in range(-5, 6)]
    )
    expected = -(mass / mass.sum()) @ logits.log_softmax(0).numpy()
    assert cross_entropy(logits, torch.tensor(target)).item() == pytest.approx(expected, rel=1e-5)


def windows(**columns):
    length = len(columns["reward"])
    table = WindowTable("w", 999, seed=0, device="cpu")
    obs = np.ones((length, 1, 1), np.float32)
    table.write(chunk(length, obs=obs, next_obs=obs, **columns))
    return table


@pytest.mark.parametrize(
    ("rewards", "reach"),
    [
        ((1.0, 3.0), 60),  # Three times the mean positive part of 2, for ten steps.
        ((2.0, -2.0), 30),  # Losses do not cancel that.
        ((1.0, -3.0), 20),  # The mean size of 2, for ten steps.
        ((-4.0, *[0.0] * 7), 8),  # Twice the largest.
    ],
)
def test_the_scale_of_rewards_fits_their_values_and_never_shrinks(rewards, reach):
    scale = ScaleForBins(gamma=0.9)
    large, small = (windows(reward=r).top_priorities(9) for r in (lane(*rewards), lane(0.1)))
    scale.widen(large)
    scale.widen(small)
    expected = [5 * each / reach for each in sorted(rewards)]  # The last bin is at 5.
    assert sorted(scale(large)["reward"].flatten().tolist()) == pytest.approx(expected)


@pytest.mark.parametrize("size", [1e-3, 1e4])
def test_dqn_with_bins_learns_the_mean_of_a_rare_large_reward_at_any_scale(size):
    torch.manual_seed(0)
    action = np.arange(400)[:, None] % 2
    rare = np.arange(400)[:, None] % 20 == 1
    reward = size * np.where(action, 20.0 * rare, 1.0)
    table = windows(action=action, reward=reward, terminated=np.ones((400, 1)))

    class Batches:
        update_priorities = table.update_priorities

        def __next__(self):
            return table.top_priorities(400)

    both = Spaces(spaces.Box(0, 1, (1,)), spaces.Discrete(2))
    policy = make_policy(QNetworkSettings(hidden=[8], value_bins=51), both)
    dqn = DQN(policy, DQNSettings(gamma=0.5, gradient_steps=150, learning_rate=0.05))
    dqn.update(Batches(), 0)
    values = policy.q_values(torch.ones(1, 1))[0] * dqn.reward_scale.size / size
    assert values.tolist() == pytest.approx([1, 2], abs=0.1)


def test_recurrent_dqn_with_bins_starts_at_the_loss_of_even_odds_and_lowers_it():
    learner = {"algorithm": "dqn", "value_bins": 21, "gradient_steps": 1, "learning_rate": 0.02}
    training = Training(learner, {"core": "gru"})
    keys = training._table.top_priorities(9999).info.key
    training._table.update_priorities(keys, torch.ones(len(keys)))
    losses = [training.update()["value_loss"] for _ in range(12)]
    assert losses[0] == pytest.approx(math.log(21) / 2)
    assert losses[-1] < 0.8 * losses[0]


def test_bins_are_refused_without_a_discount():
    with pytest.raises(ConfigError, match="lower gamma"):
        Training({"algorithm": "dqn", "value_bins": 21, "gamma": 1})


@pytest.mark.parametrize("blocks", [False, True])
def test_a_stacked_tower_gives_what_its_members_would(blocks):
    settings = NetworkSettings(hidden=(8, 6), norm=True, blocks=blocks)
    torch.manual_seed(0)
    members = [mlp(3, 2, settings, 1.0) for _ in range(2)]
    torch.manual_seed(0)
    stacked, inputs = mlp(3, 2, settings, 1.0, members=2), torch.randn(2, 5, 3)
    with torch.no_grad():
        for name, both in stacked.named_parameters():
            both.normal_()
            for member, own in zip(members, both, strict=True):
                member.get_parameter(name).copy_(own)
    expected = torch.stack([member(own) for member, own in zip(members, inputs, strict=True)])
    torch.testing.assert_close(stacked(inputs), expected, rtol=1e-4, atol=1e-4)


def test_sacs_critics_have_their_own_size_and_more_steps_than_its_policy():
    learner = {"algorithm": "sac", "critic_hidden": [5, 7], "policy_every": 3, "gradient_steps": 7}
    training = Training(learner, both=TORQUE)
    training.update()
    sac = training.algorithm
    shapes = [list(each.shape) for each in sac.critics.tower.parameters()][::2]
    assert shapes == [[2, 5, 6], [2, 7, 5], [2, 1, 7]]
    optimizers = sac.critic_optimizer, sac.optimizer, sac.temperature_optimizer
    assert [each.take_step_counts()[1] for each in optimizers] == [7, 3, 3]


@pytest.mark.parametrize("bins", [None, 11])
def test_dqn_takes_every_allowed_action_alike_until_it_has_learnt(bins):
    training = Training({"algorithm": "dqn", "value_bins": bins}, {"epsilon": 0}, MASKED)
    obs = {"numbers": torch.ones(4000, 4), "action_mask": torch.tensor([[1, 0, 1]] * 4000)}

    def shares():
        return (training.policy.act(obs, {})[0].bincount(minlength=3) / 4000).tolist()

    assert shares() == pytest.approx([0.5, 0, 0.5], abs=0.03)
    training.update()
    assert max(shares()) == 1


def test_sac_spreads_its_first_actions_over_their_whole_range():
    policy = Training({"algorithm": "sac"}, {"norm": True}, TORQUE).policy
    actions = policy.act(torch.ones(4000, *CHOICE.observation.shape), {})[0].detach()
    assert (actions.histc(4, -1, 1) / 8000).tolist() == pytest.approx([0.25] * 4, abs=0.06)
