import copy

import pytest
import torch
from gymnasium import spaces

from millpond import Batch, ConfigError
from millpond_core.data.batch import PathInfo
from millpond_core.policies.base import make_policy
from millpond_core.policies.settings import ActorCriticSettings
from millpond_core.policies.spaces.supported import Spaces
from millpond_learner.algorithms.impala import IMPALA
from millpond_learner.algorithms.optimizer import Optimizer
from millpond_learner.algorithms.ppo import PPO
from millpond_learner.algorithms.reinforce import Reinforce
from millpond_learner.maths.batches import minibatch, shuffled_minibatches
from millpond_learner.settings import OnPolicySettings, PPOSettings, ReinforceSettings
from support import PATHS, TORCH_DEVICES


def fresh_policy(**settings):
    torch.manual_seed(0)
    both = Spaces(spaces.Box(-1, 1, (3,)), spaces.Discrete(2))
    return make_policy(ActorCriticSettings(**settings), both)


@torch.no_grad()
def rewarding_action_1(policy, size=100, censored_reward=0.0):
    obs = torch.randn(size, 3)
    action, fields, _ = policy.act(obs, {})
    mask = torch.arange(size) > 0
    reward = torch.where(mask, action, censored_reward)
    info = PathInfo(reward, reward, mask, torch.arange(size))
    return Batch({"obs": obs, "action": action, **fields}, info)


def chance_of_action_1(policy):
    batch = {"obs": torch.zeros(1, 3), "action": torch.ones(1, dtype=torch.int64)}
    return policy.evaluate(batch).log_prob.exp().item()


def test_minibatches_are_shuffled_and_a_short_last_one_is_filled_with_masked_copies():
    batch = rewarding_action_1(fresh_policy(), size=10)
    batch = Batch({**batch, "hash": torch.arange(10).to(torch.uint64)}, batch.info)
    parts = [minibatch(batch, rows) for rows in shuffled_minibatches(batch.info.mask, 4, epochs=1)]
    order = torch.cat([part.info.version for part in parts])
    assert sorted(order[:10].tolist()) == list(range(10)) != order[:10].tolist()
    assert order[10:].tolist() == [order[8]] * 2
    masks = torch.cat([part.info.mask for part in parts])
    assert masks.tolist() == [*(order[:10] > 0).tolist(), False, False]
    assert torch.cat([part["obs"] for part in parts]).equal(batch["obs"][order])
    assert torch.cat([part["hash"] for part in parts]).tolist() == order.tolist()


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("limit", [None, 0.01, 1000.0])
def test_the_optimizer_is_torchs_adam_with_clipping_and_decay(limit, device):
    torch.manual_seed(0)
    ours = torch.nn.ModuleList([torch.nn.Conv2d(3, 4, 2), torch.nn.Linear(1, 1)]).to(device)
    theirs = copy.deepcopy(ours)
    optimizer = Optimizer(ours, OnPolicySettings(learning_rate=0.1, max_grad_norm=limit))
    reference = torch.optim.Adam(theirs.parameters(), eps=1e-5)
    for progress in (0, 0.25, 0.5):
        image = torch.randn(5, 4, 4, 3, device=device).permute(0, 3, 1, 2)  # channels last
        optimizer.schedule(progress)
        assert optimizer.learning_rate.item() == pytest.approx(0.1 * (1 - progress))
        optimizer.step(ours[0](image).square().mean())
        reference.param_groups[0]["lr"] = 0.1 * (1 - progress)
        reference.zero_grad()
        theirs[0](image).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), limit or float("inf"))
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(("target_kl", "steps"), [(None, 12), (1e-9, 1)])
def test_ppo_stops_early_past_the_kl_limit(target_kl, steps):
    policy = fresh_policy()
    ppo = PPO(policy, PPOSettings(epochs=3, minibatch_size=30, target_kl=target_kl), PATHS)
    assert ppo.update(iter([rewarding_action_1(policy)]), 0)["gradient_steps"] == steps
    assert chance_of_action_1(policy) > 0.5


@pytest.mark.parametrize("kind", [IMPALA, Reinforce])
def test_a_recurrent_policy_is_refused_and_not_trained_without_its_state(kind):
    policy = fresh_policy()
    policy.initial_state = lambda lanes: torch.zeros(lanes, 8)
    with pytest.raises(ConfigError, match="recurrent state"):
        kind(policy, kind.Settings(), PATHS)


def test_the_entropy_bonus_holds_the_policy_near_uniform():
    chances = []
    for entropy_coef in (0, 100):
        policy = fresh_policy()
        ppo = PPO(policy, PPOSettings(entropy_coef=entropy_coef, learning_rate=0.003), PATHS)
        for _ in range(10):
            ppo.update(iter([rewarding_action_1(policy)]), 0)
        chances.append(chance_of_action_1(policy))
    assert chances[0] > 0.75
    assert chances[1] == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    ("kind", "settings"), [(PPO, PPOSettings(value_clip=0.2)), (Reinforce, ReinforceSettings())]
)
def test_a_masked_step_changes_no_weight(kind, settings):
    weights = []
    for censored_reward in (0.0, 1e6):
        policy = fresh_policy()
        batch = rewarding_action_1(policy, 2048, censored_reward)
        kind(policy, settings, PATHS).update(iter([batch]), 0)
        weights.append(policy.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("critic", [False, True])
def test_reinforce_gathers_episodes_up_to_its_batch_size_and_learns(critic):
    policy = fresh_policy(critic=critic)
    reinforce = Reinforce(policy, ReinforceSettings(batch_size=150, learning_rate=0.01), PATHS)
    for _ in range(20):
        batches = iter([rewarding_action_1(policy) for _ in range(3)])
        metrics = reinforce.update(batches, 0)
        assert len(list(batches)) == 1
    assert chance_of_action_1(policy) > 0.8
    assert ("value_loss" in metrics) == critic
