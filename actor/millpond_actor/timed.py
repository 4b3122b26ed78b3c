"""Actions that take time, made of an environment's single ticks."""

from collections.abc import Callable, Iterable
from typing import Any, SupportsFloat

import gymnasium

from millpond_core.errors import ConfigError, MillpondError

_DONE = object()


class TimedActions(gymnasium.Wrapper[Any, Any, Any, Any]):
    """One step is all the ticks of one action of `action_space`, or those until the episode ends.

    `ticks(action)` gives the inner environment's action for each tick. It may be a generator that
    looks at the environment to see when to stop. `gamma` discounts rewards within the action, and
    should be the table's. An action that a truncation cuts short is censored unless it is
    `resumable`, as a wait is; by default all are.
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
        self._ticks, self._gamma, self._resumable = ticks, gamma, resumable

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        plan = iter(self._ticks(action))
        total, raw, elapsed = 0.0, 0, 0
        for inner in plan:
            obs, reward, terminated, truncated, info = self.env.step(inner)
            total += self._gamma**elapsed * float(reward)
            gained: Any = info.get("raw_reward", reward)
            raw += gained.item() if hasattr(gained, "item") else gained  # a NumPy sum could wrap
            elapsed += int(info.get("ticks", 1))
            if terminated or truncated:
                break
        if elapsed == 0:
            raise MillpondError(f"the action {action} has no ticks, but needs at least one")
        cut = truncated and not terminated
        unfinished = cut and not self._resumable(action) and next(plan, _DONE) is not _DONE
        censored = bool(unfinished or info.get("censored", False))
        timing = {"ticks": elapsed, "censored": censored, "raw_reward": raw}
        return obs, total, terminated, truncated, info | timing
