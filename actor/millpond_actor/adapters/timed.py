"""A wrapper that makes actions which take time out of an environment's single steps."""

from collections.abc import Callable, Iterable
from typing import Any, SupportsFloat

import gymnasium

from millpond_core.errors import ConfigError, MillpondError

_DONE = object()


class TimedActions(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Turns each action into several steps of the inner environment, which are called ticks.

    Args:
        env: The inner environment.
        action_space: The space of the actions that take time.
        ticks: Given such an action, returns the inner environment's action for each tick. It may be
            a generator that looks at the environment to see when to stop.
        gamma: The discount for each tick within an action. It should be the table's.
        resumable: Given an action, returns whether it could go on after being cut short, as a wait
            could. By default every action can.

    Raises:
        ConfigError: `gamma` is not from 0 to 1.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        action_space: gymnasium.Space[Any],
        ticks: Callable[[Any], Iterable[Any]],
        *,
        gamma: float,
        resumable: Callable[[Any], bool] = lambda action: True,
    ) -> None:
        if not 0 <= gamma <= 1:
            raise ConfigError(f"gamma must be from 0 to 1, not {gamma}")
        super().__init__(env)
        self.action_space = action_space
        self._ticks = ticks
        self._gamma = gamma
        self._resumable = resumable

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Takes all the ticks of an action, or those until the episode ends.

        Args:
            action: One action of `action_space`.

        Returns:
            Gymnasium's `(obs, reward, terminated, truncated, info)`, as of the last tick. The
            reward is the sum over the ticks, discounted to the first. `info` gains `ticks`, their
            number; `raw_reward`, the undiscounted sum; and `censored`, which is true if a
            truncation cut short an action that is not resumable.

        Raises:
            MillpondError: `ticks` gave no tick for this action.
        """
        plan = iter(self._ticks(action))
        discounted_reward = 0.0
        raw_reward = 0
        elapsed = 0
        for inner_action in plan:
            obs, reward, terminated, truncated, info = self.env.step(inner_action)
            discounted_reward += self._gamma**elapsed * float(reward)
            gained: Any = info.get("raw_reward", reward)
            # The sum is of Python's numbers, because one of NumPy's integers could overflow.
            raw_reward += gained.item() if hasattr(gained, "item") else gained
            elapsed += int(info.get("ticks", 1))
            if terminated or truncated:
                break
        if elapsed == 0:
            raise MillpondError(f"the action {action} has no ticks, but needs at least one")
        cut_short = truncated and not terminated
        unfinished = cut_short and not self._resumable(action) and next(plan, _DONE) is not _DONE
        censored = bool(unfinished or info.get("censored", False))
        timing = {"ticks": elapsed, "censored": censored, "raw_reward": raw_reward}
        return obs, discounted_reward, terminated, truncated, info | timing
