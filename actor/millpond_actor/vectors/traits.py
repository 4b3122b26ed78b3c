"""What a vector knows of its simulator, in the same terms for every kind of simulator."""

from typing import Any, NamedTuple


class Traits(NamedTuple):
    """What `adapters.wrappers.traits_of` has found in a simulator and its wrappers.

    Attributes:
        obs_statistics: Whether running statistics scale its observations.
        reward_statistics: Whether running statistics scale its rewards.
        finite_horizon: Whether nothing lies beyond its time limit.
        wraps_rewards: Whether a wrapper may change the game's own rewards and ends.
    """

    obs_statistics: bool = False
    reward_statistics: bool = False
    finite_horizon: bool = False
    wraps_rewards: bool = False

    def terminated(self, terminated: Any, truncated: Any) -> Any:
        """Returns which of a step's ends have no value after them. It takes arrays or tensors."""
        return terminated | truncated if self.finite_horizon else terminated
