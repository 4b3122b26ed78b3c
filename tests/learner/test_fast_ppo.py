"""The steps that are worked out by hand, against autograd's."""

import copy

import pytest
import torch
from gymnasium import spaces

from millpond import Batch
from millpond_core.data.batch import PathInfo
from millpond_core.policies.base import make_policy
from millpond_core.policies.settings import ActorCriticSettings
from millpond_core.policies.spaces import Spaces
from millpond_learner.algorithms.ppo import PPO
from millpond_learner.fast_cpu import ppo as fast_ppo
from millpond_learner.fast_cpu import ppo_terms
from millpond_learner.optimizer import optimizers_of
from millpond_learner.settings import PPOSettings
from support import PATHS

OBS = spaces.Box(-1, 1, (3,))


def policy_of(action, obs=OBS, **settings):
    torch.manual_seed(0)
    return make_policy(ActorCriticSettings(**settings), Spaces(obs, action))


@torch.no_grad()
def batch_of(policy, size=100):
    """From another policy, so that ratios and values are clipped on both sides."""
    obs, other = torch.randn(size, 3), copy.deepcopy(policy)
    for parameter in other.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    action, fields, _ = other.act(obs, {})
    info = PathInfo(*torch.randn(2, size), torch.rand(size) > 0.1, torch.zeros(size))
    return Batch({"obs": obs, "action": action, **fields}, info)


@pytest.mark.parametrize(
    "action",
    [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([3, 3]), spaces.Box(-1, 1, (2, 2))],
    ids=str,
)
@pytest.mark.parametrize(
    ("network", "learning"),
    [
        ({}, {}),
        ({"activation": "relu", "hidden": (8,)}, {"entropy_coef": 0.3, "value_clip": 0.2}),
        ({"activation": "elu"}, {"desired_kl": 0.001, "value_clip": 0.01}),
        ({"hidden": ()}, {"max_grad_norm": None, "target_kl": 1e-9}),
    ],
)
def test_it_gives_the_weights_moments_and_figures_of_autograd(
    action, network, learning, monkeypatch
):
    policy, results = policy_of(action, **network), []
    batch = batch_of(policy)
    assert fast_ppo.fits(policy)
    # All is by hand, then only the loss is, and then nothing.
    for towers, loss in ((True, True), (False, True), (False, False)):
        monkeypatch.setattr(fast_ppo, "fits", lambda _, towers=towers: towers)
        monkeypatch.setattr(ppo_terms, "is_plain_batch", lambda *_, loss=loss: loss)
        ppo = PPO(copy.deepcopy(policy), PPOSettings(minibatch_size=32, **learning), PATHS)
        torch.manual_seed(1)
        metrics = ppo.update(iter([batch]), 0)
        results.append((metrics, ppo.policy.state_dict(), ppo.state_dict()))
    for by_hand in results[:2]:
        torch.testing.assert_close(by_hand, results[2], rtol=1e-3, atol=2e-6)
    assert not results[0][1]["actor.0.weight"].equal(policy.actor[0].weight)


def test_a_critic_with_inputs_and_a_thread_of_its_own_gets_autograds_weights(monkeypatch):
    obs = spaces.Dict({"x": OBS, "y": OBS})
    policy, results = policy_of(OBS, obs, critic_only=["y"]), []
    with torch.no_grad():
        seen = {"x": torch.randn(4096, 3), "y": torch.randn(4096, 3)}
        action, fields, _ = policy.act(seen, {})
    info = PathInfo(*torch.randn(2, 4096), torch.ones(4096, dtype=bool), torch.zeros(4096))
    assert fast_ppo.fits(policy)
    monkeypatch.setattr(ppo_terms, "are_plain_outputs", lambda *_: False)
    for direct in (True, False):
        monkeypatch.setattr(fast_ppo, "fits", lambda _, direct=direct: direct)
        ppo = PPO(copy.deepcopy(policy), PPOSettings(minibatch_size=2048), PATHS)
        torch.manual_seed(1)
        ppo.update(iter([Batch({"obs": seen, "action": action, **fields}, info)]), 0)
        results.append(ppo.policy.state_dict())
    torch.testing.assert_close(*results, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("direct", [True, False])
def test_a_step_that_is_not_finite_is_skipped_and_the_others_are_taken(direct, monkeypatch):
    monkeypatch.setattr(fast_ppo, "fits", lambda _: direct)
    batch = batch_of(policy := policy_of(spaces.Discrete(2)))
    batch["obs"][7] = torch.nan
    ppo = PPO(policy, PPOSettings(minibatch_size=25), PATHS)
    ppo.update(iter([batch]), 0)
    assert [each.take_step_counts() for each in optimizers_of(ppo)] == [(4, 16)]
    assert all(each.isfinite().all() for each in policy.parameters())


def test_other_policies_are_left_to_autograd():
    two = spaces.Discrete(2)
    others = [
        policy_of(two, core="gru"),
        policy_of(spaces.MultiDiscrete([2, 3])),
        policy_of(two, spaces.Box(0, 255, (8, 8, 1), "u1")),
        policy_of(two, spaces.Dict(x=OBS, action_mask=spaces.MultiBinary(2))),
        policy_of(
            two, spaces.Dict(x=OBS, y=spaces.Box(0, 255, (8, 8, 1), "u1")), critic_only=["y"]
        ),
        policy_of(two).double(),
    ]
    assert not any(map(fast_ppo.fits, others))
