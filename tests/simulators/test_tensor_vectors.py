"""Simulators that take and give tensors."""

import numpy as np
import pytest
import torch

import millpond
from in_process import registered
from millpond import ConfigError
from millpond.cli import env_report
from millpond_actor.environments import open_vector
from millpond_actor.evaluate import Contestant
from millpond_actor.loop import load_published
from millpond_actor.recording.rollout import Rollout
from millpond_actor.settings import ActorSettings, EnvSettings
from millpond_actor.stepping.device_driver import DeviceDriver
from millpond_actor.stepping.driver import Driver
from millpond_actor.vectors.info_log import means
from millpond_core.data.tree import flatten
from millpond_core.policies.base import make_policy
from millpond_core.policies.settings import ActorCriticSettings
from millpond_core.system.plugins import load_plugins
from support import PRETEND_GPU, ROOT, TORCH_DEVICES, lines_of

PLUGIN = ROOT / "tests/plugins/tensor_worlds.py"
load_plugins([PLUGIN])


class KnownValues(millpond.Policy):
    """The value of an observation is 2 + 4 times its count, and each action is 5."""

    def act(self, obs, state, *, deterministic=False):
        count = obs["policy"]
        return 5 + 0 * count.expand(-1, 2), {"value": 2 + 4 * count[:, 0]}, state


def opened(name, lanes=2, kwargs=None, **keys):
    return open_vector(EnvSettings(id=name, lanes=lanes, kwargs=kwargs or {}, **keys))


def rollout_of(vector, policy=None, kind=DeviceDriver):
    policy = policy or KnownValues(*vector.spaces, millpond.PolicySettings())
    device = vector.simulator.device
    return Rollout(kind(vector, policy.to(device), device, seed=0))


# With gamma = lam = 0.5 and values 2, 6 and 10, the first two errors are 1 + 3 - 2 = 2 and
# 1 + 5 - 6 = 0. The third is 1 + 7 - 10 = -2 with the final observation, 1 + 5 - 10 = -4 with the
# one acted on, and 1 - 10 = -9 with no bootstrap. Each advantage adds a quarter of the next.
FROM_THE_FINAL_OBS = [1.875, -0.5, -2]
FROM_THE_LAST_OBS = [1.75, -1, -4]
FROM_NOTHING = [1.4375, -2.25, -9]


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("kind", [DeviceDriver, Driver])
@pytest.mark.parametrize(
    ("name", "kwargs", "advantages"),
    [
        ("Counting", {"final_obs": True}, FROM_THE_FINAL_OBS),
        ("Counting", {}, FROM_THE_LAST_OBS),
        ("Counting", {"final_obs": True, "terminates": True}, FROM_NOTHING),
        ("ResetByHand", {}, FROM_THE_FINAL_OBS),
        ("VecEnv", {}, FROM_THE_LAST_OBS),
        ("VecEnv", {"final_obs": True}, FROM_THE_FINAL_OBS),
        ("VecEnv", {"time_outs": False}, FROM_NOTHING),
    ],
)
def test_an_episodes_end_gives_the_advantages_worked_by_hand(
    name, kwargs, advantages, kind, device
):
    vector = opened(name, lanes=1, kwargs=kwargs | {"device": device})
    columns, _ = rollout_of(vector, kind=kind).collect(7)
    table = millpond.PathTable("paths", gamma=0.5, lam=0.5, device="cpu")
    table.write(columns)
    batch = table.sample(7)
    found = sorted(
        zip(
            *(each.tolist() for each in (batch["episode_id"], batch["value"])),
            batch.info.advantage.tolist(),
            strict=True,
        )
    )
    # The chunk ends on an episode's first step, which bootstraps from the next observation.
    assert [advantage for *_, advantage in found] == [*advantages, *advantages, 2]


@pytest.mark.parametrize("core", [None, "lstm"])
def test_a_rollout_on_the_device_records_what_one_through_numpy_does(core):
    settings = ActorCriticSettings(core=core, critic_only=["critic"], normalize_reward=True)
    chunks = []
    for kind in (DeviceDriver, Driver):
        vector = opened("ResetByHand", lanes=3, record_info=["height"])
        torch.manual_seed(0)
        rollout = rollout_of(vector, make_policy(settings, vector.spaces), kind)
        chunks.append([rollout.collect(length) for length in (4, 5)])
    for (ours, our_state), (plain, plain_state) in zip(*chunks, strict=True):
        assert flatten(ours).keys() == flatten(plain).keys()
        for path, column in flatten(ours).items():
            np.testing.assert_allclose(column, flatten(plain)[path], atol=1e-6, err_msg=str(path))
        torch.testing.assert_close(our_state, plain_state)


def test_the_simulator_gets_clipped_actions_that_it_may_change_and_the_table_those_drawn():
    made = []
    counting = type(opened("Counting").simulator._env)
    vector = opened(registered(lambda lanes: made.append(counting(lanes)) or made[0], vector=True))
    columns, _ = rollout_of(vector).collect(2)
    assert (columns["action"] == 5).all()
    assert made[0].actions[0].add_(1).tolist() == [[2, 2]] * 2


@pytest.mark.cuda
@pytest.mark.skipif(not PRETEND_GPU, reason="only the pretend GPU counts waits")
@pytest.mark.parametrize("name", ["Counting", "VecEnv"])
@pytest.mark.parametrize("core", [None, "gru"])
def test_a_chunk_waits_for_the_device_once(name, core):
    from pretend_cuda import machine

    kwargs = {"device": "cuda", "final_obs": name == "Counting"}
    vector = opened(name, 16, kwargs, log_info=["log"], record_info=["height"])
    settings = ActorCriticSettings(core=core, normalize_obs=True, normalize_reward=True)
    weights = make_policy(settings, vector.spaces).state_dict()
    policy = make_policy(settings, vector.spaces)
    rollout = rollout_of(vector, policy)
    machine.waits.clear()
    load_published(policy, weights)
    columns, state = rollout.collect(24)
    millpond.PathTable("paths", device="cpu").write(columns, state=state)
    assert machine.waits == ["synchronize"]


def test_the_numbers_of_a_whole_vector_are_logged_from_steps_and_from_resets():
    vector = opened("ResetByHand", log_info=["log", "height:last"])
    rollout_of(vector).collect(6)
    assert means(vector.info_log.take()) == {
        "height:last": 3,
        "log.Episode/score": 3,
        "log.Reward/alive": 2,
        "log.level": 2,
    }


@pytest.mark.parametrize(("final_obs", "is_noted"), [(False, True), (True, False)])
def test_check_env_says_what_a_truncation_bootstraps_from(final_obs, is_noted):
    report = env_report.try_env("VecEnv", {"env.kwargs.final_obs": final_obs, "env.lanes": 1}, 9)
    notes = "\n".join(report["notes"])
    assert ("bootstraps from the observation that was acted on" in notes) == is_noted
    assert report["observation"]["obs.critic"].endswith("for the critic only")
    assert (report["mean_return"], report["problems"]) == (3, [])


@pytest.mark.parametrize("time_outs", [True, False])
def test_check_env_says_if_every_end_is_a_termination(time_outs):
    report = env_report.try_env("VecEnv", {"env.kwargs.time_outs": time_outs, "env.lanes": 1}, 9)
    assert ("every end of an episode is a termination" in str(report["notes"])) != time_outs


def test_a_vector_that_is_registered_as_a_single_environment_is_refused():
    with pytest.raises(ConfigError, match="vector=True"):
        opened(registered(lambda num_envs: None))


def test_a_vec_env_with_no_reset_starts_each_evaluation_on_whole_episodes():
    vector = opened("VecEnv")
    policy = KnownValues(*vector.spaces, millpond.PolicySettings())
    player = Contestant(policy, EnvSettings(id="VecEnv"), ActorSettings(), 0, True)
    vector.reset(0)
    vector.step(np.zeros((2, 2)))
    assert player.play(vector, 4)["min_return"] == 3


def test_a_simulator_that_gives_arrays_is_told_what_to_be():
    class Arrays:
        num_envs = num_actions = 2

        def get_observations(self):
            return np.zeros((2, 3))

    with pytest.raises(millpond.ConfigError, match="must be a gymnasium.vector.VectorEnv"):
        opened(registered(lambda lanes: Arrays(), vector=True))


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_a_run_trains_and_evaluates_on_a_vec_env(device, tmp_path):
    config = {
        "env": {"id": "VecEnv", "lanes": 16, "kwargs": {"device": device}, "log_info": ["log"]},
        "policy": {"critic_only": ["critic"], "activation": "elu"},
        "evaluation": {"every_steps": 1024, "lanes": 2},
        "learners": {"main": {"batch_size": 512, "desired_kl": 0.01}},
    }
    summary = millpond.train(config, steps=2048, out=tmp_path, plugins=[PLUGIN], progress=False)
    assert (summary["evaluation"]["mean_return"], summary["mean_length"]) == (3, 3)
    assert lines_of(tmp_path)[-1]["info"]["log.level"] == 2
    assert f"the policy acts on {device}" in (tmp_path / "logs/actor-0.log").read_text()
    action, _ = millpond.load_policy(tmp_path).predict({"policy": np.zeros(1)})
    assert action.shape == (2,)
