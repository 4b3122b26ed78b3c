"""The learner's sections of a config, and the algorithms that they can name."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from millpond_core.errors import ConfigError
from millpond_core.execution.settings import Compile, Precision
from millpond_core.policies.opponents import SelfPlaySettings
from millpond_core.policies.settings import PolicySettings
from millpond_core.system.plugins import Registry
from millpond_core.system.settings import DEFAULT_PREFETCH, DEVICE_PATTERN, Settings
from millpond_core.tensors.selector import Selector
from millpond_learner.schedules import LearningRate, Schedule, Scheduled

_DEFAULT_ALGORITHM = "ppo"


class RunSettings(Settings):
    """The [run] section."""

    steps: int = Field(500_000, ge=1)
    until_return: float | None = None
    seed: int = Field(0, ge=0, lt=2**63)
    actors: int = Field(1, ge=0)
    ranks: int = Field(1, ge=1)
    start_from: str | None = None
    trackers: tuple[str, ...] = ()

    @property
    def is_offline(self) -> bool:
        """Whether the run has no actors, and learns from loaded tables alone."""
        return self.actors == 0


class LearnerSettings(Settings):
    """The keys of every [learners.NAME] section. An algorithm with more keys subclasses this.

    The class variables say what the algorithm needs, so that a config can be checked before
    anything starts.

    Attributes:
        table_kind: The kind of table that it reads, or None for any.
        policy_kind: The built-in policy that it trains, or None for any.
        needs_critic: Whether the policy must have a value function.
        needs_whole_episodes: Whether its table must serve only finished episodes.
        takes_memory: Whether it can train a policy with recurrent state.
        policy_methods: The methods that a user's policy must define for it.
        may_change: Its keys that may differ when a run is resumed. The algorithm must then take
            their values from its settings, and not from its checkpoint.
        algorithm: The name that the algorithm is registered under.
        table: The table that the batches come from.
        batch_size: The steps or windows in a batch.
        device: Where to train: "auto", "cpu", "cuda" or "cuda:N".
        threads: The threads that torch may use.
        compile: Whether a gradient step is compiled: "auto", true or false.
        precision: What the networks compute in: "auto", "float32" or "bfloat16".
        prefetch: The batches that the server sends ahead.
        checkpoint_seconds: The time between checkpoints.
    """

    table_kind: ClassVar[str | None] = None
    policy_kind: ClassVar[str | None] = None
    needs_critic: ClassVar[bool] = False
    needs_whole_episodes: ClassVar[bool] = False
    takes_memory: ClassVar[bool] = False
    policy_methods: ClassVar[tuple[str, ...]] = ()
    may_change: ClassVar[tuple[str, ...]] = ()

    algorithm: str = _DEFAULT_ALGORITHM
    table: str = "paths"
    batch_size: int = Field(2048, ge=1)
    device: str = Field("auto", pattern=DEVICE_PATTERN)
    threads: int | None = Field(None, ge=1)
    compile: Compile = "auto"
    precision: Precision = "auto"
    prefetch: int = Field(DEFAULT_PREFETCH, ge=1, le=64)
    checkpoint_seconds: float = Field(30.0, gt=0)

    @property
    def sampled_tables(self) -> str | dict[str, float]:
        """What to give `Client.sample`: the table, or each table with its share of a batch."""
        return self.table

    @property
    def table_names(self) -> list[str]:
        """The tables that it reads."""
        tables = self.sampled_tables
        return [tables] if isinstance(tables, str) else list(tables)


class OptimizerSettings(LearnerSettings):
    """The keys of a `GradientAlgorithm`, which are those of its optimiser."""

    may_change: ClassVar[tuple[str, ...]] = (
        *("learning_rate", "decay_learning_rate", "desired_kl", "batches_per_fetch"),
        *("entropy_coef", "value_coef", "contact_coef", "target_entropy", "mix_rewards"),
        "entropy_per_action",
    )

    learning_rate: LearningRate = 1e-3
    decay_learning_rate: bool = True
    max_grad_norm: float | None = Field(0.5, gt=0)

    @property
    def adapts_learning_rate(self) -> bool:
        """Whether the learning rate follows the KL, and so does not decay."""
        return False


class OnPolicySettings(OptimizerSettings):
    """The keys of the policy-gradient algorithms, which read a path table."""

    table_kind = "path"
    policy_kind = "actor-critic"
    policy_methods = ("act", "evaluate")

    normalize_advantage: bool = True
    entropy_coef: Scheduled = 0.0
    value_coef: Scheduled = 0.5


class PPOSettings(OnPolicySettings):
    needs_critic = True
    takes_memory = True

    epochs: int = Field(4, ge=1)
    minibatch_size: int = Field(512, ge=1)
    clip: float = Field(0.2, gt=0)
    value_clip: float | None = Field(None, gt=0)
    target_kl: float | None = Field(None, gt=0)
    desired_kl: float | None = Field(None, gt=0)

    @property
    def adapts_learning_rate(self) -> bool:
        return self.desired_kl is not None

    @model_validator(mode="after")
    def _has_one_rule_for_the_rate(self) -> Self:
        if self.adapts_learning_rate and isinstance(self.learning_rate, Schedule):
            raise ValueError(
                "desired_kl adapts the learning rate, which therefore cannot follow a schedule: "
                'give learning_rate a number, or set desired_kl = "none"'
            )
        return self


class ReinforceSettings(OnPolicySettings):
    needs_whole_episodes = True

    value_steps: int = Field(4, ge=0)


class ImpalaSettings(OnPolicySettings):
    needs_critic = True

    # Once the policy is good, standardising blows noise up, and nothing here clips the step.
    normalize_advantage: bool = False
    correction: bool = True
    rho_max: float = Field(1.0, gt=0)
    c_max: float = Field(1.0, gt=0)


class OffPolicySettings(OptimizerSettings):
    """The keys of the algorithms that read a window table."""

    table_kind = "window"

    table: str = "windows"
    batch_size: int = Field(256, ge=1)
    max_grad_norm: float | None = Field(10.0, gt=0)
    gradient_steps: int = Field(16, ge=1)
    batches_per_fetch: int = Field(1, ge=1)

    def fetching_at_most(self, windows: float) -> Self:
        """Lowers `batches_per_fetch` until it divides `gradient_steps` and a fetch fits."""
        fitting = [
            count
            for count in range(1, min(self.batches_per_fetch, self.gradient_steps) + 1)
            if self.gradient_steps % count == 0 and count * self.batch_size <= windows
        ]
        return self.model_copy(update={"batches_per_fetch": max(fitting, default=1)})


class TDSettings(OffPolicySettings):
    """The keys of the algorithms that learn action values by temporal differences."""

    gamma: float = Field(0.99, ge=0, le=1)
    tau: float = Field(0.01, gt=0, le=1)
    mix: dict[str, PositiveFloat] = Field(default_factory=dict)
    mix_rewards: Literal["game", "training"] = "game"
    value_bins: int | None = Field(None, ge=2)

    @property
    def sampled_tables(self) -> str | dict[str, float]:
        return {self.table: 1 - sum(self.mix.values()), **self.mix} if self.mix else self.table

    @staticmethod
    def cure_for_mixed_rewards(name: str) -> str:
        return (
            "train on the game's own rewards, or give a dataset that has the rewards that are "
            f'trained on and set learners.{name}.mix_rewards = "training"'
        )

    @model_validator(mode="after")
    def _has_values_that_bins_can_hold(self) -> Self:
        if self.value_bins and self.gamma == 1:
            raise ValueError(
                "with gamma = 1 no scale of the rewards keeps the values within value_bins: "
                'lower gamma, or set value_bins = "none"'
            )
        return self

    @model_validator(mode="after")
    def _leaves_a_share(self) -> Self:
        if self.table in self.mix or sum(self.mix.values()) >= 1:
            raise ValueError(
                f'mix has the shares of tables other than "{self.table}", which gets the rest, '
                "so they must add up to less than 1"
            )
        return self


class DQNSettings(TDSettings):
    policy_kind = "q-network"
    policy_methods = ("act", "q_values")

    burn_in: int = Field(0, ge=0)
    n_steps: int | None = Field(None, ge=1)


class SACSettings(TDSettings):
    policy_kind = "squashed-gaussian"
    policy_methods = ("act", "draw")

    initial_temperature: float = Field(0.2, gt=0)
    target_entropy: float | None = None
    entropy_per_action: float = -1.0
    critic_hidden: tuple[PositiveInt, ...] | None = None
    policy_every: int = Field(1, ge=1)


class WorldModelSettings(OffPolicySettings):
    state: Selector = "obs"
    contacts: Selector | None = None
    forces: Selector | None = None
    force_width: int = Field(3, ge=1)
    contact_force: float = Field(0.0, ge=0)
    contact_coef: Scheduled = 0.1
    skip_ending_steps: bool = False
    hidden: tuple[PositiveInt, ...] = (256, 256)


class BCSettings(OffPolicySettings):
    policy_methods = ("act", "evaluate")

    batches_per_fetch: int = Field(8, ge=1)  # It sends no priorities, so none can be out of date.

    @staticmethod
    def check_can_train_memory(table: str, draws_episodes: bool) -> None:
        if not draws_episodes:
            raise ConfigError(
                "a dataset has no recurrent state, so bc trains a policy with memory on whole "
                f'episodes: set tables.{table}.stride = "episode", and its window to the length of '
                "the longest"
            )


class DistillSettings(OptimizerSettings):
    table_kind = "path"
    takes_memory = True
    policy_methods = ("act", "evaluate")
    may_change = (*OptimizerSettings.may_change, "teacher")

    teacher: str = Field(min_length=1)
    epochs: int = Field(4, ge=1)
    minibatch_size: int = Field(512, ge=1)

    @field_validator("teacher", mode="before")
    @classmethod
    def _as_text(cls, given: object) -> object:
        return str(given) if isinstance(given, Path) else given


class LocalRank(NamedTuple):
    """One of the ranks that `millpond train` starts, which meet at this port of this machine."""

    rank: int
    total: int
    port: int


class PathParameters(NamedTuple):
    """What other sections of the config say of the paths that a learner gets.

    Attributes:
        gamma: The table's discount.
        lam: The table's GAE lambda.
        length: The steps of a sequence, which are those of an actor's chunk.
    """

    gamma: float
    lam: float
    length: int


@dataclass(frozen=True)
class Job:
    """All that one learner needs to know of a config.

    Attributes:
        name: The NAME of its [learners.NAME] section, and of the policy that it publishes.
        serves_once: Whether its table serves each step only once.
        paths: What it needs to know of a path table, or None if its table is of another kind.
        expected_batches: About how many batches it will train on in the whole run.
        sequence_length: The steps that a recurrent network is unrolled over.
        actor_settings: What the actors need to know, for the server to pass on.
        fingerprint: Names the run across restarts.
        folder: Where its files go.
        reward_bounds: What the run's wrappers clip rewards to, if it reads a dataset.
        draws_episodes: Whether each window of its table starts an episode.
        leads: Whether it is the learner that sets the run up, and that ends it.
        plays: Whether its policy acts.
        acting_policy: The name of the policy whose steps its table gets.
        start_from: The saved policy that it starts from in a new run, if any.
        self_play: The config's section, if this learner keeps a pool.
        saved_opponents: The runs' folders and policies' files that it publishes to the actors.
    """

    name: str
    learner: LearnerSettings
    policy: PolicySettings
    run: RunSettings
    serves_once: bool
    paths: PathParameters | None
    expected_batches: float
    sequence_length: int
    actor_settings: bytes
    fingerprint: str
    folder: Path
    reward_bounds: tuple[float, float] = (-math.inf, math.inf)
    draws_episodes: bool = False
    leads: bool = True
    plays: bool = True
    acting_policy: str = ""
    start_from: str | None = None
    self_play: SelfPlaySettings | None = None
    saved_opponents: Sequence[str] = ()


ALGORITHMS: Registry[LearnerSettings] = Registry(
    "algorithm", key="algorithm", default=_DEFAULT_ALGORITHM
)
ALGORITHMS.register("bc", "millpond_learner.algorithms.imitation:BehaviourCloning", BCSettings)
ALGORITHMS.register(
    "distill", "millpond_learner.algorithms.imitation:Distillation", DistillSettings
)
ALGORITHMS.register("dqn", "millpond_learner.algorithms.dqn:DQN", DQNSettings)
ALGORITHMS.register("impala", "millpond_learner.algorithms.impala:IMPALA", ImpalaSettings)
ALGORITHMS.register("ppo", "millpond_learner.algorithms.ppo:PPO", PPOSettings)
ALGORITHMS.register(
    "reinforce", "millpond_learner.algorithms.reinforce:Reinforce", ReinforceSettings
)
ALGORITHMS.register("sac", "millpond_learner.algorithms.sac:SAC", SACSettings)
ALGORITHMS.register(
    "world-model", "millpond_learner.algorithms.world_model:WorldModel", WorldModelSettings
)
