"""Wrappers like Atari's: they skip and stack frames, and make an episode of each life."""

import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from in_process import LocalRun, registered
from millpond import make_vector
from millpond.cli import env_report
from millpond_actor.evaluate import Contestant
from millpond_actor.settings import ActorSettings, EnvSettings


class Arcade(gymnasium.Env):
    """Each of its three lives lasts four frames that pay 5, so a game scores 60."""

    observation_space = spaces.Box(0, 99, (3,))
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.screen = np.zeros(3, np.float32)  # It shows the frame, the level and the last action.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.screen[:] = 0, self.np_random.integers(99), 0
        return self.screen, {}

    def step(self, action):
        self.screen[::2] = self.screen[0] + 1, action
        return self.screen, 5.0, bool(self.screen[0] == 12), False, {}

    def clone_state(self):
        return self.screen

    def restore_state(self, state):
        self.screen[:] = state


class EpisodePerLife(gymnasium.Wrapper):
    is_game_over = True

    def reset(self, **kwargs):
        if self.is_game_over:
            self.obs, _ = self.env.reset(**kwargs)
        return self.obs, {}

    def step(self, action):
        self.obs, reward, self.is_game_over, truncated, info = self.env.step(action)
        return self.obs, reward, self.is_game_over or self.obs[0] % 4 == 0, truncated, info


def with_lives():
    return wrappers.ClipReward(EpisodePerLife(Arcade()), -1, 1)


def test_check_env_finds_no_fault_in_the_usual_wrappers():
    def make():
        env = wrappers.StickyAction(wrappers.PassiveEnvChecker(Arcade()), 0.5)
        env = EpisodePerLife(wrappers.MaxAndSkipObservation(env, 2))
        return wrappers.FrameStackObservation(env, 4)

    with warnings.catch_warnings(action="error", category=DeprecationWarning):
        report = env_report.try_env(registered(make), {"env.lanes": 2}, 35)
    assert (report["problems"], report["notes"], report["mean_return"]) == ([], [], 60)
    assert report["abilities"]["snapshots"]


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        (None, None),
        *[(SyncVectorEnv, mode) for mode in AutoresetMode],
        (AsyncVectorEnv, AutoresetMode.NEXT_STEP),
        (AsyncVectorEnv, AutoresetMode.SAME_STEP),
    ],
)
def test_whole_games_are_counted_and_a_reset_starts_a_new_one(kind, mode):
    def make_vector_of_games(lanes):
        return kind([with_lives] * lanes, autoreset_mode=mode)

    name = registered(make_vector_of_games, vector=True) if kind else registered(with_lives)
    with make_vector(name, 1) as vector:
        first = vector.reset(3).copy()
        ends = []
        for _ in range(19):
            step = vector.step([0])
            if step.terminated[0]:
                ends.append((step.next_obs[0, 0], step.info["game_continues"][0]))
        assert ends == [(4, True), (8, True), (12, False), (4, True)]
        np.testing.assert_equal(vector.reset(3), first)
    run = LocalRun(name, env__lanes=1)
    run.vector.close()
    result = Contestant(
        run.policy, EnvSettings(id=name, lanes=2), ActorSettings(), 0, True
    ).evaluate(3)
    assert (result["min_return"], result["max_return"], result["mean_length"]) == (60, 60, 12)
