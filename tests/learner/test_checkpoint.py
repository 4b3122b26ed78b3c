import copy

import pytest
import torch
from gymnasium import spaces

from millpond import Algorithm, LearnerSettings, MillpondError
from millpond_core.policies.base import make_policy
from millpond_core.policies.settings import ActorCriticSettings
from millpond_core.policies.spaces.supported import Spaces
from millpond_learner.algorithms.ppo import PPO
from millpond_learner.saving.checkpoint import load_checkpoint, save_checkpoint
from millpond_learner.settings import PPOSettings
from support import PATHS


class OwnAlgorithm(Algorithm):
    """It defines nothing for checkpoints."""

    def __init__(self, policy):
        super().__init__(policy, LearnerSettings())
        self.adam = torch.optim.Adam(policy.parameters())
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.adam, 0.5)

    def descend(self, loss):
        self.adam.zero_grad()
        loss.backward()
        self.adam.step()
        self.schedule.step()


class BuiltIn(PPO):
    def __init__(self, policy):
        super().__init__(policy, PPOSettings(), PATHS)

    def descend(self, loss):
        self.optimizer.step(loss)


@pytest.mark.parametrize("kind", [OwnAlgorithm, BuiltIn])
def test_an_algorithm_goes_on_from_a_checkpoint_as_if_it_had_not_stopped(kind, tmp_path):
    def train(algorithm, target):
        for _ in range(3):
            algorithm.descend(
                (algorithm.policy.value(torch.ones(1, 3), {}) - target).square().sum()
            )

    both = Spaces(spaces.Box(-1, 1, (3,)), spaces.Discrete(2))
    first = kind(make_policy(ActorCriticSettings(), both))
    train(first, 5)
    save_checkpoint(first.state_dict(), tmp_path / "checkpoint")
    resumed, amnesic = (kind(copy.deepcopy(first.policy)) for _ in range(2))
    resumed.load_state_dict(load_checkpoint(tmp_path / "checkpoint"))
    for each in (first, resumed, amnesic):
        train(each, -5)
    weights = [each.policy.critic[0].weight for each in (first, resumed, amnesic)]
    assert (weights[0].equal(weights[1]), weights[0].equal(weights[2])) == (True, False)


def test_plain_values_come_back_as_they_were_and_others_are_refused(tmp_path):
    path = tmp_path / "checkpoint"
    state = {"tensor": "0", 3: [None, (1.5, True)], "empty": {}, "worst": float("inf")}
    save_checkpoint(state, path)
    with pytest.raises(MillpondError, match="cannot hold a set"):
        save_checkpoint({"seen": {1}}, path)
    assert load_checkpoint(path) == state
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(MillpondError, match="cannot read a checkpoint"):
        load_checkpoint(path)
