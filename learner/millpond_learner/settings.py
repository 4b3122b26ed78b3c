"""The learner's sections of a config, and the algorithms that they can name."""

from typing import ClassVar, NamedTuple

from pydantic import Field, PositiveInt, PrivateAttr

from millpond_core.plugins import Registry
from millpond_core.selector import Selector
from millpond_core.settings import DEVICE_PATTERN, Settings


class RunSettings(Settings):
    steps: int = Field(500_000, ge=1)
    until_return: float | None = None
    seed: int = Field(0, ge=0, lt=2**63)
    actors: int = Field(1, ge=1)


class Paths(NamedTuple):
    """What the table's and the actor's sections say of the paths that a learner gets."""

    gamma: float
    lam: float
    length: int


class LearnerSettings(Settings):
    """What every learner has. An algorithm with settings of its own subclasses this."""

    table_kind: ClassVar[str | None] = None  # that it needs
    policy_kind: ClassVar[str | None] = None  # the built-in one that it trains
    needs_critic: ClassVar[bool] = False
    needs_whole_episodes: ClassVar[bool] = False
    takes_memory: ClassVar[bool] = False  # it can train a policy with recurrent state
    _paths: Paths = PrivateAttr()  # set with the whole config, so that no key is there twice

    algorithm: str = "ppo"
    table: str = "paths"
    batch_size: int = Field(2048, ge=1)
    device: str = Field("auto", pattern=DEVICE_PATTERN)
    threads: int | None = Field(None, ge=1)
    checkpoint_seconds: float = Field(30.0, gt=0)


class OptimizerSettings(LearnerSettings):
    learning_rate: float = Field(1e-3, gt=0)
    decay_learning_rate: bool = True
    max_grad_norm: float | None = Field(0.5, gt=0)


class GradientSettings(OptimizerSettings):
    table_kind = "path"
    policy_kind = "actor-critic"

    normalize_advantage: bool = True
    entropy_coef: float = Field(0.0, ge=0)
    value_coef: float = Field(0.5, ge=0)


class PPOSettings(GradientSettings):
    needs_critic = True
    takes_memory = True

    epochs: int = Field(4, ge=1)
    minibatch_size: int = Field(512, ge=1)
    clip: float = Field(0.2, gt=0)
    value_clip: float | None = Field(None, gt=0)
    target_kl: float | None = Field(None, gt=0)


class ReinforceSettings(GradientSettings):
    needs_whole_episodes = True

    value_steps: int = Field(4, ge=0)


class ImpalaSettings(GradientSettings):
    needs_critic = True

    # Once the policy is good, standardising blows noise up, and nothing here clips the step.
    normalize_advantage: bool = False
    correction: bool = True
    rho_max: float = Field(1.0, gt=0)
    c_max: float = Field(1.0, gt=0)


class ReplaySettings(OptimizerSettings):
    table_kind = "window"

    table: str = "windows"
    batch_size: int = Field(256, ge=1)
    max_grad_norm: float | None = Field(10.0, gt=0)
    gradient_steps: int = Field(16, ge=1)


class ValueSettings(ReplaySettings):
    gamma: float = Field(0.99, ge=0, le=1)
    tau: float = Field(0.01, gt=0, le=1)


class DQNSettings(ValueSettings):
    policy_kind = "q-network"


class SACSettings(ValueSettings):
    policy_kind = "squashed-gaussian"

    initial_temperature: float = Field(0.2, gt=0)
    target_entropy: float | None = None


class WorldModelSettings(ReplaySettings):
    state: Selector = "obs"
    contacts: Selector | None = None
    forces: Selector | None = None
    force_width: int = Field(3, ge=1)
    contact_force: float = Field(0.0, ge=0)
    contact_coef: float = Field(0.1, ge=0)
    skip_ending_steps: bool = False
    hidden: tuple[PositiveInt, ...] = (256, 256)


ALGORITHMS: Registry[LearnerSettings] = Registry("algorithm", key="algorithm", default="ppo")
ALGORITHMS.register("dqn", "millpond_learner.dqn:DQN", DQNSettings)
ALGORITHMS.register("impala", "millpond_learner.impala:Impala", ImpalaSettings)
ALGORITHMS.register("ppo", "millpond_learner.ppo:PPO", PPOSettings)
ALGORITHMS.register("reinforce", "millpond_learner.reinforce:Reinforce", ReinforceSettings)
ALGORITHMS.register("sac", "millpond_learner.sac:SAC", SACSettings)
ALGORITHMS.register("world-model", "millpond_learner.world_model:WorldModel", WorldModelSettings)
