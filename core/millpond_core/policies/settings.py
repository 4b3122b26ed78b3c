"""The [policy] section of a config, and the policies that it can name."""

from typing import Literal

from pydantic import Field, PositiveInt

from millpond_core.plugins import Registry
from millpond_core.settings import Settings


class PolicySettings(Settings):
    """What every policy has. A policy with settings of its own subclasses this."""

    kind: str = "actor-critic"
    normalize_reward: bool = False
    reward_gamma: float = Field(0.99, ge=0, le=1)


class ActorCriticSettings(PolicySettings):
    hidden: tuple[PositiveInt, ...] = (64, 64)
    activation: Literal["tanh", "relu"] = "tanh"
    encoder: Literal["auto", "mlp", "cnn"] = "auto"
    cnn_features: int = Field(512, ge=1)
    critic: bool = True
    normalize_obs: bool = False
    initial_log_std: float = 0.0


POLICIES: Registry[PolicySettings] = Registry("policy", key="kind", default="actor-critic")
POLICIES.register(
    "actor-critic", "millpond_core.policies.actor_critic:ActorCritic", ActorCriticSettings
)
