"""What is found in one kind of simulator is found in every kind.

Each simulator here counts its steps, pays 5 for each, and is truncated after three.
"""

import shutil
import tomllib
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

import millpond
from in_process import CPU, LocalRun, registered
from millpond import ConfigError
from millpond.cli import env_report
from millpond.config import sources
from millpond.config.config import Config
from millpond_actor.adapters.tensor_vector import TensorVector
from millpond_actor.environments import open_vector
from millpond_actor.evaluate import Contestant
from millpond_actor.recording.rollout import Rollout
from millpond_actor.settings import ActorSettings, EnvSettings
from millpond_actor.stepping.device_driver import DeviceDriver
from millpond_actor.stepping.driver import Driver
from millpond_core.errors import MillpondError
from millpond_core.policies.base import make_policy
from millpond_core.policies.files.policy_file import save_policy
from millpond_core.policies.files.warm_start import start_from
from millpond_core.policies.settings import ActorCriticSettings, SquashedGaussianSettings
from millpond_core.policies.spaces.supported import Spaces
from support import ROOT

COUNT = spaces.Box(0, 3, (1,))
TWO = spaces.Discrete(2)


class Single(gymnasium.Env):
    observation_space, action_space = COUNT, TWO

    def __init__(self, info):
        self.info = info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.float32([0]), {}

    def step(self, action):
        self.count += 1
        return np.float32([self.count]), 5.0, False, self.count == 3, dict(self.info)


class Game:
    possible_agents = ("red", "blue")
    gives_final_obs = True

    def __init__(self, info):
        self.single = Single(info)

    def observation_space(self, agent):
        return COUNT

    def action_space(self, agent):
        return TWO

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, self.single.reset()[0]), {}

    def step(self, actions):
        obs, *outcome = (dict.fromkeys(actions, each) for each in self.single.step(0))
        self.agents = [] if self.single.count == 3 else self.agents
        return obs if self.agents or self.gives_final_obs else {}, *outcome

    def close(self):
        pass


class Tensors:
    single_action_space = TWO
    gives_final_obs = True

    def __init__(self, lanes, info):
        self.num_envs = lanes
        self.info = info

    def reset(self, seed=None):
        self.count = torch.zeros(self.num_envs, 1)
        return self.count, {}

    def step(self, action):
        final = self.count + 1
        self.count = final % 3
        ended = final[:, 0] == 3
        extras = self.info | ({"final_obs": final} if self.gives_final_obs else {})
        return self.count, torch.full((self.num_envs,), 5.0), ended & False, ended, extras


class Untagged(VectorEnv):
    """It resets in the same step, and has the info of Gymnasium before version 1."""

    single_observation_space, single_action_space = COUNT, TWO
    final_key = "final_observation"

    def __init__(self, lanes, info):
        self.num_envs = lanes
        self.info = info

    def reset(self, *, seed=None, options=None):
        self.count = np.zeros((self.num_envs, 1), np.float32)
        return self.count, {}

    def step(self, actions):
        final = self.count + 1
        self.count = final % 3
        ended = final[:, 0] == 3
        info = self.info | {"height": self.count[:, 0]}
        if ended.any():
            info[self.final_key] = list(final)
            info["final_info"] = np.array([{"height": 3.0}] * self.num_envs)
        return self.count, np.full(self.num_envs, 5.0), ended & False, ended, info


class Forwarding:
    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(self.env, name)


KINDS = {
    "single": (lambda lanes, info: Single(info), gymnasium.Wrapper),
    "game": (lambda lanes, info: Game(info), Forwarding),
    "sync": (lambda lanes, info: SyncVectorEnv([lambda: Single(info)] * lanes), VectorWrapper),
    "untagged": (Untagged, VectorWrapper),
    "tensors": (Tensors, Forwarding),
}


def simulator(kind, info=None, wrapper=None, **attributes):
    """Registers one with these attributes, in a wrapper that has the members of `wrapper`."""
    make, base = KINDS[kind]

    def made(lanes=1):
        env = make(lanes, info or {})
        vars(env).update(attributes)
        return type("Wrapped", (base,), wrapper)(env) if wrapper else env

    return registered(made, vector=kind not in ("single", "game"))


def chunk_of(name, **keys):
    """Returns the real steps of two lanes, as an actor records them."""
    with open_vector(EnvSettings(id=name, lanes=2, **keys), to_record=True) as vector:
        driver = DeviceDriver if isinstance(vector, TensorVector) else Driver
        policy = make_policy(ActorCriticSettings(), vector.spaces)
        rollout = Rollout(driver(vector, policy, CPU))
        rollout.collect(2)
        columns, _ = rollout.collect(9)
    real = ~columns.get("skip", np.zeros_like(columns["terminated"]))
    return {key: column[real] for key, column in columns.items()}


def checked(name, **keys):
    return env_report.try_env(name, {"env.lanes": 1} | keys, 8)


def shrunk_rewards(self, action):
    obs, reward, *rest = self.env.step(action)
    if isinstance(reward, dict):
        return obs, {agent: each / 5 for agent, each in reward.items()}, *rest
    reward /= 5  # This changes an array or a tensor in place.
    return obs, reward, *rest


@pytest.mark.parametrize("kind", KINDS)
def test_returns_are_the_games_own_and_train_says_so_as_check_env_does(kind, caplog):
    name = simulator(kind, wrapper={"step": shrunk_rewards})
    steps = chunk_of(name)
    assert ({*steps["reward"]}, {*steps["raw_reward"]}) == ({1}, {5})
    (warning,) = caplog.messages
    report = checked(name)
    assert (report["mean_return"], "count the game's own" in warning) == (15, True)
    assert warning in report["notes"]
    player = Contestant(
        LocalRun(name).policy, EnvSettings(id=name, lanes=2), ActorSettings(), 0, True
    )
    assert player.evaluate(3)["mean_return"] == 15


def test_a_game_in_turns_keeps_its_score_under_a_wrapper():
    spread = pytest.importorskip("mpe2.simple_spread_v4")
    from pettingzoo.utils import BaseWrapper, aec_to_parallel

    class Unpaid(BaseWrapper):
        def step(self, action):
            super().step(action)
            self.rewards = dict.fromkeys(self.env.rewards, 0.0)

    def first_step(make):
        with millpond.make_vector(registered(make), 1) as vector:
            vector.reset(0)
            return vector.step([1, 2, 3])

    plain = first_step(spread.parallel_env)
    wrapped = first_step(lambda: aec_to_parallel(Unpaid(spread.env())))
    assert (plain.reward.all(), wrapped.reward.any()) == (True, False)
    np.testing.assert_allclose(wrapped.info["raw_reward"], plain.reward)


@pytest.mark.parametrize("kind", KINDS)
def test_running_statistics_are_found(kind):
    (problem,) = checked(simulator(kind, wrapper={"obs_rms": object()}))["problems"]
    assert problem.endswith("set policy.normalize_obs = true")
    notes = checked(simulator(kind, wrapper={"obs_rms": None, "ret_rms": object()}))["notes"]
    assert notes[0].endswith("set policy.normalize_reward = true")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_finite", [True, False])
def test_a_time_limit_terminates_only_under_a_finite_horizon(kind, is_finite, caplog):
    steps = chunk_of(simulator(kind, cfg=SimpleNamespace(is_finite_horizon=is_finite)))
    is_last = steps["obs"][:, 0] == 2
    np.testing.assert_equal(steps["next_obs"], steps["obs"] + 1)
    np.testing.assert_equal(steps["truncated"], is_last)
    np.testing.assert_equal(steps["terminated"], is_last & is_finite)
    assert not caplog.messages


@pytest.mark.parametrize("kind", KINDS)
def test_a_mask_in_the_info_is_named_unless_masks_are_turned_off(kind, caplog):
    name = simulator(kind, info={"action_mask": np.ones(2)})
    chunk_of(name)
    (warning,) = caplog.messages
    assert warning.startswith('info has "action_mask"')
    assert warning in checked(name)["notes"]
    assert warning not in checked(name, **{"policy.action_mask": "none"})["notes"]


def test_envpools_mask_in_the_info_is_named_too():
    notes = checked("Play2048-v1", **{"env.backend": "envpool"})["notes"]
    assert any(note.startswith('info has "legal_action_mask"') for note in notes)


def test_a_game_of_envpools_for_several_players_is_refused():
    with pytest.raises(ConfigError, match="has 2 players"):
        millpond.make_vector("TicTacToe-v1", 1, backend="envpool")


@pytest.mark.parametrize("kind", ["game", "tensors"])
def test_a_truncation_with_no_final_observation_is_named(kind, caplog):
    name = simulator(kind, gives_final_obs=False)
    steps = chunk_of(name)
    assert {*steps["next_obs"][steps["truncated"], 0]} == {2}
    (warning,) = caplog.messages
    assert "bootstraps from the observation that was acted on" in warning
    assert warning in checked(name)["notes"]


@pytest.mark.parametrize("kind", ["untagged", "tensors"])
@pytest.mark.parametrize("changes_final_obs", [True, False])
def test_a_wrapper_must_change_the_final_observations_as_it_does_others(kind, changes_final_obs):
    def step(self, action):
        obs, *outcome, info = self.env.step(action)
        for key in {"final_obs", "final_observation"} & info.keys() if changes_final_obs else ():
            for lane in range(len(obs)):
                info[key][lane] = 3 - info[key][lane]
        return 3 - obs, *outcome, info

    name = simulator(kind, wrapper={"step": step})
    if changes_final_obs:
        steps = chunk_of(name)
        np.testing.assert_equal(steps["next_obs"], steps["obs"] - 1)
    else:
        with pytest.raises(ConfigError, match="changes the observations but not the final ones"):
            chunk_of(name)


@pytest.mark.parametrize("final_key", ["final_obs", "final_observation"])
def test_a_same_step_vector_with_no_tag_has_every_step_recorded(final_key):
    steps = chunk_of(simulator("untagged", final_key=final_key), record_info=["height"])
    assert steps["obs"][::2, 0].tolist() == [2, 0, 1] * 3
    assert steps["next_obs"][::2, 0].tolist() == steps["height"][::2].tolist() == [3, 1, 2] * 3


def test_a_vector_with_no_tag_and_no_final_observation_must_spend_a_step_on_its_reset():
    def next_step(lanes):
        envs = SyncVectorEnv([lambda: Single({})] * lanes, autoreset_mode=AutoresetMode.NEXT_STEP)
        hidden = {"unwrapped": property(lambda self: self), "metadata": {}}
        return type("Hiding", (VectorWrapper,), hidden)(envs)

    assert checked(registered(next_step, vector=True))["mean_return"] == 15
    with pytest.raises(ConfigError, match=r'does not say how it resets.*\["autoreset_mode"\]'):
        chunk_of(simulator("untagged", final_key="last_view"))


def test_train_and_check_env_say_that_an_observation_leaves_its_space(caplog):
    name = simulator("single", observation_space=spaces.Box(0, 1, (1,)))
    chunk_of(name)
    assert caplog.messages == ["the observation leaves its space, Box(0.0, 1.0, (1,), float32)"]
    assert caplog.messages[0] in checked(name)["notes"]


def test_a_vector_whose_observations_do_not_fit_their_dtype_is_refused():
    def halved(self, action):
        obs, *outcome, _ = self.env.step(action)
        return obs / 2, *outcome, {}

    whole = spaces.Box(0, 3, (1,), np.uint8)
    name = simulator("sync", wrapper={"step": halved, "single_observation_space": whole})
    with pytest.raises(ConfigError, match="is float32, with numbers that its space"):
        chunk_of(name)


def test_a_game_that_makes_up_its_agents_is_refused():
    class Open(Game):
        possible_agents = property()  # Reading it raises AttributeError.

    with pytest.raises(ConfigError, match="has no possible_agents"):
        millpond.make_vector(registered(lambda: Open({})), 1)


def clipped_at(clip, **keys):
    """Returns the spaces of a simulator whose wrapper has made `clip_actions` its action space."""
    wrapper = {"clip_actions": clip, "single_action_space": spaces.Box(-clip, clip, (1,))}
    with open_vector(EnvSettings(id=simulator("tensors", wrapper=wrapper), **keys)) as vector:
        return Spaces.from_json(vector.spaces.to_json())


@pytest.mark.parametrize(
    ("clip", "keys", "deviation"),
    [(100, {}, 1), (0.5, {}, 0.5), (100, {"clip_as_range": True}, 100)],
)
def test_a_safety_clip_bounds_the_actions_and_does_not_scale_them(clip, keys, deviation, tmp_path):
    save_policy(make_policy(ActorCriticSettings(), clipped_at(clip, **keys)), tmp_path / "file")
    policy = millpond.load_policy(tmp_path / "file")
    with torch.no_grad():
        drawn = policy.act(torch.zeros(4000, 1), {})[0]
        policy.actor[-1].bias += 1000
    assert drawn.std() == pytest.approx(deviation, rel=0.1)
    assert policy.predict(np.zeros(1))[0] == [clip]


def test_a_safety_clip_is_no_range_for_sac_nor_for_weights_that_took_it_for_one(tmp_path):
    with pytest.raises(ConfigError, match="as a safety clip count as none"):
        make_policy(SquashedGaussianSettings(), clipped_at(100))
    scaled = make_policy(ActorCriticSettings(), clipped_at(100, clip_as_range=True))
    save_policy(scaled, tmp_path / "file")
    with pytest.raises(ConfigError, match="env.clip_as_range"):
        start_from(make_policy(ActorCriticSettings(), clipped_at(100)), str(tmp_path / "file"))


def with_a_secret(group, action_space):
    space = spaces.Dict({"policy": COUNT, group: COUNT})

    def make():
        env = Single({})
        env.action_space = action_space
        return gymnasium.wrappers.TransformObservation(
            env, lambda obs: {"policy": obs, group: obs}, space
        )

    return registered(make)


@pytest.mark.parametrize(
    ("group", "algorithm", "action_space"),
    [("critic", "ppo", COUNT), ("privileged", "sac", COUNT), ("critic", "dqn", TWO)],
)
def test_a_privileged_group_reaches_only_the_critic(group, algorithm, action_space):
    run = LocalRun(with_a_secret(group, action_space), algorithm)
    run.train(1)
    assert action_space.contains(run.policy.predict({"policy": np.ones(1)})[0])
    obs = {"policy": torch.ones(2, 1), group: torch.tensor([[0.0], [3.0]])}
    first, second = run.policy.encoder(obs)
    assert torch.equal(first, second)
    if algorithm == "ppo":
        assert len({*run.policy.value(obs, {}).tolist()}) == 2
    if algorithm == "sac":
        assert len({*run.algorithm.critics(obs, torch.zeros(2, 1))[0].tolist()}) == 2


def test_a_policy_that_is_told_to_act_on_a_privileged_group_needs_it():
    name = with_a_secret("critic", TWO)
    assert 'leaves out "critic"' in checked(name, **{"policy.critic_only": []})["notes"][0]
    with pytest.raises(MillpondError, match='lacks "critic"'):
        LocalRun(name, policy__critic_only=[]).policy.predict({"policy": np.ones(1)})


def test_a_run_of_a_release_keeps_its_inputs_its_actions_and_its_fields(tmp_path):
    run = shutil.copytree(ROOT / "tests/cases/release-4188ccb/dqn", tmp_path / "run")
    assert "critic_only" not in tomllib.loads((run / "config.toml").read_text())["policy"]
    config = Config.parse(sources.read_saved(run))
    assert (config.env.clip_as_range, config.env.see_into_vectors) == (True, False)
    assert config.policy.critic_only == ()
