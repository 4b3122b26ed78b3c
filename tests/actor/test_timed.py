"""Actions that take several ticks."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from millpond import MillpondError, PathTable, TimedActions


class Clock(gymnasium.Env):
    """Tick n pays 10 n."""

    observation_space = spaces.Discrete(99)
    action_space = spaces.Discrete(2)

    def __init__(self, ending):
        self.ending = ending
        self.tick = 0

    def step(self, action):
        self.tick += 1
        flags = (self.tick == 5 and self.ending == name for name in ("terminated", "truncated"))
        return self.tick, np.int8(10 * self.tick), *flags, {}


def timed(ending):
    """An action is (is it a shot, ticks)."""
    space = spaces.MultiDiscrete([2, 9])
    return TimedActions(
        Clock(ending), space, lambda a: [a[0]] * a[1], gamma=0.5, resumable=lambda a: not a[0]
    )


def test_rewards_are_discounted_inside_an_action_and_the_raw_one_is_not():
    env = timed("truncated")
    info = {"ticks": 3, "censored": False, "raw_reward": 60}
    assert env.step((0, 3)) == (3, 10 + 20 / 2 + 30 / 4, False, False, info)
    assert timed("truncated").step((0, 5))[4]["raw_reward"] == 150
    with pytest.raises(MillpondError, match="at least one"):
        env.step((0, 0))


@pytest.mark.parametrize(
    ("ending", "action", "censored", "returns"),
    [
        ("truncated", (0, 4), False, 40 + 50 / 2 + 8 / 4),
        ("truncated", (1, 4), True, 0),
        ("truncated", (1, 2), False, 40 + 50 / 2 + 8 / 4),
        ("terminated", (1, 4), False, 40 + 50 / 2),
    ],
    ids=["in a wait", "in a shot", "as the shot lands", "terminated"],
)
def test_an_end_inside_an_action_bootstraps_unless_it_cannot_be_resumed(
    ending, action, censored, returns
):
    env = timed(ending)
    table = PathTable("paths", gamma=0.5, device="cpu")
    env.step((0, 3))
    _, reward, terminated, truncated, info = env.step(action)
    assert info == {"ticks": 2, "censored": censored, "raw_reward": 90}
    step = {"reward": reward, "terminated": terminated, "truncated": truncated, **info}
    table.write({name: [[x]] for name, x in (step | {"value": 0, "next_value": 8}).items()})
    batch = table.sample()
    assert (batch.info.returns.item(), batch.info.mask.item()) == (returns, not censored)
