"""Refuses a key that a user gives to a new run, if another key leaves it without effect."""

from collections.abc import Iterator, Mapping
from typing import Any

from millpond.config import sources
from millpond.config.config import Config
from millpond.config.sources import Source
from millpond_core.errors import ConfigError
from millpond_core.policies.settings import POLICIES, NetworkSettings
from millpond_core.system.settings import Settings
from millpond_learner.settings import SACSettings, TDSettings


def refuse_unused_keys(config: Config, source: Source, overrides: Mapping[str, Any]) -> None:
    """Raises `ConfigError` for a key of `overrides`, or of the user's own file, with no effect.

    The keys of a preset or of a run's config.toml are not the user's. Nor need a file be edited
    for an override to turn one of its features off.
    """
    written = sources.written_by_user(source)
    for keys, switch, cure in _without_effect(config):
        for key in keys:
            is_in_file = sources.value_of(written, {}, key) is not None
            if key in overrides or (is_in_file and switch not in overrides):
                raise ConfigError(
                    f"{key} has no effect unless {switch} is {cure}: set that, or leave this out"
                )


def _without_effect(config: Config) -> Iterator[tuple[list[str], str, str]]:
    """Yields keys that nothing reads, the key that would turn them on, and that key's value."""
    policy = config.policy
    is_own = POLICIES.registered(policy.kind)  # A user's own policy may read any key.
    if not is_own and getattr(policy, "core", "") is None:
        yield _changed(policy, "policy", "core_size"), "policy.core", '"gru" or "lstm"'
    if not is_own and isinstance(policy, NetworkSettings):
        if not policy.hidden:
            yield _changed(policy, "policy", "norm", "blocks"), "policy.hidden", "given a width"
        if policy.encoder not in ("auto", "cnn"):
            yield (
                _changed(policy, "policy", "normalize_images"),
                "policy.encoder",
                '"auto" or "cnn"',
            )
    if not policy.normalize_reward:
        yield _changed(policy, "policy", "reward_gamma"), "policy.normalize_reward", "true"
    if config.evaluation.every_steps is None:
        keys = _changed(
            config.evaluation, "evaluation", "episodes", "lanes", "max_steps", "against", "video"
        )
        yield keys, "evaluation.every_steps", "given"
    for name, learner in config.learners.items():
        if isinstance(learner, TDSettings) and is_own and _gives_plain_values(is_own, learner):
            keys = ["value_bins", *(["critic_hidden"] if isinstance(learner, SACSettings) else [])]
            yield _changed(learner, f"learners.{name}", *keys), "policy.kind", "a built-in one"
        if learner.algorithm == "reinforce" and not getattr(policy, "critic", True):
            keys = _changed(learner, f"learners.{name}", "value_steps", "value_coef")
            yield keys, "policy.critic", "true"


def _gives_plain_values(policy_class: type, learner: TDSettings) -> bool:
    """Tells whether a user's policy has networks of its own for the learner's action values."""
    if isinstance(learner, SACSettings):
        return hasattr(policy_class, "make_critic")
    return not hasattr(policy_class, "q_logits")


def _changed(settings: Settings, section: str, *keys: str) -> list[str]:
    """Returns the dotted names of those keys that are not at their defaults."""
    fields = type(settings).model_fields
    return [f"{section}.{key}" for key in keys if getattr(settings, key) != fields[key].default]
