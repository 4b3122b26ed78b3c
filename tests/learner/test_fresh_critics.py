"""A run that starts from a saved policy lets fresh critics learn before they move it."""

import copy

import pytest
import torch

from in_process import LocalRun
from millpond import ConfigError
from millpond_core.policies.files.policy_file import save_policy
from millpond_learner.algorithms.optimizer import Optimizer
from millpond_learner.settings import OptimizerSettings

SMALL = {"policy__hidden": [8]}
SAC = SMALL | {"learners__main__tau": 0.5, "learners__main__gradient_steps": 20}
PPO = SMALL | {"learners__main__epochs": 2}
OBS = torch.linspace(-1, 1, 30).view(10, 3)


def started_from(source, algorithm, path, **keys):
    save_policy(source.policy, path / "source.safetensors")
    return LocalRun(
        "Pendulum-v1", algorithm, run__start_from=str(path / "source.safetensors"), **keys
    )


def actions(run):
    return run.policy.act(OBS, {}, deterministic=True)[0].detach()


def test_a_held_parameter_waits_and_then_speeds_up_also_after_a_resume():
    layer = torch.nn.Linear(1, 1)
    settings = OptimizerSettings(learning_rate=1.0, max_grad_norm=None)
    optimizer, moves = Optimizer(layer, settings), []
    optimizer.hold(2, but=[layer.bias])
    for _ in range(5):
        before = torch.cat([layer.weight[0], layer.bias]).detach()
        optimizer.step(layer(torch.ones(1)).sum())
        moves.append(before - torch.cat([layer.weight[0], layer.bias]).detach())
        state = copy.deepcopy(optimizer.state_dict())
        optimizer = Optimizer(layer, settings)
        optimizer.load_state_dict(state)
    # With a constant gradient, each of Adam's steps is as long as the learning rate.
    expected = torch.tensor([[0, 1], [0, 1], [0.5, 1], [1, 1], [1, 1]])
    torch.testing.assert_close(torch.stack(moves), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_sac_explores_anew_and_keeps_its_actions_for_twenty_backups(device, tmp_path):
    source = LocalRun("Pendulum-v1", "sac", **SAC)
    source.train(1)
    run = started_from(
        source, "sac", tmp_path, device=device, compile="auto" if device == "cuda" else False, **SAC
    )
    weights = copy.deepcopy(run.policy.state_dict())
    critics = copy.deepcopy(run.algorithm.critics.state_dict())
    assert weights["tower.2.bias"][1] == 1
    assert not weights["tower.2.weight"][1].any()
    assert torch.equal(
        actions(source), copy.deepcopy(run.policy).cpu().act(OBS, {}, deterministic=True)[0]
    )
    assert run.train(2)[-1]["temperature"] == pytest.approx(0.2)
    torch.testing.assert_close(run.policy.state_dict(), weights, atol=0, rtol=0)
    assert all(
        not torch.equal(critics[k], v) for k, v in run.algorithm.critics.state_dict().items()
    )
    run.train(1)
    assert not torch.equal(run.policy.state_dict()["tower.2.bias"], weights["tower.2.bias"])


@pytest.mark.parametrize(
    ("source_updates", "steps", "updates_held"),
    [(0, 100_000, 10), (0, 128 * 12, 3), (1, 100_000, 0)],
)
def test_ppo_waits_only_for_a_critic_that_was_never_trained(
    source_updates, steps, updates_held, tmp_path
):
    source = LocalRun("Pendulum-v1", "ppo", **PPO)
    source.train(source_updates)
    run = started_from(source, "ppo", tmp_path, run__steps=steps, **PPO)
    run.train(updates_held)
    assert torch.equal(actions(run), actions(source))
    assert run.policy.critic[-1].bias.any()
    run.train(1)
    assert not torch.equal(actions(run), actions(source))


def test_a_clone_explores_anew_and_may_have_its_rewards_scaled(tmp_path):
    source = LocalRun("Pendulum-v1", "ppo", **PPO)
    source.policy.head.log_std.data.fill_(-4)
    run = started_from(source, "ppo", tmp_path, policy__normalize_reward=True, **PPO)
    assert (run.policy.head.log_std.item(), run.policy.return_moments.count.item()) == (0, 0)
    source.train(1)
    assert started_from(source, "ppo", tmp_path, **PPO).policy.head.log_std.item() < -3.9
    with pytest.raises(ConfigError, match="normalize_reward is False there"):
        started_from(source, "ppo", tmp_path, policy__normalize_reward=True, **PPO)
