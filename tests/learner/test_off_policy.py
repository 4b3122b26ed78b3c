import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from millpond import ConfigError, WindowTable
from millpond_core.policies.base import make_policy
from millpond_core.policies.settings import QNetworkSettings, SquashedGaussianSettings
from millpond_core.policies.spaces.supported import Spaces
from millpond_learner.algorithms.dqn import DQN
from millpond_learner.algorithms.sac import SAC
from millpond_learner.algorithms.world_model import WorldModel, dynamics_settings
from millpond_learner.maths.batches import single_steps
from millpond_learner.maths.n_step import n_step
from millpond_learner.saving.checkpoint import load_checkpoint, save_checkpoint
from millpond_learner.settings import DQNSettings, SACSettings, WorldModelSettings
from support import TORCH_DEVICES, chunk, lane

OBS = spaces.Box(-9, 9, (1,))


class Drawing:
    """A table, as the stream of batches that an algorithm gets."""

    def __init__(self, columns, device="cpu", **settings):
        self.table = WindowTable("w", 10_000, seed=0, device=device, **settings)
        self.table.write(columns)
        self.update_priorities = self.table.update_priorities
        torch.manual_seed(0)

    def __next__(self):
        return self.table.sample(64)

    def first_window(self):
        listed = self.table.top_priorities(99)
        self.update_priorities(listed.info.key, listed["id"][:, 0] == 0)
        return self.table.sample(1)


def three_steps(**fields):
    obs = lane(1.0, 2.0, 3.0)[..., None]
    columns = chunk(3, obs=obs, next_obs=obs + 1, action=lane(6, 5, 5), reward=lane(1, 2, 4))
    return Drawing(columns | fields, window=3).first_window()


@pytest.mark.parametrize(
    ("fields", "reward", "discount", "next_obs"),
    [
        ({}, 1 + 1 + 1, 1 / 8, 4),
        ({"terminated": lane(0, 1, 0)}, 1 + 1, 0, 1),  # No final observation is passed on.
        ({"truncated": lane(0, 1, 0), "next_obs": lane(2.0, 9.0, 4.0)[..., None]}, 2, 1 / 4, 9),
        ({"truncated": lane(0, 1, 0), "censored": lane(0, 1, 0)}, 1, 1 / 2, 2),
        ({"ticks": lane(2, 1, 3)}, 1 + 2 / 4 + 4 / 8, 1 / 64, 4),
    ],
    ids=["full", "terminated", "truncated", "censored", "ticks"],
)
def test_n_step_returns_worked_by_hand(fields, reward, discount, next_obs):
    steps = n_step(three_steps(**fields), gamma=0.5)
    found = steps.obs, steps.reward, steps.discount, steps.next_obs, steps.loss_weight
    assert [each.item() for each in found] == [1, reward, discount, next_obs, 1]


def test_a_window_that_starts_censored_has_no_weight_in_the_loss():
    batch = three_steps(truncated=lane(1, 0, 0), censored=lane(1, 0, 0))
    assert n_step(batch, 0.5).loss_weight.item() == 0


def test_dqn_chooses_by_the_online_network_and_values_by_the_target():
    policy = make_policy(QNetworkSettings(hidden=[]), Spaces(OBS, spaces.Discrete(2, start=5)))
    dqn = DQN(policy, DQNSettings(gamma=0.5))
    target = dqn.state_dict()["target"]  # These tensors are the target network's own.
    for weights, bias in ((policy.state_dict(), [2, 1, -1]), (target, [16, -8, 8])):
        weights["tower.0.weight"].zero_()
        weights["tower.0.bias"].copy_(torch.tensor(bias))
    # Online values are 3 and 1, the target's 8 and 24. So 3 + 8 / 8 is wanted, of a value of 1.
    metrics = dqn.step(three_steps())
    assert (metrics["priority"].tolist(), metrics["value_loss"].item()) == ([3], 4.5)


def test_each_lane_explores_at_its_own_rate_and_evaluation_not_at_all():
    torch.manual_seed(0)
    policy = make_policy(QNetworkSettings(), Spaces(OBS, spaces.Discrete(4, start=5)))
    assert policy.epsilons(8).tolist() == pytest.approx([0.4**n for n in range(1, 9)])
    obs = torch.ones(8, 1)
    greedy = policy.act(obs, {}, deterministic=True)[0]
    actions = torch.stack([policy.act(obs, {})[0] for _ in range(2000)])
    assert (greedy.unique().numel(), actions.unique().tolist()) == (1, [5, 6, 7, 8])
    strays = (actions != greedy).float().mean(0)
    np.testing.assert_allclose(strays, 0.75 * policy.epsilons(8), atol=0.035)


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_dqn_learns_a_bandits_values_and_sends_its_errors_as_priorities(device):
    action = np.arange(200)[:, None] % 2
    obs, ends = np.ones((200, 1, 1)), np.ones((200, 1))
    columns = chunk(200, obs=obs, next_obs=obs, action=action, reward=3 * action, terminated=ends)
    batches = Drawing(columns, device, alpha=0.6)
    policy = make_policy(QNetworkSettings(), Spaces(OBS, spaces.Discrete(2))).to(device)
    DQN(policy, DQNSettings(gradient_steps=150, learning_rate=3e-3)).update(batches, 0)
    assert policy.q_values(torch.ones(1, 1, device=device))[0].tolist() == pytest.approx(
        [0, 3], abs=0.1
    )
    assert 0 < batches.table.top_priorities(1).info.priority < 0.5


def test_squashed_densities_are_torchs_and_actions_fill_their_bounds():
    torch.manual_seed(0)
    box = spaces.Box(np.float32([0, -4]), np.float32([1, 8]))
    policy, obs = make_policy(SquashedGaussianSettings(), Spaces(OBS, box)), torch.randn(500, 1)
    unit, log_density = policy.draw(obs)
    mean, log_std = policy.tower(obs).chunk(2, 1)
    reference = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform())
    torch.testing.assert_close(log_density, reference.log_prob(unit).sum(1), atol=2e-3, rtol=0)
    action = policy.act(obs, {})[0].detach()
    np.testing.assert_allclose([action.amin(0), action.amax(0)], [box.low, box.high], atol=0.2)
    sac = SAC(policy, SACSettings())
    assert sac.to_unit(torch.tensor([[0.0, 5]])).tolist() == [[-1, 0.5]]
    with pytest.raises(ConfigError, match="bounded Box"):
        make_policy(SquashedGaussianSettings(), Spaces(OBS, spaces.Box(-np.inf, 1, (1,))))


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_sac_finds_a_bandits_best_action(device):
    action = np.linspace(0, 4, 400).reshape(400, 1, 1)
    obs, ends, reward = np.ones((400, 1, 1)), np.ones((400, 1)), -np.square(action[..., 0] - 3)
    columns = chunk(400, obs=obs, next_obs=obs, action=action, reward=reward, terminated=ends)
    batches = Drawing(columns, device)
    policy = make_policy(SquashedGaussianSettings(), Spaces(OBS, spaces.Box(0, 4, (1,)))).to(device)
    metrics = SAC(policy, SACSettings(gradient_steps=500, learning_rate=5e-3)).update(batches, 0)
    best = policy.act(torch.ones(1, 1, device=device), {}, deterministic=True)[0]
    assert best.item() == pytest.approx(3, abs=0.3)
    assert metrics["temperature"] < 0.2  # its entropy starts above the target


def test_sac_goes_on_from_a_checkpoint_as_if_it_had_not_stopped(tmp_path):
    batch = three_steps(action=lane(0.5, 0.1, 0.2)[..., None])
    policy = make_policy(SquashedGaussianSettings(), Spaces(OBS, spaces.Box(0, 1, (1,))))
    first = SAC(policy, SACSettings())
    first.step(batch)
    save_checkpoint(first.state_dict(), tmp_path / "checkpoint")
    resumed = SAC(copy.deepcopy(policy), SACSettings())
    resumed.load_state_dict(load_checkpoint(tmp_path / "checkpoint"))
    metrics = []
    for each in (first, resumed):
        torch.manual_seed(0)
        metrics.append([{k: v.item() for k, v in each.step(batch).items()} for _ in range(2)])
    assert metrics[0] == metrics[1]


def world_model(batches, device="cpu", **keys):
    settings = WorldModelSettings(hidden=[32], **keys)
    shape = dynamics_settings(settings, next(batches))
    model = make_policy(shape, Spaces(OBS, spaces.Box(-1, 1, (1,)))).to(device)
    return WorldModel(model, settings)


@pytest.mark.parametrize(("skip", "loss"), [(False, (1 + 9) / 2), (True, 1)])
def test_the_world_models_loss_is_masked_normalised_and_of_its_own_rollout(skip, loss):
    obs, reached = lane(0.0, 2.0)[..., None], lane(2.0, 6.0)[..., None]
    columns = chunk(2, obs=obs, next_obs=reached, action=obs, terminated=lane(0, 1))
    batches = Drawing(columns, window=4)
    algorithm = world_model(batches, skip_ending_steps=skip)
    algorithm.policy.tower[-1].weight.data.zero_()  # so that it predicts no change
    algorithm.policy.states.variance.fill_(4)
    metrics = algorithm.step(batches.first_window())
    assert metrics["priority"].item() == metrics["state_loss"].item() == pytest.approx(loss)


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_the_world_model_learns_states_and_contacts_from_clipped_actions(device):
    action = np.random.default_rng(0).normal(size=(8, 500, 1))
    reached = action.clip(-1, 1).cumsum(0)
    obs = np.concatenate([np.zeros((1, 500, 1)), reached[:-1]])
    columns = chunk(8, 500, obs=obs, next_obs=reached, action=action, down=reached < 0)
    batches = Drawing(columns, device, window=4)
    algorithm = world_model(
        batches, device, contacts="down", gradient_steps=250, learning_rate=0.01
    )
    algorithm.policy.observe(single_steps(next(batches)))
    algorithm.update(batches, 0)
    actions = torch.tensor([[[5.0], [-0.5], [-5], [-1]]], device=device)
    states, logits = algorithm.policy.rollout(torch.zeros(1, 1, device=device), actions)
    assert states.flatten().tolist() == pytest.approx([1, 0.5, -0.5, -1.5], abs=0.15)
    assert (logits.flatten() > 0).tolist() == [False, False, True, True]
