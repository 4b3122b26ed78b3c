"""The actions that an actor draws on NumPy arrays, against the policy's own methods."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from millpond import Batch
from millpond_actor import fast_acting
from millpond_core.policies.base import make_policy
from millpond_core.policies.settings import ActorCriticSettings, QNetworkSettings
from millpond_core.policies.spaces import Spaces

OBS = spaces.Box(-1, 1, (3,))
ACTIONS = [
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[3, 3]]),
    spaces.MultiBinary(2),
    spaces.Box(-1, 1, (2,)),
    spaces.Box(2, 10, (2, 2)),
]


def policy_of(action, obs=OBS, **settings):
    torch.manual_seed(0)
    return make_policy(ActorCriticSettings(**settings), Spaces(obs, action))


@pytest.mark.parametrize("space", ACTIONS, ids=str)
@torch.no_grad()
def test_it_records_what_the_learner_will_compute_and_draws_as_the_policy_does(space):
    policy = policy_of(space, normalize_obs=True)
    fast = fast_acting.for_policy(policy)
    weights = policy.state_dict()
    policy.load_state_dict({name: w + 0.2 * torch.randn_like(w) for name, w in weights.items()})
    obs = torch.tensor([[0.5, -0.2, 0.1]]).repeat(40_000, 1)

    action, fields = fast.act(obs.numpy())
    log_prob, _, value = policy.evaluate(Batch({"obs": obs, "action": torch.tensor(action)}, None))
    np.testing.assert_allclose(fields["log_prob"], log_prob, atol=1e-4)
    np.testing.assert_allclose(fields["value"], value, atol=1e-5)
    own_action, own_fields, _ = policy.act(obs, {})
    for ours, theirs in ((action, own_action), (fields["log_prob"], own_fields["log_prob"])):
        theirs = theirs.numpy()
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        margin = 0.03 * theirs.std(0).max()  # This is four standard errors of the difference.
        np.testing.assert_allclose(ours.mean(0), theirs.mean(0), atol=margin)
        np.testing.assert_allclose(ours.std(0), theirs.std(0), atol=2 * margin)


def test_torchs_seed_decides_its_draws():
    policy, obs, draws = policy_of(spaces.Discrete(5)), np.zeros((30, 3), np.float32), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(fast_acting.for_policy(policy).act(obs)[0].tolist())
    assert draws[0] == draws[1] != draws[2]


def test_other_policies_act_for_themselves():
    two = spaces.Discrete(2)
    others = [
        policy_of(two, core="gru"),
        policy_of(two, critic=False),
        policy_of(spaces.MultiDiscrete([2, 3])),
        policy_of(two, spaces.Dict(x=OBS, action_mask=spaces.MultiBinary(2))),
        policy_of(two, spaces.Dict(x=OBS, y=OBS), critic_only=["y"]),
    ]
    assert not any(map(fast_acting.for_policy, others))


def test_each_lane_of_a_q_network_takes_the_best_action_or_explores_at_its_own_rate():
    torch.manual_seed(0)
    settings = QNetworkSettings(epsilon=0.8, epsilon_spread=2)
    policy = make_policy(settings, Spaces(OBS, spaces.Discrete(4, start=5)))
    fast, obs = fast_acting.for_policy(policy), torch.randn(3, 3)
    actions = np.array([fast.act(obs.numpy())[0] for _ in range(8000)])
    best = policy.act(obs, {}, deterministic=True)[0].numpy()
    for action in range(5, 9):
        rates = np.array([0.8, 0.64, 0.512])
        expected = rates / 4 + (1 - rates) * (best == action)
        np.testing.assert_allclose((actions == action).mean(0), expected, atol=0.025)
