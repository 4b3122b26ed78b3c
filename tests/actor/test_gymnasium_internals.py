"""Each module that reaches inside Gymnasium, against what Gymnasium does by itself."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit

from millpond_actor.adapters.internals.cartpole_vector import MaskedResets
from millpond_actor.adapters.internals.vector_lanes import wrap_lanes
from millpond_actor.adapters.internals.wrapper_states import restore_wrappers, save_wrappers


class Counting(gymnasium.Env):
    """Shows its count of steps, in one array that it reuses if `reuse` is set."""

    observation_space = spaces.Box(0, 99, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, reuse=False):
        self.reuse = reuse
        self.count = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.count[0] = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        return self.observe(), 0.0, False, False, {}

    def observe(self):
        return self.count if self.reuse else self.count.copy()


def truncations(env, steps):
    return [env.step(0)[3] for _ in range(steps)]


def test_a_time_limit_whose_clock_was_set_ends_when_one_that_took_those_steps_does():
    stepped = TimeLimit(TimeLimit(Counting(), 5), 9)
    restored = TimeLimit(TimeLimit(Counting(), 5), 9)
    stepped.reset()
    restored.reset()
    truncations(stepped, 3)
    restore_wrappers(restored, save_wrappers(stepped))
    assert truncations(restored, 2) == truncations(stepped, 2) == [False, True]


def final_observation(reuse, protect):
    vector = SyncVectorEnv(
        [lambda: TimeLimit(Counting(reuse), 1)], autoreset_mode=AutoresetMode.SAME_STEP
    )
    if protect:
        wrap_lanes(vector, float_keys=())
    vector.reset()
    info = vector.step([0])[4]
    return info["final_obs"][0].tolist()


def test_an_environment_that_reuses_its_array_ends_as_one_that_does_not():
    plain = final_observation(reuse=False, protect=False)
    assert final_observation(reuse=True, protect=True) == plain == [1]


def test_cartpoles_with_masked_resets_step_as_those_that_reset_themselves():
    plain = gymnasium.make_vec("CartPole-v1", 1, max_episode_steps=4)
    masked = MaskedResets(gymnasium.make_vec("CartPole-v1", 1, max_episode_steps=4))
    np.testing.assert_equal(masked.reset(seed=0), plain.reset(seed=0))
    push = np.ones(1, int)
    for _ in range(3):
        for _ in range(4):
            expected = plain.step(push)
            np.testing.assert_equal(masked.step(push), expected)
        truncated = expected[3]
        assert truncated.all()
        first_obs = plain.step(push)[0]  # The plain vector spends this step on its reset.
        np.testing.assert_equal(masked.reset(options={"reset_mask": truncated})[0], first_obs)
