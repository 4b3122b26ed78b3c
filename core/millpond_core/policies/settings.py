"""The [policy] section of a config, and the policies that it can name."""

from typing import Literal

from pydantic import Field, PositiveInt

from millpond_core.plugins import Registry
from millpond_core.settings import Settings

ACTION_MASK = "action_mask"


class PolicySettings(Settings):
    """What every policy has. A policy with settings of its own subclasses this."""

    kind: str = "actor-critic"
    normalize_reward: bool = False
    reward_gamma: float = Field(0.99, ge=0, le=1)
    action_mask: str | None = ACTION_MASK


class NetworkSettings(PolicySettings):
    hidden: tuple[PositiveInt, ...] = (64, 64)
    activation: Literal["tanh", "relu"] = "tanh"
    encoder: Literal["auto", "mlp", "cnn"] = "auto"
    cnn_features: int = Field(512, ge=1)
    normalize_obs: bool = False
    sets: dict[str, str] = Field(default_factory=dict)
    set_features: int = Field(64, ge=1)


class ActorCriticSettings(NetworkSettings):
    critic: bool = True
    initial_log_std: float = 0.0
    core: Literal["gru", "lstm"] | None = None
    core_size: int = Field(64, ge=1)
    critic_only: tuple[str, ...] = ()
    conditions: tuple[str, ...] = ()


class QNetworkSettings(NetworkSettings):
    kind: str = "q-network"
    epsilon: float = Field(0.4, ge=0, le=1)
    epsilon_spread: float = Field(7.0, ge=0)


class SquashedGaussianSettings(NetworkSettings):
    kind: str = "squashed-gaussian"


class DynamicsSettings(PolicySettings):
    """The world-model learner makes these from its own."""

    kind: str = "dynamics"
    state: str
    state_size: int
    contact_count: int
    hidden: tuple[PositiveInt, ...]


POLICIES: Registry[PolicySettings] = Registry("policy", key="kind", default="actor-critic")
POLICIES.register(
    "actor-critic", "millpond_core.policies.actor_critic:ActorCritic", ActorCriticSettings
)
POLICIES.register("dynamics", "millpond_core.policies.dynamics:Dynamics", DynamicsSettings)
POLICIES.register("q-network", "millpond_core.policies.q_network:QNetwork", QNetworkSettings)
POLICIES.register(
    "squashed-gaussian",
    "millpond_core.policies.squashed_gaussian:SquashedGaussian",
    SquashedGaussianSettings,
)
