"""MinAtar's Breakout as a plugin, for benchmarks/learning.py."""

from minatar.gym import BaseEnv

import millpond


@millpond.register_env("Breakout")
def breakout() -> BaseEnv:
    return BaseEnv("breakout", use_minimal_action_set=True)
