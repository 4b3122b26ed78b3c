"""The [policy] section of a config, and the policies that it can name."""

import re
from collections.abc import Mapping
from typing import Any, Final, Literal, TypeAlias

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationInfo, field_validator

from millpond_core.data.tree import dotted, flatten
from millpond_core.errors import suggest
from millpond_core.system.plugins import PLUGIN_HINT, Named, Registry
from millpond_core.system.settings import Settings

ACTION_MASK = "action_mask"
PRIVILEGED_GROUPS = ("critic", "privileged")
"""What simulators call the observations that only a critic may see."""

FLAT = "flat"
"""In `policy.images`, this stands for an entry that is not read as an image."""

STANDARDIZE: Final = "standardize"
"""In `policy.image_scales`, this stands for running moments in place of a fixed scale."""

IMAGE_KEYS = ("images", "image_scales", "convolutions")
"""The keys that a policy completes from its observation space, and saves with its weights."""

Scale: TypeAlias = float | tuple[float, ...] | Literal["standardize"]
Convolution: TypeAlias = tuple[PositiveInt, PositiveInt, PositiveInt, NonNegativeInt]
"""The output channels, the kernel's size, the stride and the padding."""

BUILT_IN_ENCODERS = ("auto", "mlp", "cnn")
ENCODERS = Named("encoder")
"""The encoders that users have registered."""


class PolicySettings(Settings):
    """The keys of the [policy] section that every policy has.

    A policy with keys of its own subclasses this as its `Settings`, and adds them as fields.

    Attributes:
        kind: The name under which the policy is registered.
        normalize_reward: Whether rewards are divided by the running size of the discounted return.
        reward_gamma: The discount of that return.
        action_mask: The dotted name of the observation's entry that says which actions are
            allowed, or None. An entry of the default name may be absent.
        scale_rewards_when: Whether the rewards of a window table get their scale when they are
            "drawn", or keep the one that they had when they were "stored".
    """

    kind: str = "actor-critic"
    normalize_reward: bool = False
    reward_gamma: float = Field(0.99, ge=0, le=1)
    action_mask: str | None = ACTION_MASK
    scale_rewards_when: Literal["drawn", "stored"] = "drawn"


class NetworkSettings(PolicySettings):
    """The keys that shape the encoder and the MLPs of a built-in policy."""

    hidden: tuple[PositiveInt, ...] = (64, 64)
    activation: Literal["tanh", "relu", "elu"] = "tanh"
    norm: bool = False
    blocks: bool = False
    encoder: Literal["auto", "mlp", "cnn"] | str = "auto"
    encoder_kwargs: dict[str, Any] = Field(default_factory=dict)
    cnn_features: int = Field(512, ge=1)
    normalize_obs: bool = False
    normalize_images: bool = False
    critic_only: tuple[str, ...] = PRIVILEGED_GROUPS
    sets: dict[str, str] = Field(default_factory=dict)
    set_features: int = Field(64, ge=1)
    images: dict[str, str] = Field(default_factory=dict)
    image_scales: dict[str, Scale] = Field(default_factory=dict)
    convolutions: dict[str, tuple[Convolution, ...]] = Field(default_factory=dict)

    @property
    def has_own_encoder(self) -> bool:
        """Whether `encoder` names a user's network."""
        return self.encoder not in BUILT_IN_ENCODERS

    @field_validator("encoder")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in (known := [*BUILT_IN_ENCODERS, *ENCODERS]):
            raise ValueError(f"there is no such encoder{suggest(name, known)} {PLUGIN_HINT}")
        return name

    @field_validator("encoder_kwargs")
    @classmethod
    def _have_a_taker(cls, keywords: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if keywords and info.data.get("encoder") in BUILT_IN_ENCODERS:
            raise ValueError("only an encoder of your own takes these: name it in policy.encoder")
        return keywords

    @field_validator("images", mode="before")
    @classmethod
    def _as_layouts(cls, given: Any) -> Any:
        """Takes nested sections for dotted names, and "f" for an axis of frames."""
        if not isinstance(given, Mapping):
            raise ValueError('should give entries their layouts, as in { obs = "hwc" }')
        layouts = {}
        for path, text in flatten(given).items():
            layout = str(text).lower()
            if layout != FLAT:
                layout = layout.replace("f", "c")
                if not re.fullmatch("c*(hc*w|wc*h)c*", layout):
                    raise ValueError(
                        f'"{text}" should be "{FLAT}", or a letter for each axis: one "h", one '
                        '"w", and "c" for channels or "f" for frames'
                    )
            layouts[dotted(path)] = layout
        return layouts

    @field_validator("image_scales", "convolutions", mode="before")
    @classmethod
    def _by_dotted_name(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            raise ValueError("should give each image its own, as in { obs = ... }")
        return {dotted(path): each for path, each in flatten(given).items()}


class ActorCriticSettings(NetworkSettings):
    """The [policy] section of the kind "actor-critic"."""

    critic: bool = True
    initial_log_std: float = 0.0
    scale_actions: bool = True
    core: Literal["gru", "lstm"] | None = None
    core_size: int = Field(64, ge=1)
    conditions: tuple[str, ...] = ()


class QNetworkSettings(NetworkSettings):
    """The [policy] section of the kind "q-network"."""

    kind: str = "q-network"
    core: Literal["gru", "lstm"] | None = None
    core_size: int = Field(64, ge=1)
    epsilon: float = Field(0.4, ge=0, le=1)
    epsilon_spread: float = Field(7.0, ge=0)
    value_bins: int | None = Field(None, ge=2)  # A config takes it from the learner's section.


class SquashedGaussianSettings(NetworkSettings):
    """The [policy] section of the kind "squashed-gaussian"."""

    kind: str = "squashed-gaussian"
    allow_extreme_bounds: bool = False


class DynamicsSettings(PolicySettings):
    """The world-model learner makes these from its own settings, so no config holds them."""

    kind: str = "dynamics"
    state: str
    state_size: int
    contact_count: int
    hidden: tuple[PositiveInt, ...]


def _default_kind(settings: type[PolicySettings]) -> str:
    return str(settings.model_fields["kind"].default)


def _register_built_in(target: str, settings: type[PolicySettings]) -> None:
    # The class is named by a string, so that a config is checked without importing torch.
    POLICIES.register(_default_kind(settings), target, settings)


POLICIES: Registry[PolicySettings] = Registry(
    "policy", key="kind", default=_default_kind(PolicySettings)
)
_register_built_in("millpond_core.policies.builtin.actor_critic:ActorCritic", ActorCriticSettings)
_register_built_in("millpond_core.policies.builtin.dynamics:Dynamics", DynamicsSettings)
_register_built_in("millpond_core.policies.builtin.q_network:QNetwork", QNetworkSettings)
_register_built_in(
    "millpond_core.policies.builtin.squashed_gaussian:SquashedGaussian", SquashedGaussianSettings
)
