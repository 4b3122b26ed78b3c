"""The rewards that are trained on, and the returns that are reported."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from in_process import LocalRun, Scripted, registered
from millpond import Batch, ConfigError, make_vector
from millpond.cli import env_report
from millpond_actor.checks.simulator import check_obs_statistics
from millpond_actor.environments import open_vector
from millpond_actor.evaluate import Contestant
from millpond_actor.settings import ActorSettings, EnvSettings
from millpond_core.policies.networks.normalize import RunningMoments
from millpond_core.system.plugins import load_plugins
from millpond_learner.batches.reward_scale import RewardScale
from support import ROOT

OBS = spaces.Box(0, 9, (1,))
TWO = spaces.Discrete(2)


def game(info=lambda env: {}):
    """Six steps that pay 5 each, so a game scores 30."""

    def obs(env):
        return np.float32([env.steps])

    return Scripted(OBS, TWO, obs, lambda env, _: (obs(env), 5, env.steps == 6, False, info(env)))


class Bonus(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        self.env.visits = self.env.steps  # Wrappers often reach into their environment.
        assert self.unwrapped.visits == self.unwrapped.steps
        return obs, reward + 100, *rest


class Lives(gymnasium.Wrapper):
    """Ends an episode every second step, and resets the game only once that is over."""

    over = True

    def reset(self, **keywords):
        if self.over:
            self.obs, _ = self.env.reset(**keywords)
        return self.obs, {}

    def step(self, action):
        self.obs, reward, self.over, truncated, info = self.env.step(action)
        return self.obs, reward, self.obs[0] % 2 == 0, truncated, info


def clipped():
    return wrappers.ClipReward(game(), -1, 1)


def in_a_vector(make, mode=AutoresetMode.NEXT_STEP):
    return lambda lanes: SyncVectorEnv([make] * lanes, autoreset_mode=mode)


@pytest.mark.parametrize(
    ("make", "vector", "trained_on", "score"),
    [
        (clipped, False, 1, 30),
        (lambda: Bonus(game()), False, 105, 30),
        (lambda: wrappers.MaxAndSkipObservation(clipped(), 2), False, 2, 30),
        (lambda: Lives(clipped()), False, 1, 30),
        (lambda: wrappers.TimeLimit(clipped(), 4), False, 1, 20),
        (
            lambda: wrappers.ClipReward(wrappers.RecordEpisodeStatistics(Bonus(game())), 0, 1),
            False,
            1,
            630,
        ),
        (lambda: Bonus(game(lambda _: {"raw_reward": 2})), False, 105, 12),
        *[(in_a_vector(clipped, mode), True, 1, 30) for mode in AutoresetMode],
        (lambda lanes: wrappers.vector.ClipReward(in_a_vector(game)(lanes), -1, 1), True, 1, 30),
    ],
)
def test_returns_are_the_games_own_over_whole_games(make, vector, trained_on, score, serve):
    name = registered(make, vector)
    run = LocalRun(name)
    columns = run.collect()
    real = ~columns.get("skip", np.zeros((16, 8), bool))
    assert set(columns["reward"][real]) == {trained_on}

    client = serve()
    with client.writer("paths") as writer:
        writer.write(columns)
    player = Contestant(run.policy, EnvSettings(id=name, lanes=3), ActorSettings(), 0, True)
    assert client.status()["mean_return"] == score
    assert player.evaluate(5)["mean_return"] == score
    report = env_report.try_env(name, {"env.lanes": 2}, 14)
    assert report["mean_return"] == score
    is_changed = (columns["reward"] != columns["raw_reward"])[real].any()
    assert any("count the game's own" in note for note in report["notes"]) == is_changed


def test_envpools_atari_gives_the_score_and_the_lives_of_its_plain_game():
    def play(**kwargs):
        kwargs |= {"img_height": 12, "img_width": 12, "stack_num": 1}
        score = rewards = episodes = 0
        with make_vector("SpaceInvaders-v5", 1, backend="envpool", kwargs=kwargs) as vector:
            vector.reset(0)
            while True:
                step = vector.step([1])
                score += step.info["raw_reward"][0]
                rewards += step.reward[0]
                episodes += step.terminated[0]
                if step.terminated[0] and not step.info.get("game_continues", [False])[0]:
                    return score, rewards, episodes

    score, rewards, episodes = play()
    assert (score, episodes) == (rewards, 1)
    clipped_score, clipped_rewards, _ = play(reward_clip=True)
    assert clipped_score == score >= 5 * clipped_rewards > 0
    assert play(episodic_life=True)[2] == 3


@pytest.mark.parametrize("whole_games", [True, False])
def test_only_a_run_that_counts_whole_games_records_where_they_continue(whole_games):
    keys = {"backend": "envpool", "lanes": 1, "kwargs": {"episodic_life": True}}
    env = EnvSettings(id="SpaceInvaders-v5", whole_games=whole_games, **keys)
    with open_vector(env, to_record=True) as vector:
        vector.reset(0)
        assert ("game_continues" in vector.step([1]).info) == whole_games


def test_an_id_is_the_same_environment_under_every_runner():
    load_plugins([ROOT / "tests/plugins/stored_runs.py"])
    for runner in ("auto", "sequential", "threads"):
        with make_vector("TwoFaced-v0", 2, runner=runner) as vector:
            assert vector.reset(0).shape == (2, 2)
    with make_vector("TwoFaced-v0", 2, backend="gymnasium-vector") as vector:
        assert vector.reset(0).shape == (2, 3)
    with pytest.raises(ConfigError, match="has no vector of its own"):
        make_vector("Pendulum-v1", 2, backend="gymnasium-vector")


def test_replayed_rewards_are_scaled_alike_and_never_clipped():
    def scaled(*rewards):
        return scale.apply(Batch({"reward_before_scaling": torch.tensor(rewards)}, None))["reward"]

    moments = RunningMoments()
    scale = RewardScale(moments)
    moments.update(torch.zeros(2))
    assert scaled(0.0).tolist() == [0]
    assert scaled(2.0, 4.0).tolist() == [5, 10]  # The largest reward sets the scale.
    moments.update(torch.tensor([6.0, 8.0]))
    assert scaled(2.0, 4.0).tolist() == pytest.approx([0.4, 0.8])  # The mean square is 25.


def test_dqn_values_arms_in_the_ratio_of_their_rewards():
    def step(env, action):
        return 0, 20.0 + 20 * action, True, False, {}

    name = registered(lambda: Scripted(TWO, TWO, lambda _: 0, step))
    run = LocalRun(name, "dqn", policy__normalize_reward=True, learners__main__learning_rate=0.003)
    run.train(12)
    low, high = run.policy.q_values(torch.zeros(1).long())[0].tolist()
    assert high / low == pytest.approx(2, abs=0.02)


@pytest.mark.parametrize("vector", [False, True])
def test_info_may_be_typed_as_loosely_as_python_types_it(vector):
    def info(env):
        late = env.played > 20 and env.np_random.random() < 0.5
        env.given.append(0.25 if late else 0)
        loose = {"raw_reward": env.given[-1], "score": {"all": env.given[-1]}}
        return loose | {"won": 1 if late else False, "level": np.int32(3)}

    def make():
        envs.append(game(info))
        envs[-1].given = []
        return envs[-1]

    envs = []
    name = registered(in_a_vector(make, AutoresetMode.DISABLED) if vector else make, vector)
    run = LocalRun(name, env__record_info=["score.all", "won", "level"])
    first, second = run.collect(), run.collect()
    given = np.array([env.given for env in envs]).T
    assert given.any()
    np.testing.assert_equal(np.concatenate([first["raw_reward"], second["raw_reward"]]), given)
    np.testing.assert_equal(second["score"]["all"], given[16:])
    np.testing.assert_equal(second["won"], given[16:] > 0)
    assert (second["won"].dtype, second["level"].dtype) == (bool, np.int32)


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_a_fraction_in_one_lanes_info_outlives_a_whole_number_in_the_first(kind):
    games = [lambda: game(lambda _: {"raw_reward": 0}), lambda: game(lambda _: {"raw_reward": 0.5})]
    name = registered(lambda lanes: kind(games), vector=True)
    run = LocalRun(name, env__lanes=2)
    with run.vector:
        assert run.collect()["raw_reward"][0].tolist() == [0, 0.5]
    player = Contestant(run.policy, EnvSettings(id=name, lanes=2), ActorSettings(), 0, True)
    assert player.evaluate(2)["max_return"] == 3


def test_a_vector_of_your_own_widens_an_entry_only_when_it_must():
    name = registered(lambda: game(lambda env: {"x": [1, 0.5, None][env.steps - 1]}))
    with make_vector(name, 1, record_info=["x"]) as vector:
        vector.reset(0)
        assert [str(vector.step([0]).info["x"]) for _ in range(3)] == ["[1]", "[0.5]", "[nan]"]


def normalized():
    return wrappers.NormalizeObservation(game())


@pytest.mark.parametrize(
    ("make", "vector"),
    [
        (lambda: wrappers.TimeLimit(normalized(), 9), False),
        (in_a_vector(normalized), True),
        (lambda lanes: AsyncVectorEnv([normalized] * lanes), True),
        (lambda lanes: wrappers.vector.NormalizeObservation(in_a_vector(game)(lanes)), True),
    ],
)
def test_a_wrapper_that_normalises_observations_is_refused_with_the_key_to_use(make, vector):
    name = registered(make, vector)
    (problem,) = env_report.try_env(name, {"env.lanes": 1}, 3)["problems"]
    assert problem.endswith("remove that wrapper, and set policy.normalize_obs = true")
    with make_vector(name, 1) as opened:
        warnings = []
        check_obs_statistics(opened, is_allowed=True, warn=warnings.append)
    assert warnings == [problem]


def test_frozen_statistics_are_accepted_and_a_reward_normaliser_gets_a_warning():
    def make():
        env = normalized()
        env.update_running_mean = False
        return wrappers.NormalizeReward(env)

    report = env_report.try_env(registered(make), {"env.lanes": 1}, 7)
    assert (report["problems"], report["mean_return"]) == ([], 30)
    assert report["notes"][0].endswith("set policy.normalize_reward = true")
