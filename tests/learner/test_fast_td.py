"""DQN's and SAC's steps that are worked out by hand, against autograd's."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces

from millpond import MillpondError, WindowTable
from millpond_core.policies.base import make_policy
from millpond_core.policies.settings import QNetworkSettings, SquashedGaussianSettings
from millpond_core.policies.spaces import Spaces
from millpond_learner.algorithms.dqn import DQN
from millpond_learner.algorithms.sac import SAC
from millpond_learner.fast_cpu import td
from millpond_learner.maths.batches import single_steps
from millpond_learner.settings import DQNSettings, SACSettings
from millpond_learner.updates import update_normalizers

OBS = spaces.Box(-1, 1, (3,))
KINDS = {
    "dqn": (DQN, DQNSettings, QNetworkSettings, spaces.Discrete(3, start=-1)),
    "sac": (SAC, SACSettings, SquashedGaussianSettings, spaces.Box(-2, 6, (2,))),
}


def batches_of(action, nested):
    """Their windows are cut short in every way, and their final observations may be NaN."""
    rng, shape = np.random.default_rng(0), (40, 4)
    action.seed(0)
    terminated, truncated = rng.random((2, *shape)) < 0.15
    obs, next_obs = rng.standard_normal((2, *shape, 3), np.float32)
    next_obs[terminated] = np.nan
    table = WindowTable("t", 200, window=3, seed=0, device="cpu")
    columns = {
        "obs": {"x": obs, "y": -obs} if nested else obs,
        "next_obs": {"x": next_obs, "y": -next_obs} if nested else next_obs,
        "action": np.reshape([action.sample() for _ in range(160)], (*shape, *action.shape)),
        "reward": rng.standard_normal(shape),
        "ticks": rng.integers(1, 4, shape),
        "terminated": terminated,
        "truncated": truncated,
        "censored": truncated & (rng.random(shape) < 0.5),
    }
    table.write(columns, priority=rng.random(shape))
    return [table.sample(64) for _ in range(4)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("network", "nested"),
    [
        ({"activation": "relu", "normalize_obs": True}, False),
        ({"activation": "tanh", "hidden": (8,)}, True),
        ({"activation": "elu"}, False),
    ],
)
def test_it_gives_the_weights_moments_errors_and_metrics_of_autograd(
    kind, network, nested, monkeypatch
):
    algorithm, settings, network_settings, action = KINDS[kind]
    torch.manual_seed(0)
    obs = spaces.Dict(x=OBS, y=OBS) if nested else OBS
    policy = make_policy(network_settings(**network), Spaces(obs, action))
    with torch.no_grad():
        policy.tower[-1].weight *= 200  # Some of SAC's deviations are then clamped.
    assert td.fits(policy)
    results = []
    for direct in (True, False):
        monkeypatch.setattr(td, "fits", lambda _, direct=direct: direct)
        torch.manual_seed(1)
        learner = algorithm(
            copy.deepcopy(policy), settings(gamma=0.9, tau=0.3, batches_per_fetch=2)
        )
        outcomes = []
        for batch in batches_of(action, nested):
            update_normalizers(learner.policy, single_steps(batch))
            for keys, errors, metrics in learner.learn_from_fetch(batch):
                numbers = {name: torch.as_tensor(each).item() for name, each in metrics.items()}
                outcomes.append((keys, errors.detach(), numbers))
        assert len(outcomes) == 8
        assert outcomes[-1][0].tolist() == batch.info.key[1::2].tolist()
        results.append((outcomes, learner.policy.state_dict(), learner.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-3, atol=2e-5)
    assert not results[0][1]["tower.0.weight"].equal(policy.tower[0].weight)


@pytest.mark.parametrize("wrong", [-2, 2])
def test_an_action_outside_the_space_is_refused(wrong):
    action = KINDS["dqn"][-1]
    learner = DQN(make_policy(QNetworkSettings(), Spaces(OBS, action)), DQNSettings())
    batch = batches_of(action, nested=False)[0]
    batch["action"][:] = wrong
    with pytest.raises(MillpondError, match="not in Discrete"):
        next(learner.learn_from_fetch(batch))


def test_other_networks_are_left_to_autograd():
    two = spaces.Discrete(2)
    others = [
        make_policy(QNetworkSettings(core="gru"), Spaces(OBS, two)),
        make_policy(
            QNetworkSettings(), Spaces(spaces.Dict(x=OBS, action_mask=spaces.MultiBinary(2)), two)
        ),
        make_policy(QNetworkSettings(), Spaces(spaces.Box(0, 255, (8, 8, 1), "u1"), two)),
    ]
    assert not any(map(td.fits, others))
